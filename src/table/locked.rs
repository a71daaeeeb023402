//! A locked shard: adding a key, changing a key's rule, and going through all the keys.
//!
//! While a shard is locked and has not been replaced, every entry that a lookup can find in it has
//! its state, since only the lock's holder drops or moves one.

use super::contents::{Contents, Entry, Shard, ShardState, State, Types};
use super::key::{self, KEY_SIZES, Key, KeyWords, Lookup};
use super::lookup::{SAME_SHARD, Table, find_in, forwarding};
use crate::raw::array::{Array, NewKey, Shape, Writer};
use crate::raw::epoch::{self, Guard};
use crate::raw::slot::{Rest, Slot, Word};
use crate::sync::{Arc, Relaxed};

/// How long a key that came back keeps the table patient, in nanoseconds.
const PATIENCE: u64 = 60_000_000_000;

/// A key, with its stored form and its hash worked out.
pub(crate) struct Probe<'a, K, Q: ?Sized> {
    key: &'a Q,
    words: KeyWords,
    hash: u64,
    /// The key to store, once it has been made. It is kept here, so that if it is not stored after
    /// all, it is dropped outside the lock.
    owned: Option<K>,
}

impl<K: Key, Q: Lookup<K> + ?Sized> Probe<'_, K, Q> {
    /// Runs the user's code that storing the key needs, so that a panic in it changes nothing.
    #[inline]
    pub(crate) fn prepare(&mut self) {
        if self.words.is_empty() && self.owned.is_none() {
            self.owned = Some(self.key.to_key());
        }
    }

    #[inline]
    fn take_key(&mut self) -> (u64, NewKey<'_, K>) {
        self.prepare();
        let key = self
            .owned
            .take()
            .map_or(NewKey::Words(&self.words), NewKey::Owned);
        (self.hash, key)
    }
}

pub(crate) struct Locked<'a, K: Key, C: Contents> {
    pub(super) table: &'a Table<K, C>,
    pub(super) shard: &'a Shard<K, C>,
    pub(super) writer: Writer<'a, Types<K, C>>,
}

/// A key's own rule if it has one, and its seat unless that rule is pinned.
type Terms<'a, K, C> = (Option<Arc<<C as Contents>::Rule>>, Option<Seat<'a, K, C>>);

/// A key's place in the count. It is given back on drop, unless a key has moved in.
pub(crate) struct Seat<'a, K: Key, C: Contents> {
    table: &'a Table<K, C>,
    /// Whether the table is over a quarter full with it.
    is_late: bool,
}

