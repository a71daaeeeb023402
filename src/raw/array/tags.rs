//! The word that summarises a chunk of eight slots, so that a lookup compares few keys.
//!
//! Each of its bytes is 0 for a slot that was never used, 1 for one whose key was removed, or has
//! its top bit set above seven bits of the key's hash.

use crate::raw::cpu::equal_bytes;
use crate::sync::LOOM;

pub(super) const SLOTS: usize = if LOOM { 2 } else { 8 };
/// The lowest bit of each slot's tag.
const ONES: u64 = (u64::MAX / 0xFF) >> (8 * (8 - SLOTS));
/// The highest bit of each slot's tag.
const TOPS: u64 = ONES << 7;

#[derive(Clone, Copy)]
pub(super) struct Tags(pub(super) u64);

/// Some slots of a chunk, as the top bits of their tags.
#[derive(Clone, Copy)]
pub(super) struct Slots(u64);

impl Iterator for Slots {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let slot = (self.0 != 0).then(|| self.0.trailing_zeros() as usize / 8)?;
        self.0 &= self.0 - 1;
        Some(slot)
    }
}

/// Some slots of a chunk, as one bit each.
#[derive(Clone, Copy)]
pub(super) struct Matches(u32);

impl Matches {
    #[inline(always)]
    pub(super) fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    #[inline(always)]
    pub(super) fn after_first(self) -> Self {
        Self(self.0 & self.0.wrapping_sub(1))
    }
}

/// Its low byte is the tag of `hash`. Under loom all keys have one tag, so that every lookup compares
/// the keys of a whole chunk.
#[inline(always)]
fn tag(hash: u64) -> u32 {
    if LOOM { 0x80 } else { hash as u32 | 0x80 }
}

impl Tags {
    /// The slots that hold a key.
    #[inline]
    pub(super) fn live(self) -> Slots {
        Slots(self.0 & TOPS)
    }

    #[inline]
    pub(super) fn is_live(self, slot: usize) -> bool {
        self.0 >> (8 * slot) & 0x80 != 0
    }

    /// The slots that were ever written.
    #[inline]
    pub(super) fn written(self) -> Slots {
        Slots((self.0 | self.0 << 7) & TOPS)
    }

    #[inline]
    pub(super) fn is_written(self, slot: usize) -> bool {
        self.0 >> (8 * slot) & 0xFF != 0
    }

    /// The live slots whose tag is that of `hash`.
    #[inline(always)]
    pub(super) fn matching(self, hash: u64) -> Matches {
        Matches(equal_bytes(self.0, tag(hash)))
    }

    /// The unwritten slot that is `favourite`, or else its twin, or one in its half of the chunk, or any.
    #[inline(always)]
    pub(super) fn free_near(self, favourite: usize) -> Option<usize> {
        let nearest = |free: u64, slots: usize| {
            let group = u64::MAX >> (64 - 8 * slots) << (8 * (favourite & !(slots - 1)));
            if free & group == 0 {
                free
            } else {
                free & group
            }
        };
        Slots(
            [4, 2, 1]
                .into_iter()
                .fold(!self.written().0 & TOPS, nearest),
        )
        .next()
    }

    #[inline]
    pub(super) fn with_key(self, slot: usize, hash: u64) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | u64::from(tag(hash) as u8) << (8 * slot))
    }

    #[inline]
    pub(super) fn without_key(self, slot: usize) -> Self {
        Self(self.0 & !(0xFF << (8 * slot)) | 1 << (8 * slot))
    }
}
