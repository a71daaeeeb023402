//! Many keys at once: their cache misses overlap, and one clock read serves them all.

use smallvec::SmallVec;

use super::key::{Key, Probe};
use super::keyed::Store;
use crate::account::Manner;
use crate::algorithm::with_one_word;
use crate::decision::Decision;
use crate::table::{self, shard_of};

/// The keys in flight at once. More would push each other out of the first-level cache.
const GROUP: usize = 64;

impl<S: Key> Store<S> {
    #[inline]
    pub(crate) fn decide_batch<P: Probe<S>>(
        &self,
        mut requests: impl Iterator<Item = (P, u64)>,
    ) -> Vec<Decision> {
        let mut decisions = Vec::with_capacity(requests.size_hint().0);
        loop {
            let guard = table::pin();
            let mut group = SmallVec::<[_; GROUP]>::new();
            group.extend(requests.by_ref().take(GROUP).map(|(key, cost)| {
                let hash = key.hash(&self.hasher);
                let array = self.table.array(shard_of(hash), &guard);
                array.prefetch(hash);
                (key, cost, hash, array, None)
            }));
            for (key, _, hash, array, found) in &mut group {
                let cell = array.find(*hash, |stored| key.matches(stored));
                *found = cell.map(|cell| (cell, cell.load()));
            }
            // Read after every word above, so none of them is newer than this.
            let now = self.time.now_exact();
            decisions.extend(group.iter().map(|&(ref key, cost, hash, array, found)| {
                let Some((cell, seen)) = found else {
                    return self.decide_locked(hash, key, cost, Manner::Try);
                };
                let (rule, word) = (&array.meta, cell.load());
                let time = || {
                    if rule.aligned {
                        self.time.wall(now)
                    } else {
                        now
                    }
                };
                let attempt = rule.one_word.as_ref().and_then(|meter| {
                    let doubts = |_: &_| word != seen;
                    with_one_word!(
                        meter,
                        |a| cell.attempt((word, a), time, cost, doubts).ok(),
                        None
                    )
                });
                attempt.unwrap_or_else(|| {
                    self.decide_found((hash, key), (cell, rule), cost, Manner::Try, None)
                })
            }));
            let done = group.len() < GROUP;
            drop(group);
            drop(guard);
            self.sweep_if_due(now);
            if done {
                return decisions;
            }
        }
    }
}
