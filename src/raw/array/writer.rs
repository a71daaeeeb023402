//! Adding entries to an array and removing them, under its lock.
//!
//! That lock does not keep out a new key that [reuses](super::reuse) an entry. So a writer also locks
//! each chunk that it changes, or that it needs to stay as it is.

use std::ops::Range;

use super::header::Header;
use super::tags::{SLOTS, Tags};
use super::{Array, Entry, Locked, Parts};
use crate::model::hint::less_likely;
use crate::sync::{Arc, MutexGuard};

/// A key to store.
pub(crate) enum NewKey<'a, K> {
    Words(&'a [u64]),
    Owned(K),
}

/// A locked array.
pub(crate) struct Writer<'a, P: Parts> {
    array: &'a Array<P>,
    locked: MutexGuard<'a, Locked<P::Locked>>,
    /// Whether other threads may reuse entries.
    is_shared: bool,
    /// The chunks that it keeps locked.
    chunks: Range<usize>,
}

impl<P: Parts> Array<P> {
    #[inline]
    pub(crate) fn lock(&self) -> Writer<'_, P> {
        self.writer(self.locked.lock())
    }

    /// Locks it, and also keeps other threads from adding a key with `hash` in an idle one's place.
    /// `None` unless `is_wanted` holds under the lock.
    #[inline(always)]
    pub(crate) fn lock_home(
        &self,
        hash: u64,
        is_wanted: impl FnOnce() -> bool,
    ) -> Option<Writer<'_, P>> {
        let (locked, home) = (self.locked.lock(), self.home(hash));
        is_wanted().then_some(())?;
        if self.shape.reuses {
            self.headers[home].lock();
        }
        let chunks = home..home + usize::from(self.shape.reuses);
        Some(Writer {
            array: self,
            locked,
            is_shared: self.shape.reuses,
            chunks,
        })
    }

    pub(crate) fn try_lock(&self) -> Option<Writer<'_, P>> {
        Some(self.writer(self.locked.try_lock()?))
    }

    /// A writer for an array that no other thread has.
    pub(crate) fn lock_unshared(&mut self) -> Writer<'_, P> {
        let mut writer = self.lock();
        writer.is_shared = false;
        writer
    }

    #[inline]
    fn writer<'a>(&'a self, locked: MutexGuard<'a, Locked<P::Locked>>) -> Writer<'a, P> {
        Writer {
            array: self,
            locked,
            is_shared: self.shape.reuses,
            chunks: 0..0,
        }
    }
}

impl<'a, P: Parts> Writer<'a, P> {
    /// The live entries.
    #[inline]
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

    pub(crate) fn slots(&self) -> usize {
        self.array.slots
    }

    #[inline]
    pub(crate) fn state(&mut self) -> &mut P::Locked {
        &mut self.locked.state
    }

    /// `chunks` include those that it has locked so far.
    #[inline]
    fn lock_chunks(&mut self, chunks: Range<usize>) {
        if self.is_shared && self.chunks != chunks {
            let others = chunks.clone().filter(|chunk| !self.chunks.contains(chunk));
            others.for_each(|chunk| self.array.headers[chunk].lock());
            self.chunks = chunks;
        }
    }

    /// The live entries, which keep their keys until the writer is dropped.
    #[inline]
    pub(crate) fn entries(&mut self) -> impl Iterator<Item = Entry<'a, P>> + use<'a, P> {
        let array = self.array;
        self.lock_chunks(0..array.headers.len());
        array
            .headers
            .iter()
            .enumerate()
            .flat_map(move |(chunk, header)| {
                // SAFETY: its tag says that it is written.
                (header.tags().live()).map(move |slot| unsafe { array.entry(chunk * SLOTS + slot) })
            })
    }

    #[inline(always)]
    fn change(&self, chunk: usize, change: impl FnOnce(&Header)) {
        let header = &self.array.headers[chunk];
        if !self.is_shared || self.chunks.contains(&chunk) {
            return change(header);
        }
        less_likely();
        header.lock();
        change(header);
        header.unlock();
    }

    #[inline(always)]
    fn retag(&self, index: usize, retag: impl FnOnce(Tags, usize) -> Tags) {
        self.change(index / SLOTS, |header| {
            header.set_tags(retag(header.tags(), index % SLOTS))
        });
    }

    /// Adds an entry to an array that is not full and has the shape for it. `fill` writes its slot,
    /// which starts as gone, before any reader can see it. Unless `is_findable`, readers reach it
    /// only by its index until [`Writer::make_findable`].
    #[inline(always)]
    pub(crate) fn place(
        &mut self,
        hash: u64,
        key: NewKey<'_, P::Key>,
        rule: Option<Arc<P::Rule>>,
        is_findable: bool,
        fill: impl FnOnce(Entry<'a, P>),
    ) -> Entry<'a, P> {
        assert!(!self.is_full());
        let (array, mut chunk) = (self.array, self.array.home(hash));
        let favourite = array.favourite(hash) % SLOTS;
        let index = loop {
            // Only the holder of the array's lock changes which slots are written.
            match array.headers[chunk].tags().free_near(favourite) {
                Some(slot) => break chunk * SLOTS + slot,
                None => self.change(chunk, |header| header.set_overflow(hash)),
            }
            chunk = array.after(chunk);
        };
        // SAFETY: its tag says that it has never been written, and the lock keeps other writers out.
        let entry = unsafe { array.write_entry(index, key, rule) };
        fill(entry);
        self.retag(index, |tags, slot| match is_findable {
            true => tags.with_key(slot, hash),
            false => tags.without_key(slot),
        });
        self.locked.written += 1;
        self.locked.live += usize::from(is_findable);
        entry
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
        assert!(
            self.array.headers[index / SLOTS]
                .tags()
                .is_live(index % SLOTS)
        );
        self.retag(index, Tags::without_key);
        self.locked.live -= 1;
    }
}

impl<P: Parts> Drop for Writer<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        (self.chunks.clone()).for_each(|chunk| self.array.headers[chunk].unlock());
    }
}
