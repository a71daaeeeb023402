//! What the table needs to be told about its slots, and what it keeps for each shard.

use std::marker::PhantomData;

use super::grace::Leavers;
use super::side::{Lists, Marks};
use crate::raw::array::{self, Array, Parts};
use crate::raw::directory;
use crate::raw::slot::{SlotMut, Word};
use crate::sync::{Arc, AtomicBool, AtomicU64};

/// What a table's slots hold. Times are nanoseconds, as [`Contents::now`] gives them.
pub(crate) trait Contents: 'static {
    /// What gives a slot's words their meaning. A key has the table's rule, or one of its own.
    type Rule: Send + Sync;
    /// State that is not in the words.
    type Heap: Send;
    /// What a key keeps from an earlier rule. It lies beside the slot, and only a change reads it.
    type Kept: Clone + Send;
    /// A change from one rule to another.
    type Change<'a>;
    /// What a shard remembers of the keys that it dropped at the cap. New keys start from it.
    type Floor: Clone + Default + Send;
    /// Work that runs users' code, and so is done on drop, once no lock is held.
    type Deferred: Default;

    /// Whether a new key can take an idle one's place. Calls then have to keep to the rules in
    /// `raw::array::reuse`.
    const REUSES: bool = false;

    /// The words that a slot needs under `rule`.
    fn width(rule: &Self::Rule) -> usize;

    /// Whether a key under `rule` is never dropped, and does not count towards the cap.
    fn is_pinned(_rule: &Self::Rule) -> bool {
        false
    }

    fn now(&self) -> u64;

    /// Whether [`Contents::now`] can give an earlier time than it has given.
    fn can_step_back(&self) -> bool {
        false
    }

    /// Whether forgetting the slot would have changed nothing at any time from `since` on.
    fn is_idle(&self, state: KeyState<'_, Self>, since: u64) -> bool;

    /// When `kept` is forgotten. Its key is not idle before then.
    fn expiry(_kept: &Self::Kept) -> u64 {
        0
    }

    /// What `kept` owns on the heap.
    fn heap_bytes(_kept: &Self::Kept) -> usize {
        0
    }

    /// What would be lost with the key, if the cap dropped it into this floor.
    fn loss(&self, _state: KeyState<'_, Self>, _floor: &mut Self::Floor, _now: u64) -> Loss {
        Loss::Waiters
    }

    /// Makes the floor no better off than this key.
    fn lower_floor(&self, _floor: &mut Self::Floor, _state: KeyState<'_, Self>, _now: u64) {}

    /// Drops what has refilled of the floor, and says whether it still holds anything.
    fn settle_floor(&self, _floor: &mut Self::Floor, _now: u64) -> bool {
        false
    }

    /// Takes the floor through a change of the table's rule.
    fn convert_floor(&self, _floor: &mut Self::Floor, _change: &mut Self::Change<'_>) {}

    /// Begins a change, for one key or for many.
    fn change<'a>(
        &self,
        old: &'a Arc<Self::Rule>,
        new: &'a Self::Rule,
        is_for_many: bool,
    ) -> Self::Change<'a>;

    /// The first word for the same state after `change`. It writes the rest of `to`.
    fn convert(
        &self,
        change: &mut Self::Change<'_>,
        from: KeyState<'_, Self>,
        to: Converted<'_, Self>,
        deferred: &mut Self::Deferred,
    ) -> Word<Self::Heap>;

    /// Called after clean-up has freed keys, with no lock held.
    fn release_rules(&self) {}
}

/// A key's state, which the caller has to itself.
pub(crate) struct KeyState<'a, C: Contents + ?Sized> {
    pub(crate) slot: SlotMut<'a, C::Heap>,
    pub(crate) rule: &'a Arc<C::Rule>,
    pub(crate) kept: &'a [C::Kept],
}

impl<C: Contents> KeyState<'_, C> {
    pub(crate) fn reborrow(&mut self) -> KeyState<'_, C> {
        KeyState {
            slot: SlotMut::new(self.slot.word, self.slot.rest),
            ..*self
        }
    }
}

/// Where a change puts a key's state, apart from its first word.
pub(crate) struct Converted<'a, C: Contents + ?Sized> {
    pub(crate) rest: &'a [AtomicU64],
    pub(crate) kept: &'a mut KeptList<C>,
}

