//! Waits that the loom models poll by hand. They need a mock clock, and neither tokio nor parking.

use std::future::poll_fn;
use std::task::Poll;

use crate::local::limiter::Handle;
use crate::local::wait::{Progress, Waiting, at_once};
use crate::store::Place;
use crate::{Denied, Granted, Key, KeyedLimiter, Limiter};

/// `Limiter::acquire`, without its timer.
pub async fn acquire(limiter: &Limiter, cost: u64) -> Result<Granted, Denied> {
    wait(Handle(limiter), cost).await
}

/// `KeyedLimiter::acquire`, without its timer.
pub async fn acquire_key<K: Key>(
    limiter: &KeyedLimiter<K>,
    key: &K,
    cost: u64,
) -> Result<Granted, Denied> {
    wait(limiter.place(key), cost).await
}

async fn wait(place: impl Place, cost: u64) -> Result<Granted, Denied> {
    if let Some(decision) = at_once(&place, cost) {
        return decision;
    }
    let mut waiting = Waiting::new(place, cost, None);
    poll_fn(|context| match waiting.step(context.waker(), |_| ()) {
        Progress::Done(decision) => Poll::Ready(decision),
        Progress::Pending(_) => Poll::Pending,
    })
    .await
}
