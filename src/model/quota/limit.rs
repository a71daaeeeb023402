//! One limit of a quota, and the ranges in which it is exact.

use alloc::format;
use alloc::string::ToString;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::time::Duration;

use super::calendar::{Calendar, Schedule, Zone};
use super::period::{self, MAX_NANOS, Period, SECOND};
use crate::model::error::{Error, ErrorKind};

/// The largest burst or debt. Under 2^60, which is what the word holds.
const MAX_TOKENS: u64 = 1_000_000_000_000_000_000;
const MAX_PER_SECOND: u64 = 12_500_000_000;

pub(super) const MONTHS_NEED_WINDOWS: &str = "months differ in length; add `fixed aligned` for calendar months, or write days, as in `30days`";

/// A limit's algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A token bucket, refilled continuously. The default.
    Bucket,
    /// A token bucket with a burst of 1, so that calls are spaced by their cost; waiting callers queue.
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub(super) count: u64,
    /// In nanoseconds.
    pub(super) period: u64,
    pub(super) burst: u64,
    /// This and `block` are 0 unless their flags are set. An `Option` would take two words.
    queue: u64,
    block: u64,
    has_queue: bool,
    has_block: bool,
    pub(super) kind: Kind,
    pub(super) aligned: bool,
    /// The period in calendar months, or 0 if it is a fixed length of time.
    pub(super) months: u8,
    /// The day on which a month starts.
    pub(super) day: u8,
    pub(super) zone: Zone,
}

const _: () = assert!(size_of::<Limit>() <= 48);

impl Limit {
    #[inline]
    pub(super) fn new(count: u64, period: u64) -> Self {
        Self {
            count,
            period,
            burst: count,
            queue: 0,
            block: 0,
            has_queue: false,
            has_block: false,
            kind: Kind::Bucket,
            aligned: false,
            months: 0,
            day: 1,
            zone: Zone::UTC,
        }
    }

    /// The tokens gained in each period.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The time in which the count is gained. On the calendar, where windows differ in length, a
    /// day counts as 24 hours and a month as the mean one, 30.436875 days.
    #[inline]
    pub fn period(&self) -> Duration {
        Duration::from_nanos(self.period)
    }

    /// The most tokens held.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// The most tokens that may be waited for, if bounded.
    #[inline]
    pub fn queue(&self) -> Option<u64> {
        self.has_queue.then_some(self.queue)
    }

    /// How long a key is blocked once this limit denies it, if at all.
    #[inline]
    pub fn block(&self) -> Option<Duration> {
        self.has_block.then(|| Duration::from_nanos(self.block))
    }

