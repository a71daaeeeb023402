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
//! Every write releases and every read acquires. That hands over a spill, and it makes the clock
//! reading behind a word visible to whoever loads the word and then reads the clock.

mod word;

use smallvec::smallvec;

use self::word::Spill;
pub(crate) use self::word::{DebtPolicy, Tenure, Word};
use self::word::{HELD, MOVED, is_packed};
use crate::account::{Account, Books, Wakeups};
use crate::algorithm::{Now, OneWord, Outcome, Rule};
use crate::clock::Timeline;
use crate::decision::{Decision, in_registers};
use crate::sync::{AcqRel, Acquire, Arc, AtomicU64, Backoff, lost_race, store_release};

#[derive(Debug)]
pub(crate) struct Cell(AtomicU64);

/// Why an attempt at a decision gave none.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// Another thread wrote first. This was the time.
    Lost(u64),
    /// The answer is a denial, but the time may have been stale.
    Doubted,
    /// There was no attempt, or the state is not in the word or would not fit it.
    Unpacked,
}

/// A word, and what it takes to decide on it.
pub(crate) struct Reading<A> {
    pub(crate) word: u64,
    pub(crate) algorithm: A,
    pub(crate) aligned: bool,
}

/// What an operation on an account needs besides the cell.
pub(crate) struct Visit<'a> {
    pub(crate) time: &'a Timeline,
    pub(crate) shared: bool,
    pub(crate) wakeups: Wakeups,
}

impl<'a> Visit<'a> {
    #[inline]
    pub(crate) fn new(time: &'a Timeline) -> Self {
        Self {
            time,
            shared: false,
            wakeups: Wakeups::default(),
        }
    }

    /// Runs `op`, and says whether it changed the books.
    #[inline(always)]
    pub(crate) fn run<R>(
        &mut self,
        rule: &Rule,
        books: &mut Books,
        now: Now,
        op: &mut impl FnMut(&mut Account<'_>) -> R,
    ) -> (R, bool) {
        let mut account = Account {
            rule,
            books,
            now,
            shared: self.shared,
            changed: false,
            wakeups: &mut self.wakeups,
        };
        (op(&mut account), account.changed)
    }
}

/// The moment `mono`, with the wall clock's reading if it is needed.
#[inline(always)]
pub(crate) fn moment(time: &Timeline, mono: u64, aligned: bool) -> Now {
    let wall = if aligned { time.wall(mono) } else { 0 };
    Now { mono, wall }
}

impl Cell {
    #[inline]
    pub(crate) fn new(word: Word) -> Self {
        Self(AtomicU64::new(word.into_raw()))
    }

    /// A cell that waits for [`Cell::put`].
    #[inline]
    pub(crate) fn vacant() -> Self {
        Self(AtomicU64::new(MOVED))
    }

