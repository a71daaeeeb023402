//! Room for new keys when the table is at its cap.
//!
//! Forgetting a key that is not idle would hand it a fresh start. So a shard drops only its
//! least-spent keys, and lowers its floor to the poorest of them. Every new key of that shard starts
//! from the floor, and so no key ever has more than it would have had.
//!
//! The shards take turns, so their floors sink alike: by one call's cost each time that the keys
//! which can be dropped have all been replaced. Keys that came while the table was under a quarter
//! full are not among those.

use arrayvec::ArrayVec;

use super::contents::{Contents, State};
use super::key::{KEY_SIZES, Key};
use super::locked::Locked;
use super::lookup::Table;
use crate::raw::epoch;
use crate::raw::slot::Word;
use crate::sync::{Relaxed, contain_panic};

/// How many of a shard's keys are looked at to tell what counts as little spent.
const SAMPLE: usize = 64;
/// At least about one key in this many is dropped, so that looking at them all is worth it.
const ONE_IN: usize = 16;

impl<K: Key, C: Contents> Table<K, C> {
    /// Drops some keys, if the table is still at its cap. Call it with no lock held.
    #[cold]
    pub(crate) fn make_room(&self) {
        // A panic in another key's code must not fail this call. It can come only from the rebuild,
        // by when the room has been made.
        contain_panic(|| self.displace_some());
        self.collect();
    }

    fn is_at_cap(&self) -> bool {
        self.len()
            >= self
                .max_keys
                .saturating_add(self.counts.excess.load(Relaxed))
    }

    fn displace_some(&self) {
        let (mut deferred, guard) = (C::Deferred::default(), epoch::pin());
        let mut cursors = self.cap_cursors.lock();
        // How often each cursor has come to its end. After twice, it has been all the way round.
        let mut ends = [0; KEY_SIZES.len()];
        while self.is_at_cap() {
            let mut advance =
                |size: usize, cursors: &mut [u64], locked: Option<&Locked<'_, K, C>>| {
                    let next = locked.and_then(|locked| locked.shard.range.end());
                    cursors[size] = next.unwrap_or(0);
                    ends[size] += usize::from(next.is_none());
                    ends[size] < 2
                };
            // Of the next shard for each key size, the one whose keys have spent least.
            let mut least: Option<(u128, usize)> = None;
            for (size, words) in KEY_SIZES.into_iter().enumerate() {
                while let Some(mut locked) = self.lock_at(words, cursors[size], &guard) {
                    if let Some(little) = locked.little_spent() {
                        least = least
                            .filter(|least| least.0 <= little)
                            .or(Some((little, size)));
                        break;
                    } else if !advance(size, &mut *cursors, Some(&locked)) {
                        break;
                    }
                }
            }
            let Some((little, size)) = least else {
                // Nearly every key has a waiter, unless a sweep has just made room. Looking again
                // at once would find the same.
                if self.is_at_cap() {
                    self.counts.excess.fetch_add(1 + self.len() / 8, Relaxed);
                }
                continue;
            };
            if let Some(locked) = self.lock_at(KEY_SIZES[size], cursors[size], &guard) {
                advance(size, &mut *cursors, Some(&locked));
                locked.displace(little, &mut deferred);
                let needed = (self.len() + 1).saturating_sub(self.max_keys);
                self.counts.excess.fetch_min(needed, Relaxed);
            }
        }
    }
}

impl<K: Key, C: Contents> Locked<'_, K, C> {
    /// What the least-spent of the keys that can be dropped have spent. `None` if there are none, or
    /// so few among keys with waiters that each new key would have to search for them.
    fn little_spent(&mut self) -> Option<u128> {
        let (contents, mut sample) = (&self.table.contents, ArrayVec::<u128, SAMPLE>::new());
        let (now, mut waiting) = (contents.now(), 0);
        for (index, entry) in self.shard.iter() {
            let (slot, rule, mut spent) = (entry.slot(), entry.rule(), None);
            if !self.is_latecomer(index) {
                continue;
            }
            let look = |word: &mut Word<C::Heap>| {
                let rest = slot.rest;
                spent = contents.spent(State { word, rest, rule }, now);
                false
            };
            slot.vacate(C::width(rule) == 1, || Word::GONE, look);
            waiting += usize::from(spent.is_none());
            if spent.is_some_and(|spent| sample.try_push(spent).is_err()) {
                break;
            }
        }
        if waiting > SAMPLE.max(ONE_IN * sample.len()) {
            return None;
        }
        sample.sort_unstable();
        sample.get(sample.len() / ONE_IN).copied().map(C::round_up)
    }

    /// Drops the keys that have spent `little` or less.
    fn displace(mut self, little: u128, deferred: &mut C::Deferred) {
        let (table, now) = (self.table, self.table.contents.now());
        let dropped = self.evict(
            now,
            |locked, index| locked.is_latecomer(index),
            |State { word, rest, rule }, floor| {
                let spent = table.contents.spent(State { word, rest, rule }, now);
                if spent.is_some_and(|spent| (1..=little).contains(&spent)) {
                    table
                        .contents
                        .lower_floor(floor, State { word, rest, rule }, now);
                }
                spent.is_some_and(|spent| spent <= little)
            },
            |_| (),
        );
        let count = if little == 0 {
            &table.counts.evicted
        } else {
            &table.counts.displaced
        };
        count.fetch_add(dropped as u64, Relaxed);
        if self.writer.removed() > self.writer.len() {
            // As many will come before its next turn. This much room saves all but one rebuild.
            self.writer.state().expected = (dropped * 2 / 3) as u32;
            self.rebuild(None, None, deferred);
        }
    }
}