    /// The algorithm.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether steps or windows follow the wall clock.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.aligned
    }

    /// The deepest debt, in tokens: ten years of refill, and at most 10^18.
    pub fn max_debt(&self) -> u64 {
        let refill = wide(self.count, MAX_NANOS) / u128::from(self.period.max(1));
        refill.min(MAX_TOKENS.into()) as u64
    }

    /// The largest cost that can ever pass. A leaky bucket takes a larger one than it holds, on debt.
    #[inline]
    pub(crate) fn max_cost(&self) -> u64 {
        match self.kind {
            Kind::Leaky => self.max_debt(),
            _ => self.burst,
        }
    }

    /// Whether a `cost` above the burst is within [`Limit::max_cost`]. It does not divide, since a call
    /// for that would make a decision spill its registers.
    #[inline(always)]
    pub(crate) fn can_lend(&self, cost: u64) -> bool {
        self.kind == Kind::Leaky
            && cost <= MAX_TOKENS
            && wide(cost, self.period) <= wide(self.count, MAX_NANOS)
    }

    #[inline]
    pub(crate) fn period_nanos(&self) -> u64 {
        self.period
    }

    /// The length of the block that a denial starts, or 0.
    #[inline]
    pub(crate) fn block_nanos(&self) -> u64 {
        self.block
    }

    /// An aligned limit's windows start at this Unix time plus each multiple of the period, so that
    /// whole weeks start on Monday. It is less than the period, and 0 for a limit that is not
    /// aligned or has a [`calendar`](Self::calendar).
    #[inline]
    pub(crate) fn phase_nanos(&self) -> u64 {
        if self.aligned && self.schedule().is_none() {
            period::phase(self.period)
        } else {
            0
        }
    }

    /// The windows of a valid limit that has months or a time zone. For such a limit this takes a
    /// lock, so keep the result.
    #[inline]
    pub(crate) fn calendar(&self) -> Option<Calendar> {
        Calendar::of(self.schedule()?).ok()
    }

    #[inline]
    fn schedule(&self) -> Option<Schedule> {
        (self.months > 0 || self.zone != Zone::UTC).then_some(Schedule {
            period: self.period,
            months: self.months,
            day: self.day,
            zone: self.zone,
        })
    }

    /// The algorithm behind the name: a leaky bucket is a token bucket.
    #[inline]
    pub(crate) fn family(&self) -> Kind {
        match self.kind {
            Kind::Leaky => Kind::Bucket,
            kind => kind,
        }
    }

    /// Whether one limit's state means the same under the other: they differ at most in their
    /// queue, their block and the name `leaky`.
    #[inline]
    pub(crate) fn same_state(&self, other: &Self) -> bool {
        (self.count, self.burst) == (other.count, other.burst) && self.is_like(other)
    }

    /// Whether the two have the same kind and period, and windows that start together.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.has_kind_and_period_of(other) && self.schedule() == other.schedule()
    }

    /// Whether the two are [like](Self::is_like) but for a time zone or a billing day.
    pub(crate) fn has_kind_and_period_of(&self, other: &Self) -> bool {
        let parts = |it: &Self| (it.family(), it.period, it.aligned);
        parts(self) == parts(other)
    }

    /// The time in which its rate gives its burst.
    pub(crate) fn refill_nanos(&self) -> u64 {
        match self.count {
            0 => 0,
            count if count == self.burst => self.period,
            count => wide(self.burst, self.period).div_ceil(count.into()) as u64,
        }
    }

    pub(super) fn set_kind(&mut self, kind: Kind) {
        let burst_was_default = self.burst == self.default_burst();
        self.kind = kind;
        if burst_was_default {
            self.burst = self.default_burst();
        }
    }

    pub(super) fn set_queue(&mut self, tokens: u64) {
        (self.queue, self.has_queue) = (tokens, true);
    }

    pub(super) fn set_block(&mut self, nanos: u64) {
        (self.block, self.has_block) = (nanos, true);
    }

    pub(super) fn set_months(&mut self, months: u8) {
        (self.months, self.period) = (months, u64::from(months) * period::MONTH);
    }

    #[inline]
    fn default_burst(&self) -> u64 {
        match self.kind {
            Kind::Leaky => self.count.min(1),
            _ => self.count,
        }
    }

    #[inline]
    pub(super) fn validate(&self) -> Result<(), Error> {
        if let Some(fault) = self.fault() {
            return Err(self.explain(fault));
        }
        match self.schedule() {
            Some(schedule) => self.validate_calendar(schedule),
            None => Ok(()),
        }
    }

    /// The first thing that is wrong. Every limiter that is built asks, so this does not divide.
    #[inline]
    fn fault(&self) -> Option<Fault> {
        let Self {
            count,
            period,
            burst,
            kind,
            ..
        } = *self;
        Some(if !(1..=MAX_NANOS).contains(&period) {
            Fault::Period
        } else if count > MAX_TOKENS || wide(count, SECOND) > wide(MAX_PER_SECOND, period) {
            Fault::Count
        } else if !(count.min(1)..=MAX_TOKENS).contains(&burst)
            || wide(burst, period) > wide(count, MAX_NANOS)
        {
            Fault::Burst
        } else if self.has_block && !(1..=MAX_NANOS).contains(&self.block) {
            Fault::Block
        } else if !(1..=31).contains(&self.day) {
            Fault::Day
        } else if burst != self.default_burst() && !matches!(kind, Kind::Bucket | Kind::Stepped) {
            Fault::Conflict("`burst` does not apply: only token and stepped buckets take one")
        } else if self.aligned && !matches!(kind, Kind::Stepped | Kind::Fixed | Kind::Sliding) {
            Fault::Conflict("`aligned` does not apply: it needs `stepped`, `fixed` or `sliding`")
        } else if self.months > 0 && !self.aligned {
            Fault::Conflict(MONTHS_NEED_WINDOWS)
        } else if self.months == 0 && self.day != 1 {
            Fault::Conflict("a billing day does not apply: it needs a period of months")
        } else {
            return None;
        })
    }

    #[cold]
    fn explain(&self, fault: Fault) -> Error {
        let range = |what: &str, value: &dyn fmt::Display, valid: &str| {
            Error::out_of_range(format_args!("in `{self}`, the {what}"), value, valid)
        };
        let time = |what, nanos: u64| match nanos {
            u64::MAX => range(what, &"over 584 years", period::RANGE),
            _ => range(what, &Period(nanos.into()), period::RANGE),
        };
        match fault {
            Fault::Period if self.months > 0 => range("number of months", &self.months, "1 to 120"),
            Fault::Period => time("period", self.period),
            Fault::Block => time("block", self.block),
            Fault::Count => {
                let most = wide(MAX_PER_SECOND, self.period) / u128::from(SECOND);
                let most = most.min(MAX_TOKENS.into());
                let valid = format!("0 to {most} (at most {MAX_PER_SECOND} a second)");
                range("count", &self.count, &valid)
            }
            Fault::Burst => {
                let (least, most) = (self.count.min(1), self.max_debt());
                let valid = format!("{least} to {most} (what 10 years refill, and at most 10^18)");
                range("burst", &self.burst, &valid)
            }
            Fault::Day => range("billing day", &self.day, "1 to 31"),
            Fault::Conflict(why) => Error::new(ErrorKind::Conflict, format!("in `{self}`, {why}")),
        }
    }

    #[cold]
    fn validate_calendar(&self, schedule: Schedule) -> Result<(), Error> {
        match Calendar::of(schedule) {
            Ok(_) => Ok(()),
            Err(error) => Err(Error::new(error.kind(), format!("in `{self}`, {error}"))),
        }
    }
}

