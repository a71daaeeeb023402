//! Windows of whole months, which start at midnight on a chosen day.

use alloc::boxed::Box;

use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::model::quota::period::{MONTH, SECOND};

/// Window 1 starts in January 1970, so that window 0 can hold the days before its billing day.
pub(super) struct Months {
    months: u64,
    day: i8,
    zone: TimeZone,
    /// 2^64 over the mean length of a window.
    reciprocal: u64,
    /// When each window starts, in Unix seconds, for as long as they fit: until 2106.
    starts: Box<[u32]>,
}

impl Months {
    pub(super) fn new(months: u8, day: u8, zone: TimeZone) -> Self {
        let mut table = Self {
            months: months.into(),
            day: day as i8,
            zone,
            reciprocal: u64::MAX / (u64::from(months) * MONTH),
            starts: Box::default(),
        };
        let seconds = |number| u32::try_from(table.work_out_start(number) / SECOND).ok();
        table.starts = (0..).map_while(seconds).collect();
        table
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.starts)
    }

    #[inline(always)]
    pub(super) fn locate(&self, unix: u64) -> (u64, u64) {
        // By the mean length this is the window before; months stray from it by a few days.
        let mut number = ((u128::from(unix) * u128::from(self.reciprocal)) >> 64) as u64;
        number = number.saturating_sub(1);
        loop {
            let end = self.start(number + 1);
            if unix < end || end == u64::MAX {
                return (number, (end - unix).max(1));
            }
            number += 1;
        }
    }

    #[inline(always)]
    pub(super) fn start(&self, number: u64) -> u64 {
        match usize::try_from(number)
            .ok()
            .and_then(|at| self.starts.get(at))
        {
            Some(&seconds) => u64::from(seconds) * SECOND,
            None => self.work_out_start(number),
        }
    }

    #[cold]
    fn work_out_start(&self, number: u64) -> u64 {
        let Some(months) = number.checked_sub(1).map(|n| n.saturating_mul(self.months)) else {
            return 0;
        };
        let start = || {
            let year = i16::try_from(1970 + months / 12).ok()?;
            let first = Date::new(year, (months % 12 + 1) as i8, 1).ok()?;
            let day = Date::new(year, first.month(), self.day.min(first.days_in_month())).ok()?;
            let midnight = self.zone.to_timestamp(day.at(0, 0, 0, 0)).ok()?;
            (midnight.as_second().max(0) as u64).checked_mul(SECOND)
        };
        start().unwrap_or(u64::MAX)
    }
}
