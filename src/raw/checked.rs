//! What lets loom see plain memory.

/// Stands for memory that is reached through a raw pointer, so that loom can check its uses: each
/// read must follow a write, and be ordered with every write. It is empty in any other build.
pub(crate) struct Checked(#[cfg(penstock_loom)] loom::cell::UnsafeCell<bool>);

// SAFETY: loom runs one thread at a time, and fails the model on any use that is not ordered.
#[cfg(penstock_loom)]
unsafe impl Sync for Checked {}

#[allow(unused_variables)]
impl Checked {
    #[inline]
    pub(crate) fn new(is_valid: bool) -> Self {
        Self(
            #[cfg(penstock_loom)]
            loom::cell::UnsafeCell::new(is_valid),
        )
    }

    #[inline(always)]
    pub(crate) fn read(&self) {
        // SAFETY: as for `Sync`.
        #[cfg(penstock_loom)]
        assert!(
            self.0.with(|valid| unsafe { *valid }),
            "a read of unwritten or freed memory"
        );
    }

    #[inline]
    pub(crate) fn write(&self, is_valid: bool) {
        // SAFETY: as for `Sync`.
        #[cfg(penstock_loom)]
        self.0.with_mut(|valid| unsafe { *valid = is_valid });
    }
}
