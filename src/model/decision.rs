//! The answer to a request for tokens.

use core::fmt;
use core::hint::select_unpredictable;
use core::time::Duration;

pub(crate) type Decision = Result<Granted, Denied>;

/// The same decision, copied field by field.
///
/// A call that is not inlined returns through memory. If that memory were also the caller's result,
/// the inlined hot path beside it would have to work out and store every field, wanted or not.
#[inline(always)]
pub(crate) fn in_registers(decision: Decision) -> Decision {
    let span = |span: Span| Span::ratio(span.numerator(), span.denominator);
    match decision {
        Ok(granted) => Ok(Granted {
            reset: span(granted.reset),
            ..granted
        }),
        Err(denied) => Err(Denied {
            wait: span(denied.wait),
            remaining: denied.remaining,
            claim: denied.claim,
            limit: denied.limit,
            reason: denied.reason,
            is_brief: denied.is_brief,
        }),
    }
}

/// A length of time as a fraction of nanoseconds, divided and rounded up only when asked for.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    // In halves, because a `u128` would pad every decision to its alignment.
    low: u64,
    high: u64,
    denominator: u64,
}

impl Span {
    pub(crate) const ZERO: Self = Self::ratio(0, 1);

    #[inline]
    pub(crate) const fn ratio(numerator: u128, denominator: u64) -> Self {
        Self {
            low: numerator as u64,
            high: (numerator >> 64) as u64,
            denominator,
        }
    }

    #[inline]
    pub(crate) fn from_nanos(nanos: impl Into<u128>) -> Self {
        Self::ratio(nanos.into(), 1)
    }

    #[inline]
    fn numerator(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    /// Whole nanoseconds. Only a queue of centuries reaches `u64::MAX`, which then stands for more.
    #[inline]
    pub(crate) fn nanos(self) -> u64 {
        if self.high == 0 {
            return self.low.div_ceil(self.denominator);
        }
        let nanos = self.numerator().div_ceil(self.denominator.into());
        nanos.try_into().unwrap_or(u64::MAX)
    }

    #[inline]
    pub(crate) fn duration(self) -> Duration {
        Duration::from_nanos(self.nanos())
    }

    /// 4 µs, which is more than a CPU can read its counter early.
    pub(crate) const BRIEF_NANOS: u64 = 1 << 12;

    #[inline]
    pub(crate) fn is_brief(self) -> bool {
        self.numerator() / u128::from(Self::BRIEF_NANOS) < u128::from(self.denominator)
    }

    /// Whether this is the longer span, by cross-multiplying in 192 bits.
    #[inline(always)]
    pub(crate) fn exceeds(self, other: Self) -> bool {
        let times = |span: Self, factor: u64| {
            let low = u128::from(span.low) * u128::from(factor);
            let high = u128::from(span.high) * u128::from(factor) + (low >> 64);
            (high, low as u64)
        };
        let (own, other) = (
            times(self, other.denominator),
            times(other, self.denominator),
        );
        own.0 + u128::from(own.1 > other.1) > other.0
    }

    /// The longer span. It has no branch, so it costs nothing to a caller who does not read it.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        let is_longer = other.exceeds(self);
        let pick = |own, other| select_unpredictable(is_longer, other, own);
        Self {
            low: pick(self.low, other.low),
            high: pick(self.high, other.high),
            denominator: pick(self.denominator, other.denominator),
        }
    }
}

/// The tokens were taken.
#[derive(Clone, Copy)]
pub struct Granted {
    pub(crate) remaining: u64,
    pub(crate) reset: Span,
}

impl Granted {
    /// What no limit restricts: the start of a fold with [`Granted::and`].
    pub(crate) const UNLIMITED: Self = Self {
        remaining: u64::MAX,
        reset: Span::ZERO,
    };

    /// The whole tokens left after this call; under several limits, the fewest.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until every limit is full again, if nothing more is taken. Rounded up.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.reset.duration()
    }

    /// The tighter of two limits, in each respect.
    #[inline(always)]
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            remaining: self.remaining.min(other.remaining),
            reset: self.reset.max(other.reset),
        }
    }
}

/// Why a request was [`Denied`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The tokens are not there yet, or earlier waiters are due to get them.
    Exhausted,
    /// The cost, with a background call's reserve, is above the burst, so no wait would help.
    NeverFits,
    /// The quota's `queue` has no room for this cost.
    QueueFull,
    /// The tokens cannot come within the longest wait that the caller gave.
    WaitTooLong,
    /// A block is in force, set by `block` or by the quota's `block` setting.
    Blocked,
    /// The plan given to `with_quota` is out of range. [`Quota::validate`](crate::Quota::validate)
    /// says why.
    InvalidQuota,
}

