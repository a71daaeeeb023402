//! Cells by key: the paths that a known key takes.

use ahash::RandomState;
use crossbeam_utils::CachePadded;

use super::Intent;
use super::key::{Key, Probe};
use super::sweep::Sweeper;
use crate::account::{Account, Manner};
use crate::algorithm::{Meter, Rule, with_one_word};
use crate::cell::{Cell, Miss, Visit, moment};
use crate::clock::Timeline;
use crate::decision::Decision;
use crate::error::Error;
use crate::quota::Quota;
use crate::sync::{Arc, AtomicUsize, LOOM, Relaxed, RwLock};
use crate::table::{self, SHARDS, Table, shard_of};

/// Each array carries the rule that packed its words, so that the two are replaced together.
pub(super) type Array<S> = table::Array<S, Cell, Arc<Rule>>;
pub(super) type Writer<'a, S> = table::Writer<'a, S, Cell, Arc<Rule>, Shard>;

/// What a shard's lock guards, besides inserts.
#[derive(Default)]
pub(super) struct Shard {
    /// The buckets that keys with no slot share. Empty until the cap is met, and again once idle.
    pub(super) overflow: Vec<Cell>,
    pub(super) overflow_calls: u64,
    pub(super) overrides: usize,
    pub(super) evicted: u64,
    /// The time of the last eviction. No key is created earlier, whatever a clock says.
    pub(super) evicted_at: u64,
}

pub(crate) struct Store<S> {
    pub(super) hasher: RandomState,
    pub(super) time: Timeline,
    pub(super) sweeper: Sweeper,
    pub(super) table: Table<S, Cell, Arc<Rule>, Shard>,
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

impl<S: Key> Store<S> {
    pub(crate) fn new(quota: Quota, time: Timeline, max_keys: usize) -> Result<Self, Error> {
        let now = moment(&time, 0, quota.is_aligned());
        let rule = Arc::new(Rule::new(quota, now, 0)?);
        Ok(Self {
            hasher: if LOOM {
                RandomState::with_seeds(1, 2, 3, 4)
            } else {
                RandomState::new()
            },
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

    #[inline(always)]
    pub(crate) fn decide(&self, key: &impl Probe<S>, cost: u64, manner: Manner) -> Decision {
        let hash = key.hash(&self.hasher);
        let guard = table::pin();
        let array = self.table.array(shard_of(hash), &guard);
        array.prefetch(hash);
        let Some(cell) = array.find(hash, |stored| key.matches(stored)) else {
            drop(guard);
            return self.decide_locked(hash, key, cost, manner);
        };
        let mut miss = None;
        if let Some(Meter::Smooth(bucket)) = &array.meta.one_word {
            let mut now = 0;
            let read_clock = || {
                now = self.time.now();
                now
            };
            match cell.attempt((cell.load(), bucket), read_clock, cost, |d| {
                self.time.doubts(d)
            }) {
                Ok(decision) => {
                    drop(guard);
                    self.sweep_if_due(now);
                    return decision;
                }
                Err(reason) => miss = Some(reason),
            }
        }
        self.decide_found((hash, key), (cell, &array.meta), cost, manner, miss)
    }

    /// Every way to decide for a key that has been found, but the token bucket's first attempt.
    #[inline(never)]
    pub(super) fn decide_found(
        &self,
        (hash, key): (u64, &impl Probe<S>),
        (cell, rule): (&Cell, &Arc<Rule>),
        cost: u64,
        manner: Manner,
        miss: Option<Miss>,
    ) -> Decision {
        let packed = rule.one_word.as_ref().and_then(|meter| {
            let (time, aligned) = (&self.time, rule.aligned);
            with_one_word!(
                meter,
                |a| cell.decide(|| Some((cell.load(), *a, aligned)), time, cost, miss),
                None
            )
        });
        let decided = packed.or_else(|| {
            let mut op = |account: &mut Account<'_>| (account.take(cost, manner), account.now.mono);
            cell.update(Some(rule), &mut Visit::new(&self.time), &mut op)
        });
        let Some((decision, now)) = decided else {
            return self.decide_locked(hash, key, cost, manner);
        };
        self.sweep_if_due(now);
        decision
    }

    #[inline(never)]
    pub(super) fn decide_locked(
        &self,
        hash: u64,
        key: &impl Probe<S>,
        cost: u64,
        manner: Manner,
    ) -> Decision {
        self.update_locked(hash, key, Intent::Change, |account| {
            account.take(cost, manner)
        })
    }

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
            array.prefetch(hash);
            let mut timed = |account: &mut Account<'_>| (op(account), account.now.mono);
            if let Some(cell) = array.find(hash, |stored| key.matches(stored))
                && let Some((result, now)) =
                    cell.update(Some(&array.meta), &mut Visit::new(&self.time), &mut timed)
            {
                drop(guard);
                self.sweep_if_due(now);
                return result;
            }
        }
        self.update_locked(hash, key, intent, op)
    }
}
