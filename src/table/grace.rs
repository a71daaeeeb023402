//! How long a shard that has to grow keeps its idle keys. Only idle keys go, so no decision changes.
//!
//! A client under its limit is idle at each call. Dropping it at once would make it a new key every
//! time, so a key has a grace period. But a flood would then make a table large and slow. So a
//! [large](super::reuse) table cuts that short, unless keys that it has dropped early come back. It has
//! no grace once new keys reuse entries, since a new key then costs little more than a known one.

use super::contents::{Contents, Entry};
use super::key::Key;
use super::locked::Locked;
use super::reuse::{can_reuse, share_of_large};
use crate::sync::{Arc, LOOM};

/// How long a key stays idle before it is dropped in the ordinary way, in nanoseconds.
pub(super) const GRACE: u64 = if LOOM { 0 } else { 2_000_000_000 };
const SHORT_GRACE: u64 = GRACE / 64;
/// How many of a full shard's keys are looked at, to tell whether it is worth looking at all.
const SAMPLE: usize = 32;

/// What a shard knows of the keys that it has dropped early.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Leavers {
    #[default]
    Unknown,
    /// It looks out for one of them. Another may be chosen after `until`, when this one would have gone anyway.
    Watched {
        hash: u64,
        until: u64,
    },
    ComeBack,
}

impl Leavers {
    /// Notes a new key.
    #[inline]
    pub(super) fn see(&mut self, new: u64) {
        if matches!(*self, Self::Watched { hash, .. } if hash == new) {
            *self = Self::ComeBack;
        }
    }
}

impl<'a, K: Key, C: Contents> Locked<'a, K, C> {
    /// Replaces the shard with one that has room for an entry with the rule `own_rule`.
    /// Afterwards call [`Table::collect`](super::Table::collect).
    #[cold]
    pub(crate) fn grow(mut self, own_rule: Option<&Arc<C::Rule>>, deferred: &mut C::Deferred) {
        let (now, is_large) = (self.table.contents.now(), self.is_large());
        let grace = match self.writer.state().leavers {
            _ if is_large && self.shard.shape().reuses => 0,
            Leavers::Unknown | Leavers::Watched { .. } if is_large => SHORT_GRACE,
            _ => GRACE,
        };
        if let Some(idle) = self.any_idle(now.saturating_sub(grace)) {
            self.watch(idle, now, grace);
            self.drop_idle(now, grace);
        }
        if is_large && grace > 0 && self.turns_over() && can_reuse::<C>(self.shard.shape()) {
            self.drop_idle(now, 0);
        }
        if is_large {
            // It fills up to its share again before it reuses entries.
            let room = share_of_large(self.shard.range) * 3 / 2;
            self.writer.state().expected = room.saturating_sub(self.writer.len()) as u32;
        }
        if grace == GRACE && self.turns_over() {
            // The keys that came back may have been replaced by a flood, so it has to find out again.
            self.writer.state().leavers = Leavers::Unknown;
        }
        self.rebuild(None, own_rule, deferred);
    }

    /// One of a sample of its keys that has been idle `since`.
    fn any_idle(&mut self, since: u64) -> Option<Entry<'a, K, C>> {
        let (contents, mut found) = (&self.table.contents, false);
        self.writer.entries().take(SAMPLE).find(|&entry| {
            self.drop_if(entry, |state, _| {
                found = contents.is_idle(state, since);
                false
            });
            found
        })
    }

    /// Looks out for a key that is about to be dropped, if that is early and no other is looked for.
    fn watch(&mut self, entry: Entry<'a, K, C>, now: u64, grace: u64) {
        let leavers = &mut self.writer.state().leavers;
        if grace < GRACE && !matches!(*leavers, Leavers::Watched { until, .. } if now < until) {
            let (hash, until) = (self.table.hash_of(entry), now.saturating_add(GRACE));
            *leavers = Leavers::Watched { hash, until };
        }
    }
}
