//! A request for tokens: from a remembered denial or from Redis, then through its wait.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::batch::Reply;
use super::client::Client;
use super::denials::{Denials, Miss, Query, never_fits};
use super::request::{Answer, Op, Request, Verdict, receipt};
use super::script::less;
use crate::model::decision::{Denied, Granted, Reason, Span};
use crate::model::error::Error;
use crate::model::standing::Standing;

pub(super) struct Outcome {
    pub(super) decision: Result<Granted, Denied>,
    /// Empty unless the query asked for levels.
    pub(super) standing: Standing,
    pub(super) waited: Duration,
}

impl Outcome {
    pub(super) fn at_once(decision: Result<Granted, Denied>, standing: Standing) -> Self {
        let waited = Duration::ZERO;
        Self {
            decision,
            standing,
            waited,
        }
    }
}

impl Client {
    pub(super) async fn decide(&self, query: Query<'_>) -> Result<Outcome, Error> {
        match self.denials.check(query) {
            // Boxed, to keep the future small for the calls that are answered from memory.
            Ok(miss) => Box::pin(self.ask_redis(query, miss)).await,
            Err((denied, standing)) => Ok(Outcome::at_once(Err(denied), standing)),
        }
    }

    async fn ask_redis(&self, query: Query<'_>, miss: Miss) -> Result<Outcome, Error> {
        let reply = self.call(self.request_for(query)?).await?;
        if reply.place.is_some() {
            return Box::pin(self.wait(query, reply)).await;
        }
        Ok(self.conclude(query, miss, reply.answer))
    }

    pub(super) fn request_for(&self, query: Query<'_>) -> Result<Request, Error> {
        let op = match (query.plan.too_small_for(query.cost), query.max_wait) {
            (Some(_), _) => Op::Take(0),
            (None, None) => Op::Take(query.cost),
            (None, Some(max_wait)) => Op::Book(query.cost, max_wait),
        };
        // A waiter needs a receipt, in case a block holds it back.
        let levels = query.levels || query.max_wait.is_some();
        Ok(self.request(query.key, query.plan, op)?.with_levels(levels))
    }

    /// The outcome of a query that Redis decided, which is remembered if it is a denial.
    pub(super) fn conclude(&self, query: Query<'_>, miss: Miss, answer: Answer) -> Outcome {
        let outcome = outcome_of(query, answer);
        self.denials
            .note(query, miss, outcome.decision.err(), &outcome.standing);
        outcome
    }

    /// Sleeps until a booking is due. If the key is blocked by then, it books again.
    async fn wait(&self, query: Query<'_>, mut reply: Reply) -> Result<Outcome, Error> {
        let (Query { key, cost, .. }, start) = (query, Instant::now());
        let mut waited = Duration::ZERO;
        while let Some(place) = reply.place.take() {
            let unless_cancelled = ForgetDenials(&self.denials, key);
            sleep(reply.answer.wait).await;
            place.keep();
            std::mem::forget(unless_cancelled);
            waited = start.elapsed().max(reply.answer.wait);

            let plan = match query.plan.comes_with_calls() {
                true => query.plan.clone(),
                false => self.plans.usual(key),
            };
            // The tokens are paid for, so they are granted even if Redis gives no answer now.
            let look = self.call(self.request(key, &plan, Op::Take(0))?).await;
            if !look.is_ok_and(|look| look.answer.blocked) {
                break;
            }
            let unused = Op::RefundGrant(cost, receipt(cost, &reply.answer.take_standing(), &[]));
            self.batcher.post(self.request(key, &plan, unused)?, None);
            if let Some(limit) = plan.too_small_for(cost) {
                return Ok(Outcome::at_once(
                    Err(never_fits(limit, 0)),
                    Standing::default(),
                ));
            }
            let again = Op::Rebook(
                cost,
                query.max_wait.unwrap_or_default().saturating_sub(waited),
            );
            reply = self
                .call(self.request(key, &plan, again)?.with_levels(true))
                .await?;
        }
        Ok(Outcome {
            waited,
            ..outcome_of(query, reply.answer)
        })
    }
}

fn outcome_of(query: Query<'_>, mut answer: Answer) -> Outcome {
    let standing = answer.take_standing();
    let decision = match (query.plan.too_small_for(query.cost), answer.verdict) {
        (Some(limit), _) => Err(never_fits(limit, answer.balance)),
        (None, Verdict::Granted) => Ok(Granted {
            remaining: less(answer.balance, query.cost),
            reset: Span::from_nanos(answer.to_fill.as_nanos()),
        }),
        (None, verdict) => {
            let wait = answer.wait.max(standing.blocked_for().unwrap_or_default());
            let mut denied = Denied::new(Some(Span::from_nanos(wait.as_nanos())), answer.balance);
            denied.limit = query.plan.limit_index(answer.detail) as u8;
            denied.reason = match verdict {
                _ if answer.blocked => Reason::Blocked,
                Verdict::QueueFull => Reason::QueueFull,
                Verdict::TooLong => Reason::WaitTooLong,
                _ => Reason::Exhausted,
            };
            denied.remaining *= u64::from(!answer.blocked);
            Err(denied)
        }
    };
    Outcome::at_once(decision, standing)
}

/// Clears a key's remembered denial when dropped: a cancelled wait makes room in the queue.
struct ForgetDenials<'a>(&'a Denials, &'a [u8]);

impl Drop for ForgetDenials<'_> {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
