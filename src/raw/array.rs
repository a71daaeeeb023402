//! One shard's entries: an open-addressed hash table whose readers take no lock and write nothing.
//!
//! Entries come in chunks of eight. The chunks' headers are kept apart, and are small enough to stay
//! in cache, so a lookup has its branches settled before its one real miss. An entry's layout is
//! chosen when its array is made:
//!
//! ```text
//! | first word | a key `K`, or a key as words | more words of the slot | a rule of its own |
//! ```
//!
//! An entry is written under the array's lock, and its tag is published last. Removing it only
//! changes the tag. A key that is stored as words can be replaced by another: see [`reuse`].

mod entry;
mod header;
mod reuse;
mod tags;
mod writer;

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::ptr::NonNull;

use crossbeam_utils::CachePadded;

use self::entry::Chunk;
pub(crate) use self::entry::Entry;
use self::header::{Header, Stamp};
pub(crate) use self::reuse::{Reused, Sighting, Tries, Vacancy};
use self::tags::{Matches, SLOTS};
pub(crate) use self::writer::{NewKey, Writer};
use super::checked::Checked;
use super::cpu::prefetch;
use super::slot::{Cell, Word};
use crate::model::hint::{apart, less_likely};
use crate::sync::{Arc, AtomicU64, Mutex};

/// The types in an array.
pub(crate) trait Parts {
    type Key;
    /// What a slot can point at.
    type Heap: Send;
    /// What gives a slot's words their meaning. The array has one, and an entry can have its own.
    type Rule: Send + Sync;
    /// What readers see of the array as a whole.
    type Shared: Default + Send + Sync;
    /// What the array's lock guards, besides inserts.
    type Locked: Send;
}

/// What each entry of an array has room for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The words of a key, or 0 for a `Key`.
    pub(crate) key_words: u8,
    /// The words of a slot: at least 1.
    pub(crate) width: u8,
    pub(crate) has_own_rules: bool,
    /// Whether an entry can pass to another key. That needs keys that are words.
    pub(crate) reuses: bool,
}

#[repr(C)] // What a lookup reads comes first, in one cache line.
pub(crate) struct Array<P: Parts> {
    /// One for each chunk, and never empty.
    headers: Box<[Header]>,
    /// `SLOTS` for each chunk, each `stride` bytes.
    entries: NonNull<u8>,
    slots: usize,
    stride: usize,
    pub(crate) rule: Arc<P::Rule>,
    shape: Shape,
    /// The bits of a slot's number that name its group: as many entries as fit two cache lines.
    group_mask: u8,
    pub(crate) shared: P::Shared,
    /// Where in an entry the further words and the rule are.
    rest_offset: usize,
    rule_offset: usize,
    capacity: usize,
    checked: Box<[Checked]>,
    locked: CachePadded<Mutex<Locked<P::Locked>>>,
    owns: PhantomData<(P::Key, Cell<P::Heap>)>,
}

#[repr(C)] // What an insert reads shares a line with the lock.
struct Locked<S> {
    /// The entries ever written, and those of them that have not been removed.
    written: usize,
    live: usize,
    state: S,
}

// SAFETY: it owns its entries as a `Box` would, and all that is in them is `Send`.
unsafe impl<P: Parts<Key: Send + Sync>> Send for Array<P> {}
// SAFETY: an entry is written by one thread before its tag is published, and after that only its
// atomics change. Keys and rules are `Sync`, and a cell hands its heap to one thread at a time.
unsafe impl<P: Parts<Key: Send + Sync>> Sync for Array<P> {}

const CACHE_LINE: usize = 64;

impl<P: Parts> Array<P> {
    const KEY_OFFSET: usize = size_of::<AtomicU64>().next_multiple_of(align_of::<P::Key>());

