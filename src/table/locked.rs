//! A locked shard: adding a key, changing a key's rule, and going through all the keys.
//!
//! While a shard is locked and has not been replaced, every entry that a lookup can find in it has
//! its state, since only the lock's holder drops or moves one.

use super::contents::{
    Contents, Converted, Entry, KeptList, KeyState, Loss, Shard, ShardState, Types,
};
use super::counts::Reservation;
use super::key::{self, KEY_SIZES, Key, Lookup};
use super::lookup::{Found, SAME_SHARD, Table, forwarding};
use super::probe::Probe;
use super::side::Marks;
use crate::raw::array::{Array, Shape, Writer};
use crate::raw::epoch::{self, Guard};
use crate::raw::slot::{SlotMut, Word};
use crate::sync::{Arc, Relaxed};

pub(crate) struct Locked<'a, K: Key, C: Contents> {
    pub(super) table: &'a Table<K, C>,
    pub(super) shard: &'a Shard<K, C>,
    pub(super) writer: Writer<'a, Types<K, C>>,
}

/// What a key comes to an entry with.
pub(crate) struct Arrival<'a, C: Contents> {
    pub(crate) own_rule: Option<Arc<C::Rule>>,
    /// It needs one unless its rule is pinned, or it counts towards the cap already.
    pub(crate) reservation: Option<Reservation<'a>>,
    pub(crate) is_from_floor: bool,
}

