//! The limiter whose buckets are in Redis.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::coop::consume_budget;

use super::client::Client;
use super::decide::Details;
use super::denials::Query;
use super::lease::Leases;
use super::refusal::Refusal;
use super::request::{Op, Request, TEN_YEARS, receipt};
#[cfg(feature = "http")]
use crate::backend::Standby;
use crate::model::decision::Granted;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

/// A rate limiter with a bucket for each key, shared by every process that uses the same Redis
/// and the same prefix. Clones are handles on one limiter.
///
/// Its methods are those of [`KeyedLimiter`](crate::KeyedLimiter), but async and fallible. They
/// need a tokio runtime with its I/O and timers on, and work from any number of those. A key is any
/// bytes, up to 4,096 of them. Steps and windows always follow the server's wall clock.
/// `docs/redis.md` has the guarantees.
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
pub struct RedisLimiter {
    pub(super) client: Arc<Client>,
    pub(super) leases: Option<Arc<Leases>>,
    /// What the HTTP gate falls back on.
    #[cfg(feature = "http")]
    pub(super) standby: Standby,
}

// No user's code runs while the limiter's own state is half changed.
impl UnwindSafe for RedisLimiter {}
impl RefUnwindSafe for RedisLimiter {}

impl RedisLimiter {
    /// Takes `cost` tokens from a key's bucket if they are there now.
    ///
    /// # Cancel safety
    /// If the future is dropped after its call was sent, the tokens may be spent.
    #[inline]
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Granted, Refusal> {
        self.grant(&plain(key.as_ref(), cost), None).await
    }

    /// Like [`try_acquire`](Self::try_acquire), under a quota that comes with the call, such as a
    /// customer's plan from your database.
    ///
    /// If the key's last call had another quota, what it spent carries over. Calls that read or
    /// adjust the key then use this quota, on every server, until the bucket is full again or a
    /// call brings another. A quota from [`set_key_quota`](Self::set_key_quota) wins over it.
    pub async fn try_acquire_with(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
        quota: &Quota,
    ) -> Result<Granted, Refusal> {
        let plan = self.client.plans.for_call(key.as_ref(), Some(quota));
        if plan.is_err() {
            consume_budget().await;
        }
        let plan = plan?;
        let brought = Some(&plan);
        self.grant(
            &Query {
                brought,
                ..plain(key.as_ref(), cost)
            },
            None,
        )
        .await
    }

    /// Like [`try_acquire`](Self::try_acquire), with a receipt for
    /// [`refund_grant`](Self::refund_grant).
    pub async fn try_acquire_refundable(
        &self,
        key: impl AsRef<[u8]>,
        cost: u64,
    ) -> Result<Receipt, Refusal> {
        let (query, mut details) = (
            Query {
                levels: true,
                ..plain(key.as_ref(), cost)
            },
            Details::default(),
        );
        self.grant(&query, Some(&mut details)).await?;
        Ok(Receipt::new(cost, details.standing))
    }

