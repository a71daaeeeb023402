//! The one driver, which loads a slot, applies an operation to it and commits the result.
//!
//! | The state is | The driver |
//! |---|---|
//! | one word | works on a copy and stores it by compare-and-swap. It never waits for another thread. |
//! | several words | works on a copy, and holds the slot just to store it or report on it. A plain denial writes nothing. |
//! | on the heap | holds the slot and works on the account |
//!
//! A state moves to the heap when an operation needs that, and back as soon as it fits again.
//!
//! An old time can only understate a balance, so it mints nothing and is good enough for a grant.
//! It is not trusted for a denial, which is made again at an exact time if there is any doubt.
//! A log is the exception: it is always decided at a time that was read after its state.

use super::account::{Account, OpenAccount, Wakeups};
use crate::clock::Timeline;
use crate::model::decision::{Denied, Span};
use crate::model::hint::{apart, less_likely};
use crate::model::meter::Meter;
use crate::model::packed::{Effect, Opens, Words, Work, run_on_one, run_on_words};
use crate::model::rule::{MAX_WIDTH, Rule};
use crate::raw::slot::{Cell, Rest, Seen, Slot, SlotMut, Word};
use crate::sync::{AtomicU64, lost_race};

/// Something to do to one bucket. Its [`Work`] may run more than once, on copies, and the last run
/// counts. `on_heap` runs at most once.
pub(crate) trait Operation: Work + Sized {
    /// Whether it decides on a call. Those that do choose the key's quota; others use its last.
    const DECIDES: bool = false;

    /// Whether it settles an earlier grant. The plan that it names then applies only to a key that
    /// has no limits in force, so that it moves no key back to an old plan.
    const SETTLES: bool = false;

    /// Whether the bucket forgets the counts that it keeps from earlier quotas.
    const RESETS: bool = false;

    /// Whether it never raises a balance. Any other that writes keeps its key's entry from being reused.
    const ONLY_TAKES: bool = false;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output;

    /// Whether its output tells of each limit, so that it has to see them all as they were at one moment.
    #[inline(always)]
    fn reports(&self) -> bool {
        !Self::DECIDES
    }

    /// Whether it can change a bucket, and so may need a slot for a new key.
    #[inline(always)]
    fn writes(&self) -> bool {
        true
    }

    /// The time for the first try. It may be cached, or shared with earlier operations.
    #[inline(always)]
    fn time(&mut self, time: &Timeline) -> u64 {
        time.now_uncached()
    }

    #[inline(always)]
    fn denial(_output: &Self::Output) -> Option<&Denied> {
        None
    }

    /// Whether a denial at [`Operation::time`], on the state `_word` if that is one word, has to be made again.
    #[inline(always)]
    fn doubts(&self, _time: &Timeline, _word: Option<u64>, denied: &Denied) -> bool {
        denied.is_brief
    }

    /// The output for a call that names a quota which is not valid.
    fn for_invalid_quota() -> Self::Output {
        unreachable!("the quota of any other operation has been checked")
    }

    /// The same output, copied field by field.
    ///
    /// A call that is not inlined returns through memory. If that memory were also the caller's
    /// result, the inlined hot path beside it would have to work out every field, wanted or not.
    #[inline(always)]
    fn reload(output: Self::Output) -> Self::Output {
        output
    }

    /// The same operation, copied field by field for a call that is not inlined. One that is too large
    /// for registers would otherwise be kept in memory on the hot path too.
    #[inline(always)]
    fn copied(self) -> Self {
        self
    }
}

/// Why a try gave no result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Miss {
    NotTried,
    /// Another thread wrote first. This was the time.
    Lost(u64),
    /// The answer is a denial, but the time may have been stale.
    Doubted,
    NeedsHeap,
}

/// An operation's output, and the time at which it ran.
pub(crate) type Timed<O> = (<O as Work>::Output, u64);

/// A slot, as a lookup found it.
pub(crate) trait Sighted<'a>: Copy {
    fn slot(self) -> Slot<'a, Account>;

    /// Its first word.
    fn seen(self) -> Seen;

    /// Whether the words that have been read of it since are the same key's.
    fn is_current(self) -> bool;
}

/// A slot that stays its key's.
impl<'a> Sighted<'a> for Slot<'a, Account> {
    #[inline(always)]
    fn slot(self) -> Self {
        self
    }

    #[inline(always)]
    fn seen(self) -> Seen {
        self.cell.load()
    }

    #[inline(always)]
    fn is_current(self) -> bool {
        true
    }
}

/// The first round of [`run`], in line, so that the caller pays only for what it reads of the result.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn first_try<'a, O: Operation>(
    sighted: impl Sighted<'a>,
    rule: &Rule,
    time: &Timeline,
    operation: &mut O,
) -> Result<Timed<O>, Miss> {
    // Only decisions are worth the code that several words take.
    if !O::DECIDES && rule.only().is_none_or(Meter::is_log) {
        return Err(Miss::NotTried);
    }
    let last = Miss::NotTried;
    (Try {
        operation,
        time,
        last,
    }
    .on_packed(sighted, rule))
    .inspect_err(|_| less_likely())
}

