//! The Redis limiter as a back end of the HTTP gate.

use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;

use super::answer::{Answer, Failure};
use super::ask::Ask;
use super::contract::{Backend, Pending};
use super::fallback::WhenDown;
use super::key::{ClientKey, Identity};
use super::store::Store;
use crate::redis::MAX_KEY_BYTES;
use crate::sync::Arc;
use crate::{Error, LimitStanding, Quota, Receipt, RedisLimiter, Refusal, Standing};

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
        let standby = limiter.standby().clone();
        Self::with_standby(Arc::new(limiter), standby)
    }
}

impl ClientKey {
    /// The key under which the gate counts this client in a [`RedisLimiter`]: `ip:` and an address,
    /// `name:` and a name as it is, or `global`. A scope goes in front, with its length.
    pub fn redis_key(&self) -> Vec<u8> {
        let scope = self
            .scope()
            .map(|scope| format!("in:{}:{scope}:", scope.len()));
        let client = match self.borrowed().client {
            Identity::Address(address) => format!("ip:{}", address.to_ip()).into(),
            Identity::Name(name) => [b"name:", name].concat(),
            Identity::Global => b"global".into(),
        };
        [scope.unwrap_or_default().into_bytes(), client].concat()
    }
}

impl Backend for RedisLimiter {
    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
        Box::pin(async move {
            let key = ask.key().redis_key();
            if key.len() > MAX_KEY_BYTES || ask.quota.is_some() {
                return Err(Failure::invalid(
                    "Redis takes neither plans nor keys so long",
                ));
            }
            let max_wait = self.has_queue(&key).then_some(ask.max_wait);
            let (mut levels, mut answered) = (Vec::new(), None);
            let on_answer = || answered = Some(Instant::now());
            let decision =
                RedisLimiter::decide(self, &key, ask.cost, max_wait, Some(&mut levels), on_answer);
            let decision = match decision.await {
                Ok(granted) => Ok(granted),
                Err(Refusal::Denied(denied)) => Err(denied),
                Err(Refusal::Failed(error)) => return Err(error.into()),
            };
            let limits = levels
                .iter()
                .map(|it| LimitStanding::new(it.limit, it.remaining, it.next, it.full));
            // A booking sleeps for at least one tick of tokio's timer.
            let waited = answered
                .filter(|_| max_wait.is_some())
                .map(|at| at.elapsed());
            let waited = waited.filter(|waited| *waited >= Duration::from_millis(1));
            Ok(Answer::of(decision, Standing::new(limits))
                .after_waiting(waited.unwrap_or_default()))
        })
    }

    fn refund(&self, ask: Ask<'_>, _receipt: Receipt) {
        let (limiter, key, tokens) = (self.clone(), ask.key().redis_key(), ask.cost);
        in_background(async move { RedisLimiter::refund(&limiter, key, tokens).await });
    }

    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure> {
        let (limiter, key, tokens) = (self.clone(), ask.key().redis_key(), ask.cost);
        in_background(async move { RedisLimiter::charge(&limiter, key, tokens).await });
        Ok(())
    }

    fn quota(&self, key: &ClientKey, plan: Option<&Quota>) -> Quota {
        plan.cloned()
            .unwrap_or_else(|| self.key_quota(key.redis_key()))
    }
}

fn in_background(call: impl Future<Output = Result<(), Error>> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(async move {
            if let Err(error) = call.await {
                tracing::debug!(target: "penstock::http", kind = ?error.kind(), "a grant was not settled");
            }
        });
    }
}
