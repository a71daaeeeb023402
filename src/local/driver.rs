//! The one driver, which loads a slot, applies an operation to it and commits the result.
//!
//! | The state is | The driver |
//! |---|---|
//! | one word | works on a copy and stores it by compare-and-swap. It never waits for another thread. |
//! | several words | holds the slot for a moment, works on a copy and stores it |
//! | on the heap | holds the slot and works on the account |
//!
//! A state moves to the heap when an operation needs that, and back as soon as it fits again.
//!
//! An old time can only understate a balance, so it mints nothing and is good enough for a grant.
//! It is not trusted for a denial, which is made again at an exact time if there is any doubt.

use super::account::{Account, OpenAccount, Wakeups};
use crate::clock::Timeline;
use crate::model::decision::Denied;
use crate::model::meter::Meter;
use crate::model::packed::{Effect, Work, run_on_word, run_on_words};
use crate::model::rule::{MAX_WIDTH, Rule};
use crate::raw::slot::{Cell, Rest, Slot, Word};
use crate::sync::{AtomicU64, lost_race};

/// Something to do to one bucket. Its [`Work`] may run more than once, on copies, and the last run
/// counts. `on_heap` runs at most once.
pub(crate) trait Operation: Work {
    /// Whether it decides on a call. Those that do choose the key's quota; others use its last.
    const DECIDES: bool = false;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output;

    /// Whether it can change a bucket, and so may need a slot for a new key.
    #[inline(always)]
    fn writes(&self) -> bool {
        true
    }

    /// The time for the first try.
    #[inline(always)]
    fn time(&mut self, time: &Timeline) -> u64 {
        time.now_uncached()
    }

    #[inline(always)]
    fn denial(_output: &Self::Output) -> Option<&Denied> {
        None
    }

    /// Whether a denial at [`Operation::time`], on the state `_word`, has to be made again.
    #[inline(always)]
    fn doubts(&self, _time: &Timeline, _word: u64, denied: &Denied) -> bool {
        denied.wait.is_brief()
    }

