//! Clean-up with no thread of its own: the call that finds it due does a bounded share.
//!
//! One cursor goes round all the shards, so traffic to any key cleans them all. The pause after a
//! step grows with the keys that it looked at, which bounds the share of time spent here.

use super::key::Key;
use super::keyed::{Store, Writer};
use super::rebuild::{GRACE, Purpose};
use crate::sync::{AtomicU64, AtomicUsize, LOOM, Mutex, Relaxed};
use crate::table::{self, SHARDS};

/// A step ends with the shard in which it has looked at this many keys.
const KEYS_PER_STEP: usize = 4_096;
/// The shortest time for a routine round of all the shards, in nanoseconds.
const ROUND: u64 = 1_000_000_000;
/// The pause for each key looked at, in nanoseconds: routinely, and at the cap if little was freed.
const ROUTINE_PAUSE: u64 = 2_000;
const CAP_PAUSE: u64 = 500;

/// The times and the count are hints that guard no data, so they are always relaxed.
pub(super) struct Sweeper {
    routine_due: AtomicU64,
    cap_due: AtomicU64,
    /// The shards that have overflow buckets.
    pub(super) overflowing: AtomicUsize,
    /// The next shard. Whoever holds it is the only one sweeping.
    cursor: Mutex<usize>,
}

impl Sweeper {
    pub(super) fn new() -> Self {
        Self {
            routine_due: AtomicU64::new(if LOOM { u64::MAX } else { ROUND }),
            cap_due: AtomicU64::new(0),
            overflowing: AtomicUsize::new(0),
            cursor: Mutex::new(0),
        }
    }
}

#[derive(Default)]
struct Step {
    shards: usize,
    looked: usize,
    freed: usize,
}

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    #[inline(always)]
    pub(super) fn sweep_if_due(&self, now: u64) {
        if now >= self.sweeper.routine_due.load(Relaxed) {
            self.sweep_routinely(now);
        }
    }

    #[cold]
    #[inline(never)]
    fn sweep_routinely(&self, now: u64) {
        let due = &self.sweeper.routine_due;
        // Put off first, so that other threads stay on their fast path meanwhile.
        let shortest = ROUND / SHARDS as u64;
        if due.fetch_max(now.saturating_add(shortest), Relaxed) > now {
            return;
        }
        // A rebuild has to free a quarter of the shard to be worth its while.
        if let Some(step) = self.step(GRACE, |len| len / 4) {
            let pause = (step.shards as u64 * shortest).max(step.looked as u64 * ROUTINE_PAUSE);
            due.fetch_max(now.saturating_add(pause), Relaxed);
        }
    }

    /// At the cap: drops any key that is full, unless that was tried in vain just now.
    #[inline(never)]
    pub(super) fn make_room(&self) {
        let (now, due) = (self.time.now_uncached(), &self.sweeper.cap_due);
        if now >= due.load(Relaxed)
            && let Some(step) = self.step(0, |_| 0)
            && step.freed < step.looked.div_ceil(8)
            && (step.looked >= KEYS_PER_STEP || step.freed == 0)
        {
            due.store(now.saturating_add(step.looked as u64 * CAP_PAUSE), Relaxed);
        }
    }

    /// Drops every key that is full, at once.
    pub(crate) fn sweep(&self) {
        for shard in 0..SHARDS {
            let guard = table::pin();
            self.tidy(&mut self.table.lock(shard, &guard), 0, 0);
        }
        self.table.collect(0);
    }

    /// Goes on round the shards. `tolerated` gives the idle keys to put up with in a shard's length.
    fn step(&self, grace: u64, tolerated: impl Fn(usize) -> usize) -> Option<Step> {
        let (mut step, guard) = (Step::default(), table::pin());
        let mut cursor = self.sweeper.cursor.try_lock()?;
        let overflowing = self.sweeper.overflowing.load(Relaxed) > 0;
        while step.shards < SHARDS && step.looked < KEYS_PER_STEP {
            *cursor = (*cursor + 1) % SHARDS;
            step.shards += 1;
            // Under light traffic every call makes a round, and most shards are empty.
            let in_use = overflowing || self.table.array(*cursor, &guard).capacity() > 0;
            if in_use && let Some(mut writer) = self.table.try_lock(*cursor, &guard) {
                let len = writer.len();
                self.tidy(&mut writer, grace, tolerated(len));
                step.looked += len + writer.state().overflow.len().min(1);
                step.freed += len - writer.len();
            }
        }
        drop(cursor);
        drop(guard);
        self.table.collect(0);
        Some(step)
    }

    fn tidy(&self, writer: &mut Writer<'_, S, EXTRA>, grace: u64, tolerated: usize) {
        let array = writer.array();
        let (now, since) = self.idle_since(&array.meta, grace);
        let mut idle = array
            .iter()
            .filter(|(_, cell)| cell.is_idle(&array.meta, since));
        if idle.nth(tolerated).is_some() {
            self.rebuild(writer, Purpose::Evict(grace));
        }
        let shard = writer.state();
        let is_idle = |cell: &crate::cell::Cell<EXTRA>| cell.is_idle(&array.meta, since);
        if self.len() < self.max_keys
            && !shard.overflow.is_empty()
            && shard.overflow.iter().all(is_idle)
        {
            shard.overflow = Vec::new();
            self.sweeper.overflowing.fetch_sub(1, Relaxed);
            shard.evicted_at = shard.evicted_at.max(now);
        }
    }
}
