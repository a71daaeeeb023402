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
//! Whoever finds one first in line and due takes its tokens for it, which it can collect for
//! [`SLACK`]. Those behind an adapter keep a timer for that, which does not fire while the line moves.
//!
//! Every line is in the order of one process-wide count. A caller who waits in several lines has
//! the same number in each, so no two callers can each be ahead of the other.

use alloc::boxed::Box;
use core::task::Waker;

use super::open::{Mode, OpenAccount};
use super::queue::Queue;
use crate::model::decision::{Decision, Denied, Granted, Reason, Span};
use crate::model::limits::Refund;
use crate::model::meter::Meter;
use crate::model::standing::{Receipt, Standing};
use crate::sync::{Relaxed, StaticU64};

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
    look_again: Option<u64>,
    /// Whether its caller also waits in other lines, and so says when it is served.
    is_joint: bool,
    /// Whether its cost was added to a place that its caller already had in this line.
    is_added: bool,
}

/// What a caller will put up with.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// A place within the quota's queue, for at most this many nanoseconds if given.
    Bounded(Option<u64>),
    /// A place within the quota's queue, under this [number](Ticket::draw_number), for a caller who
    /// waits in several lines at once.
    Joint(u64),
    /// Any place. For adapters, which have nobody to report a denial to.
    #[cfg(any(feature = "tokio", feature = "async"))]
    Adapter,
}

pub(crate) enum Turn {
    Done(Decision),
    /// Come back when woken, or at this time.
    Wait(Ticket, Option<u64>),
    /// A joint waiter is first in line, and has been due for this many nanoseconds.
    Due(Ticket, u64),
}