    #[inline(always)]
    pub(crate) fn load(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// One try at a decision, which it gives with its time. The clock is read only if the word is
    /// packed. `doubts` is told whether a denied cost is due soon, and can ask for a second look.
    #[inline(always)]
    pub(crate) fn attempt_with(
        &self,
        reading: Reading<impl OneWord>,
        (time, read_clock): (&Timeline, impl FnOnce() -> u64),
        cost: u64,
        doubts: impl FnOnce(bool) -> bool,
    ) -> Result<(Decision, u64), Miss> {
        if !is_packed(reading.word) {
            return Err(Miss::Unpacked);
        }
        let mono = read_clock();
        let now = if reading.aligned {
            time.wall(mono)
        } else {
            mono
        };
        match reading.algorithm.decide(reading.word, now, cost) {
            Some(Outcome::Granted { granted, word }) => {
                if cost == 0 || self.replace(reading.word, word) {
                    return Ok((Ok(granted), mono));
                }
                Err(Miss::Lost(mono))
            }
            Some(Outcome::Denied { soon, .. }) if doubts(soon) => Err(Miss::Doubted),
            Some(Outcome::Denied { denied, .. }) => Ok((Err(denied), mono)),
            None => Err(Miss::Unpacked),
        }
    }

    /// The usual first try. The clock is read after the word, so the word is not newer than it.
    #[inline(always)]
    pub(crate) fn attempt(
        &self,
        reading: Reading<impl OneWord>,
        time: &Timeline,
        cost: u64,
    ) -> Result<(Decision, u64), Miss> {
        self.attempt_with(reading, (time, || time.now()), cost, |soon| {
            time.doubts(soon)
        })
    }

    #[inline(always)]
    fn replace(&self, word: u64, next: u64) -> bool {
        self.0.compare_exchange(word, next, AcqRel, Acquire).is_ok()
    }

    /// The compare-and-swap loop after a `miss`, for as long as the state stays in the word.
    #[inline(never)]
    pub(crate) fn retry<A: OneWord>(
        &self,
        read: impl Fn() -> Reading<A>,
        time: &Timeline,
        cost: u64,
        mut miss: Miss,
    ) -> Option<(Decision, u64)> {
        loop {
            // An old time is good enough to grant, since it can only understate the balance.
            let old_time = match miss {
                Miss::Unpacked => return None,
                Miss::Doubted => None,
                Miss::Lost(then) if lost_race(then) => Some(time.now()),
                Miss::Lost(then) => Some(then),
            };
            let clock = (time, || old_time.unwrap_or_else(|| time.now_exact()));
            match self.attempt_with(read(), clock, cost, |_| old_time.is_some()) {
                Ok(decided) => return Some(decided),
                Err(next) => miss = next,
            }
        }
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
                let mut books = Books::new(smallvec![rule.unpack(word)]);
                let now = moment(time, time.now_exact(), rule.aligned);
                let (result, changed) = visit.run(rule, &mut books, now, op);
                if !changed || self.commit(word, Word::new(rule, books, now)) {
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

    /// The usual end of [`Cell::update`] for a decision on a spill: one with no queue, which cannot
    /// go back into the word. Gives the decision with its time, or changes nothing.
    #[inline(always)]
    pub(crate) fn take_spilled(&self, time: &Timeline, cost: u64) -> Option<(Decision, u64)> {
        let word = self.settled().filter(|&word| !is_packed(word))?;
        word::prefetch_spill(word);
        let mono = time.now_uncached();
        let mut held = self.hold_if(word)?;
        let spill = held.spill()?;
        let stays = spill.rule.one_word.is_none() || spill.tenure != Tenure::Counted;
        if !stays || spill.books.has_queue() {
            return None;
        }
        let now = spill.advance(time, mono);
        let decision = spill.rule.take(&mut spill.books.states, now, cost);
        Some((in_registers(decision), mono))
    }

    fn commit(&self, word: u64, next: Word) -> bool {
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
    fn take_if(&self, word: u64, mark: u64) -> Option<Word> {
        // SAFETY: the cell owned `word`, and the swap that took it out has passed it to this thread
        // alone. If it was a pointer that was freed and came back, it is still the cell's own.
        self.replace(word, mark)
            .then(|| unsafe { Word::from_raw(word) })
    }

    #[inline(always)]
    fn hold_if(&self, word: u64) -> Option<Held<'_>> {
        let word = self.take_if(word, HELD)?;
        Some(Held { cell: self, word })
    }

    /// Owns the state until the guard is dropped; everyone else waits. `None` if it has moved.
    pub(crate) fn hold(&self) -> Option<Held<'_>> {
        loop {
            if let Some(held) = self.hold_if(self.settled()?) {
                return Some(held);
            }
        }
    }

    /// Takes the state out for good. `None` if it has moved already.
    #[inline]
    pub(crate) fn take(&self) -> Option<Word> {
        loop {
            if let Some(word) = self.take_if(self.settled()?, MOVED) {
                return Some(word);
            }
        }
    }

    /// Fills a cell that is vacant or has moved.
    #[inline]
    pub(crate) fn put(&self, word: Word) {
        store_release(&self.0, word.into_raw());
    }

    /// Whether the bucket has been full since `since`, and has no waiter and no quota of its own.
    #[inline]
    pub(crate) fn is_idle(&self, rule: &Rule, since: Now) -> bool {
        match self.load() {
            word if is_packed(word) => rule.is_full_word(word, since),
            _ => self
                .hold()
                .is_some_and(|mut held| held.word.is_idle(rule, since)),
        }
    }

    /// Takes the state out for good if it [is idle](Cell::is_idle).
    #[inline(always)]
    pub(crate) fn take_idle(&self, rule: &Rule, since: Now) -> Option<Word> {
        let word = self.load();
        if is_packed(word) {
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

impl Drop for Cell {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the cell owns its word, and `&mut self` shows that no guard holds it.
        drop(unsafe { Word::from_raw(self.load()) });
    }
}

/// A cell's state, owned for a moment. It goes back on drop, after a panic too.
pub(crate) struct Held<'a> {
    cell: &'a Cell,
    pub(crate) word: Word,
}

impl Held<'_> {
    #[inline(always)]
    fn spill(&mut self) -> Option<&mut Spill> {
        self.word.spill()
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell
            .put(std::mem::replace(&mut self.word, Word::MOVED));
    }
}
