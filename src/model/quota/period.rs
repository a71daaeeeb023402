//! Lengths of time: their units, their range and how they are written.

use core::fmt;
use core::time::Duration;

pub(super) const SECOND: u64 = 1_000_000_000;
pub(super) const MINUTE: u64 = 60 * SECOND;
pub(super) const HOUR: u64 = 60 * MINUTE;
pub(super) const DAY: u64 = 24 * HOUR;
pub(super) const WEEK: u64 = 7 * DAY;
/// The mean month of the Gregorian calendar.
pub(super) const MONTH: u64 = 2_629_746 * SECOND;

/// The longest period, block, time to fill, and time to pay off debt: ten years, leap days included.
pub(super) const MAX_NANOS: u64 = 3_653 * DAY;
pub(super) const RANGE: &str = "1ns to 3653days (10 years)";

/// A duration in nanoseconds. One that does not fit is far out of range, and stays so.
#[inline]
pub(super) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// How long after the Unix epoch, a Thursday, the first aligned window of this period starts.
#[inline]
pub(super) fn phase(period: u64) -> u64 {
    if period.is_multiple_of(WEEK) {
        4 * DAY
    } else {
        0
    }
}

/// Nanoseconds, written in the largest unit that divides them.
pub(super) struct Period(pub(super) u128);

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            (DAY, if self.0 == DAY.into() { "day" } else { "days" }),
            (HOUR, "h"),
            (MINUTE, "min"),
            (SECOND, "s"),
            (1_000_000, "ms"),
            (1_000, "us"),
            (1, "ns"),
        ];
        let divides = |&(size, _): &(u64, _)| self.0 > 0 && self.0.is_multiple_of(size.into());
        let (size, name) = units.into_iter().find(divides).unwrap_or((SECOND, "s"));
        write!(f, "{}{name}", self.0 / u128::from(size))
    }
}