impl<K: Key, C: Contents> Table<K, C> {
    /// Locks the shard that `probe` belongs in.
    #[inline(always)]
    pub(crate) fn lock<'a, Q: ?Sized>(
        &'a self,
        probe: &Probe<'_, K, Q>,
        guard: &'a Guard,
    ) -> Locked<'a, K, C> {
        loop {
            let Some(shard) = self.shards.get(probe.words.len(), probe.hash, guard) else {
                self.start(probe.words.len());
                continue;
            };
            // It is built in place, since a copy would wait for the stores before it.
            if let Some(writer) = shard.lock_home(probe.hash, || shard.next(0).is_none()) {
                return Locked {
                    table: self,
                    shard,
                    writer,
                };
            }
        }
    }

    /// Makes the first shard for keys of `size` words.
    #[cold]
    fn start(&self, size: usize) {
        // Held until the shard can be found, so that a change of rule does not pass it by.
        let rule = self.rule.lock();
        self.shards.start(size, || {
            let shape = Shape {
                key_words: size as u8,
                width: C::width(&rule) as u8,
                has_own_rules: false,
                reuses: false,
            };
            let array = Array::new(1, false, shape, rule.clone(), ShardState::<C>::default());
            self.counts.bytes.fetch_add(array.bytes(), Relaxed);
            array
        });
    }

    /// `None` if there is no shard for keys of `size` words.
    #[inline]
    pub(super) fn lock_at<'a>(
        &'a self,
        size: usize,
        hash: u64,
        guard: &'a Guard,
    ) -> Option<Locked<'a, K, C>> {
        loop {
            let shard = self.shards.get(size, hash, guard)?;

            if let Some(locked) = self.current(shard, shard.lock()) {
                return Some(locked);
            }
        }
    }

    pub(super) fn try_lock_at<'a>(
        &'a self,
        size: usize,
        hash: u64,
        guard: &'a Guard,
    ) -> Option<Locked<'a, K, C>> {
        let shard = self.shards.get(size, hash, guard)?;
        self.current(shard, shard.try_lock()?)
    }

    /// `None` if the shard was replaced before its lock was had.
    #[inline]
    fn current<'a>(
        &'a self,
        shard: &'a Shard<K, C>,
        writer: Writer<'a, Types<K, C>>,
    ) -> Option<Locked<'a, K, C>> {
        let table = self;
        shard.next(0).is_none().then_some(Locked {
            table,
            shard,
            writer,
        })
    }

    /// Room for one more key, unless the table is at its cap.
    #[inline]
    pub(crate) fn reserve(&self) -> Option<Reservation<'_>> {
        self.counts.reserve()
    }

    /// Runs `locked` on each shard in turn, and then `after` with no lock or guard held. `locked` is
    /// given the first hash that no earlier call has covered, since shards may be joined meanwhile.
    /// What it leaves for `after` goes in `copy`, which outlives the lock even after a panic.
    pub(crate) fn each_shard<T, E>(
        &self,
        copy: &mut T,
        mut locked: impl FnMut(Locked<'_, K, C>, u64, &mut T, &mut C::Deferred),
        mut after: impl FnMut(&mut T) -> Result<(), E>,
    ) -> Result<(), E> {
        for size in KEY_SIZES {
            let mut next = Some(0);
            while let Some(hash) = next {
                let (mut deferred, guard) = (C::Deferred::default(), epoch::pin());
                let Some(shard) = self.lock_at(size, hash, &guard) else {
                    break;
                };
                next = shard.shard.range.end();
                locked(shard, hash, copy, &mut deferred);
                drop((guard, deferred));
                after(copy)?;
            }
        }
        Ok(())
    }

    /// Runs `change` on the floor of every shard that any key could go to.
    #[cfg(feature = "snapshot")]
    pub(crate) fn each_floor(&self, mut change: impl FnMut(&mut C::Floor)) {
        KEY_SIZES.into_iter().for_each(|size| self.start(size));
        let Ok(()) = self.each_shard(
            &mut (),
            |mut shard, _, (), _| {
                drop(shard.writer.entries());
                change(shard.floor());
                shard.settle_floor(self.contents.now());
            },
            |()| Ok::<(), std::convert::Infallible>(()),
        );
    }

    /// Brings the table's count of its bytes up to date with what a shard's keys keep.
    pub(super) fn count_kept(&self, state: &mut ShardState<C>) {
        let before = std::mem::replace(&mut state.kept_bytes, state.kept.bytes(C::heap_bytes));
        (self.counts.bytes).fetch_add(state.kept_bytes.wrapping_sub(before), Relaxed);
        state.uncounted_changes = 0;
    }

    /// The hash of a stored key. It runs the user's code.
    #[inline]
    pub(super) fn hash_of(&self, entry: Entry<'_, K, C>) -> u64 {
        key::with_stored(
            entry.key_words(),
            #[inline(always)]
            |words| key::hash(&self.hasher, words, entry.key()),
        )
    }

    /// Moves a key's state through a `change` to an entry that nobody can reach yet, and leaves the
    /// mark `moved`. What the key has `kept` becomes `new_kept`.
    #[inline(never)]
    pub(super) fn convert(
        &self,
        [from, to]: [Entry<'_, K, C>; 2],
        moved: u64,
        change: &mut C::Change<'_>,
        kept: &[C::Kept],
        new_kept: &mut KeptList<C>,
        deferred: &mut C::Deferred,
    ) {
        let (rule, rest, slot, target) = (from.rule(), from.slot().rest, to.slot(), to.array);
        let convert = |mut word| {
            let from = KeyState {
                slot: SlotMut::new(&mut word, rest),
                rule,
                kept,
            };
            let to = Converted {
                rest: slot.rest,
                kept: new_kept,
            };
            let word = self.contents.convert(change, from, to, deferred);
            if !new_kept.is_empty() {
                // The mark publishes it, so that a reset which follows the mark takes the lock.
                target.shared.has_kept.store(true, Relaxed);
            }
            word
        };
        from.slot()
            .move_to(slot, moved, C::width(rule) == 1, convert);
    }
}

impl<'a, K: Key, C: Contents> Locked<'a, K, C> {
    /// A key's entry, which is the key's for good.
    #[inline]
    pub(crate) fn find<Q: Lookup<K> + ?Sized>(
        &self,
        probe: &Probe<'_, K, Q>,
    ) -> Option<Entry<'a, K, C>> {
        let (shard, is_key) = (self.shard, |stored: &K| probe.key.is(stored));
        loop {
            let entry = shard.find(probe.hash, &probe.words, is_key).ok()?.entry;
            // Outside the home chunk an entry can be reused meanwhile, or look like the key's half
            // way through that. The key may then lie further on.
            if (Found { shard, entry }).fix(probe.key).is_some() {
                return Some(entry);
            }
        }
    }

    /// The rule of its keys that have none of their own.
    #[inline]
    pub(crate) fn rule(&self) -> &'a Arc<C::Rule> {
        &self.shard.rule
    }

    #[inline]
    pub(crate) fn floor(&mut self) -> &mut C::Floor {
        &mut self.writer.state().floor
    }

    /// No key may be created with an earlier time. A thread that stalled with an old one would
    /// otherwise revive a dropped key with a backdated full bucket.
    #[inline]
    pub(crate) fn evicted_at(&mut self) -> u64 {
        (self.writer.state().evicted_at).max(self.shard.shared.reused_at.load(Relaxed))
    }

    /// Whether one more entry fits, with this rule of its own. If not, see [`Locked::grow`].
    #[inline]
    pub(crate) fn has_room(&self, own_rule: Option<&Arc<C::Rule>>) -> bool {
        let shape = self.shard.shape();
        let fits =
            |rule: &Arc<C::Rule>| shape.has_own_rules && C::width(rule) <= usize::from(shape.width);
        !self.writer.is_full() && own_rule.is_none_or(fits)
    }

    /// Adds a key that is not there, for which it [has room](Locked::has_room), and gives its entry.
    /// Before any reader can see that, `fill` writes its slot's other words and gives the first.
    #[inline(always)]
    pub(crate) fn insert<Q: Lookup<K> + ?Sized>(
        &mut self,
        probe: &mut Probe<'_, K, Q>,
        arrival: Arrival<'_, C>,
        fill: impl FnOnce(Entry<'a, K, C>) -> Word<C::Heap>,
    ) -> Entry<'a, K, C> {
        let put = |entry: Entry<'a, K, C>| entry.cell().put(fill(entry));
        let entry = self
            .writer
            .place(probe.hash, probe.take_key(), arrival.own_rule, true, put);
        self.count(entry, arrival.reservation);
        self.writer.state().leavers.see(probe.hash);
        self.publish_reuse();
        if arrival.is_from_floor {
            (self.writer.state().from_floor).set(entry.index(), self.shard.slots());
        }
        entry
    }

    #[inline]
    fn count(&mut self, entry: Entry<'_, K, C>, reservation: Option<Reservation<'_>>) {
        match reservation.map(|it| it.fill(key::weight(entry.key()))) {
            Some(true) => self.mark_droppable(entry.index()),
            Some(false) => {}
            None => _ = self.table.counts.pinned.fetch_add(1, Relaxed),
        }
    }

    #[inline]
    fn mark_droppable(&mut self, index: usize) {
        let generation = self.table.counts.generation();
        (self.writer.state()).mark_droppable(index, self.shard.slots(), generation);
    }

    /// Whether the cap can drop this entry for having spent little.
    #[inline]
    pub(crate) fn is_droppable(&mut self, index: usize) -> bool {
        let generation = self.table.counts.generation();
        self.writer.state().is_droppable(index, generation)
    }

    /// Whether this entry started from the floor, which has not refilled yet.
    pub(crate) fn is_from_floor(&mut self, index: usize) -> bool {
        self.settle_floor(self.table.contents.now()) && self.writer.state().from_floor.get(index)
    }

    /// Drops what has refilled of the floor, and says whether anything is left.
    pub(crate) fn settle_floor(&mut self, now: u64) -> bool {
        let has_floor = self.table.contents.settle_floor(self.floor(), now);
        if self.shard.shared.has_floor.load(Relaxed) != has_floor {
            self.shard.shared.has_floor.store(has_floor, Relaxed);
            // A key that read its clock under the floor must not start full at that time.
            self.writer.state().evicted_at = self.evicted_at().max(now);
        }
        if !has_floor {
            self.writer.state().from_floor = Marks::default();
        }
        self.publish_reuse();
        has_floor
    }

    /// What an entry keeps from earlier rules.
    pub(crate) fn kept(&mut self, index: usize) -> &[C::Kept] {
        self.writer.state().kept.get(index)
    }

    /// Has the entry `to`, which is fixed, keep `kept`, and the entry `from` nothing.
    pub(crate) fn set_kept(&mut self, [from, to]: [usize; 2], kept: &[C::Kept]) {
        let state = self.writer.state();
        if kept.is_empty() && state.kept.is_empty() {
            return;
        }
        self.shard.shared.has_kept.store(true, Relaxed);
        state.kept.replace([from, to], self.shard.slots(), kept);
        // Counting takes as long as the lists are, so a long one is counted once in many changes.
        state.uncounted_changes += 1;
        if state.uncounted_changes > state.kept_bytes / 1_024 {
            self.table.count_kept(state);
        }
    }

    /// Moves a key to a new entry under another rule, for which it [has room](Locked::has_room).
    /// Callers on the old entry follow it to the one that this gives.
    pub(crate) fn change_rule<Q: Lookup<K> + ?Sized>(
        &mut self,
        probe: &mut Probe<'_, K, Q>,
        old: Entry<'a, K, C>,
        arrival: Arrival<'_, C>,
        deferred: &mut C::Deferred,
    ) -> Entry<'a, K, C> {
        let (table, from, hash) = (self.table, old.index(), probe.hash);
        let new = self
            .writer
            .place(hash, probe.take_key(), arrival.own_rule, false, |_| ());
        let index = new.index();
        new.fix();
        let mut change = table.contents.change(old.rule(), new.rule(), false);
        let (moved, mut kept) = (forwarding(SAME_SHARD, index), KeptList::<C>::new());
        table.convert(
            [old, new],
            moved,
            &mut change,
            self.kept(from),
            &mut kept,
            deferred,
        );
        self.set_kept([from, index], &kept);
        // The new entry is no earlier in the probe than the old, so a lookup finds one of the two.
        self.writer.make_findable(index, hash);
        self.writer.remove(from);
        if C::is_pinned(old.rule()) {
            table.counts.pinned.fetch_sub(1, Relaxed);
            self.count(new, arrival.reservation);
        } else if C::is_pinned(new.rule()) {
            table.counts.release(1, key::weight(old.key()));
            self.count(new, None);
        } else if self.is_droppable(from) {
            self.mark_droppable(index);
        }
        let from_floor = &mut self.writer.state().from_floor;
        if from_floor.get(from) {
            from_floor.set(index, self.shard.slots());
        }
        new
    }

    /// Its entries whose hash is `from` or higher.
    pub(crate) fn entries(
        &mut self,
        from: u64,
    ) -> impl Iterator<Item = Entry<'a, K, C>> + use<'a, K, C> {
        let (table, start) = (self.table, self.shard.range.start);
        (self.writer.entries()).filter(move |&entry| from <= start || from <= table.hash_of(entry))
    }

    /// A copy of an entry's key. It runs the user's code.
    pub(crate) fn key(&self, entry: Entry<'_, K, C>) -> K {
        (entry.key()).map_or_else(
            || key::with_stored(entry.key_words(), key::from_words),
            K::clone,
        )
    }

    /// What would be lost with an entry, if the cap dropped it.
    pub(super) fn loss(&mut self, entry: Entry<'_, K, C>, now: u64) -> Loss {
        let (contents, mut loss) = (&self.table.contents, Loss::Waiters);
        self.drop_if(entry, |state, floor| {
            loss = contents.loss(state, floor, now);
            false
        });
        loss
    }

    /// Shows `goes` an entry's state and the floor, perhaps more than once, and if it returns true,
    /// marks the slot as gone.
    #[inline(always)]
    pub(super) fn drop_if(
        &mut self,
        entry: Entry<'_, K, C>,
        mut goes: impl FnMut(KeyState<'_, C>, &mut C::Floor) -> bool,
    ) -> bool {
        let (slot, rule, ShardState { floor, kept, .. }) =
            (entry.slot(), entry.rule(), self.writer.state());
        let (rest, kept) = (slot.rest, kept.get(entry.index()));
        let leaves = |word: &mut Word<C::Heap>| {
            let slot = SlotMut::new(word, rest);
            goes(KeyState { slot, rule, kept }, floor)
        };
        slot.vacate(C::width(rule) == 1, || Word::GONE, leaves)
    }

    /// Drops the entries among the candidates that `goes` picks, and says how many.
    #[inline(always)]
    pub(super) fn evict(
        &mut self,
        now: u64,
        mut is_candidate: impl FnMut(&mut Self, usize) -> bool,
        mut goes: impl FnMut(KeyState<'_, C>, &mut C::Floor) -> bool,
    ) -> usize {
        let (mut dropped, mut weight) = (0, 0);
        for entry in self.writer.entries() {
            // A slot that is held is in use, and is not waited for.
            let stays = C::is_pinned(entry.rule()) || entry.cell().load().is_held();
            if !stays && is_candidate(self, entry.index()) && self.drop_if(entry, &mut goes) {
                self.writer.remove(entry.index());
                self.writer.state().kept.replace([entry.index(); 2], 0, &[]);
                (dropped, weight) = (dropped + 1, weight + key::weight(entry.key()));
            }
        }
        if dropped > 0 {
            self.writer.state().evicted_at = self.evicted_at().max(now);
            self.table.counts.release(dropped, weight);
            self.publish_reuse();
        }
        dropped
    }
}
