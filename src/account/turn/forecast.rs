//! How long a caller behind a queue would wait.
//!
//! A denial assumes that waiters use every token as it arrives, which is so only for a lone token
//! bucket. Otherwise it is a lower bound, and is refined by serving the line on a copy. The queue
//! keeps that copy, and it grows with the line, until a cancellation or an adjustment spoils it.

use crate::account::Account;
use crate::algorithm::{Algorithm, Meter, Now, Rule, State, States};
use crate::model::decision::{Denied, Reason, Span};

/// The waiters that one call may replay. Calls that go without a forecast save theirs up.
const WAITERS_A_CALL: usize = 64;
/// Copying this many log entries takes about as long as replaying one waiter.
const ENTRIES_A_WAITER: usize = 64;

/// The books as they will be once some waiters have been served.
#[derive(Debug)]
pub(in crate::account) struct Forecast {
    /// The last of those waiters.
    pub(in crate::account) through: u64,
    states: States,
    time: u64,
    /// The limit that they last waited for.
    limit: u8,
}

impl Forecast {
    /// The first time from here on at which `cost` fits, and the limit that it waits for.
    fn due(&mut self, rule: &Rule, now: Now, cost: u64) -> (u64, u8) {
        let from = self.time.max(now.mono);
        match rule.check(&mut self.states, now.at(from), 0, cost) {
            Ok(()) => (from, self.limit),
            Err(denied) => (from.saturating_add(denied.wait.nanos()), denied.limit),
        }
    }

    /// Serves `waiters`, and then refines the denial of `cost` behind them.
    fn refine(
        &mut self,
        (rule, now): (&Rule, Now),
        waiters: impl Iterator<Item = (u64, u64)>,
        (cost, denied): (u64, Denied),
    ) -> Denied {
        for (id, cost) in waiters {
            self.through = id;
            // One that no longer fits is about to leave.
            if cost <= rule.burst {
                (self.time, self.limit) = self.due(rule, now, cost);
                for ((meter, now), state) in rule.meters(now.at(self.time)).zip(&mut self.states) {
                    meter.debit(state, now, cost);
                }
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

impl Account<'_> {
    /// The denial for a full queue: retry when enough of it has been served to make room.
    pub(super) fn queue_full(&mut self, denied: Denied, size: u64, cost: u64) -> Denied {
        let reason = Reason::QueueFull;
        // A cost larger than the queue passes only when it need not wait.
        if cost > size {
            return Denied { reason, ..denied };
        }
        let excess = self.books.queued() + u128::from(cost) - u128::from(size);
        let (mut served, mut ahead, mut last) = (0, 0, 0);
        for cost in self.books.queue.iter().flat_map(|queue| queue.costs()) {
            if ahead + u128::from(last) >= excess {
                break;
            }
            (served, ahead, last) = (served + 1, ahead + u128::from(last), cost);
        }
        let room = self
            .rule
            .check(&mut self.books.states, self.now, ahead, last);
        let wait = room.err().map(|denied| {
            let forecast = self.new_forecast(served - 1, WAITERS_A_CALL, denied);
            let ahead = self
                .books
                .queue
                .iter()
                .flat_map(|queue| queue.after(0))
                .take(served - 1);
            let refine = |mut forecast: Forecast| {
                forecast.refine((self.rule, self.now), ahead, (last, denied))
            };
            forecast.map_or(denied, refine).wait
        });
        Denied {
            wait: wait.unwrap_or(Span::ZERO),
            reason,
            ..denied
        }
    }

    /// Refines the denial of `cost` behind the whole line.
    pub(super) fn behind_queue(&mut self, denied: Denied, cost: u64) -> Denied {
        let Some(queue) = &mut self.books.queue else {
            return denied;
        };
        queue.calls_since_forecast += 1;
        let budget = queue.calls_since_forecast.saturating_mul(WAITERS_A_CALL);
        let (kept, waiters) = (queue.forecast.take(), queue.costs().len());
        let forecast = kept.or_else(|| self.new_forecast(waiters, budget, denied));
        let (Some(mut forecast), Some(queue)) = (forecast, &mut self.books.queue) else {
            return denied;
        };
        if forecast.through == 0 {
            queue.calls_since_forecast = 0;
        }
        let newcomers = queue.after(forecast.through);
        let denied = forecast.refine((self.rule, self.now), newcomers, (cost, denied));
        queue.forecast = Some(forecast);
        denied
    }

    /// The start of a forecast over `waiters`, if one is of use and within `budget`.
    fn new_forecast(&self, waiters: usize, budget: usize, denied: Denied) -> Option<Forecast> {
        let entries: usize = self.books.states.iter().map(State::size).sum();
        let is_exact = waiters == 0 || matches!(self.rule.one_word, Some(Meter::Smooth(_)));
        (!is_exact && waiters.max(entries / ENTRIES_A_WAITER) <= budget).then(|| Forecast {
            through: 0,
            states: self.books.states.clone(),
            time: self.now.mono,
            limit: denied.limit,
        })
    }
}