impl<K: Key, C: Contents> Drop for Seat<'_, K, C> {
    fn drop(&mut self) {
        self.table.uncount(1);
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    #[inline]
    pub(crate) fn probe<'a, Q: Lookup<K> + ?Sized>(&self, key: &'a Q) -> Probe<'a, K, Q> {
        let mut words = KeyWords::new();
        let hash = key::with_words(
            key,
            #[inline(always)]
            |stored| {
                stored.iter().for_each(|&word| words.push(word));
                key::hash(&self.hasher, stored, Some(key))
            },
        );
        let owned = None;
        Probe {
            key,
            words,
            hash,
            owned,
        }
    }

    /// Locks the shard that `probe` belongs in.
    #[inline]
    pub(crate) fn lock<'a, Q: ?Sized>(
        &'a self,
        probe: &Probe<'_, K, Q>,
        guard: &'a Guard,
    ) -> Locked<'a, K, C> {
        loop {
            match self.lock_at(probe.words.len(), probe.hash, guard) {
                Some(locked) => return locked,
                None => self.start(probe.words.len()),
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
            };
            let array = Array::new(1, false, shape, rule.clone(), ShardState::default());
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
            shard.prefetch_free(hash);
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

    /// A place for one more key, unless the table is at its cap.
    #[inline]
    pub(crate) fn seat(&self) -> Option<Seat<'_, K, C>> {
        let cap = self
            .max_keys
            .saturating_add(self.counts.excess.load(Relaxed));
        let claim = |keys| (keys < cap).then_some(keys + 1);
        let before = self
            .counts
            .keys
            .fetch_update(Relaxed, Relaxed, claim)
            .ok()?;
        let is_late = before >= self.max_keys / 4;
        Some(Seat {
            table: self,
            is_late,
        })
    }

    /// Runs `locked` on each shard in turn, and then `after` with no lock or guard held. `locked` is
    /// given the first hash that no earlier call has covered, since shards may be joined meanwhile.
    pub(crate) fn each_shard<T, E>(
        &self,
        mut locked: impl FnMut(Locked<'_, K, C>, u64, &mut C::Deferred) -> T,
        mut after: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        for size in KEY_SIZES {
            let mut next = Some(0);
            while let Some(hash) = next {
                let (mut deferred, guard) = (C::Deferred::default(), epoch::pin());
                let Some(shard) = self.lock_at(size, hash, &guard) else {
                    break;
                };
                next = shard.shard.range.end();
                let result = locked(shard, hash, &mut deferred);
                drop((guard, deferred));
                after(result)?;
            }
        }
        Ok(())
    }

    /// Runs `change` on the floor of every shard that any key could go to.
    #[cfg(feature = "snapshot")]
    pub(crate) fn each_floor(&self, mut change: impl FnMut(&mut C::Floor)) {
        KEY_SIZES.into_iter().for_each(|size| self.start(size));
        let Ok(()) = self.each_shard(
            |mut shard, _, _| change(shard.floor()),
            Ok::<(), std::convert::Infallible>,
        );
    }

    /// The hash of a stored key. It runs the user's code.
    #[inline]
    pub(super) fn hash_of(&self, entry: Entry<'_, K, C>) -> u64 {
        key::hash(&self.hasher, entry.key_words(), entry.key())
    }

    /// Moves a key's state to a slot that nobody can reach yet, and leaves the mark `moved`.
    #[inline(always)]
    pub(super) fn transfer(
        &self,
        (from, to): (Entry<'_, K, C>, Entry<'_, K, C>),
        moved: u64,
        deferred: &mut C::Deferred,
    ) {
        let (rule, new_rule, rest, slot) = (from.rule(), to.rule(), from.slot().rest, to.slot());
        from.slot()
            .move_to((slot, moved), C::width(rule) == 1, |mut word| {
                if Arc::ptr_eq(rule, new_rule) {
                    slot.rest.copy_from(rest);
                    return word;
                }
                let word = &mut word;
                (self.contents).convert(State { word, rest, rule }, (new_rule, slot.rest), deferred)
            });
    }
}