impl OpenAccount<'_> {
    /// The end of [`OpenAccount::take`], for a cost that fits although there is a queue.
    #[inline(never)]
    pub(super) fn take_beside_queue(&mut self, cost: u64, mode: Mode) -> Decision {
        let recent = |queue: &Queue| self.now.mono.saturating_sub(queue.dated) < SLACK;
        if cost == 0 {
            return Ok(self.granted());
        } else if self.queued() > 0 {
            if mode == Mode::InTurn {
                return Err(Denied::new(Some(Span::ZERO), self.available()));
            }
        } else if !self.queue.as_deref().is_some_and(recent) {
            self.queue.take_if(|queue| queue.is_vacant());
        } else if mode == Mode::InTurn {
            return self.serve(cost).map(|()| self.granted());
        }
        Ok(self.debit(cost))
    }

    /// Grants `cost` now, denies it, or puts it in line.
    pub(crate) fn join(
        &mut self,
        cost: u64,
        patience: Patience,
        waker: &mut Option<Waker>,
    ) -> Turn {
        let (size, max_wait, joint, is_adapter) = match patience {
            Patience::Bounded(max_wait) => (self.rule.queue_size(), max_wait, None, false),
            Patience::Joint(id) => (self.rule.queue_size(), None, Some(id), false),
            #[cfg(any(feature = "tokio", feature = "async"))]
            Patience::Adapter => (None, None, None, true),
        };
        let id = joint.unwrap_or_else(Ticket::draw_number);
        let already = self.queue.as_ref().map_or(0, |queue| queue.cost_of(id));
        let decision = match joint {
            None => self.take(cost, Mode::InTurn),
            Some(_) if already.saturating_add(cost) > self.rule.max_cost() => {
                Err(Denied::new(None, 0))
            }
            Some(_) => self
                .check(cost, Mode::InTurn)
                .and(Err(Denied::new(Some(Span::ZERO), 0))),
        };
        let denied = match decision {
            Err(denied) if denied.is_early() => denied,
            decision => return Turn::Done(decision),
        };
        let wait = denied.wait.nanos();
        if let Some(size) = size.filter(|&size| self.queued().saturating_add(cost) > size) {
            if wait > 0 {
                return Turn::Done(Err(self.queue_full(denied, size, cost)));
            } else if joint.is_none() {
                return Turn::Done(Ok(self.debit(cost)));
            }
        }
        if max_wait.is_some_and(|max_wait| wait > max_wait) {
            return Turn::Done(Err(too_long(denied)));
        }

        self.changed = true;
        let now = self.now.mono;
        let queue = self.queue.get_or_insert_with(|| Box::new(Queue::new(now)));
        let due = now.saturating_add(wait);
        let ticket = Ticket {
            id,
            cost,
            deadline: max_wait.map(|max_wait| now.saturating_add(max_wait)),
            joined: now,
            look_again: queue.has_adapters().then(|| due.saturating_add(SLACK)),
            is_joint: joint.is_some(),
            is_added: already > 0,
        };
        queue.push(id, cost, is_adapter);
        queue.set_waker(id, waker.take(), self.wakeups);
        Turn::Wait(
            ticket,
            if queue.is_head(id) {
                Some(due)
            } else {
                ticket.alarm()
            },
        )
    }

    /// Looks again for a waiter. [`Turn::Done`] has taken it out of the line.
    pub(crate) fn resume(&mut self, ticket: Ticket, waker: &mut Option<Waker>) -> Turn {
        self.pay_for_adapters(Some(ticket.id));
        match self.turn(ticket) {
            Ok(Some(turn)) => {
                if let Some(queue) = self.queue {
                    queue.set_waker(ticket.id, waker.take(), self.wakeups);
                }
                turn
            }
            Ok(None) => Turn::Done(Ok(self.finish(ticket))),
            Err(denied) => {
                self.leave(ticket);
                Turn::Done(Err(denied))
            }
        }
    }

    /// Takes a waiter that has been served out of the line.
    pub(crate) fn finish(&mut self, ticket: Ticket) -> Granted {
        if let Some(queue) = self.queue {
            queue.remove(ticket.id, self.wakeups);
        }
        self.granted()
    }

    /// Takes a waiter that gives up out of the line.
    pub(crate) fn leave(&mut self, ticket: Ticket) {
        if let Some(queue) = self.queue {
            queue.withdraw(ticket.id, self.wakeups);
            if let Some(Some(receipt)) = queue.collect(ticket.id) {
                self.give_back(&Refund::of(&receipt, ticket.cost));
            }
            self.queue.take_if(|queue| queue.is_vacant());
        }
    }

    /// How a waiter waits on, or `None` if its tokens have been taken.
    fn turn(&mut self, mut ticket: Ticket) -> Result<Option<Turn>, Denied> {
        let now = self.now.mono;
        let queue = self.queue.as_mut().expect("a ticket keeps its queue");
        if let Some(paid) = queue.collect(ticket.id) {
            return self.collect(paid).map(|()| None);
        }
        let cost = queue.cost_of(ticket.id);
        if queue.is_head(ticket.id) || cost > self.rule.max_cost() {
            let denied = match self.overdue(cost) {
                Ok(overdue) if ticket.is_joint => return Ok(Some(Turn::Due(ticket, overdue))),
                Ok(overdue) => {
                    self.debit_backdated(cost, overdue);
                    return Ok(None);
                }
                Err(denied) if denied.is_early() => denied,
                Err(denied) => return Err(denied),
            };
            let due = now.saturating_add(denied.wait.nanos());
            if ticket.expiry().is_some_and(|expiry| expiry < due) {
                return Err(too_long(denied));
            }
            return Ok(Some(Turn::Wait(ticket, Some(due))));
        }
        if ticket.expiry().is_some_and(|expiry| now >= expiry) {
            queue.withdraw(ticket.id, self.wakeups);
            self.check(cost, Mode::InTurn).map_err(too_long)?;
            self.debit(cost);
            return Ok(None);
        }
        if ticket.look_again.is_some_and(|time| now >= time) {
            // Each pause is a share of the wait so far, so a long delay takes few looks.
            let pause = SLACK.max((now - ticket.joined) / 16);
            ticket.look_again = queue.has_adapters().then(|| now.saturating_add(pause));
        }
        Ok(Some(Turn::Wait(ticket, ticket.alarm())))
    }

    /// Hands an adapter the tokens that were taken for it. If that was long ago they go back, and
    /// it has to ask again: many adapters would otherwise hoard theirs and use them all at once.
    fn collect(&mut self, paid: Option<Receipt>) -> Result<(), Denied> {
        match paid {
            Some(receipt) if self.now.mono - receipt.standing.at <= SLACK => return Ok(()),
            Some(receipt) => self.give_back(&Refund::of(&receipt, receipt.cost)),
            None => {}
        }
        Err(Denied::new(None, 0))
    }

    /// Takes the tokens of the adapters that are first in line and due, up to the one `asking`.
    pub(super) fn pay_for_adapters(&mut self, asking: Option<u64>) {
        while let Some((id, cost)) = self
            .queue
            .as_ref()
            .and_then(|queue| queue.leading_adapter())
            && Some(id) != asking
        {
            let paid = match self.serve(cost) {
                Err(denied) if denied.is_early() => break,
                // A portion that no longer fits is asked for again, smaller, so it cannot stay here.
                Err(_) => None,
                Ok(()) => {
                    let mut standing = Standing::default();
                    self.report(&mut standing);
                    Some(Receipt::new(cost, standing))
                }
            };
            self.backdated = 0;
            if let Some(queue) = self.queue {
                queue.dismiss(id, paid, self.wakeups);
            }
        }
    }

    /// Takes the tokens of a joint waiter that was [due](Turn::Due), dated up to `overdue` back.
    /// It keeps its place until [`OpenAccount::finish`]. False if they are no longer there.
    pub(crate) fn serve_joint(&mut self, ticket: Ticket, overdue: u64) -> bool {
        let total = self
            .queue
            .as_ref()
            .map_or(0, |queue| queue.cost_of(ticket.id));
        // The ticket that it was added to has just seen that both costs fit.
        let most = if ticket.is_added {
            Ok(0)
        } else {
            self.overdue(total)
        };
        most.map(|most| self.debit_backdated(ticket.cost, overdue.min(most)))
            .is_ok()
    }

    /// Takes `cost` for whoever is first, dated from when it was due.
    fn serve(&mut self, cost: u64) -> Result<(), Denied> {
        let overdue = self.overdue(cost)?;
        self.debit_backdated(cost, overdue);
        Ok(())
    }

    /// How far back a grant of `cost` to whoever is first may be dated, if it fits now.
    fn overdue(&mut self, cost: u64) -> Result<u64, Denied> {
        let (rule, now) = (self.rule, self.now);
        self.bucket.check(rule, now, 0, cost)?;
        // A log promises its count for every real window, so it is never backdated.
        let has_log = rule.meters().iter().any(Meter::is_log);
        let Some(queue) = self.queue.as_ref().filter(|_| !has_log) else {
            return Ok(0);
        };
        let earliest = queue.dated.clamp(now.mono.saturating_sub(SLACK), now.mono);
        let early = self.bucket.check(rule, now.at(earliest), 0, cost).err();
        Ok((now.mono - earliest).saturating_sub(early.map_or(0, |denied| denied.wait.nanos())))
    }

    fn debit_backdated(&mut self, cost: u64, nanos: u64) {
        let date = self.now.before(nanos);
        self.backdated = nanos;
        self.debit_at(date, cost);
        if let Some(queue) = self.queue {
            queue.dated = date.mono;
        }
    }

    /// How the bucket stands, in the terms of a grant.
    fn granted(&mut self) -> Granted {
        let (reset, backdated) = (self.debit_at(self.now, 0).reset, self.backdated);
        let remaining = self.available();
        self.backdated = backdated;
        Granted { remaining, reset }
    }
}

impl Ticket {
    /// The next number in the order of all lines.
    pub(crate) fn draw_number() -> u64 {
        static DRAWN: StaticU64 = StaticU64::new(1);
        // The numbers need only be distinct, and to rise for calls that are ordered otherwise.
        DRAWN.fetch_add(1, Relaxed)
    }

    /// When to give up. The slack lets a wait that was just met survive a late timer ahead of it.
    fn expiry(self) -> Option<u64> {
        self.deadline.map(|deadline| deadline.saturating_add(SLACK))
    }

    /// When to look again unprompted, while not first in line.
    fn alarm(self) -> Option<u64> {
        self.expiry().into_iter().chain(self.look_again).min()
    }
}

fn too_long(denied: Denied) -> Denied {
    let reason = Reason::WaitTooLong;
    Denied { reason, ..denied }
}
