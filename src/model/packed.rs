//! A bucket that is packed into words, as it is in a slot.

use super::algorithm::Balance;
use super::limits::Limits;
use super::meter::Meter;
use super::rule::Rule;
use super::time::Now;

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

/// Runs `work` on a bucket of one word.
#[inline(always)]
pub(crate) fn run_on_word<W: Work>(
    (rule, meter): (&Rule, &Meter),
    word: &mut u64,
    now: Now,
    work: &mut W,
) -> Effect<W::Output> {
    let (mut output, mut wrote) = (None, false);
    let fits = meter.open_words(
        core::slice::from_mut(word),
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
    effect(output.filter(|_| fits), wrote)
}

/// Runs `work` on a bucket of as many words as its rule takes.
#[inline(always)]
pub(crate) fn run_on_words<W: Work>(
    rule: &Rule,
    words: &mut [u64],
    now: Now,
    work: &mut W,
) -> Effect<W::Output> {
    let mut limits = Several {
        rule,
        words,
        now,
        wrote: false,
        fits: true,
    };
    let output = work.run(&mut limits);
    effect(output.filter(|_| limits.fits), limits.wrote)
}

/// Writes a full bucket into words that are all 0, and says whether they can hold it.
#[inline]
pub(crate) fn fill_words(rule: &Rule, words: &mut [u64], now: Now) -> bool {
    shares(rule, words).all(|(meter, words)| {
        meter.open_words(
            words,
            now,
            #[inline(always)]
            |balance| {
                balance.fill();
                true
            },
        )
    })
}

#[inline(always)]
fn effect<T>(output: Option<T>, wrote: bool) -> Effect<T> {
    match output {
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
    words: &'a mut [u64],
    now: Now,
    wrote: bool,
    fits: bool,
}

impl Limits for Several<'_> {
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
        for (index, (meter, words)) in shares(self.rule, self.words).enumerate() {
            self.wrote |= store;
            self.fits &= meter.open_words(
                words,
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
