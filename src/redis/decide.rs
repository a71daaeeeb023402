//! A request for tokens that has to go to Redis, and then through its wait.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::batch::{Batcher, Reply};
use super::client::Client;
use super::denials::{Denials, Miss, Query, never_fits};
use super::limiter::RedisLimiter;
use super::plan::Plan;
use super::request::{Answer, Op, Request, Verdict, receipt};
use super::script::less;
use crate::model::decision::{Decision, Denied, Granted, Reason, Span};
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

impl RedisLimiter {
    /// Decides on a lease, from a recent denial or on Redis.
    #[inline]
    pub(super) async fn decide_query(
        &self,
        query: &Query<'_>,
        details: &mut Details,
    ) -> Result<Decision, Error> {
        if let Some(leases) = &self.leases
            && let Some(decision) = leases.decide(query, true, &mut details.standing)
        {
            return Ok(decision);
        }
        match self.client.denials.check(query, &mut details.standing) {
            Ok(miss) => self.client.decide(query, miss, details).await,
            Err(denied) => Ok(Err(denied)),
        }
    }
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
    ) -> Result<Decision, Error> {
        // The waits are boxed, to keep every other call's future small.
        if let (Some(_), Some(max_wait)) = (query.reserve, query.max_wait) {
            return Box::pin(self.wait_outside_line(query, max_wait, details)).await;
        }
        let plan = &self.plan_for(query);
        let reply = self.call(self.request_for(query, plan)?).await?;
        let awaits_leases = query.max_wait.is_some() && reply.answer.verdict == Verdict::NotGranted;
        if reply.place.is_some() || awaits_leases {
            return Box::pin(self.wait_in_line(query, reply, details)).await;
        }
        Ok(self.conclude(query, plan, miss, reply.answer, &mut details.standing))
    }

    pub(super) fn request_for(
        &self,
        query: &Query<'_>,
        plan: &Arc<Plan>,
    ) -> Result<Request, Error> {
        let op = match (query.cost, query.reserve, query.max_wait) {
            _ if query.never_fits(plan).is_some() => Op::Take(0),
            (cost, Some(reserve), _) => Op::TakeLeaving { cost, reserve },
            (cost, None, Some(max_wait)) => Op::Book(cost, max_wait),
            (cost, None, None) => Op::Take(cost),
        };
        // A waiter needs a receipt, in case a block holds it back.
        let levels = query.levels || query.max_wait.is_some();
        Ok(self.request(query.key, plan, op)?.with_levels(levels))
    }

    /// The decision in an answer from Redis, which is remembered if it is a denial.
    pub(super) fn conclude(
        &self,
        query: &Query<'_>,
        plan: &Arc<Plan>,
        miss: Miss,
        answer: Answer,
        standing: &mut Standing,
    ) -> Decision {
        let decision = decision_of(query, plan, answer, standing);
        self.denials
            .note(query, plan, miss, decision.err(), standing);
        decision
    }

    async fn wait_outside_line(
        &self,
        query: &Query<'_>,
        max_wait: Duration,
        details: &mut Details,
    ) -> Result<Decision, Error> {
        let (query, start) = (
            &Query {
                max_wait: None,
                ..*query
            },
            Instant::now(),
        );
        let mut waiter = self.turns.waiter((query.key, query.reserve), max_wait);
        loop {
            let decision = match self.denials.check(query, &mut details.standing) {
                Ok(miss) => {
                    let plan = &self.plan_for(query);
                    let reply = self.call(self.request_for(query, plan)?).await?;
                    self.conclude(query, plan, miss, reply.answer, &mut details.standing)
                }
                Err(denied) => Err(denied),
            };
            let Err(denied) = decision else {
                return Ok(decision);
            };
            if let Err(denied) = waiter.after(denied).await {
                return Ok(Err(denied));
            }
            details.waited = start.elapsed();
        }
    }

    /// Sleeps until a booking is due. If the key is blocked by then, it books again.
    async fn wait_in_line(
        &self,
        query: &Query<'_>,
        mut reply: Reply,
        details: &mut Details,
    ) -> Result<Decision, Error> {
        let (Query { key, cost, .. }, start) = (*query, Instant::now());
        let mut plan = self.plan_for(query);
        if reply.place.is_none() {
            // Leases may give tokens back by then, and a booked time would never move forward.
            sleep(reply.answer.wait).await;
            (plan, details.waited) = (self.plan_for(query), start.elapsed());
            reply = self
                .book_again(query, &plan, details.waited, Op::BookDespiteLeases)
                .await?;
        }
        while let Some(place) = reply.place.take() {
            let unless_cancelled = ForgetDenials(&self.denials, key);
            sleep(reply.answer.wait).await;
            place.keep();
            std::mem::forget(unless_cancelled);
            details.waited = start.elapsed().max(reply.answer.wait);

            plan = self.plan_for(query);
            let standing = reply.answer.levels.as_deref().cloned().unwrap_or_default();
            let refund =
                self.request(key, &plan, Op::RefundGrant(cost, receipt(cost, &standing)))?;
            let mut unserved = Unserved {
                batcher: &self.batcher,
                refund: Some(refund),
            };
            // The tokens are paid for, so they are granted even if Redis gives no answer now. The
            // look stores nothing, since the key may have moved to another plan meanwhile.
            let look = Request {
                peeks: true,
                ..self.request(key, &plan, Op::Take(0))?
            };
            if !self.call(look).await.is_ok_and(|look| look.answer.blocked) {
                unserved.refund = None;
                break;
            }
            drop(unserved);
            reply = self
                .book_again(query, &plan, details.waited, Op::Rebook)
                .await?;
        }
        Ok(decision_of(
            query,
            &plan,
            reply.answer,
            &mut details.standing,
        ))
    }

    async fn book_again(
        &self,
        query: &Query<'_>,
        plan: &Arc<Plan>,
        waited: Duration,
        op: fn(u64, Duration) -> Op,
    ) -> Result<Reply, Error> {
        let mut again = self.request_for(query, plan)?;
        if let Op::Book(cost, max_wait) = again.op {
            again.op = op(cost, max_wait.saturating_sub(waited));
        }
        self.call(again).await
    }
}

fn decision_of(
    query: &Query<'_>,
    plan: &Plan,
    answer: Answer,
    standing: &mut Standing,
) -> Decision {
    // A booking stands even if the quota has shrunk since.
    let too_small = query.never_fits(plan).filter(|_| !answer.is_booking());
    if let Some(levels) = answer.levels {
        *standing = *levels;
    }
    match (too_small, answer.verdict) {
        (Some(limit), _) => Err(never_fits(limit, answer.balance)),
        (None, Verdict::Granted) => Ok(Granted {
            remaining: less(answer.balance, query.cost),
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

/// Gives a booking's tokens back when dropped, if their time came and the waiter did not get them.
struct Unserved<'a> {
    batcher: &'a Arc<Batcher>,
    refund: Option<Request>,
}

impl Drop for Unserved<'_> {
    fn drop(&mut self) {
        if let Some(refund) = self.refund.take() {
            self.batcher.deliver(refund);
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
