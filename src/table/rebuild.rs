//! The one mechanism that grows, shrinks, splits and joins shards, and changes their rule.
//!
//! Under the old shard's lock:
//! 1. Its keys are cloned into a new array, or two. They go on being served from the old one.
//! 2. The old shard is linked to the new.
//! 3. Each state is stored in its new slot, and the old word is swapped for a mark that names that
//!    slot; again, if a decision changed the word in between.
//! 4. The directory is pointed at the new shard.
//!
//! A caller who meets a mark follows it, and so never waits for the rebuild. Users' code runs only
//! in step 1, so a panic in it changes nothing.

use std::convert::Infallible;

use arrayvec::ArrayVec;

use super::contents::{Contents, Entry, Shard, ShardState, Types};
use super::key::Key;
use super::locked::Locked;
use super::lookup::{Table, forwarding};
use super::side::Lists;
use crate::raw::array::{Array, NewKey, Shape};
use crate::raw::garbage::Garbage;
use crate::sync::{Arc, LOOM, Relaxed};

/// A shard with more keys than this is split when it is rebuilt.
pub(super) const MAX_SHARD: usize = if LOOM { 2 } else { 2_048 };
/// A table with more keys than this is packed more tightly. In a smaller one the time goes to the
/// mispredicted branch for a key outside its home chunk, and memory matters little.
const SPARSE_UP_TO: usize = 20_000;
/// Replaced arrays are freed in lots of at most this size, since each lot interrupts other cores.
const GARBAGE_BYTES: usize = 128 << 10;

/// A key on its way from one array to another.
struct Move<'a, K: Key, C: Contents> {
    from: Entry<'a, K, C>,
    hash: u64,
    /// Which old shard it is in, and its index there.
    at: (usize, usize),
    /// Which new array it goes to, and its index there.
    to: (usize, usize),
}

/// New arrays. If a key's `Clone` panics, the keys in them are dropped later, outside the lock.
struct Building<'a, K: Key, C: Contents>(ArrayVec<Array<Types<K, C>>, 2>, &'a Garbage);

impl<K: Key, C: Contents> Drop for Building<'_, K, C> {
    fn drop(&mut self) {
        for array in self.0.drain(..) {
            let bytes = array.bytes();
            self.1.retire(array, bytes);
        }
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    /// Puts every key that has no rule of its own under `rule`, one shard after another.
    pub(crate) fn set_rule(&self, rule: C::Rule) {
        *self.rule.lock() = Arc::new(rule);
        let convert = |mut shard: Locked<'_, K, C>, _, (): &mut (), deferred: &mut C::Deferred| {
            if !Arc::ptr_eq(shard.rule(), &self.rule()) {
                // A converted key looks as if it had just been used, and would be kept anew.
                shard.drop_idle(self.contents.now(), 0);
                shard.rebuild(None, None, deferred);
            }
        };
        let Ok(()) = self.each_shard(&mut (), convert, |()| {
            self.collect();
            Ok::<(), Infallible>(())
        });
        self.collect_all();
    }

    /// Frees all the replaced arrays that no reader can see. Call it with no lock held.
    pub(super) fn collect_all(&self) {
        self.shards.garbage.collect(0);
        self.contents.release_rules();
    }

    /// Frees replaced arrays if enough have piled up. Call it with no lock held.
    pub(crate) fn collect(&self) {
        let tolerated = self.counts.bytes.load(Relaxed) / 16;
        self.shards.garbage.collect(tolerated.min(GARBAGE_BYTES));
    }
}

