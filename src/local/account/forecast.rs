//! How long a caller behind a queue would wait.
//!
//! A denial assumes that waiters use every token as it arrives, which is so only for a lone token
//! bucket. Otherwise it is a lower bound, and is refined by serving the line on a copy. The queue
//! keeps that copy, and it grows with the line, until a cancellation or an adjustment spoils it.

use super::queue::InLine;
use crate::model::bucket::{Bucket, States, Unpacked};
use crate::model::decision::{Denied, Span};
use crate::model::limits::Limits;
use crate::model::meter::{Meter, State};
use crate::model::rule::Rule;
use crate::model::time::Now;

/// The waiters that one call may replay. Calls that go without a forecast save theirs up.
pub(super) const WAITERS_A_CALL: usize = 64;
/// Copying this many log entries takes about as long as replaying one waiter.
const ENTRIES_A_WAITER: usize = 64;

/// A call that was denied behind a line, with a wait that may be too short.
#[derive(Clone, Copy)]
pub(super) struct Refusal<'a> {
    pub(super) rule: &'a Rule,
    pub(super) now: Now,
    pub(super) cost: u64,
    pub(super) denied: Denied,
}

/// A bucket as it will be once some waiters have been served.
#[derive(Debug)]
pub(super) struct Forecast {
    /// The number of the last of those waiters.
    pub(super) through: u64,
    states: States,
    time: u64,
    /// The limit that they last waited for.
    limit: u8,
}

impl Forecast {
    /// The start of a forecast over `waiters`, if one is of use and within `budget`.
    pub(super) fn new(
        bucket: &Bucket,
        refusal: Refusal<'_>,
        waiters: usize,
        budget: usize,
    ) -> Option<Self> {
        let Refusal {
            rule, now, denied, ..
        } = refusal;
        let entries: usize = bucket.states.iter().map(State::size).sum();
        let is_exact = waiters == 0
            || rule.only().is_some_and(Meter::is_smooth) && bucket.blocked_for(now) == 0;
        (!is_exact && waiters.max(entries / ENTRIES_A_WAITER) <= budget).then(|| Self {
            through: 0,
            states: bucket.states.clone(),
            time: now.mono.max(bucket.blocked_until),
            limit: denied.limit,
        })
    }

    fn limits<'a>(&'a mut self, rule: &'a Rule, now: Now) -> Unpacked<'a> {
        let (now, states) = (now.at(self.time.max(now.mono)), &mut self.states);
        Unpacked { rule, states, now }
    }

    /// The first time from here on at which `cost` fits, and the limit that it waits for.
    fn due(&mut self, rule: &Rule, now: Now, cost: u64) -> (u64, u8) {
        let from = self.time.max(now.mono);
        match self.limits(rule, now).check(0, cost) {
            Ok(()) => (from, self.limit),
            Err(denied) => (from.saturating_add(denied.wait.nanos()), denied.limit),
        }
    }

    /// Serves `waiters`, and then refines the denial of a call behind them.
    pub(super) fn refine(
        &mut self,
        waiters: impl Iterator<Item = InLine>,
        refusal: Refusal<'_>,
    ) -> Denied {
        let Refusal {
            rule,
            now,
            cost,
            denied,
        } = refusal;
        let max_cost = rule.max_cost();
        for InLine { number, cost } in waiters {
            self.through = number;
            // One that no longer fits is about to leave.
            if cost <= max_cost {
                (self.time, self.limit) = self.due(rule, now, cost);
                self.limits(rule, now).debit(cost);
            }
        }
        let (due, limit) = self.due(rule, now, cost);
        let wait = Span::from_nanos(due - now.mono);
        denied.and(Denied {
            wait,
            limit,
            ..denied
        })
    }
}
