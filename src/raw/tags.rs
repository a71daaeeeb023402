//! The word that summarises a chunk of eight slots, so that a lookup compares few keys.
//!
//! Each of its bytes is 0 for a slot that was never used, 1 for one whose key was removed, or has
//! its top bit set above seven bits of the key's hash. A key goes on to the next chunk only if every
//! slot of this one has been used, so a lookup stops at the first chunk with a byte of 0.

use crate::sync::LOOM;

pub(super) const SLOTS: usize = if LOOM { 2 } else { 8 };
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

    #[inline(always)]
    pub(super) fn is_written(self, slot: usize) -> bool {
        self.0 >> (8 * slot) & 0xFF != 0
    }

    /// Whether every slot has been written, so that a key may be in a later chunk.
    #[inline(always)]
    pub(super) fn is_full(self) -> bool {
        self.written().0 == TOPS
    }

    /// The live slots whose tag is that of `hash`. After the first there may be live ones that differ.
    #[inline(always)]
    pub(super) fn matching(self, hash: u64) -> Slots {
        // Only a byte of 0 gains its top bit by the subtraction, or a byte of 1 that it borrows from.
        let differences = self.0 ^ (u64::from(hash as u8 | 0x80) * ONES);
        Slots(differences.wrapping_sub(ONES) & !differences & TOPS)
    }

    /// The unwritten slot that is `favourite` or next after it, if there is any.
    #[inline(always)]
    pub(super) fn free_from(self, favourite: usize) -> Option<usize> {
        let free = !self.written().0 & TOPS;
        let from_favourite = free & (u64::MAX << (8 * favourite));
        Slots(if from_favourite == 0 {
            free
        } else {
            from_favourite
        })
        .next()
    }

    #[inline(always)]
    pub(super) fn with_key(self, slot: usize, hash: u64) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | u64::from(hash as u8 | 0x80) << (8 * slot))
    }

    #[inline(always)]
    pub(super) fn without_key(self, slot: usize) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | 1 << (8 * slot))
    }
}
