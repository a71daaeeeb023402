//! How an adapter waits for its tokens.

use std::borrow::Borrow;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::{Sleep, sleep};

use crate::local::limiter::{Handle, Limiter};
use crate::local::wait::{Acquire, Waiting};
use crate::model::quota::{Kind, Limit};

/// The most bytes paid for at once, which is also the most that a reader buffers.
pub(super) const MAX_PORTION: usize = 256 * 1024;

/// How often an adapter under a count of 0 looks for a new quota.
const PAUSE: Duration = Duration::from_millis(100);

/// Pays for one direction of an adapter.
pub(super) struct Payer<L: Borrow<Limiter> + Clone> {
    limiter: L,
    state: State<L>,
}

enum State<L: Borrow<Limiter> + Clone> {
    Idle,
    /// In line for this many tokens.
    Waiting(Acquire<Waiting<Handle<L>>>, usize),
    /// The quota admits nothing.
    Paused(Pin<Box<Sleep>>),
}

/// Tokens that were just taken. Those not kept go back when it is dropped.
pub(super) struct Payment<'a> {
    limiter: &'a Limiter,
    unused: usize,
}

impl<L: Borrow<Limiter> + Clone> Payer<L> {
    pub(super) fn new(limiter: L) -> Self {
        let state = State::Idle;
        Self { limiter, state }
    }

    pub(super) fn limiter(&self) -> &Limiter {
        self.limiter.borrow()
    }

    /// Waits for at least one token. It asks for no more than `wanted`, but a wait that an earlier
    /// call began may bring more.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        wanted: usize,
    ) -> Poll<Payment<'_>> {
        loop {
            // A loop over an adapter whose tokens are always there must still let other tasks run.
            let budget = ready!(coop::poll_proceed(context));
            self.state = match &mut self.state {
                State::Idle => {
                    let portion = portion(self.limiter.borrow(), wanted);
                    let handle = Handle(self.limiter.clone());
                    State::Waiting(
                        Acquire::new(Waiting::for_adapter(handle, portion as u64)),
                        portion,
                    )
                }
                State::Waiting(acquire, portion) => {
                    let decision = ready!(acquire.poll(context));
                    budget.made_progress();
                    if decision.is_ok() {
                        let unused = *portion;
                        self.state = State::Idle;
                        let limiter = self.limiter.borrow();
                        return Poll::Ready(Payment { limiter, unused });
                    }
                    // The portion no longer fits the quota, or its turn has passed.
                    let quota = self.limiter.borrow().quota();
                    match quota.limits().iter().any(|limit| limit.count() == 0) {
                        true => State::Paused(Box::pin(sleep(PAUSE))),
                        false => State::Idle,
                    }
                }
                State::Paused(timer) => {
                    ready!(timer.as_mut().poll(context));
                    State::Idle
                }
            };
        }
    }

    /// Gives up any place in line, and says whether there was a wait.
    pub(super) fn cancel(&mut self) -> bool {
        !matches!(std::mem::replace(&mut self.state, State::Idle), State::Idle)
    }
}

impl Payment<'_> {
    pub(super) fn tokens(&self) -> usize {
        self.unused
    }

    pub(super) fn keep(mut self, used: usize) {
        self.unused = self.unused.saturating_sub(used);
    }
}

impl Drop for Payment<'_> {
    fn drop(&mut self) {
        if self.unused > 0 {
            self.limiter.refund(self.unused as u64);
        }
    }
}

/// How much of `wanted` to ask for.
fn portion(limiter: &Limiter, wanted: usize) -> usize {
    if wanted == 1 {
        return 1;
    }
    let most = |limit: &Limit| match limit.kind() {
        // A bucket keeps what a large portion leaves over.
        Kind::Bucket | Kind::Leaky => limit.burst(),
        // A window loses it, so this is what can be had at once, or else a slice of under 1%.
        _ => limiter.available().max(limit.burst().div_ceil(256)),
    };
    let wanted = wanted.min(MAX_PORTION) as u64;
    let portion = limiter
        .quota()
        .limits()
        .iter()
        .map(most)
        .fold(wanted, u64::min);
    portion.max(1) as usize
}
