//! One limit of a quota, and the ranges in which it is exact.

use std::fmt;
use std::time::Duration;

use crate::model::error::{Error, ErrorKind};

pub(super) const SECOND: u128 = 1_000_000_000;
pub(super) const DAY: u128 = 86_400 * SECOND;

/// The longest period, time to fill, and time to pay off debt: ten years, leap days included.
const MAX_NANOS: u128 = 3_653 * DAY;
/// The largest burst or debt. Under 2^60, which is what the word holds.
const MAX_TOKENS: u128 = 1_000_000_000_000_000_000;
const MAX_PER_SECOND: u128 = 12_500_000_000;

/// A limit's algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A token bucket, refilled continuously. The default.
    Bucket,
    /// A token bucket with a burst of 1, so that calls are evenly spaced; waiting callers queue.
    Leaky,
    /// A token bucket that gains its whole count at each multiple of the period.
    Stepped,
    /// Windows that start at each multiple of the period, each with the whole count.
    Fixed,
    /// Admits while the current window, plus the unexpired share of the one before, is within
    /// the count. An estimate of [`Log`](Self::Log) in constant memory.
    Sliding,
    /// Strictly never more than the count in any period. Remembers each call that it admits.
    Log,
}

/// One limit of a [`Quota`](crate::Quota). Its [`Display`](fmt::Display) is its quota text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub(super) count: u64,
    pub(super) period: Duration,
    pub(super) burst: u64,
    pub(super) queue: Option<u64>,
    pub(super) kind: Kind,
    pub(super) aligned: bool,
}

impl Limit {
    pub(super) fn new(count: u64, period: Duration) -> Self {
        Self {
            count,
            period,
            burst: count,
            queue: None,
            kind: Kind::Bucket,
            aligned: false,
        }
    }

    /// The tokens gained in each period.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The time in which the count is gained.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// The most tokens held, and so the largest cost that fits.
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// The most tokens that may be waited for, if bounded.
    pub fn queue(&self) -> Option<u64> {
        self.queue
    }

    /// The algorithm.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether steps or windows follow the wall clock.
    pub fn is_aligned(&self) -> bool {
        self.aligned
    }

    /// The deepest debt, in tokens: ten years of refill, and at most 10^18.
    pub fn max_debt(&self) -> u64 {
        let refill = u128::from(self.count) * MAX_NANOS / self.period.as_nanos().max(1);
        refill.min(MAX_TOKENS) as u64
    }

    /// The period of a limit that passed [`Limit::validate`].
    pub(crate) fn period_nanos(&self) -> u64 {
        self.period.as_nanos() as u64
    }

    /// The algorithm behind the name: a leaky bucket is a token bucket.
    pub(crate) fn family(&self) -> Kind {
        match self.kind {
            Kind::Leaky => Kind::Bucket,
            kind => kind,
        }
    }

    pub(super) fn set_kind(&mut self, kind: Kind) {
        let burst_was_default = self.burst == self.default_burst();
        self.kind = kind;
        if burst_was_default {
            self.burst = self.default_burst();
        }
    }

    fn default_burst(&self) -> u64 {
        match self.kind {
            Kind::Leaky => 1,
            _ => self.count,
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let range = |what: &str, value: &dyn fmt::Display, valid: String| {
            let what = format!("in `{self}`, the {what}");
            Err(Error::out_of_range(what, value, valid))
        };
        let conflict = |why| {
            Err(Error::new(
                ErrorKind::Conflict,
                format!("in `{self}`, {why}"),
            ))
        };
        let (count, period) = (u128::from(self.count), self.period.as_nanos());

        if !(1..=MAX_NANOS).contains(&period) {
            let valid = format!("1ns to {} (10 years)", Period(MAX_NANOS));
            return range("period", &Period(period), valid);
        }
        let max_count = (MAX_PER_SECOND * period / SECOND).min(MAX_TOKENS);
        if !(1..=max_count).contains(&count) {
            let valid = format!("1 to {max_count} (at most {MAX_PER_SECOND} a second)");
            return range("count", &count, valid);
        }
        let max_burst = u128::from(self.max_debt());
        if !(1..=max_burst).contains(&self.burst.into()) {
            let valid = format!("1 to {max_burst} (what 10 years refill, and at most 10^18)");
            return range("burst", &self.burst, valid);
        }
        if self.burst != self.default_burst() && !matches!(self.kind, Kind::Bucket | Kind::Stepped)
        {
            return conflict("`burst` does not apply: only token and stepped buckets take one");
        }
        if self.aligned && !matches!(self.kind, Kind::Stepped | Kind::Fixed | Kind::Sliding) {
            return conflict("`aligned` does not apply: it needs `stepped`, `fixed` or `sliding`");
        }
        Ok(())
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = Period(self.period.as_nanos()).to_string();
        let bare_unit = period
            .strip_prefix('1')
            .filter(|unit| unit.starts_with(char::is_alphabetic));
        write!(f, "{}/{}", self.count, bare_unit.unwrap_or(&period))?;
        f.write_str(match self.kind {
            Kind::Bucket => "",
            Kind::Leaky => " leaky",
            Kind::Stepped => " stepped",
            Kind::Fixed => " fixed",
            Kind::Sliding => " sliding",
            Kind::Log => " log",
        })?;
        if self.aligned {
            f.write_str(" aligned")?;
        }
        if self.burst != self.default_burst() {
            write!(f, " burst {}", self.burst)?;
        }
        match self.queue {
            Some(queue) => write!(f, " queue {queue}"),
            None => Ok(()),
        }
    }
}

/// Nanoseconds, written in the largest unit that divides them.
struct Period(u128);

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            (DAY, if self.0 == DAY { "day" } else { "days" }),
            (3_600 * SECOND, "h"),
            (60 * SECOND, "min"),
            (SECOND, "s"),
            (1_000_000, "ms"),
            (1_000, "us"),
            (1, "ns"),
        ];
        let divides = |&(size, _): &(u128, _)| self.0 >= size && self.0.is_multiple_of(size);
        let (size, name) = units.into_iter().find(divides).unwrap_or((SECOND, "s"));
        write!(f, "{}{name}", self.0 / size)
    }
}
