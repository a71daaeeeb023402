//! One caller's wait in one line.

use std::task::Waker;
use std::time::Duration;

use crate::clock::Alarm;
use crate::local::access::{Line, Planned};
use crate::local::account::{Joining, Mode, OpenAccount, Ticket, Turn};
use crate::local::operations::Take;
use crate::local::verbs::attempt;
use crate::model::decision::{Decision, in_registers};
use crate::model::request::Request;
use crate::model::standing::Standing;
use crate::model::time::nanos;

/// The decision, if it takes no waiting to reach one.
#[inline(always)]
pub(crate) fn at_once(bucket: &impl Planned, request: Request) -> Option<Decision> {
    let decision = match request.reserve {
        None => bucket.run(Take(request.cost, Mode::InTurn)),
        Some(_) => in_registers(attempt(bucket, request, Mode::InTurn)),
    };
    is_final(&decision).then_some(decision)
}

#[inline]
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
    /// How long after its last step a real timer has to wake it.
    pub(super) timer: Option<Duration>,
    /// A mock clock keeps the timer itself.
    alarm: Option<Alarm>,
}

impl Place {
    /// Joins `line`, or looks again. `on_done` sees the account as a decision left it.
    pub(super) fn step(
        &mut self,
        line: &dyn Line,
        request: Request,
        how: Joining,
        waker: &Waker,
        mut on_done: impl FnMut(&mut OpenAccount<'_>),
    ) -> Turn {
        // Cloning or dropping a waker runs a task's code, so it is not done while the slot is held.
        let (mut spare, mut result, ticket) = (Some(waker.clone()), None, &mut self.ticket);
        line.with_account(ticket.is_none(), &mut |account| {
            let turn = match *ticket {
                Some(ticket) => account.resume(ticket, &mut spare),
                None => account.join(request, how, &mut spare),
            };
            *ticket = match turn {
                Turn::Behind(ticket) | Turn::Early(ticket, _) | Turn::Due(ticket, _) => {
                    Some(ticket)
                }
                Turn::Done(_) => None,
            };
            if ticket.is_none() {
                on_done(account);
            }
            result = Some((turn, account.now.mono));
        });
        let (turn, now) = result.expect("the work has run");
        let wake_at = match turn {
            Turn::Behind(ticket) => ticket.alarm(),
            Turn::Early(_, wait) => Some(now.saturating_add(wait)),
            Turn::Due(..) | Turn::Done(_) => None,
        };
        self.alarm = None;
        self.alarm = wake_at.and_then(|at| line.time().mock_alarm(at, waker));
        let wake_at = wake_at.filter(|_| self.alarm.is_none());
        self.timer = wake_at.map(|at| Duration::from_nanos(at.saturating_sub(now)));
        turn
    }

    pub(super) fn leave(&mut self, line: &dyn Line) {
        (self.timer, self.alarm) = (None, None);
        if let Some(ticket) = self.ticket.take() {
            line.with_account(false, &mut |account| account.leave(ticket));
        }
    }
}

pub(crate) struct Waiting<L: Line> {
    line: L,
    request: Request,
    how: Joining,
    place: Place,
    /// If there is one, it is overwritten with how the decision left the bucket.
    pub(crate) standing: Option<Box<Standing>>,
}

impl<L: Line> Waiting<L> {
    /// The line's plan, if it has one, is valid.
    pub(crate) fn new(line: L, request: Request, max_wait: Option<Duration>) -> Self {
        Self {
            line,
            request,
            how: Joining::Alone(max_wait.map(nanos)),
            place: Place::default(),
            standing: None,
        }
    }

    /// A wait that the quota's `queue` does not turn away, and that may stop being polled.
    #[cfg(any(feature = "tokio", feature = "async"))]
    pub(crate) fn for_adapter(line: L, cost: u64) -> Self {
        let mut waiting = Self::new(line, Request::plain(cost), None);
        waiting.how = Joining::AsAdapter;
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
            .step(&self.line, self.request, self.how, waker, report)
        {
            Turn::Done(decision) => Progress::Done(decision),
            _ => Progress::Pending(self.place.timer),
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
