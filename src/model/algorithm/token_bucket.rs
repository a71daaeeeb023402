//! The token bucket, and on a staircase of time the stepped bucket and the fixed window.
//!
//! ```text
//!  63  62                      k  k-1                              0
//! | 0 | timestamp of last update | tokens missing then, fixed point |
//! ```
//!
//! Time is counted in the same units as tokens, and the timestamp's tick is `2^(k-1)` of them. The
//! refill since the tick is added to the missing tokens when they are stored, so no fraction is lost.

use super::balance::{Balance, Dates, Grant, TOKEN, Usage, WORD_BITS};
use super::refill::Refill;
use crate::model::decision::Span;
use crate::model::hint::less_likely;

/// The word holds a debt of at least two to this power in bursts, where the bits allow.
const DEBT_BITS: u32 = 7;
/// The deepest debt, in units: over 70 years of refill, or over 4 * 10^18 tokens.
const DEEPEST_DEBT: i64 = 1 << 62;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBucket<R> {
    pub(crate) refill: R,
    burst: u64,
    /// The burst, in units.
    capacity: i64,
    /// The bits of a time that are whole ticks.
    tick_mask: u64,
}

/// The state on the heap: the units that would have been missing when time began.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Base([u8; 16]);

/// A token bucket at one moment.
pub(crate) struct Level<'a, R: Refill> {
    bucket: &'a TokenBucket<R>,
    /// The units that are missing from the burst, debt included. It is never negative.
    missing: i64,
    /// The moment, as the units refilled since time began.
    gained: u128,
    progress: R::Progress,
}

impl<R: Refill> TokenBucket<R> {
    #[inline]
    pub(crate) fn new(refill: R, burst: u64) -> Self {
        let capacity = burst << refill.fraction_bits();
        let tick_bits = ((capacity | 1).ilog2() + 2 + DEBT_BITS).min(WORD_BITS - 2);
        Self {
            refill,
            burst,
            capacity: capacity as i64,
            tick_mask: u64::MAX << tick_bits,
        }
    }

    #[inline(always)]
    pub(crate) fn open(&self, base: Base, now: u64) -> Level<'_, R> {
        let (gained, progress) = self.refill.gained(now);
        Level {
            bucket: self,
            missing: self.within_bounds(i128::from_ne_bytes(base.0) - gained as i128),
            gained,
            progress,
        }
    }

    #[inline(always)]
    fn within_bounds(&self, missing: i128) -> i64 {
        missing.clamp(0, (self.capacity + DEEPEST_DEBT).into()) as i64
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
        let Some((gained, progress)) = self.refill.gained_for_word(now) else {
            less_likely();
            return false;
        };
        let mut level = Level {
            bucket: self,
            missing: self.decode(*word).saturating_sub(gained) as i64,
            gained: gained.into(),
            progress,
        };
        !visit(&mut level) || (self.encode(level.missing, gained).map(|new| *word = new)).is_some()
    }

    /// Whether the bucket in `word` is full at `now`, and no word written from then on can equal it.
    #[inline(always)]
    pub(crate) fn is_past(&self, word: u64, now: u64) -> bool {
        (self.refill.gained_for_word(now)).is_some_and(|(gained, _)| self.decode(word) < gained)
    }

    /// The word for a state, unless its debt is too deep or `now` is too late for one.
    #[inline]
    pub(crate) fn pack(&self, base: Base, now: u64) -> Option<u64> {
        let (gained, _) = self.refill.gained_for_word(now)?;
        self.encode(self.open(base, now).missing, gained)
    }

    pub(crate) fn unpack(&self, word: u64) -> Base {
        Base(i128::from(self.decode(word)).to_ne_bytes())
    }

    /// The word's [`Base`]: its timestamp in units, and the units that were missing then.
    #[inline(always)]
    fn decode(&self, word: u64) -> u64 {
        word - (word >> 1 & self.tick_mask)
    }

    /// `gained` is from [`Refill::gained_for_word`].
    #[inline(always)]
    fn encode(&self, missing: i64, gained: u64) -> Option<u64> {
        let word = (gained & self.tick_mask) + gained + missing as u64;
        // The second test never fails. It spares the slot from clearing the top bit, which costs more.
        (missing as u64 & self.tick_mask == 0 && word >> WORD_BITS == 0).then_some(word)
    }
}

impl<R: Refill> Level<'_, R> {
    #[inline(always)]
    pub(crate) fn base(&self) -> Base {
        Base((i128::from(self.missing) + self.gained as i128).to_ne_bytes())
    }

    /// The units held, which are negative in debt.
    #[inline(always)]
    fn held(&self) -> i64 {
        self.bucket.capacity - self.missing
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

    /// The units that would be missing without `tokens`, which are at most one more than the burst.
    #[inline(always)]
    fn missing_without(&self, tokens: u64) -> i64 {
        self.missing + tokens as i64 * self.bucket.refill.token()
    }

    /// The units by which it falls short of `tokens`, which are at most the burst.
    #[inline(always)]
    fn short_of(&self, tokens: u64) -> i64 {
        self.missing_without(tokens) - self.bucket.capacity
    }

    #[inline(always)]
    fn add(&mut self, units: i128) {
        self.missing = self.bucket.within_bounds(i128::from(self.missing) - units);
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
        self.held() >> self.fraction_bits()
    }

    #[inline(always)]
    fn has(&self, tokens: u64) -> bool {
        // One token too many is as good as any number, and a constant cost of 1 needs no test.
        let tokens = tokens.min(self.bucket.burst.saturating_add(1));
        tokens == 0 || self.missing_without(tokens) <= self.bucket.capacity
    }

    #[inline(always)]
    fn wait(&self, tokens: u64) -> Span {
        // Up to the burst it all fits 64 bits. Past 2^65 units is further than a span can say.
        let missing = match tokens <= self.bucket.burst {
            true => (self.short_of(tokens).max(0) as u64).into(),
            false => (self.units(tokens).min(1 << 65) - i128::from(self.held())) as u128,
        };
        match missing {
            0 => Span::ZERO,
            _ => self.bucket.refill.span(self.progress, missing),
        }
    }

    /// Waiters make it later still, and `cost` is at most the burst.
    #[inline(always)]
    fn is_due_soon(&self, _: u64, cost: u64) -> bool {
        self.bucket
            .refill
            .is_soon(self.progress, self.short_of(cost))
    }

    #[inline(always)]
    fn debit(&mut self, tokens: u64) {
        match self.has(tokens) {
            true => self.missing = self.missing_without(tokens),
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
        self.missing = 0;
    }

    #[inline(always)]
    fn spent(&self) -> u128 {
        u128::from(self.missing as u64) * self.unit()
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
