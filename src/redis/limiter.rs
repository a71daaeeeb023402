//! The limiter whose buckets are in Redis.

use std::fmt;
use std::time::Duration;

use ahash::AHashMap;

use super::batch::{Batcher, Reply};
use super::denials::Denials;
use super::plan::{MAX_TOKENS, Plan};
use super::script::{Answer, Op, Request, Verdict};
use super::{RedisLimiterBuilder, Refusal};
use crate::model::decision::Granted;
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Quota;
use crate::sync::{Arc, RwLock};
#[cfg(feature = "http")]
use crate::{http::Standby, sync::OnceLock};

pub(crate) const MAX_KEY_BYTES: usize = 4_096;

/// A rate limiter with a bucket for each key, shared by every process that uses the same Redis
/// and the same prefix. Clones share one connection.
///
/// Its methods are those of [`KeyedLimiter`](crate::KeyedLimiter), but async and fallible; they
/// need a tokio runtime with its I/O and timers on. A key is any bytes, up to 4,096 of them. Steps
/// and windows always follow the server's wall clock. `docs/redis.md` has the guarantees.
///
/// ```no_run
/// use penstock::{RedisLimiter, Refusal};
///
/// # async fn run() -> Result<(), penstock::Error> {
/// let clients = RedisLimiter::new("redis://127.0.0.1", "limit:api", "10/s burst 100".parse()?)?;
/// match clients.try_acquire("alice", 1).await {
///     Ok(granted) => println!("{} left", granted.remaining()),
///     Err(Refusal::Denied(denied)) => println!("retry after {:?}", denied.retry_after()),
///     Err(Refusal::Failed(error)) => println!("no decision: {error}"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisLimiter(Arc<Shared>);

struct Shared {
    /// The prefix and `{}`. An empty hash tag makes a cluster hash the whole key, whatever braces
    /// follow; and since no prefix holds a brace, it also keeps all prefixes apart.
    prefix: String,
    plans: RwLock<Plans>,
    batcher: Arc<Batcher>,
    denials: Denials,
    #[cfg(feature = "http")]
    standby: OnceLock<Standby>,
}

struct Plans {
    common: Arc<Plan>,
    own: AHashMap<Box<[u8]>, Arc<Plan>>,
}

impl RedisLimiter {
    /// A limiter on the server or cluster at `url`. It connects at the first call.
    ///
    /// `prefix` names the limit, and starts each of its Redis keys. Give each limit its own.
    pub fn new(url: &str, prefix: &str, quota: Quota) -> Result<Self, Error> {
        Self::builder(prefix, quota).url(url)
    }

    /// Starts to build a limiter with other settings, or on a connection of yours.
    pub fn builder(prefix: &str, quota: Quota) -> RedisLimiterBuilder {
        RedisLimiterBuilder::new(prefix, quota)
    }

    pub(super) fn assemble(prefix: &str, plan: Plan, batcher: Batcher, denials: Denials) -> Self {
        let (common, own) = (Arc::new(plan), AHashMap::new());
        Self(Arc::new(Shared {
            prefix: format!("{prefix}{{}}"),
            plans: RwLock::new(Plans { common, own }),
            batcher: Arc::new(batcher),
            denials,
            #[cfg(feature = "http")]
            standby: OnceLock::new(),
        }))
    }

    /// Takes `cost` tokens from a key's bucket if they are there now.
    ///
    /// # Cancel safety
    /// If the future is dropped after its call was sent, the tokens may be spent.
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Granted, Refusal> {
        self.decide(key.as_ref(), cost, None, None, || ()).await
    }

    /// Waits for `cost` tokens, first come, first served across all processes.
    ///
    /// One call to Redis books the tokens for the time when they are due. It fails at once if the
    /// cost is above the burst, or if the quota's `queue`, which all processes share, has no room.
    ///
    /// # Cancel safety
    /// Nothing is taken before its time, so dropping the future gives its place up. Those behind
    /// it have their times already; the gap goes to the next caller who waits for no more tokens.
    pub async fn acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Granted, Refusal> {
        self.acquire_within(key, cost, Duration::MAX).await
    }

