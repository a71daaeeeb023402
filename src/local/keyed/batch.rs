//! Many keys at once: their cache misses overlap, and one clock read serves them all.

use arrayvec::ArrayVec;

use super::route::Keys;
use crate::clock::Timeline;
use crate::local::access::suits;
use crate::local::account::{Mode, OpenAccount};
use crate::local::driver::{self, Miss, Operation};
use crate::local::operations::Take;
use crate::model::decision::{Decision, Denied};
use crate::model::limits::Limits;
use crate::model::packed::Work;
use crate::raw::epoch;
use crate::table::{Key, Lookup, Search};

/// The keys in flight at once. More would push each other out of the first-level cache.
const GROUP: usize = 64;

/// A [`Take`] at a time that was read after the key's word was `seen`.
struct TakeAt {
    take: Take,
    now: u64,
    seen: Option<u64>,
}

impl Work for TakeAt {
    type Output = Decision;

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Decision> {
        self.take.run(limits)
    }
}

impl Operation for TakeAt {
    const ONLY_TAKES: bool = true;
    const DECIDES: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Decision {
        self.take.on_heap(account)
    }

    #[inline(always)]
    fn time(&mut self, _: &Timeline) -> u64 {
        self.now
    }

    #[inline(always)]
    fn denial(decision: &Decision) -> Option<&Denied> {
        Take::denial(decision)
    }

    /// A word that has changed since may be newer than the time.
    #[inline(always)]
    fn doubts(&self, _: &Timeline, word: Option<u64>, _: &Denied) -> bool {
        word.is_none() || word != self.seen
    }
}

impl<K: Key> Keys<K> {
    #[inline(never)]
    pub(super) fn decide_batch<'a, Q: Lookup<K> + ?Sized + 'a>(
        &self,
        mut requests: impl Iterator<Item = (&'a Q, u64)>,
    ) -> Vec<Decision> {
        let mut decisions = Vec::with_capacity(requests.size_hint().0.min(1 << 20));
        loop {
            // The user's iterator may block, so it never runs under a guard.
            let group: ArrayVec<_, GROUP> = requests.by_ref().take(GROUP).collect();
            let now = self.decide_group(&group, &mut decisions);
            // A key that was new may have left a replaced array behind, which the guard kept.
            self.table.collect();
            self.table.sweep_if_due(now);
            if !group.is_full() {
                return decisions;
            }
        }
    }

    #[inline(always)]
    fn decide_group<Q: Lookup<K> + ?Sized>(
        &self,
        group: &[(&Q, u64)],
        decisions: &mut Vec<Decision>,
    ) -> u64 {
        let (guard, mut hashes) = (epoch::pin(), [0; GROUP]);
        for (hash, (key, _)) in hashes.iter_mut().zip(group) {
            *hash = self.table.prefetch(*key, &guard);
        }
        let mut entries = ArrayVec::<_, GROUP>::new();
        for (&hash, (key, _)) in hashes.iter().zip(group) {
            entries.push(match self.table.find_hashed(*key, hash, &guard) {
                Search::Present(shard, sighting) => Some((shard, sighting)),
                Search::Absent(..) | Search::Empty => None,
            });
        }
        // Read after every word above, so none of them is newer than this.
        let now = self.time().now_exact();
        decisions.extend(group.iter().zip(&entries).map(|(&(key, cost), &found)| {
            let take = Take(cost, Mode::Try);
            let found = found.filter(|(_, sighting)| suits::<Take>(sighting.entry.rule(), None));
            let Some((shard, sighting)) = found else {
                return Take::reload(self.run_alone(key, take));
            };
            let (entry, seen) = (sighting.entry, sighting.seen.packed());
            let take_at = &mut TakeAt { take, now, seen };
            match driver::first_try(sighting.again(), entry.rule(), self.time(), take_at) {
                Ok((decision, _)) => decision,
                Err(_) => Take::reload(self.run_known(
                    key,
                    None,
                    shard,
                    entry.index(),
                    take,
                    Miss::NotTried,
                )),
            }
        }));
        now
    }

    #[inline(never)]
    fn run_alone<Q: Lookup<K> + ?Sized>(&self, key: &Q, take: Take) -> Decision {
        self.run(key, None, take)
    }
}
