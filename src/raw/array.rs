//! One shard's entries: an open-addressed hash table whose readers take no lock and write nothing.
//!
//! An entry is written once, under the array's lock, and its tag is published last. Removing it
//! only changes the tag; the key stays until the array is dropped. The tags are apart from the
//! entries, and small enough to stay in cache, so a lookup has its branches settled before its one
//! real miss. An entry's layout is chosen when its array is made:
//!
//! ```text
//! | first word | a key `K`, or a key as words | more words of the slot | a rule of its own |
//! ```

mod writer;

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::mem::needs_drop;
use std::ptr::NonNull;

use crossbeam_utils::CachePadded;

pub(crate) use self::writer::{NewKey, Writer};
use super::checked::Checked;
use super::cpu::prefetch;
use super::slot::{Cell, Slot};
use super::tags::{SLOTS, Tags};
use crate::model::hint::less_likely;
use crate::sync::{Acquire, Arc, AtomicU64, Mutex, contain_panic};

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
}

#[repr(C)] // What a lookup reads comes first, in one cache line.
pub(crate) struct Array<P: Parts> {
    /// One word for each chunk, and never empty.
    tags: Box<[AtomicU64]>,
    /// `SLOTS` for each chunk, each `stride` bytes.
    entries: NonNull<u8>,
    slots: usize,
    stride: usize,
    pub(crate) rule: Arc<P::Rule>,
    shape: Shape,
    pub(crate) shared: P::Shared,
    /// Where in an entry the further words and the rule are.
    rest_offset: usize,
    rule_offset: usize,
    capacity: usize,
    checked: Box<[Checked]>,
    locked: CachePadded<Mutex<Locked<P::Locked>>>,
    owns: PhantomData<(P::Key, Cell<P::Heap>)>,
}

struct Locked<S> {
    /// The entries ever written, and those of them that have not been removed.
    written: usize,
    live: usize,
    state: S,
}

// SAFETY: it owns its entries as a `Box` would, and all that is in them is `Send`.
unsafe impl<P: Parts<Key: Send + Sync>> Send for Array<P> {}
// SAFETY: an entry is written by one thread before its tag is published, and only shared after.
// Keys and rules are `Sync`, and a cell hands its heap to one thread at a time.
unsafe impl<P: Parts<Key: Send + Sync>> Sync for Array<P> {}

/// A written entry of an array.
pub(crate) struct Entry<'a, P: Parts> {
    array: &'a Array<P>,
    start: NonNull<u8>,
}

impl<P: Parts> Clone for Entry<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Parts> Copy for Entry<'_, P> {}

impl<P: Parts> Array<P> {
    const KEY_OFFSET: usize = size_of::<AtomicU64>().next_multiple_of(align_of::<P::Key>());
    const ALIGN: usize = if align_of::<P::Key>() > 8 {
        align_of::<P::Key>()
    } else {
        8
    };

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
        let key_bytes = match shape.key_words {
            0 => size_of::<P::Key>(),
            words => 8 * usize::from(words),
        };
        let rest_offset = (Self::KEY_OFFSET + key_bytes).next_multiple_of(8);
        let rule_offset = rest_offset + usize::from(shape.width - 1) * size_of::<AtomicU64>();
        let end =
            rule_offset + usize::from(shape.has_own_rules) * size_of::<Option<Arc<P::Rule>>>();
        let stride = end.next_multiple_of(Self::ALIGN);
        let layout = Self::layout(chunks, stride);
        // SAFETY: the size is not zero.
        let entries = NonNull::new(unsafe { alloc::alloc(layout) });
        let (written, live) = (0, 0);
        Self {
            tags: (0..chunks).map(|_| AtomicU64::new(0)).collect(),
            entries: entries.unwrap_or_else(|| alloc::handle_alloc_error(layout)),
            slots: chunks * SLOTS,
            stride,
            rule,
            rest_offset,
            rule_offset,
            shape,
            shared: P::Shared::default(),
            capacity: chunks * per_chunk,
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
        Layout::from_size_align(size, Self::ALIGN).expect("a shard fits in memory")
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    /// One more than the highest [`Entry::index`].
    pub(crate) fn slots(&self) -> usize {
        self.slots
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.tags) + self.slots() * self.stride
    }