    /// Like [`acquire`](Self::acquire), but fails at once if the wait would pass `max_wait`.
    pub async fn acquire_within(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Refusal> {
        self.decide(key.as_ref(), cost, Some(max_wait), None, || ())
            .await
    }

    /// The whole tokens that a key could take now. Looking does not add the key.
    pub async fn available(&self, key: impl AsRef<[u8]>) -> Result<u64, Error> {
        Ok(self.run(key.as_ref(), Op::Take(0)).await?.balance)
    }

    /// Takes as many tokens as a key has, up to `tokens`, and says how many.
    pub async fn take_up_to(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<u64, Error> {
        let answer = self.run(key.as_ref(), Op::TakeUpTo(tokens)).await?;
        Ok(answer.balance.min(tokens))
    }

    /// Gives tokens back to a key. Debt is paid first, and the balance never passes the burst.
    pub async fn refund(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<(), Error> {
        self.credit(key.as_ref(), Op::Refund(tokens)).await
    }

    /// Takes tokens after the fact, into debt if need be. It fails, and takes nothing, if the debt
    /// would pass [`Limit::max_debt`](crate::Limit::max_debt) or 10^15.
    pub async fn charge(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<(), Error> {
        let (key, plan) = (key.as_ref(), self.plan(key.as_ref()));
        let answer = self
            .call(key, &plan, Op::Charge(tokens), false)
            .await?
            .answer;
        if answer.verdict == Verdict::DebtLimit {
            let limit = &plan.quota.limits()[answer.detail as usize];
            let (most, room) = (limit.max_debt().min(MAX_TOKENS), answer.balance);
            return Err(crate::account::debt_limit(limit, most, tokens, room));
        }
        // A remembered retry time is too early now.
        self.0.denials.forget(key);
        Ok(())
    }

    /// Fills a key's bucket and forgives its debt. It keeps a quota of its own.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.credit(key.as_ref(), Op::Reset).await
    }

    /// The quota of the keys that have none of their own.
    pub fn quota(&self) -> Quota {
        self.0.plans.read().common.quota.clone()
    }

    /// Changes the quota that this process applies to the keys that have none of their own.
    ///
    /// Each balance carries over as in [`Limiter::set_quota`](crate::Limiter::set_quota), as of
    /// now, when its key is next used. A key that expires before then is full.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        let mut plans = self.0.plans.write();
        plans.common = Arc::new(plans.common.successor(quota)?);
        self.0.denials.forget_all();
        Ok(())
    }

    /// The quota that this process applies to a key: its own, or the limiter's.
    pub fn key_quota(&self, key: impl AsRef<[u8]>) -> Quota {
        self.plan(key.as_ref()).quota.clone()
    }

    /// Gives one key a quota of its own, of the same kinds as the limiter's, until it is removed.
    /// The balance carries over. Quotas are settings of this process: set it in each one.
    pub async fn set_key_quota(&self, key: impl AsRef<[u8]>, quota: Quota) -> Result<(), Error> {
        let key = key.as_ref();
        let plan = self.adopt(key, quota).await?;
        self.0.plans.write().own.insert(key.into(), plan);
        self.0.denials.forget(key);
        Ok(())
    }

    /// Returns a key to the limiter's quota, with its balance carried over. Says whether it had one
    /// of its own. It fails, and changes nothing, if the limiter's quota could not hold its debt.
    pub async fn remove_key_quota(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        let key = key.as_ref();
        if !self.0.plans.read().own.contains_key(key) {
            return Ok(false);
        }
        self.adopt(key, self.quota()).await?;
        let had_own = self.0.plans.write().own.remove(key).is_some();
        self.0.denials.forget(key);
        Ok(had_own)
    }

    /// Whether the key's quota asks for calls to be delayed rather than denied.
    #[cfg(feature = "http")]
    pub(crate) fn has_queue(&self, key: &[u8]) -> bool {
        self.plan(key).quota.queue_size().is_some()
    }

    /// What the HTTP layer falls back on, which all clones share.
    #[cfg(feature = "http")]
    pub(crate) fn standby(&self) -> &Standby {
        self.0.standby.get_or_init(|| Standby::new(self.quota()))
    }

    pub(super) fn denials(&self) -> &Denials {
        &self.0.denials
    }

    pub(super) fn plan(&self, key: &[u8]) -> Arc<Plan> {
        let plans = self.0.plans.read();
        plans.own.get(key).unwrap_or(&plans.common).clone()
    }

    pub(super) async fn call(
        &self,
        key: &[u8],
        plan: &Arc<Plan>,
        op: Op,
        levels: bool,
    ) -> Result<Reply, Error> {
        if key.len() > MAX_KEY_BYTES {
            let valid = format!("0 to {MAX_KEY_BYTES}");
            return Err(Error::out_of_range(
                "the key's length in bytes",
                key.len(),
                valid,
            ));
        }
        let (key, plan) = (
            [self.0.prefix.as_bytes(), key].concat().into(),
            plan.clone(),
        );
        self.0
            .batcher
            .call(Request {
                key,
                plan,
                op,
                levels,
            })
            .await
    }

    async fn run(&self, key: &[u8], op: Op) -> Result<Answer, Error> {
        Ok(self.call(key, &self.plan(key), op, false).await?.answer)
    }

    async fn credit(&self, key: &[u8], op: Op) -> Result<(), Error> {
        // Before, in case this future is dropped; after, for denials that were on their way.
        self.0.denials.forget(key);
        let result = self.run(key, op).await;
        self.0.denials.forget(key);
        result.map(drop)
    }

    /// Moves a key's stored state to `quota`.
    async fn adopt(&self, key: &[u8], quota: Quota) -> Result<Arc<Plan>, Error> {
        let plan = Arc::new(self.plan(key).successor(quota)?);
        if self
            .call(key, &plan, Op::Adopt, false)
            .await?
            .answer
            .verdict
            == Verdict::DebtLimit
        {
            let message = format!(
                "cannot change to `{}`: it cannot hold the key's debt",
                plan.quota
            );
            return Err(Error::new(ErrorKind::DebtLimit, message));
        }
        Ok(plan)
    }
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("prefix", &self.0.prefix.trim_end_matches("{}"))
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
