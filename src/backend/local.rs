//! The local limiter as a back end. No other part of the gate knows the core's private items.

use std::future::poll_fn;
use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Answer, Failure, State};
use super::ask::Ask;
use super::contract::{Backend, Pending};
use super::key::ClientKey;
use crate::account::Manner;
use crate::local::wait::Acquire;
use crate::store::{Intent, Place};
use crate::{KeyedLimiter, Quota, Reason, Receipt, Standing};

/// Fills in an open `answer` from one look-up of the key.
///
/// If the quota has a queue and the tokens are not there yet, it takes nothing, starts no block,
/// and leaves the answer open. A denial always has its standing, and a grant if `ask` needs it.
#[inline(always)]
pub(super) fn decide_now(limiter: &KeyedLimiter<ClientKey>, ask: Ask<'_>, answer: &mut Answer) {
    if adopt_plan(limiter, ask).is_err() {
        return;
    }
    let limits = &mut answer.standing.limits;
    let is_granted = match ask.needs_standing {
        true => limiter.grant_reporting(&ask.key, ask.cost, limits),
        false => limiter.try_acquire(&ask.key, ask.cost).is_ok(),
    };
    if is_granted {
        answer.state = State::Granted;
        return;
    }
    answer.state = limiter.place(&ask.key).update(Intent::Change, |account| {
        let decision = account.take(ask.cost, Manner::Try);
        account.report(limits);
        let has_queue = account.rule.quota.queue_size().is_some();
        match decision {
            Ok(_) => State::Granted,
            Err(denied) if has_queue && denied.reason() == Reason::Exhausted => State::Open,
            Err(denied) => State::Denied(denied),
        }
    });
}

/// Waits in the key's queue. The answer's `waited` is above zero just if it could not end at once.
async fn wait(limiter: &KeyedLimiter<ClientKey>, ask: Ask<'_>) -> Answer {
    let mut acquire = Acquire::new(limiter.place(&ask.key), ask.cost, Some(ask.max_wait));
    let (mut standing, mut queued) = (Standing::default(), None);
    let decision = poll_fn(|context| {
        let poll = acquire.poll(context, |account| account.report(&mut standing.limits));
        if poll.is_pending() {
            queued.get_or_insert_with(Instant::now);
        }
        poll
    });
    let decision = decision.await;
    let waited = queued.map(|since: Instant| since.elapsed().max(Duration::from_nanos(1)));
    Answer::of(decision, standing).after_waiting(waited.unwrap_or_default())
}

/// Applies a plan by giving it to the key as its own quota.
#[inline(always)]
fn adopt_plan(limiter: &KeyedLimiter<ClientKey>, ask: Ask<'_>) -> Result<(), Failure> {
    match ask.quota {
        Some(plan) if limiter.key_quota(&ask.key) != *plan => {
            Ok(limiter.set_key_quota(&ask.key, plan.clone())?)
        }
        _ => Ok(()),
    }
}

impl Backend for KeyedLimiter<ClientKey> {
    fn decide_now(&self, ask: Ask<'_>) -> Option<Answer> {
        let mut answer = Answer::open();
        decide_now(self, ask, &mut answer);
        (answer.state != State::Open).then_some(answer)
    }

    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
        Box::pin(async move {
            adopt_plan(self, ask)?;
            Ok(match Backend::decide_now(self, ask) {
                Some(answer) => answer,
                None => wait(self, ask).await,
            })
        })
    }

    fn refund(&self, ask: Ask<'_>, _receipt: Receipt) {
        KeyedLimiter::refund(self, &ask.key, ask.cost);
    }

    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure> {
        Ok(KeyedLimiter::charge(self, &ask.key, ask.cost)?)
    }

    fn quota(&self, key: &ClientKey, plan: Option<&Quota>) -> Quota {
        plan.cloned().unwrap_or_else(|| self.key_quota(key))
    }
}
