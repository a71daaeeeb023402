//! One caller's wait in one line.

use std::task::Waker;
use std::time::Duration;

use crate::clock::{Alarm, Timeline};
use crate::local::access::{Access, Line};
use crate::local::account::{Mode, OpenAccount, Patience, Ticket, Turn};
use crate::local::operations::Take;
use crate::model::decision::Decision;
use crate::model::standing::Standing;
use crate::model::time::nanos;

/// The decision, if it takes no waiting to reach one.
#[inline(always)]
pub(crate) fn at_once(bucket: &impl Access, cost: u64) -> Option<Decision> {
    Some(bucket.run(Take(cost, Mode::InTurn))).filter(is_final)
}

#[inline(always)]
pub(super) fn is_final(decision: &Decision) -> bool {
    !decision.as_ref().is_err_and(|denied| denied.is_early())
}

/// A wait that a thread or a future drives. Dropping it leaves every line.
pub(crate) trait Wait {
    /// Joins the line, or looks again.
    fn step(&mut self, waker: &Waker) -> Progress;

    /// Whether it has to sleep on tokio's timer, because it follows tokio's clock.
    #[cfg(all(feature = "tokio", feature = "async"))]
    fn follows_tokio(&self) -> bool;
}

pub(crate) enum Progress {
    Done(Decision),
    /// The waker will be woken; but if a time is given, look again after that long regardless.
    Pending(Option<Duration>),
}

/// A caller's place in a line, once it has one.
#[derive(Default)]
pub(super) struct Place {
    pub(super) ticket: Option<Ticket>,
    alarm: Option<Alarm>,
}

impl Place {
    /// Joins `line` for `cost`, or looks again. `on_done` sees the account as a decision left it.
    /// A time in the result is how long from now.
    pub(super) fn step(
        &mut self,
        (line, cost, patience): (&dyn Line, u64, Patience),
        waker: &Waker,
        mut on_done: impl FnMut(&mut OpenAccount<'_>),
    ) -> Turn {
        // Cloning or dropping a waker runs a task's code, so it is not done while the slot is held.
        let (mut spare, mut result, ticket) = (Some(waker.clone()), None, &mut self.ticket);
        line.with_account(ticket.is_none(), &mut |account| {
            let turn = match *ticket {
                Some(ticket) => account.resume(ticket, &mut spare),
                None => account.join(cost, patience, &mut spare),
            };
            *ticket = match turn {
                Turn::Wait(ticket, _) | Turn::Due(ticket, _) => Some(ticket),
                Turn::Done(_) => None,
            };
            if ticket.is_none() {
                on_done(account);
            }
            result = Some((turn, account.now.mono));
        });
        self.alarm = None;
        match result.expect("the work has run") {
            (Turn::Wait(ticket, Some(at)), now) => {
                Turn::Wait(ticket, self.set_alarm(line.time(), (at, now), waker))
            }
            (turn, _) => turn,
        }
    }

    /// How long a real timer has to run, unless the clock is a mock, which keeps its own.
    fn set_alarm(&mut self, time: &Timeline, (at, now): (u64, u64), waker: &Waker) -> Option<u64> {
        self.alarm = time.mock_alarm(at, waker);
        self.alarm.is_none().then(|| at.saturating_sub(now))
    }

    pub(super) fn leave(&mut self, line: &dyn Line) {
        if let Some(ticket) = self.ticket.take() {
            line.with_account(false, &mut |account| account.leave(ticket));
        }
    }
}

pub(crate) struct Waiting<L: Line> {
    line: L,
    cost: u64,
    patience: Patience,
    place: Place,
    /// If there is one, it is overwritten with how the decision left the bucket.
    pub(crate) standing: Option<Box<Standing>>,
}

impl<L: Line> Waiting<L> {
    pub(crate) fn new(line: L, cost: u64, max_wait: Option<Duration>) -> Self {
        Self {
            line,
            cost,
            patience: Patience::Bounded(max_wait.map(nanos)),
            place: Place::default(),
            standing: None,
        }
    }

    /// A wait that the quota's `queue` does not turn away, and that may stop being polled.
    #[cfg(any(feature = "tokio", feature = "async"))]
    pub(crate) fn for_adapter(line: L, cost: u64) -> Self {
        let mut waiting = Self::new(line, cost, None);
        waiting.patience = Patience::Adapter;
        waiting
    }
}

impl<L: Line> Wait for Waiting<L> {
    fn step(&mut self, waker: &Waker) -> Progress {
        let report = |account: &mut OpenAccount<'_>| {
            self.standing
                .iter_mut()
                .for_each(|standing| account.report(standing));
        };
        match self
            .place
            .step((&self.line, self.cost, self.patience), waker, report)
        {
            Turn::Done(decision) => Progress::Done(decision),
            Turn::Wait(_, time) => Progress::Pending(time.map(Duration::from_nanos)),
            Turn::Due(..) => unreachable!("only a joint waiter is left to serve itself"),
        }
    }

    #[cfg(all(feature = "tokio", feature = "async"))]
    fn follows_tokio(&self) -> bool {
        self.line.time().is_tokio()
    }
}

impl<L: Line> Drop for Waiting<L> {
    fn drop(&mut self) {
        self.place.leave(&self.line);
    }
}
