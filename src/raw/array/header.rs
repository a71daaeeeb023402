//! What an array knows about a chunk of eight entries, and the chunk's lock.
//!
//! ```text
//!           31           8  7              0
//! begun:   |   version    | fixed entries   |
//! ended:   |   version    | overflow bits   |
//! ```
//!
//! A change of the chunk begins by adding one to the first version, and ends by copying that to the
//! second. So the chunk is locked while they differ, and whoever reads `ended`, then the chunk, and
//! then the same version in `begun`, has seen no change. A version that has reached its highest stays
//! there, and the chunk's entries are then not reused.

use super::tags::Tags;
use crate::sync::{AcqRel, Acquire, AtomicU32, AtomicU64, Backoff, Relaxed, Release};

const VERSION: u32 = 1 << 8;
const LAST_VERSION: u32 = VERSION.wrapping_neg();

#[derive(Default)]
#[repr(C)]
pub(super) struct Header {
    /// Written only with the chunk locked.
    tags: AtomicU64,
    begun: AtomicU32,
    /// Written only with the chunk locked.
    ended: AtomicU32,
}

/// A chunk as it was at one moment, which may have been during a change.
#[derive(Clone, Copy)]
pub(super) struct Stamp<'a> {
    pub(super) header: &'a Header,
    pub(super) ended: u32,
}

#[inline]
fn overflow_bit(hash: u64) -> u32 {
    hash as u32 >> 8 & 7
}

impl Header {
    /// Take it before reading anything else of the chunk.
    #[inline(always)]
    pub(super) fn stamp(&self) -> Stamp<'_> {
        // Pairs with the stores in `unlock` and `Stamp::unlock`.
        let ended = self.ended.load(Acquire);
        Stamp {
            header: self,
            ended,
        }
    }

    #[inline]
    pub(super) fn tags(&self) -> Tags {
        // Pairs with `set_tags`: an entry is written before its tag.
        Tags(self.tags.load(Acquire))
    }

    #[inline]
    pub(super) fn set_tags(&self, tags: Tags) {
        self.tags.store(tags.0, Release);
    }

    /// Notes that a key with `hash` found no room here, and is in a later chunk.
    #[inline]
    pub(super) fn set_overflow(&self, hash: u64) {
        (self.ended).store(self.ended.load(Relaxed) | 1 << overflow_bit(hash), Release);
    }

    /// Keeps the entry at `slot` from being reused, unless that has begun.
    #[inline]
    pub(super) fn fix(&self, slot: usize) {
        // Both pair with the swap in `Stamp::try_lock`. Either that fails, or this thread sees that
        // the entry is held.
        if self.begun.load(Acquire) >> slot & 1 == 0 {
            self.begun.fetch_or(1 << slot, AcqRel);
        }
    }

    /// Waits for a reuse to end, and keeps others out. Only one thread may call it at a time.
    pub(super) fn lock(&self) {
        let mut backoff = Backoff::default();
        loop {
            let stamp = self.stamp();
            let begun = self.begun.load(Relaxed);
            if stamp.ended >= LAST_VERSION || stamp.try_lock(begun) {
                return;
            }
            backoff.pause();
        }
    }

    pub(super) fn unlock(&self) {
        let version = self.begun.load(Relaxed) & LAST_VERSION;
        (self.ended).store(version | self.ended.load(Relaxed) & !LAST_VERSION, Release);
    }
}

impl Stamp<'_> {
    /// Whether a key with `hash` may be in a later chunk.
    #[inline]
    pub(super) fn has_overflow(self, hash: u64) -> bool {
        self.ended >> overflow_bit(hash) & 1 == 1
    }

    /// The chunk's first word, whose low bits are its fixed entries, if no change has begun since.
    #[inline]
    pub(super) fn current(self) -> Option<u32> {
        // What was read of the chunk was acquired, so a change that it shows is seen here too.
        Some(self.header.begun.load(Acquire)).filter(|begun| begun ^ self.ended < VERSION)
    }

    /// Locks the chunk if it is as it was, and its first word is still `begun`.
    #[inline(always)]
    pub(super) fn try_lock(self, begun: u32) -> bool {
        let swap = |next| {
            self.header
                .begun
                .compare_exchange(begun, next, AcqRel, Relaxed)
        };
        begun ^ self.ended < VERSION
            && begun
                .checked_add(VERSION)
                .is_some_and(|next| swap(next).is_ok())
    }

    /// Ends the change that [`Stamp::try_lock`] began.
    #[inline]
    pub(super) fn unlock(self) {
        self.header.ended.store(self.ended + VERSION, Release);
    }
}