/// One try of an operation on a packed state.
struct Try<'a, O> {
    operation: &'a mut O,
    time: &'a Timeline,
    /// Why the try before gave no result.
    last: Miss,
}

impl<O: Operation> Try<'_, O> {
    /// It gives the last miss again if the state is not packed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_packed<'a>(self, sighted: impl Sighted<'a>, rule: &Rule) -> Result<Timed<O>, Miss> {
        let (cell, seen) = (sighted.slot().cell, sighted.seen());
        let Some(word) = seen.packed() else {
            return Err(apart(self.last));
        };
        if let Some(meter) = rule.only() {
            if let Some(bucket) = meter.smooth() {
                return self.on_word(cell, word, rule, meter, bucket);
            }
            less_likely();
            if meter.has_windows() {
                return self.on_word(cell, word, rule, meter, meter);
            }
        }
        less_likely();
        self.on_words(sighted, seen, rule)
    }

    /// The time for this try. Unless it `may_be_old`, it is read now, and so after the state.
    #[inline(always)]
    fn read_time(&mut self, may_be_old: bool) -> u64 {
        match self.last {
            Miss::NotTried if may_be_old => self.operation.time(self.time),
            Miss::Lost(then) if !lost_race(then) && O::DECIDES && may_be_old => then,
            Miss::NotTried | Miss::Lost(_) => self.time.now_uncached(),
            Miss::Doubted | Miss::NeedsHeap => self.time.now_exact(),
        }
    }

    /// For a state of one word.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_word<A: Opens>(
        mut self,
        cell: &Cell<Account>,
        word: u64,
        rule: &Rule,
        meter: &Meter,
        algorithm: &A,
    ) -> Result<Timed<O>, Miss> {
        let (mut new, mono) = (word, self.read_time(true));
        let now = self.time.moment(mono, A::CAN_ALIGN && rule.is_aligned);
        let effect = run_on_one(rule, meter, algorithm, &mut new, now, self.operation);
        self.conclude(effect, Some(word), mono, || {
            cell.replace(word, Word::packed(new))
        })
    }

    /// For a state of several words, whose first was `seen`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_words<'a>(
        mut self,
        sighted: impl Sighted<'a>,
        seen: Seen,
        rule: &Rule,
    ) -> Result<Timed<O>, Miss> {
        let (slot, last) = (sighted.slot(), self.last);
        let Some(rest) = slot.rest.get(..rule.further_words()) else {
            return Err(apart(last));
        };
        let slot = Slot { rest, ..slot };
        let (mut old, mut new) = ([0; MAX_WIDTH], [0; MAX_WIDTH]);
        copy_words(seen.packed().ok_or(last)?, rest, [&mut old, &mut new]);

        // A decision need not wait to know that: it looks after a denial, and storing a grant compares them.
        if !sighted.is_current() || !O::DECIDES && !slot.is(seen, &old[1..]) {
            return Err(last);
        }
        // At an old time, a log would date a grant too early.
        let mut mono = self.read_time(!rule.has_log);
        // All its free tokens may be dated just after this reading, and only a decision doubts a lack.
        let is_due_soon = |word: &u64| word.wrapping_sub(mono) < Span::BRIEF_NANOS;
        if !O::DECIDES && rule.has_log && old[..=rest.len()].iter().any(is_due_soon) {
            mono = self.time.now_exact();
        }
        let now = self.time.moment(mono, rule.is_aligned);
        let hold = {
            #[inline(always)]
            || {
                let held = slot.cell.hold(seen)?;
                (rest.equal(&old[1..]) && sighted.is_current()).then_some(held)
            }
        };
        let effect = match run_on_words(rule, &old, &mut new, now, self.operation) {
            // A take and its refund may have come between the readings. Holding the words shows that
            // they are all there at once.
            Effect::Read(output) if self.operation.reports() && !self.doubts(&output, None) => {
                return self.conclude(Effect::Wrote(output), None, mono, || hold().is_some());
            }
            Effect::Read(_) if self.operation.reports() => return Err(Miss::Doubted),
            Effect::Read(_) if !slot.is(seen, &old[1..]) => return Err(last),
            effect => effect,
        };
        self.conclude(
            effect,
            None,
            mono,
            #[inline(always)]
            || match hold() {
                Some(mut held) => {
                    rest.write(&new[1..]);
                    held.word = Word::packed(new[0]);
                    true
                }
                None => false,
            },
        )
    }

    /// Whether `output` is a denial that may come of a stale time.
    #[inline(always)]
    fn doubts(&self, output: &O::Output, word: Option<u64>) -> bool {
        match (O::denial(output), self.last) {
            (Some(denied), Miss::NotTried) => self.operation.doubts(self.time, word, denied),
            (Some(_), Miss::Lost(_)) => true,
            _ => false,
        }
    }

    /// Ends a try that had this effect, on the state `word` if that is one word. `commit` stores it.
    #[inline(always)]
    fn conclude(
        self,
        effect: Effect<O::Output>,
        word: Option<u64>,
        mono: u64,
        commit: impl FnOnce() -> bool,
    ) -> Result<Timed<O>, Miss> {
        let miss = match effect {
            Effect::Wrote(output) => match commit() {
                true => return Ok((output, mono)),
                false => apart(Miss::Lost(mono)),
            },
            Effect::Read(output) if !self.doubts(&output, word) => return Ok((output, mono)),
            Effect::Read(_) => apart(Miss::Doubted),
            Effect::NeedsHeap => apart(Miss::NeedsHeap),
        };
        Err(miss)
    }
}

