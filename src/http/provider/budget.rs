//! What one of a provider's counts lets us send.
//!
//! Everything is a bound on the total ever sent to the host, so calls in flight need no rule of their
//! own. A call may go on any of three grounds:
//!
//! - **The count.** A reply that says `remaining` allows that much beyond what has been answered.
//!   Replies to calls that overlapped can come in any order, so among them the lowest is believed.
//! - **A refill.** A reply also says when the limit is full again. From then on, the limit's whole
//!   capacity is allowed beyond what had been answered at that reply.
//! - **A probe.** After the reset, one call a second goes, until a reply has a new count.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::advice::{Count, Reset, Unit};
use super::traffic::Traffic;

/// Resets are rounded up to this.
const SECOND: Duration = Duration::from_secs(1);
const MAX_REFILLS: usize = 1_024;
/// How many of the last calls that are allowed are spread out.
const SPREAD: u128 = 5;

pub(super) struct Budget {
    pub(super) name: Box<str>,
    unit: Unit,
    believed: Reading,
    /// The total that the count allows.
    allowed: u128,
    /// The most that the limit has been seen to hold.
    capacity: u64,
    /// In rising order of both time and total.
    refills: VecDeque<Refill>,
    /// The round in which a call last went on the ground of a refill.
    refill_round: Option<u64>,
    /// Off once such a call is refused: others share the limit, or it is not full when it said.
    trusts_refills: bool,
    next_probe: Instant,
}

#[derive(Clone, Copy)]
struct Reading {
    remaining: u64,
    round: u64,
    /// The reset, but a second away at least.
    ends: Instant,
    /// The provider has said that there is no more before this.
    no_refill_before: Instant,
}

struct Refill {
    at: Instant,
    allowed: u128,
}

impl Reading {
    fn new(count: &Count, round: u64, now: Instant, max_pause: Duration) -> Self {
        let reset = count.reset.map_or(SECOND, Reset::after);
        let lasts = reset.min(max_pause).max(SECOND);
        Self {
            remaining: count.remaining,
            round,
            ends: now + lasts,
            no_refill_before: match count.reset {
                Some(Reset::More(..)) => now + (lasts - SECOND),
                _ => now,
            },
        }
    }
}

impl Budget {
    /// Call [`update`](Self::update) next.
    pub(super) fn new(count: &Count, now: Instant) -> Self {
        Self {
            name: count.name.clone(),
            unit: count.unit,
            believed: Reading::new(count, u64::MAX, now, SECOND),
            allowed: 0,
            capacity: 0,
            refills: VecDeque::new(),
            refill_round: None,
            trusts_refills: true,
            next_probe: now,
        }
    }

    /// Takes in the count of a reply that `traffic` already has as answered.
    pub(super) fn update(
        &mut self,
        count: &Count,
        traffic: &Traffic,
        now: Instant,
        max_pause: Duration,
    ) {
        let (reading, earlier) = (
            Reading::new(count, traffic.round(), now, max_pause),
            self.believed,
        );
        let is_believed = reading.remaining <= earlier.remaining
            || reading.round != earlier.round
            || now >= earlier.ends;
        if is_believed {
            (self.believed, self.next_probe) = (reading, reading.ends);
            // This count already has whatever those brought.
            while self.refills.front().is_some_and(|refill| refill.at <= now) {
                self.refills.pop_front();
            }
        }
        let answered = traffic.answered().of(self.unit);
        self.allowed = answered + u128::from(self.believed.remaining);
        // The call that was counted took one at least.
        self.capacity = self.capacity.max(count.remaining.saturating_add(1));

        let (after, amount) = match count.reset {
            // A late reply's reset leaves out the calls that overtook it.
            Some(Reset::Full(after)) if is_believed => (after, self.capacity),
            Some(Reset::More(_, Some(policy))) => (policy.window, policy.quota.min(self.capacity)),
            _ => return,
        };
        if self.trusts_refills && after <= max_pause {
            let (at, allowed) = (now + after, answered + u128::from(amount));
            let is_outdone = |refill: &Refill| refill.at >= at || refill.allowed > allowed;
            while self.refills.back().is_some_and(is_outdone) {
                self.refills.pop_back();
            }
            self.refills.truncate(MAX_REFILLS - 1);
            self.refills.push_back(Refill { at, allowed });
        }
    }

    /// The provider has refused a call.
    pub(super) fn refused(&mut self, traffic: &Traffic) {
        self.trusts_refills &= self.refill_round != Some(traffic.round());
        self.refills.clear();
    }

    /// When a call of this cost may go, if no reply comes before then.
    pub(super) fn ready_at(&self, cost: u64, traffic: &Traffic) -> Instant {
        let total = traffic.sent().plus(cost).of(self.unit);
        let first = self.refills.partition_point(|it| it.allowed < total);
        let by_refill = |refill: &Refill| {
            let due = refill.at.max(self.believed.no_refill_before);
            Some(due.max(self.ready_within(refill.allowed, cost, traffic)?))
        };
        let refills = self.refills.range(first..).take(SPREAD as usize + 1);
        let usual = self.ready_without_refill(cost, traffic);
        refills.filter_map(by_refill).fold(usual, Instant::min)
    }

    fn ready_without_refill(&self, cost: u64, traffic: &Traffic) -> Instant {
        (self.ready_within(self.allowed, cost, traffic)).unwrap_or(self.next_probe)
    }

    /// When a call may go, if the total `allowed` has room for it. The last few are spread out. A
    /// reset in whole seconds hides how fast a bucket refills, and their replies show it before the
    /// bucket is empty.
    fn ready_within(&self, allowed: u128, cost: u64, traffic: &Traffic) -> Option<Instant> {
        let left = allowed.saturating_sub(traffic.sent().of(self.unit));
        match left.checked_div(self.unit.amount(cost).into()) {
            Some(0) => None,
            Some(calls @ 1..=SPREAD) => Some(traffic.last_sent() + SECOND / 4u32.pow(calls as u32)),
            _ => Some(traffic.last_sent()),
        }
    }

    /// A call of this cost goes now. `traffic` has its round, but does not count it yet.
    pub(super) fn send(&mut self, cost: u64, traffic: &Traffic, now: Instant) {
        if self.ready_without_refill(cost, traffic) > now {
            self.refill_round = Some(traffic.round());
        } else if traffic.sent().plus(cost).of(self.unit) > self.allowed {
            self.next_probe = now + SECOND;
        }
    }

    /// When the count's reset has passed.
    pub(super) fn ends(&self) -> Instant {
        self.believed.ends
    }
}
