//! Many keys at once: their cache misses overlap, and one clock read serves them all.

use super::key::{Key, Probe};
use super::keyed::{Store, reading};
use crate::account::Manner;
use crate::algorithm::{Bucket, InMeter, Path, Sliding, Smooth, Steps};
use crate::cell::Miss;
use crate::decision::{Decision, in_registers};
use crate::table::{self, shard_of};

/// The keys in flight at once. More would push each other out of the first-level cache.
const GROUP: usize = 64;

impl<S: Key> Store<S> {
    #[inline]
    pub(crate) fn decide_batch<P: Probe<S>>(
        &self,
        requests: impl Iterator<Item = (P, u64)>,
    ) -> Vec<Decision> {
        match self.path {
            Path::Stepped => self.batch_as::<Bucket<Steps>, P>(requests),
            Path::Sliding => self.batch_as::<Sliding, P>(requests),
            // Spilled states miss the first try, whichever algorithm it is for.
            Path::Smooth | Path::Spilled => self.batch_as::<Bucket<Smooth>, P>(requests),
        }
    }

    #[inline(never)]
    fn batch_as<A: InMeter, P: Probe<S>>(
        &self,
        mut requests: impl Iterator<Item = (P, u64)>,
    ) -> Vec<Decision> {
        let mut decisions = Vec::with_capacity(requests.size_hint().0);
        loop {
            // The user's iterator runs under this guard, which only delays the freeing of memory.
            let guard = table::pin();
            let mut group = arrayvec::ArrayVec::<_, GROUP>::new();
            for (key, cost) in requests.by_ref().take(GROUP) {
                let hash = key.hash(&self.hasher);
                let array = self.table.array(shard_of(hash), &guard);
                array.prefetch_tags(hash);
                group.push((key, cost, hash, array, None));
            }
            group
                .iter()
                .for_each(|(_, _, hash, array, _)| array.prefetch_entry(*hash));
            for (key, _, hash, array, found) in &mut group {
                let cell = array.find(*hash, |stored| key.matches(stored));
                *found = cell.map(|cell| (cell, cell.load()));
            }
            // Read after every word above, so none of them is newer than this.
            let (now, done) = (self.time.now_exact(), !group.is_full());
            decisions.extend(group.drain(..).map(|(key, cost, hash, array, found)| {
                let Some((cell, seen)) = found else {
                    return in_registers(self.decide_new::<A>(hash, key, cost, Manner::Try));
                };
                let attempt = reading::<A>(cell, &array.meta).ok_or(Miss::Unpacked);
                let attempt = attempt.and_then(|reading| {
                    let changed = reading.word != seen;
                    cell.attempt_with(reading, (&self.time, || now), cost, |_| changed)
                });
                match attempt {
                    Ok((decision, _)) => decision,
                    Err(miss) => {
                        in_registers(self.retry(key, (cell, &array.meta), cost, Manner::Try, miss))
                    }
                }
            }));
            drop(group);
            drop(guard);
            self.sweep_if_due(now);
            if done {
                return decisions;
            }
        }
    }
}