impl<K: Key, C: Contents> Locked<'_, K, C> {
    /// Replaces the shard, together with its `sibling` if that is given. The new one has room for
    /// an entry with the rule `own_rule`.
    #[inline(never)]
    pub(super) fn rebuild(
        self,
        sibling: Option<Self>,
        own_rule: Option<&Arc<C::Rule>>,
        deferred: &mut C::Deferred,
    ) {
        let (table, range, mut shape) = (self.table, self.shard.range, self.shard.shape());
        let mut sources: ArrayVec<Self, 2> = [self].into_iter().chain(sibling).collect();
        let rule = table.rule();
        (shape.width, shape.has_own_rules) = (C::width(&rule) as u8, false);
        let mut fit = |rule: Option<&Arc<C::Rule>>| {
            if let Some(rule) = rule {
                (shape.width, shape.has_own_rules) = (shape.width.max(C::width(rule) as u8), true);
            }
        };
        fit(own_rule);

        let mut moves = Vec::with_capacity(sources.iter().map(|source| source.writer.len()).sum());
        for (number, source) in sources.iter().enumerate() {
            for (index, from) in source.shard.iter() {
                fit(from.own_rule());
                moves.push(Move {
                    from,
                    hash: table.hash_of(from),
                    at: (number, index),
                    to: (0, 0),
                });
            }
        }
        let upper: usize = moves.iter().map(|key| range.half_of(key.hash)).sum();
        let halves = [moves.len() - upper, upper];
        // Keys whose hashes are all alike would split their shard without end.
        let splits = moves.len() > MAX_SHARD
            && halves.iter().all(|&half| half > moves.len() / 8)
            && sources.len() == 1;
        let lens = if splits { &halves[..] } else { &[moves.len()] };

        let mut building = Building(ArrayVec::new(), &table.shards.garbage);
        for &len in lens {
            building
                .0
                .push(Self::new_array(&mut sources, len, shape, &rule));
        }
        let generation = table.counts.generation();
        let mut writers: ArrayVec<_, 2> = building.0.iter().map(Array::lock).collect();
        for key in &mut moves {
            let half = if splits { range.half_of(key.hash) } else { 0 };
            let stored = (key.from.key().cloned())
                .map_or(NewKey::Words(key.from.key_words()), NewKey::Owned);
            let own_rule = key.from.own_rule().cloned();
            let (index, _) = writers[half].place((key.hash, stored), own_rule, true, |_| ());
            let (old, new) = (sources[key.at.0].writer.state(), writers[half].state());
            if old.is_droppable(key.at.1, generation) {
                new.mark_droppable(index, building.0[half].slots(), generation);
            }
            if old.from_floor.get(key.at.1) {
                new.from_floor.set(index, building.0[half].slots());
            }
            key.to = (half, index);
        }
        drop(writers);

        let old: ArrayVec<_, 2> = sources
            .iter()
            .map(|old| (old.shard, old.shard.bytes()))
            .collect();
        (table.counts.bytes).fetch_add(building.0.iter().map(Array::bytes).sum(), Relaxed);
        (table.counts.bytes).fetch_sub(old.iter().map(|(_, bytes)| bytes).sum(), Relaxed);
        let migrate = |new: &[&Shard<K, C>]| {
            let mut writers: ArrayVec<_, 2> = new.iter().map(|shard| shard.lock()).collect();
            let change_from = |source: &Self| {
                let is_same = Arc::ptr_eq(source.rule(), &rule);
                (!is_same).then(|| table.contents.change(source.rule(), &rule, true))
            };
            let mut changes: ArrayVec<_, 2> = sources.iter().map(change_from).collect();
            for Move {
                from,
                at,
                to: (half, index),
                ..
            } in moves
            {
                let to = new[half].at(index).expect("it was placed there");
                let kept = sources[at.0].kept(at.1);
                let change = changes[at.0].as_mut().filter(|_| from.own_rule().is_none());
                let (is_changed, change) = (change.is_some(), change.map(|change| (change, kept)));
                let changed = table.transfer([from, to], forwarding(half, index), change, deferred);
                let kept = if is_changed { &changed } else { kept };
                (writers[half].state().kept).replace([index; 2], new[half].slots(), kept);
            }
            for (writer, shard) in writers.iter_mut().zip(new) {
                let state = writer.state();
                if let Some(change) = &mut changes[0] {
                    table.contents.convert_floor(&mut state.floor, change);
                }
                let has_floor = table
                    .contents
                    .settle_floor(&mut state.floor, table.contents.now());
                shard.shared.store(has_floor, Relaxed);
                state.kept.retain(|_| true);
                table.count_kept(state);
            }
        };
        (table.shards).replace(shape.key_words.into(), &old, building.0.take(), migrate);
        for source in &mut sources {
            source.writer.state().kept = Lists::default();
            table.count_kept(source.writer.state());
        }
    }

    /// An empty array for `len` keys and for those to come, with what `sources` remember.
    fn new_array(
        sources: &mut [Self],
        len: usize,
        shape: Shape,
        rule: &Arc<C::Rule>,
    ) -> Array<Types<K, C>> {
        let (table, removed) = (sources[0].table, sources[0].writer.removed());
        let dense = table.len() > SPARSE_UP_TO;
        let room = match () {
            // Keys are coming and going, and the fewer rebuilds one lives through, the better.
            () if removed > len && sources[0].writer.is_full() => {
                (2 * len).max(len + removed.min(MAX_SHARD / 4))
            }
            () if dense => len + len / 2,
            () => 2 * len,
        };
        let mut state = ShardState::<C>::default();
        // Shards that have a floor are not joined.
        state.floor = sources[0].floor().clone();

        state.evicted_at = sources.iter_mut().map(Self::evicted_at).fold(0, u64::max);

        let expected = sources[0].writer.state().expected as usize;
        Array::new(
            room.max(len + 1 + expected),
            dense,
            shape,
            rule.clone(),
            state,
        )
    }
}
