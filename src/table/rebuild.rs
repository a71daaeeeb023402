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

use super::contents::{Contents, Entry, KeptList, Shard, ShardState, Types};
use super::key::{Key, with_stored};
use super::locked::Locked;
use super::lookup::{Table, forwarding};
use super::reuse::{can_reuse, share_of_large};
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
    /// Which old shard it is in, which new one it goes to, and its index there.
    source: u8,
    half: u8,
    index: u32,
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

impl<'a, K: Key, C: Contents> Locked<'a, K, C> {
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
        for (source, locked) in sources.iter_mut().enumerate() {
            for from in locked.writer.entries() {
                fit(from.own_rule());
                let (source, hash) = (source as u8, table.hash_of(from));
                moves.push(Move {
                    from,
                    hash,
                    source,
                    half: 0,
                    index: 0,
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
                .push(Self::new_array(&mut sources, len, lens.len(), shape, &rule));
        }
        let mut writers: ArrayVec<_, 2> = building.0.iter_mut().map(Array::lock_unshared).collect();
        let generation = table.counts.generation();
        for key in &mut moves {
            let half = if splits { range.half_of(key.hash) } else { 0 };
            let (writer, own_rule) = (&mut writers[half], key.from.own_rule().cloned());
            let index = with_stored(
                key.from.key_words(),
                #[inline(always)]
                |words| {
                    let stored =
                        (key.from.key().cloned()).map_or(NewKey::Words(words), NewKey::Owned);
                    writer
                        .place(key.hash, stored, own_rule, true, |_| ())
                        .index()
                },
            );
            (key.half, key.index) = (half as u8, index as u32);
        }
        for (source, locked) in sources.iter_mut().enumerate() {
            let old = locked.writer.state();
            let moved = moves.iter().filter(|key| usize::from(key.source) == source);
            for key in moved.take(if old.has_marks() { usize::MAX } else { 0 }) {
                let (writer, index) = (&mut writers[usize::from(key.half)], key.index as usize);
                let slots = writer.slots();
                if old.is_droppable(key.from.index(), generation) {
                    writer.state().mark_droppable(index, slots, generation);
                }
                if old.from_floor.get(key.from.index()) {
                    writer.state().from_floor.set(index, slots);
                }
            }
        }
        drop(writers);
        let old: ArrayVec<_, 2> = sources
            .iter()
            .map(|old| (old.shard, old.shard.bytes()))
            .collect();
        (table.counts.bytes).fetch_add(building.0.iter().map(Array::bytes).sum(), Relaxed);
        (table.counts.bytes).fetch_sub(old.iter().map(|(_, bytes)| bytes).sum(), Relaxed);
        table
            .shards
            .replace(shape.key_words.into(), &old, building.0.take(), |new| {
                Self::migrate(&mut sources, &moves, new, deferred);
            });
    }

    /// Moves the states of `sources` to the `new` shards, which have their keys.
    fn migrate(
        sources: &mut [Self],
        moves: &[Move<'a, K, C>],
        new: &[&Shard<K, C>],
        deferred: &mut C::Deferred,
    ) {
        let (table, rule) = (sources[0].table, &new[0].rule);
        let lock = |shard| Locked {
            table,
            shard,
            writer: Array::lock(shard),
        };
        let mut targets: ArrayVec<_, 2> = new.iter().copied().map(lock).collect();
        let change_from = |source: &Self| {
            let is_same = Arc::ptr_eq(source.rule(), rule);
            (!is_same).then(|| table.contents.change(source.rule(), rule, true))
        };
        let mut changes: ArrayVec<_, 2> = sources.iter().map(change_from).collect();
        let has_kept = sources
            .iter_mut()
            .any(|source| !source.writer.state().kept.is_empty());
        let changed = &mut KeptList::<C>::new();
        for &Move {
            from,
            source,
            half,
            index,
            ..
        } in moves
        {
            let (source, half, index) = (usize::from(source), usize::from(half), index as usize);
            let (to, moved) = (
                new[half].at(index).expect("it was placed there"),
                forwarding(half, index),
            );
            let mut kept = if has_kept {
                sources[source].kept(from.index())
            } else {
                &[]
            };
            match changes[source]
                .as_mut()
                .filter(|_| from.own_rule().is_none())
            {
                Some(change) => {
                    table.convert([from, to], moved, change, kept, changed, deferred);
                    kept = changed;
                }
                None => from
                    .slot()
                    .move_as_is(to.slot(), moved, C::width(from.rule()) == 1),
            }
            if !kept.is_empty() {
                to.fix();
                new[half].shared.has_kept.store(true, Relaxed);
                (targets[half].writer.state().kept).replace([index; 2], new[half].slots(), kept);
            }
        }
        for target in &mut targets {
            if let Some(change) = &mut changes[0] {
                table.contents.convert_floor(target.floor(), change);
            }
            target.settle_floor(table.contents.now());
            target.writer.state().kept.retain(|_| true);
            table.count_kept(target.writer.state());
        }
        for source in sources {
            source.writer.state().kept = Lists::default();
            table.count_kept(source.writer.state());
        }
    }

    /// One of `parts` empty arrays that replace `sources`, for `len` keys and for those to come.
    fn new_array(
        sources: &mut [Self],
        len: usize,
        parts: usize,
        mut shape: Shape,
        rule: &Arc<C::Rule>,
    ) -> Array<Types<K, C>> {
        let (table, removed) = (sources[0].table, sources[0].writer.removed() / parts);
        let share = share_of_large(sources[0].shard.range) * sources.len() / parts;
        let dense = table.len() > SPARSE_UP_TO;
        // A shard that has filled up with keys that come and go reuses entries from now on.
        let turns_over = sources[0].writer.is_full().then(|| sources[0].turns_over());
        let may_reuse = can_reuse::<C>(shape) && (LOOM || turns_over.unwrap_or(shape.reuses));
        let room = match () {
            // A new key then nearly always finds an idle one in its chunk, or lives through few rebuilds.
            () if turns_over == Some(true) => {
                (len * if may_reuse { 7 } else { 4 } / 2).max(len + removed.min(MAX_SHARD / 4))
            }
            () if dense => len + len / 2,
            () => 2 * len,
        };
        let room = room.max(len + 1 + sources[0].writer.state().expected as usize / parts);
        shape.reuses = may_reuse && room > share;
        if shape.reuses {
            table.counts.prepare_for_reuse();
        }
        let state = ShardState {
            // Shards that have a floor are not joined.
            floor: sources[0].floor().clone(),
            leavers: sources[0].writer.state().leavers,
            evicted_at: sources.iter_mut().map(Self::evicted_at).fold(0, u64::max),
            ..ShardState::<C>::default()
        };
        Array::new(room, dense, shape, rule.clone(), state)
    }
}
