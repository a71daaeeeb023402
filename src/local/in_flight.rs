//! A limit on how much of something each key has under way at once.
//!
//! It uses the same table as `KeyedLimiter`. A slot's word has the key's permits in its low half,
//! and in its high half the second in which it last gave one, so that busy keys are not dropped
//! each time that they reach 0.

use std::cell::Cell;
use std::convert::Infallible;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::clock::{Clock, Timeline};
use crate::model::error::Error;
use crate::raw::epoch;
use crate::raw::slot::Word;
use crate::sync::{Arc, AtomicU64, LOOM, Relaxed, lost_race};
use crate::table::{Arrival, Contents, Converted, Key, KeyState, Lookup, StoredKey, Table};

const PERMITS: u64 = u32::MAX as u64;
const SECOND: u64 = 1_000_000_000;
/// The time at which a limiter is built. Were it 0, the first keys would look as if they had been
/// idle for ever.
const START: u64 = if LOOM { 0 } else { 60 * SECOND };
/// A thread reads the clock, and sweeps if that is due, on one call in this many.
const CALLS_A_READING: u32 = 256;

/// Limits the requests, connections or jobs that each key has in flight, as nginx's `limit_conn` does.
///
/// A permit counts until it is dropped, on a panic too. A known key is decided lock-free. Keys with
/// no permit out are dropped in passing, so memory follows the permits. The limit is local to the
/// process.
///
/// ```
/// use penstock::InFlightLimiter;
///
/// let uploads = InFlightLimiter::<String>::new(2)?;
/// let first = uploads.try_acquire("alice")?;
/// let second = uploads.try_acquire("alice")?;
/// assert!(uploads.try_acquire("alice").is_err());
/// drop(first);
/// assert_eq!(uploads.in_flight("alice"), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct InFlightLimiter<K> {
    table: Table<K, Counts>,
    max: u32,
}

/// One of a key's places in an [`InFlightLimiter`]. Dropping it frees the place.
#[must_use = "the place is free again as soon as the permit is dropped"]
pub struct Permit<'a, K: Key> {
    limiter: &'a InFlightLimiter<K>,
    holder: Holder<K>,
}

/// A [`Permit`] that keeps its limiter alive, and so can go to another task.
#[must_use = "the place is free again as soon as the permit is dropped"]
pub struct OwnedPermit<K: Key> {
    limiter: Arc<InFlightLimiter<K>>,
    holder: Holder<K>,
}

/// The key that holds a permit.
struct Holder<K> {
    key: StoredKey<K>,
    /// The index of its entry when it got the permit. That spares a search, unless it has moved since.
    index: usize,
}

/// The key already has all the permits that its [`InFlightLimiter`] allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AtCapacity;

struct Counts {
    time: Timeline,
    /// The high half of a word for the clock's last reading. A hint, so it is always relaxed.
    stamp: AtomicU64,
}

fn stamp(now: u64) -> u64 {
    (now / SECOND) << 32
}

impl Contents for Counts {
    type Rule = ();
    type Heap = Infallible;
    type Kept = ();
    type Change<'a> = ();
    type Floor = ();
    type Deferred = ();

    fn width((): &()) -> usize {
        1
    }

    fn now(&self) -> u64 {
        let now = self.time.now_uncached() + START;
        if self.stamp.load(Relaxed) != stamp(now) {
            self.stamp.store(stamp(now), Relaxed);
        }
        now
    }

    #[inline]
    fn is_idle(&self, state: KeyState<'_, Self>, since: u64) -> bool {
        let word = state.slot.word.seen().packed();
        word.is_some_and(|word| word & PERMITS == 0 && word <= stamp(since))
    }

    fn change<'a>(&self, _: &'a Arc<()>, (): &'a (), _: bool) {}

    fn convert(
        &self,
        (): &mut (),
        from: KeyState<'_, Self>,
        _: Converted<'_, Self>,
        (): &mut (),
    ) -> Word<Infallible> {
        std::mem::replace(from.slot.word, Word::GONE)
    }
}

impl<K: Key> InFlightLimiter<K> {
    /// A limiter that allows each key `max` permits at once, which is at least 1.
    pub fn new(max: u32) -> Result<Self, Error> {
        if max == 0 {
            return Err(Error::out_of_range(
                "the limit in flight",
                0,
                format!("1 to {}", u32::MAX),
            ));
        }
        let clock = if LOOM {
            Clock::from_fn(|| 0)
        } else {
            Clock::default()
        };
        let (time, stamp) = (Timeline::start(clock)?, AtomicU64::new(stamp(START)));
        let table = Table::new(Counts { time, stamp }, (), usize::MAX);
        Ok(Self { table, max })
    }

    /// The permits that each key may have at once.
    pub fn max(&self) -> u32 {
        self.max
    }

