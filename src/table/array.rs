//! One shard's entries: chunks of seven slots, probed in order, each with a word of tags.
//!
//! Each of a tag word's low bytes is zero for an empty slot, or has its top bit set above seven
//! bits of the key's hash. The last byte has a bit for each eighth of the hashes that found this
//! chunk full and went on to the next, so most lookups of absent keys stop at once.
//!
//! The tags are apart from the slots. They are small enough to stay in cache, so a lookup has its
//! branches settled before its one real miss.

use std::cell::UnsafeCell;
use std::mem::{MaybeUninit, needs_drop};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::hint::prefetch;
use crate::sync::{Acquire, AtomicU64, LOOM, Relaxed, Release};

const SLOTS: usize = if LOOM { 2 } else { 7 };
/// The most entries a chunk, on average. In a small array the time goes to the mispredicted branch
/// for a key outside its home chunk, and memory matters little; in a large one it is the reverse.
const SPARSE: usize = SLOTS * 3 / 4;
const DENSE: usize = SLOTS - 1;
const SPARSE_UP_TO: usize = 4_096;
/// The lowest bit of each slot's tag.
const ONES: u64 = (u64::MAX / 0xFF) >> (8 * (8 - SLOTS));
/// The highest bit of each slot's tag.
const OCCUPIED: u64 = ONES << 7;

pub(crate) struct Array<K, V, M> {
    tags: Box<[AtomicU64]>,
    /// `SLOTS` for each word of tags.
    slots: Box<[Slot<K, V>]>,
    pub(crate) meta: M,
    capacity: usize,
}

struct Slot<K, V>(UnsafeCell<MaybeUninit<Entry<K, V>>>);

#[repr(C)]
struct Entry<K, V> {
    value: V,
    key: K,
}

// SAFETY: a slot is written by one thread before its tag is published, and is only shared after.
// Keys and values are handed to, and dropped by, any thread.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Slot<K, V> {}

#[inline(always)]
fn tag(hash: u64) -> u64 {
    hash & 0x7F | 0x80
}

#[inline(always)]
fn overflow_bit(hash: u64) -> u64 {
    1 << (56 + (hash >> 16 & 7))
}

/// The slot that a key takes if it is free, which a lookup can fetch without waiting for the tags.
#[inline(always)]
fn favourite(hash: u64) -> usize {
    ((hash >> 19 & 0xFF) as usize * SLOTS) >> 8
}

/// The slots whose top tag bits are set in `mask`.
#[inline(always)]
fn slots_in(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let slot = (mask != 0).then(|| mask.trailing_zeros() as usize / 8)?;
        mask &= mask - 1;
        Some(slot)
    })
}

/// The top bits of the tags that are that of `hash`, among others that are empty.
#[inline(always)]
fn matching(tags: u64, hash: u64) -> u64 {
    // The top bit of a tag that differs survives the subtraction.
    !(((tags ^ ((hash & 0x7F) * ONES)) | OCCUPIED) - ONES)
}

impl<K, V, M> Array<K, V, M> {
    /// An array with room for at least `entries`.
    pub(crate) fn new(entries: usize, meta: M) -> Self {
        let per_chunk = if entries <= SPARSE_UP_TO {
            SPARSE
        } else {
            DENSE
        };
        let chunks = entries.div_ceil(per_chunk);
        let slot = |_| Slot(UnsafeCell::new(MaybeUninit::uninit()));
        Self {
            tags: (0..chunks).map(|_| AtomicU64::new(0)).collect(),
            slots: (0..chunks * SLOTS).map(slot).collect(),
            meta,
            capacity: chunks * per_chunk,
        }
    }

    /// The entries that fit while probes stay short.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.tags) + size_of_val(&*self.slots)
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.tags.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(&self, chunk: usize) -> usize {
        if chunk + 1 == self.tags.len() {
            0
        } else {
            chunk + 1
        }
    }

    /// The entries of a chunk among those that `select` picks from its tags; and the tags.
    #[inline(always)]
    fn entries(
        &self,
        chunk: usize,
        select: impl FnOnce(u64) -> u64,
    ) -> Option<(impl Iterator<Item = &Entry<K, V>>, u64)> {
        // Pairs with the store in `insert_shared`, which follows the write of the slot.
        let tags = self.tags.get(chunk)?.load(Acquire);
        let entries = slots_in(select(tags) & tags & OCCUPIED).map(move |slot| {
            // SAFETY: the chunk exists, and `OCCUPIED` has bits for its slots only. This one's tag
            // is published, so it is initialised and is never written again.
            unsafe { (*self.slots.get_unchecked(chunk * SLOTS + slot).0.get()).assume_init_ref() }
        });
        Some((entries, tags))
    }

