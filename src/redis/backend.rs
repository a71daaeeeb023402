//! The Redis limiter as a back end of the HTTP gate.

use std::any::Any;
use std::time::Duration;

use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use super::decide::Details;
use super::denials::Query;
use super::limiter::{RedisLimiter, refund_of};
use super::names::hex;
use super::plan::Plan;
use super::request::Request;
use super::script::MAX_BATCH;
use crate::backend::{
    Answer, Ask, Backend, ClientKey, Failure, Identity, KeyRef, Pending, Store, WhenDown,
};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

/// A longer scope is hashed, so that every client's key is short enough for Redis.
const MAX_SCOPE_BYTES: usize = 128;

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

impl ClientKey {
    /// The key under which the gate counts this client in a [`RedisLimiter`]: `ip:` and an address,
    /// `sha256:` and the digest of a name in hex, or `global`. A name may be a secret, so it never
    /// leaves the process. A scope goes in front, as `in:LENGTH:SCOPE:`.
    pub fn redis_key(&self) -> Vec<u8> {
        redis_key(self.borrowed())
    }
}

pub(super) fn hashed_name(name: &[u8]) -> String {
    ["sha256:", &hex(&Sha256::digest(name))].concat()
}

fn redis_key(KeyRef { scope, client }: KeyRef<'_>) -> Vec<u8> {
    let client = match client {
        Identity::Address(address) => format!("ip:{}", address.to_ip()),
        Identity::Name(name) => hashed_name(name),
        Identity::Global => "global".into(),
    };
    match scope {
        None => client,
        Some(scope) if scope.len() <= MAX_SCOPE_BYTES => {
            format!("in:{}:{scope}:{client}", scope.len())
        }
        Some(scope) => format!("in:{}:{client}", hashed_name(scope.as_bytes())),
    }
    .into_bytes()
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
            // A denial always needs its standing, and nobody knows beforehand which it will be.
            levels: true,
        }
    }

    /// Decides on a lease or from a denial, without I/O.
    fn decide_from_memory(&self, is_online: bool) -> Option<Answer> {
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
            let is_plain = !charge.plan.blocks() && charge.plan.too_small_for(ask.cost).is_none();
            (is_plain && Arc::ptr_eq(endpoint, &limiter.client.batcher.endpoint)).then_some(charge)
        };
        let charges: Vec<_> = charges.iter().map(charge).collect::<Option<_>>()?;
        if charges.len() > MAX_BATCH || Handle::try_current().is_err() || endpoint.link().is_split()
        {
            return None;
        }
        Some(Box::pin(
            async move { Ok(self.all_or_nothing(&charges).await?) },
        ))
    }

    fn decide_offline(&self, ask: Ask<'_>) -> Option<Answer> {
        Charge::new(self, ask).ok()?.decide_from_memory(false)
    }

    fn refund(&self, ask: Ask<'_>, receipt: Receipt) {
        if let Ok(charge) = Charge::new(self, ask) {
            charge.give_back(&receipt);
        }
    }

    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure> {
        let (client, key, tokens) = (self.client.clone(), redis_key(ask.key), ask.cost);
        let runtime = Handle::try_current().map_err(Failure::unavailable)?;
        runtime.spawn(async move {
            if let Err(error) = client.charge(&key, tokens).await {
                tracing::debug!(target: "penstock::http", kind = ?error.kind(), "a charge failed");
            }
        });
        Ok(())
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

impl Charge<'_> {
    /// Has up to its cost of a grant given back, ahead of the limiter's next call.
    fn give_back(&self, receipt: &Receipt) {
        let client = &self.limiter.client;
        if let Ok(request) =
            client.request(&self.key, &self.plan, refund_of(receipt, self.ask.cost))
        {
            client.batcher.post(request, None);
            client.denials.forget(&self.key);
        }
    }
}

impl RedisLimiter {
    /// Decides charges on limiters that share this one's connection: in one script if they may
    /// share one, and otherwise each by itself.
    async fn all_or_nothing(&self, charges: &[Charge<'_>]) -> Result<Vec<Answer>, Error> {
        match self.in_one_script(charges).await? {
            Some(answers) => Ok(answers),
            None => with_rollback(charges).await,
        }
    }

    async fn in_one_script(&self, charges: &[Charge<'_>]) -> Result<Option<Vec<Answer>>, Error> {
        let (mut requests, mut misses) = (Vec::<Request>::new(), Vec::new());
        for charge in charges {
            let client = &charge.limiter.client;
            let request = client.request_for(&charge.query(), &charge.plan)?;
            // A trial that stores nothing would not show two charges on one key to each other.
            let is_repeated = requests.iter().any(|it| it.name == request.name);
            match client
                .denials
                .check(&charge.query(), &mut Standing::default())
            {
                Ok(miss) if !is_repeated => misses.push(miss),
                _ => return Ok(None),
            }
            requests.push(request);
        }
        let Some(replies) = self.client.batcher.call_together(&requests).await? else {
            return Ok(None);
        };
        let mut answers = Vec::new();
        for ((charge, miss), reply) in charges.iter().zip(misses).zip(replies) {
            let (client, mut standing) = (&charge.limiter.client, Standing::default());
            client.check(&reply)?;
            let decision =
                client.conclude((&charge.query(), &charge.plan, miss), reply, &mut standing);
            answers.push(Answer::of(decision, standing));
        }
        Ok(Some(answers))
    }
}

/// Grants that are given back when this is dropped, as they are if the request is.
struct Rollback<'a>(Option<(&'a Charge<'a>, Receipt)>);

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if let Some((charge, receipt)) = &self.0 {
            charge.give_back(receipt);
        }
    }
}

async fn with_rollback(charges: &[Charge<'_>]) -> Result<Vec<Answer>, Error> {
    let calls = charges.iter().map(|charge| async move {
        let answer = charge.decide().await?;
        let receipt = || {
            (
                charge,
                Receipt::new(charge.ask.cost, answer.standing().clone()),
            )
        };
        Ok::<_, Error>((Rollback(answer.denial().is_none().then(receipt)), answer))
    });
    let decided: Result<Vec<_>, _> = join_all(calls).await.into_iter().collect();
    let (mut rollbacks, answers): (Vec<_>, Vec<Answer>) = decided?.into_iter().unzip();
    if answers.iter().all(|answer| answer.denial().is_none()) {
        rollbacks.iter_mut().for_each(|rollback| rollback.0 = None);
    }
    Ok(answers)
}
