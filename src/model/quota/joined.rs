//! A quota: the limits that a call must pass, and the methods that build one.

use alloc::string::ToString;
use alloc::vec::Vec;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::time::Duration;

use smallvec::SmallVec;

use super::calendar::Zone;
use super::limit::{Kind, Limit};
use super::number::Number;
use super::{parse, period};
use crate::model::error::Error;

/// The most limits that one quota can join.
pub(crate) const MAX_LIMITS: usize = 8;

/// One limit, or several that must all admit a call.
///
/// Write it in code or parse it from text; [`Display`](fmt::Display) gives text that parses back.
/// Its values are checked when a limiter is built.
///
/// ```
/// use penstock::Quota;
///
/// let quota = Quota::per_second(10).burst(100).and(Quota::per_day(50_000).fixed().aligned());
/// assert_eq!(quota, "10/s burst 100 and 50000/day fixed aligned".parse()?);
/// assert_eq!("100 per Minute".parse::<Quota>()?.to_string(), "100/min");
/// # Ok::<(), penstock::Error>(())
/// ```
///
/// The text is `COUNT/PERIOD [KIND] [aligned [ZONE] [day N]] [burst N] [queue N] [block TIME]`, with
/// limits joined by `and`, or `unlimited`. The methods that modify a limit apply to the last one.
#[derive(PartialEq, Eq)]
#[must_use]
pub struct Quota {
    /// None under `unlimited`.
    limits: SmallVec<[Limit; 2]>,
}

impl Quota {
    /// A token bucket that gains `count` tokens evenly over each `period`, and holds `count`.
    /// A count of 0 denies every call.
    #[inline]
    pub fn new(count: u64, period: Duration) -> Self {
        Limit::new(count, period::nanos(period)).into()
    }

    /// A token bucket for a rate that is held as a float, such as 3.125 in each `period`. Its burst is
    /// the rate's whole part, or 1.
    ///
    /// The rate becomes a whole count over a longer period. If it has too many digits for that, it
    /// becomes the simplest rate that is within a nanosecond a token and a part in 10^12.
    ///
    /// ```
    /// # use {penstock::Quota, std::time::Duration};
    /// let second = Duration::from_secs(1);
    /// assert_eq!(Quota::from_rate(3.125, second)?.to_string(), "25/8s burst 3");
    /// assert_eq!(Quota::from_rate(1.0 / 1.3, second)?.to_string(), "1/1300ms");
    /// # Ok::<(), penstock::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the rate is negative or not finite, or the quota would be out of range.
    pub fn from_rate(rate: f64, period: Duration) -> Result<Self, Error> {
        let limit = || {
            // The shortest digits that give the float back are the ones that its author wrote.
            let digits =
                (rate >= 0.0 && rate.is_finite()).then(|| alloc::format!("{:e}", rate.abs()))?;
            let count = Number::parse(&digits).ok()?;
            let mut limit = parse::rate(count, period::nanos(period))?;
            if count.whole().is_none() {
                limit.burst = count.default_burst();
            }
            Some(limit)
        };
        let what = format_args!("the rate in {period:?}").to_string();
        let valid = "0, or from one in 10 years to 12.5 billion a second";
        let refusal = || Error::out_of_range(what, format_args!("{rate:?}"), valid);
        let quota = Self::from(limit().ok_or_else(refusal)?);
        quota.validate().map(|()| quota)
    }

    /// No limit at all: every call passes.
    #[inline]
    pub fn unlimited() -> Self {
        Self::from_limits([])
    }

