//! The calls sent to one host, and how many of them have been answered.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::advice::Unit;

/// A call with no reply by then counts as answered.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

impl Unit {
    /// What one call of this cost counts as.
    pub(super) fn amount(self, cost: u64) -> u64 {
        match self {
            Self::Calls => 1,
            Self::Cost => cost,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Total {
    calls: u128,
    cost: u128,
}

impl Total {
    pub(super) fn plus(self, cost: u64) -> Self {
        Self {
            calls: self.calls + 1,
            cost: self.cost + u128::from(cost),
        }
    }

    pub(super) fn of(self, unit: Unit) -> u128 {
        match unit {
            Unit::Calls => self.calls,
            Unit::Cost => self.cost,
        }
    }
}

pub(super) struct Traffic {
    sent: Total,
    answered: Total,
    /// A reply does not say whose it is. It is put down to the newest call, so that one which will
    /// never be answered grows old at the front.
    in_flight: VecDeque<Call>,
    last_sent: Instant,
    round: u64,
}

struct Call {
    cost: u64,
    sent: Instant,
}

impl Traffic {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            sent: Total::default(),
            answered: Total::default(),
            in_flight: VecDeque::new(),
            last_sent: now,
            round: 0,
        }
    }

    pub(super) fn sent(&self) -> Total {
        self.sent
    }

    pub(super) fn answered(&self) -> Total {
        self.answered
    }

    pub(super) fn last_sent(&self) -> Instant {
        self.last_sent
    }

    /// Calls that overlap are in one round. Its replies are newer than those of any earlier round.
    pub(super) fn round(&self) -> u64 {
        self.round
    }

    /// Starts a round, unless calls are in flight.
    pub(super) fn open_round(&mut self, now: Instant) {
        while (self.in_flight.front()).is_some_and(|call| now >= call.sent + REPLY_TIMEOUT) {
            let lost = self.in_flight.pop_front();
            self.count_as_answered(lost);
        }
        self.round += u64::from(self.in_flight.is_empty());
    }

    pub(super) fn send(&mut self, cost: u64, now: Instant) {
        (self.sent, self.last_sent) = (self.sent.plus(cost), now);
        self.in_flight.push_back(Call { cost, sent: now });
    }

    pub(super) fn answer(&mut self) {
        let call = self.in_flight.pop_back();
        self.count_as_answered(call);
    }

    fn count_as_answered(&mut self, call: Option<Call>) {
        if let Some(call) = call {
            self.answered = self.answered.plus(call.cost);
        }
    }
}
