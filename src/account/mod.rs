//! Everything that can be done to one key's balance, in plain single-threaded code.
//!
//! An operation may run more than once, on a copy, until its result is stored. So it changes
//! nothing but the [`Account`] that it is given.

mod queue;
#[cfg(feature = "http")]
mod report;
mod turn;

use smallvec::SmallVec;

pub(crate) use queue::Wakeups;
#[cfg(feature = "http")]
pub(crate) use report::{Report, Standing};
pub(crate) use turn::{Patience, Ticket, Turn};

use self::queue::Queue;
use crate::algorithm::{Change, Now, Rule, States};
use crate::model::decision::{Decision, Granted};
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Limit;

/// All that is kept for one key.
#[derive(Debug)]
pub(crate) struct Books {
    pub(crate) states: States,
    queue: Option<Box<Queue>>,
}

impl Books {
    #[inline]
    pub(crate) fn new(states: States) -> Self {
        let queue = None;
        Self { states, queue }
    }

    #[inline]
    pub(crate) fn has_queue(&self) -> bool {
        self.queue.is_some()
    }

    /// The tokens that waiters are in line for.
    #[inline]
    fn queued(&self) -> u128 {
        self.queue.as_ref().map_or(0, |queue| queue.tokens())
    }

    /// Whether forgetting these books would change nothing, at `now` or later.
    #[inline]
    pub(crate) fn is_idle(&mut self, rule: &Rule, now: Now) -> bool {
        self.queued() == 0 && rule.is_full(&mut self.states, now)
    }

    /// Moves to another rule. Every waiter is woken, since its cost may no longer fit.
    pub(crate) fn carry(&mut self, change: &Change<'_>, now: Now, wakeups: &mut Wakeups) {
        self.states = change.carry(&self.states, now);
        if let Some(queue) = &mut self.queue {
            queue.restart(now.mono);
            queue.wake_all(wakeups);
        }
    }
}

/// How a request treats a queue whose waiters are all due, with tokens to spare.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// Takes the spare tokens, which delays nobody.
    Try,
    /// Leaves them, so that waits end in the order in which they began.
    InTurn,
}

/// Proof of a debit, with which it can be taken back.
pub(crate) struct Receipt {
    cost: u64,
    date: Now,
    marks: SmallVec<[u128; 2]>,
}

/// One key's books, open at one moment.
pub(crate) struct Account<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) books: &'a mut Books,
    pub(crate) now: Now,
    /// Whether this is an overflow bucket. Credit to one would go to other keys too.
    pub(crate) shared: bool,
    /// Set by whatever has to be stored.
    pub(crate) changed: bool,
    pub(crate) wakeups: &'a mut Wakeups,
}

impl Account<'_> {
    #[inline]
    pub(crate) fn available(&mut self) -> u64 {
        if self.books.has_queue() {
            self.pay_for_adapters(None);
        }
        let balance = self.rule.balance(&mut self.books.states, self.now).max(0);
        (balance as u128).saturating_sub(self.books.queued()) as u64
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, cost: u64, manner: Manner) -> Decision {
        if self.books.has_queue() {
            return self.take_beside_queue(cost, manner);
        }
        let decision = self.rule.take(&mut self.books.states, self.now, cost);
        self.changed |= cost > 0 && decision.is_ok();
        decision
    }

    #[inline(always)]
    fn debit(&mut self, cost: u64) -> Granted {
        self.changed |= cost > 0;
        if let Some(queue) = &mut self.books.queue {
            queue.forecast = None;
        }
        let mut granted = self.rule.debit(&mut self.books.states, self.now, cost);
        granted.remaining =
            u128::from(granted.remaining).saturating_sub(self.books.queued()) as u64;
        granted
    }

    pub(crate) fn take_up_to(&mut self, tokens: u64) -> u64 {
        let taken = tokens.min(self.available());
        // Even a debit of 0 would cap the bucket, and so cost a late waiter its slack.
        if taken > 0 {
            self.debit(taken);
        }
        taken
    }

    pub(crate) fn refund(&mut self, tokens: u64) {
        if !self.shared {
            self.rule.credit(&mut self.books.states, self.now, tokens);
            self.adjusted();
        }
    }

    pub(crate) fn reset(&mut self) {
        if !self.shared {
            self.books.states = self.rule.full(self.now);
            self.adjusted();
        }
    }

    pub(crate) fn charge(&mut self, tokens: u64) -> Result<(), Error> {
        let (room, limit) = self.rule.headroom(&mut self.books.states, self.now);
        if tokens > room {
            return Err(debt_limit(limit, limit.max_debt(), tokens, room));
        }
        self.debit(tokens);
        Ok(())
    }

    /// Takes `cost` at this very moment, so that [`Account::undo`] can take it back.
    pub(crate) fn take_with_receipt(&mut self, cost: u64) -> (Decision, Receipt) {
        let decision = self.take(cost, Manner::Try);
        let (date, marks) = (self.now, self.rule.marks(&self.books.states));
        (decision, Receipt { cost, date, marks })
    }

    /// Takes a debit back, unless the books have moved on since. Refill may by then have replaced
    /// the tokens and another call spent them, so that a credit would mint them.
    pub(crate) fn undo(&mut self, receipt: &Receipt) {
        if !self.shared && self.rule.marks(&self.books.states) == receipt.marks {
            self.rule
                .credit(&mut self.books.states, receipt.date, receipt.cost);
            self.adjusted();
        }
    }

    /// After a credit: the head may be due sooner, but not before the credit was made.
    fn adjusted(&mut self) {
        self.changed = true;
        if let Some(queue) = &mut self.books.queue {
            queue.restart(self.now.mono);
            queue.wake_head(self.wakeups);
        }
    }
}

/// The error for a charge of `tokens` to a limit that holds a debt of `most` and has `room` left.
pub(crate) fn debt_limit(limit: &Limit, most: u64, tokens: u64, room: u64) -> Error {
    let message = format!(
        "cannot charge {tokens} tokens: `{limit}` holds a debt of at most {most}, \
         so the valid range is now 0 to {room}"
    );
    Error::new(ErrorKind::DebtLimit, message)
}
