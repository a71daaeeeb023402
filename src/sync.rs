//! The only importer of atomics and locks, so that loom can stand in for all of them.

// Each set of features uses its own part of this.
#![allow(unused_imports, dead_code)]

pub(crate) use alloc::sync::{Arc, Weak};
/// For a static that orders nothing, and that loom therefore need not see.
#[cfg(target_has_atomic = "64")]
pub(crate) use core::sync::atomic::AtomicU64 as StaticU64;
pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
pub(crate) use core::sync::atomic::compiler_fence;
#[cfg(not(penstock_loom))]
pub(crate) use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence};
#[cfg(all(feature = "std", not(penstock_loom)))]
use std::sync as locks;
#[cfg(feature = "std")]
pub(crate) use std::sync::OnceLock;
#[cfg(feature = "std")]
use std::sync::{PoisonError, TryLockError};

#[cfg(feature = "std")]
pub(crate) use locks::MutexGuard;
#[cfg(penstock_loom)]
use loom::sync as locks;
#[cfg(penstock_loom)]
pub(crate) use loom::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(not(target_has_atomic = "64"))]
pub(crate) use portable_atomic::AtomicU64 as StaticU64;
#[cfg(not(feature = "std"))]
pub(crate) use spin::mutex::{SpinMutex as Mutex, SpinMutexGuard as MutexGuard};

#[cfg(not(penstock_loom))]
pub(crate) use self::StaticU64 as AtomicU64;

/// Whether this build is the one that loom checks, with tiny tables and a fixed hash seed.
pub(crate) const LOOM: bool = cfg!(penstock_loom);

/// A mutex without poisoning: whatever runs users' code under one leaves it whole on a panic.
#[cfg(feature = "std")]
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(locks::Mutex<T>);

#[cfg(feature = "std")]
impl<T> Mutex<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(locks::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// A read-write lock without poisoning, like [`Mutex`].
#[cfg(feature = "std")]
#[derive(Debug, Default)]
pub(crate) struct RwLock<T>(locks::RwLock<T>);

#[cfg(feature = "std")]
impl<T> RwLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(locks::RwLock::new(value))
    }

    pub(crate) fn read(&self) -> locks::RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> locks::RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that is set once.
#[cfg(not(feature = "std"))]
#[derive(Default)]
pub(crate) struct OnceLock<T>(spin::Once<T>);

#[cfg(not(feature = "std"))]
impl<T> OnceLock<T> {
    pub(crate) const fn new() -> Self {
        Self(spin::Once::new())
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.0.get()
    }

    pub(crate) fn get_or_init(&self, value: impl FnOnce() -> T) -> &T {
        self.0.call_once(value)
    }
}

/// Declares a static that is made at its first use, and under loom anew for each run of a model.
#[cfg(feature = "std")]
macro_rules! lazy_static {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(penstock_loom))]
        $(#[$doc])*
        static $name: std::sync::LazyLock<$type> = std::sync::LazyLock::new(|| $value);
        #[cfg(penstock_loom)]
        loom::lazy_static!(static ref $name: $type = $value;);
    };
}
#[cfg(feature = "std")]
pub(crate) use lazy_static;

/// Stores to an atomic that other threads read-modify-write.
///
/// loom gives impossible histories for a plain store there, so it gets a swap.
#[inline(always)]
pub(crate) fn store_release(atomic: &AtomicU64, value: u64) {
    if LOOM {
        atomic.swap(value, Release);
    } else {
        atomic.store(value, Release);
    }
}

/// Called after a lost compare-and-swap at the time `now`. Says whether it paused.
///
/// A chance collision is best retried at once, while this core has the cache line. A thread that
/// keeps losing instead stands back for a few microseconds, so that the line stops bouncing.
#[cfg(feature = "std")]
pub(crate) fn lost_race(now: u64) -> bool {
    const STREAK_GAP_NANOS: u64 = 250;
    const STREAK: u32 = 3;
    const SPINS: u32 = 192;
    std::thread_local! {
        /// The time of the last loss, and the losses that came in quick succession up to it.
        static LOSSES: core::cell::Cell<(u64, u32)> = const { core::cell::Cell::new((0, 0)) };
    }
    let (last, streak) = LOSSES.get();
    let streak = if now.wrapping_sub(last) < STREAK_GAP_NANOS {
        streak + 1
    } else {
        1
    };
    let pause = streak >= STREAK && !LOOM;
    LOSSES.set((now, streak % STREAK));
    if pause {
        (0..SPINS).for_each(|_| core::hint::spin_loop());
    }
    pause
}

#[cfg(not(feature = "std"))]
pub(crate) fn lost_race(_now: u64) -> bool {
    false
}

/// Spaces out the looks of a thread that needs what another holds; that one may be pre-empted.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    #[cold]
    pub(crate) fn pause(&mut self) {
        #[cfg(penstock_loom)]
        loom::thread::yield_now();
        #[cfg(not(penstock_loom))]
        match self.0 {
            #[cfg(feature = "std")]
            7..24 => std::thread::yield_now(),
            // Yielding alone never lets a holder of lower priority run.
            #[cfg(feature = "std")]
            24.. => std::thread::sleep(core::time::Duration::from_micros(50)),
            looks => (0..2 << looks.min(7)).for_each(|_| core::hint::spin_loop()),
        }
        self.0 = self.0.saturating_add(1);
    }
}

/// Runs users' code whose panic must not reach the caller, who has other work to finish. The panic
/// hook has reported it by then.
pub(crate) fn contain_panic(run: impl FnOnce()) {
    #[cfg(feature = "std")]
    let _ = std::panic::catch_unwind(core::panic::AssertUnwindSafe(run));
    #[cfg(not(feature = "std"))]
    run();
}
