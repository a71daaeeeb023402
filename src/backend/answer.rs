//! What a back end says in reply.

use std::fmt;
use std::time::Duration;

use crate::model::decision::Span;
use crate::{Denied, Error, ErrorKind, LimitStanding, Reason, Standing};

/// A back end's decision, and how the bucket stands just after it.
#[derive(Clone, Debug)]
pub struct Answer {
    pub(crate) state: Status,
    pub(crate) standing: Standing,
    pub(crate) waited: Duration,
    /// Whether the fallback decided, because the back end could not.
    pub(crate) is_fallback: bool,
}

/// A back end's own answers are grants and denials. The rest are the gate's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    /// Not decided yet, or granted and then given back.
    Open,
    Granted,
    Denied(Denied),
    /// Let through uncounted, under [`WhenDown::Allow`](super::WhenDown::Allow).
    Waived,
    /// Refused under [`WhenDown::Deny`](super::WhenDown::Deny).
    Unavailable,
    /// The back end could never decide this, because of a plan that is out of range, say.
    Invalid,
}

impl Answer {
    /// The tokens were taken.
    #[inline]
    pub fn granted(standing: Standing) -> Self {
        Self::new(Status::Granted, standing)
    }

    /// Nothing was taken. `retry_after` is ignored if the reason is
    /// [`NeverFits`](Reason::NeverFits).
    pub fn denied(reason: Reason, retry_after: Duration, standing: Standing) -> Self {
        let tightness = |(_, limit): &(_, &LimitStanding)| (limit.remaining(), !limit.next.nanos());
        let tightest = standing.iter().enumerate().min_by_key(tightness);
        let wait = Span::from_nanos(retry_after.as_nanos());
        let mut denied = Denied::new(Some(wait), standing.remaining());
        (denied.reason, denied.limit) = (reason, tightest.map_or(0, |(index, _)| index as u8));
        Self::new(Status::Denied(denied), standing)
    }

    /// Records how long the request waited in a queue for its tokens.
    #[must_use]
    pub fn after_waiting(self, waited: Duration) -> Self {
        Self { waited, ..self }
    }

    /// The denial, or `None` for a grant.
    #[inline]
    pub fn denial(&self) -> Option<Denied> {
        match self.state {
            Status::Denied(denied) => Some(denied),
            _ => None,
        }
    }

    /// How the bucket stands.
    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    /// A limiter's decision, with the standing that it left.
    #[inline]
    pub(crate) fn of<T>(decision: Result<T, Denied>, standing: Standing) -> Self {
        Self::new(
            decision.map_or_else(Status::Denied, |_| Status::Granted),
            standing,
        )
    }

    #[inline]
    pub(crate) fn open() -> Self {
        // Not through `new`, which would copy the empty standing into place.
        Self {
            state: Status::Open,
            standing: Standing::default(),
            waited: Duration::ZERO,
            is_fallback: false,
        }
    }

    #[inline]
    pub(crate) fn new(state: Status, standing: Standing) -> Self {
        Self {
            state,
            standing,
            waited: Duration::ZERO,
            is_fallback: false,
        }
    }

    #[inline]
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self.state, Status::Open | Status::Granted | Status::Waived)
    }

    /// Whether the tokens would have been granted to a request that could wait longer.
    pub(crate) fn needs_longer_wait(&self) -> bool {
        self.denial()
            .is_some_and(|denied| denied.reason() == Reason::WaitTooLong)
    }
}

/// Why a back end gave no decision. Its message is logged, so it must not hold a client's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub(super) kind: FailureKind,
    message: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    Timeout,
    Unavailable,
    Invalid,
}

impl Failure {
    /// The back end was silent. Until it answers again, only one request a second asks it, and the
    /// others go straight to the fallback.
    pub fn timeout(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Timeout, message)
    }

    /// The back end could not be reached, or reported an error. The fallback decides this request.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Unavailable, message)
    }

    /// The back end works, but cannot do what was asked. The request gets a 500, and no fallback.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Invalid, message)
    }

    fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self { kind, message }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Timeout => Self::timeout(error),
            // That error names the key, which may be a secret.
            ErrorKind::ForeignData => Self::unavailable("a client's key holds foreign data"),
            ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::System => {
                Self::unavailable(error)
            }
            _ => Self::invalid(error),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
