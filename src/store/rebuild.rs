//! The one mechanism that grows a shard, shrinks it, evicts from it and changes its quota.
//!
//! Under the shard's lock:
//! 1. Idle cells are marked as moved. A full bucket equals no bucket, so they go nowhere.
//! 2. The other keys are cloned into a new array, and go on being served from the old one.
//! 3. Their cells are marked and their words copied. The new array is published.
//!
//! Whoever meets a mark takes the lock, and so waits for the end. Users' code runs only before
//! step 3; if it panics, step 1 is undone.

use super::key::{Key, hash_of};
use super::keyed::{Array, Store, Writer};
use crate::account::Wakeups;
use crate::algorithm::{Now, Rule};
use crate::cell::{Cell, DebtPolicy, Tenure, Word, moment};
use crate::sync::{Arc, LOOM, Relaxed};

/// How long a bucket stays full before its key is dropped in the ordinary way, in nanoseconds.
pub(super) const GRACE: u64 = if LOOM { 0 } else { 2_000_000_000 };

/// Smaller shards always grant the grace period. For larger ones, see [`super::ghosts`].
const HASTY_FROM: usize = 512;

/// Shards up to this size double. Larger ones grow by half, to waste less memory.
const SMALL_SHARD: usize = 4_096;

pub(super) enum Purpose<'a> {
    /// Make room for a new key.
    Grow,
    /// Drop the keys that have been idle for this many nanoseconds.
    Evict(u64),
    /// Move to this rule, which the caller has checked.
    Change(&'a Arc<Rule>, &'a mut Wakeups),
}

/// Words that were taken out of their cells, and go back unless the rebuild completes.
struct Evicted<'a, S, const EXTRA: usize>(Vec<(&'a S, &'a Cell<EXTRA>, Word<EXTRA>)>);

impl<S, const EXTRA: usize> Drop for Evicted<'_, S, EXTRA> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(_, cell, word)| cell.put(word));
    }
}

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    /// The present, and the moment `grace` before it.
    pub(super) fn idle_since(&self, rule: &Rule, grace: u64) -> (u64, Now) {
        let now = moment(&self.time, self.time.now_exact(), rule.aligned);
        (now.mono, now.at(now.mono.saturating_sub(grace)))
    }

    #[inline(never)]
    pub(super) fn rebuild(&self, writer: &mut Writer<'_, S, EXTRA>, mut purpose: Purpose<'_>) {
        let old = writer.array();
        let (now, _) = self.idle_since(&old.meta, 0);
        let hasty = writer.len() >= HASTY_FROM && !writer.state().ghosts.is_patient(now);
        let grace = match purpose {
            Purpose::Evict(grace) => grace,
            Purpose::Grow if hasty => 0,
            _ => GRACE,
        };
        let (now, since) = self.idle_since(&old.meta, grace);

        let mut evicted = Evicted(Vec::with_capacity(writer.len()));
        let mut kept = Vec::with_capacity(writer.len());
        old.iter()
            .for_each(|(key, cell)| match cell.take_idle(&old.meta, since) {
                Some(word) => evicted.0.push((key, cell, word)),
                None => kept.push((key, cell)),
            });
        if hasty {
            let hashes = evicted.0.iter().map(|(key, ..)| hash_of(&self.hasher, key));
            writer.state().ghosts.remember(hashes);
        }

        let len = kept.len();
        let (room, rule) = match &purpose {
            // In a flood, the fewer rebuilds a key lives through, the better.
            Purpose::Grow if len < SMALL_SHARD && evicted.0.len() > len / 4 => {
                ((4 * len).max(writer.len().min(HASTY_FROM)), &old.meta)
            }
            Purpose::Grow if len < SMALL_SHARD => ((2 * len).max(1), &old.meta),
            Purpose::Grow => (len + len / 2, &old.meta),
            Purpose::Evict(_) => (len + len / 4, &old.meta),
            Purpose::Change(rule, _) => ((len + len / 2).min(old.capacity()), *rule),
        };
        let mut new = Array::new(room, rule.clone());
        let entry = |&(key, _): &(&S, _)| (hash_of(&self.hasher, key), key.clone(), Cell::vacant());
        let cells = new.fill(kept.iter().map(entry));

        for ((_, from), to) in kept.iter().zip(cells) {
            if let Some(mut word) = from.take() {
                self.convert(&mut word, &old.meta, &mut purpose);
                to.put(word);
            }
        }
        let shard = writer.state();
        for mut held in shard.overflow.iter().filter_map(Cell::hold) {
            self.convert(&mut held.word, &old.meta, &mut purpose);
        }
        let evicted = std::mem::take(&mut evicted.0);
        shard.evicted += evicted.len() as u64;
        shard.evicted_at = shard.evicted_at.max(now);
        writer.replace(new, len);

        let tenures = evicted.into_iter().map(|(.., mut word)| word.tenure());
        let freed = tenures.filter(|&tenure| tenure == Tenure::Counted).count();
        if freed > 0 {
            self.len.fetch_sub(freed, Relaxed);
        }
    }

    #[inline]
    fn convert(&self, word: &mut Word<EXTRA>, packed_by: &Arc<Rule>, purpose: &mut Purpose<'_>) {
        if let Purpose::Change(rule, wakeups) = purpose
            && let tenure @ (Tenure::Counted | Tenure::Uncounted) = word.tenure()
        {
            word.change_rule(
                packed_by,
                (rule, tenure),
                &self.time,
                wakeups,
                DebtPolicy::Checked,
            )
            .expect("every rule of one limiter has the same kinds");
        }
    }
}
