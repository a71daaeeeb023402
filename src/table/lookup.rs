//! The table, and finding a known key in it. That takes no lock and writes nothing shared.

use ahash::RandomState;
use crossbeam_utils::CachePadded;

use super::contents::{Contents, Entry, Shard, Types, Vacancy};
use super::counts::Counts;
use super::key::{self, KEY_SIZES, Key, KeyWords, Lookup, MAX_KEY_WORDS};
use super::sweep::Cursor;
use crate::raw::array::{Array, Sighting};
use crate::raw::directory::Directory;
use crate::raw::epoch::{self, Guard};
use crate::sync::{Arc, AtomicU64, LOOM, Mutex, Relaxed};

/// Keys `K`, each with a slot whose meaning `C` knows. Its counts and times guard no other data, so
/// they are always relaxed.
#[repr(C)] // With the contents first, a call needs no second pointer for its clock.
pub(crate) struct Table<K, C: Contents> {
    pub(crate) contents: C,
    pub(super) hasher: RandomState,
    /// When the next step of the sweep is due.
    pub(super) sweep_due: AtomicU64,
    /// The shards for keys of each number of words.
    pub(super) shards: Directory<Array<Types<K, C>>, { MAX_KEY_WORDS + 1 }>,
    pub(super) counts: CachePadded<Counts>,
    /// The rule of the keys that have none of their own. A shard takes it when it is rebuilt.
    pub(super) rule: Mutex<Arc<C::Rule>>,
    /// Whoever holds it is the only one sweeping.
    pub(super) sweep_cursor: Mutex<Cursor>,
    /// For each key size, the next hash to drop keys from at the cap.
    pub(super) cap_cursors: Mutex<[u64; KEY_SIZES.len()]>,
}

/// How a [`KeyedLimiter`](crate::KeyedLimiter)'s table is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The keys held, as [`len`](crate::KeyedLimiter::len) gives it.
    pub keys: usize,
    /// The cap on `keys`.
    pub max_keys: usize,
    /// The keys that have a quota of their own. They are held besides `keys`.
    pub overrides: usize,
    /// The calls, since the limiter was built, by new keys that started with less than a full
    /// bucket because the table had met its cap. If this grows, raise `max_keys`.
    pub overflow_calls: u64,
    /// The keys dropped, since the limiter was built, because their buckets were full again.
    pub evicted: u64,
    /// The keys dropped at the cap, since the limiter was built, before their buckets were full.
    pub displaced: u64,
    /// The size of the table, with the counts that it keeps after a change of quota. It leaves out
    /// what keys, long logs and queues own on the heap.
    pub table_bytes: usize,
}

/// A key's entry, and the shard that it is in.
pub(crate) struct Found<'a, K: Key, C: Contents> {
    pub(crate) shard: &'a Shard<K, C>,
    pub(crate) entry: Entry<'a, K, C>,
}

impl<K: Key, C: Contents> Clone for Found<'_, K, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: Key, C: Contents> Copy for Found<'_, K, C> {}

/// What a lookup came to.
pub(crate) enum Search<'a, K: Key, C: Contents> {
    Present(&'a Shard<K, C>, Sighting<'a, Types<K, C>>),
    Absent(&'a Shard<K, C>, Vacancy<'a, K, C>),
    /// The table has no shard for keys of this size yet.
    Empty,
}

/// A copy of a key, with its hash. Short text is kept as words, so that it needs no allocation.
pub(crate) struct StoredKey<K> {
    hash: u64,
    words: KeyWords,
    key: Option<K>,
}

impl<K: Key> StoredKey<K> {
    #[inline(always)]
    fn with_words<R>(&self, then: impl FnOnce(&[u64]) -> R) -> R {
        match &self.key {
            Some(key) => key::with_words::<K, K, R>(key, then),
            None if key::is_text::<K>() => then(&self.words),
            None => unreachable!("only text is kept as words"),
        }
    }
}

/// In place of 0 or 1 for one of a shard's successors: the shard itself.
pub(super) const SAME_SHARD: usize = 2;

/// What a slot's moved mark says: an entry of one of its shard's successors.
pub(super) fn forwarding(successor: usize, index: usize) -> u64 {
    (index as u64) << 2 | successor as u64
}

