//! What a limiter has learnt from its quotas and from Redis's replies. All its plans share it.

use crate::local::timings::Timings;
use crate::sync::{AtomicU32, Relaxed};

/// For how many batches after a long value the limiter expects another.
const WARY_BATCHES: u32 = 1_000;

#[derive(Default)]
pub(super) struct Seen {
    pub(super) timings: Timings,
    /// For how many more batches a value may be too long to read whole. It guards no other data.
    wary_for: AtomicU32,
}

impl Seen {
    /// Whether it has lately met a long line, or a long log that another quota wrote.
    pub(super) fn expects_long_value(&self) -> bool {
        self.wary_for.load(Relaxed) > 0
    }

    /// Takes in the last byte of a batch's reply, which `lua/batch.lua` describes.
    pub(super) fn note(&self, bits: u8) {
        if bits & 1 != 0 {
            self.timings.set_differ();
        }
        match bits & 2 {
            0 => _ = (self.wary_for).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)),
            _ => self.wary_for.store(WARY_BATCHES, Relaxed),
        }
    }
}