    /// The entry that a key takes if it is free, which a lookup can fetch without waiting for the tags.
    #[inline(always)]
    fn favourite(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.slots as u64) >> 32) as usize
    }

    /// The first chunk to look in. It is under `tags.len()`.
    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        self.favourite(hash) / SLOTS
    }

    #[inline(always)]
    fn after(&self, chunk: usize) -> usize {
        if chunk + 1 == self.tags.len() {
            0
        } else {
            chunk + 1
        }
    }

    /// # Safety
    /// The entry has been written, and this thread has seen its tag or wrote it.
    #[inline(always)]
    unsafe fn entry(&self, index: usize) -> Entry<'_, P> {
        if let Some(checked) = self.checked.get(index) {
            checked.read();
        }
        // SAFETY: a written entry is within the allocation.
        let start = unsafe { self.entries.add(index * self.stride) };
        Entry { array: self, start }
    }

    /// The entry with this [`Entry::index`], if it was ever written.
    pub(crate) fn at(&self, index: usize) -> Option<Entry<'_, P>> {
        // Pairs with the stores in `place` and `remove`.
        let tags = Tags(self.tags.get(index / SLOTS)?.load(Acquire));
        // SAFETY: its tag says that it is written.
        tags.is_written(index % SLOTS)
            .then(|| unsafe { self.entry(index) })
    }

    /// Starts to fetch what a lookup of `hash` most likely reads.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        prefetch(self.tags.as_ptr().wrapping_add(self.home(hash)).cast());
        self.prefetch_favourite(hash, true);
    }

    #[inline(always)]
    fn prefetch_favourite(&self, hash: u64, is_wide: bool) {
        let index = self.favourite(hash);
        let start = self.entries.as_ptr().wrapping_add(index * self.stride);
        prefetch(start);
        if is_wide {
            prefetch(start.wrapping_add(self.stride - 1));
        }
    }

    /// The live entry that `is_key` accepts. `is_wide` says that entries often span two lines.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        hash: u64,
        is_wide: bool,
        is_key: impl Fn(Entry<'_, P>) -> bool,
    ) -> Option<Entry<'_, P>> {
        self.prefetch_favourite(hash, is_wide);
        match self.candidates(self.home(hash), hash).0.next() {
            Some(entry) if is_key(entry) => Some(entry),
            _ => {
                less_likely();
                self.find_further(hash, is_key)
            }
        }
    }

    /// For a key that is not the first with its tag in its home chunk.
    #[inline(always)]
    fn find_further(
        &self,
        hash: u64,
        is_key: impl Fn(Entry<'_, P>) -> bool,
    ) -> Option<Entry<'_, P>> {
        let mut chunk = self.home(hash);
        // This ends, because a chunk that is not full always exists.
        loop {
            let (mut candidates, tags) = self.candidates(chunk, hash);
            if let Some(entry) = candidates.find(|&entry| is_key(entry)) {
                return Some(entry);
            } else if !tags.is_full() {
                return None;
            }
            chunk = self.after(chunk);
        }
    }

    /// A chunk's entries that have the tag of `hash`, and its tags.
    #[inline(always)]
    fn candidates(&self, chunk: usize, hash: u64) -> (impl Iterator<Item = Entry<'_, P>>, Tags) {
        // SAFETY: `home` and `after` give chunks that exist. `Acquire` pairs with `place`.
        let tags = Tags(unsafe { self.tags.get_unchecked(chunk) }.load(Acquire));
        // SAFETY: its tag says that it is written.
        let entry = move |slot| unsafe { self.entry(chunk * SLOTS + slot) };
        (tags.matching(hash).map(entry), tags)
    }

    /// The live entries, each with its [`Entry::index`].
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, Entry<'_, P>)> {
        self.tags.iter().enumerate().flat_map(move |(chunk, tags)| {
            // Pairs with the store in `place`.
            let indexes = Tags(tags.load(Acquire))
                .live()
                .map(move |slot| chunk * SLOTS + slot);
            // SAFETY: its tag says that it is written.
            indexes.map(|index| (index, unsafe { self.entry(index) }))
        })
    }
}

