//! A denial, as hooks see it.

use std::fmt;
use std::time::Duration;

use super::policy::SECOND;
use super::request::RequestHead;
use crate::Denied;
use crate::backend::{ClientKey, Debit};

/// A request that was denied for lack of tokens. If several of its charges were, this is the one
/// with the longest wait.
pub struct Denial<'a> {
    pub(super) request: RequestHead<'a>,
    pub(super) debit: &'a Debit<'a>,
    pub(super) denied: Denied,
    pub(super) is_shadow: bool,
}

impl<'a> Denial<'a> {
    /// The request.
    pub fn request(&self) -> &RequestHead<'a> {
        &self.request
    }

    /// The client.
    pub fn key(&self) -> ClientKey {
        self.debit.ask.key()
    }

    /// The tokens that the request would have taken.
    pub fn cost(&self) -> u64 {
        self.debit.ask.cost
    }

    /// The limiter's answer: the reason, the exact wait, and which limit it was.
    pub fn denied(&self) -> Denied {
        self.denied
    }

    /// The value of `Retry-After`: rounded up, and at least 1. `None` if the cost can never fit.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_in(SECOND)
    }

    /// Whether the request goes through all the same, in [shadow mode](super::Gate::shadow).
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }

    #[inline]
    pub(super) fn retry_in(&self, unit_nanos: u64) -> Option<u64> {
        let units = |wait: Duration| (wait.as_nanos() as u64).div_ceil(unit_nanos).max(1);
        self.denied.retry_after().map(units)
    }
}

impl fmt::Debug for Denial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denial")
            .field("request", &self.request)
            .field("key", &self.key())
            .field("cost", &self.cost())
            .field("denied", &self.denied)
            .field("is_shadow", &self.is_shadow)
            .finish()
    }
}