    /// The same output, copied field by field.
    ///
    /// A call that is not inlined returns through memory. If that memory were also the caller's
    /// result, the inlined hot path beside it would have to work out every field, wanted or not.
    #[inline(always)]
    fn reload(output: Self::Output) -> Self::Output {
        output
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

/// The first round of [`run`], in line, for the commonest rule: one token bucket.
#[inline(always)]
pub(crate) fn first_try<O: Operation>(
    cell: &Cell<Account>,
    rule: &Rule,
    time: &Timeline,
    operation: &mut O,
) -> Result<Timed<O>, Miss> {
    match (rule.lone_bucket(), cell.load().packed()) {
        (Some(meter), Some(word)) => {
            try_word((cell, word), (rule, meter), time, operation, Miss::NotTried)
        }
        _ => Err(Miss::NotTried),
    }
}

/// One try on a state of one word, after the miss `last`. The clock is read after the word.
#[inline(always)]
fn try_word<O: Operation>(
    (cell, word): (&Cell<Account>, u64),
    (rule, meter): (&Rule, &Meter),
    time: &Timeline,
    operation: &mut O,
    last: Miss,
) -> Result<Timed<O>, Miss> {
    let mono = match last {
        Miss::NotTried => operation.time(time),
        Miss::Lost(then) if !lost_race(then) && O::DECIDES => then,
        Miss::Lost(_) => time.now_uncached(),
        Miss::Doubted | Miss::NeedsHeap => time.now_exact(),
    };
    let (mut new, now) = (
        word,
        time.moment(mono, !meter.is_smooth() && rule.is_aligned),
    );
    match run_on_word((rule, meter), &mut new, now, operation) {
        Effect::Wrote(output) if cell.replace(word, Word::packed(new)) => Ok((output, mono)),
        Effect::Wrote(_) => Err(Miss::Lost(mono)),
        Effect::Read(output) => {
            let doubts = |denied| match last {
                Miss::NotTried => operation.doubts(time, word, denied),
                Miss::Lost(_) => true,
                Miss::Doubted | Miss::NeedsHeap => false,
            };
            match O::denial(&output).is_some_and(doubts) {
                true => Err(Miss::Doubted),
                false => Ok((output, mono)),
            }
        }
        Effect::NeedsHeap => Err(Miss::NeedsHeap),
    }
}

/// Applies `operation` to a slot, after the miss `last`. `None` if the state has left the slot.
#[inline(always)]
pub(crate) fn run<O: Operation>(
    (slot, rule): (Slot<'_, Account>, &Rule),
    time: &Timeline,
    (operation, mut last): (&mut O, Miss),
    wakeups: &mut Wakeups,
) -> Option<Timed<O>> {
    loop {
        let seen = slot.cell.settled();
        let tried = if seen.has_left() {
            return None;
        } else if let (Some(word), Some(meter)) = (seen.packed(), rule.one_word())
            && last != Miss::NeedsHeap
        {
            try_word((slot.cell, word), (rule, meter), time, operation, last)
        } else if let Some(mut held) = slot.cell.hold(seen) {
            let is_exact = matches!(last, Miss::Doubted | Miss::NeedsHeap);
            let mono = if is_exact {
                time.now_exact()
            } else {
                time.now_uncached()
            };
            let state = (&mut held.word, slot.rest);
            let done = run_owned(state, rule, (time, mono, is_exact), operation, wakeups);
            done.map(|(output, _)| (output, mono)).ok_or(Miss::Doubted)
        } else {
            continue;
        };
        match tried {
            Ok(timed) => return Some(timed),
            Err(miss) => last = miss,
        }
    }
}

/// Applies `operation` to a slot's state that this thread has to itself, and says whether that
/// changed it. `None` if the time is not `exact`, and that is needed.
#[inline(always)]
pub(crate) fn run_owned<O: Operation>(
    (word, rest): (&mut Word<Account>, &[AtomicU64]),
    rule: &Rule,
    (time, mono, is_exact): (&Timeline, u64, bool),
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> Option<(O::Output, bool)> {
    if let (Some(first), Some(width)) = (word.seen().packed(), rule.width()) {
        let mut words = [0; MAX_WIDTH];
        let words = &mut words[..width];
        words[0] = first;
        rest.read(&mut words[1..]);
        match run_on_words(rule, words, time.moment(mono, rule.is_aligned), operation) {
            Effect::Wrote(output) => {
                rest.write(&words[1..]);
                *word = Word::packed(words[0]);
                return Some((output, true));
            }
            Effect::Read(output) => {
                let is_doubted = O::denial(&output).is_some_and(|denied| denied.wait.is_brief());
                return (is_exact || !is_doubted).then_some((output, false));
            }
            Effect::NeedsHeap if is_exact => {
                *word = Word::boxed(Account::unpack((word, rest), rule))
            }
            Effect::NeedsHeap => return None,
        }
    }
    Some(run_on_heap(
        (word, rest),
        rule,
        (time, mono),
        operation,
        wakeups,
    ))
}

#[inline(never)]
fn run_on_heap<O: Operation>(
    (word, rest): (&mut Word<Account>, &[AtomicU64]),
    rule: &Rule,
    (time, mono): (&Timeline, u64),
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> (O::Output, bool) {
    let account = word
        .heap()
        .expect("a state that is not packed is on the heap");
    let now = account.advance(time, mono, rule.is_aligned);
    let mut open = account.open(rule, now, wakeups);
    let result = (operation.on_heap(&mut open), open.changed);
    if let Some(packed) = account.pack(rule, now, rest) {
        *word = packed;
    }
    result
}

/// [`run_owned`] at a time that is not in doubt.
#[inline(always)]
pub(crate) fn run_at<O: Operation>(
    state: (&mut Word<Account>, &[AtomicU64]),
    rule: &Rule,
    (time, mono): (&Timeline, u64),
    operation: &mut O,
    wakeups: &mut Wakeups,
) -> (O::Output, bool) {
    let done = run_owned(state, rule, (time, mono, true), operation, wakeups);
    done.expect("an exact time is never doubted")
}