    /// Starts to fetch what a lookup of `hash` most likely reads.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        prefetch(self.tags.as_ptr().wrapping_add(self.home(hash)).cast());
        self.prefetch_favourite(hash);
    }

    #[inline(always)]
    fn prefetch_favourite(&self, hash: u64) {
        let slot = self.home(hash) * SLOTS + favourite(hash);
        prefetch_whole(self.slots.as_ptr().wrapping_add(slot));
    }

    /// The first entry with the tag of `hash`, which it starts to fetch. Its key is not compared.
    #[inline(always)]
    pub(crate) fn guess(&self, hash: u64) -> Option<(&K, &V)> {
        let entry = self.probe(hash, |_| true)?;
        prefetch_whole(entry);
        Some((&entry.key, &entry.value))
    }

    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, is_key: impl Fn(&K) -> bool) -> Option<&V> {
        self.prefetch_favourite(hash);
        Some(&self.probe(hash, |entry| is_key(&entry.key))?.value)
    }

    #[inline(always)]
    fn probe(&self, hash: u64, accept: impl Fn(&Entry<K, V>) -> bool) -> Option<&Entry<K, V>> {
        let (mut candidates, _) = self.entries(self.home(hash), |tags| matching(tags, hash))?;
        candidates
            .next()
            .filter(|entry| accept(entry))
            .or_else(|| self.probe_on(hash, accept))
    }

    /// For a key that is not the first match in its home chunk.
    #[cold]
    #[inline(always)]
    fn probe_on(&self, hash: u64, accept: impl Fn(&Entry<K, V>) -> bool) -> Option<&Entry<K, V>> {
        let mut chunk = self.home(hash);
        // This ends, because a chunk that is not full has no overflow bit, and one always exists.
        loop {
            let (mut candidates, tags) = self.entries(chunk, |tags| matching(tags, hash))?;
            if let Some(entry) = candidates.find(|entry| accept(entry)) {
                return Some(entry);
            }
            if tags & overflow_bit(hash) == 0 {
                return None;
            }
            chunk = self.after(chunk);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let chunks = (0..self.tags.len()).filter_map(|chunk| self.entries(chunk, |tags| tags));
        chunks
            .flat_map(|(entries, _)| entries)
            .map(|entry| (&entry.key, &entry.value))
    }

    /// Fills an array that is not yet shared. Gives each new value in its place, in order.
    pub(crate) fn fill(&mut self, entries: impl ExactSizeIterator<Item = (u64, K, V)>) -> Vec<&V> {
        assert!(self.iter().next().is_none() && entries.len() <= self.capacity());
        // SAFETY: `&mut self` shows that no other thread inserts.
        let insert = |(hash, key, value)| unsafe { self.insert_shared(hash, key, value) };
        entries.map(insert).collect()
    }

    /// Adds an entry to an array that is under its capacity.
    ///
    /// # Safety
    /// No other thread inserts at the same time.
    #[inline]
    pub(super) unsafe fn insert_shared(&self, hash: u64, key: K, value: V) -> &V {
        let mut chunk = self.home(hash);
        loop {
            // Only inserts write the tags, and the caller orders those.
            let tags = self.tags[chunk].load(Relaxed);
            let free = !tags & OCCUPIED;
            if free == 0 {
                // Releases, so that readers of this value still see the slots published before.
                self.tags[chunk].store(tags | overflow_bit(hash), Release);
                chunk = self.after(chunk);
                continue;
            }
            let from_favourite = free & (u64::MAX << (8 * favourite(hash)));
            let choice = if from_favourite == 0 {
                free
            } else {
                from_favourite
            };
            let slot = choice.trailing_zeros() as usize / 8;
            let place = self.slots[chunk * SLOTS + slot].0.get();
            // SAFETY: the slot has no tag, so no reader looks at it; and no other thread inserts.
            let value = unsafe { &(*place).write(Entry { value, key }).value };
            // Pairs with the load in `entries`.
            self.tags[chunk].store(tags | tag(hash) << (8 * slot), Release);
            return value;
        }
    }
}

impl<K, V, M> Drop for Array<K, V, M> {
    fn drop(&mut self) {
        for (tags, slots) in self.tags.iter().zip(self.slots.chunks_exact_mut(SLOTS)) {
            for slot in slots_in(tags.load(Acquire) & OCCUPIED) {
                // SAFETY: a tagged slot is initialised, and this is its last use.
                let Entry { value, key } = unsafe { slots[slot].0.get_mut().assume_init_read() };
                drop(value);
                if needs_drop::<K>() {
                    // A retired array is dropped inside some unrelated call, which a key's panic
                    // must not fail. The panic hook has reported it by then.
                    let _ = catch_unwind(AssertUnwindSafe(|| drop(key)));
                }
            }
        }
    }
}

/// Starts to fetch the first and the last cache line of a `T`.
#[inline(always)]
fn prefetch_whole<T>(address: *const T) {
    prefetch(address.cast());
    if size_of::<T>() > 16 {
        prefetch(address.cast::<u8>().wrapping_add(size_of::<T>() - 1));
    }
}
