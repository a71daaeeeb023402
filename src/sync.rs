//! The only importer of atomics and locks, so that loom can stand in for all of them.

pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(not(penstock_loom))]
pub(crate) use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
pub(crate) use std::sync::{Arc, OnceLock};
use std::sync::{PoisonError, TryLockError};

#[cfg(penstock_loom)]
use loom::sync as imp;
#[cfg(not(penstock_loom))]
use std::sync as imp;

pub(crate) use imp::MutexGuard;
pub(crate) use imp::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

/// Whether this build is the one that loom checks, with tiny tables and a fixed hash seed.
pub(crate) const LOOM: bool = cfg!(penstock_loom);

/// A mutex without poisoning: whatever runs users' code under one leaves it whole on a panic.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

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
#[derive(Debug)]
pub(crate) struct RwLock<T>(imp::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::RwLock::new(value))
    }

    pub(crate) fn read(&self) -> imp::RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> imp::RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stores to an atomic that other threads read-modify-write.
///
/// loom gives impossible histories for a plain store there, so it gets a swap.
#[inline]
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
pub(crate) fn lost_race(now: u64) -> bool {
    const STREAK_GAP_NANOS: u64 = 250;
    const STREAK: u32 = 3;
    const SPINS: u32 = 192;
    thread_local! {
        /// The time of the last loss, and the losses that came in quick succession up to it.
        static LOSSES: std::cell::Cell<(u64, u32)> = const { std::cell::Cell::new((0, 0)) };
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
        (0..SPINS).for_each(|_| std::hint::spin_loop());
    }
    pause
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
            0..7 => (0..2 << self.0).for_each(|_| std::hint::spin_loop()),
            7..24 => std::thread::yield_now(),
            // Yielding alone never lets a holder of lower priority run.
            _ => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
        self.0 = self.0.saturating_add(1);
    }
}
