//! The two ways in which time turns into a token bucket's units: a slope and a staircase.

use super::balance::WORD_BITS;
use super::windows::{Position, Windows};
use crate::model::decision::Span;

/// A word's timestamp reaches this many units.
const WORD_UNITS: u64 = 1 << (WORD_BITS - 1);

pub(crate) trait Refill {
    /// Progress towards the next gain.
    type Progress: Copy;

    /// One token is two to this power in units.
    fn fraction_bits(&self) -> u32;

    /// One token, in units.
    fn token(&self) -> i64;

    /// The units refilled from when time began until `now`. They are worked out from the whole
    /// time on each call, so that no error adds up.
    fn gained(&self, now: u64) -> (u128, Self::Progress);

    /// The same, for as long as they are sure to be under [`WORD_UNITS`].
    #[inline(always)]
    fn gained_for_word(&self, now: u64) -> Option<(u64, Self::Progress)> {
        let (gained, progress) = self.gained(now);
        (gained < WORD_UNITS.into()).then_some((gained as u64, progress))
    }

    /// The time until `units` more have arrived; `units` is 1 to 2^66.
    fn span(&self, progress: Self::Progress, units: u128) -> Span;

    /// True if `units` arrive within 4 µs, and perhaps if they come later. Cheaper than a span.
    fn is_soon(&self, progress: Self::Progress, units: i64) -> bool;
}

/// Continuous refill, in units so fine that one arrives at least every nanosecond.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Smooth {
    /// Units a nanosecond, in fixed point. Rounded up, so that no token is late.
    rate: u64,
    token: i64,
    /// The time from which a bucket no longer fits a word.
    word_end: u64,
    fraction_bits: u32,
}

const RATE_BITS: u32 = 60;

impl Smooth {
    #[inline]
    pub(crate) fn new(count: u64, period: u64) -> Self {
        let fraction_bits = period.div_ceil(count).next_power_of_two().ilog2();
        let units = u128::from(count) << fraction_bits;
        let rate = (units << RATE_BITS).div_ceil(period.into()) as u64;
        Self {
            rate,
            token: 1 << fraction_bits,
            word_end: (WORD_UNITS >> ((rate >> RATE_BITS | 1).ilog2() + 1)).min(1 << RATE_BITS),
            fraction_bits,
        }
    }
}

impl Refill for Smooth {
    /// The part of a unit that has arrived, in fixed point.
    type Progress = u64;

    #[inline(always)]
    fn fraction_bits(&self) -> u32 {
        self.fraction_bits
    }

    #[inline(always)]
    fn token(&self) -> i64 {
        self.token
    }

    #[inline(always)]
    fn gained(&self, now: u64) -> (u128, u64) {
        let product = u128::from(now) * u128::from(self.rate);
        (
            product >> RATE_BITS,
            product as u64 & ((1 << RATE_BITS) - 1),
        )
    }

    #[inline(always)]
    fn gained_for_word(&self, now: u64) -> Option<(u64, u64)> {
        // Shifting the time first is quicker than shifting the product across its halves.
        const SPARE_BITS: u32 = u64::BITS - RATE_BITS;
        (now < self.word_end).then(|| {
            let product = u128::from(now << SPARE_BITS) * u128::from(self.rate);
            ((product >> u64::BITS) as u64, product as u64 >> SPARE_BITS)
        })
    }

    #[inline(always)]
    fn span(&self, part: u64, units: u128) -> Span {
        Span::ratio((units << RATE_BITS) - u128::from(part), self.rate)
    }

    #[inline(always)]
    fn is_soon(&self, _: u64, units: i64) -> bool {
        units < (Span::BRIEF_NANOS as i64) << (u64::BITS - RATE_BITS)
    }
}

/// The whole count at the start of each window, in whole tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steps {
    pub(crate) count: u64,
    pub(crate) windows: Windows,
}

impl Refill for Steps {
    type Progress = Position;

    #[inline(always)]
    fn fraction_bits(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn token(&self) -> i64 {
        1
    }

    #[inline(always)]
    fn gained(&self, now: u64) -> (u128, Position) {
        let position = self.windows.locate(now);
        (
            u128::from(position.number) * u128::from(self.count),
            position,
        )
    }

    #[inline(always)]
    fn span(&self, position: Position, units: u128) -> Span {
        if units <= self.count.into() {
            return Span::from_nanos(position.left);
        }
        let later = ((units - 1) / u128::from(self.count)).min(u64::MAX.into()) as u64;
        let later = self.windows.length(position.number + 1, later);
        Span::from_nanos(later + u128::from(position.left))
    }

    #[inline(always)]
    fn is_soon(&self, position: Position, _: i64) -> bool {
        position.left < Span::BRIEF_NANOS
    }
}
