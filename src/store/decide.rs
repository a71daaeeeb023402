//! A keyed decision: a short path for each form that a state takes, and the way down to the next.

use super::Intent;
use super::key::{Key, Probe};
use super::keyed::Store;
use crate::account::{Account, Manner};
use crate::algorithm::{Meter, OneWord, Rule, with_one_word};
use crate::cell::{Cell, Miss, Reading};
use crate::hint::less_likely;
use crate::model::decision::{Decision, in_registers};
use crate::sync::Arc;
use crate::table::{self, shard_of};

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    /// The hot path: a known key, decided at the first try.
    #[inline(always)]
    pub(crate) fn decide(&self, key: impl Probe<S>, cost: u64, manner: Manner) -> Decision {
        if EXTRA > 0 {
            return in_registers(self.decide_pair(key, cost, manner));
        }
        let hash = key.hash(&self.hasher);
        let guard = table::pin();
        let array = self.table.array(shard_of(hash), &guard);
        let Some(cell) = array.find(hash, |stored| key.matches(stored)) else {
            drop(guard);
            return in_registers(self.decide_new(hash, key, cost, manner));
        };
        let (rule, time) = (&array.meta, &self.time);
        let attempt = match &rule.one_word {
            // Ahead of the others, so that it takes a branch and not a jump table.
            Some(Meter::Smooth(bucket)) => cell.attempt(reading(cell, bucket, rule), time, cost),
            Some(meter) => with_one_word!(
                less_likely(meter),
                |a| cell.attempt(reading(cell, a, rule), time, cost),
                Err(Miss::Unpacked)
            ),
            None => return in_registers(self.decide_apart(key, (cell, rule), cost, manner)),
        };
        match attempt {
            Ok((decision, now)) => {
                drop(guard);
                self.sweep_if_due(now);
                decision
            }
            Err(miss) => in_registers(self.retry(key, (cell, rule), cost, manner, miss)),
        }
    }

    /// Decides for a key that was found, after a first try that missed.
    #[cold]
    #[inline(never)]
    pub(super) fn retry(
        &self,
        key: impl Probe<S>,
        (cell, rule): (&Cell<EXTRA>, &Arc<Rule>),
        cost: u64,
        manner: Manner,
        miss: Miss,
    ) -> Decision {
        let packed = rule.one_word.as_ref().and_then(|meter| {
            with_one_word!(
                meter,
                |a| cell.retry(|| reading(cell, a, rule), &self.time, cost, miss),
                None
            )
        });
        match packed {
            Some((decision, now)) => {
                self.sweep_if_due(now);
                decision
            }
            None => self.decide_apart(key, (cell, rule), cost, manner),
        }
    }

    #[inline(never)]
    fn decide_pair(&self, key: impl Probe<S>, cost: u64, manner: Manner) -> Decision {
        let hash = key.hash(&self.hasher);
        let guard = table::pin();
        let array = self.table.array(shard_of(hash), &guard);
        match array.find(hash, |stored| key.matches(stored)) {
            Some(cell) => self.decide_unpacked(key, (cell, &array.meta), cost, manner),
            None => {
                drop(guard);
                self.decide_locked(hash, key, cost, manner)
            }
        }
    }

    /// [`Store::decide_unpacked`], kept out of the hot path's code.
    #[cold]
    #[inline(never)]
    fn decide_apart(
        &self,
        key: impl Probe<S>,
        found: (&Cell<EXTRA>, &Arc<Rule>),
        cost: u64,
        manner: Manner,
    ) -> Decision {
        self.decide_unpacked(key, found, cost, manner)
    }

    #[inline(always)]
    fn decide_unpacked(
        &self,
        key: impl Probe<S>,
        (cell, rule): (&Cell<EXTRA>, &Arc<Rule>),
        cost: u64,
        manner: Manner,
    ) -> Decision {
        let pair = if EXTRA > 0 {
            cell.take_pair(rule, &self.time, cost)
        } else {
            None
        };
        let Some((decision, now)) = pair.or_else(|| cell.take_spilled(&self.time, cost)) else {
            return in_registers(self.decide_in_full(key, (cell, rule), cost, manner));
        };
        self.sweep_if_due(now);
        decision
    }

    #[inline(never)]
    fn decide_in_full(
        &self,
        key: impl Probe<S>,
        (cell, rule): (&Cell<EXTRA>, &Arc<Rule>),
        cost: u64,
        manner: Manner,
    ) -> Decision {
        let mut take = |account: &mut Account<'_>| account.take(cost, manner);
        let decision = self.update_found(cell, rule, &mut take);
        decision.unwrap_or_else(|| self.decide_locked(key.hash(&self.hasher), key, cost, manner))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn decide_locked(
        &self,
        hash: u64,
        key: impl Probe<S>,
        cost: u64,
        manner: Manner,
    ) -> Decision {
        let intent = if cost == 0 {
            Intent::Look
        } else {
            Intent::Change
        };
        self.update_locked(hash, &key, intent, |account| account.take(cost, manner))
    }
}

#[inline(always)]
pub(super) fn reading<'a, A: OneWord, const EXTRA: usize>(
    cell: &Cell<EXTRA>,
    algorithm: &'a A,
    rule: &Rule,
) -> Reading<&'a A> {
    Reading {
        algorithm,
        aligned: A::CAN_ALIGN && rule.aligned,
        word: cell.load(),
    }
}
