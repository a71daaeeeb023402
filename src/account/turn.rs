//! Whose turn it is.
//!
//! Nothing is taken for a waiter until it is first in line, due, and running. So to cancel is only
//! to leave the line. The first waiter alone keeps a timer for its tokens, and wakes the next when
//! it goes.
//!
//! Timers fire late. A grant is therefore dated from when it was due, but no more than [`SLACK`]
//! ago. An emptied queue lingers for that long, so that a lone caller who waits in a loop keeps the
//! rate too. A call that does not wait is never backdated.
//!
//! An adapter keeps its place when the future that polled it is dropped, so it may never come back.
//! Whoever finds one first in line and due takes its tokens for it. Those behind an adapter keep a
//! timer for that, which does not fire while the line moves.

mod forecast;

use std::task::Waker;

pub(super) use self::forecast::Forecast;
use super::queue::Queue;
use super::{Account, Manner};
use crate::algorithm::Algorithm;
use crate::model::decision::{Decision, Denied, Granted, Reason, Span};

/// The most by which a grant is backdated, in nanoseconds.
const SLACK: u64 = 5_000_000;

/// A place in line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    id: u64,
    cost: u64,
    deadline: Option<u64>,
    joined: u64,
    /// When to look for an adapter that is holding up the line, if there was one ahead.
    patrol: Option<u64>,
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
    Adapter,
}

pub(crate) enum Turn {
    Done(Decision),
    /// Come back when woken, or at this time.
    Wait(Ticket, Option<u64>),
}