impl<'a, K: Key, C: Contents> Locked<'a, K, C> {
    #[inline]
    pub(crate) fn find<Q: Lookup<K> + ?Sized>(
        &self,
        probe: &Probe<'_, K, Q>,
    ) -> Option<Entry<'a, K, C>> {
        Some(
            find_in(
                self.shard,
                |stored| probe.key.is(stored),
                &probe.words,
                probe.hash,
            )?
            .entry,
        )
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
        self.writer.state().evicted_at
    }

    /// Whether one more entry fits, with this rule of its own. If not, see [`Locked::grow`].
    #[inline]
    pub(crate) fn has_room(&self, own_rule: Option<&Arc<C::Rule>>) -> bool {
        let shape = self.shard.shape();
        let fits =
            |rule: &Arc<C::Rule>| shape.has_own_rules && C::width(rule) <= usize::from(shape.width);
        !self.writer.is_full() && own_rule.is_none_or(fits)
    }

    /// Adds a key that is not there, for which it [has room](Locked::has_room). It needs a seat
    /// unless its rule is pinned. `fill` writes the slot's other words and gives its first.
    #[inline(always)]
    pub(crate) fn insert<Q: Lookup<K> + ?Sized>(
        &mut self,
        probe: &mut Probe<'_, K, Q>,
        (own_rule, seat): Terms<'_, K, C>,
        now: u64,
        fill: impl FnOnce(Slot<'_, C::Heap>) -> Word<C::Heap>,
    ) {
        let (hash, key) = probe.take_key();
        let (index, _) = (self.writer).place((hash, key), own_rule, true, |slot| {
            slot.cell.put(fill(slot))
        });
        self.count(index, seat);
        if self.writer.state().dropped.contains(hash) {
            (self.table.counts.patient_until).store(now.saturating_add(PATIENCE), Relaxed);
        }
    }

    #[inline]
    fn count(&mut self, index: usize, seat: Option<Seat<'_, K, C>>) {
        match seat.map(std::mem::ManuallyDrop::new) {
            Some(seat) if seat.is_late => self.mark_latecomer(index),
            Some(_) => {}
            None => _ = self.table.counts.pinned.fetch_add(1, Relaxed),
        }
    }

    #[inline]
    fn mark_latecomer(&mut self, index: usize) {
        let crowding = self.table.counts.crowding.load(Relaxed);
        (self.writer.state()).mark_latecomer(index, self.shard.slots(), crowding);
    }

    /// Whether the cap can drop this entry.
    #[inline]
    pub(crate) fn is_latecomer(&mut self, index: usize) -> bool {
        let crowding = self.table.counts.crowding.load(Relaxed);
        self.writer.state().is_latecomer(index, crowding)
    }

    /// Moves a key to a new entry under another rule, for which it [has room](Locked::has_room).
    /// Callers on the old entry follow it to the one that this gives. It needs a seat if it stops being pinned.
    pub(crate) fn change_rule<Q: Lookup<K> + ?Sized>(
        &mut self,
        (probe, old): (&mut Probe<'_, K, Q>, Entry<'a, K, C>),
        (own_rule, seat): Terms<'_, K, C>,
        deferred: &mut C::Deferred,
    ) -> Entry<'a, K, C> {
        let (hash, key) = probe.take_key();
        let (index, new) = self.writer.place((hash, key), own_rule, false, |_| ());
        (self.table).transfer((old, new), forwarding(SAME_SHARD, index), deferred);
        // The new entry is no earlier in the probe than the old, so a lookup finds one of the two.
        self.writer.make_findable(index, hash);
        self.writer.remove(old.index());
        if C::is_pinned(old.rule()) {
            self.table.counts.pinned.fetch_sub(1, Relaxed);
            self.count(index, seat);
        } else if C::is_pinned(new.rule()) {
            self.table.uncount(1);
            self.count(index, None);
        } else if self.is_latecomer(old.index()) {
            self.mark_latecomer(index);
        }
        new
    }

    /// Its entries whose hash is `from` or higher, each with its index and a copy of its key.
    pub(crate) fn entries(
        &self,
        from: u64,
    ) -> impl Iterator<Item = (usize, K, Entry<'a, K, C>)> + use<'a, K, C> {
        let (table, shard) = (self.table, self.shard);
        let is_new = move |entry| from <= shard.range.start || from <= table.hash_of(entry);
        shard
            .iter()
            .filter(move |&(_, entry)| is_new(entry))
            .map(|(index, entry)| {
                let key = entry
                    .key()
                    .map_or_else(|| key::from_words(entry.key_words()), K::clone);
                (index, key, entry)
            })
    }

    /// Drops the entries that `goes` picks, and says how many. It is given each one's index and
    /// state, and the floor. It may run more than once for an entry.
    #[inline(always)]
    pub(super) fn evict(
        &mut self,
        now: u64,
        mut is_candidate: impl FnMut(&mut Self, usize) -> bool,
        mut goes: impl FnMut(State<'_, C>, &mut C::Floor) -> bool,
        mut on_drop: impl FnMut(Entry<'a, K, C>),
    ) -> usize {
        let before = self.writer.len();
        for (index, entry) in self.shard.iter() {
            let (slot, rule) = (entry.slot(), entry.rule());
            // A slot that is held is in use, and is not waited for.
            if C::is_pinned(rule) || slot.cell.load().is_held() || !is_candidate(self, index) {
                continue;
            }
            let (rest, floor) = (slot.rest, self.floor());
            let leaves = |word: &mut Word<C::Heap>| goes(State { word, rest, rule }, floor);
            if slot.vacate(C::width(rule) == 1, || Word::GONE, leaves) {
                self.writer.remove(index);
                on_drop(entry);
            }
        }
        let dropped = before - self.writer.len();
        if dropped > 0 {
            self.writer.state().evicted_at = self.evicted_at().max(now);
            self.table.uncount(dropped);
        }
        dropped
    }
}
