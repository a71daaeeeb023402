//! What a back end is asked for.

use std::fmt;
use std::time::Duration;

use super::key::{ClientKey, KeyRef};
use crate::{Lookup, Quota};

/// A request for tokens from one client's bucket.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub(crate) key: KeyRef<'a>,
    pub(crate) cost: u64,
    pub(crate) quota: Option<&'a Quota>,
    pub(crate) max_wait: Duration,
    pub(crate) reserve: u64,
    /// If not, nobody will read the standing of a grant, and it may be left empty.
    pub(crate) needs_standing: bool,
    /// It costs 0 and asks only whether the key is blocked. It must change nothing, not even the
    /// key's plan, and nobody reads the standing of a grant.
    pub(crate) checks_block: bool,
    /// It may wait up to `max_wait` even if its quota has no queue.
    pub(crate) always_waits: bool,
}

impl<'a> Ask<'a> {
    /// A request under the back end's own quota that will not wait, for testing a back end.
    pub fn new(key: &'a ClientKey, cost: u64) -> Self {
        Self {
            key: key.borrowed(),
            cost,
            quota: None,
            max_wait: Duration::ZERO,
            reserve: 0,
            needs_standing: true,
            checks_block: false,
            always_waits: false,
        }
    }

    /// The client.
    pub fn key(&self) -> ClientKey {
        self.key.to_key()
    }

    /// The tokens. A cost of 0 takes nothing, and only asks how the bucket stands.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// The quota of the client's plan, to apply in place of the back end's own.
    pub fn quota(&self) -> Option<&'a Quota> {
        self.quota
    }

    /// The longest that the request may wait for its tokens, if its quota has a `queue`. A longer
    /// wait is denied at once, as [`WaitTooLong`](crate::Reason::WaitTooLong). Under a quota
    /// without a queue, no request waits.
    pub fn max_wait(&self) -> Duration {
        self.max_wait
    }

    /// The tokens that a background request must leave in the bucket, or 0 for a plain request.
    pub fn reserve(&self) -> u64 {
        self.reserve
    }

    pub(crate) fn with_cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    pub(crate) fn within(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }
}

impl fmt::Debug for Ask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ask")
            .field("key", &self.key())
            .field("cost", &self.cost)
            .field("quota", &self.quota)
            .field("max_wait", &self.max_wait)
            .field("reserve", &self.reserve)
            .finish()
    }
}
