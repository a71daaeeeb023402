//! The limiter whose buckets are in Redis.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use tokio::task::coop::consume_budget;

#[cfg(feature = "http")]
use super::blocks::Unblocked;
use super::claim::RedisClaim;
use super::client::Client;
use super::in_flight::Holder;
use super::key::RedisKey;
use super::lease::Leases;
use super::refusal::Refusal;
use super::request::Op;
use super::view::RedisView;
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
/// need a tokio runtime with its I/O and timers on, and work from any number of those. A key is text, bytes,
/// a number or an address: see [`RedisKey`]. Steps and windows always follow the server's wall clock.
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
    pub(super) permits: Arc<Holder>,
    #[cfg(feature = "http")]
    pub(super) unblocked: Arc<Unblocked>,
    /// What the HTTP gate falls back on.
    #[cfg(feature = "http")]
    pub(super) standby: Standby,
}

// No user's code runs while the limiter's own state is half changed.
impl UnwindSafe for RedisLimiter {}
impl RefUnwindSafe for RedisLimiter {}

impl RedisLimiter {
    /// A view whose calls bring a quota, such as a customer's plan from your database.
    ///
    /// If the key's last call had another quota, what it spent carries over. The limiter's own calls
    /// that read or adjust the key then use this quota, on every server, until the bucket is full
    /// again or a call brings another. A quota from [`set_key_quota`](Self::set_key_quota) wins over it.
    pub fn with_quota<'a>(&'a self, plan: &'a Quota) -> RedisView<'a> {
        self.view().with_quota(plan)
    }

