//! Waiting by parking the thread.

use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::joint::JointWait;
use super::waiting::{Progress, Wait, Waiting, at_once};
use crate::local::access::Planned;
use crate::local::claim::Claim;
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::request::Request;
use crate::sync::Arc;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[inline(always)]
pub(crate) fn acquire_blocking(
    bucket: impl Planned,
    request: Request,
    max_wait: Option<Duration>,
) -> Decision {
    at_once(&bucket, request)
        .unwrap_or_else(|| park_until_done(Waiting::new(bucket, request, max_wait)))
}

/// Blocks the thread until every claim can be granted, and takes them all at one instant.
///
/// The caller is not starved, and the order of the claims does not matter. While one claim is far
/// from due, it holds nobody up at the other limiters. It fails at once if a cost can never fit or a
/// quota's `queue` has no room; [`Denied::claim_index`] says whose.
///
/// ```
/// use penstock::{Limiter, acquire_all_blocking};
///
/// let (requests, bytes) = (Limiter::new("500/s".parse()?)?, Limiter::new("1M/s".parse()?)?);
/// acquire_all_blocking(&[&requests.claim(1), &bytes.claim(4_096)])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn acquire_all_blocking(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    park_until_done(JointWait::new(claims))
}

#[inline(never)]
fn park_until_done(mut wait: impl Wait) -> Decision {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match wait.step(&waker) {
            Progress::Done(decision) => return decision,
            Progress::Pending(Some(time)) => thread::park_timeout(time),
            Progress::Pending(None) => thread::park(),
        }
    }
}
