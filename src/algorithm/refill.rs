//! The two ways in which time turns into a bucket's units: a slope and a staircase.

use super::SOON_NANOS;
use crate::model::decision::Span;

/// A moment, as the units refilled since time began.
#[derive(Clone, Copy)]
pub(crate) struct Tick {
    pub(super) units: u128,
    /// Progress towards the next gain, in the refill's own terms.
    rest: u64,
}

pub(crate) trait Refill: Copy {
    const CAN_ALIGN: bool;

    /// One token is two to this power in units.
    fn fraction_bits(&self) -> u32;

    /// Computed from absolute time on each call, so that no error adds up.
    fn tick(&self, now: u64) -> Tick;

    /// The time from `tick` until `units` more have arrived; `units` is 1 to 2^66.
    fn span(&self, tick: Tick, units: u128) -> Span;

    /// True if `units` arrive within [`SOON_NANOS`]. Cheaper than a span.
    fn is_soon(&self, tick: Tick, units: u64) -> bool;

    fn save(&self, put: &mut impl FnMut(u64));

    fn restore(get: &mut impl FnMut() -> u64) -> Self;
}

/// Continuous refill, in units so fine that one arrives at least every nanosecond.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Smooth {
    /// Units a nanosecond, in fixed point. Rounded up, so that no token is late.
    rate: u64,
    fraction_bits: u64,
}

const RATE_BITS: u32 = 60;

impl Smooth {
    pub(super) fn new(count: u64, period: u64) -> Self {
        let fraction_bits = period.div_ceil(count).next_power_of_two().ilog2();
        let units = u128::from(count) << fraction_bits;
        Self {
            rate: (units << RATE_BITS).div_ceil(period.into()) as u64,
            fraction_bits: fraction_bits.into(),
        }
    }
}

impl Refill for Smooth {
    const CAN_ALIGN: bool = false;

    #[inline(always)]
    fn fraction_bits(&self) -> u32 {
        self.fraction_bits as u32
    }

    #[inline(always)]
    fn tick(&self, now: u64) -> Tick {
        let product = u128::from(now) * u128::from(self.rate);
        Tick {
            units: product >> RATE_BITS,
            rest: product as u64 & ((1 << RATE_BITS) - 1),
        }
    }

    #[inline(always)]
    fn span(&self, tick: Tick, units: u128) -> Span {
        Span::ratio((units << RATE_BITS) - u128::from(tick.rest), self.rate)
    }

    #[inline(always)]
    fn is_soon(&self, _: Tick, units: u64) -> bool {
        units < SOON_NANOS << (u64::BITS - RATE_BITS)
    }

    fn save(&self, put: &mut impl FnMut(u64)) {
        put(self.rate);
        put(self.fraction_bits);
    }

    #[inline(always)]
    fn restore(get: &mut impl FnMut() -> u64) -> Self {
        Self {
            rate: get(),
            fraction_bits: get(),
        }
    }
}

/// The whole count at each multiple of the period, in whole tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steps {
    pub(super) count: u64,
    pub(super) period: u64,
    /// A multiple of the period to count from, which keeps Unix time within the word.
    origin: u64,
}

impl Steps {
    pub(super) fn new(count: u64, period: u64, now: u64) -> Self {
        Self {
            count,
            period,
            origin: now - now % period,
        }
    }

    /// The number of the period that `now` is in, and the nanoseconds into it.
    #[inline(always)]
    pub(super) fn locate(&self, now: u64) -> (u64, u64) {
        let elapsed = now.saturating_sub(self.origin);
        (elapsed / self.period, elapsed % self.period)
    }
}

impl Refill for Steps {
    const CAN_ALIGN: bool = true;

    #[inline(always)]
    fn fraction_bits(&self) -> u32 {
        0
    }

    #[inline(always)]
    fn tick(&self, now: u64) -> Tick {
        let (step, rest) = self.locate(now);
        let units = u128::from(step) * u128::from(self.count);
        Tick { units, rest }
    }

    #[inline(always)]
    fn span(&self, tick: Tick, units: u128) -> Span {
        let count = u128::from(self.count);
        let steps = if units <= count {
            1
        } else {
            units.div_ceil(count)
        };
        Span::from_nanos(steps * u128::from(self.period) - u128::from(tick.rest))
    }

    #[inline(always)]
    fn is_soon(&self, tick: Tick, _: u64) -> bool {
        self.period - tick.rest < SOON_NANOS
    }

    fn save(&self, put: &mut impl FnMut(u64)) {
        [self.count, self.period, self.origin]
            .into_iter()
            .for_each(put);
    }

    #[inline(always)]
    fn restore(get: &mut impl FnMut() -> u64) -> Self {
        Self {
            count: get(),
            period: get(),
            origin: get(),
        }
    }
}
