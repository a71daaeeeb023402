//! Waits that the loom models poll by hand. They need a mock clock, and neither a timer nor parking.

use std::future::poll_fn;
use std::task::Poll;

use super::access::Access;
use super::limiter::Handle;
use super::wait::{JointWait, Progress, Wait, Waiting, at_once};
use crate::{Claim, Denied, Granted, Key, KeyedLimiter, Limiter};

/// `Limiter::acquire`, without its timer.
pub async fn acquire(limiter: &Limiter, cost: u64) -> Result<Granted, Denied> {
    acquire_from(Handle(limiter), cost).await
}

/// `KeyedLimiter::acquire`, without its timer.
pub async fn acquire_key<K: Key>(
    limiter: &KeyedLimiter<K>,
    key: &K,
    cost: u64,
) -> Result<Granted, Denied> {
    acquire_from(limiter.bucket(key), cost).await
}

/// `acquire_all`, without its timer.
pub async fn acquire_all(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    finish(JointWait::new(claims)).await
}

async fn acquire_from(bucket: impl Access, cost: u64) -> Result<Granted, Denied> {
    match at_once(&bucket, cost) {
        Some(decision) => decision,
        None => finish(Waiting::new(bucket, cost, None)).await,
    }
}

async fn finish(mut wait: impl Wait) -> Result<Granted, Denied> {
    poll_fn(|context| match wait.step(context.waker()) {
        Progress::Done(decision) => Poll::Ready(decision),
        Progress::Pending(_) => Poll::Pending,
    })
    .await
}
