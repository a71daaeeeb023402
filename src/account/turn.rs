//! Whose turn it is.
//!
//! Nothing is taken for a waiter until it is first in line, due, and running. So to cancel is only
//! to leave the line. The first waiter alone keeps a timer for its tokens, and wakes the next when
//! it goes.
//!
//! Timers fire late. A grant is therefore dated from when it was due, but no more than [`SLACK`]
//! ago. An emptied queue lingers for that long, so that a lone caller who waits in a loop keeps the
//! rate too.

use std::task::Waker;

use super::queue::Queue;
use super::{Account, Manner};
use crate::algorithm::{Algorithm, Meter, State};
use crate::decision::{Decision, Denied, Granted, Reason, Span};

/// The most by which a grant is backdated, in nanoseconds.
const SLACK: u64 = 5_000_000;

/// Past these sizes, the wait behind a queue is bounded from below instead of played out.
const REPLAY_WAITERS: usize = 64;
const REPLAY_LOG_ENTRIES: usize = 4_096;

/// A place in line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    id: u64,
    cost: u64,
    deadline: Option<u64>,
    /// Whether the line is an overflow bucket's.
    pub(crate) shared: bool,
}

/// What a caller will put up with.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// A place within the quota's queue, for at most this many nanoseconds if given.
    Bounded(Option<u64>),
    /// Any place. For adapters, which have nobody to report a denial to.
    #[cfg(feature = "tokio")]
    Unbounded,
}

pub(crate) enum Turn {
    Done(Decision),
    /// Come back when woken, or at this time.
    Wait(Ticket, Option<u64>),
}

