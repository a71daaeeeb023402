//! Which readers may still see memory that has been replaced, where threads have no storage of
//! their own. All readers share one count, and memory is freed when that is seen to be 0.

use crate::sync::{AcqRel, AtomicU64, Release};

static GUARDS: AtomicU64 = AtomicU64::new(0);

/// While this lives, nothing that its thread loads from a directory is freed.
pub(crate) struct Guard(());

#[inline]
pub(crate) fn pin() -> Guard {
    // Pairs with `oldest_epoch`: that sees this guard, or this thread sees the new pointers.
    GUARDS.fetch_add(1, AcqRel);
    Guard(())
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        // Pairs with `oldest_epoch`: this thread's reads come before any freeing.
        GUARDS.fetch_sub(1, Release);
    }
}

pub(super) fn end_epoch() -> u64 {
    0
}

/// Above 0 if no reader can see what was replaced before this call.
pub(super) fn oldest_epoch() -> u64 {
    (GUARDS.fetch_add(0, AcqRel) == 0).into()
}