    /// Waits for `cost` tokens, first come, first served across all processes.
    ///
    /// One call to Redis books the tokens for the time when they are due, and another checks then
    /// that the key is not blocked. It fails at once if the cost can never fit, or if the quota's
    /// `queue`, which all processes share, has no room.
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
        let max_wait = Some(max_wait);
        self.grant(
            &Query {
                max_wait,
                ..plain(key.as_ref(), cost)
            },
            None,
        )
        .await
    }

    /// The whole tokens that a key could take now. Looking does not add the key.
    pub async fn available(&self, key: impl AsRef<[u8]>) -> Result<u64, Error> {
        Ok(self.standing(key).await?.remaining())
    }

    /// How each of a key's limits stands. It spends nothing, and does not add the key.
    pub async fn standing(&self, key: impl AsRef<[u8]>) -> Result<Standing, Error> {
        let levels = self.client.levels(key.as_ref(), false).await?;
        Ok(self.with_held(key.as_ref(), levels.standing))
    }

    /// How a key would stand for a call that brought `quota`. It changes nothing.
    pub async fn standing_with(
        &self,
        key: impl AsRef<[u8]>,
        quota: &Quota,
    ) -> Result<Standing, Error> {
        consume_budget().await;
        let key = key.as_ref();
        let plan = self.client.plans.for_call(key, Some(quota))?;
        let look = self
            .client
            .request(key, &plan, Op::Take(0))?
            .with_levels(true);
        let mut reply = self
            .client
            .call(Request {
                peeks: true,
                ..look
            })
            .await?;
        let mut standing = reply.answer.take_standing();
        standing.has_own_quota = !plan.comes_with_calls();
        Ok(self.with_held(key, standing))
    }

    /// Takes as many tokens as a key has, up to `tokens`, and says how many.
    pub async fn take_up_to(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<u64, Error> {
        self.end_lease(key.as_ref());
        self.client.take_up_to(key.as_ref(), tokens).await
    }

    /// Gives tokens back to a key. Debt is paid first, and the balance never passes the burst.
    pub async fn refund(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<(), Error> {
        self.client.adjust(key.as_ref(), Op::Refund(tokens)).await
    }

    /// Gives back up to `tokens` of the grant that `receipt` is for. Each limit gets only what that
    /// grant still costs it: nothing once its window has passed or its tokens have refilled.
    pub async fn refund_grant(
        &self,
        key: impl AsRef<[u8]>,
        receipt: Receipt,
        tokens: u64,
    ) -> Result<(), Error> {
        self.client
            .adjust(key.as_ref(), refund_of(&receipt, tokens))
            .await
    }

    /// Takes tokens after the fact, into debt if need be. It fails, and takes nothing, if the debt
    /// would pass [`Limit::max_debt`](crate::Limit::max_debt) or 10^15.
    pub async fn charge(&self, key: impl AsRef<[u8]>, tokens: u64) -> Result<(), Error> {
        self.client.charge(key.as_ref(), tokens).await
    }

    /// Fills a key's bucket, forgives its debt and lifts its block. It keeps a quota of its own.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.end_lease(key.as_ref());
        self.client.adjust(key.as_ref(), Op::Reset).await
    }

    /// Denies a key on every server for `duration`, up to 10 years, and holds its waiters back.
    /// Blocks do not add up: the one that ends last counts.
    pub async fn block(&self, key: impl AsRef<[u8]>, duration: Duration) -> Result<(), Error> {
        if duration > TEN_YEARS {
            let duration = format!("{duration:?}");
            return Err(Error::out_of_range("the block", duration, "0s to 10 years"));
        }
        self.end_lease(key.as_ref());
        self.client.adjust(key.as_ref(), Op::Block(duration)).await
    }

    /// The quota of the keys that have none of their own.
    pub fn quota(&self) -> Quota {
        self.client.plans.common().quota.clone()
    }

    /// Changes the quota that this process applies to the keys that have none of their own.
    ///
    /// Each balance carries over as in [`Limiter::set_quota`](crate::Limiter::set_quota), as of
    /// now, when its key is next used. A key that expires before then is full.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        let plans = &self.client.plans;
        plans.set_common(plans.compile(quota)?);
        self.client.denials.forget_all();
        for request in self.leases.iter().flat_map(|leases| leases.end_all()) {
            self.client.batcher.post(request, None);
        }
        Ok(())
    }

    /// The quota that this process applies to a key: its own, or the limiter's.
    pub fn key_quota(&self, key: impl AsRef<[u8]>) -> Quota {
        self.client.plans.usual(key.as_ref()).quota.clone()
    }

    /// Gives one key a quota of its own, of any shape, until it is removed. The balance carries
    /// over. Quotas are settings of this process: set it in each one.
    pub async fn set_key_quota(&self, key: impl AsRef<[u8]>, quota: Quota) -> Result<(), Error> {
        self.change_quota(key.as_ref(), quota, true).await.map(drop)
    }

    /// Returns a key to the limiter's quota, with its balance carried over. Says whether it had one
    /// of its own.
    pub async fn remove_key_quota(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        match self.client.plans.own(key.as_ref()) {
            Some(_) => self.change_quota(key.as_ref(), self.quota(), false).await,
            None => Ok(false),
        }
    }

    /// Gives back all the tokens that a [leased](crate::RedisLimiterBuilder::leased) limiter holds,
    /// and waits until Redis has them. Dropping the last clone does the same, so call this only
    /// before an exit that drops nothing, such as [`std::process::exit`].
    pub async fn return_leases(&self) -> Result<(), Error> {
        let returns = self.leases.iter().flat_map(|leases| leases.end_all());
        let replies = join_all(returns.map(|request| self.client.call(request))).await;
        self.client.denials.forget_all();
        replies.into_iter().try_for_each(|reply| reply.map(drop))
    }

    /// Decides on a lease, from a recent denial or on Redis. A query for levels comes with `details`.
    #[inline(always)]
    async fn grant(
        &self,
        query: &Query<'_>,
        details: Option<&mut Details>,
    ) -> Result<Granted, Refusal> {
        // A caller that is answered from memory in a loop must not keep the runtime to itself.
        consume_budget().await;
        if let Some(leases) = &self.leases
            && let Some(granted) = leases.take(query)
        {
            return Ok(granted);
        }
        let unread = &mut Details::default();
        let details = details.unwrap_or(unread);
        if let Some(leases) = &self.leases
            && let Some(decision) = leases.decide(query, true, &mut details.standing)
        {
            return Ok(decision?);
        }
        let miss = self.client.denials.check(query, &mut details.standing)?;
        Ok(self.client.decide(query, miss, details).await??)
    }

    /// Moves a key's stored state to `quota`, and says whether the key had a quota of its own.
    async fn change_quota(&self, key: &[u8], quota: Quota, is_own: bool) -> Result<bool, Error> {
        consume_budget().await;
        let plan = Arc::new(self.client.plans.compile(quota)?);
        self.end_lease(key);
        self.client
            .call(self.client.request(key, &plan, Op::Take(0))?)
            .await?;
        let had_own = self.client.plans.set_own(key, is_own.then_some(plan));
        // Again, for a lease or a denial that came meanwhile.
        self.end_lease(key);
        self.client.denials.forget(key);
        Ok(had_own)
    }

    fn end_lease(&self, key: &[u8]) {
        if let Some(leases) = &self.leases {
            leases.end(key);
        }
    }

    /// Counts the tokens that this server holds for a key as still there.
    pub(super) fn with_held(&self, key: &[u8], mut standing: Standing) -> Standing {
        let held = self.leases.as_ref().map_or(0, |leases| leases.held(key));
        for level in &mut standing.limits {
            level.remaining = (level.remaining + held).min(level.limit.burst());
        }
        standing
    }
}

#[inline]
fn plain(key: &[u8], cost: u64) -> Query<'_> {
    Query {
        key,
        brought: None,
        cost,
        max_wait: None,
        levels: false,
    }
}

pub(super) fn refund_of(grant: &Receipt, tokens: u64) -> Op {
    Op::RefundGrant(
        tokens.min(grant.cost()),
        receipt(grant.cost(), grant.standing(), &[]),
    )
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("prefix", &self.client.names().prefix())
            .field("quota", &self.quota())
            .field("leased", &self.leases.is_some())
            .finish_non_exhaustive()
    }
}
