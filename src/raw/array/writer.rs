//! Adding entries to an array and removing them, under its lock.

use super::{Array, Entry, Locked, Parts};
use crate::raw::cpu::prefetch;
use crate::raw::slot::{Cell, Slot, Word};
use crate::raw::tags::{SLOTS, Tags};
use crate::sync::{Arc, AtomicU64, LOOM, MutexGuard, Relaxed, Release};

/// A key to store.
pub(crate) enum NewKey<'a, K> {
    Words(&'a [u64]),
    Owned(K),
}

impl<P: Parts> Array<P> {
    /// Starts to fetch the entry that a new key with `hash` most likely gets. Unlocking has to
    /// wait for the write to it.
    #[inline(always)]
    pub(crate) fn prefetch_free(&self, hash: u64) {
        if !LOOM {
            let index = self.first_free(hash).0;
            prefetch(self.entries.as_ptr().wrapping_add(index * self.stride));
        }
    }

    /// The index of the entry that a new key with `hash` gets, and the tags of its chunk.
    #[inline(always)]
    fn first_free(&self, hash: u64) -> (usize, Tags) {
        let mut chunk = self.home(hash);
        loop {
            // Only the lock's holder writes the tags. To anyone else they are just a hint.
            let tags = Tags(self.tags[chunk].load(Relaxed));
            if let Some(slot) = tags.free_from(self.favourite(hash) % SLOTS) {
                return (chunk * SLOTS + slot, tags);
            }
            chunk = self.after(chunk);
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Writer<'_, P> {
        let locked = self.locked.lock();
        Writer {
            array: self,
            locked,
        }
    }

    pub(crate) fn try_lock(&self) -> Option<Writer<'_, P>> {
        let locked = self.locked.try_lock()?;
        Some(Writer {
            array: self,
            locked,
        })
    }
}

/// A locked array.
pub(crate) struct Writer<'a, P: Parts> {
    array: &'a Array<P>,
    locked: MutexGuard<'a, Locked<P::Locked>>,
}

impl<'a, P: Parts> Writer<'a, P> {
    /// The live entries.
    pub(crate) fn len(&self) -> usize {
        self.locked.live
    }

    /// The entries that were removed, and still take up room.
    pub(crate) fn removed(&self) -> usize {
        self.locked.written - self.locked.live
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.locked.written >= self.array.capacity
    }

    #[inline]
    pub(crate) fn state(&mut self) -> &mut P::Locked {
        &mut self.locked.state
    }

    /// Adds an entry to an array that is not full and has the shape for it, and gives its index.
    /// `fill` writes its slot, which starts as gone, before any reader can see it. Unless
    /// `is_findable`, readers reach it only by its index until [`Writer::make_findable`].
    #[inline(always)]
    pub(crate) fn place(
        &mut self,
        (hash, key): (u64, NewKey<'_, P::Key>),
        rule: Option<Arc<P::Rule>>,
        is_findable: bool,
        fill: impl FnOnce(Slot<'_, P::Heap>),
    ) -> (usize, Entry<'a, P>) {
        let array = self.array;
        let has_shape = match &key {
            NewKey::Words(words) => {
                !words.is_empty() && words.len() == usize::from(array.shape.key_words)
            }
            NewKey::Owned(_) => array.shape.key_words == 0,
        };
        assert!(has_shape && !self.is_full() && (rule.is_none() || array.shape.has_own_rules));
        let (index, tags) = array.first_free(hash);
        let (chunk, slot) = (index / SLOTS, index % SLOTS);
        // SAFETY: the entry is within the allocation and was never tagged, so no reader looks at
        // it, and the lock keeps other writers out. `has_shape` and `new` give each part its room.
        let entry = unsafe {
            array.checked[index].write(true);
            let entry = array.entry(index);
            entry.part(0).write(Cell::new(Word::<P::Heap>::GONE));
            match key {
                NewKey::Owned(key) => entry.part(Array::<P>::KEY_OFFSET).write(key),
                NewKey::Words(words) => (entry.part::<u64>(Array::<P>::KEY_OFFSET).as_ptr())
                    .copy_from_nonoverlapping(words.as_ptr(), words.len()),
            }
            for word in 0..usize::from(array.shape.width - 1) {
                entry
                    .part::<AtomicU64>(array.rest_offset)
                    .add(word)
                    .write(AtomicU64::new(0));
            }
            if array.shape.has_own_rules {
                entry.part(array.rule_offset).write(rule);
            }
            entry
        };
        fill(entry.slot());
        let tags = match is_findable {
            true => tags.with_key(slot, hash),
            false => tags.without_key(slot),
        };
        // Pairs with the loads in `find`, `iter` and `at`.
        array.tags[chunk].store(tags.0, Release);
        self.locked.written += 1;
        self.locked.live += usize::from(is_findable);
        (index, entry)
    }

    /// Lets lookups of `hash` find an entry that was placed out of their sight.
    pub(crate) fn make_findable(&mut self, index: usize, hash: u64) {
        assert!(self.array.at(index).is_some());
        self.retag(index, |tags, slot| tags.with_key(slot, hash));
        self.locked.live += 1;
    }

    /// Keeps lookups from finding a live entry.
    #[inline]
    pub(crate) fn remove(&mut self, index: usize) {
        self.retag(index, |tags, slot| {
            assert!(tags.is_live(slot));
            tags.without_key(slot)
        });
        self.locked.live -= 1;
    }

    #[inline]
    fn retag(&mut self, index: usize, change: impl FnOnce(Tags, usize) -> Tags) {
        let tags = &self.array.tags[index / SLOTS];
        // Only the lock's holder writes the tags. The release is as in `place`.
        tags.store(change(Tags(tags.load(Relaxed)), index % SLOTS).0, Release);
    }
}