#[derive(Clone, Copy)]
enum Fault {
    Period,
    Count,
    Burst,
    Block,
    Day,
    Conflict(&'static str),
}

#[inline]
fn wide(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

impl Hash for Limit {
    /// Plans are looked up by their quota on each call, so the rarer settings share a word.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let join = |high: u64, low: u64| u128::from(high) << 64 | u128::from(low);
        let small = [self.kind as u8, self.aligned.into(), self.months, self.day];
        let small = u64::from(u32::from_le_bytes(small)) << 16 | u64::from(self.zone.number());
        let rare = small ^ self.queue.rotate_left(48) ^ self.block.rotate_left(24);
        state.write_u128(join(self.count, self.period));
        state.write_u128(join(self.burst, rare));
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = match self.months {
            0 => Period(self.period.into()).to_string(),
            1 => "month".to_string(),
            months => format!("{months}months"),
        };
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
        if self.zone != Zone::UTC {
            write!(f, " {}", self.zone.name())?;
        }
        if self.day != 1 {
            write!(f, " day {}", self.day)?;
        }
        if self.burst != self.default_burst() {
            write!(f, " burst {}", self.burst)?;
        }
        if self.has_queue {
            write!(f, " queue {}", self.queue)?;
        }
        if self.has_block {
            write!(f, " block {}", Period(self.block.into()))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Limit({self})")
    }
}
