//! A limiter's calls to Redis: under which name and quota each goes, and what its answer means.

use super::batch::{Batcher, Reply};
use super::denials::Denials;
use super::names::{Names, from_hex};
use super::plan::{MAX_TOKENS, Plan};
use super::plans::Plans;
use super::request::{Answer, Levels, Op, Request, Verdict};
use crate::model::error::{Error, ErrorKind};
use crate::sync::Arc;

pub(super) struct Client {
    pub(super) plans: Plans,
    pub(super) batcher: Arc<Batcher>,
    pub(super) denials: Denials,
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

    /// Makes a call under the quota that the key last used, and gives that too. `adapt` gets the
    /// request for each quota that is tried.
    pub(super) async fn on_last_plan(
        &self,
        key: &[u8],
        adapt: impl Fn(Request) -> Request,
    ) -> Result<(Answer, Arc<Plan>), Error> {
        tokio::task::coop::consume_budget().await;
        let own = self.plans.own(key);
        let mut follows = own.is_none();
        let mut plan = own.unwrap_or_else(|| self.plans.common());
        loop {
            let request = Request {
                follows,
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
            (plan, follows) = (self.plans.for_call(key, Some(&quota))?, false);
        }
    }

    /// How a key stands. If it `peeks`, not even a pending change of quota is stored.
    pub(super) async fn levels(&self, key: &[u8], peeks: bool) -> Result<Levels, Error> {
        let looking = self.on_last_plan(key, |look| Request {
            peeks,
            ..look.with_levels(true)
        });
        let mut levels = *looking.await?.0.levels.unwrap_or_default();
        levels.standing.has_own_quota = self.plans.own(key).is_some();
        Ok(levels)
    }

    /// Makes a call that changes what a key's next call would be told.
    pub(super) async fn adjust(&self, key: &[u8], op: Op) -> Result<(), Error> {
        // Before, in case this future is dropped; after, for denials that were on their way.
        self.denials.forget(key);
        let result = self
            .on_last_plan(key, |look| Request {
                op: op.clone(),
                ..look
            })
            .await;
        self.denials.forget(key);
        result.map(drop)
    }

    pub(super) async fn take_up_to(&self, key: &[u8], tokens: u64) -> Result<u64, Error> {
        let taking = self.on_last_plan(key, |look| match look.plan.too_small_for(1) {
            Some(_) => look,
            None => Request {
                op: Op::TakeUpTo(tokens),
                ..look
            },
        });
        Ok(taking.await?.0.balance.min(tokens))
    }

    pub(super) async fn charge(&self, key: &[u8], tokens: u64) -> Result<(), Error> {
        // A limit that allows nothing can hold no debt either.
        let closed = |plan: &Plan| plan.too_small_for(tokens.min(1));
        let charging = self.on_last_plan(key, |look| match closed(&look.plan) {
            Some(_) => look,
            None => Request {
                op: Op::Charge(tokens),
                ..look
            },
        });
        let (answer, plan) = charging.await?;
        // A remembered retry time is too early now.
        self.denials.forget(key);
        let too_deep =
            (answer.verdict == Verdict::DebtLimit).then(|| plan.limit_index(answer.detail));
        let Some(index) = closed(&plan).or(too_deep) else {
            return Ok(());
        };
        let (limit, room) = (plan.quota.limits()[index], answer.balance);
        let message = format!(
            "cannot charge {tokens} tokens: `{limit}` holds a debt of at most {}, \
             and has room for {room} more",
            limit.max_debt().min(MAX_TOKENS)
        );
        Err(Error::new(ErrorKind::DebtLimit, message))
    }
}
