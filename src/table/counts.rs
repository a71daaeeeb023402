//! How many keys a table holds, against its cap. The counts guard no other data, so they are
//! always relaxed.

use crossbeam_utils::CachePadded;

use crate::raw::epoch::Guard;
use crate::sync::{AtomicU64, AtomicUsize, LOOM, OnceLock, Relaxed};

const REUSE_COUNTS: usize = if LOOM { 2 } else { 128 };

#[derive(Default)]
pub(super) struct Counts {
    pub(super) max_keys: usize,
    /// The keys that count towards the cap.
    keys: AtomicUsize,
    /// How many times the long ones among them count beyond once.
    surplus: AtomicUsize,
    /// How far the cap is lifted, because no key could be dropped.
    lifted_by: AtomicUsize,
    /// How often the table has gone back under a quarter full.
    generation: AtomicU64,
    pub(super) pinned: AtomicUsize,
    pub(super) bytes: AtomicUsize,
    pub(super) evicted: AtomicU64,
    /// The idle keys whose entries were reused. Each count but the last has one writer at a time: the guard with its number.
    reused: OnceLock<Box<[CachePadded<AtomicU64>; REUSE_COUNTS]>>,
    pub(super) displaced: AtomicU64,
    pub(super) overflow_calls: AtomicU64,
}

/// Room for one key under the cap. It is given back on drop, unless a key has moved in.
pub(crate) struct Reservation<'a> {
    counts: &'a Counts,
    /// Whether the table is over a quarter full with it, so that the cap can drop its key.
    is_droppable: bool,
}

impl Reservation<'_> {
    /// Keeps the room for a key that counts `weight` times, and says whether the cap can drop it.
    #[inline]
    pub(super) fn fill(self, weight: usize) -> bool {
        if weight > 1 {
            self.counts.surplus.fetch_add(weight - 1, Relaxed);
        }
        std::mem::ManuallyDrop::new(self).is_droppable
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.counts.release(1, 1);
    }
}

impl Counts {
    pub(super) fn new(max_keys: usize) -> Self {
        Self {
            max_keys,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    #[inline]
    fn cap(&self) -> usize {
        self.max_keys.saturating_add(self.lifted_by.load(Relaxed))
    }

    fn weight(&self) -> usize {
        self.keys() + self.surplus.load(Relaxed)
    }

    pub(super) fn is_at_cap(&self) -> bool {
        self.weight() >= self.cap()
    }

    /// `None` at the cap.
    #[inline]
    pub(super) fn reserve(&self) -> Option<Reservation<'_>> {
        let (cap, surplus) = (self.cap(), self.surplus.load(Relaxed));
        let claim = |keys| (keys + surplus < cap).then_some(keys + 1);
        let before = self.keys.fetch_update(Relaxed, Relaxed, claim).ok()?;
        Some(Reservation {
            counts: self,
            is_droppable: before + surplus >= self.max_keys / 4,
        })
    }

    /// Takes off `keys` that have gone, which counted `weight` times in all.
    pub(super) fn release(&self, keys: usize, weight: usize) {
        let surplus = self.surplus.fetch_sub(weight - keys, Relaxed);
        let before = self.keys.fetch_sub(keys, Relaxed) + surplus;
        if (before - weight + 1..=before).contains(&(self.max_keys / 4)) {
            self.generation.fetch_add(1, Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn count_reuse(&self, guard: &Guard) {
        let Some([own @ .., shared]) = self.reused.get().map(|counts| &**counts) else {
            return;
        };
        match own.get(guard.number()) {
            Some(count) => count.store(count.load(Relaxed) + 1, Relaxed),
            None => _ = shared.fetch_add(1, Relaxed),
        }
    }

    /// Call it before any entry can be reused.
    pub(super) fn prepare_for_reuse(&self) {
        self.reused
            .get_or_init(|| Box::new(std::array::from_fn(|_| CachePadded::default())));
    }

    /// The idle keys that have gone.
    pub(super) fn evicted(&self) -> u64 {
        let reused = self
            .reused
            .get()
            .into_iter()
            .flat_map(|counts| counts.iter());
        self.evicted.load(Relaxed) + reused.map(|count| count.load(Relaxed)).sum::<u64>()
    }

    /// Lets the table grow by an eighth, if it is still at its cap.
    pub(super) fn lift_cap(&self) {
        if self.is_at_cap() {
            self.lifted_by.fetch_add(1 + self.weight() / 8, Relaxed);
        }
    }

    /// Takes back as much of that as leaves room for one key.
    pub(super) fn lower_cap(&self) {
        let needed = (self.weight() + 1).saturating_sub(self.max_keys);
        self.lifted_by.fetch_min(needed, Relaxed);
    }
}
