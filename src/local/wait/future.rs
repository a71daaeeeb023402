//! Waiting as a future.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::joint::JointWait;
use super::waiting::{Progress, Wait, Waiting, at_once};
use crate::local::access::Planned;
use crate::local::claim::Claim;
use crate::model::decision::{Decision, Denied, Granted, in_registers};
use crate::model::request::Request;

/// The future of `acquire`. It is written by hand so that its first poll can be inlined: with the
/// tokens there, it then costs little more than `try_acquire`.
pub(crate) struct Acquiring<'a, B> {
    /// Until the first poll.
    bucket: Option<B>,
    request: Request,
    max_wait: Option<Duration>,
    wait: Option<BoxedWait<'a>>,
}

/// Behind a `dyn`, so that dropping a future which never waited is one test.
type BoxedWait<'a> = Pin<Box<dyn Future<Output = Decision> + Send + Sync + 'a>>;

impl<B> Unpin for Acquiring<'_, B> {}

impl<'a, B: Planned + Send + Sync + 'a> Acquiring<'a, B> {
    #[inline]
    pub(crate) fn new(bucket: B, request: Request, max_wait: Option<Duration>) -> Self {
        Self {
            bucket: Some(bucket),
            request,
            max_wait,
            wait: None,
        }
    }

    #[cold]
    fn start(bucket: B, request: Request, max_wait: Option<Duration>) -> BoxedWait<'a> {
        let mut acquire = Acquire::new(Waiting::new(bucket, request, max_wait));
        Box::pin(poll_fn(move |context| acquire.poll(context)))
    }
}

impl<'a, B: Planned + Send + Sync + 'a> Future for Acquiring<'a, B> {
    type Output = Decision;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        let this = self.get_mut();
        within_budget(
            context,
            #[inline(always)]
            |context| {
                if let Some(bucket) = this.bucket.take() {
                    if let Some(decision) = at_once(&bucket, this.request) {
                        return Poll::Ready(decision);
                    }
                    this.wait = Some(Self::start(bucket, this.request, this.max_wait));
                }
                let wait = this.wait.as_mut().expect("it is not polled after its end");
                wait.as_mut().poll(context).map(in_registers)
            },
        )
    }
}

/// Waits until every claim can be granted, and takes them all at one instant.
///
/// Waiting for one limiter and then for the next lets calls bunch up, since the first grant is used
/// later than it was made. Here the caller has the same place in each limiter's line, so it is not
/// starved, and the order of the claims does not matter. It fails at once if a cost can never fit or
/// a quota's `queue` has no room; [`Denied::claim_index`] says whose.
///
/// While it waits at one limiter, it lets others pass at the rest. A limiter keeps tokens for it only
/// if its other claims are due within the longest time that this limiter has made it wait. If any
/// claim is a background one, the call waits in every line as the one with the largest reserve does.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use penstock::{Limiter, acquire_all};
///
/// let requests = Limiter::new("500/min".parse()?)?;
/// let tokens = Limiter::new("600_000/min burst 10_000".parse()?)?;
/// acquire_all(&[&requests.claim(1), &tokens.claim(3_500)]).await?;
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// Nothing is taken until the poll that returns the grant, so dropping the future only gives up its
/// places. A future that is kept but no longer polled holds up those behind it.
pub async fn acquire_all(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    let mut acquire = Acquire::new(JointWait::new(claims));
    poll_fn(|context| within_budget(context, |context| acquire.poll(context))).await
}

/// Makes a decision count towards tokio's budget, so that a loop of them lets other tasks run.
#[inline(always)]
pub(crate) fn within_budget(
    context: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<Decision>,
) -> Poll<Decision> {
    #[cfg(feature = "tokio")]
    let budget = ready!(tokio::task::coop::poll_proceed(context));
    let decision = ready!(poll(context));
    #[cfg(feature = "tokio")]
    budget.made_progress();
    Poll::Ready(decision)
}

/// A [`Wait`] and its timer. It needs no pinning, so adapters can hold one in a field.
pub(crate) struct Acquire<W> {
    pub(crate) wait: W,
    /// Only the first in line, those behind an adapter, and those with a longest wait have one.
    timer: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

impl<W: Wait> Acquire<W> {
    pub(crate) fn new(wait: W) -> Self {
        Self { wait, timer: None }
    }

    #[inline(never)]
    pub(crate) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Decision> {
        loop {
            self.timer = None;
            match self.wait.step(context.waker()) {
                Progress::Done(decision) => return Poll::Ready(decision),
                Progress::Pending(None) => return Poll::Pending,
                Progress::Pending(Some(time)) => {
                    let timer = self.sleep(time);
                    ready!(self.timer.insert(timer).as_mut().poll(context));
                }
            }
        }
    }

    /// With the feature `async`, tokio's timer is used only for tokio's clock, since the task may
    /// be on another executor.
    pub(crate) fn sleep(&self, time: Duration) -> Pin<Box<dyn Future<Output = ()> + Send + Sync>> {
        #[cfg(all(feature = "tokio", feature = "async"))]
        if self.wait.follows_tokio() {
            return Box::pin(tokio::time::sleep(time));
        }
        #[cfg(feature = "async")]
        return Box::pin(futures_timer::Delay::new(time));
        #[cfg(not(feature = "async"))]
        Box::pin(tokio::time::sleep(time))
    }
}
