//! When a new key takes the place of an idle one.
//!
//! A table keeps its idle keys for a while, since they may be regular clients who are under their
//! limit. But once it has [`LARGE`] keys, and a shard has filled up with keys that do not come back,
//! a new key reuses an entry. That touches nothing but its own chunk: no shard's lock, no shared
//! count, no clean-up.

use super::contents::{Contents, Entry, Reused, ShardStatus, Vacancy};
use super::key::{self, Key, Lookup};
use super::locked::Locked;
use super::lookup::Table;
use crate::raw::array::{Shape, Tries};
use crate::raw::directory::Range;
use crate::raw::epoch::Guard;
use crate::raw::slot::{Held, Rest};
use crate::sync::{LOOM, Relaxed};

/// A table is large when it has this many keys of one size.
const LARGE: usize = if LOOM { 3 } else { 1 << 16 };

/// The keys that the shard for `range` has in a table that is just large.
pub(super) fn share_of_large(range: Range) -> usize {
    LARGE.unbounded_shr(range.depth)
}

/// Whether entries of this shape could pass from key to key.
pub(super) fn can_reuse<C: Contents>(shape: Shape) -> bool {
    C::REUSES && shape.key_words > 0
}

impl ShardStatus {
    /// False if no new key can reuse an entry for now.
    #[inline(always)]
    pub(crate) fn may_reuse(&self) -> bool {
        self.reuses_from.load(Relaxed) != u64::MAX
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    /// Gives `key`, which was absent, the place of an idle one that `hold_if_idle` holds at the time
    /// `now`. The clock has to be read after the lookup.
    #[inline(always)]
    pub(crate) fn reuse<'a, Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        vacancy: Vacancy<'a, K, C>,
        tries: Tries,
        now: u64,
        hold_if_idle: impl Fn(Entry<'a, K, C>) -> Option<Held<'a, C::Heap>>,
    ) -> Option<Reused<'a, K, C>> {
        let status = &vacancy.array.shared;
        if now < status.reuses_from.load(Relaxed)
            || self.contents.can_step_back() && now < status.reused_at.fetch_max(now, Relaxed)
        {
            return None;
        }
        vacancy.reuse(
            tries,
            hold_if_idle,
            #[inline(always)]
            |stored| {
                key::with_words(
                    key,
                    #[inline(always)]
                    |words| stored[..words.len()].write(words),
                )
            },
        )
    }

    /// Counts a key that has lost its entry to another.
    #[inline(always)]
    pub(crate) fn count_reuse(&self, guard: &Guard) {
        self.counts.count_reuse(guard);
    }
}

impl<K: Key, C: Contents> Locked<'_, K, C> {
    #[inline]
    pub(super) fn is_large(&self) -> bool {
        self.writer.len() >= share_of_large(self.shard.range)
    }

    /// Whether many of the keys that came since it was built have gone again.
    pub(super) fn turns_over(&self) -> bool {
        self.writer.removed() > self.writer.len() / 2
    }

    /// Tells new keys whether they may reuse entries. Under a floor they may not: they have to start
    /// from it.
    #[inline]
    pub(super) fn publish_reuse(&mut self) {
        if !self.shard.shape().reuses {
            return;
        }
        let status = &self.shard.shared;
        let may = self.is_large() && !status.has_floor.load(Relaxed);
        let from = if may { self.evicted_at() } else { u64::MAX };
        if status.reuses_from.load(Relaxed) != from {
            status.reuses_from.store(from, Relaxed);
        }
    }
}
