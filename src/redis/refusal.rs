//! The two ways in which a request for shared tokens is not granted.

use std::fmt;

use crate::model::decision::Denied;
use crate::model::error::Error;

/// Why a [`RedisLimiter`](crate::RedisLimiter) did not grant a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The quota does not allow it, and nothing was charged.
    Denied(Denied),
    /// No decision was had. Whether to serve the request is for the caller to choose.
    Failed(Error),
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Refusal {
    /// Its message is that of the denial or the error, so its source is theirs too.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Denied(denied) => denied.source(),
            Self::Failed(error) => error.source(),
        }
    }
}
