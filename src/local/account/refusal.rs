//! The denials that a caller behind a queue gets, with the wait that each one reports.

use super::forecast::{Forecast, Refusal, WAITERS_A_CALL};
use super::open::OpenAccount;
use super::queue::InLine;
use crate::model::decision::{Denied, Reason, Span};
use crate::model::request::Request;

impl OpenAccount<'_> {
    /// The denial for a full queue: retry when enough of it has been served to make room.
    pub(super) fn queue_full(&mut self, denied: Denied, size: u64, request: Request) -> Denied {
        let Request { cost, reserve } = request;
        let (reason, rule, now) = (Reason::QueueFull, self.rule, self.now);
        // A cost larger than the queue passes only when it need not wait.
        let queue = self.queue.as_deref().filter(|_| cost <= size);
        let Some(queue) = queue.filter(|queue| queue.is_plain_for(reserve)) else {
            return Denied { reason, ..denied };
        };
        let excess = queue.tokens(None) - (size - cost);
        let (mut served, mut ahead, mut last) = (0, 0, 0);
        for InLine { cost, .. } in queue.plain_after(0) {
            if ahead + last >= excess {
                break;
            }
            (served, ahead, last) = (served + 1, ahead + last, cost);
        }
        let room = self.bucket.check(rule, now, ahead, last);
        let wait = room.err().map_or(Span::ZERO, |denied| {
            let refusal = Refusal {
                rule,
                now,
                cost: last,
                denied,
            };
            let forecast = Forecast::new(self.bucket, refusal, served - 1, WAITERS_A_CALL);
            let ahead = queue.plain_after(0).take(served - 1);
            forecast
                .map_or(denied, |mut forecast| forecast.refine(ahead, refusal))
                .wait
        });
        Denied {
            wait,
            reason,
            ..denied
        }
    }

    /// Refines the denial of a request behind the whole line.
    pub(super) fn behind_queue(&mut self, denied: Denied, request: Request) -> Denied {
        let (rule, now, Request { cost, reserve }) = (self.rule, self.now, request);
        let queue = self.queue.as_deref_mut().filter(|_| denied.is_early());
        let Some(queue) = queue.filter(|queue| queue.is_plain_for(reserve)) else {
            return denied;
        };
        queue.calls_since_forecast += 1;
        let budget = queue.calls_since_forecast.saturating_mul(WAITERS_A_CALL);
        let (kept, waiters) = (queue.forecast.take(), queue.len());
        let refusal = Refusal {
            rule,
            now,
            cost,
            denied,
        };
        let new = || Forecast::new(self.bucket, refusal, waiters, budget);
        let Some(mut forecast) = kept.or_else(new) else {
            return denied;
        };
        if forecast.through == 0 {
            queue.calls_since_forecast = 0;
        }
        let denied = forecast.refine(queue.plain_after(forecast.through), refusal);
        queue.forecast = Some(forecast);
        denied
    }
}