    /// An array for at least `entries`. A `dense` one takes less memory, and a sparse one less time.
    pub(crate) fn new(
        entries: usize,
        dense: bool,
        shape: Shape,
        rule: Arc<P::Rule>,
        state: P::Locked,
    ) -> Self {
        let per_chunk = if dense { SLOTS * 7 / 8 } else { SLOTS * 5 / 8 };
        let chunks = entries.div_ceil(per_chunk).max(1);
        assert!(shape.width > 0 && u32::try_from(chunks.saturating_mul(SLOTS)).is_ok());
        let (key_end, align) = match usize::from(shape.key_words) {
            0 => (Self::KEY_OFFSET + size_of::<P::Key>(), align_of::<P::Key>()),
            words => ((1 + words) * size_of::<AtomicU64>(), 1),
        };
        let rest_offset = key_end.next_multiple_of(8);
        let rule_offset = rest_offset + usize::from(shape.width - 1) * size_of::<AtomicU64>();
        let end =
            rule_offset + usize::from(shape.has_own_rules) * size_of::<Option<Arc<P::Rule>>>();
        let stride = end.next_multiple_of(align.max(8));
        let layout = Self::layout(chunks, stride);
        // SAFETY: the size is not zero.
        let entries = NonNull::new(unsafe { alloc::alloc(layout) });
        let entries = entries.unwrap_or_else(|| alloc::handle_alloc_error(layout));
        for index in 0..chunks * SLOTS {
            // SAFETY: each entry starts with the room for a cell.
            unsafe {
                entries
                    .add(index * stride)
                    .cast()
                    .write(Cell::new(Word::<P::Heap>::GONE))
            };
        }
        let (written, live) = (0, 0);
        Self {
            headers: (0..chunks).map(|_| Header::default()).collect(),
            entries,
            slots: chunks * SLOTS,
            stride,
            rule,
            rest_offset,
            rule_offset,
            shape,
            group_mask: (SLOTS - (1 << (2 * CACHE_LINE / stride).clamp(1, SLOTS).ilog2())) as u8,
            shared: P::Shared::default(),
            // Entries that are reused fill their chunks evenly, so few keys overflow.
            capacity: chunks * per_chunk + usize::from(shape.reuses) * chunks * SLOTS / 16,
            checked: (0..chunks * SLOTS).map(|_| Checked::new(false)).collect(),
            locked: CachePadded::new(Mutex::new(Locked {
                written,
                live,
                state,
            })),
            owns: PhantomData,
        }
    }

    fn layout(chunks: usize, stride: usize) -> Layout {
        let size = chunks.saturating_mul(SLOTS).saturating_mul(stride);
        Layout::from_size_align(size, align_of::<P::Key>().max(2 * CACHE_LINE))
            .expect("a shard fits in memory")
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    /// One more than the highest [`Entry::index`].
    pub(crate) fn slots(&self) -> usize {
        self.slots
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.headers) + self.slots() * self.stride
    }