    /// A token bucket of `count` a second.
    #[inline]
    pub fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// A token bucket of `count` a minute.
    #[inline]
    pub fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// A token bucket of `count` an hour.
    #[inline]
    pub fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3_600))
    }

    /// A token bucket of `count` in 24 hours.
    #[inline]
    pub fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(86_400))
    }

    /// A fixed window of `count` in each calendar month: `COUNT/month fixed aligned`.
    /// It is valid only with the feature `calendar`.
    pub fn per_month(count: u64) -> Self {
        Self::per_months(count, 1)
    }

    /// A fixed window of `count` in each run of 1 to 120 calendar months, counted from January 1970:
    /// 3 gives quarters, and 12 years. It is valid only with the feature `calendar`.
    pub fn per_months(count: u64, months: u8) -> Self {
        let window = Self::per_day(count).fixed().aligned();
        window.modify(|limit| limit.set_months(months))
    }

    /// Sets how many tokens a token bucket or a stepped bucket holds. The default is its count.
    #[inline]
    pub fn burst(self, tokens: u64) -> Self {
        self.modify(|limit| limit.burst = tokens)
    }

    /// Makes it a [stepped bucket](Kind::Stepped).
    pub fn stepped(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Stepped))
    }

    /// Makes it a [leaky bucket](Kind::Leaky). Give it a [`queue`](Self::queue).
    pub fn leaky(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Leaky))
    }

    /// Makes it a [fixed window](Kind::Fixed).
    pub fn fixed(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Fixed))
    }

    /// Makes it a [sliding counter](Kind::Sliding).
    pub fn sliding(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Sliding))
    }

    /// Makes it a [sliding log](Kind::Log).
    pub fn log(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Log))
    }

    /// Counts steps or windows from the Unix epoch on the wall clock, not from when the limiter
    /// is built. Days start at midnight UTC, and weeks on Monday. For stepped, fixed and sliding limits.
    ///
    /// The limiter reads the wall clock again every 100 ms, so drift and time spent suspended do not
    /// add up. If that clock steps back, keys that have spent their tokens wait for it to catch up. If
    /// it steps forward, waiters still sleep for the time that they were given.
    pub fn aligned(self) -> Self {
        self.modify(|limit| limit.aligned = true)
    }

    /// Like [`aligned`](Self::aligned), on the clocks of a time zone, daylight saving included.
    /// The zone is an IANA name such as `America/Los_Angeles`, or an offset such as `UTC+05:30`.
    ///
    /// If the clocks jump over the start of a window, it starts with the jump. If they show a start
    /// twice, it counts once, unless the period is no longer than the time that is repeated: `100/h`
    /// gives 100 in each real hour.
    ///
    /// A zone's rules are read from the system's database when it is first named, and kept until the
    /// process ends. So is a table for each combination of period, zone and billing day, of about 7 KB
    /// for months and 20 KB otherwise. Once those take 128 MiB, a quota that needs another is refused.
    ///
    /// # Errors
    /// If the zone is unknown, or is not `UTC` and the feature `calendar` is off.
    pub fn aligned_in(self, zone: &str) -> Result<Self, Error> {
        let zone = Zone::named(zone.trim())?;
        Ok(self.aligned().modify(|limit| limit.zone = zone))
    }

    /// Starts each month on this day, 1 to 31, or on the last day of a month that is too short.
    pub fn billing_day(self, day: u8) -> Self {
        self.modify(|limit| limit.day = day)
    }

    /// Blocks a key for this long, up to 10 years, once the limit denies it. Calls during the block
    /// do not lengthen it.
    ///
    /// If several limits deny a call, the longest of their blocks starts. None is started by a call
    /// that waits, by a background call, or by a cost that can never fit.
    pub fn block(self, duration: Duration) -> Self {
        self.modify(|limit| limit.set_block(period::nanos(duration)))
    }

    /// Bounds the tokens that may be waited for at once, per key. Callers past it are denied.
    ///
    /// Limits that are joined share one queue, of the smallest size given.
    pub fn queue(self, tokens: u64) -> Self {
        self.modify(|limit| limit.set_queue(tokens))
    }

    /// Joins two quotas: a call passes all their limits, or is charged to none.
    pub fn and(mut self, other: Self) -> Self {
        self.limits.extend(other.limits);
        self
    }

    /// The limits, in the order written. There are none under `unlimited`.
    #[inline]
    pub fn limits(&self) -> &[Limit] {
        &self.limits
    }

    #[inline]
    pub(crate) fn from_limits(limits: impl IntoIterator<Item = Limit>) -> Self {
        let limits = limits.into_iter().collect();
        Self { limits }
    }

    #[inline]
    fn modify(mut self, change: impl FnOnce(&mut Limit)) -> Self {
        self.limits.last_mut().map(change);
        self
    }

    /// The bound on waiting tokens, if any limit gives one.
    #[cfg(feature = "redis")]
    pub(crate) fn queue_size(&self) -> Option<u64> {
        self.limits.iter().filter_map(Limit::queue).min()
    }

    /// Whether any limit follows the wall clock.
    pub(crate) fn is_aligned(&self) -> bool {
        self.limits.iter().any(Limit::is_aligned)
    }

    /// Checks the values, as building a limiter does. Call it where plans are read, to refuse a bad
    /// one before a request meets it.
    ///
    /// # Errors
    /// If a value is out of range or two settings do not go together. The message names them.
    #[inline]
    pub fn validate(&self) -> Result<(), Error> {
        self.check_size()?;
        self.limits.iter().try_for_each(Limit::validate)
    }

    #[inline]
    pub(super) fn check_size(&self) -> Result<(), Error> {
        if self.limits.len() > MAX_LIMITS {
            let valid = alloc::format!("1 to {MAX_LIMITS}");
            let what = "the number of limits";
            return Err(Error::out_of_range(what, self.limits.len(), valid));
        }
        Ok(())
    }
}

impl Clone for Quota {
    #[inline]
    fn clone(&self) -> Self {
        let limits = SmallVec::from_slice(&self.limits);
        Self { limits }
    }
}

impl Hash for Quota {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        Limit::hash_slice(&self.limits, state);
    }
}

impl From<Limit> for Quota {
    #[inline]
    fn from(limit: Limit) -> Self {
        let limits = SmallVec::from_buf_and_len([limit; 2], 1);
        Self { limits }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.limits.is_empty() {
            return f.pad("unlimited");
        }
        let limits: Vec<_> = self.limits.iter().map(Limit::to_string).collect();
        f.pad(&limits.join(" and "))
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}
