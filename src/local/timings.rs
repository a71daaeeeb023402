//! Whether a limiter has met quotas whose tokens come back at different times.
//!
//! Once it has, a key under steps or fixed windows is kept for one more window after it is full.
//! Otherwise it could take a window's tokens, be dropped, and take a fresh burst under the next quota.

use crate::model::quota::Quota;
use crate::sync::{AtomicBool, OnceLock, Relaxed};

#[derive(Default)]
pub(crate) struct Timings {
    first: OnceLock<Quota>,
    /// It guards no other data. A table sets it before any key has the second timing, and reads it
    /// under the lock of that key's shard, which orders the two.
    differ: AtomicBool,
}

impl Timings {
    /// Notes a quota that keys have or will have. `0/s` and `unlimited` have no timing.
    pub(crate) fn meet(&self, quota: &Quota) {
        let counts = quota.limits().iter().any(|limit| limit.count() > 0);
        if counts
            && !self
                .first
                .get_or_init(|| quota.clone())
                .has_timing_of(quota)
        {
            self.set_differ();
        }
    }

    /// Notes that another limiter with the same keys has met a second timing.
    pub(crate) fn set_differ(&self) {
        self.differ.store(true, Relaxed);
    }

    pub(crate) fn differ(&self) -> bool {
        self.differ.load(Relaxed)
    }
}
