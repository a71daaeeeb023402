//! The atomic word in which one bucket lives.
//!
//! | Top bit | The word is | Changed by |
//! |---|---|---|
//! | 0 | the whole state, packed by its algorithm | compare-and-swap, lock-free |
//! | 1 | a pointer to a [`Spill`], for state that no word holds | swapping in `HELD` to own it |
//! | 1 | `HELD`: a thread owns the state for a moment | that thread |
//! | 1 | `MOVED`: the state has left for a rebuilt shard, or was evicted | nobody |
//!
//! A state moves between the first two forms whenever it starts or stops fitting.
//!
//! In a table for two joined limits, a cell has an extra word for the second, which saves the cache
//! miss of a spill. No compare-and-swap covers both, so such a cell is held for each change.
//!
//! Every write releases and every read acquires. That hands over a spill, and it makes the clock
//! reading behind a word visible to whoever loads the word and then reads the clock.

mod decide;
mod visit;
mod word;

pub(crate) use self::decide::{Miss, Reading};
pub(crate) use self::visit::Visit;
pub(crate) use self::word::{DebtPolicy, Tenure, Word};
use self::word::{HELD, MOVED, Spill, is_packed};
use crate::account::{Account, Books};
use crate::algorithm::{Now, Rule};
use crate::clock::Timeline;
use crate::sync::{
    AcqRel, Acquire, Arc, AtomicU64, Backoff, Relaxed, Release, lost_race, store_release,
};

#[derive(Debug)]
pub(crate) struct Cell<const EXTRA: usize = 0> {
    word: AtomicU64,
    /// Written only by the thread that has taken `word` out, and only with packed states.
    extra: [AtomicU64; EXTRA],
}

/// The moment `mono`, with the wall clock's reading if it is needed.
#[inline(always)]
pub(crate) fn moment(time: &Timeline, mono: u64, aligned: bool) -> Now {
    let wall = if aligned { time.wall(mono) } else { 0 };
    Now { mono, wall }
}

impl<const EXTRA: usize> Cell<EXTRA> {
    #[inline]
    pub(crate) fn new(word: Word<EXTRA>) -> Self {
        Self {
            extra: word.1.map(AtomicU64::new),
            word: AtomicU64::new(word.into_raw()),
        }
    }

    /// A cell that waits for [`Cell::put`].
    #[inline]
    pub(crate) fn vacant() -> Self {
        Self::new(Word::MOVED)
    }

    #[inline(always)]
    pub(crate) fn load(&self) -> u64 {
        self.word.load(Acquire)
    }

    #[inline(always)]
    fn replace(&self, word: u64, next: u64) -> bool {
        self.word
            .compare_exchange(word, next, AcqRel, Acquire)
            .is_ok()
    }

    /// Applies `op` atomically. It is lock-free while the state is in the word, which `rule` must
    /// have packed. `None` if the cell has moved, or if it is packed and no rule is given.
    #[inline(always)]
    pub(crate) fn update<R>(
        &self,
        rule: Option<&Arc<Rule>>,
        visit: &mut Visit<'_>,
        op: &mut impl FnMut(&mut Account<'_>) -> R,
    ) -> Option<R> {
        let time = visit.time;
        loop {
            let word = self.settled()?;
            if is_packed(word) {
                let rule = rule?;
                let held = (EXTRA > 0).then(|| self.hold_if(word));
                let mut books = match &held {
                    None => Books::new(rule.unpack(word, &[])),
                    Some(Some(held)) => held.word.unpack(rule),
                    Some(None) => continue,
                };
                let now = moment(time, time.now_exact(), rule.aligned);
                let (result, changed) = visit.run(rule, &mut books, now, op);
                if !changed || self.commit(word, held.flatten(), Word::new(rule, books, now)) {
                    return Some(result);
                }
                lost_race(now.mono);
            } else if let Some(mut held) = self.hold_if(word) {
                let spill = held.spill()?;
                let now = spill.advance(time, time.now_uncached());
                let (result, _) = visit.run(&spill.rule, &mut spill.books, now, op);
                held.word.repack(now);
                return Some(result);
            }
        }
    }

    /// Stores `next` through the guard if there is one, and otherwise if the word is still `word`.
    #[inline(always)]
    fn commit(&self, word: u64, held: Option<Held<'_, EXTRA>>, next: Word<EXTRA>) -> bool {
        if let Some(mut held) = held {
            held.word = next;
            return true;
        }
        let replaced = self.replace(word, next.raw());
        if replaced {
            next.into_raw();
        }
        replaced
    }

    /// The word, once no thread holds it. `None` if it has moved.
    #[inline(always)]
    fn settled(&self) -> Option<u64> {
        let mut backoff = Backoff::default();
        loop {
            match self.load() {
                MOVED => return None,
                HELD => backoff.pause(),
                word => return Some(word),
            }
        }
    }

    /// Takes the state out, leaving `mark`, if the word is still `word`, which is not a mark.
    #[inline(always)]
    fn take_if(&self, word: u64, mark: u64) -> Option<Word<EXTRA>> {
        let extra = || self.extra.each_ref().map(|slot| slot.load(Relaxed));
        // SAFETY: the cell owned `word`, and the swap that took it out has passed it to this thread
        // alone. If it was a pointer that was freed and came back, it is still the cell's own.
        self.replace(word, mark)
            .then(|| unsafe { Word::from_raw(word, extra()) })
    }

    #[inline(always)]
    fn hold_if(&self, word: u64) -> Option<Held<'_, EXTRA>> {
        let word = self.take_if(word, HELD)?;
        Some(Held { cell: self, word })
    }

