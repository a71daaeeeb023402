//! A limiter's calls to Redis: under which name and quota each goes, and what its answer means.

use super::batch::{Batcher, Reply};
use super::denials::Denials;
use super::names::{Names, from_hex};
use super::plan::{MAX_TOKENS, Plan};
use super::plans::Plans;
use super::request::{Answer, Op, OtherQuota, Request, Verdict};
use super::script::less;
use super::turns::Turns;
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Quota;
use crate::model::standing::Standing;
use crate::sync::Arc;

pub(super) struct Client {
    pub(super) plans: Plans,
    pub(super) batcher: Arc<Batcher>,
    pub(super) denials: Denials,
    pub(super) turns: Turns,
}

/// A key to read or adjust, and the plan to do it under. A key's own quota wins over any.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) key: &'a [u8],
    /// Without one, it is the quota of the key's last call.
    pub(super) quota: Option<&'a Quota>,
}

impl<'a> Target<'a> {
    pub(super) fn last(key: &'a [u8]) -> Self {
        Self { key, quota: None }
    }
}

impl Client {
    pub(super) fn names(&self) -> &Names {
        &self.batcher.exchange.names
    }

    pub(super) fn request(&self, key: &[u8], plan: &Arc<Plan>, op: Op) -> Result<Request, Error> {
        Names::check(key)?;
        Ok(Request::new(self.names().name(key), plan.clone(), op))
    }

    pub(super) async fn call(&self, request: Request) -> Result<Reply, Error> {
        let reply = self.batcher.call(request).await?;
        self.check(&reply.answer)?;
        Ok(reply)
    }

    pub(super) fn check(&self, answer: &Answer) -> Result<(), Error> {
        if answer.verdict != Verdict::Foreign {
            return Ok(());
        }
        // The key is left out, since it may be a secret.
        let message = format!(
            "under the prefix {:?}, this call's key holds something other than a limiter's state \
             in format 1 or 2, and was left alone; delete it or use another prefix",
            self.names().prefix()
        );
        Err(Error::new(ErrorKind::ForeignData, message))
    }

    /// Makes a call under the target's quota, and gives that too. `adapt` gets the
    /// request for each quota that is tried.
    pub(super) async fn call_under(
        &self,
        Target { key, quota }: Target<'_>,
        adapt: impl Fn(Request) -> Request,
    ) -> Result<(Answer, Arc<Plan>), Error> {
        tokio::task::coop::consume_budget().await;
        let mut plan = self.plans.for_call(key, quota)?;
        let mut other_quota = match quota.is_none() && self.plans.own(key).is_none() {
            true => OtherQuota::Report,
            false => OtherQuota::Replace,
        };
        loop {
            let request = Request {
                other_quota,
                ..self.request(key, &plan, Op::Take(0))?
            };
            let answer = self.call(adapt(request)).await?.answer;
            let Verdict::OtherPlan(digits) = &answer.verdict else {
                return Ok((answer, plan));
            };
            let text = from_hex(digits).and_then(|bytes| String::from_utf8(bytes).ok());
            let quota = text.unwrap_or_default().parse().map_err(|error| {
                let message = format!("this call's key holds a quota that cannot be read: {error}");
                Error::new(ErrorKind::ForeignData, message)
            })?;
            plan = self.plans.for_call(key, Some(&quota))?;
            other_quota = OtherQuota::Replace;
        }
    }

    /// How a key stands. If it `peeks`, not even a pending change of quota is stored.
    pub(super) async fn levels(&self, target: Target<'_>, peeks: bool) -> Result<Standing, Error> {
        let looking = self.call_under(target, |look| Request {
            peeks,
            ..look.with_levels(true)
        });
        let mut standing = looking.await?.0.take_standing();
        standing.has_own_quota = self.plans.own(target.key).is_some();
        Ok(standing)
    }

    /// Makes a call that changes what a key's next call would be told.
    pub(super) async fn adjust(&self, target: Target<'_>, op: Op) -> Result<(), Error> {
        // Before, in case this future is dropped; after, for denials that were on their way.
        self.denials.forget(target.key);
        let result = self
            .call_under(target, |look| Request {
                op: op.clone(),
                ..look
            })
            .await;
        self.denials.forget(target.key);
        result.map(drop)
    }

    pub(super) async fn take_up_to(
        &self,
        target: Target<'_>,
        tokens: u64,
        reserve: u64,
    ) -> Result<u64, Error> {
        let taking = self.call_under(target, |look| match look.plan.too_small_for(1) {
            Some(_) => look,
            None => Request {
                op: Op::TakeUpTo { tokens, reserve },
                ..look
            },
        });
        Ok(less(taking.await?.0.balance, reserve).min(tokens))
    }

    pub(super) async fn charge(&self, target: Target<'_>, tokens: u64) -> Result<(), Error> {
        // A limit that allows nothing can hold no debt either.
        let closed = |plan: &Plan| plan.too_small_for(tokens.min(1));
        let charging = self.call_under(target, |look| match closed(&look.plan) {
            Some(_) => look,
            None => Request {
                op: Op::Charge(tokens),
                ..look
            },
        });
        let (answer, plan) = charging.await?;
        // A remembered retry time is too early now.
        self.denials.forget(target.key);
        let too_deep =
            (answer.verdict == Verdict::DebtLimit).then(|| plan.limit_index(answer.detail));
        let Some(index) = closed(&plan).or(too_deep) else {
            return Ok(());
        };
        Err(too_much_debt(&plan, index, tokens, answer.balance))
    }

    pub(super) async fn set_remaining(
        &self,
        target: Target<'_>,
        limit_index: usize,
        tokens: u64,
    ) -> Result<(), Error> {
        self.denials.forget(target.key);
        // The key may turn out to be under another plan, for which the same numbers are valid.
        let setting = self.call_under(target, |look| {
            match look.plan.index_to_set(limit_index, tokens) {
                Ok(Some(index)) => Request {
                    op: Op::SetBalance { index, tokens },
                    ..look
                },
                _ => Request {
                    peeks: true,
                    ..look
                },
            }
        });
        let (_, plan) = setting.await?;
        self.denials.forget(target.key);
        plan.index_to_set(limit_index, tokens).map(drop)
    }
}

pub(super) fn too_much_debt(plan: &Plan, limit_index: usize, tokens: u64, room: u64) -> Error {
    let limit = plan.quota.limits()[limit_index];
    Error::debt_limit(limit, limit.max_debt().min(MAX_TOKENS), tokens, room)
}
