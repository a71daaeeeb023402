//! Whether a limiter has lately met a value too long to read whole. All its plans share this.

use crate::sync::{AtomicU32, Relaxed};

/// For how many batches after a long value the limiter expects another.
const BATCHES: u32 = 1_000;

/// The batches that are left of those. It guards no other data.
#[derive(Default)]
pub(super) struct LongValues(AtomicU32);

impl LongValues {
    /// Whether it has lately met a long line, or a long log that another quota wrote.
    pub(super) fn are_expected(&self) -> bool {
        self.0.load(Relaxed) > 0
    }

    /// Takes in whether a batch met one.
    pub(super) fn note(&self, was_met: bool) {
        match was_met {
            true => self.0.store(BATCHES, Relaxed),
            false => _ = (self.0).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)),
        }
    }
}
