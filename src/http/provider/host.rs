//! What one host has told us, and so when the next call to it may go.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::advice::{Advice, MAX_COUNTS, Reset};
use super::budget::Budget;
use super::traffic::{REPLY_TIMEOUT, Traffic};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// For this long after a pause, calls go at the quota's pace with no burst.
pub(super) const RECOVERY: Duration = Duration::from_secs(60);

pub(super) struct Host {
    traffic: Traffic,
    budgets: Vec<Budget>,
    pause: Option<Pause>,
    /// The longest that the next refusal with no advice pauses for.
    backoff: Duration,
}

#[derive(Clone, Copy)]
struct Pause {
    ends: Instant,
    /// The turn of the next call, during the recovery.
    next_call: Instant,
}

impl Host {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            traffic: Traffic::new(now),
            budgets: Vec::new(),
            pause: None,
            backoff: FIRST_BACKOFF,
        }
    }

    /// When a call of this cost may go, if no reply comes before then.
    pub(super) fn ready_at(&self, cost: u64) -> Option<Instant> {
        let budgets = self.budgets.iter();
        let by_budget = budgets.map(|budget| budget.ready_at(cost, &self.traffic));
        by_budget.chain(self.pause.map(|it| it.next_call)).max()
    }

    /// Counts a call if it may go now. The quota gains its cost in the time `pace`.
    pub(super) fn try_send(&mut self, cost: u64, pace: Duration, now: Instant) -> bool {
        if self.ready_at(cost).is_some_and(|ready| ready > now) {
            return false;
        }
        if let Some(pause) = &mut self.pause {
            pause.next_call = (pause.next_call + pace.min(RECOVERY)).min(pause.ends + RECOVERY);
        }
        self.traffic.open_round(now);
        for budget in &mut self.budgets {
            budget.send(cost, &self.traffic, now);
        }
        self.traffic.send(cost, now);
        true
    }

    /// A call has ended with no reply.
    pub(super) fn failed(&mut self) {
        self.traffic.answer();
    }

    /// Takes in a reply, and gives the length of the pause if it has started one or made it longer.
    pub(super) fn observe(
        &mut self,
        status: StatusCode,
        advice: &Advice,
        now: Instant,
        max_pause: Duration,
    ) -> Option<Duration> {
        self.traffic.answer();
        self.update_budgets(status, advice, now, max_pause);
        let is_paused = self.pause.is_some_and(|pause| pause.ends > now);
        let used_up = advice.counts.iter().filter(|count| count.remaining == 0);
        let reset = used_up
            .filter_map(|count| count.reset)
            .map(Reset::after)
            .max();
        let advised = advice.retry_after.or(reset.filter(|it| !it.is_zero()));
        let length = match (status.as_u16(), advised) {
            (403 | 429 | 503, Some(length)) => length,
            // Calls that were in flight when the pause began say nothing new.
            _ if is_paused => return None,
            (429, None) => {
                let length = self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
                self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
                length
            }
            _ => {
                self.backoff = FIRST_BACKOFF;
                return None;
            }
        };
        (self.budgets.iter_mut()).for_each(|budget| budget.refused(&self.traffic));
        let ends = now + length.min(max_pause);
        if self.pause.is_some_and(|pause| pause.ends >= ends) {
            return None;
        }
        let next_call = ends;
        self.pause = Some(Pause { ends, next_call });
        Some(ends - now)
    }

    fn update_budgets(
        &mut self,
        status: StatusCode,
        advice: &Advice,
        now: Instant,
        max_pause: Duration,
    ) {
        // A count that is no longer sent would otherwise hold calls back for ever.
        let is_sent = |budget: &Budget| advice.counts.iter().any(|it| it.name == budget.name);
        (self.budgets).retain(|it| it.ends() > now || is_sent(it) || !status.is_success());
        for count in &advice.counts {
            let is_new = self.budgets.iter().all(|it| it.name != count.name);
            if is_new && self.budgets.len() < MAX_COUNTS {
                self.budgets.push(Budget::new(count, now));
            }
            if let Some(budget) = self.budgets.iter_mut().find(|it| it.name == count.name) {
                budget.update(count, &self.traffic, now, max_pause);
            }
        }
    }

    /// Whether all that the host has said is out of date.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        now >= self.traffic.last_sent() + REPLY_TIMEOUT
            && self.pause.is_none_or(|pause| now >= pause.ends + RECOVERY)
            && self.budgets.iter().all(|budget| now >= budget.ends())
    }
}
