//! The local limiter as a back end. No other part of the gate knows the core's private items.

use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Answer, Failure, Status};
use super::ask::Ask;
use super::contract::{Backend, Pending};
use super::key::ClientKey;
use crate::{KeyedLimiter, KeyedView, Quota, Reason, Receipt};

/// The limiter under the plan and the reserve of `ask`.
#[inline]
fn view<'a>(limiter: &'a KeyedLimiter<ClientKey>, ask: &Ask<'a>) -> KeyedView<'a, ClientKey> {
    KeyedView::new(limiter, ask.quota, (ask.reserve > 0).then_some(ask.reserve))
}

/// Fills in an open `answer` from one look-up of the key.
///
/// If the quota has a queue and the tokens are not there yet, it takes nothing, starts no block,
/// and leaves the answer open, as it does for a plan that is not valid. A denial always has its
/// standing, and a grant if `ask` needs it.
#[inline(always)]
pub(super) fn decide_now(limiter: &KeyedLimiter<ClientKey>, ask: &Ask<'_>, answer: &mut Answer) {
    if ask.checks_block {
        return *answer = check_block(limiter, ask);
    }
    let (view, standing) = (view(limiter, ask), &mut answer.standing);
    answer.state = match view.decide_reporting(&ask.key, ask.cost, standing, ask.needs_standing) {
        Ok(_) => Status::Granted,
        Err(denied) if denied.reason() == Reason::InvalidQuota => Status::Open,
        Err(denied) => {
            let has_queue = || standing.iter().any(|limit| limit.limit().queue().is_some());
            let waits = match ask.always_waits {
                true => denied.is_early(),
                false => denied.reason() == Reason::Exhausted && has_queue(),
            };
            match waits {
                true => Status::Open,
                false => Status::Denied(denied),
            }
        }
    };
}

#[inline(never)]
fn check_block(limiter: &KeyedLimiter<ClientKey>, ask: &Ask<'_>) -> Answer {
    let standing = limiter.standing(&ask.key);
    match standing.blocked_for() {
        Some(wait) => Answer::denied(Reason::Blocked, wait, standing),
        None => Answer::granted(standing),
    }
}

/// Waits in the key's queue. The answer's `waited` is above zero just if it could not end at once.
async fn wait(limiter: &KeyedLimiter<ClientKey>, ask: Ask<'_>) -> Answer {
    let (view, mut queued) = (view(limiter, &ask), None);
    let on_pending = || _ = queued.get_or_insert_with(Instant::now);
    let (decision, standing) = view
        .wait_reporting(&ask.key, ask.cost, ask.max_wait, on_pending)
        .await;
    let waited = queued.map(|since: Instant| since.elapsed().max(Duration::from_nanos(1)));
    Answer::of(decision, standing).after_waiting(waited.unwrap_or_default())
}

impl Backend for KeyedLimiter<ClientKey> {
    fn decide_now(&self, ask: Ask<'_>) -> Option<Answer> {
        let mut answer = Answer::open();
        decide_now(self, &ask, &mut answer);
        (answer.state != Status::Open).then_some(answer)
    }

    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
        Box::pin(async move {
            ask.quota.map(Quota::validate).transpose()?;
            Ok(match Backend::decide_now(self, ask) {
                Some(answer) => answer,
                None => wait(self, ask).await,
            })
        })
    }

    fn refund(&self, ask: Ask<'_>, receipt: Receipt) {
        self.refund_grant(&ask.key, receipt, ask.cost);
    }

    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure> {
        Ok(KeyedLimiter::charge(self, &ask.key, ask.cost)?)
    }

    fn settle(&self, ask: Ask<'_>, receipt: Receipt) -> Result<(), Failure> {
        Ok(KeyedLimiter::settle(self, &ask.key, receipt, ask.cost)?)
    }

    fn quota(&self, key: &ClientKey, plan: Option<&Quota>) -> Quota {
        plan.cloned().unwrap_or_else(|| self.key_quota(key))
    }
}
