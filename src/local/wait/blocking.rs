//! Waiting by parking the thread.

use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::{Progress, Waiting, at_once};
use crate::model::decision::Decision;
use crate::store::Place;
use crate::sync::Arc;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[inline(always)]
pub(crate) fn acquire_blocking(
    place: impl Place,
    cost: u64,
    max_wait: Option<Duration>,
) -> Decision {
    at_once(&place, cost).unwrap_or_else(|| park_until_done(Waiting::new(place, cost, max_wait)))
}

#[inline(never)]
fn park_until_done(mut waiting: Waiting<impl Place>) -> Decision {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match waiting.step(&waker, |_| ()) {
            Progress::Done(decision) => return decision,
            Progress::Pending(Some(time)) => thread::park_timeout(time),
            Progress::Pending(None) => thread::park(),
        }
    }
}
