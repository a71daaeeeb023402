//! The reasons for refusing a request, other than a lack of tokens.

use std::borrow::Cow;

use http::StatusCode;

use super::peer;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    NoAddress,
    /// Longer than this many bytes.
    KeyTooLong(usize),
    KeysDiffer,
    /// By [`Charge::refuse`](super::Charge::refuse).
    Refused(StatusCode),
    TooManyInFlight,
    BackendDown,
    /// The back end could never decide the charge.
    InvalidCharge,
    /// Two charges bring different quotas for one bucket.
    QuotasDiffer,
    /// A charge has a `max_in_flight` of 0.
    NoneInFlight,
}

impl Fault {
    pub(super) fn status(self) -> StatusCode {
        match self {
            Self::NoAddress | Self::InvalidCharge | Self::QuotasDiffer | Self::NoneInFlight => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Self::KeyTooLong(_) | Self::KeysDiffer => StatusCode::BAD_REQUEST,
            Self::Refused(status) => status,
            Self::TooManyInFlight => StatusCode::TOO_MANY_REQUESTS,
            Self::BackendDown => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// No detail holds text from the request, or a character that JSON or gRPC would escape.
    pub(super) fn detail(self) -> Cow<'static, str> {
        match self {
            Self::NoAddress => peer::MISSING.concat().into(),
            Self::KeyTooLong(most) => format!("The client's key is over {most} bytes long.").into(),
            Self::KeysDiffer => "The header with the client's key has several values.".into(),
            Self::Refused(_) => "This request is not allowed.".into(),
            Self::TooManyInFlight => "Too many requests are in progress.".into(),
            Self::BackendDown => "The rate limit cannot be checked at present.".into(),
            Self::InvalidCharge => "The rate limit for this request is not valid.".into(),
            Self::QuotasDiffer => "This request charges one bucket under two quotas. Give one of \
                                   the charges a scope, or give both the same quota."
                .into(),
            Self::NoneInFlight => "A charge's max_in_flight is 0, and must be 1 or more.".into(),
        }
    }
}