/// Reads a slot's words into both of `copies`, which is quicker than copying one to the other.
#[inline(always)]
fn copy_words(first: u64, rest: &[AtomicU64], [old, new]: [&mut Words; 2]) {
    (old[0], new[0]) = (first, first);
    rest.each(
        #[inline(always)]
        |at, word| (old[1 + at], new[1 + at]) = (word, word),
    );
}

/// Applies `operation` to a slot, after the miss `last`. `None` if the state has left the slot.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn run<O: Operation>(
    slot: Slot<'_, Account>,
    rule: &Rule,
    time: &Timeline,
    operation: &mut O,
    mut last: Miss,
    wakeups: &mut Wakeups,
) -> Option<Timed<O>> {
    loop {
        let seen = slot.cell.settled();
        if seen.packed().is_some() && last != Miss::NeedsHeap {
            match (Try {
                operation,
                time,
                last,
            })
            .on_packed(slot, rule)
            {
                Ok(timed) => return Some(timed),
                Err(miss) => last = miss,
            }
        } else if seen.has_left() {
            return None;
        } else if let Some(mut held) = slot.cell.hold(seen) {
            // An account never lets its time run back, but a packed state may be newer than this.
            let mono = if seen.packed().is_some() {
                time.now_exact()
            } else {
                time.now_uncached()
            };
            let state = SlotMut::new(&mut held.word, slot.rest);
            let (output, _) = run_on_heap(state, rule, time, mono, operation, wakeups);
            return Some((output, mono));
        }
    }
}

/// Applies `operation` at the time `mono` to a slot's state that this thread has to itself, and
/// says whether that changed it.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn run_at<O: Operation>(
    slot: SlotMut<'_, Account>,
    rule: &Rule,
    time: &Timeline,
    mono: u64,
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> (O::Output, bool) {
    if let (Some(mut packed), Some(meter)) = (slot.word.seen().packed(), rule.only())
        && let Some(bucket) = meter.smooth()
    {
        let now = time.moment(mono, false);
        match run_on_one(rule, meter, bucket, &mut packed, now, operation) {
            Effect::Wrote(output) => {
                *slot.word = Word::packed(packed);
                return (output, true);
            }
            Effect::Read(output) => return (output, false),
            Effect::NeedsHeap => {}
        }
    }
    let (output, changed) = run_words_at(slot, rule, time, mono, operation, wakeups);
    (O::reload(output), changed)
}

#[inline(never)]
fn run_words_at<O: Operation>(
    slot: SlotMut<'_, Account>,
    rule: &Rule,
    time: &Timeline,
    mono: u64,
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> (O::Output, bool) {
    if let (Some(first), Some(width)) = (slot.word.seen().packed(), rule.width()) {
        let (mut old, mut new) = ([0; MAX_WIDTH], [0; MAX_WIDTH]);
        copy_words(first, &slot.rest[..width - 1], [&mut old, &mut new]);
        match run_on_words(
            rule,
            &old,
            &mut new,
            time.moment(mono, rule.is_aligned),
            operation,
        ) {
            Effect::Wrote(output) => {
                slot.rest.write(&new[1..width]);
                *slot.word = Word::packed(new[0]);
                return (output, true);
            }
            Effect::Read(output) => return (output, false),
            Effect::NeedsHeap => {}
        }
    }
    run_on_heap(slot, rule, time, mono, operation, wakeups)
}

#[inline(never)]
fn run_on_heap<O: Operation>(
    slot: SlotMut<'_, Account>,
    rule: &Rule,
    time: &Timeline,
    mono: u64,
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> (O::Output, bool) {
    if slot.word.seen().packed().is_some() {
        *slot.word = Word::boxed(Account::unpack(&slot, rule));
    }
    let account = slot
        .word
        .heap()
        .expect("a state that is not packed is on the heap");
    let now = account.advance(time, mono, rule.is_aligned);
    let mut open = account.open(rule, now, wakeups);
    let result = (operation.on_heap(&mut open), open.changed);
    if let Some(packed) = account.pack(rule, now, slot.rest) {
        *slot.word = packed;
    }
    result
}
