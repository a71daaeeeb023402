//! The parts of one entry of an array.

use std::hint::select_unpredictable;
use std::mem::needs_drop;
use std::ptr::NonNull;

use super::tags::SLOTS;
use super::{Array, NewKey, Parts};
use crate::model::hint::less_likely;
use crate::raw::cpu::prefetch_to_write;
use crate::raw::slot::{Cell, Seen, Slot};
use crate::sync::{Arc, AtomicU64, contain_panic};

/// A written entry of an array.
pub(crate) struct Entry<'a, P: Parts> {
    pub(crate) array: &'a Array<P>,
    start: NonNull<u8>,
    index: usize,
}

impl<P: Parts> Clone for Entry<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Parts> Copy for Entry<'_, P> {}

/// Where the entries of a chunk are, if it exists.
pub(super) struct Chunk<'a, P: Parts> {
    array: &'a Array<P>,
    pub(super) number: usize,
    pub(super) start: *mut u8,
    pub(super) stride: usize,
}

impl<P: Parts> Clone for Chunk<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Parts> Copy for Chunk<'_, P> {}

impl<'a, P: Parts> Chunk<'a, P> {
    #[inline(always)]
    pub(super) fn address(self, slot: usize) -> *mut u8 {
        self.start.wrapping_add(slot * self.stride)
    }

    /// The slot with the lowest first word, in the half of the chunk where the entry `near` is. Words
    /// rise with time, so it is the most likely to be idle. It is found with no branch.
    ///
    /// # Safety
    /// The chunk exists.
    #[inline(always)]
    pub(super) unsafe fn oldest(self, near: usize) -> usize {
        let first = near & (SLOTS / 2);
        let half = self.address(first);
        prefetch_to_write(half);
        // SAFETY: `Array::new` has written a cell at the start of every entry.
        let cell = |slot: usize| unsafe { &*half.add(slot * self.stride).cast::<Cell<P::Heap>>() };
        let word = |slot| (cell(slot).load(), slot);
        let lower = |a: (Seen, _), b: (Seen, _)| select_unpredictable(b.0 < a.0, b, a);
        first + (1..SLOTS / 2).map(word).fold(word(0), lower).1
    }

    /// # Safety
    /// The entry that is `slot` places from its start has been written, and this thread has seen its
    /// tag or wrote it.
    #[inline(always)]
    pub(super) unsafe fn entry(self, slot: usize) -> Entry<'a, P> {
        let (array, index) = (self.array, self.number * SLOTS + slot);
        if let Some(checked) = array.checked.get(index) {
            checked.read();
        }
        // SAFETY: a written entry is within the allocation.
        let start = unsafe { NonNull::new_unchecked(self.address(slot)) };
        Entry {
            array,
            start,
            index,
        }
    }
}

impl<P: Parts> Array<P> {
    #[inline(always)]
    pub(super) fn chunk(&self, number: usize) -> Chunk<'_, P> {
        Chunk {
            array: self,
            number,
            start: (self.entries.as_ptr()).wrapping_add(number * SLOTS * self.stride),
            stride: self.stride,
        }
    }

    /// # Safety
    /// The entry has been written, and this thread has seen its tag or wrote it.
    #[inline(always)]
    pub(super) unsafe fn entry(&self, index: usize) -> Entry<'_, P> {
        // SAFETY: the caller's promise.
        unsafe { self.chunk(0).entry(index) }
    }

    /// Writes all of an entry but its first word, which is gone.
    ///
    /// # Safety
    /// It exists, has never been written, and no other thread writes it.
    #[inline(always)]
    pub(super) unsafe fn write_entry(
        &self,
        index: usize,
        key: NewKey<'_, P::Key>,
        rule: Option<Arc<P::Rule>>,
    ) -> Entry<'_, P> {
        let key_words = usize::from(self.shape.key_words);
        let has_shape = match &key {
            NewKey::Words(words) => key_words > 0 && words.len() == key_words,
            NewKey::Owned(_) => key_words == 0,
        };
        assert!(has_shape && (rule.is_none() || self.shape.has_own_rules));
        self.checked[index].write(true);
        // SAFETY: the entry has no tag, so no reader looks at these parts. `has_shape` and `Array::new` give
        // each part its room.
        unsafe {
            let entry = self.entry(index);
            let words = entry.part::<AtomicU64>(0);

            match key {
                NewKey::Owned(key) => entry.part(Self::KEY_OFFSET).write(key),
                NewKey::Words(&[word]) => words.add(1).write(AtomicU64::new(word)),
                NewKey::Words(key) => (key.iter().enumerate())
                    .for_each(|(at, &word)| words.add(1 + at).write(AtomicU64::new(word))),
            }
            for at in 0..usize::from(self.shape.width - 1) {
                (entry.part::<AtomicU64>(self.rest_offset).add(at)).write(AtomicU64::new(0));
            }
            if self.shape.has_own_rules {
                entry.part(self.rule_offset).write(rule);
            }
            entry
        }
    }
}