impl Account<'_> {
    /// Whether `cost` fits now without delaying a waiter. Takes nothing.
    pub(crate) fn check(&mut self, cost: u64) -> Result<(), Denied> {
        let ahead = self.books.queued();
        let verdict = self
            .rule
            .check(&mut self.books.states, self.now, ahead, cost);
        verdict.map_err(|denied| match denied.reason {
            Reason::Exhausted => self.replayed(denied, usize::MAX, cost),
            _ => denied,
        })
    }

    #[inline(never)]
    pub(super) fn take_beside_queue(&mut self, cost: u64, manner: Manner) -> Decision {
        if self.books.queued() > 0 {
            self.check(cost)?;
            if manner == Manner::InTurn && cost > 0 {
                return Err(Denied::new(Some(Span::ZERO), self.available()));
            }
            return Ok(self.debit(cost));
        }
        let recent = |queue: &Queue| self.now.mono.saturating_sub(queue.dated) < SLACK;
        if self.books.queue.as_deref().is_some_and(recent)
            && let Ok(granted) = self.serve(cost)
        {
            return Ok(granted);
        }
        self.books.queue = None;
        self.take(cost, manner)
    }

    /// Grants `cost` now, denies it, or puts it in line.
    pub(crate) fn join(&mut self, cost: u64, patience: Patience, waker: &Waker) -> Turn {
        let denied = match self.take(cost, Manner::InTurn) {
            Err(denied) if denied.reason == Reason::Exhausted => denied,
            decision => return Turn::Done(decision),
        };
        let (now, wait, ahead) = (self.now.mono, denied.wait.nanos(), self.books.queued());
        let (size, max_wait) = match patience {
            Patience::Bounded(max_wait) => (self.rule.quota.queue_size(), max_wait),
            #[cfg(feature = "tokio")]
            Patience::Unbounded => (None, None),
        };
        if let Some(size) = size
            && ahead + u128::from(cost) > size.into()
        {
            return Turn::Done(match wait {
                0 => Ok(self.debit(cost)),
                _ => Err(self.queue_full(denied, size, cost)),
            });
        }
        if max_wait.is_some_and(|max_wait| wait > max_wait) {
            return refuse(denied, Reason::WaitTooLong);
        }
        self.changed = true;
        let queue = self
            .books
            .queue
            .get_or_insert_with(|| Box::new(Queue::new(now)));
        let ticket = Ticket {
            id: queue.push(cost, waker),
            cost,
            deadline: max_wait.map(|max_wait| now.saturating_add(max_wait)),
            shared: self.shared,
        };
        match ahead {
            0 => Turn::Wait(ticket, Some(now.saturating_add(wait))),
            _ => Turn::Wait(ticket, ticket.expiry()),
        }
    }

    /// Looks again for a waiter. [`Turn::Done`] has taken it out of the line.
    pub(crate) fn resume(&mut self, ticket: Ticket, waker: &Waker) -> Turn {
        let turn = self.turn(ticket);
        match (&turn, &mut self.books.queue) {
            (Turn::Wait(..), Some(queue)) => queue.set_waker(ticket.id, waker, self.wakeups),
            (Turn::Done(Ok(_)), Some(queue)) => {
                queue.remove(ticket.id, self.wakeups);
                return Turn::Done(Ok(self.debit(0)));
            }
            _ => self.leave(ticket),
        }
        turn
    }

    pub(crate) fn leave(&mut self, ticket: Ticket) {
        if let Some(queue) = &mut self.books.queue {
            queue.remove(ticket.id, self.wakeups);
            if queue.tokens() == 0 {
                self.books.queue = None;
            }
        }
    }

    fn turn(&mut self, ticket: Ticket) -> Turn {
        let now = self.now.mono;
        let is_head = self
            .books
            .queue
            .as_ref()
            .is_some_and(|q| q.is_head(ticket.id));
        if is_head || ticket.cost > self.rule.burst {
            let denied = match self.serve(ticket.cost) {
                Err(denied) if denied.reason == Reason::Exhausted => denied,
                decision => return Turn::Done(decision),
            };
            let due = now.saturating_add(denied.wait.nanos());
            return match ticket.expiry() {
                Some(expiry) if due > expiry => refuse(denied, Reason::WaitTooLong),
                _ => Turn::Wait(ticket, Some(due)),
            };
        }
        if ticket.expiry().is_some_and(|expiry| now >= expiry) {
            self.leave(ticket);
            return Turn::Done(match self.check(ticket.cost) {
                Ok(()) => Ok(self.debit(ticket.cost)),
                Err(denied) => return refuse(denied, Reason::WaitTooLong),
            });
        }
        Turn::Wait(ticket, ticket.expiry())
    }

    /// Takes `cost` for whoever is first, dated from when it was due.
    fn serve(&mut self, cost: u64) -> Result<Granted, Denied> {
        let (rule, now, states) = (self.rule, self.now, &mut self.books.states);
        rule.check(states, now, 0, cost)?;
        // A log promises its count for every real window, so it is never backdated.
        if let Some(queue) = self.books.queue.as_mut().filter(|_| !rule.has_log()) {
            let earliest = queue.dated.clamp(now.mono.saturating_sub(SLACK), now.mono);
            let early = rule.check(states, now.at(earliest), 0, cost).err();
            let due = earliest.saturating_add(early.map_or(0, |denied| denied.wait.nanos()));
            queue.dated = due.min(now.mono);
            rule.debit(states, now.at(queue.dated), cost);
            return Ok(self.debit(0));
        }
        Ok(self.debit(cost))
    }

    /// The denial for a full queue: retry when enough of it has been served to make room.
    fn queue_full(&mut self, denied: Denied, size: u64, cost: u64) -> Denied {
        let excess = self.books.queued() + u128::from(cost) - u128::from(size);
        let (mut served, mut ahead, mut last) = (0, 0, 0);
        for cost in self.books.queue.iter().flat_map(|queue| queue.costs()) {
            if ahead + u128::from(last) >= excess {
                break;
            }
            (served, ahead, last) = (served + 1, ahead + u128::from(last), cost);
        }
        // A cost larger than the queue passes only when it need not wait.
        let wait = if cost > size {
            denied.wait
        } else {
            match self
                .rule
                .check(&mut self.books.states, self.now, ahead, last)
            {
                Ok(()) => Span::ZERO,
                Err(denied) => self.replayed(denied, served - 1, last).wait,
            }
        };
        Denied {
            wait,
            reason: Reason::QueueFull,
            ..denied
        }
    }

    /// Refines the wait for `cost` behind the first `waiters`, by serving them on a copy. A denial
    /// assumes that they use every token as it arrives, which is so only for a lone token bucket.
    fn replayed(&self, denied: Denied, waiters: usize, cost: u64) -> Denied {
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

impl Ticket {
    /// When to give up. The slack lets a wait that was just met survive a late timer ahead of it.
    fn expiry(self) -> Option<u64> {
        self.deadline.map(|deadline| deadline.saturating_add(SLACK))
    }
}

fn refuse(denied: Denied, reason: Reason) -> Turn {
    Turn::Done(Err(Denied { reason, ..denied }))
}