    /// A permit for `key`, unless it has all that it may.
    #[inline]
    pub fn try_acquire<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Result<Permit<'_, K>, AtCapacity> {
        let holder = self.enter(key, self.max)?;
        Ok(Permit {
            limiter: self,
            holder,
        })
    }

    /// Like [`try_acquire`](Self::try_acquire), for a permit that does not borrow the limiter.
    #[inline]
    pub fn try_acquire_owned<Q: Lookup<K> + ?Sized>(
        self: &Arc<Self>,
        key: &Q,
    ) -> Result<OwnedPermit<K>, AtCapacity> {
        self.try_acquire_up_to(key, self.max)
    }

    /// The same under `max`, which is at least 1, in place of the limiter's own.
    #[inline]
    pub(crate) fn try_acquire_up_to<Q: Lookup<K> + ?Sized>(
        self: &Arc<Self>,
        key: &Q,
        max: u32,
    ) -> Result<OwnedPermit<K>, AtCapacity> {
        let (holder, limiter) = (self.enter(key, max)?, self.clone());
        Ok(OwnedPermit { limiter, holder })
    }

    /// The permits that `key` has out.
    pub fn in_flight<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> u32 {
        self.update(&self.table.stored(key), None, |_| None)
            .map_or(0, |(word, _)| word as u32)
    }

    /// The keys held. Those with no permit out are among them for a few seconds.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Drops every key that has no permit out, now. Ordinary calls do the same in passing.
    pub fn sweep(&self) {
        self.table.sweep();
    }

    #[inline(always)]
    fn enter<Q: Lookup<K> + ?Sized>(&self, key: &Q, max: u32) -> Result<Holder<K>, AtCapacity> {
        // A pseudo-random sequence, so that limiters which a thread calls in turn all get readings.
        thread_local!(static DICE: Cell<u32> = const { Cell::new(0) });
        DICE.set(
            DICE.get()
                .wrapping_mul(1_664_525)
                .wrapping_add(1_013_904_223),
        );
        if !LOOM && DICE.get() < u32::MAX / CALLS_A_READING {
            self.table.sweep_if_due(self.table.contents.now());
        }
        // The user's code runs first, so that a panic in it loses no permit.
        let (stored, stamp) = (
            self.table.stored(key),
            self.table.contents.stamp.load(Relaxed),
        );
        let add = |word: u64| ((word as u32) < max).then(|| stamp + (word & PERMITS) + 1);
        loop {
            let index = match self.update(&stored, None, add) {
                Some((word, index)) if (word as u32) < max => Some(index),
                Some(_) => return Err(AtCapacity),
                None => self.insert(key, stamp + 1),
            };
            if let Some(index) = index {
                return Ok(Holder { key: stored, index });
            }
        }
    }

    /// Stores what `change` gives for a key's word, if anything, and gives the word as it was
    /// and its entry's index. `last` is as for [`Table::find_stored`].
    #[inline(always)]
    fn update(
        &self,
        key: &StoredKey<K>,
        last: Option<usize>,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Option<(u64, usize)> {
        let guard = epoch::pin();
        let mut found = self.table.find_stored(key, last, &guard)?;
        loop {
            let cell = found.entry.cell();
            match cell.load().packed() {
                Some(word)
                    if change(word).is_none_or(|new| cell.replace(word, Word::packed(new))) =>
                {
                    return Some((word, found.entry.index()));
                }
                Some(_) => _ = lost_race(self.table.contents.time.now_uncached()),
                None => found = found.follow()?,
            }
        }
    }

    /// Adds a key with its first word, and gives its entry's index. `None` if the caller has to look for it again.
    #[cold]
    fn insert<Q: Lookup<K> + ?Sized>(&self, key: &Q, word: u64) -> Option<usize> {
        let (mut probe, guard) = (self.table.probe(key), epoch::pin());
        let mut shard = self.table.lock(&probe, &guard);
        if shard.find(&probe).is_some() {
            return None;
        } else if !shard.has_room(None) {
            shard.grow(None, &mut ());
            drop(guard);
            self.table.collect();
            return None;
        }
        probe.prepare();
        let arrival = Arrival {
            own_rule: None,
            reservation: self.table.reserve(),
            is_from_floor: false,
        };
        let entry = shard.insert(&mut probe, arrival, |_| Word::packed(word));
        Some(entry.index())
    }

    #[inline(always)]
    fn leave(&self, holder: &Holder<K>) {
        self.update(&holder.key, Some(holder.index), |word| {
            (word & PERMITS > 0).then(|| word - 1)
        });
    }
}

impl<K: Key> Drop for Permit<'_, K> {
    #[inline]
    fn drop(&mut self) {
        self.limiter.leave(&self.holder);
    }
}

impl<K: Key> Drop for OwnedPermit<K> {
    #[inline]
    fn drop(&mut self) {
        self.limiter.leave(&self.holder);
    }
}

// No panic leaves a count or the table half changed.
impl<K: Key> UnwindSafe for InFlightLimiter<K> {}
impl<K: Key> RefUnwindSafe for InFlightLimiter<K> {}

impl<K: Key> fmt::Debug for InFlightLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("InFlightLimiter");
        limiter
            .field("max", &self.max)
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

// A key may be a secret, so a permit does not show it.
impl<K: Key> fmt::Debug for Permit<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

impl<K: Key> fmt::Debug for OwnedPermit<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedPermit").finish_non_exhaustive()
    }
}

impl fmt::Display for AtCapacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the limit in flight is reached")
    }
}

impl std::error::Error for AtCapacity {}
