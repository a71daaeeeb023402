//! A sharded hash table whose readers take no lock and write nothing. It knows nothing of rates.
//!
//! - A shard is a pointer to an [`Array`], and a lock that writers take.
//! - A slot is written once, under the lock, and its tag is published last. Nothing is removed.
//! - To grow, shrink or drop entries, a writer builds a new array and swaps the pointer. Each array
//!   owns its keys, and the old one is freed once no reader's [`Guard`] can still see it.

mod array;
#[cfg(not(penstock_loom))]
mod reader;
mod retired;

/// Under loom no epoch ever ends, so replaced arrays are kept until the table drops.
#[cfg(penstock_loom)]
mod reader {
    pub(crate) struct Guard;

    impl Drop for Guard {
        fn drop(&mut self) {}
    }

    pub(crate) fn pin() -> Guard {
        Guard
    }

    pub(super) fn end_epoch() -> u64 {
        0
    }

    pub(super) fn oldest_epoch() -> u64 {
        0
    }
}

use std::marker::PhantomData;

use crossbeam_utils::CachePadded;

pub(crate) use self::array::Array;
pub(crate) use self::reader::{Guard, pin};
use self::retired::Retired;
use crate::sync::{AcqRel, Acquire, Arc, AtomicPtr, LOOM, Mutex, MutexGuard};

/// Enough that one shard of ten million keys is rebuilt in a millisecond or two.
pub(crate) const SHARDS: usize = if LOOM { 1 } else { 128 };

/// Keys `K` map to values `V`. Each array carries an `M`, and each shard's lock guards an `S`.
pub(crate) struct Table<K, V, M, S> {
    /// Dense, and away from the locks, so that readers' cache lines stay shared.
    arrays: [AtomicPtr<Array<K, V, M>>; SHARDS],
    locks: Box<[CachePadded<Mutex<Locked<S>>>]>,
    retired: CachePadded<Retired<Array<K, V, M>>>,
    /// Any thread may read and drop what the arrays hold.
    owns: PhantomData<Arc<Array<K, V, M>>>,
}

#[derive(Default)]
struct Locked<S> {
    len: usize,
    state: S,
}

/// The shard of a hash. The array uses other bits of it.
#[inline(always)]
pub(crate) fn shard_of(hash: u64) -> usize {
    (hash >> 8) as usize % SHARDS
}

impl<K, V, M: Clone, S: Default> Table<K, V, M, S> {
    pub(crate) fn new(meta: &M) -> Self {
        // The process's first guard registers with the kernel, which takes milliseconds.
        drop(pin());
        let empty = |_| AtomicPtr::new(Box::into_raw(Box::new(Array::new(0, meta.clone()))));
        Self {
            arrays: std::array::from_fn(empty),
            locks: (0..SHARDS).map(|_| CachePadded::default()).collect(),
            retired: CachePadded::new(Retired::new()),
            owns: PhantomData,
        }
    }

    /// A shard's array, as it is now. It may be replaced at any moment.
    #[inline(always)]
    pub(crate) fn array<'a>(&'a self, shard: usize, _guard: &'a Guard) -> &'a Array<K, V, M> {
        // SAFETY: the pointer is never null, and an array that was current while `_guard` lived is
        // not freed until that is dropped. `Acquire` pairs with the swap in `Writer::replace`.
        unsafe { &*self.arrays[shard].load(Acquire) }
    }

    /// Frees the replaced arrays that no reader can see, if they add up to more than `tolerated`
    /// bytes. It drops keys, so call it with no lock held.
    pub(crate) fn collect(&self, tolerated: usize) {
        self.retired.collect(tolerated);
    }

    pub(crate) fn lock<'a>(&'a self, shard: usize, guard: &'a Guard) -> Writer<'a, K, V, M, S> {
        self.writer(shard, self.locks[shard].lock(), guard)
    }

    pub(crate) fn try_lock<'a>(
        &'a self,
        shard: usize,
        guard: &'a Guard,
    ) -> Option<Writer<'a, K, V, M, S>> {
        Some(self.writer(shard, self.locks[shard].try_lock()?, guard))
    }

    fn writer<'a>(
        &'a self,
        shard: usize,
        locked: MutexGuard<'a, Locked<S>>,
        guard: &'a Guard,
    ) -> Writer<'a, K, V, M, S> {
        Writer {
            table: self,
            shard,
            array: self.array(shard, guard),
            locked,
        }
    }
}

impl<K, V, M, S> Drop for Table<K, V, M, S> {
    fn drop(&mut self) {
        for array in &self.arrays {
            // SAFETY: it came from `Box::into_raw`, and `&mut self` shows that no reader is left.
            drop(unsafe { Box::from_raw(array.load(Acquire)) });
        }
    }
}

/// A locked shard.
pub(crate) struct Writer<'a, K, V, M, S> {
    table: &'a Table<K, V, M, S>,
    shard: usize,
    array: &'a Array<K, V, M>,
    locked: MutexGuard<'a, Locked<S>>,
}

impl<'a, K, V, M, S> Writer<'a, K, V, M, S> {
    pub(crate) fn array(&self) -> &'a Array<K, V, M> {
        self.array
    }

    pub(crate) fn len(&self) -> usize {
        self.locked.len
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.array.capacity()
    }

    pub(crate) fn state(&mut self) -> &mut S {
        &mut self.locked.state
    }

    /// Adds a key that is not there, to a shard that is not full.
    pub(crate) fn insert(&mut self, hash: u64, key: K, value: V) {
        assert!(!self.is_full(), "a full shard is rebuilt before an insert");
        // SAFETY: only the holder of the shard's lock inserts into its published array.
        unsafe { self.array.insert_shared(hash, key, value) };
        self.locked.len += 1;
    }

    /// Publishes an array of `len` entries in place of the present one.
    pub(crate) fn replace(&mut self, array: Array<K, V, M>, len: usize) {
        let bytes = self.array.bytes();
        let new = Box::into_raw(Box::new(array));
        // The release pairs with `Table::array`, and publishes all that was put in the array.
        let old = self.table.arrays[self.shard].swap(new, AcqRel);
        // SAFETY: `new` is valid, and can only be retired later, while the guard that `'a` borrows lives.
        self.array = unsafe { &*new };
        self.locked.len = len;
        // SAFETY: `old` came from `Box::into_raw`, and the swap has put it out of new readers' reach.
        unsafe { self.table.retired.push(old, bytes) };
    }
}