    /// A view whose calls pass only if they leave `reserve` tokens in every limit, so that other
    /// calls find them. A cost that can never leave that many is
    /// [`NeverFits`](crate::Reason::NeverFits). A denial starts no block.
    ///
    /// A background call waits outside the key's line, so it delays nobody, and the quota's `queue`
    /// does not count it. Those in one process that wait with the same reserve are served in order,
    /// but a new one passes them if its tokens are there. Tokens that leases hold count as spent.
    pub fn background(&self, reserve: u64) -> RedisView<'_> {
        self.view().background(reserve)
    }

    /// Takes `cost` tokens from a key's bucket if they are there now.
    ///
    /// # Cancel safety
    /// If the future is dropped after its call was sent, or times out, the tokens are given back
    /// when the reply comes.
    #[inline]
    pub fn try_acquire<F>(
        &self,
        key: impl RedisKey<F>,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Refusal>> {
        self.view().try_acquire(key, cost)
    }

    /// [`try_acquire`](Self::try_acquire) through [`with_quota`](Self::with_quota).
    pub async fn try_acquire_with<F>(
        &self,
        key: impl RedisKey<F>,
        cost: u64,
        quota: &Quota,
    ) -> Result<Granted, Refusal> {
        self.with_quota(quota).try_acquire(key, cost).await
    }

    /// Like [`try_acquire`](Self::try_acquire), with a receipt for [`settle`](Self::settle) or
    /// [`refund_grant`](Self::refund_grant).
    pub async fn try_acquire_refundable<F>(
        &self,
        key: impl RedisKey<F>,
        cost: u64,
    ) -> Result<Receipt, Refusal> {
        self.view().try_acquire_refundable(key, cost).await
    }

    /// Waits for `cost` tokens, first come, first served across all processes.
    ///
    /// One call to Redis books the tokens for the time when they are due, and another checks then
    /// that the key is not blocked. It fails at once if the cost can never fit, or if the quota's
    /// `queue`, which all processes share, has no room. If the key is blocked by then, the waiter gives
    /// its tokens back and books again; if Redis does not answer then, it goes ahead.
    ///
    /// # Long lines
    /// No call may keep Redis busy for long, so tokens can come later than is exact, but never sooner.
    /// Behind more than 64 bookings, a refund or a reset helps newcomers only once the line is
    /// shorter, places given up at its end stay as gaps, and a gap further than that from the end goes
    /// only to a caller of exactly its cost. More than 1,024 bookings that fall due between two calls,
    /// or meet a new quota, are charged in 1,024 groups, each at the time of its last.
    ///
    /// # Cancel safety
    /// Nothing is taken before its time, so dropping the future gives its place up. Those behind
    /// it have their times already; the gap goes to the next caller who waits for no more tokens.
    pub async fn acquire<F>(&self, key: impl RedisKey<F>, cost: u64) -> Result<Granted, Refusal> {
        self.view().acquire(key, cost).await
    }

    /// Like [`acquire`](Self::acquire), but fails at once if the wait would pass `max_wait`.
    pub async fn acquire_within<F>(
        &self,
        key: impl RedisKey<F>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Refusal> {
        self.view().acquire_within(key, cost, max_wait).await
    }

    /// A cost at one key, for [`try_acquire_all`](Self::try_acquire_all) and
    /// [`acquire_all`](Self::acquire_all).
    pub fn claim<F>(&self, key: impl RedisKey<F>, cost: u64) -> RedisClaim<'_> {
        self.view().claim(key, cost)
    }

    /// The whole tokens that a key could take now. Looking does not add the key.
    pub async fn available<F>(&self, key: impl RedisKey<F>) -> Result<u64, Error> {
        self.view().available(key).await
    }

    /// How each of a key's limits stands. It spends nothing, and does not add the key.
    pub async fn standing<F>(&self, key: impl RedisKey<F>) -> Result<Standing, Error> {
        self.view().standing(key).await
    }

    /// How a key would stand for a call that brought `quota`. It changes nothing.
    pub async fn standing_with<F>(
        &self,
        key: impl RedisKey<F>,
        quota: &Quota,
    ) -> Result<Standing, Error> {
        self.with_quota(quota).standing(key).await
    }

    /// Takes as many tokens as a key has, up to `tokens`, and says how many.
    pub async fn take_up_to<F>(&self, key: impl RedisKey<F>, tokens: u64) -> Result<u64, Error> {
        self.view().take_up_to(key, tokens).await
    }

    /// Gives tokens back to a key. Debt is paid first, and the balance never passes the burst.
    pub async fn refund<F>(&self, key: impl RedisKey<F>, tokens: u64) -> Result<(), Error> {
        self.view().refund(key, tokens).await
    }

    /// Gives back up to `tokens` of the grant that `receipt` is for. Each limit gets only what that
    /// grant still costs it: nothing once its window has passed or its tokens have refilled.
    ///
    /// If a log has more than 256 newer entries, the tokens come back now, and are held again from
    /// the oldest entry's expiry until the grant's own.
    pub async fn refund_grant<F>(
        &self,
        key: impl RedisKey<F>,
        receipt: Receipt,
        tokens: u64,
    ) -> Result<(), Error> {
        self.view().refund_grant(key, receipt, tokens).await
    }

    /// Takes tokens after the fact, into debt if need be. It fails, and takes nothing, if the debt
    /// would pass [`Limit::max_debt`](crate::Limit::max_debt) or 10^15.
    ///
    /// A log that renews more than 256 entries to pay a debt, or has more when its period changes,
    /// joins them into 256, each with the expiry of its last.
    pub async fn charge<F>(&self, key: impl RedisKey<F>, tokens: u64) -> Result<(), Error> {
        self.view().charge(key, tokens).await
    }

    /// Makes the grant that `receipt` is for cost `real_cost`: it gives the difference back as
    /// [`refund_grant`](Self::refund_grant) does, or takes it as [`charge`](Self::charge) does.
    ///
    /// It may come at any time. A key that is full or gone by then is charged under the grant's plan,
    /// if it had one, and one that has moved to another quota is settled there, and stays there.
    ///
    /// Once polled, it goes on whatever becomes of this future or its runtime. After a
    /// [`Timeout`](crate::ErrorKind::Timeout) it is tried for ten minutes more, so do not repeat it;
    /// [`flush`](Self::flush) waits for it.
    pub async fn settle<F>(
        &self,
        key: impl RedisKey<F>,
        receipt: Receipt,
        real_cost: u64,
    ) -> Result<(), Error> {
        self.view().settle(key, receipt, real_cost).await
    }

    /// Sets the whole tokens of one limit, as a provider's reply reports them, and forgives that
    /// limit's debt. `limit_index` is its place in [`Quota::limits`]. It fails, and changes nothing,
    /// if there is no such limit or `tokens` is above its burst.
    ///
    /// Waiters keep their booked times, and are served from the new balance. Other servers still
    /// spend what their leases hold.
    pub async fn set_remaining<F>(
        &self,
        key: impl RedisKey<F>,
        limit_index: usize,
        tokens: u64,
    ) -> Result<(), Error> {
        self.view().set_remaining(key, limit_index, tokens).await
    }

    /// Fills a key's bucket, forgives its debt and lifts its block. It keeps a quota of its own.
    pub async fn reset<F>(&self, key: impl RedisKey<F>) -> Result<(), Error> {
        self.view().reset(key).await
    }

    /// Denies a key on every server for `duration`, up to 10 years, and holds its waiters back.
    /// Blocks do not add up: the one that ends last counts.
    pub async fn block<F>(&self, key: impl RedisKey<F>, duration: Duration) -> Result<(), Error> {
        self.view().block(key, duration).await
    }

    /// Lifts a key's block, and leaves what it has spent. Other servers see that within a second.
    ///
    /// A booked time never moves. So a waiter that has booked one after the block's end still waits
    /// for it, and later calls come after that waiter.
    pub async fn unblock<F>(&self, key: impl RedisKey<F>) -> Result<(), Error> {
        self.view().unblock(key).await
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
            self.client.batcher.deliver(request);
        }
        Ok(())
    }

    /// The quota that this process applies to a key: its own, or the limiter's.
    pub fn key_quota<F>(&self, key: impl RedisKey<F>) -> Quota {
        self.client.plans.usual(&key.key_bytes()).quota.clone()
    }

    /// Gives one key a quota of its own, of any shape, until it is removed. The balance carries
    /// over. Quotas are settings of this process: set it in each one.
    pub async fn set_key_quota<F>(&self, key: impl RedisKey<F>, quota: Quota) -> Result<(), Error> {
        self.change_quota(&key.key_bytes(), quota, true)
            .await
            .map(drop)
    }

    /// Returns a key to the limiter's quota, with its balance carried over. Says whether it had one
    /// of its own.
    pub async fn remove_key_quota<F>(&self, key: impl RedisKey<F>) -> Result<bool, Error> {
        match self.client.plans.own(&key.key_bytes()) {
            Some(_) => {
                self.change_quota(&key.key_bytes(), self.quota(), false)
                    .await
            }
            None => Ok(false),
        }
    }

    #[inline]
    fn view(&self) -> RedisView<'_> {
        RedisView {
            limiter: self,
            quota: None,
            reserve: None,
        }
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

    pub(super) fn end_lease(&self, key: &[u8]) {
        if let Some(leases) = &self.leases {
            leases.end(key);
            #[cfg(feature = "http")]
            self.unblocked.forget(key);
        }
    }

    /// Counts the tokens that this server holds for a key as still there.
    pub(super) fn with_held(&self, key: &[u8], mut standing: Standing) -> Standing {
        let held = self.leases.as_ref().map_or(0, |leases| leases.held(key));
        for level in &mut standing.limits {
            level.remaining = (level.remaining + held).min(level.limit.burst());
            level.used = level.used.saturating_sub(held);
        }
        standing
    }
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