/// The tokens were not taken, and nothing was charged.
#[derive(Clone, Copy)]
pub struct Denied {
    pub(crate) wait: Span,
    pub(crate) remaining: u64,
    pub(crate) claim: u32,
    pub(crate) limit: u8,
    pub(crate) reason: Reason,
    /// Whether the wait is under 4 µs. It is worked out apart from `wait`, which few callers read.
    pub(crate) is_brief: bool,
}

impl Denied {
    /// A denial by a quota's first limit. `None` is a cost that never fits.
    #[inline]
    pub(crate) fn new(wait: Option<Span>, remaining: u64) -> Self {
        Self {
            wait: wait.unwrap_or(Span::ZERO),
            remaining,
            claim: 0,
            limit: 0,
            reason: wait.map_or(Reason::NeverFits, |_| Reason::Exhausted),
            is_brief: wait.is_some_and(Span::is_brief),
        }
    }

    /// How long until the same call passes, if nothing else is taken meanwhile. Rounded up.
    ///
    /// `None` means that no wait would help. After [`Reason::QueueFull`] it is the time until
    /// the queue has room.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (!self.is_permanent()).then(|| self.wait.duration())
    }

    /// Whether no wait would help.
    #[inline]
    fn is_permanent(&self) -> bool {
        matches!(self.reason, Reason::NeverFits | Reason::InvalidQuota)
    }

    /// The whole tokens that were there to take; under several limits, the fewest.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// Why the request was denied.
    #[inline]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The limit with the longest wait, as an index into [`Quota::limits`](crate::Quota::limits).
    ///
    /// ```
    /// # use penstock::{Limiter, Quota};
    /// let quota: Quota = "10/s and 3/h".parse()?;
    /// let limiter = Limiter::new(quota.clone())?;
    /// limiter.try_acquire(3)?;
    /// let denied = limiter.try_acquire(1).unwrap_err();
    /// assert_eq!(quota.limits()[denied.limit_index()].to_string(), "3/h");
    /// # Ok::<(), Box<dyn core::error::Error>>(())
    /// ```
    #[inline]
    pub fn limit_index(&self) -> usize {
        self.limit.into()
    }

    /// The claim with the longest wait, as an index into the claims given to
    /// [`try_acquire_all`](crate::try_acquire_all). It is 0 after any other call.
    #[inline]
    pub fn claim_index(&self) -> usize {
        self.claim as usize
    }

    /// Whether the same call would pass after a wait in line.
    #[inline]
    pub(crate) fn is_early(&self) -> bool {
        matches!(self.reason, Reason::Exhausted | Reason::Blocked)
    }

    /// The denial with the longer wait; on a tie, this one.
    #[inline(always)]
    pub(crate) fn and(self, other: Self) -> Self {
        let longer =
            !self.is_permanent() && (other.is_permanent() || other.wait.exceeds(self.wait));
        Self {
            remaining: self.remaining.min(other.remaining),
            ..if longer { other } else { self }
        }
    }
}

impl PartialEq for Granted {
    fn eq(&self, other: &Self) -> bool {
        (self.remaining, self.reset_after()) == (other.remaining, other.reset_after())
    }
}

impl Eq for Granted {}

impl PartialEq for Denied {
    fn eq(&self, other: &Self) -> bool {
        let parts = |d: &Self| (d.reason, d.retry_after(), d.remaining, d.limit, d.claim);
        parts(self) == parts(other)
    }
}

impl Eq for Denied {}

impl fmt::Debug for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Granted")
            .field("remaining", &self.remaining)
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied")
            .field("reason", &self.reason)
            .field("retry_after", &self.retry_after())
            .field("remaining", &self.remaining)
            .field("limit_index", &self.limit)
            .field("claim_index", &self.claim)
            .finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.reason {
            Reason::Exhausted => "rate limit reached",
            Reason::NeverFits => "the cost is above the burst and can never fit",
            Reason::QueueFull => "the rate limiter's queue is full",
            Reason::WaitTooLong => "the tokens cannot come within the longest wait",
            Reason::Blocked => "blocked",
            Reason::InvalidQuota => "the quota is not valid; `Quota::validate` says why",
        })?;
        match self.retry_after() {
            Some(wait) => write!(f, "; retry after {wait:?}"),
            None => Ok(()),
        }
    }
}

impl core::error::Error for Denied {}
