//! A request for tokens: from a remembered denial or from Redis, then through its wait.

use std::time::Duration;

use super::batch::Reply;
use super::denials::{Denials, never_fits};
use super::script::{Level, Op, Verdict};
use super::{RedisLimiter, Refusal};
use crate::model::decision::{Denied, Granted, Reason, Span};

impl RedisLimiter {
    /// Takes `cost`, waiting at most `max_wait` if given. Fills `levels` with how each limit stands.
    /// Calls `answered` when Redis answers, which is before any wait.
    pub(crate) async fn decide(
        &self,
        key: &[u8],
        cost: u64,
        max_wait: Option<Duration>,
        mut levels: Option<&mut Vec<Level>>,
        answered: impl FnOnce(),
    ) -> Result<Granted, Refusal> {
        let (op, reason) = match max_wait {
            None => (Op::Take(cost), Reason::Exhausted),
            Some(max_wait) => (Op::Book(cost, max_wait), Reason::QueueFull),
        };
        let miss = match self
            .denials()
            .check(key, cost, reason, levels.as_deref_mut())
        {
            Ok(miss) => miss,
            Err(denied) => {
                // A caller that retries in a loop must not keep the runtime to itself.
                tokio::task::coop::consume_budget().await;
                return Err(denied.into());
            }
        };
        let plan = self.plan(key);
        let too_small = plan.too_small_for(cost);
        let op = too_small.map_or(op, |_| Op::Take(0));
        let Reply { answer, place } = self.call(key, &plan, op, levels.is_some()).await?;
        answered();
        if let Some(levels) = levels {
            levels.extend(&answer.levels);
        }

        let denied = match (too_small, answer.verdict) {
            (Some(limit), _) => never_fits(limit, answer.balance),
            (None, Verdict::Granted) => {
                if let Some(place) = place {
                    let unless_cancelled = ForgetDenials(self.denials(), key);
                    tokio::time::sleep(answer.wait).await;
                    place.keep();
                    std::mem::forget(unless_cancelled);
                }
                return Ok(Granted {
                    remaining: answer.balance - cost,
                    reset: Span::from_nanos(answer.to_fill.as_nanos()),
                });
            }
            (None, verdict) => Denied {
                limit: answer.detail as u8,
                reason: match verdict {
                    Verdict::QueueFull => Reason::QueueFull,
                    Verdict::TooLong => Reason::WaitTooLong,
                    _ => Reason::Exhausted,
                },
                ..Denied::new(
                    Some(Span::from_nanos(answer.wait.as_nanos())),
                    answer.balance,
                )
            },
        };
        self.denials()
            .remember(miss, key, plan, (cost, denied), &answer.levels);
        Err(denied.into())
    }
}

/// Clears a key's remembered denial when dropped: a cancelled wait makes room in the queue.
struct ForgetDenials<'a>(&'a Denials, &'a [u8]);

impl Drop for ForgetDenials<'_> {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}
