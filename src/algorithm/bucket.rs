//! The token bucket, and on a staircase of time the stepped bucket and the fixed window.
//!
//! ```text
//!  63  62                      k  k-1                                    0
//! | 0 | timestamp of last update | tokens at that timestamp, fixed point |
//! ```
//!
//! Time is counted in the same units as tokens. The timestamp's tick is `2^(k-2)` units, and the
//! refill since the tick is taken off the tokens when they are stored, so no fraction is lost. The
//! tokens are signed, stored with a bias of `2^(k-1)`.

use super::refill::{Refill, Tick};
use super::{Algorithm, OneWord, Outcome, WORD_BITS};
use crate::model::decision::{Denied, Granted, Span};

/// The word holds a debt of at least two to this power in bursts, where the bits allow.
const DEBT_BITS: u32 = 7;
/// The word's timestamp reaches this many units.
const END_OF_TIME: u128 = 1 << (WORD_BITS - 2);
/// Levels stop here when time steps back further than any debt could reach.
const LOWEST_LEVEL: i128 = -(1 << 62);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket<R> {
    refill: R,
    burst: u64,
    /// The burst, in units.
    capacity: u64,
    /// The low `k` bits.
    token_mask: u64,
    /// `2^(k-1)`.
    bias: u64,
    /// Mixed into the word, so that equal states under two quotas are different words.
    salt: u64,
}

/// The level, in units, that the bucket would have had when time began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Base(i128);

impl<R: Refill> Bucket<R> {
    pub(super) fn new(refill: R, burst: u64, salt: u64) -> Self {
        let capacity = burst << refill.fraction_bits();
        let token_bits = (capacity.ilog2() + 1 + DEBT_BITS + 2).min(WORD_BITS - 2);
        Self {
            refill,
            burst,
            capacity,
            bias: 1 << (token_bits - 1),
            token_mask: (1 << token_bits) - 1,
            salt,
        }
    }

    #[inline(always)]
    fn level(&self, base: Base, tick: Tick) -> i64 {
        let level = (base.0 + tick.units as i128).min(self.capacity.into());
        level.max(LOWEST_LEVEL) as i64
    }

    /// The state that is at `level` at `tick`.
    #[inline(always)]
    fn base(&self, level: i128, tick: Tick) -> Base {
        Base(level.min(self.capacity.into()) - tick.units as i128)
    }

    #[inline(always)]
    fn units(&self, tokens: u64) -> i128 {
        i128::from(tokens) << self.refill.fraction_bits()
    }

    #[inline(always)]
    fn whole_tokens(&self, level: i64) -> i64 {
        level >> self.refill.fraction_bits()
    }

    /// The time in which `level` rises to `target`.
    #[inline(always)]
    fn rise(&self, tick: Tick, level: i64, target: i128) -> Span {
        match target - i128::from(level) {
            ..=0 => Span::ZERO,
            missing => self.refill.span(tick, missing as u128),
        }
    }

    #[inline(always)]
    fn grant(&self, tick: Tick, level: i64) -> Granted {
        Granted {
            remaining: self.whole_tokens(level.max(0)) as u64,
            reset: self.rise(tick, level, self.capacity.into()),
        }
    }

    #[inline(always)]
    fn encode(&self, level: i64, units: u64) -> u64 {
        let since_tick = units & (self.token_mask >> 2);
        let tokens = level + (self.bias as i64 - since_tick as i64);
        ((units - since_tick) << 2).wrapping_add_signed(tokens) ^ self.salt
    }

    /// The word's [`Base`], which always fits 64 bits.
    #[inline(always)]
    fn decode(&self, word: u64) -> i64 {
        let word = word ^ self.salt;
        let tokens = word & self.token_mask;
        tokens as i64 - self.bias as i64 - ((word - tokens) >> 2) as i64
    }
}

impl<R: Refill> Algorithm for Bucket<R> {
    type State = Base;

    #[inline(always)]
    fn burst(&self) -> u64 {
        self.burst
    }

    #[inline(always)]
    fn full(&self, now: u64) -> Base {
        self.base(self.capacity.into(), self.refill.tick(now))
    }

