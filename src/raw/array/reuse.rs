//! A new key takes the place of an idle one in its home chunk, with no lock but that chunk's.
//!
//! 1. Its lookup found no such key, and left a stamp of the home chunk.
//! 2. It holds the slot of an idle entry, so that no decision lands on the old key any more.
//! 3. It locks the chunk, unless that has changed since the stamp. So the key is still absent.
//! 4. It writes its key and its tag, unlocks the chunk, and lets go of the slot with its own state in it.
//!
//! A call that found the old key must not take the new key's state for it. Calls are of two sorts:
//!
//! - One that only reads or takes tokens loads the slot's first word *before* the key, and swaps
//!   only that word. Taking never repeats a word, and an entry is idle only once every word that it
//!   has had is older than any to come. So the swap fails if the key has changed. A state
//!   of several words is held to be stored, and the chunk's version is compared meanwhile.
//! - Any other first [fixes](Entry::fix) the entry, which is then never reused. A rebuild frees it.

use std::ptr;

use super::header::Stamp;
use super::tags::SLOTS;
use super::{Array, Entry, Parts};
use crate::raw::cpu::prefetch_to_write;
use crate::raw::slot::{Held, Rest, Seen};
use crate::sync::AtomicU64;

/// An entry that had some key, and its first word at that time.
pub(crate) struct Sighting<'a, P: Parts> {
    pub(crate) entry: Entry<'a, P>,
    /// It says that the slot is held if it may be another key's.
    pub(crate) seen: Seen,
    /// Of its chunk's stamp.
    ended: u32,
}

impl<P: Parts> Clone for Sighting<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Parts> Copy for Sighting<'_, P> {}

/// A key was absent from an array.
pub(crate) struct Vacancy<'a, P: Parts> {
    pub(crate) array: &'a Array<P>,
    hash: u64,
    /// Of its home chunk's stamp.
    ended: u32,
}

/// Which entries of its chunk a new key tries.
#[derive(Clone, Copy)]
pub(crate) enum Tries {
    Oldest = 1,
    All = SLOTS as isize,
}

/// An entry that has just passed to a new key, and its slot, which is still held.
pub(crate) struct Reused<'a, P: Parts> {
    pub(crate) entry: Entry<'a, P>,
    pub(crate) held: Held<'a, P::Heap>,
}

impl<'a, P: Parts> Sighting<'a, P> {
    /// `None` if the entry has another key. `stamp` is from before its tag was read.
    #[inline(always)]
    pub(super) fn of(
        entry: Entry<'a, P>,
        stamp: Stamp<'a>,
        words: &[u64],
        is_key: impl Fn(&P::Key) -> bool,
    ) -> Option<Self> {
        let ended = stamp.ended;
        if words.is_empty() {
            let seen = || entry.cell().load();
            return (entry.key().is_some_and(is_key)).then(|| Self {
                entry,
                seen: seen(),
                ended,
            });
        }
        // If this word is from before the key came, it is an idle one, and reads as it should.
        let seen = entry.cell().load();
        entry.has_words(words).then(|| {
            // The words of a longer key may have been read half way through a change.
            let is_whole = words.len() == 1 || stamp.current().is_some();
            let seen = if is_whole { seen } else { Seen::HELD };
            Self { entry, seen, ended }
        })
    }

    /// Whether its chunk is unchanged, and `test` accepts the entry's bit among the fixed ones. In an
    /// array that reuses nothing it is always true.
    #[inline(always)]
    fn check(self, test: impl FnOnce(bool) -> bool) -> bool {
        let Self { entry, ended, .. } = self;
        !entry.array.shape.reuses || {
            let index = entry.index_by_address();
            let stamp = Stamp {
                header: &entry.array.headers[index / SLOTS],
                ended,
            };
            stamp
                .current()
                .is_some_and(|begun| test(begun >> (index % SLOTS) & 1 == 1))
        }
    }

    /// Whether all that has been read of the entry so far is this key's.
    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.check(|_| true)
    }

    /// Whether the entry is this key's for good. If not, see [`Entry::fix`].
    #[inline]
    pub(crate) fn is_fixed(self) -> bool {
        self.check(|is_fixed| is_fixed)
    }

    /// The same, with the first word as it is now.
    #[inline]
    pub(crate) fn again(self) -> Self {
        let seen = self.entry.cell().load();
        let seen = if self.is_current() { seen } else { Seen::HELD };
        Self { seen, ..self }
    }
}

impl<P: Parts> Entry<'_, P> {
    #[inline]
    fn has_words(self, words: &[u64]) -> bool {
        let stored = self.key_words();
        stored.len() == words.len() && stored[..words.len()].equal(words)
    }

    /// Keeps the entry from being reused.
    #[inline]
    pub(crate) fn fix(self) {
        if self.array.shape.reuses {
            self.array.headers[self.index() / SLOTS].fix(self.index() % SLOTS);
        }
    }

    /// Fixes an entry that had the key `words`, and says whether it still has.
    #[inline]
    pub(crate) fn fix_if_it_has(self, words: &[u64]) -> bool {
        self.fix();
        // A reuse that had begun writes the key before it lets go of the slot.
        self.cell().settled();
        self.has_words(words)
    }
}

impl<P: Parts> Clone for Vacancy<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Parts> Copy for Vacancy<'_, P> {}

impl<'a, P: Parts> Vacancy<'a, P> {
    #[inline]
    pub(super) fn new(array: &'a Array<P>, hash: u64, home: Stamp<'a>) -> Self {
        let ended = home.ended;
        Self { array, hash, ended }
    }

    /// The same, copied field by field, so that only the branch that passes it on stores it.
    #[inline(always)]
    pub(crate) fn reload(&self) -> Self {
        Self { ..*self }
    }

    /// The live entries of its chunk.
    #[inline]
    pub(crate) fn entries(self) -> impl Iterator<Item = Entry<'a, P>> {
        let home = self.array.chunk(self.array.home(self.hash));
        let live = self.array.headers[home.number].tags().live();
        // SAFETY: its tag says that it is written.
        live.map(move |slot| unsafe { home.entry(slot) })
    }

    /// Gives the key the first entry that `hold_if_idle` holds, and has `write_key` put it there.
    /// `None` if there is none, or the chunk has changed.
    #[inline(always)]
    pub(crate) fn reuse(
        self,
        tries: Tries,
        hold_if_idle: impl Fn(Entry<'a, P>) -> Option<Held<'a, P::Heap>>,
        write_key: impl FnOnce(&[AtomicU64]),
    ) -> Option<Reused<'a, P>> {
        let Self { array, hash, ended } = self;
        let (home, favourite) = (array.chunk(array.home(hash)), array.favourite(hash));
        debug_assert!(array.shape.reuses);
        // SAFETY: `home` gives a chunk that exists.
        let (header, oldest) = unsafe {
            (
                array.headers.get_unchecked(home.number),
                home.oldest(favourite),
            )
        };
        prefetch_to_write(ptr::from_ref(header).cast());
        let stamp = Stamp { header, ended };
        let (begun, tags) = (stamp.current()?, header.tags());
        for slot in (0..tries as usize).map(|turn| (oldest ^ turn) % SLOTS) {
            if tags.is_live(slot)
                && begun >> slot & 1 == 0
                // SAFETY: its tag says that it is written.
                && let entry = unsafe { home.entry(slot) }
                && let Some(held) = hold_if_idle(entry)
            {
                stamp.try_lock(begun).then_some(())?;
                write_key(entry.key_words());
                header.set_tags(tags.with_key(slot, hash));
                stamp.unlock();
                return Some(Reused { entry, held });
            }
        }
        None
    }
}
