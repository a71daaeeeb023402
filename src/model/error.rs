//! What can be wrong with a quota, a setting or a change.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::ToString;
use alloc::sync::Arc;
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};

/// A quota, setting or change that was refused, or a call to Redis that failed. The call that
/// returns one has changed nothing, unless its [`ErrorKind`] says otherwise.
///
/// A denied request is not an error of this kind: see [`Denied`](crate::Denied).
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    source: Option<Arc<dyn core::error::Error + Send + Sync>>,
}

/// The cause of an [`Error`], for code to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Text could not be read. The message points at the place.
    Syntax,
    /// A value is outside its valid range. The message gives both.
    OutOfRange,
    /// Two settings do not go together, such as a burst and a fixed window.
    Conflict,
    /// Nothing returns this: a quota can be changed to one of any kind.
    KindChange,
    /// A charge would leave more debt than a limit can hold.
    DebtLimit,
    /// The operating system refused something, such as the coarse clock's thread or a snapshot's file.
    System,
    /// Redis did not answer in time. The call may still take effect there.
    Timeout,
    /// Redis could not be reached, or answered with an error. If the connection broke on the way,
    /// the call may have taken effect.
    Unavailable,
    /// Too many calls to Redis are pending. This one was not sent.
    Overloaded,
    /// A snapshot is cut short, corrupt, of a newer format, or not a snapshot of this kind of limiter.
    Snapshot,
    /// The Redis key holds something that is not a limiter's state.
    ForeignData,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        let source = None;
        Self {
            kind,
            message,
            source,
        }
    }

    /// An error that says `what` failed and why, and has the `cause` as its source.
    #[cfg(feature = "std")]
    pub(crate) fn caused(
        kind: ErrorKind,
        what: &str,
        cause: impl core::error::Error + Send + Sync + 'static,
    ) -> Self {
        let error = Self::new(kind, format_args!("{what}: {cause}"));
        let source = Some(Arc::new(cause) as _);
        Self { source, ..error }
    }

    pub(crate) fn out_of_range(
        what: impl fmt::Display,
        value: impl fmt::Display,
        valid: impl fmt::Display,
    ) -> Self {
        let message = format_args!("{what} is {value}, but the valid range is {valid}").to_string();
        Self::new(ErrorKind::OutOfRange, message)
    }

    /// For a charge of `tokens` to a limit that holds a debt of `most` and has `room` left.
    #[cold]
    pub(crate) fn debt_limit(limit: impl fmt::Display, most: u64, tokens: u64, room: u64) -> Self {
        let message = format!(
            "cannot charge {tokens} tokens: `{limit}` holds a debt of at most {most}, \
             so the valid range is now 0 to {room}"
        );
        Self::new(ErrorKind::DebtLimit, message)
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for Error {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

// The message has the source's text in it.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message) == (other.kind, &other.message)
    }
}

impl Eq for Error {}

// It is never changed once it is made.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}