impl<'a, P: Parts> Entry<'a, P> {
    /// # Safety
    /// The array's shape has a `T` at `offset`.
    #[inline]
    unsafe fn part<T>(self, offset: usize) -> NonNull<T> {
        // SAFETY: the caller's promise puts it within the entry.
        unsafe { self.start.add(offset).cast() }
    }

    /// Its place in its array.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.index
    }

    /// The same, worked out anew. A rare branch that uses this costs the common one no register.
    #[inline]
    pub(crate) fn index_by_address(self) -> usize {
        (self.start.addr().get() - self.array.entries.addr().get()) / self.array.stride
    }

    #[inline]
    pub(crate) fn cell(self) -> &'a Cell<P::Heap> {
        // SAFETY: every written entry starts with a cell, and lasts as long as its array.
        unsafe { self.part(0).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> Slot<'a, P::Heap> {
        let (offset, len) = (
            self.array.rest_offset,
            usize::from(self.array.shape.width - 1),
        );
        // SAFETY: `write_entry` has written this many words there.
        let rest = unsafe { NonNull::slice_from_raw_parts(self.part(offset), len).as_ref() };
        let cell = self.cell();
        Slot { cell, rest }
    }

    /// The key, unless the array stores keys as words.
    #[inline]
    pub(crate) fn key(self) -> Option<&'a P::Key> {
        // SAFETY: `write_entry` has written a key there, if the shape has one.
        (self.array.shape.key_words == 0)
            .then(|| unsafe { self.part(Array::<P>::KEY_OFFSET).as_ref() })
    }

    /// The key's words. There are none if the array stores a `Key`.
    #[inline]
    pub(crate) fn key_words(self) -> &'a [AtomicU64] {
        let (offset, len) = (size_of::<AtomicU64>(), self.array.shape.key_words.into());
        // SAFETY: `write_entry` has written this many words there.
        unsafe { NonNull::slice_from_raw_parts(self.part(offset), len).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn own_rule(self) -> Option<&'a Arc<P::Rule>> {
        if !self.array.shape.has_own_rules {
            return None;
        }
        less_likely();
        // SAFETY: `write_entry` has written an `Option` there, since the shape has one.
        unsafe { self.part::<Option<_>>(self.array.rule_offset).as_ref() }.as_ref()
    }

    /// Its own rule, or else its array's.
    #[inline]
    pub(crate) fn rule(self) -> &'a Arc<P::Rule> {
        self.own_rule().unwrap_or(&self.array.rule)
    }

    /// # Safety
    /// The entry is not used again.
    #[inline(always)]
    pub(super) unsafe fn drop_parts(self) {
        let array = self.array;
        // SAFETY: `write_entry` has written these parts, and this is their last use.
        unsafe {
            self.part::<Cell<P::Heap>>(0).drop_in_place();
            if array.shape.has_own_rules {
                (self.part::<Option<Arc<P::Rule>>>(array.rule_offset)).drop_in_place();
            }
            if needs_drop::<P::Key>() && array.shape.key_words == 0 {
                let key = self.part::<P::Key>(Array::<P>::KEY_OFFSET).read();
                // A replaced array is dropped inside some unrelated call, which a key's panic must
                // not fail.
                contain_panic(|| drop(key));
            }
        }
    }
}
