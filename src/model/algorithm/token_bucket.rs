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

use super::balance::{Balance, Dates, Grant, TOKEN, Usage, WORD_BITS};
use super::refill::Refill;
use crate::model::decision::Span;
use crate::model::hint::less_likely;

/// The word holds a debt of at least two to this power in bursts, where the bits allow.
const DEBT_BITS: u32 = 7;
/// The word's timestamp reaches this many units.
const END_OF_TIME: u128 = 1 << (WORD_BITS - 2);
/// The deepest level: over 70 years of refill, or over 4 * 10^18 tokens.
const LOWEST_LEVEL: i64 = -(1 << 62);

#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBucket<R> {
    pub(crate) refill: R,
    burst: u64,
    /// The burst, in units.
    capacity: i64,
    /// The low `k` bits.
    token_mask: u64,
    /// `2^(k-1)`.
    bias: i64,
}

/// The state on the heap: the level, in units, that the bucket would have had when time began.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Base([u8; 16]);

/// A token bucket at one moment.
pub(crate) struct Level<'a, R: Refill> {
    bucket: &'a TokenBucket<R>,
    /// The units held.
    level: i64,
    /// The moment, as the units refilled since time began.
    gained: u128,
    progress: R::Progress,
}

impl<R: Refill> TokenBucket<R> {
    #[inline]
    pub(crate) fn new(refill: R, burst: u64) -> Self {
        let capacity = burst << refill.fraction_bits();
        let token_bits = ((capacity | 1).ilog2() + 1 + DEBT_BITS + 2).min(WORD_BITS - 2);
        Self {
            refill,
            burst,
            capacity: capacity as i64,
            bias: 1 << (token_bits - 1),
            token_mask: (1 << token_bits) - 1,
        }
    }

    #[inline(always)]
    pub(crate) fn open(&self, base: Base, now: u64) -> Level<'_, R> {
        let (gained, progress) = self.refill.gained(now);
        let level = i128::from_ne_bytes(base.0) + gained as i128;
        Level {
            bucket: self,
            level: level.clamp(LOWEST_LEVEL.into(), self.capacity.into()) as i64,
            gained,
            progress,
        }
    }

    /// Shows `visit` the state in `word`, and if it returns true, stores its changes. False if the
    /// word cannot hold them, or if `now` is too late for its timestamp.
    #[inline(always)]
    pub(crate) fn visit_word(
        &self,
        word: &mut u64,
        now: u64,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        let (gained, progress) = self.refill.gained(now);
        if gained >= END_OF_TIME {
            less_likely();
            return false;
        }
        let mut level = Level {
            bucket: self,
            level: (self.decode(*word) + gained as i64).min(self.capacity),
            gained,
            progress,
        };
        !visit(&mut level) || level.word().map(|new| *word = new).is_some()
    }

    /// Whether the bucket in `word` is full at `now`, and no word written from then on can equal it.
    #[inline(always)]
    pub(crate) fn is_past(&self, word: u64, now: u64) -> bool {
        let gained = self.refill.gained(now).0;
        gained < END_OF_TIME && self.decode(word) + gained as i64 > self.capacity
    }

    /// The word of a bucket that is full at `now`, unless that is too late for one.
    #[inline(always)]
    pub(crate) fn full_word(&self, now: u64) -> Option<u64> {
        let (gained, progress) = self.refill.gained(now);
        let level = Level {
            bucket: self,
            level: self.capacity,
            gained,
            progress,
        };
        level.word()
    }

    pub(crate) fn unpack(&self, word: u64) -> Base {
        Base(i128::from(self.decode(word)).to_ne_bytes())
    }

    /// The word's [`Base`], which always fits 64 bits.
    #[inline(always)]
    fn decode(&self, word: u64) -> i64 {
        let tokens = word & self.token_mask;
        tokens as i64 - self.bias - ((word - tokens) >> 2) as i64
    }
}

