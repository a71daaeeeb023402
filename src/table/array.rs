//! One shard's entries: chunks of a tag word and seven slots, probed in order.
//!
//! Each of a tag word's low bytes is zero for an empty slot, or has its top bit set above seven
//! bits of the key's hash. The last byte has a bit for each eighth of the hashes that found this
//! chunk full and went on to the next, so most lookups of absent keys stop at once.

use std::cell::UnsafeCell;
use std::mem::{MaybeUninit, needs_drop, offset_of};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sync::{Acquire, AtomicU64, LOOM, Relaxed, Release};

const SLOTS: usize = if LOOM { 2 } else { 7 };
/// The most entries a chunk, on average. In a small array the time goes to the mispredicted branch
/// for a key outside its home chunk, and memory matters little; in a large one it is the reverse.
const SPARSE: usize = SLOTS.div_ceil(2);
const DENSE: usize = SLOTS - 1;
const SPARSE_UP_TO: usize = 4_096;
/// The lowest bit of each slot's tag.
const ONES: u64 = (u64::MAX / 0xFF) >> (8 * (8 - SLOTS));
/// The highest bit of each slot's tag.
const OCCUPIED: u64 = ONES << 7;

pub(crate) struct Array<K, V, M> {
    chunks: Box<[Chunk<K, V>]>,
    pub(crate) meta: M,
    capacity: usize,
}

#[repr(C)]
struct Chunk<K, V> {
    tags: AtomicU64,
    slots: [UnsafeCell<MaybeUninit<Slot<K, V>>>; SLOTS],
}

#[repr(C)]
struct Slot<K, V> {
    value: V,
    key: K,
}

// SAFETY: a slot is written by one thread before its tag is published, and is only shared after.
// Keys and values are handed to, and dropped by, any thread.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Chunk<K, V> {}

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

impl<K, V> Chunk<K, V> {
    /// Starts to fetch the slots, or of a large chunk the likeliest one, along with the tags.
    #[inline(always)]
    fn prefetch_slots(chunk: *const Self, hash: u64) {
        let (start, size) = (chunk.cast::<u8>(), size_of::<Slot<K, V>>());
        let (first, last) = match size_of::<Self>() {
            whole @ ..=128 => (whole / 2, whole - 1),
            _ => {
                let slot = offset_of!(Self, slots) + favourite(hash) * size;
                (slot, slot + size - 1)
            }
        };
        prefetch(start.wrapping_add(first));
        prefetch(start.wrapping_add(last));
    }

    /// The entries whose tag is that of `hash`, and the tag word.
    #[inline(always)]
    fn candidates(&self, hash: u64) -> (impl Iterator<Item = &Slot<K, V>>, u64) {
        self.entries(move |tags| {
            // The top bit of a tag that differs survives the subtraction.
            !(((tags ^ ((hash & 0x7F) * ONES)) | OCCUPIED) - ONES)
        })
    }

    /// The entries among those that `select` picks from the tag word; and that word.
    #[inline(always)]
    fn entries(&self, select: impl FnOnce(u64) -> u64) -> (impl Iterator<Item = &Slot<K, V>>, u64) {
        // Pairs with the store in `insert_shared`, which follows the write of the slot.
        let tags = self.tags.load(Acquire);
        let slots = slots_in(select(tags) & tags & OCCUPIED).map(|slot| {
            // SAFETY: `OCCUPIED` has bits for real slots only. This one's tag is published, so it
            // is initialised and is never written again.
            unsafe { (*self.slots.get_unchecked(slot).get()).assume_init_ref() }
        });
        (slots, tags)
    }
}

impl<K, V, M> Array<K, V, M> {
    /// An array with room for at least `entries`.
    pub(crate) fn new(entries: usize, meta: M) -> Self {
        let per_chunk = if entries <= SPARSE_UP_TO {
            SPARSE
        } else {
            DENSE
        };
        let count = entries.div_ceil(per_chunk);
        let chunk = |_| Chunk {
            tags: AtomicU64::new(0),
            slots: [const { UnsafeCell::new(MaybeUninit::uninit()) }; SLOTS],
        };
        Self {
            chunks: (0..count).map(chunk).collect(),
            meta,
            capacity: count * per_chunk,
        }
    }

    /// The entries that fit while probes stay short.
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.chunks)
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.chunks.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        if index + 1 == self.chunks.len() {
            0
        } else {
            index + 1
        }
    }

    /// Starts to fetch what a lookup of `hash` will most likely read.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        let chunk = self.chunks.as_ptr().wrapping_add(self.home(hash));
        prefetch(chunk.cast());
        Chunk::prefetch_slots(chunk, hash);
    }

    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, is_key: impl Fn(&K) -> bool) -> Option<&V> {
        let home = self.chunks.get(self.home(hash))?;
        Chunk::prefetch_slots(home, hash);
        match home.candidates(hash).0.next() {
            Some(slot) if is_key(&slot.key) => Some(&slot.value),
            _ => self.search(hash, is_key),
        }
    }

    /// For a key that is not the first match in its home chunk.
    #[cold]
    #[inline(always)]
    fn search(&self, hash: u64, is_key: impl Fn(&K) -> bool) -> Option<&V> {
        let mut index = self.home(hash);
        // This ends, because a chunk that is not full has no overflow bit, and one always exists.
        loop {
            let (mut candidates, tags) = self.chunks[index].candidates(hash);
            if let Some(slot) = candidates.find(|slot| is_key(&slot.key)) {
                return Some(&slot.value);
            }
            if tags & overflow_bit(hash) == 0 {
                return None;
            }
            index = self.after(index);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let slots = self
            .chunks
            .iter()
            .flat_map(|chunk| chunk.entries(|tags| tags).0);
        slots.map(|slot| (&slot.key, &slot.value))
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
        let mut index = self.home(hash);
        loop {
            let chunk = &self.chunks[index];
            // Only inserts write the tags, and the caller orders those.
            let tags = chunk.tags.load(Relaxed);
            let free = !tags & OCCUPIED;
            if free == 0 {
                // Releases, so that readers of this value still see the slots published before.
                chunk.tags.store(tags | overflow_bit(hash), Release);
                index = self.after(index);
                continue;
            }
            let from_favourite = free & (u64::MAX << (8 * favourite(hash)));
            let choice = if from_favourite == 0 {
                free
            } else {
                from_favourite
            };
            let slot = choice.trailing_zeros() as usize / 8;
            // SAFETY: the slot has no tag, so no reader looks at it; and no other thread inserts.
            let entry = unsafe { (*chunk.slots[slot].get()).write(Slot { value, key }) };
            let value = &entry.value;
            // Pairs with the load in `Chunk::entries`.
            chunk.tags.store(tags | tag(hash) << (8 * slot), Release);
            return value;
        }
    }
}

impl<K, V> Drop for Chunk<K, V> {
    #[inline]
    fn drop(&mut self) {
        for slot in slots_in(self.tags.load(Acquire) & OCCUPIED) {
            // SAFETY: a tagged slot is initialised, and this is its last use.
            let Slot { value, key } = unsafe { self.slots[slot].get_mut().assume_init_read() };
            drop(value);
            if needs_drop::<K>() {
                // A retired array is dropped inside some unrelated call, which a key's panic must
                // not fail. The panic hook has reported it by then.
                let _ = catch_unwind(AssertUnwindSafe(|| drop(key)));
            }
        }
    }
}

#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, valid for any address; SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, valid for any address.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    let _ = address;
}