impl Account<'_> {
    /// Whether `cost` fits now without delaying a waiter. Takes nothing for the caller.
    pub(crate) fn check(&mut self, cost: u64) -> Result<(), Denied> {
        self.pay_for_adapters(None);
        let ahead = self.books.queued();
        let verdict = self
            .rule
            .check(&mut self.books.states, self.now, ahead, cost);
        verdict.map_err(|denied| match denied.reason {
            Reason::Exhausted => self.behind_queue(denied, cost),
            _ => denied,
        })
    }

    #[inline(never)]
    pub(super) fn take_beside_queue(&mut self, cost: u64, manner: Manner) -> Decision {
        self.check(cost)?;
        let recent = |queue: &Queue| self.now.mono.saturating_sub(queue.dated) < SLACK;
        if cost == 0 {
            return Ok(self.standing());
        } else if self.books.queued() > 0 {
            if manner == Manner::InTurn {
                return Err(Denied::new(Some(Span::ZERO), self.available()));
            }
        } else if !self.books.queue.as_deref().is_some_and(recent) {
            self.books.queue.take_if(|queue| queue.is_vacant());
        } else if manner == Manner::InTurn {
            return self.serve(cost).map(|()| self.standing());
        }
        Ok(self.debit(cost))
    }

    /// Grants `cost` now, denies it, or puts it in line.
    pub(crate) fn join(&mut self, cost: u64, patience: Patience, waker: &Waker) -> Turn {
        let denied = match self.take(cost, Manner::InTurn) {
            Err(denied) if denied.reason == Reason::Exhausted => denied,
            decision => return Turn::Done(decision),
        };
        let (size, max_wait, is_adapter) = match patience {
            Patience::Bounded(max_wait) => (self.rule.quota.queue_size(), max_wait, false),
            #[cfg(feature = "tokio")]
            Patience::Adapter => (None, None, true),
        };
        let wait = denied.wait.nanos();
        if let Some(size) = size
            && self.books.queued() + u128::from(cost) > size.into()
        {
            return Turn::Done(match wait {
                0 => Ok(self.debit(cost)),
                _ => Err(self.queue_full(denied, size, cost)),
            });
        }
        if max_wait.is_some_and(|max_wait| wait > max_wait) {
            return Turn::Done(Err(too_long(denied)));
        }
        let deadline = max_wait.map(|max_wait| self.now.mono.saturating_add(max_wait));
        self.enqueue((cost, is_adapter), wait, deadline, waker)
    }

    /// Takes in a waiter from another line, which it still has to leave.
    pub(crate) fn transfer(&mut self, ticket: Ticket, waker: &Waker) -> Turn {
        let denied = match self.take(ticket.cost, Manner::InTurn) {
            Err(denied) if denied.reason == Reason::Exhausted => denied,
            decision => return Turn::Done(decision),
        };
        let wait = denied.wait.nanos();
        if ticket.expires_before(self.now.mono.saturating_add(wait)) {
            return Turn::Done(Err(too_long(denied)));
        }
        self.enqueue((ticket.cost, false), wait, ticket.deadline, waker)
    }

    fn enqueue(
        &mut self,
        (cost, is_adapter): (u64, bool),
        wait: u64,
        deadline: Option<u64>,
        waker: &Waker,
    ) -> Turn {
        self.changed = true;
        let (now, queue) = (self.now.mono, &mut self.books.queue);
        let queue = queue.get_or_insert_with(|| Box::new(Queue::new(now)));
        let due = now.saturating_add(wait);
        let ticket = Ticket {
            patrol: queue.has_adapters().then(|| due.saturating_add(SLACK)),
            id: queue.push(cost, is_adapter, waker),
            cost,
            deadline,
            joined: now,
            shared: self.shared,
        };
        let is_head = queue.is_head(ticket.id);
        Turn::Wait(ticket, if is_head { Some(due) } else { ticket.alarm() })
    }

    /// Looks again for a waiter. [`Turn::Done`] has taken it out of the line.
    pub(crate) fn resume(&mut self, ticket: Ticket, waker: &Waker) -> Turn {
        self.pay_for_adapters(Some(ticket.id));
        let turn = self.turn(ticket);
        match (turn, &mut self.books.queue) {
            (Ok(Some(wait)), Some(queue)) => {
                queue.set_waker(ticket.id, waker, self.wakeups);
                wait
            }
            (Ok(_), queue) => {
                if let Some(queue) = queue {
                    queue.remove(ticket.id, self.wakeups);
                }
                Turn::Done(Ok(self.standing()))
            }
            (Err(denied), _) => {
                self.leave(ticket);
                Turn::Done(Err(denied))
            }
        }
    }

    pub(crate) fn leave(&mut self, ticket: Ticket) {
        if let Some(queue) = &mut self.books.queue {
            queue.withdraw(ticket.id, self.wakeups);
            if queue.collect(ticket.id) == Some(true) {
                self.refund(ticket.cost);
            }
            self.books.queue.take_if(|queue| queue.is_vacant());
        }
    }

    /// How a waiter waits on, or `None` if its tokens have been taken.
    fn turn(&mut self, mut ticket: Ticket) -> Result<Option<Turn>, Denied> {
        let now = self.now.mono;
        let queue = self.books.queue.as_mut().expect("a ticket keeps its queue");
        if let Some(paid) = queue.collect(ticket.id) {
            return paid.then_some(None).ok_or(Denied::new(None, 0));
        }
        if queue.is_head(ticket.id) || ticket.cost > self.rule.burst {
            let denied = match self.serve(ticket.cost) {
                Err(denied) if denied.reason == Reason::Exhausted => denied,
                served => return served.map(|()| None),
            };
            let due = now.saturating_add(denied.wait.nanos());
            if ticket.expires_before(due) {
                return Err(too_long(denied));
            }
            return Ok(Some(Turn::Wait(ticket, Some(due))));
        }
        if ticket.expiry().is_some_and(|expiry| now >= expiry) {
            queue.withdraw(ticket.id, self.wakeups);
            self.check(ticket.cost).map_err(too_long)?;
            self.debit(ticket.cost);
            return Ok(None);
        }
        if ticket.patrol.is_some_and(|patrol| now >= patrol) {
            // Each pause is a share of the wait so far, so a long delay takes few looks.
            let pause = SLACK.max((now - ticket.joined) / 16);
            ticket.patrol = queue.has_adapters().then(|| now.saturating_add(pause));
        }
        Ok(Some(Turn::Wait(ticket, ticket.alarm())))
    }

    /// Takes the tokens of the adapters that are first in line and due, up to the one `asking`.
    pub(super) fn pay_for_adapters(&mut self, asking: Option<u64>) {
        while let Some((id, cost)) = self.books.queue.as_ref().and_then(|q| q.leading_adapter())
            && Some(id) != asking
        {
            // A portion that no longer fits is asked for again, smaller, so it cannot stay here.
            let served = self.serve(cost).map_err(|denied| denied.reason);
            match (served, &mut self.books.queue) {
                (Err(Reason::Exhausted), _) | (_, None) => return,
                (served, Some(queue)) => queue.dismiss(id, served.is_ok(), self.wakeups),
            }
        }
    }

    /// Takes `cost` for whoever is first, dated from when it was due.
    fn serve(&mut self, cost: u64) -> Result<(), Denied> {
        let (rule, now, states) = (self.rule, self.now, &mut self.books.states);
        rule.check(states, now, 0, cost)?;
        let mut date = now;
        if let Some(queue) = &mut self.books.queue {
            // A log promises its count for every real window, so it is never backdated.
            let slack = if rule.has_log() { 0 } else { SLACK };
            let earliest = queue.dated.clamp(now.mono.saturating_sub(slack), now.mono);
            let early = rule.check(states, now.at(earliest), 0, cost).err();
            let due = earliest.saturating_add(early.map_or(0, |denied| denied.wait.nanos()));
            queue.dated = due.min(now.mono);
            date = now.at(queue.dated);
        }
        rule.debit(states, date, cost);
        Ok(())
    }

    /// How the books stand. Unlike a debit of 0, this keeps what a backdated grant may still draw on.
    fn standing(&mut self) -> Granted {
        let limits = self.rule.meters(self.now).zip(&mut self.books.states);
        let standings = limits.map(|((meter, now), state)| meter.standing(state, now));
        Granted {
            reset: standings.fold(Granted::UNLIMITED, Granted::and).reset,
            remaining: self.available(),
        }
    }
}

impl Ticket {
    /// When to give up. The slack lets a wait that was just met survive a late timer ahead of it.
    fn expiry(self) -> Option<u64> {
        self.deadline.map(|deadline| deadline.saturating_add(SLACK))
    }

    fn expires_before(self, time: u64) -> bool {
        self.expiry().is_some_and(|expiry| expiry < time)
    }

    /// When to look again unprompted, while not first in line.
    fn alarm(self) -> Option<u64> {
        self.expiry().into_iter().chain(self.patrol).min()
    }
}

fn too_long(denied: Denied) -> Denied {
    let reason = Reason::WaitTooLong;
    Denied { reason, ..denied }
}
