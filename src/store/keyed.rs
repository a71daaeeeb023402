//! Cells by key: the paths that a known key takes.

use ahash::RandomState;
use crossbeam_utils::CachePadded;

use super::Intent;
use super::ghosts::Ghosts;
use super::key::{Key, Probe};
use super::sweep::Sweeper;
use crate::account::{Account, Manner};
use crate::algorithm::{Meter, OneWord, Rule, with_one_word};
use crate::cell::{Cell, Miss, Reading, Visit, moment};
use crate::clock::Timeline;
use crate::decision::{Decision, in_registers};
use crate::error::Error;
use crate::hint::less_likely;
use crate::quota::Quota;
use crate::sync::{Arc, AtomicUsize, LOOM, Relaxed, RwLock};
use crate::table::{self, SHARDS, Table, shard_of};

/// Each array carries the rule that packed its words, so that the two are replaced together.
pub(super) type Array<S, const EXTRA: usize> = table::Array<S, Cell<EXTRA>, Arc<Rule>>;
pub(super) type Writer<'a, S, const EXTRA: usize> =
    table::Writer<'a, S, Cell<EXTRA>, Arc<Rule>, Shard<EXTRA>>;

/// What a shard's lock guards, besides inserts.
#[derive(Default)]
pub(super) struct Shard<const EXTRA: usize> {
    /// The buckets that keys with no slot share. Empty until the cap is met, and again once idle.
    pub(super) overflow: Vec<Cell<EXTRA>>,
    pub(super) overflow_calls: u64,
    pub(super) overrides: usize,
    pub(super) ghosts: Ghosts,
    pub(super) evicted: u64,
    /// The time of the last eviction. No key is created earlier, whatever a clock says.
    pub(super) evicted_at: u64,
}

/// A table of keys `S`, whose cells have `EXTRA` words more than one.
pub(crate) struct Store<S, const EXTRA: usize> {
    pub(super) hasher: RandomState,
    /// Whether a state fits one word. A change of quota never changes that.
    pub(super) one_word: bool,
    pub(super) time: Timeline,
    pub(super) sweeper: Sweeper,
    pub(super) table: Table<S, Cell<EXTRA>, Arc<Rule>, Shard<EXTRA>>,
    pub(super) max_keys: usize,
    /// The keys that count towards the cap. It guards no other data, so it is always relaxed.
    pub(super) len: CachePadded<AtomicUsize>,
    /// The newest rule. Held for writing while the shards change to it.
    pub(super) rule: CachePadded<RwLock<Arc<Rule>>>,
}

/// How a [`KeyedLimiter`](crate::KeyedLimiter)'s table is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The keys held, as [`len`](crate::KeyedLimiter::len) gives it.
    pub keys: usize,
    /// The cap on `keys`.
    pub max_keys: usize,
    /// The keys that have a quota of their own. They are held besides `keys`.
    pub overrides: usize,
    /// The calls, since the limiter was built, that found the table at its cap and so went to a
    /// shared overflow bucket. If this grows, raise `max_keys`.
    pub overflow_calls: u64,
    /// The keys dropped, since the limiter was built, because their buckets were full again.
    pub evicted: u64,
    /// The size of the table's arrays. Leaves out what keys, logs and joined limits own on the heap.
    pub table_bytes: usize,
}

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    pub(crate) fn new(quota: Quota, time: Timeline, max_keys: usize) -> Result<Self, Error> {
        let now = moment(&time, 0, quota.is_aligned());
        let rule = Arc::new(Rule::new(quota, now, 0)?);
        Ok(Self {
            hasher: if LOOM {
                RandomState::with_seeds(1, 2, 3, 4)
            } else {
                RandomState::new()
            },
            one_word: rule.has_words(1),
            time,
            sweeper: Sweeper::new(),
            table: Table::new(&rule),
            max_keys,
            len: CachePadded::default(),
            rule: CachePadded::new(RwLock::new(rule)),
        })
    }

    pub(crate) fn time(&self) -> &Timeline {
        &self.time
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = Stats {
            keys: self.len(),
            max_keys: self.max_keys,
            ..Stats::default()
        };
        let guard = table::pin();
        for shard in 0..SHARDS {
            let mut writer = self.table.lock(shard, &guard);
            stats.table_bytes += writer.array().bytes();
            let shard = writer.state();
            stats.overrides += shard.overrides;
            stats.overflow_calls += shard.overflow_calls;
            stats.evicted += shard.evicted;
        }
        stats
    }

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
            Err(miss) => in_registers(self.retry(key, (cell, &array.meta), cost, manner, miss)),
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

    #[inline(always)]
    pub(crate) fn update<R>(
        &self,
        key: &impl Probe<S>,
        intent: Intent,
        mut op: impl FnMut(&mut Account<'_>) -> R,
    ) -> R {
        let hash = key.hash(&self.hasher);
        if intent != Intent::Overflow {
            let guard = table::pin();
            let array = self.table.array(shard_of(hash), &guard);
            let cell = array.find(hash, |stored| key.matches(stored));
            if let Some(result) =
                cell.and_then(|cell| self.update_found(cell, &array.meta, &mut op))
            {
                return result;
            }
        }
        self.update_locked(hash, key, intent, op)
    }

    /// `None` if the cell has moved.
    #[inline(always)]
    fn update_found<R>(
        &self,
        cell: &Cell<EXTRA>,
        rule: &Arc<Rule>,
        op: &mut impl FnMut(&mut Account<'_>) -> R,
    ) -> Option<R> {
        let mut timed = |account: &mut Account<'_>| (op(account), account.now.mono);
        let (result, now) = cell.update(Some(rule), &mut Visit::new(&self.time), &mut timed)?;
        self.sweep_if_due(now);
        Some(result)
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