    #[inline(always)]
    fn balance(&self, base: &mut Base, now: u64) -> i64 {
        self.whole_tokens(self.level(*base, self.refill.tick(now)))
    }

    #[inline(always)]
    fn wait(&self, base: &mut Base, now: u64, tokens: u128) -> Span {
        let tick = self.refill.tick(now);
        // Further off than this is further than a span can say.
        let target = self.units(tokens.min(u64::MAX.into()) as u64).min(1 << 65);
        self.rise(tick, self.level(*base, tick), target)
    }

    #[inline(always)]
    fn standing(&self, base: &mut Base, now: u64) -> Granted {
        let tick = self.refill.tick(now);
        self.grant(tick, self.level(*base, tick))
    }

    #[inline(always)]
    fn debit(&self, base: &mut Base, now: u64, tokens: u64) {
        let full = self.full(now);
        base.0 = base.0.min(full.0) - self.units(tokens);
    }

    fn credit(&self, base: &mut Base, now: u64, tokens: u64) {
        base.0 = (base.0 + self.units(tokens)).min(self.full(now).0);
    }

    fn carry(&self, now: u64, old: &Self, base: Base, old_now: u64) -> Base {
        let level = i128::from(old.level(base, old.refill.tick(old_now)));
        // Rounded up, by under one new unit, so that changing back and forth mints nothing.
        let convert = |units: i128| {
            let scaled = (units as u128) << self.refill.fraction_bits();
            scaled.div_ceil(1 << old.refill.fraction_bits()) as i128
        };
        let spent = convert(i128::from(old.capacity) - level.max(0));
        let debt = convert(-level.min(0));
        let level = (i128::from(self.capacity) - spent).max(0) - debt;
        self.base(level, self.refill.tick(now))
    }

    fn mark(&self, base: &Base) -> u128 {
        base.0 as u128
    }
}

impl<R: Refill> OneWord for Bucket<R> {
    const CAN_ALIGN: bool = R::CAN_ALIGN;

    #[inline(always)]
    fn pack(&self, base: &Base, now: u64) -> Option<u64> {
        let tick = self.refill.tick(now);
        let level = self.level(*base, tick);
        let fits = tick.units < END_OF_TIME && level >= -(self.bias as i64 / 2);
        fits.then(|| self.encode(level, tick.units as u64))
    }

    #[inline(always)]
    fn unpack(&self, word: u64) -> Base {
        Base(self.decode(word).into())
    }

    /// The provided method in 64 bits, which a word's range allows. This is the hot path.
    #[inline(always)]
    fn decide(&self, word: u64, now: u64, cost: u64) -> Option<Outcome> {
        let tick = self.refill.tick(now);
        if tick.units >= END_OF_TIME {
            return None;
        }
        let level = (self.decode(word) + tick.units as i64).min(self.capacity as i64);
        let deny = |wait, soon| {
            let denied = Denied::new(wait, self.whole_tokens(level.max(0)) as u64);
            Some(Outcome::Denied { denied, soon })
        };
        if cost > self.burst {
            return deny(None, false);
        }
        let left = level - (cost << self.refill.fraction_bits()) as i64;
        if left < 0 && cost > 0 {
            let missing = left.unsigned_abs();
            let wait = self.refill.span(tick, missing.into());
            return deny(Some(wait), self.refill.is_soon(tick, missing));
        }
        Some(Outcome::Granted {
            granted: self.grant(tick, left),
            word: self.encode(left, tick.units as u64),
        })
    }

    fn save(&self, put: &mut impl FnMut(u64)) {
        self.refill.save(put);
        [
            self.burst,
            self.capacity,
            self.token_mask,
            self.bias,
            self.salt,
        ]
        .into_iter()
        .for_each(put);
    }

    #[inline(always)]
    fn restore(get: &mut impl FnMut() -> u64) -> Self {
        Self {
            refill: R::restore(get),
            burst: get(),
            capacity: get(),
            token_mask: get(),
            bias: get(),
            salt: get(),
        }
    }
}
