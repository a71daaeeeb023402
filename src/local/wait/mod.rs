//! Waiting for tokens: one state machine, driven by a thread or by a future.

mod blocking;
#[cfg(feature = "tokio")]
mod future;

use std::task::Waker;
use std::time::Duration;

pub(crate) use blocking::acquire_blocking;
#[cfg(feature = "tokio")]
pub(crate) use future::{Acquire, acquire};

use crate::account::{Account, Manner, Patience, Ticket, Turn};
use crate::clock::{Alarm, nanos};
use crate::model::decision::{Decision, Reason};
use crate::store::{Intent, Place};

/// The decision, if it takes no waiting to reach one.
#[inline(always)]
pub(crate) fn at_once(place: &impl Place, cost: u64) -> Option<Decision> {
    match place.decide(cost, Manner::InTurn) {
        Err(denied) if denied.reason == Reason::Exhausted => None,
        decision => Some(decision),
    }
}

/// One caller's wait. Dropping it leaves the queue.
pub(crate) struct Waiting<P: Place> {
    place: P,
    cost: u64,
    patience: Patience,
    ticket: Option<Ticket>,
    alarm: Option<Alarm>,
}

pub(crate) enum Progress {
    Done(Decision),
    /// The waker will be woken; but if a time is given, look again after that long regardless.
    Pending(Option<Duration>),
}

impl<P: Place> Waiting<P> {
    pub(crate) fn new(place: P, cost: u64, max_wait: Option<Duration>) -> Self {
        Self {
            place,
            cost,
            patience: Patience::Bounded(max_wait.map(nanos)),
            ticket: None,
            alarm: None,
        }
    }

    /// Joins the queue, or looks again. `observe` sees the account as the final decision left it.
    pub(crate) fn step(
        &mut self,
        waker: &Waker,
        mut observe: impl FnMut(&mut Account<'_>),
    ) -> Progress {
        let (ticket, cost, patience) = (self.ticket, self.cost, self.patience);
        let (turn, now, moved) = self.place.update(Intent::Change, |account| {
            // A key that waited in an overflow bucket may have a slot by now. Only one of the two
            // may serve it, or both would grant a burst.
            let moved = ticket.filter(|ticket| ticket.shared && !account.shared);
            let turn = match ticket {
                Some(ticket) if moved.is_some() => account.transfer(ticket, waker),
                Some(ticket) => account.resume(ticket, waker),
                None => account.join(cost, patience, waker),
            };
            if let Turn::Done(_) = turn {
                observe(account);
            }
            (turn, account.now.mono, moved)
        });
        if let Some(ticket) = moved {
            self.leave(ticket);
        }
        match turn {
            Turn::Done(decision) => {
                (self.ticket, self.alarm) = (None, None);
                Progress::Done(decision)
            }
            Turn::Wait(ticket, until) => {
                self.ticket = Some(ticket);
                self.alarm = until.and_then(|at| self.place.time().mock_alarm(at, waker));
                let timer = until.filter(|_| self.alarm.is_none());
                Progress::Pending(timer.map(|at| Duration::from_nanos(at.saturating_sub(now))))
            }
        }
    }

    fn leave(&self, ticket: Ticket) {
        let intent = if ticket.shared {
            Intent::Overflow
        } else {
            Intent::Change
        };
        self.place.update(intent, |account| account.leave(ticket));
    }
}

impl<P: Place> Drop for Waiting<P> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.leave(ticket);
        }
    }
}