impl<'a, P: Parts> Entry<'a, P> {
    /// # Safety
    /// The array's shape has a `T` at `offset`.
    #[inline(always)]
    unsafe fn part<T>(self, offset: usize) -> NonNull<T> {
        // SAFETY: the caller's promise puts it within the entry.
        unsafe { self.start.add(offset).cast() }
    }

    /// Its place in its array.
    pub(crate) fn index(self) -> usize {
        (self.start.addr().get() - self.array.entries.addr().get()) / self.array.stride
    }

    #[inline(always)]
    pub(crate) fn cell(self) -> &'a Cell<P::Heap> {
        // SAFETY: every written entry starts with a cell, and lasts as long as its array.
        unsafe { self.part(0).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> Slot<'a, P::Heap> {
        let len = usize::from(self.array.shape.width - 1);
        // SAFETY: `place` has written this many words there.
        let rest = unsafe {
            NonNull::slice_from_raw_parts(self.part(self.array.rest_offset), len).as_ref()
        };
        let cell = self.cell();
        Slot { cell, rest }
    }

    /// The key, unless the array stores keys as words.
    #[inline(always)]
    pub(crate) fn key(self) -> Option<&'a P::Key> {
        // SAFETY: `place` has written a key there, if the shape has one.
        (self.array.shape.key_words == 0)
            .then(|| unsafe { self.part(Array::<P>::KEY_OFFSET).as_ref() })
    }

    /// The key's words. There are none if the array stores a `Key`.
    #[inline(always)]
    pub(crate) fn key_words(self) -> &'a [u64] {
        let len = self.array.shape.key_words.into();
        // SAFETY: `place` has written this many words there.
        unsafe { NonNull::slice_from_raw_parts(self.part(Array::<P>::KEY_OFFSET), len).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn own_rule(self) -> Option<&'a Arc<P::Rule>> {
        if !self.array.shape.has_own_rules {
            return None;
        }
        less_likely();
        // SAFETY: `place` has written an `Option` there, since the shape has one.
        unsafe { self.part::<Option<_>>(self.array.rule_offset).as_ref() }.as_ref()
    }

    /// Its own rule, or else its array's.
    #[inline(always)]
    pub(crate) fn rule(self) -> &'a Arc<P::Rule> {
        self.own_rule().unwrap_or(&self.array.rule)
    }
}

impl<P: Parts> Drop for Array<P> {
    fn drop(&mut self) {
        for (chunk, tags) in self.tags.iter().enumerate() {
            for slot in Tags(tags.load(Acquire)).written() {
                // SAFETY: the entry is written, with these parts, and this is their last use.
                unsafe {
                    let entry = self.entry(chunk * SLOTS + slot);
                    entry.part::<Cell<P::Heap>>(0).drop_in_place();
                    if self.shape.has_own_rules {
                        entry
                            .part::<Option<Arc<P::Rule>>>(self.rule_offset)
                            .drop_in_place();
                    }
                    if needs_drop::<P::Key>() && self.shape.key_words == 0 {
                        let key = entry.part::<P::Key>(Self::KEY_OFFSET).read();
                        // A replaced array is dropped inside some unrelated call, which a key's
                        // panic must not fail.
                        contain_panic(|| drop(key));
                    }
                }
            }
        }
        // SAFETY: it came from `alloc` with this layout.
        unsafe {
            alloc::dealloc(
                self.entries.as_ptr(),
                Self::layout(self.tags.len(), self.stride),
            )
        };
    }
}
