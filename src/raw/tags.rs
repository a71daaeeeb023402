//! The word that summarises a chunk of seven slots, so that a lookup compares few keys.
//!
//! Each of its low bytes is 0 for a slot that was never used, 1 for one whose key was removed, or
//! has its top bit set above seven bits of the key's hash. The last byte has a bit for each eighth
//! of the hashes that found this chunk full and went on to the next, so most lookups of absent keys
//! stop at once.

use crate::sync::LOOM;

pub(super) const SLOTS: usize = if LOOM { 2 } else { 7 };
/// The lowest bit of each slot's tag.
const ONES: u64 = (u64::MAX / 0xFF) >> (8 * (8 - SLOTS));
/// The highest bit of each slot's tag.
const TOPS: u64 = ONES << 7;

#[derive(Clone, Copy)]
pub(super) struct Tags(pub(super) u64);

/// Some slots of a chunk, as the top bits of their tags. Each is under [`SLOTS`].
#[derive(Clone, Copy)]
pub(super) struct Slots(u64);

impl Iterator for Slots {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let slot = (self.0 != 0).then(|| self.0.trailing_zeros() as usize / 8)?;
        self.0 &= self.0 - 1;
        Some(slot)
    }
}

#[inline(always)]
fn overflow_bit(hash: u64) -> u64 {
    1 << (56 + (hash >> 16 & 7))
}

/// The slot that a key takes if it is free, which a lookup can fetch without waiting for the tags.
#[inline(always)]
pub(super) fn favourite(hash: u64) -> usize {
    ((hash >> 8 & 0xFF) as usize * SLOTS) >> 8
}

impl Tags {
    /// The slots that hold a key.
    #[inline(always)]
    pub(super) fn live(self) -> Slots {
        Slots(self.0 & TOPS)
    }

    #[inline(always)]
    pub(super) fn is_live(self, slot: usize) -> bool {
        self.0 >> (8 * slot) & 0x80 != 0
    }

    /// The slots that were ever written.
    #[inline(always)]
    pub(super) fn written(self) -> Slots {
        Slots((self.0 | self.0 << 7) & TOPS)
    }

    /// The live slots whose tag is that of `hash`.
    #[inline(always)]
    pub(super) fn matching(self, hash: u64) -> Slots {
        // The top bit of a tag that differs survives the subtraction.
        Slots(!(((self.0 ^ ((hash & 0x7F) * ONES)) | TOPS) - ONES) & self.live().0)
    }

    /// The unwritten slot for `hash`, if there is any.
    #[inline(always)]
    pub(super) fn free_for(self, hash: u64) -> Option<usize> {
        let free = !self.written().0 & TOPS;
        let from_favourite = free & (u64::MAX << (8 * favourite(hash)));
        Slots(if from_favourite == 0 {
            free
        } else {
            from_favourite
        })
        .next()
    }

    /// Whether a key with this hash may be in a later chunk.
    #[inline(always)]
    pub(super) fn has_overflowed(self, hash: u64) -> bool {
        self.0 & overflow_bit(hash) != 0
    }

    #[inline(always)]
    pub(super) fn with_overflow(self, hash: u64) -> Self {
        Self(self.0 | overflow_bit(hash))
    }

    #[inline(always)]
    pub(super) fn with_key(self, slot: usize, hash: u64) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | (hash & 0x7F | 0x80) << (8 * slot))
    }

    #[inline(always)]
    pub(super) fn without_key(self, slot: usize) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | 1 << (8 * slot))
    }
}
