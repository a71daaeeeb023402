//! The Redis limiter as a back end of the HTTP gate.

use std::any::Any;
use std::time::Duration;

use tokio::runtime::Handle;

use super::decide::Details;
use super::denials::Query;
use super::key::redis_key;
use super::limiter::RedisLimiter;
use super::plan::Plan;
use super::request::Op;
use super::script::MAX_BATCH;
use super::together::{Outcome, Part, take_all};
use crate::backend::{
    Answer, Ask, Backend, BackendPermit, ClientKey, Failure, Pending, Store, WhenDown,
};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

impl Store {
    /// A store on Redis, with a choice other than the default for when that is down.
    ///
    /// All stores on one limiter, or on its clones, share one local fallback.
    pub fn redis(limiter: RedisLimiter, when_down: WhenDown) -> Self {
        Self::from(limiter).when_down(when_down)
    }
}

impl From<RedisLimiter> for Store {
    fn from(limiter: RedisLimiter) -> Self {
        let standby = limiter.standby.clone();
        Self::with_standby(Arc::new(limiter), standby)
    }
}

/// What the gate asks for, in the limiter's terms.
struct Charge<'a> {
    limiter: &'a RedisLimiter,
    ask: Ask<'a>,
    key: Vec<u8>,
    plan: Arc<Plan>,
}

impl<'a> Charge<'a> {
    fn new(limiter: &'a RedisLimiter, ask: Ask<'a>) -> Result<Self, Error> {
        let key = redis_key(ask.key);
        let plan = limiter.client.plans.for_call(&key, ask.quota)?;
        Ok(Self {
            limiter,
            ask,
            key,
            plan,
        })
    }

    fn query(&self) -> Query<'_> {
        Query {
            key: &self.key,
            brought: Some(&self.plan),
            cost: self.ask.cost,
            max_wait: (self.ask.always_waits || self.plan.quota.queue_size().is_some())
                .then_some(self.ask.max_wait),
            reserve: Some(self.ask.reserve()).filter(|&reserve| reserve > 0),
            // A denial always needs its standing, and nobody knows beforehand which it will be.
            levels: true,
        }
    }

    fn part(&self) -> Part<'_> {
        Part {
            limiter: self.limiter,
            query: self.query(),
        }
    }

    /// Decides on a lease or from a denial, without I/O.
    fn decide_from_memory(&self, is_online: bool) -> Option<Answer> {
        if self.ask.checks_block {
            return self.limiter.recent_block(&self.key, is_online);
        }
        let (RedisLimiter { client, leases, .. }, query) = (self.limiter, &self.query());
        let mut standing = Standing::default();
        let leased = leases
            .as_ref()
            .and_then(|it| it.decide(query, is_online, &mut standing));
        let decision = leased.or_else(|| match is_online {
            true => client.denials.check(query, &mut standing).err().map(Err),
            false => client.denials.check_offline(query, &mut standing).map(Err),
        });
        Some(Answer::of(decision?, standing))
    }

    async fn decide(&self) -> Result<Answer, Error> {
        if self.ask.checks_block {
            return self.limiter.check_block(&self.key).await;
        }
        let (client, query, mut details) =
            (&self.limiter.client, &self.query(), Details::default());
        let decision = match client.denials.check(query, &mut details.standing) {
            Ok(miss) => client.decide(query, miss, &mut details).await?,
            Err(denied) => Err(denied),
        };
        Ok(Answer::of(decision, details.standing).after_waiting(details.waited))
    }
}

impl Backend for RedisLimiter {
    fn decide_now(&self, ask: Ask<'_>) -> Option<Answer> {
        Charge::new(self, ask).ok()?.decide_from_memory(true)
    }

    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
        Box::pin(async move { Ok(Charge::new(self, ask)?.decide().await?) })
    }

    fn decide_together<'a>(
        &'a self,
        charges: &'a [(&'a dyn Backend, Ask<'a>)],
    ) -> Option<Pending<'a, Vec<Answer>>> {
        let endpoint = &self.client.batcher.endpoint;
        let charge = |&(backend, ask): &(&'a dyn Backend, Ask<'a>)| {
            let limiter = (backend as &dyn Any).downcast_ref::<Self>()?;
            let charge = Charge::new(limiter, ask.within(Duration::ZERO)).ok()?;
            // A script that stores nothing could not start a block. And one that grants the rest
            // does not know of a cost that never fits.
            let is_plain = !ask.checks_block
                && !charge.plan.blocks()
                && charge.plan.too_small_for(ask.cost).is_none();
            (is_plain && Arc::ptr_eq(endpoint, &limiter.client.batcher.endpoint)).then_some(charge)
        };
        let charges: Vec<_> = charges.iter().map(charge).collect::<Option<_>>()?;
        if charges.len() > MAX_BATCH || Handle::try_current().is_err() || endpoint.link().is_split()
        {
            return None;
        }
        Some(Box::pin(async move {
            let parts = Vec::from_iter(charges.iter().map(Charge::part));
            let answer = |it: Outcome| Answer::of(it.decision, it.details.standing);
            Ok(take_all(&parts).await?.into_iter().map(answer).collect())
        }))
    }

    fn decide_offline(&self, ask: Ask<'_>) -> Option<Answer> {
        Charge::new(self, ask).ok()?.decide_from_memory(false)
    }

    fn refund(&self, ask: Ask<'_>, receipt: Receipt) {
        self.client
            .give_back(&redis_key(ask.key), &receipt, ask.cost);
    }

    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure> {
        let Charge { key, plan, .. } = Charge::new(self, ask)?;
        let request = self.client.request(&key, &plan, Op::Charge(ask.cost))?;
        drop(self.client.deliver(&key, request));
        Ok(())
    }

    fn settle(&self, ask: Ask<'_>, receipt: Receipt) -> Result<(), Failure> {
        self.client
            .start_settling(&redis_key(ask.key), &receipt, ask.cost)?;
        Ok(())
    }

    fn try_acquire_permit(
        &self,
        key: &ClientKey,
        max: u32,
    ) -> Option<Pending<'static, Option<BackendPermit>>> {
        let (holder, key) = (self.permits.clone(), key.redis_key());
        Some(Box::pin(async move {
            let permit = holder.take(&key, max).await?;
            Ok(permit.map(|permit| Box::new(permit) as BackendPermit))
        }))
    }

    fn quota(&self, key: &ClientKey, plan: Option<&Quota>) -> Quota {
        let own = self
            .client
            .plans
            .own(&key.redis_key())
            .map(|own| own.quota.clone());
        own.or_else(|| plan.cloned())
            .unwrap_or_else(|| self.quota())
    }
}
