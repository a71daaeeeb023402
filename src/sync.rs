//! The only importer of atomics and locks, so that loom can stand in for all of them.

pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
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

/// Spaces out the attempts of one call.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    /// Pauses after a lost compare-and-swap, so that the winner keeps the cache line for a while.
    pub(crate) fn lost_race(&mut self) {
        if !LOOM {
            let spins = [0, 64, 32, 16][self.0.min(3) as usize];
            (0..spins).for_each(|_| std::hint::spin_loop());
        }
        self.0 += 1;
    }

    /// Pauses while another thread holds what this one needs; that thread may be pre-empted.
    pub(crate) fn blocked(&mut self) {
        #[cfg(penstock_loom)]
        loom::thread::yield_now();
        #[cfg(not(penstock_loom))]
        match self.0 {
            0..6 => (0..2 << self.0).for_each(|_| std::hint::spin_loop()),
            6..24 => std::thread::yield_now(),
            // Yielding alone never lets a holder of lower priority run.
            _ => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
        self.0 = self.0.saturating_add(1);
    }
}
