//! Telling which keys are busy, in a fixed amount of memory.
//!
//! Each key counts its calls in the one counter that its hash picks. Another key's call takes one
//! off that count, and takes the counter over at zero, so the busier key keeps it. Counts that are
//! lost in a race only make a lease start later.

use super::policy::{Asked, MILLISECOND};
use crate::sync::{AtomicU64, Relaxed};

const COUNTERS: usize = 1 << 15;
/// A key is busy when it has this many calls within the window.
const BUSY_CALLS: u64 = 8;
const WINDOW_MILLIS: u32 = 1_000;

/// Each counter is the time of its first call in milliseconds (32 bits), 24 bits of its key's hash,
/// and the count (8 bits).
pub(super) struct Demand(Box<[AtomicU64]>);

impl Demand {
    pub(super) fn new() -> Self {
        Self((0..COUNTERS).map(|_| AtomicU64::new(0)).collect())
    }

    /// Counts a call of `cost`. If that makes its key busy, gives about what its calls have asked for.
    pub(super) fn count(&self, hash: u64, cost: u64, now: u64) -> Option<Asked> {
        let counter = &self.0[hash as usize % COUNTERS];
        let (word, millis, tag) = (
            counter.load(Relaxed),
            (now / MILLISECOND) as u32,
            hash >> 40,
        );
        let (age, calls) = (millis.wrapping_sub((word >> 32) as u32), word & 0xff);
        let next = if calls == 0 || age > WINDOW_MILLIS {
            u64::from(millis) << 32 | tag << 8 | 1
        } else if (word as u32 >> 8) != tag as u32 {
            word - 1
        } else if calls + 1 < BUSY_CALLS {
            word + 1
        } else {
            0
        };
        counter.store(next, Relaxed);
        (next == 0).then(|| Asked {
            tokens: cost.saturating_mul(BUSY_CALLS),
            since: now.saturating_sub(u64::from(age) * MILLISECOND),
        })
    }
}
