//! How long a caller behind a queue would wait.

use crate::account::Account;
use crate::algorithm::{Algorithm, Meter, State};
use crate::decision::{Denied, Reason, Span};

/// Past these sizes, the wait behind a queue is bounded from below instead of played out.
const REPLAY_WAITERS: usize = 64;
const REPLAY_LOG_ENTRIES: usize = 4_096;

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
        let wait = room
            .err()
            .map(|denied| self.replayed(denied, served - 1, last).wait);
        Denied {
            wait: wait.unwrap_or(Span::ZERO),
            reason,
            ..denied
        }
    }

    /// Refines the wait for `cost` behind the first `waiters`, by serving them on a copy. A denial
    /// assumes that they use every token as it arrives, which is so only for a lone token bucket.
    pub(super) fn replayed(&self, denied: Denied, waiters: usize, cost: u64) -> Denied {
        let Some(queue) = &self.books.queue else {
            return denied;
        };
        let costs = queue.costs().take(waiters);
        if matches!(self.rule.one_word, Some(Meter::Smooth(_)))
            || !(1..=REPLAY_WAITERS).contains(&costs.len())
            || self.books.states.iter().map(State::size).sum::<usize>() > REPLAY_LOG_ENTRIES
        {
            return denied;
        }
        let (mut states, mut time, mut limit) =
            (self.books.states.clone(), self.now.mono, denied.limit);
        for cost in costs.chain([cost]).filter(|&cost| cost <= self.rule.burst) {
            if let Err(denied) = self.rule.check(&mut states, self.now.at(time), 0, cost) {
                (time, limit) = (time.saturating_add(denied.wait.nanos()), denied.limit);
            }
            for ((meter, now), state) in self.rule.meters(self.now.at(time)).zip(&mut states) {
                meter.debit(state, now, cost);
            }
        }
        let wait = Span::from_nanos(time - self.now.mono);
        denied.and(Denied {
            wait,
            limit,
            ..denied
        })
    }
}
