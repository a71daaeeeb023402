//! loom, with a way to stop a thread before any one of its steps.
//!
//! loom always lets a thread run on in the end, so by itself it cannot tell a call that waits for
//! another thread from one that does not. A step is a use of an atomic or of a mutex.

use std::cell::Cell;

pub use loom::{cell, hint, lazy_static, model, thread, thread_local};

/// The steps still to be let through, and what to do before the next.
type Stop = (usize, Box<dyn FnOnce()>);

// All the threads of a model share this, since loom runs them on one real thread.
std::thread_local!(static STOP: Cell<Option<Stop>> = const { Cell::new(None) });

/// Runs `work`, which stands still after `steps` steps until `meanwhile` has returned. No other
/// thread may be running. If `work` has no more steps than that, `meanwhile` is not run.
pub fn stop_after<R>(
    steps: usize,
    work: impl FnOnce() -> R,
    meanwhile: impl FnOnce() + 'static,
) -> R {
    STOP.set(Some((steps, Box::new(meanwhile))));
    let result = work();
    STOP.take();
    result
}

fn step() {
    match STOP.take() {
        Some((0, meanwhile)) => meanwhile(),
        Some((steps, meanwhile)) => STOP.set(Some((steps - 1, meanwhile))),
        None => {}
    }
}

pub mod sync {
    pub use loom::sync::{Arc, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

    /// One of loom's types. Each call of a method goes through `deref`, and so is a step.
    #[derive(Debug, Default)]
    #[repr(transparent)]
    pub struct Stepped<T>(T);

    impl<T> std::ops::Deref for Stepped<T> {
        type Target = T;

        fn deref(&self) -> &T {
            super::step();
            &self.0
        }
    }

    macro_rules! stepped {
        ($($module:ident::$name:ident $(<$parameter:ident>)? ($value:ty)),*) => {$(
            pub type $name $(<$parameter>)? = Stepped<$module::$name $(<$parameter>)?>;

            impl $(<$parameter>)? $name $(<$parameter>)? {
                #[track_caller]
                pub fn new(value: $value) -> Self {
                    Self($module::$name::new(value))
                }
            }
        )*};
    }

    use loom::sync as plain;
    stepped!(plain::Mutex<T>(T));

    pub mod atomic {
        use loom::sync::atomic as plain;
        pub use loom::sync::atomic::{Ordering, fence};

        use super::Stepped;

        stepped!(plain::AtomicBool(bool), plain::AtomicPtr<T>(*mut T));
        stepped!(plain::AtomicU32(u32), plain::AtomicU64(u64));
        stepped!(plain::AtomicUsize(usize));
    }
}