    /// Owns the state until the guard is dropped; everyone else waits. `None` if it has moved.
    pub(crate) fn hold(&self) -> Option<Held<'_, EXTRA>> {
        loop {
            if let Some(held) = self.hold_if(self.settled()?) {
                return Some(held);
            }
        }
    }

    /// Takes the state out for good. `None` if it has moved already.
    #[inline]
    pub(crate) fn take(&self) -> Option<Word<EXTRA>> {
        loop {
            if let Some(word) = self.take_if(self.settled()?, MOVED) {
                return Some(word);
            }
        }
    }

    /// Fills a cell that is vacant or has moved.
    #[inline]
    pub(crate) fn put(&self, word: Word<EXTRA>) {
        if is_packed(word.raw()) {
            for (slot, extra) in self.extra.iter().zip(word.1) {
                slot.store(extra, Release);
            }
        }
        store_release(&self.word, word.into_raw());
    }

    /// Whether the bucket has been full since `since`, and has no waiter and no quota of its own.
    #[inline]
    pub(crate) fn is_idle(&self, rule: &Rule, since: Now) -> bool {
        match self.load() {
            word if EXTRA == 0 && is_packed(word) => rule.is_full_word(word, since),
            _ => self
                .hold()
                .is_some_and(|mut held| held.word.is_idle(rule, since)),
        }
    }

    /// Takes the state out for good if it [is idle](Cell::is_idle).
    #[inline(always)]
    pub(crate) fn take_idle(&self, rule: &Rule, since: Now) -> Option<Word<EXTRA>> {
        let word = self.load();
        if EXTRA == 0 && is_packed(word) {
            let idle = rule.is_full_word(word, since);
            return if idle {
                self.take_if(word, MOVED)
            } else {
                None
            };
        }
        let mut held = self.hold()?;
        let idle = held.word.is_idle(rule, since);
        idle.then(|| std::mem::replace(&mut held.word, Word::MOVED))
    }
}

impl<const EXTRA: usize> Drop for Cell<EXTRA> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the cell owns its word, and `&mut self` shows that no guard holds it.
        drop(unsafe { Word::from_raw(self.load(), []) });
    }
}

/// A cell's state, owned for a moment. It goes back on drop, after a panic too.
pub(crate) struct Held<'a, const EXTRA: usize> {
    cell: &'a Cell<EXTRA>,
    pub(crate) word: Word<EXTRA>,
}

impl<const EXTRA: usize> Held<'_, EXTRA> {
    #[inline(always)]
    fn spill(&mut self) -> Option<&mut Spill> {
        self.word.spill()
    }
}

impl<const EXTRA: usize> Drop for Held<'_, EXTRA> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell
            .put(std::mem::replace(&mut self.word, Word::MOVED));
    }
}
