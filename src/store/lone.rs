//! One cell, with parameters that can change under it.
//!
//! A change of quota holds the cell, rewrites the parameters and puts back a word with a new salt.
//! A decision loads the word, then the parameters, then the word again. If that is unchanged, they
//! belong together; and since no other generation makes the same word, a compare-and-swap that
//! succeeds later proves that they still do. This costs no write and no lock.

use std::ops::Deref;

use crossbeam_utils::CachePadded;

use super::{Intent, Place};
use crate::account::{Account, Books, Manner};
use crate::algorithm::{
    Bucket, Meter, OneWord, PARAMETERS, Rule, Sliding, Smooth, Steps, with_one_word,
};
use crate::cell::{Cell, DebtPolicy, Miss, Reading, Tenure, Visit, Word, moment};
use crate::clock::Timeline;
use crate::hint::less_likely;
use crate::model::decision::{Decision, in_registers};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::sync::{Acquire, Arc, AtomicU64, Relaxed, Release, RwLock, fence};

pub(crate) struct Lone {
    cell: CachePadded<Cell>,
    /// What [`OneWord::save`] wrote, and last whether the limit is aligned.
    parameters: [AtomicU64; PARAMETERS + 1],
    path: Path,
    time: Timeline,
    rule: CachePadded<RwLock<Arc<Rule>>>,
}

/// Which one-word algorithm the limiter has, if any. A change of quota never changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Smooth,
    Stepped,
    Sliding,
    Spilled,
}

/// An algorithm that was read out of the parameters.
struct Copied<A>(A);

impl<A> Deref for Copied<A> {
    type Target = A;

    #[inline(always)]
    fn deref(&self) -> &A {
        &self.0
    }
}

impl Lone {
    /// A bucket that starts with `initial` tokens in each limit that holds that many, or full.
    pub(crate) fn new(quota: Quota, time: Timeline, initial: Option<u64>) -> Result<Self, Error> {
        let now = moment(&time, 0, quota.is_aligned());
        let rule = Arc::new(Rule::new(quota, now, 0)?);
        let states = match initial {
            Some(tokens) => rule.holding(tokens, now)?,
            None => rule.full(now),
        };
        let lone = Self {
            cell: CachePadded::new(Cell::new(Word::new(&rule, Books::new(states), now))),
            parameters: Default::default(),
            path: match rule.one_word {
                Some(Meter::Smooth(_)) => Path::Smooth,
                Some(Meter::Stepped(_)) => Path::Stepped,
                Some(Meter::Sliding(_)) => Path::Sliding,
                _ => Path::Spilled,
            },
            time,
            rule: CachePadded::new(RwLock::new(rule.clone())),
        };
        lone.write_parameters(&rule);
        Ok(lone)
    }

    pub(crate) fn quota(&self) -> Quota {
        self.rule.read().quota.clone()
    }

    pub(crate) fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        let mut visit = Visit::new(&self.time);
        let mut rule = self.rule.write();
        let now = moment(&self.time, self.time.now_exact(), quota.is_aligned());
        let new = Arc::new(rule.successor(quota, now)?);
        let mut held = self.cell.hold().expect("a lone cell never moves");
        let (terms, wakeups) = ((&new, Tenure::Counted), &mut visit.wakeups);
        held.word
            .change_rule(&rule, terms, &self.time, wakeups, DebtPolicy::Check)?;
        self.write_parameters(&new);
        *rule = new;
        Ok(())
    }

    fn write_parameters(&self, rule: &Rule) {
        // Pairs with the fence in `read`: whoever sees a new parameter sees the cell held, or later.
        fence(Release);
        let mut slots = self.parameters.iter();
        let mut put = |value| {
            slots
                .next()
                .into_iter()
                .for_each(|s| s.store(value, Relaxed))
        };
        if let Some(meter) = &rule.one_word {
            with_one_word!(meter, |algorithm| algorithm.save(&mut put), ());
        }
        self.parameters[PARAMETERS].store(rule.aligned.into(), Relaxed);
    }

    /// The word and the parameters that belong to it.
    #[inline(always)]
    fn read<A: OneWord>(&self) -> Reading<Copied<A>> {
        // Acquires the parameters that were written before this word.
        let mut word = self.cell.load();
        loop {
            let mut slots = self.parameters.iter();
            let algorithm = A::restore(&mut || slots.next().map_or(0, |slot| slot.load(Relaxed)));
            let aligned = A::CAN_ALIGN && self.parameters[PARAMETERS].load(Relaxed) != 0;
            // Pairs with the fence in `write_parameters`.
            fence(Acquire);
            if std::mem::replace(&mut word, self.cell.load()) == word {
                return Reading {
                    word,
                    algorithm: Copied(algorithm),
                    aligned,
                };
            }
        }
    }

    #[inline(always)]
    fn decide_as<A: OneWord>(&self, cost: u64, manner: Manner) -> Decision {
        match self.cell.attempt(self.read::<A>(), &self.time, cost) {
            Ok((decision, _)) => decision,
            Err(miss) => in_registers(self.retry::<A>(cost, manner, miss)),
        }
    }

    #[cold]
    #[inline(never)]
    fn retry<A: OneWord>(&self, cost: u64, manner: Manner, miss: Miss) -> Decision {
        match self.cell.retry(|| self.read::<A>(), &self.time, cost, miss) {
            Some((decision, _)) => decision,
            None => self.decide_spilled(cost, manner),
        }
    }

    #[inline(never)]
    fn decide_spilled(&self, cost: u64, manner: Manner) -> Decision {
        match self.cell.take_spilled(&self.time, cost) {
            Some((decision, _)) => decision,
            None => in_registers(self.decide_in_full(cost, manner)),
        }
    }

    #[inline(never)]
    fn decide_in_full(&self, cost: u64, manner: Manner) -> Decision {
        self.update(Intent::Change, |account| account.take(cost, manner))
    }
}

impl Place for Lone {
    fn time(&self) -> &Timeline {
        &self.time
    }

    #[inline(always)]
    fn decide(&self, cost: u64, manner: Manner) -> Decision {
        // Ahead of the others, so that it takes a branch and not a jump table.
        if self.path == Path::Smooth {
            return self.decide_as::<Bucket<Smooth>>(cost, manner);
        }
        match less_likely(self.path) {
            Path::Stepped => self.decide_as::<Bucket<Steps>>(cost, manner),
            Path::Sliding => self.decide_as::<Sliding>(cost, manner),
            Path::Smooth | Path::Spilled => in_registers(self.decide_spilled(cost, manner)),
        }
    }

    #[inline]
    fn update<R>(&self, _: Intent, mut op: impl FnMut(&mut Account<'_>) -> R) -> R {
        let mut visit = Visit::new(&self.time);
        // A spill carries its own rule; only a packed word needs the lock that keeps it in step.
        let mut rule = None;
        loop {
            match self.cell.update(rule.as_deref(), &mut visit, &mut op) {
                Some(result) => return result,
                None => rule = Some(self.rule.read()),
            }
        }
    }

    fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R {
        // A change of quota checks this one cell's debt while it holds the cell.
        body()
    }
}
