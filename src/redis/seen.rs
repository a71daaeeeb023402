//! What a limiter has learnt from its quotas and from Redis's replies. All its plans share it.
//!
//! These are hints that guard no other data, so they need no ordering.

use crate::sync::{AtomicBool, AtomicU32, Relaxed};

/// For how many batches after a long value the limiter expects another.
const WARY_BATCHES: u32 = 1_000;

#[derive(Default)]
pub(super) struct Seen {
    /// Whether it has met quotas whose tokens come back at different times. From then on its keys
    /// under steps or fixed windows last one more window, as a local table's do.
    is_retimed: AtomicBool,
    /// For how many more batches a value may be too long to read whole.
    wary_for: AtomicU32,
}

impl Seen {
    pub(super) fn is_retimed(&self) -> bool {
        self.is_retimed.load(Relaxed)
    }

    pub(super) fn set_retimed(&self) {
        self.is_retimed.store(true, Relaxed);
    }

    /// Whether it has lately met a long line, or a long log that another quota wrote.
    pub(super) fn expects_long_value(&self) -> bool {
        self.wary_for.load(Relaxed) > 0
    }

    /// Takes in the last byte of a batch's reply, which `lua/batch.lua` describes.
    pub(super) fn note(&self, bits: u8) {
        if bits & 1 != 0 {
            self.set_retimed();
        }
        match bits & 2 {
            0 => _ = (self.wary_for).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)),
            _ => self.wary_for.store(WARY_BATCHES, Relaxed),
        }
    }
}
