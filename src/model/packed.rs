//! A bucket that is packed into words, as it is in a slot.

use super::algorithm::{Balance, Log, Smooth, TokenBucket};
use super::limits::Limits;
use super::meter::Meter;
use super::rule::{MAX_WIDTH, Rule};
use super::time::Now;

/// A slot's words, and zeros after as many as its rule takes. A bucket that is all zeros is full.
pub(crate) type Words = [u64; MAX_WIDTH];

/// What an operation did to a copy of a slot's words.
pub(crate) enum Effect<T> {
    Read(T),
    /// The copy has changed, and the result holds only if it is stored.
    Wrote(T),
    /// The operation or its result needs the heap. The copy is spoiled.
    NeedsHeap,
}

/// Work on a bucket's limits, which does not depend on where they are stored.
pub(crate) trait Work {
    type Output;

    /// `None` if it needs more than the limits: a queue, or a block.
    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output>;
}

/// What opens one limit's state where it is packed. The state is one word, or for a log several.
pub(crate) trait Opens<State: ?Sized = u64> {
    const CAN_ALIGN: bool = false;

    /// As [`Meter::open_words`].
    fn open_packed(
        &self,
        state: &mut State,
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool;
}

/// For a limit with windows.
impl Opens for Meter {
    const CAN_ALIGN: bool = true;

    #[inline(always)]
    fn open_packed(
        &self,
        word: &mut u64,
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        self.open_windows(word, now, visit)
    }
}

impl Opens for TokenBucket<Smooth> {
    #[inline(always)]
    fn open_packed(
        &self,
        word: &mut u64,
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        self.visit_word(word, now.mono, visit)
    }
}

impl Opens<[u64]> for Log {
    #[inline(always)]
    fn open_packed(
        &self,
        words: &mut [u64],
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        self.visit_words(&mut &mut *words, now.mono, visit)
    }
}

/// Runs `work` on the state of a rule that is one limit.
#[inline(always)]
pub(crate) fn run_on_one<State: ?Sized, W: Work>(
    rule: &Rule,
    meter: &Meter,
    algorithm: &impl Opens<State>,
    state: &mut State,
    now: Now,
    work: &mut W,
) -> Effect<W::Output> {
    let (mut output, mut wrote) = (None, false);
    let fits = algorithm.open_packed(
        state,
        now,
        #[inline(always)]
        |balance| {
            let mut limits = One {
                rule,
                meter,
                balance,
                now,
                wrote: false,
            };
            output = work.run(&mut limits);
            wrote = limits.wrote;
            wrote
        },
    );
    effect(output, fits, wrote)
}

/// Runs `work` on `new`, which starts as a copy of a bucket's `old` words.
#[inline(always)]
pub(crate) fn run_on_words<W: Work>(
    rule: &Rule,
    old: &Words,
    new: &mut Words,
    now: Now,
    work: &mut W,
) -> Effect<W::Output> {
    if let Some(meter) = rule.only()
        && let Some(log) = meter.log()
    {
        return run_on_one(rule, meter, log, &mut new[..], now, work);
    }
    let mut limits = Several {
        rule,
        old,
        new,
        now,
        wrote: false,
        fits: true,
        is_spoiled: false,
    };
    let output = work.run(&mut limits);
    effect(output, limits.fits, limits.wrote)
}

/// Whether every limit in `words` [is past](Meter::is_past) at `now`.
pub(crate) fn are_past(rule: &Rule, words: &mut [u64], now: Now) -> bool {
    !rule.meters().is_empty() && shares(rule, words).all(|(meter, words)| meter.is_past(words, now))
}

#[inline(always)]
fn effect<T>(output: Option<T>, fits: bool, wrote: bool) -> Effect<T> {
    match output {
        _ if !fits => Effect::NeedsHeap,
        Some(output) if wrote => Effect::Wrote(output),
        Some(output) => Effect::Read(output),
        None => Effect::NeedsHeap,
    }
}

/// Each meter of a rule that has a width, with its share of the words.
#[inline(always)]
pub(super) fn shares<'a>(
    rule: &'a Rule,
    mut words: &'a mut [u64],
) -> impl Iterator<Item = (&'a Meter, &'a mut [u64])> {
    (rule.meters().iter())
        .map_while(move |meter| Some((meter, words.split_off_mut(..meter.width()?)?)))
}

/// One limit, which stays open for the whole operation.
struct One<'a> {
    rule: &'a Rule,
    meter: &'a Meter,
    balance: &'a mut dyn Balance,
    now: Now,
    wrote: bool,
}

impl Limits for One<'_> {
    #[inline(always)]
    fn rule(&self) -> &Rule {
        self.rule
    }

    #[inline(always)]
    fn now(&self) -> Now {
        self.now
    }

    #[inline(always)]
    fn each(&mut self, store: bool, mut visit: impl FnMut(usize, &Meter, &mut dyn Balance)) {
        self.wrote |= store;
        visit(0, self.meter, self.balance);
    }
}

/// Any number of limits, each opened in its turn.
struct Several<'a> {
    rule: &'a Rule,
    old: &'a Words,
    new: &'a mut Words,
    now: Now,
    wrote: bool,
    fits: bool,
    /// Whether `new` has changes that were undone. Few operations look at it again after that.
    is_spoiled: bool,
}

impl Limits for Several<'_> {
    const CAN_UNDO: bool = true;

    #[inline(always)]
    fn undo(&mut self) {
        (self.is_spoiled, self.wrote) = (true, false);
    }

    #[inline(always)]
    fn rule(&self) -> &Rule {
        self.rule
    }

    #[inline(always)]
    fn now(&self) -> Now {
        self.now
    }

    #[inline(always)]
    fn each(&mut self, store: bool, mut visit: impl FnMut(usize, &Meter, &mut dyn Balance)) {
        if core::mem::take(&mut self.is_spoiled) {
            *self.new = *self.old;
        }
        let mut words = &mut self.new[..];
        for (index, meter) in self.rule.meters().iter().enumerate() {
            self.wrote |= store;
            self.fits &= meter.open_words(
                &mut words,
                self.now,
                #[inline(always)]
                |balance| {
                    visit(index, meter, balance);
                    store
                },
            );
        }
    }
}
