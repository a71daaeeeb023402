//! Waiting as a future, on tokio's timer.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::{Progress, Waiting, at_once};
use crate::account::{Account, Patience};
use crate::model::decision::Decision;
use crate::store::Place;

#[inline(always)]
pub(crate) async fn acquire(place: impl Place, cost: u64, max_wait: Option<Duration>) -> Decision {
    if let Some(decision) = at_once(&place, cost) {
        return decision;
    }
    let mut acquire = Acquire::new(place, cost, max_wait);
    poll_fn(|context| acquire.poll(context, |_| ())).await
}

/// A [`Waiting`] and its timer. It needs no pinning, so adapters can hold one in a field.
pub(crate) struct Acquire<P: Place> {
    waiting: Waiting<P>,
    /// Only the first in line, those behind an adapter, and those with a longest wait have one.
    timer: Option<Pin<Box<Sleep>>>,
}

impl<P: Place> Acquire<P> {
    pub(crate) fn new(place: P, cost: u64, max_wait: Option<Duration>) -> Self {
        Self {
            waiting: Waiting::new(place, cost, max_wait),
            timer: None,
        }
    }

    /// A wait that the quota's `queue` does not turn away, and that may stop being polled.
    pub(crate) fn for_adapter(place: P, cost: u64) -> Self {
        let mut acquire = Self::new(place, cost, None);
        acquire.waiting.patience = Patience::Adapter;
        acquire
    }

    /// `observe` sees the account as the decision left it.
    pub(crate) fn poll(
        &mut self,
        context: &mut Context<'_>,
        mut observe: impl FnMut(&mut Account<'_>),
    ) -> Poll<Decision> {
        loop {
            self.timer = None;
            match self.waiting.step(context.waker(), &mut observe) {
                Progress::Done(decision) => return Poll::Ready(decision),
                Progress::Pending(None) => return Poll::Pending,
                Progress::Pending(Some(time)) => {
                    ready!(
                        self.timer
                            .insert(Box::pin(sleep(time)))
                            .as_mut()
                            .poll(context)
                    );
                }
            }
        }
    }
}