    /// The entry that a key takes if it is free, which a lookup can fetch without waiting for the tags.
    #[inline]
    fn favourite(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.slots as u64) >> 32) as usize
    }

    /// The first chunk to look in. It is under `headers.len()`.
    #[inline]
    fn home(&self, hash: u64) -> usize {
        self.favourite(hash) / SLOTS
    }

    #[inline(always)]
    fn after(&self, chunk: usize) -> usize {
        if chunk + 1 == self.headers.len() {
            0
        } else {
            chunk + 1
        }
    }

    /// The entry with this [`Entry::index`], if it was ever written.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Option<Entry<'_, P>> {
        let tags = self.headers.get(index / SLOTS)?.tags();
        // SAFETY: its tag says that it is written.
        tags.is_written(index % SLOTS)
            .then(|| unsafe { self.entry(index) })
    }

    /// Starts to fetch what a lookup of `hash` reads. Its key is stored as `key_words`.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64, key_words: usize) {
        prefetch(self.headers.as_ptr().wrapping_add(self.home(hash)).cast());
        self.prefetch_entry(self.chunk(self.home(hash)), hash, key_words);
    }

    /// Starts to fetch the two lines in which the key of `hash` most likely is, so that this miss
    /// overlaps the one for its tags.
    #[inline(always)]
    fn prefetch_entry(&self, home: Chunk<'_, P>, hash: u64, key_words: usize) {
        let may_be_narrow = key_words == 1 || key_words == 0 && size_of::<P::Key>() <= 8;
        let mut start = home.start;
        // A whole chunk of the narrowest entries is two lines.
        if !may_be_narrow || home.stride != 2 * CACHE_LINE / SLOTS {
            if may_be_narrow {
                less_likely();
            }
            start = home.address(self.favourite(hash) & usize::from(self.group_mask));
        }
        prefetch(start);
        prefetch(start.wrapping_add(CACHE_LINE));
    }

    /// A chunk's stamp, and then its slots that have the tag of `hash`.
    ///
    /// # Safety
    /// The chunk exists.
    #[inline(always)]
    unsafe fn candidates(&self, chunk: usize, hash: u64) -> (Stamp<'_>, Matches) {
        // SAFETY: the caller's promise.
        let stamp = unsafe { self.headers.get_unchecked(chunk) }.stamp();
        (stamp, stamp.header.tags().matching(hash))
    }

    /// The entry with this [`Entry::index`], if it is live and has the key. In an array that reuses
    /// entries it could be another key's at once, so use [`Array::find`] there.
    #[inline(always)]
    pub(crate) fn find_at(
        &self,
        index: usize,
        words: &[u64],
        is_key: impl Fn(&P::Key) -> bool,
    ) -> Option<Entry<'_, P>> {
        let stamp = self.headers.get(index / SLOTS)?.stamp();
        stamp.header.tags().is_live(index % SLOTS).then_some(())?;
        // SAFETY: its tag says that it is written.
        let entry = unsafe { self.entry(index) };
        Sighting::of(entry, stamp, words, is_key).map(|_| entry)
    }

    /// The live entry whose key is `words`, or if there are none, the one that `is_key` accepts.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        hash: u64,
        words: &[u64],
        is_key: impl Fn(&P::Key) -> bool,
    ) -> Result<Sighting<'_, P>, Vacancy<'_, P>> {
        let home = self.chunk(self.home(hash));
        self.prefetch_entry(home, hash, words.len());
        // SAFETY: `home` gives a chunk that exists.
        let (first, mut candidates) = unsafe { self.candidates(home.number, hash) };
        // SAFETY: it is given only candidates, whose tags say that they are written.
        let entry = |chunk, slot| unsafe { Chunk::entry(chunk, slot) };
        // Nearly every key is the first candidate or has none, which is quicker to see outside the loop.
        match candidates.first() {
            Some(slot) => match Sighting::of(entry(home, slot), first, words, &is_key) {
                Some(found) => return Ok(found),
                None => apart(()),
            },
            None if !first.has_overflow(hash) => {
                return Err(apart(Vacancy::new(self, hash, first)));
            }
            None => apart(()),
        }
        let (mut chunk, mut stamp) = (home, first);
        candidates = candidates.after_first();
        // This ends, because some chunk was never full, and so has no overflow.
        loop {
            while let Some(slot) = candidates.first() {
                if let Some(found) = Sighting::of(entry(chunk, slot), stamp, words, &is_key) {
                    return Ok(found);
                }
                candidates = candidates.after_first();
            }
            if !stamp.has_overflow(hash) {
                return Err(Vacancy::new(self, hash, first));
            }
            chunk = self.chunk(self.after(chunk.number));
            // SAFETY: `after` gives a chunk that exists.
            (stamp, candidates) = unsafe { self.candidates(chunk.number, hash) };
        }
    }
}

impl<P: Parts> Drop for Array<P> {
    fn drop(&mut self) {
        for (chunk, header) in self.headers.iter().enumerate() {
            for slot in header.tags().written() {
                // SAFETY: the entry is written, and this is its last use.
                unsafe { self.entry(chunk * SLOTS + slot).drop_parts() };
            }
        }
        // SAFETY: it came from `alloc` with this layout.
        unsafe {
            alloc::dealloc(
                self.entries.as_ptr(),
                Self::layout(self.headers.len(), self.stride),
            )
        };
    }
}

#[cfg(all(test, not(penstock_loom)))]
mod tests {
    use super::*;

    struct Words;

    impl Parts for Words {
        type Key = ();
        type Heap = ();
        type Rule = ();
        type Shared = ();
        type Locked = ();
    }

    #[test]
    fn an_index_finds_only_the_live_entry_of_the_same_key() {
        let shape = Shape {
            key_words: 1,
            width: 1,
            has_own_rules: false,
            reuses: false,
        };
        let array = Array::<Words>::new(4, false, shape, Arc::new(()), ());
        let add = |key| {
            array
                .lock()
                .place(0, NewKey::Words(&[key]), None, true, |_| ())
                .index()
        };
        let (dropped, other) = (add(7), add(8));
        array.lock().remove(dropped);
        let live = add(7);
        for index in 0..2 * array.slots() {
            let found = array.find_at(index, &[7], |()| false).map(Entry::index);
            assert_eq!(found, (index == live).then_some(live), "{dropped}, {other}");
        }
    }
}
