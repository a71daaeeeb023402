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
//! A waiter who is passed by a more urgent one keeps its timer, and finds out when that fires.

use alloc::boxed::Box;
use core::task::Waker;

use super::open::{Mode, OpenAccount};
use super::queue::{Position, Queue};
use crate::model::decision::{Decision, Denied, Granted, Reason, Span};
use crate::model::limits::Refund;
use crate::model::meter::Meter;
use crate::model::request::Request;
use crate::model::standing::{Receipt, Standing};

/// The most by which a grant is backdated, in nanoseconds.
const SLACK: u64 = 5_000_000;

/// A place in line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    position: Position,
    cost: u64,
    deadline: Option<u64>,
    joined: u64,
    /// When to look for an adapter that is holding up the line, if there was one ahead.
    look_again: Option<u64>,
    /// Whether its caller also waits in other lines, and so says when it is served.
    is_joint: bool,
}

/// How a caller joins a line.
#[derive(Clone, Copy)]
pub(crate) enum Joining {
    /// Within the quota's queue, for at most this many nanoseconds if given.
    Alone(Option<u64>),
    /// Within the quota's queue, at the position that the caller has in several lines.
    Jointly(Position),
    /// At the position from which a joint waiter stood aside, however long the line is by now.
    Again(Position),
    /// However long the line is, for an adapter has nobody to report a denial to.
    #[cfg(any(feature = "tokio", feature = "async"))]
    AsAdapter,
}

pub(crate) enum Turn {
    Done(Decision),
    /// Others go first. Come back when woken, or at the ticket's [alarm](Ticket::alarm).
    Behind(Ticket),
    /// It is first in line, and its tokens come in this many nanoseconds.
    Early(Ticket, u64),
    /// A joint waiter is first in line, and has been due for this many nanoseconds.
    Due(Ticket, u64),
}

