//! Many keys at once: their cache misses overlap, and one clock read serves them all.

use super::decide::reading;
use super::key::{Key, Probe};
use super::keyed::{Array, Store};
use crate::account::Manner;
use crate::algorithm::with_one_word;
use crate::cell::{Cell, Miss};
use crate::model::decision::{Decision, in_registers};
use crate::table::{self, shard_of};

/// The keys in flight at once. More would push each other out of the first-level cache.
const GROUP: usize = 64;

struct Request<'a, P, S, const EXTRA: usize> {
    key: P,
    cost: u64,
    hash: u64,
    array: &'a Array<S, EXTRA>,
    /// The entry that is probably the key's, and its word before the clock was read.
    entry: Option<(&'a S, &'a Cell<EXTRA>)>,
    seen: u64,
}

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    #[inline(never)]
    pub(crate) fn decide_batch<P: Probe<S>>(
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
                array.prefetch(hash);
                group.push(Request {
                    key,
                    cost,
                    hash,
                    array,
                    entry: None,
                    seen: 0,
                });
            }
            for request in &mut group {
                request.entry = request.array.guess(request.hash);
            }
            for request in &mut group {
                request.seen = request.entry.map_or(0, |(_, cell)| cell.load());
            }
            // Read after every word above, so none of them is newer than this.
            let (now, done) = (self.time.now_exact(), !group.is_full());
            let decide = |request| self.decide_fetched(request, now);
            decisions.extend(group.drain(..).map(decide));
            drop(group);
            drop(guard);
            self.sweep_if_due(now);
            if done {
                return decisions;
            }
        }
    }

    #[inline(always)]
    fn decide_fetched(&self, request: Request<'_, impl Probe<S>, S, EXTRA>, now: u64) -> Decision {
        let Request {
            key,
            cost,
            array,
            entry,
            seen,
            ..
        } = request;
        let Some((_, cell)) = entry.filter(|(stored, _)| key.matches(stored)) else {
            return in_registers(self.decide_alone(key, cost));
        };
        let (rule, clock) = (&array.meta, (&self.time, || now));
        let attempt = match &rule.one_word {
            Some(meter) => with_one_word!(
                meter,
                |algorithm| {
                    let reading = reading(cell, algorithm, rule);
                    let changed = reading.word != seen;
                    cell.attempt_with(reading, clock, cost, |_| changed, |_, _| ())
                },
                Err(Miss::Unpacked)
            ),
            None => Err(Miss::Unpacked),
        };
        match attempt {
            Ok((decision, _)) => decision,
            Err(miss) => in_registers(self.retry(key, (cell, rule), cost, Manner::Try, miss)),
        }
    }

    /// For a key that is new, or whose tag another key shares.
    #[cold]
    #[inline(never)]
    fn decide_alone(&self, key: impl Probe<S>, cost: u64) -> Decision {
        self.decide(key, cost, Manner::Try)
    }
}
