//! The boundaries that stepped, fixed and sliding limits follow.

use crate::model::quota::{Calendar, Limit};

/// How far before a limit is compiled a state can be dated, in nanoseconds: an hour.
const LOOKBACK: u64 = 3_600_000_000_000;

/// Consecutive windows, numbered from shortly before the limit was compiled. That keeps Unix time
/// within a word.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    period: u64,
    /// Added to a time, it puts the boundaries on multiples of the period.
    shift: u64,
    /// Where window 0 starts, after the shift. With a calendar, that window's number in it.
    origin: u64,
    calendar: Option<Calendar>,
}

/// Where a moment falls.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(super) number: u64,
    /// The nanoseconds until that window ends.
    pub(super) left: u64,
}

impl Windows {
    /// Windows for `limit` from `now` on. Unless it is aligned, they count from the time `start`.
    pub(crate) fn new(limit: &Limit, now: u64, start: i64) -> Self {
        let (period, calendar) = (limit.period_nanos(), limit.calendar());
        let start = match limit.is_aligned() {
            true => limit.phase_nanos() as i64,
            false => start,
        };
        let shift = (-start).rem_euclid(period as i64) as u64;
        let now = now.saturating_sub(LOOKBACK);
        let shifted = now.saturating_add(shift);
        Self {
            period,
            shift,
            origin: calendar.map_or(shifted - shifted % period, |days| days.locate(now).0),
            calendar,
        }
    }

    /// The nominal length of a window.
    pub(super) fn period(&self) -> u64 {
        self.period
    }

    #[inline(always)]
    pub(super) fn locate(&self, now: u64) -> Position {
        if let Some(calendar) = self.calendar {
            let (number, left) = calendar.locate(now);
            let number = number.saturating_sub(self.origin);
            return Position { number, left };
        }
        let elapsed = now.saturating_add(self.shift).saturating_sub(self.origin);
        Position {
            number: elapsed / self.period,
            left: self.period - elapsed % self.period,
        }
    }

    /// The length of `count` windows, from the start of the one numbered `first`.
    #[inline(always)]
    pub(super) fn length(&self, first: u64, count: u64) -> u128 {
        let Some(calendar) = self.calendar else {
            return u128::from(count) * u128::from(self.period);
        };
        let first = first.saturating_add(self.origin);
        let (start, end) = (
            calendar.start(first),
            calendar.start(first.saturating_add(count)),
        );
        // At the end of time the calendar stands still, and no window may be empty.
        end.saturating_sub(start).max(count).into()
    }
}
