//! What the table needs to be told about its slots, and what it keeps for each shard.

use std::marker::PhantomData;

use crate::raw::array::{self, Array, Parts};
use crate::raw::directory;
use crate::raw::slot::Word;
use crate::sync::{Arc, AtomicU64};

/// What a table's slots hold. A slot's state is given as its first word and its other words.
/// Times are nanoseconds, as [`Contents::now`] gives them.
pub(crate) trait Contents: 'static {
    /// What gives a slot's words their meaning. A key has the table's rule, or one of its own.
    type Rule: Send + Sync;
    /// State that is not in the words.
    type Heap: Send;
    /// What a shard remembers of the keys that it dropped at the cap. New keys start from it.
    type Floor: Clone + Default + Send;
    /// Work that runs users' code, and so is done on drop, once no lock is held.
    type Deferred: Default;

    /// The words that a slot needs under `rule`.
    fn width(rule: &Self::Rule) -> usize;

    /// Whether a key under `rule` is never dropped, and does not count towards the cap.
    fn is_pinned(_rule: &Self::Rule) -> bool {
        false
    }

    fn now(&self) -> u64;

    /// Whether forgetting the key would have changed nothing at any time from `since` on.
    fn is_idle(&self, state: State<'_, Self>, since: u64) -> bool;

    /// How much would be forgotten with the key. `None` if it must not be dropped.
    fn spent(&self, _state: State<'_, Self>, _now: u64) -> Option<u128> {
        None
    }

    /// The most that counts as no more than `spent`, when keys are chosen to be dropped.
    fn round_up(spent: u128) -> u128 {
        spent
    }

    /// Makes the floor no better off than this key.
    fn lower_floor(&self, _floor: &mut Self::Floor, _state: State<'_, Self>, _now: u64) {}

    /// Brings the floor to `now` and to the table's rule, and says whether it still holds anything.
    fn settle_floor(&self, _floor: &mut Self::Floor, _rule: &Arc<Self::Rule>, _now: u64) -> bool {
        false
    }

    /// The first word for the same state under the rule `to`. It writes the other words too.
    fn convert(
        &self,
        from: State<'_, Self>,
        to: (&Self::Rule, &[AtomicU64]),
        deferred: &mut Self::Deferred,
    ) -> Word<Self::Heap>;
}

/// A slot's state, which the caller has to itself.
pub(crate) struct State<'a, C: Contents + ?Sized> {
    pub(crate) word: &'a mut Word<C::Heap>,
    pub(crate) rest: &'a [AtomicU64],
    pub(crate) rule: &'a Arc<C::Rule>,
}

pub(crate) struct Types<K, C>(PhantomData<fn() -> (K, C)>);

impl<K, C: Contents> Parts for Types<K, C> {
    type Key = K;
    type Heap = C::Heap;
    type Rule = C::Rule;
    type Locked = ShardState<C::Floor>;
}

pub(crate) type Shard<K, C> = directory::Shard<Array<Types<K, C>>>;
pub(crate) type Entry<'a, K, C> = array::Entry<'a, Types<K, C>>;

/// What a shard's lock guards, besides inserts.
#[derive(Default)]
pub(crate) struct ShardState<F> {
    pub(super) floor: F,
    /// The time of the last eviction. No key is created earlier, whatever a clock says.
    pub(super) evicted_at: u64,
    /// A bit for each entry that came while the table was over a quarter full. Only those are
    /// dropped at the cap.
    latecomers: Box<[u64]>,
    /// The bits count only until the table is next under a quarter full, which changes this number.
    crowding: u64,
    pub(super) dropped: Dropped,
    /// How many keys the next array should have room for, beyond those that it starts with.
    pub(super) expected: u32,
}

impl<F> ShardState<F> {
    #[inline]
    pub(super) fn is_latecomer(&self, index: usize, crowding: u64) -> bool {
        let bits = self.latecomers.get(index / 64).copied().unwrap_or(0);
        self.crowding == crowding && bits >> (index % 64) & 1 == 1
    }

    #[inline]
    pub(super) fn mark_latecomer(&mut self, index: usize, slots: usize, crowding: u64) {
        if self.crowding != crowding || self.latecomers.is_empty() {
            (self.latecomers, self.crowding) = (vec![0; slots.div_ceil(64)].into(), crowding);
        }
        self.latecomers[index / 64] |= 1 << (index % 64);
    }
}

/// The low bits of a few hashes that were dropped as soon as they were idle. The first is from the
/// last time, and each other is kept four times as long as the one before.
#[derive(Clone, Copy, Default)]
pub(super) struct Dropped {
    hashes: [u32; 8],
    times: u32,
}

impl Dropped {
    pub(super) fn remember(&mut self, hash: u64) {
        self.times = self.times.wrapping_add(1);
        self.hashes[(self.times.trailing_zeros() as usize / 2).min(7)] = hash as u32;
    }

    #[inline]
    pub(super) fn contains(&self, hash: u64) -> bool {
        self.hashes.contains(&(hash as u32))
    }
}