impl OpenAccount<'_> {
    /// The end of [`OpenAccount::take`], for a request that fits although there is a queue.
    #[inline(never)]
    pub(super) fn take_beside_queue(&mut self, request: Request, mode: Mode) -> Decision {
        let Some(queue) = self.queue.as_deref().filter(|_| request.cost > 0) else {
            return Ok(self.granted());
        };
        if queue.tokens(request.reserve) > 0 {
            if mode == Mode::InTurn && queue.has_waiter_before(request.reserve) {
                return Err(Denied::new(Some(Span::ZERO), self.available(None)));
            }
        } else if self.now.mono.saturating_sub(queue.dated) >= SLACK {
            self.queue.take_if(|queue| queue.is_vacant());
        } else if mode == Mode::InTurn {
            return self.serve(0, request).map(|()| self.granted());
        }
        Ok(self.debit(request.cost))
    }

    /// Grants `request` now, denies it, or puts it in line. A joint waiter is granted nothing yet.
    pub(crate) fn join(
        &mut self,
        request: Request,
        how: Joining,
        waker: &mut Option<Waker>,
    ) -> Turn {
        let (size, max_wait, joint) = match how {
            Joining::Alone(max_wait) => (self.rule.queue_size(), max_wait, None),
            Joining::Jointly(position) => (self.rule.queue_size(), None, Some(position)),
            Joining::Again(position) => (None, None, Some(position)),
            #[cfg(any(feature = "tokio", feature = "async"))]
            Joining::AsAdapter => (None, None, None),
        };
        let decision = match joint {
            None => self.take(request, Mode::InTurn),
            Some(_) => {
                (self.check(request, Mode::InTurn)).and(Err(Denied::new(Some(Span::ZERO), 0)))
            }
        };
        let denied = match decision {
            Err(denied) if denied.is_early() => denied,
            decision => return Turn::Done(decision),
        };
        let (wait, now) = (denied.wait.nanos(), self.now.mono);
        let in_line = self.queued(request.reserve).saturating_add(request.cost);
        if let Some(size) = size.filter(|&size| in_line > size) {
            if wait > 0 {
                return Turn::Done(Err(self.queue_full(denied, size, request)));
            } else if joint.is_none() {
                return Turn::Done(Ok(self.debit(request.cost)));
            }
        }
        if max_wait.is_some_and(|max_wait| wait > max_wait) {
            return Turn::Done(Err(too_long(denied)));
        }

        self.changed = true;
        let queue = self.queue.get_or_insert_with(|| Box::new(Queue::new(now)));
        let position = joint.unwrap_or_else(|| Position::last(request.reserve));
        let ticket = Ticket {
            position,
            cost: request.cost,
            deadline: max_wait.map(|max_wait| now.saturating_add(max_wait)),
            joined: now,
            look_again: (queue.has_adapters() && joint.is_none())
                .then(|| now.saturating_add(wait).saturating_add(SLACK)),
            is_joint: joint.is_some(),
        };
        queue.push(position, request);
        if ticket.is_joint {
            return self.resume(ticket, waker);
        }
        #[cfg(any(feature = "tokio", feature = "async"))]
        if let Joining::AsAdapter = how {
            queue.mark_adapter(position, self.wakeups);
        }
        queue.set_waker(position, waker.take(), self.wakeups);
        match queue.is_first(position) {
            true => Turn::Early(ticket, wait),
            false => Turn::Behind(ticket),
        }
    }

    /// Looks again for a waiter. [`Turn::Done`] has taken it out of the line.
    pub(crate) fn resume(&mut self, ticket: Ticket, waker: &mut Option<Waker>) -> Turn {
        self.pay_for_adapters(Some(ticket.position));
        match self.turn(ticket) {
            Ok(Some(turn)) => {
                if let Some(queue) = self.queue {
                    if ticket.is_joint {
                        let holds = matches!(turn, Turn::Due(..));
                        queue.set_holding(ticket.position, holds, self.wakeups);
                        queue.set_being_served(ticket.position, false);
                    }
                    queue.set_waker(ticket.position, waker.take(), self.wakeups);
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
            queue.remove(ticket.position, ticket.cost, self.wakeups);
        }
        self.granted()
    }

    /// Takes a waiter that gives up, or stands aside, out of the line.
    pub(crate) fn leave(&mut self, ticket: Ticket) {
        if let Some(queue) = self.queue {
            queue.withdraw(ticket.position, ticket.cost, self.wakeups);
            if let Some(Some(receipt)) = queue.collect(ticket.position) {
                self.give_back(&Refund::of(&receipt, ticket.cost));
            }
            self.queue.take_if(|queue| queue.is_vacant());
        }
    }

    /// How a waiter waits on, or `None` if its tokens have been taken.
    fn turn(&mut self, mut ticket: Ticket) -> Result<Option<Turn>, Denied> {
        let (now, position) = (self.now.mono, ticket.position);
        let queue = self.queue.as_mut().expect("a ticket keeps its queue");
        if let Some(paid) = queue.collect(position) {
            return self.collect(paid).map(|()| None);
        }
        let request = queue.request_of(position);
        let held = queue
            .is_first(position)
            .then(|| queue.held_before(position));
        // If no limit could hold both, it is behind the holders, and the last to go wakes it.
        let fits_beside = |&held: &u64| {
            let both = held.saturating_add(request.needs());
            held == 0 || self.rule.limits().all(|limit| both <= limit.burst())
        };
        let never_fits = !request.can_fit(self.rule);
        if let Some(held) = held.filter(fits_beside).or(never_fits.then_some(0)) {
            let denied = match self.overdue(held, request) {
                Ok(overdue) if ticket.is_joint => return Ok(Some(Turn::Due(ticket, overdue))),
                Ok(overdue) => {
                    self.debit_backdated(request.cost, overdue);
                    return Ok(None);
                }
                Err(denied) if denied.is_early() => denied,
                Err(denied) => return Err(denied),
            };
            let wait = denied.wait.nanos();
            if (ticket.expiry()).is_some_and(|expiry| expiry < now.saturating_add(wait)) {
                return Err(too_long(denied));
            }
            return Ok(Some(Turn::Early(ticket, wait)));
        }
        if ticket.expiry().is_some_and(|expiry| now >= expiry) {
            queue.withdraw(position, ticket.cost, self.wakeups);
            self.check(request, Mode::InTurn).map_err(too_long)?;
            self.debit(request.cost);
            return Ok(None);
        }
        if ticket.look_again.is_none_or(|time| now >= time) {
            // Each pause is a share of the wait so far, so a long delay takes few looks.
            let pause = SLACK.max((now - ticket.joined) / 16);
            ticket.look_again = queue.has_adapters().then(|| now.saturating_add(pause));
        }
        Ok(Some(Turn::Behind(ticket)))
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
    pub(crate) fn pay_for_adapters(&mut self, asking: Option<Position>) {
        while let Some(queue) = self.queue.as_deref()
            && let Some((position, request)) = queue.leading_adapter()
            && Some(position) != asking
        {
            let paid = match self.serve(queue.held_before(position), request) {
                Err(denied) if denied.is_early() => break,
                // A portion that no longer fits is asked for again, smaller, so it cannot stay here.
                Err(_) => None,
                Ok(()) => {
                    let mut standing = Standing::default();
                    self.report(&mut standing);
                    Some(Receipt::new(request.cost, standing))
                }
            };
            self.backdated = 0;
            if let Some(queue) = self.queue {
                queue.dismiss(position, paid, self.wakeups);
            }
        }
    }

    /// Takes the tokens of a joint waiter that was [due](Turn::Due), dated up to `overdue` back.
    /// It keeps its place until [`OpenAccount::finish`]. False if they are no longer there.
    pub(crate) fn serve_joint(&mut self, ticket: Ticket, overdue: u64) -> bool {
        let queue = self.queue.as_mut().expect("a ticket keeps its queue");
        let (held, all) = (
            queue.held_before(ticket.position),
            queue.request_of(ticket.position),
        );
        let most = match queue.set_being_served(ticket.position, true) {
            true => Ok(0),
            false => self.overdue(held, all),
        };
        most.map(|most| self.debit_backdated(ticket.cost, overdue.min(most)))
            .is_ok()
    }

    /// Takes the cost of whoever is first, beside `held` tokens, dated from when it was due.
    fn serve(&mut self, held: u64, request: Request) -> Result<(), Denied> {
        let overdue = self.overdue(held, request)?;
        self.debit_backdated(request.cost, overdue);
        Ok(())
    }

    /// How far back a grant to whoever is first may be dated, if it fits now beside `held` tokens.
    fn overdue(&mut self, held: u64, request: Request) -> Result<u64, Denied> {
        let (rule, now) = (self.rule, self.now);
        self.fits(held, request)?;
        // A log promises its count for every real window, so it is never backdated.
        let has_log = rule.meters().iter().any(Meter::is_log);
        let Some(queue) = self.queue.as_ref().filter(|_| !has_log) else {
            return Ok(0);
        };
        let earliest = queue.dated.clamp(now.mono.saturating_sub(SLACK), now.mono);
        let early = self
            .bucket
            .check(rule, now.at(earliest), held, request.needs())
            .err();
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
        let remaining = self.available(None);
        self.backdated = backdated;
        Granted { remaining, reset }
    }
}

impl Ticket {
    /// When to give up. The slack lets a wait that was just met survive a late timer ahead of it.
    fn expiry(self) -> Option<u64> {
        self.deadline.map(|deadline| deadline.saturating_add(SLACK))
    }

    /// When to look again unprompted, while not first in line.
    pub(crate) fn alarm(self) -> Option<u64> {
        self.expiry().into_iter().chain(self.look_again).min()
    }
}

fn too_long(denied: Denied) -> Denied {
    let reason = Reason::WaitTooLong;
    Denied { reason, ..denied }
}
