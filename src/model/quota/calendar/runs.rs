//! Windows of a fixed period on a time zone's clocks.
//!
//! Between two changes of the clocks, windows are all one length, so time is stored as runs of
//! equal windows. The last window of a run meets a change, and ends wherever the next run starts.

use alloc::boxed::Box;
use alloc::vec;

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

use crate::model::quota::period::{self, SECOND};

/// The index has an entry for each 2^54 nanoseconds, about seven months.
const INDEX_SHIFT: u32 = 54;

#[derive(Clone, Copy)]
struct Run {
    /// When its first window starts, and that window's number.
    start: u64,
    number: u64,
}

pub(super) struct Runs {
    period: u64,
    /// 2^64 over the period, rounded down.
    reciprocal: u64,
    /// The first starts at 0. The last only marks the end of time.
    runs: Box<[Run]>,
    /// The run in which each stretch of time starts.
    index: Box<[u16; 1 << (u64::BITS - INDEX_SHIFT)]>,
}

impl Runs {
    pub(super) fn new(period: u64, zone: &TimeZone) -> Self {
        let length = i128::from(period);
        let nanos = |offset: Offset| i128::from(offset.seconds()) * i128::from(SECOND);
        // The first instant from `from` on at which clocks at this offset show a window's start.
        let boundary = |from: i128, offset: i128| {
            from + (i128::from(period::phase(period)) - offset - from).rem_euclid(length)
        };

        let mut runs = vec![Run {
            start: 0,
            number: 0,
        }];
        // Ends the last run: its windows start before `until`, and the next one starts at `next`.
        let mut end_run = |until: i128, next: i128| {
            let (last, next) = (runs[runs.len() - 1], next.min(u64::MAX.into()) as u64);
            if next > last.start {
                let span = (until.min(next.into()) - i128::from(last.start)).max(1) as u64;
                let number = last.number + span.div_ceil(period);
                runs.push(Run {
                    start: next,
                    number,
                });
            }
        };

        let mut before = nanos(zone.to_offset(Timestamp::UNIX_EPOCH));
        end_run(0, boundary(0, before));
        for change in zone.following(Timestamp::UNIX_EPOCH) {
            let (at, after) = (change.timestamp().as_nanosecond(), nanos(change.offset()));
            if at >= u64::MAX.into() {
                break;
            }
            if boundary(at, before) - at < after - before {
                // The clocks jump over a window's start, so it starts with the jump.
                end_run(at, at);
            }
            // A start that the clocks show twice counts once, unless whole windows are repeated.
            let repeated = Some(before - after).filter(|back| (0..length).contains(back));
            let next = boundary(at + repeated.unwrap_or(0), after);
            end_run(at, next);
            before = after;
        }
        end_run(u64::MAX.into(), u64::MAX.into());

        let index = core::array::from_fn(|stretch| {
            let time = (stretch as u64) << INDEX_SHIFT;
            let run = runs.partition_point(|run| run.start <= time) - 1;
            // Too low an entry only lengthens the search from it.
            run.try_into().unwrap_or(u16::MAX)
        });
        Self {
            period,
            reciprocal: u64::MAX / period,
            runs: runs.into(),
            index: Box::new(index),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.runs) + size_of_val(&*self.index)
    }

    #[inline(always)]
    pub(super) fn locate(&self, unix: u64) -> (u64, u64) {
        let unix = unix.min(u64::MAX - 1);
        let mut at = usize::from(self.index[(unix >> INDEX_SHIFT) as usize]);
        while self.runs[at + 1].start <= unix {
            at += 1;
        }
        let (run, next) = (self.runs[at], self.runs[at + 1]);

        // A division by the period. The product is the quotient, or one short of it.
        let elapsed = unix - run.start;
        let mut windows = ((u128::from(elapsed) * u128::from(self.reciprocal)) >> 64) as u64;
        let mut into = elapsed - windows * self.period;
        if into >= self.period {
            (windows, into) = (windows + 1, into - self.period);
        }
        if windows < next.number - 1 - run.number {
            (run.number + windows, self.period - into)
        } else {
            (next.number - 1, next.start - unix)
        }
    }

    pub(super) fn start(&self, number: u64) -> u64 {
        let run = self.runs[self.runs.partition_point(|run| run.number <= number) - 1];
        run.start
            .saturating_add((number - run.number).saturating_mul(self.period))
    }
}
