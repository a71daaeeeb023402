//! Waits that the loom models poll by hand. They need a mock clock, and neither a timer nor parking.

use std::future::poll_fn;
use std::task::Poll;

use super::access::Planned;
use super::verbs::Verbs;
use super::wait::{JointWait, Progress, Wait, Waiting, at_once};
use crate::{Claim, Denied, Granted, Key, KeyedLimiter, Limiter, LimiterView};

/// `Limiter::acquire`, without its timer.
pub async fn acquire(limiter: &Limiter, cost: u64) -> Result<Granted, Denied> {
    acquire_through(limiter.view(), cost).await
}

/// `LimiterView::acquire`, without its timer.
pub async fn acquire_through(view: LimiterView<'_>, cost: u64) -> Result<Granted, Denied> {
    acquire_from(view.verbs(), cost).await
}

/// `KeyedLimiter::acquire`, without its timer.
pub async fn acquire_key<K: Key>(
    limiter: &KeyedLimiter<K>,
    key: &K,
    cost: u64,
) -> Result<Granted, Denied> {
    acquire_from(limiter.view().verbs(key), cost).await
}

/// `acquire_all`, without its timer.
pub async fn acquire_all(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    finish(JointWait::new(claims)).await
}

async fn acquire_from(verbs: Verbs<impl Planned>, cost: u64) -> Result<Granted, Denied> {
    let request = verbs.request(cost);
    match at_once(&verbs.bucket, request) {
        Some(decision) => decision,
        None => finish(Waiting::new(verbs.bucket, request, None)).await,
    }
}

async fn finish(mut wait: impl Wait) -> Result<Granted, Denied> {
    poll_fn(|context| match wait.step(context.waker()) {
        Progress::Done(decision) => Poll::Ready(decision),
        Progress::Pending(_) => Poll::Pending,
    })
    .await
}
