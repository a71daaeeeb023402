//! Clean-up with no thread of its own: the call that finds it due tidies one shard.
//!
//! One cursor goes round all the shards, so traffic to any key cleans them all. Steps are rare
//! while they find little to drop, and frequent while they find much.

use super::contents::Contents;
use super::grace::GRACE;
use super::key::{KEY_SIZES, Key};
use super::locked::Locked;
use super::lookup::Table;
use super::rebuild::MAX_SHARD;
use crate::raw::epoch::{self, Guard};
use crate::sync::{Relaxed, contain_panic};

/// The longest pause, in nanoseconds, after a step that dropped none of the keys that it looked at.
/// Any pause is also at most twice the last, so that one tidy shard does not hold up the rest.
const LONG_PAUSE: u64 = 1_000_000_000;
/// After a step that dropped some of them.
const PAUSE: u64 = 250_000_000;
/// After a step that dropped most of them.
const SHORT_PAUSE: u64 = 1_000_000;
/// Under light traffic, one call makes up for at most this many missed steps.
const MAX_STEPS: u64 = 16;

/// Where clean-up goes on.
pub(super) struct Cursor {
    /// An index into [`KEY_SIZES`], and a hash.
    next: (usize, u64),
    last_pause: u64,
}

impl Default for Cursor {
    fn default() -> Self {
        let (next, last_pause) = ((0, 0), LONG_PAUSE);
        Self { next, last_pause }
    }
}

/// What became of a shard that was tidied.
struct Tidied {
    /// The hash to go on from, unless that was the last shard.
    next: Option<u64>,
    /// How long the next step can wait.
    pause: u64,
}

impl<K: Key, C: Contents> Table<K, C> {
    /// Call it with no lock held. Under a guard it cannot yet free what it replaces.
    #[inline]
    pub(crate) fn sweep_if_due(&self, now: u64) {
        if now >= self.sweep_due.load(Relaxed) {
            self.sweep_some(now);
        }
    }

    #[cold]
    #[inline(never)]
    fn sweep_some(&self, now: u64) {
        // Put off first, so that other threads stay on their fast path meanwhile.
        let due = self.sweep_due.fetch_max(now.saturating_add(PAUSE), Relaxed);
        let Some(late) = now.checked_sub(due) else {
            return;
        };
        // The caller has its decision, which a panic in another key's code must not undo.
        contain_panic(|| {
            let pause = self.step((1 + late / PAUSE).min(MAX_STEPS));
            self.sweep_due.store(now.saturating_add(pause), Relaxed);
        });
        self.collect_all();
    }

    /// Tidies up to `shards` shards, passing over any that is locked. Gives the pause until the next step.
    fn step(&self, mut shards: u64) -> u64 {
        let (mut deferred, mut pause) = (C::Deferred::default(), None);
        let (guard, Some(mut cursor)) = (epoch::pin(), self.sweep_cursor.try_lock()) else {
            return PAUSE;
        };
        let mut sizes_ended = 0;
        while shards > 0 && sizes_ended < KEY_SIZES.len() {
            let (size, hash) = cursor.next;
            // The cursor moves on first, so that a key that panics does not stop it for good.
            let shard = self.shards.get(KEY_SIZES[size], hash, &guard);
            let after = |next: Option<u64>| {
                next.map_or(((size + 1) % KEY_SIZES.len(), 0), |hash| (size, hash))
            };
            cursor.next = after(shard.and_then(|shard| shard.range.end()));
            if let Some(locked) = self.try_lock_at(KEY_SIZES[size], hash, &guard) {
                let tidied = locked.tidy(GRACE, 4, &guard, &mut deferred);
                (cursor.next, shards) = (after(tidied.next), shards - 1);
                pause = Some(tidied.pause.min(pause.unwrap_or(LONG_PAUSE)));
            }
            sizes_ended += usize::from(cursor.next.0 != size);
        }
        cursor.last_pause = pause.unwrap_or(PAUSE).min(2 * cursor.last_pause);
        cursor.last_pause
    }

    /// Drops every key that is idle, at once.
    pub(crate) fn sweep(&self) {
        for size in KEY_SIZES {
            let mut next = Some(0);
            while let Some(hash) = next {
                let (mut deferred, guard) = (C::Deferred::default(), epoch::pin());
                let locked = self.lock_at(size, hash, &guard);
                next = locked
                    .and_then(|locked| locked.tidy(0, usize::MAX, &guard, &mut deferred).next);
                drop(guard);
                self.collect();
            }
        }
        self.collect_all();
    }
}

impl<'a, K: Key, C: Contents> Locked<'a, K, C> {
    /// Drops the keys that have been idle for `grace`, and says whether the shard has a floor.
    pub(super) fn drop_idle(&mut self, now: u64, grace: u64) -> bool {
        let (table, since) = (self.table, now.saturating_sub(grace));
        let has_floor = self.settle_floor(now);
        let dropped = self.evict(
            now,
            // A key that came before the crowd would start from the floor, and so lose tokens.
            |locked, index| !has_floor || locked.is_droppable(index),
            |state, _| {
                state.kept.iter().all(|kept| C::expiry(kept) <= now)
                    && table.contents.is_idle(state, since)
            },
        );
        table.counts.evicted.fetch_add(dropped as u64, Relaxed);
        let state = self.writer.state();
        if !state.kept.is_empty() {
            state.kept.retain(|kept| now < C::expiry(kept));
            table.count_kept(state);
        }
        has_floor
    }

    /// Drops idle keys. It then joins the shard with its sibling if both are small, or else
    /// rebuilds it if more than one entry in `one_in` is a dropped key's.
    fn tidy(
        mut self,
        grace: u64,
        one_in: usize,
        guard: &'a Guard,
        deferred: &mut C::Deferred,
    ) -> Tidied {
        let (table, range, before) = (self.table, self.shard.range, self.writer.len());
        let (now, kept_before) = (table.contents.now(), self.writer.state().kept_bytes);
        let has_floor = self.drop_idle(now, grace);
        let (len, size) = (self.writer.len(), self.shard.shape().key_words.into());
        table.counts.lower_cap();
        let kept = self.writer.state().kept_bytes;
        let pause = match () {
            () if before > 2 * len || kept_before > 2 * kept => SHORT_PAUSE,
            () if before > len || kept_before > kept => PAUSE,
            () => LONG_PAUSE,
        };
        let is_small = |len| len <= MAX_SHARD / 4;
        if let Some(other) = range.sibling().filter(|_| !has_floor && is_small(len))
            && let Some(mut sibling) = table.try_lock_at(size, other.start, guard)
            && sibling.shard.range == other
            && is_small(len + sibling.writer.len())
            && !sibling.settle_floor(now)
        {
            self.rebuild(Some(sibling), None, deferred);
            // The joined shard is looked at again, since it may join its own sibling.
            let (next, pause) = (Some(range.start.min(other.start)), SHORT_PAUSE);
            return Tidied { next, pause };
        }
        if self.writer.removed() > (len + self.writer.removed()) / one_in {
            self.rebuild(None, None, deferred);
        }
        Tidied {
            next: range.end(),
            pause,
        }
    }
}
