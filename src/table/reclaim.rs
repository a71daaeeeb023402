//! Frees a replaced array once no reader can see it. Under loom, it is kept until the table drops.

pub(super) use imp::Retired;
pub(crate) use imp::{Guard, collect, pin};

#[cfg(not(penstock_loom))]
mod imp {
    use std::marker::PhantomData;

    pub(crate) use crossbeam_epoch::{Guard, pin};

    /// Also gives the table the `Send` and `Sync` of what it owns.
    pub(crate) struct Retired<T>(PhantomData<Box<T>>);

    impl<T> Default for Retired<T> {
        fn default() -> Self {
            Self(PhantomData)
        }
    }

    impl<T: Send + 'static> Retired<T> {
        /// # Safety
        /// `old` came from `Box::into_raw`, and no guard made from now on can reach it.
        pub(crate) unsafe fn retire(&self, old: *mut T, guard: &Guard) {
            // SAFETY: the caller's promise; and `T` may be dropped on any thread at any time.
            unsafe { guard.defer_unchecked(move || drop(Box::from_raw(old))) };
        }
    }

    /// Frees what has been retired, as far as other threads' guards allow. Call it with no lock
    /// held, since it drops keys. What it leaves is freed by later calls of [`pin`].
    pub(crate) fn collect() {
        // Garbage is two epochs from being freed, and each flush can advance one.
        (0..3).for_each(|_| pin().flush());
    }
}

#[cfg(penstock_loom)]
mod imp {
    use crate::sync::{Acquire, AtomicPtr, Mutex};

    pub(crate) struct Guard;

    impl Drop for Guard {
        fn drop(&mut self) {}
    }

    pub(crate) fn pin() -> Guard {
        Guard
    }

    pub(crate) fn collect() {}

    pub(crate) struct Retired<T>(Mutex<Vec<AtomicPtr<T>>>);

    impl<T> Default for Retired<T> {
        fn default() -> Self {
            Self(Mutex::default())
        }
    }

    impl<T> Retired<T> {
        /// # Safety
        /// `old` came from `Box::into_raw`.
        pub(crate) unsafe fn retire(&self, old: *mut T, _guard: &Guard) {
            self.0.lock().push(AtomicPtr::new(old));
        }
    }

    impl<T> Drop for Retired<T> {
        fn drop(&mut self) {
            for old in self.0.lock().drain(..) {
                // SAFETY: the promise made to `retire`; and the table has no reader left.
                drop(unsafe { Box::from_raw(old.load(Acquire)) });
            }
        }
    }
}
