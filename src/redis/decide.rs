//! A request for tokens that has to go to Redis, and then through its wait.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::batch::Reply;
use super::client::Client;
use super::denials::{Denials, Miss, Query, never_fits};
use super::plan::Plan;
use super::request::{Answer, Op, Request, Verdict, receipt};
use super::script::less;
use crate::model::decision::{Denied, Granted, Reason, Span};
use crate::model::error::Error;
use crate::model::standing::Standing;
use crate::sync::Arc;

/// What a decision tells besides itself.
#[derive(Default)]
pub(super) struct Details {
    /// Empty unless the query asked for levels.
    pub(super) standing: Standing,
    pub(super) waited: Duration,
}

impl Client {
    /// The plan that decides a query now.
    pub(super) fn plan_for(&self, query: &Query<'_>) -> Arc<Plan> {
        query
            .brought
            .cloned()
            .unwrap_or_else(|| self.plans.usual(query.key))
    }

    /// Asks Redis, since no recent denial could be repeated.
    pub(super) async fn decide(
        &self,
        query: &Query<'_>,
        miss: Miss,
        details: &mut Details,
    ) -> Result<Result<Granted, Denied>, Error> {
        let plan = &self.plan_for(query);
        let reply = self.call(self.request_for(query, plan)?).await?;
        if reply.place.is_some() {
            // Boxed, to keep every other call's future small.
            return Box::pin(self.wait(query, reply, details)).await;
        }
        Ok(self.conclude((query, plan, miss), reply.answer, &mut details.standing))
    }

    pub(super) fn request_for(
        &self,
        query: &Query<'_>,
        plan: &Arc<Plan>,
    ) -> Result<Request, Error> {
        let op = match (plan.too_small_for(query.cost), query.max_wait) {
            (Some(_), _) => Op::Take(0),
            (None, None) => Op::Take(query.cost),
            (None, Some(max_wait)) => Op::Book(query.cost, max_wait),
        };
        // A waiter needs a receipt, in case a block holds it back.
        let levels = query.levels || query.max_wait.is_some();
        Ok(self.request(query.key, plan, op)?.with_levels(levels))
    }

    /// The decision in an answer from Redis, which is remembered if it is a denial.
    pub(super) fn conclude(
        &self,
        (query, plan, miss): (&Query<'_>, &Arc<Plan>, Miss),
        answer: Answer,
        standing: &mut Standing,
    ) -> Result<Granted, Denied> {
        let decision = decision_of(query.cost, plan, answer, standing);
        self.denials
            .note(query, plan, miss, decision.err(), standing);
        decision
    }

    /// Sleeps until a booking is due. If the key is blocked by then, it books again.
    async fn wait(
        &self,
        query: &Query<'_>,
        mut reply: Reply,
        details: &mut Details,
    ) -> Result<Result<Granted, Denied>, Error> {
        let (Query { key, cost, .. }, start) = (*query, Instant::now());
        let mut plan = self.plan_for(query);
        while let Some(place) = reply.place.take() {
            let unless_cancelled = ForgetDenials(&self.denials, key);
            sleep(reply.answer.wait).await;
            place.keep();
            std::mem::forget(unless_cancelled);
            details.waited = start.elapsed().max(reply.answer.wait);

            plan = self.plan_for(query);
            // The tokens are paid for, so they are granted even if Redis gives no answer now.
            let look = self.call(self.request(key, &plan, Op::Take(0))?).await;
            if !look.is_ok_and(|look| look.answer.blocked) {
                break;
            }
            let unused = Op::RefundGrant(cost, receipt(cost, &reply.answer.take_standing(), &[]));
            self.batcher.post(self.request(key, &plan, unused)?, None);
            let mut again = self.request_for(query, &plan)?;
            if let Op::Book(_, max_wait) = again.op {
                again.op = Op::Rebook(cost, max_wait.saturating_sub(details.waited));
            }
            reply = self.call(again).await?;
        }
        Ok(decision_of(
            cost,
            &plan,
            reply.answer,
            &mut details.standing,
        ))
    }
}

fn decision_of(
    cost: u64,
    plan: &Plan,
    answer: Answer,
    standing: &mut Standing,
) -> Result<Granted, Denied> {
    // A booking stands even if the quota has shrunk since.
    let too_small = plan.too_small_for(cost).filter(|_| !answer.is_booking());
    if let Some(levels) = answer.levels {
        *standing = levels.standing;
    }
    match (too_small, answer.verdict) {
        (Some(limit), _) => Err(never_fits(limit, answer.balance)),
        (None, Verdict::Granted) => Ok(Granted {
            remaining: less(answer.balance, cost),
            reset: Span::from_nanos(answer.to_fill.as_nanos()),
        }),
        (None, verdict) => {
            let wait = answer.wait.max(standing.blocked_for().unwrap_or_default());
            let mut denied = Denied::new(Some(Span::from_nanos(wait.as_nanos())), answer.balance);
            denied.limit = plan.limit_index(answer.detail) as u8;
            denied.reason = match verdict {
                _ if answer.blocked => Reason::Blocked,
                Verdict::QueueFull => Reason::QueueFull,
                Verdict::TooLong => Reason::WaitTooLong,
                _ => Reason::Exhausted,
            };
            denied.remaining *= u64::from(!answer.blocked);
            Err(denied)
        }
    }
}

/// Clears a key's remembered denial when dropped: a cancelled wait makes room in the queue.
struct ForgetDenials<'a>(&'a Denials, &'a [u8]);

impl Drop for ForgetDenials<'_> {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