impl<K: Key, C: Contents> Found<'_, K, C> {
    /// Whether its shard has dropped keys at the cap that have not refilled yet.
    pub(crate) fn has_floor(self) -> bool {
        // Only a key that started from the floor has to see this, and it was added under the lock.
        self.shard.shared.has_floor.load(Relaxed)
    }

    /// Whether any key of its shard may keep something from an earlier rule.
    pub(crate) fn may_have_kept(self) -> bool {
        self.shard.shared.has_kept.load(Relaxed)
    }

    /// Keeps the entry for `key`, which it had. `None` if it has passed to another.
    #[inline]
    pub(crate) fn fix<Q: Lookup<K> + ?Sized>(self, key: &Q) -> Option<Self> {
        let is_fixed = !self.shard.shape().reuses
            || key::with_words(key, |words| self.entry.fix_if_it_has(words));
        is_fixed.then_some(self)
    }

    /// Where the key is now, if its state has left this entry. `None` if it was dropped.
    pub(crate) fn follow(self) -> Option<Self> {
        let to = self.entry.cell().load().moved_to()?;
        let shard = match to as usize & 3 {
            SAME_SHARD => self.shard,
            successor => self.shard.next(successor)?,
        };
        let entry = shard.at((to >> 2) as usize)?;
        Some(Self { shard, entry })
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    pub(crate) fn new(contents: C, rule: C::Rule, max_keys: usize) -> Self {
        epoch::prepare();
        Self {
            hasher: match LOOM {
                true => RandomState::with_seeds(1, 2, 3, 4),
                false => RandomState::new(),
            },
            shards: Directory::new(),
            contents,
            sweep_due: AtomicU64::new(if LOOM { u64::MAX } else { 0 }),
            counts: CachePadded::new(Counts::new(max_keys)),
            rule: Mutex::new(Arc::new(rule)),
            sweep_cursor: Mutex::default(),
            cap_cursors: Mutex::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn find<'a, Q: Lookup<K> + ?Sized>(
        &'a self,
        key: &Q,
        guard: &'a Guard,
    ) -> Search<'a, K, C> {
        key::with_words(
            key,
            #[inline(always)]
            |words| {
                let hash = key::hash(&self.hasher, words, Some(key));
                self.find_words(key, words, hash, guard)
            },
        )
    }

    /// Starts to fetch what a lookup of `key` will read, and gives its hash for [`Table::find_hashed`].
    #[inline(always)]
    pub(crate) fn prefetch<Q: Lookup<K> + ?Sized>(&self, key: &Q, guard: &Guard) -> u64 {
        let (size, hash) = key::with_words(
            key,
            #[inline(always)]
            |words| (words.len(), key::hash(&self.hasher, words, Some(key))),
        );
        if let Some(shard) = self.shards.get(size, hash, guard) {
            shard.prefetch(hash, size);
        }
        hash
    }

    #[inline(always)]
    pub(crate) fn find_hashed<'a, Q: Lookup<K> + ?Sized>(
        &'a self,
        key: &Q,
        hash: u64,
        guard: &'a Guard,
    ) -> Search<'a, K, C> {
        key::with_words(
            key,
            #[inline(always)]
            |words| self.find_words(key, words, hash, guard),
        )
    }

    #[inline(always)]
    fn find_words<'a, Q: Lookup<K> + ?Sized>(
        &'a self,
        key: &Q,
        words: &[u64],
        hash: u64,
        guard: &'a Guard,
    ) -> Search<'a, K, C> {
        let Some(shard) = self.shards.get(words.len(), hash, guard) else {
            return Search::Empty;
        };
        match shard.find(hash, words, |stored| key.is(stored)) {
            Ok(sighting) => Search::Present(shard, sighting),
            Err(vacancy) => Search::Absent(shard, vacancy),
        }
    }

    /// A copy of `key` to find it by later.
    #[inline(always)]
    pub(crate) fn stored<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> StoredKey<K> {
        key::with_words(
            key,
            #[inline(always)]
            |words| {
                let kept = if key::is_text::<K>() { words } else { &[] };
                StoredKey {
                    hash: key::hash(&self.hasher, words, Some(key)),
                    words: kept.iter().copied().collect(),
                    key: kept.is_empty().then(|| key.to_key()),
                }
            },
        )
    }

    /// It looks first at `last`, the index that the key once had, if that is given.
    #[inline(always)]
    pub(crate) fn find_stored<'a>(
        &'a self,
        stored: &StoredKey<K>,
        last: Option<usize>,
        guard: &'a Guard,
    ) -> Option<Found<'a, K, C>> {
        stored.with_words(
            #[inline(always)]
            |words| {
                let shard = self.shards.get(words.len(), stored.hash, guard)?;
                let is_key = |key: &K| stored.key.as_ref() == Some(key);
                let entry = match last.and_then(|index| shard.find_at(index, words, is_key)) {
                    Some(entry) => entry,
                    None => shard.find(stored.hash, words, is_key).ok()?.entry,
                };
                Some(Found { shard, entry })
            },
        )
    }

    /// The rule of the keys that have none of their own.
    pub(crate) fn rule(&self) -> Arc<C::Rule> {
        self.rule.lock().clone()
    }

    /// The keys that count towards the cap.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.counts.keys()
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            keys: self.len(),
            max_keys: self.counts.max_keys,
            overrides: self.counts.pinned.load(Relaxed),
            overflow_calls: self.counts.overflow_calls.load(Relaxed),
            evicted: self.counts.evicted(),
            displaced: self.counts.displaced.load(Relaxed),
            table_bytes: self.counts.bytes.load(Relaxed),
        }
    }

    /// Counts a call by a new key that started from a floor.
    pub(crate) fn count_overflow_call(&self) {
        self.counts.overflow_calls.fetch_add(1, Relaxed);
    }
}