pub(crate) type KeptList<C> = smallvec::SmallVec<[<C as Contents>::Kept; 8]>;

/// What dropping a key at the cap would lose.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    Tokens(Spending),
    /// A block or a debt, which ends at this time.
    Penalty(u64),
    /// Such a key is never dropped.
    Waiters,
}

/// What a key has spent, in whole tokens.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Spending {
    /// How far dropping it would lower the floor. `None` if it has spent nothing.
    pub(crate) beyond_floor: Option<u64>,
    pub(crate) in_all: u64,
}

pub(crate) struct Types<K, C>(PhantomData<fn() -> (K, C)>);

impl<K, C: Contents> Parts for Types<K, C> {
    type Key = K;
    type Heap = C::Heap;
    type Rule = C::Rule;
    type Shared = ShardStatus;
    type Locked = ShardState<C>;
}

pub(crate) type Shard<K, C> = directory::Shard<Array<Types<K, C>>>;
pub(crate) type Entry<'a, K, C> = array::Entry<'a, Types<K, C>>;
pub(crate) type Sighting<'a, K, C> = array::Sighting<'a, Types<K, C>>;
pub(crate) type Reused<'a, K, C> = array::Reused<'a, Types<K, C>>;
pub(crate) type Vacancy<'a, K, C> = array::Vacancy<'a, Types<K, C>>;

/// What is known of a shard without its lock. The lock's holder writes it with the shard's chunks
/// locked, and a reuse checks its chunk's version after reading it, so it is always relaxed.
#[repr(C)] // The first word is in the line that a lookup reads.
pub(crate) struct ShardStatus {
    /// The time from which a new key may take an idle one's place.
    pub(super) reuses_from: AtomicU64,
    pub(super) has_floor: AtomicBool,
    /// Whether any of its keys has kept anything from an earlier rule.
    pub(super) has_kept: AtomicBool,
    /// On a clock that can step back, the latest time at which a key may have done so. Any thread
    /// raises it, before it locks its chunk.
    pub(super) reused_at: AtomicU64,
}

impl Default for ShardStatus {
    fn default() -> Self {
        Self {
            has_floor: AtomicBool::new(false),
            has_kept: AtomicBool::new(false),
            reuses_from: AtomicU64::new(u64::MAX),
            reused_at: AtomicU64::new(0),
        }
    }
}

/// What a shard's lock guards, besides inserts.
#[repr(C)] // What an insert reads comes first.
pub(crate) struct ShardState<C: Contents> {
    /// When a key was last dropped, or the floor last began or ended. No key is created earlier,
    /// whatever a clock says.
    pub(super) evicted_at: u64,

    /// The entries that came while the table was over a quarter full. Only those are dropped at
    /// the cap for having spent little.
    pub(super) droppable: Marks,
    /// Those marks count only until the table is next under a quarter full, which changes this.
    pub(super) generation: u64,
    pub(super) floor: C::Floor,
    pub(super) leavers: Leavers,
    pub(super) kept: Lists<C::Kept>,
    /// What `kept` adds to the table's count of its bytes, and the changes since that was counted.
    pub(super) kept_bytes: usize,
    pub(super) uncounted_changes: usize,
    /// The entries that started from the floor, for as long as there is one.
    pub(super) from_floor: Marks,
    /// How many keys the next array should have room for, beyond those that it starts with.
    pub(super) expected: u32,
}

impl<C: Contents> Default for ShardState<C> {
    fn default() -> Self {
        Self {
            floor: C::Floor::default(),
            leavers: Leavers::default(),
            evicted_at: 0,
            kept: Lists::default(),
            kept_bytes: 0,
            uncounted_changes: 0,
            droppable: Marks::default(),
            generation: 0,
            from_floor: Marks::default(),
            expected: 0,
        }
    }
}

impl<C: Contents> ShardState<C> {
    pub(super) fn has_marks(&self) -> bool {
        !(self.droppable.is_empty() && self.from_floor.is_empty())
    }

    #[inline]
    pub(super) fn is_droppable(&self, index: usize, generation: u64) -> bool {
        self.generation == generation && self.droppable.get(index)
    }

    #[inline]
    pub(super) fn mark_droppable(&mut self, index: usize, entries: usize, generation: u64) {
        if self.generation != generation {
            (self.droppable, self.generation) = (Marks::default(), generation);
        }
        self.droppable.set(index, entries);
    }
}