impl<R: Refill> Level<'_, R> {
    #[inline(always)]
    pub(crate) fn base(&self) -> Base {
        Base((i128::from(self.level) - self.gained as i128).to_ne_bytes())
    }

    /// The word, unless the debt is too deep or the time too late for one.
    #[inline(always)]
    pub(crate) fn word(&self) -> Option<u64> {
        let TokenBucket {
            bias, token_mask, ..
        } = *self.bucket;
        let fits = self.level >= 0 || {
            less_likely();
            self.level >= -(bias >> 1)
        };
        (fits && self.gained < END_OF_TIME).then(|| {
            let since_tick = self.gained as u64 & (token_mask >> 2);
            let tokens = self.level + (bias - since_tick as i64);
            ((self.gained as u64 - since_tick) << 2).wrapping_add_signed(tokens)
        })
    }

    #[inline(always)]
    fn fraction_bits(&self) -> u32 {
        self.bucket.refill.fraction_bits()
    }

    #[inline(always)]
    fn units(&self, tokens: u64) -> i128 {
        // Any amount up to the burst fits 64 bits, in which a shift is cheaper.
        match tokens <= self.bucket.burst {
            true => (tokens << self.fraction_bits()).into(),
            false => i128::from(tokens) << self.fraction_bits(),
        }
    }

    /// The level without `tokens`, which are at most the burst.
    #[inline(always)]
    fn less(&self, tokens: u64) -> i64 {
        self.level - tokens as i64 * self.bucket.refill.token()
    }

    #[inline(always)]
    fn add(&mut self, units: i128) {
        let level = (i128::from(self.level) + units).min(self.bucket.capacity.into());
        self.level = level.max(LOWEST_LEVEL.into()) as i64;
    }

    /// One unit, in [`TOKEN`]s.
    fn unit(&self) -> u128 {
        TOKEN >> self.fraction_bits()
    }
}

impl<R: Refill> Balance for Level<'_, R> {
    #[inline(always)]
    fn burst(&self) -> u64 {
        self.bucket.burst
    }

    #[inline(always)]
    fn tokens(&self) -> i64 {
        self.level >> self.fraction_bits()
    }

    #[inline(always)]
    fn has(&self, tokens: u64) -> bool {
        tokens == 0 || tokens <= self.bucket.burst && self.less(tokens) >= 0
    }

    #[inline(always)]
    fn wait(&self, tokens: u64) -> Span {
        // Up to the burst it all fits 64 bits. Past 2^65 units is further than a span can say.
        let missing = match tokens <= self.bucket.burst {
            true => ((-self.less(tokens)).max(0) as u64).into(),
            false => (self.units(tokens).min(1 << 65) - i128::from(self.level)) as u128,
        };
        match missing {
            0 => Span::ZERO,
            _ => self.bucket.refill.span(self.progress, missing),
        }
    }

    /// Waiters make it later still, and `cost` is at most the burst.
    #[inline(always)]
    fn is_due_soon(&self, _: u64, cost: u64) -> bool {
        self.bucket.refill.is_soon(self.progress, -self.less(cost))
    }

    #[inline(always)]
    fn debit(&mut self, tokens: u64) {
        match self.has(tokens) {
            true => self.level = self.less(tokens),
            false => self.add(-self.units(tokens)),
        }
    }

    #[inline(always)]
    fn credit(&mut self, tokens: u64) {
        self.add(self.units(tokens));
    }

    fn give_back(&mut self, grant: Grant, tokens: u64) {
        let from_now = |time| self.bucket.refill.gained(time).0 as i128 - self.gained as i128;
        let deficit_left = self.units(grant.deficit) + from_now(grant.date).min(0);
        let still_costs = deficit_left.min(from_now(grant.full_at));
        self.add(still_costs.clamp(0, self.units(tokens)));
    }

    #[inline(always)]
    fn fill(&mut self) {
        self.level = self.bucket.capacity;
    }

    #[inline(always)]
    fn spent(&self) -> u128 {
        u128::from(self.bucket.capacity.abs_diff(self.level)) * self.unit()
    }

    fn spend_up_to(&mut self, spent: u128) {
        let missing = spent.saturating_sub(self.spent());
        // Rounded up, so that changing back and forth mints nothing.
        let units = (missing + (self.unit() - 1)) >> self.unit().trailing_zeros();
        self.add(-(units as i128));
    }

    fn usage(&self) -> Usage {
        Usage {
            spent: self.spent(),
            burst: self.burst(),
            dates: Dates::Unknown,
        }
    }
}
