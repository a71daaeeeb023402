//! Cells by key: the table, its counts, and any operation on a key.

use ahash::RandomState;
use crossbeam_utils::CachePadded;

use super::Intent;
use super::ghosts::Ghosts;
use super::key::{Key, Probe};
use super::sweep::Sweeper;
use crate::account::Account;
use crate::algorithm::Rule;
use crate::cell::{Cell, Visit, moment};
use crate::clock::Timeline;
use crate::model::error::Error;
use crate::model::quota::Quota;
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
    pub(super) fn update_found<R>(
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
