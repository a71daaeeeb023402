//! The layer on Redis, and what it does while Redis gives no decision.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::Instant;

use super::key::{ClientKey, Identity};
use super::store::{Outcome, Store};
use crate::account::Standing;
use crate::local::keyed::KeyedLimiter;
use crate::model::decision::Span;
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Quota;
use crate::redis::{MAX_KEY_BYTES, RedisLimiter, Refusal};
use crate::sync::{Arc, Mutex};

/// After a time-out, one request in this long asks Redis, so that the others need not wait for it.
const PROBE_PAUSE: Duration = Duration::from_secs(1);
const WARNING_PAUSE: Duration = Duration::from_secs(10);
const NAME_TAG: &[u8] = b"name:";

/// What the layer does with a request for which Redis gives no decision.
///
/// Each is reported through `tracing`, with the target `penstock::http`: a warning at most every
/// ten seconds, and an event at info level when Redis is back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenDown {
    /// Decides it on a local limiter with the same quota, so each server admits up to the quota.
    #[default]
    Local,
    /// Admits it, without rate-limit headers.
    Allow,
    /// Refuses it with a 503, or status 14 in gRPC.
    Deny,
}

impl Store {
    /// A store on Redis, with a choice other than the default for when that is down.
    ///
    /// All stores on one limiter, or on its clones, share one local fallback.
    pub fn redis(limiter: RedisLimiter, when_down: WhenDown) -> Self {
        Self {
            local: limiter.standby().local.clone(),
            shared: Some(Shared { limiter, when_down }),
        }
    }
}

impl From<RedisLimiter> for Store {
    fn from(limiter: RedisLimiter) -> Self {
        Self::redis(limiter, WhenDown::default())
    }
}

impl ClientKey {
    /// The key under which the layer counts this client in a [`RedisLimiter`]: `ip:` and an address,
    /// `name:` and a name as it is, or `global`.
    pub fn redis_key(&self) -> Vec<u8> {
        match self.borrowed() {
            Identity::Address(address) => format!("ip:{}", address.to_ip()).into(),
            Identity::Name(name) => [NAME_TAG, name].concat(),
            Identity::Global => b"global".into(),
        }
    }
}

/// A question to Redis. The mutex is never contended: it keeps the layer's future `Sync`.
pub(super) type Asking = Mutex<Pin<Box<dyn Future<Output = Result<Outcome, WhenDown>> + Send>>>;

#[derive(Clone, Debug)]
pub(super) struct Shared {
    limiter: RedisLimiter,
    when_down: WhenDown,
}

/// Kept by the [`RedisLimiter`], since a closure may make a store of that for each request.
pub(crate) struct Standby {
    local: Arc<KeyedLimiter<ClientKey>>,
    health: Mutex<Health>,
}

impl Standby {
    pub(crate) fn new(quota: Quota) -> Self {
        let local = Arc::new(KeyedLimiter::new(quota).expect("the quota has been checked"));
        let health = Mutex::default();
        Self { local, health }
    }
}

#[derive(Default)]
struct Health {
    answered: Option<Instant>,
    /// While Redis is silent: when the next request may ask it.
    next_probe: Option<Instant>,
    warned: Option<Instant>,
    /// Whether the last thing logged was a warning.
    reported_down: bool,
}

impl Shared {
    /// The longest name whose [`ClientKey::redis_key`] the limiter takes.
    pub(super) const MAX_NAME_BYTES: usize = MAX_KEY_BYTES - NAME_TAG.len();

    /// The fallback is made ready to take over, if it has to.
    pub(super) fn ask(self, key: ClientKey, cost: u64) -> Asking {
        Mutex::new(Box::pin(async move {
            let redis_key = key.redis_key();
            let outcome = self.decide(&redis_key, cost).await;
            if outcome.is_none() && self.when_down == WhenDown::Local {
                self.copy_quota(&redis_key, &key);
            }
            outcome.ok_or(self.when_down)
        }))
    }

    pub(super) fn refund(self, key: &ClientKey, cost: u64) {
        let key = key.redis_key();
        tokio::spawn(async move {
            if let Err(error) = self.limiter.refund(key, cost).await {
                tracing::debug!(target: "penstock::http", kind = ?error.kind(), "a refund failed");
            }
        });
    }

    async fn decide(&self, key: &[u8], cost: u64) -> Option<Outcome> {
        let (asked, mut levels) = (Instant::now(), Vec::new());
        if let Some(next_probe) = &mut self.health().lock().next_probe {
            if asked < *next_probe {
                return None;
            }
            *next_probe = asked + PROBE_PAUSE;
        }
        let max_wait = self.limiter.has_queue(key).then_some(Duration::MAX);
        let denied = match self
            .limiter
            .decide(key, cost, max_wait, Some(&mut levels), || self.answered())
            .await
        {
            Ok(_) => None,
            Err(Refusal::Denied(denied)) => Some(denied),
            Err(Refusal::Failed(error)) => {
                self.failed(&error, asked);
                return None;
            }
        };
        let report = levels.iter().map(|level| Standing {
            limit: level.limit,
            remaining: level.remaining,
            next: Span::from_nanos(level.next.as_nanos()),
            full: Span::from_nanos(level.full.as_nanos()),
        });
        Some(Outcome {
            denied,
            report: report.collect(),
        })
    }

    fn health(&self) -> &Mutex<Health> {
        &self.limiter.standby().health
    }

    fn answered(&self) {
        let mut health = self.health().lock();
        (health.answered, health.next_probe) = (Some(Instant::now()), None);
        if std::mem::take(&mut health.reported_down) {
            drop(health);
            tracing::info!(target: "penstock::http", "Redis decides requests again");
        }
    }

    fn failed(&self, error: &Error, asked: Instant) {
        let (mut health, now) = (self.health().lock(), Instant::now());
        // If other calls were answered meanwhile, only one node of a cluster is silent.
        if error.kind() == ErrorKind::Timeout && health.answered.is_none_or(|at| at < asked) {
            health.next_probe = Some(now + PROBE_PAUSE);
        }
        if health.warned.is_some_and(|at| now < at + WARNING_PAUSE) {
            return;
        }
        (health.warned, health.reported_down) = (Some(now), true);
        drop(health);
        let instead = match self.when_down {
            WhenDown::Local => "falling back to a local limiter",
            WhenDown::Allow => "admitting requests",
            WhenDown::Deny => "refusing requests",
        };
        // That error names the key, which may be a secret.
        let cause = match error.kind() {
            ErrorKind::ForeignData => "a client's key holds foreign data".to_owned(),
            _ => error.to_string(),
        };
        tracing::warn!(target: "penstock::http", cause, "no decision from Redis; {instead}");
    }

    /// A change that the fallback refuses, since it owes too much, leaves it on the quota before.
    fn copy_quota(&self, redis_key: &[u8], key: &ClientKey) {
        let local = &self.limiter.standby().local;
        let (common, own) = (self.limiter.quota(), self.limiter.key_quota(redis_key));
        if local.quota() != common {
            let _ = local.set_quota(common.clone());
        }
        if local.key_quota(key) == own {
            return;
        }
        if own == common {
            let _ = local.remove_key_quota(key);
        } else {
            let _ = local.set_key_quota(key, own);
        }
    }
}
