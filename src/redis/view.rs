//! The verbs of a [`RedisLimiter`], under a plan or with a reserve.

use std::future::poll_fn;
use std::time::Duration;

use tokio::task::coop::poll_proceed;

use super::claim::RedisClaim;
use super::client::Target;
use super::decide::Details;
use super::denials::Query;
use super::key::RedisKey;
use super::limiter::RedisLimiter;
use super::plan::Plan;
use super::refusal::Refusal;
use super::request::{Op, TEN_YEARS, refund_of};
use crate::model::decision::Granted;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

/// A [`RedisLimiter`] whose calls bring a plan, or leave a reserve, or both. It is made by
/// [`with_quota`](RedisLimiter::with_quota) or [`background`](RedisLimiter::background), and costs
/// nothing to make.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RedisView<'a> {
    pub(super) limiter: &'a RedisLimiter,
    pub(super) quota: Option<&'a Quota>,
    pub(super) reserve: Option<u64>,
}

impl<'a> RedisView<'a> {
    /// See [`RedisLimiter::with_quota`].
    pub fn with_quota(self, plan: &'a Quota) -> Self {
        let quota = Some(plan);
        Self { quota, ..self }
    }

    /// See [`RedisLimiter::background`].
    pub fn background(self, reserve: u64) -> Self {
        let reserve = Some(reserve);
        Self { reserve, ..self }
    }

    /// See [`RedisLimiter::try_acquire`].
    // Not `async`: each future around a leased grant would add a tenth to its time.
    #[inline]
    pub fn try_acquire<F>(
        self,
        key: impl RedisKey<F>,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Refusal>> {
        self.grant(key, cost, None, None)
    }

    /// See [`RedisLimiter::try_acquire_refundable`].
    pub async fn try_acquire_refundable<F>(
        self,
        key: impl RedisKey<F>,
        cost: u64,
    ) -> Result<Receipt, Refusal> {
        let mut details = Details::default();
        self.grant(key, cost, None, Some(&mut details)).await?;
        Ok(Receipt::new(cost, details.standing))
    }

    /// See [`RedisLimiter::acquire`].
    pub async fn acquire<F>(self, key: impl RedisKey<F>, cost: u64) -> Result<Granted, Refusal> {
        self.acquire_within(key, cost, Duration::MAX).await
    }

    /// See [`RedisLimiter::acquire_within`].
    pub async fn acquire_within<F>(
        self,
        key: impl RedisKey<F>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Refusal> {
        self.grant(key, cost, Some(max_wait), None).await
    }

    /// See [`RedisLimiter::claim`].
    pub fn claim<F>(self, key: impl RedisKey<F>, cost: u64) -> RedisClaim<'a> {
        RedisClaim::new(self, key.key_bytes().into(), cost)
    }

    /// See [`RedisLimiter::available`]. The reserve is left out.
    pub async fn available<F>(self, key: impl RedisKey<F>) -> Result<u64, Error> {
        let remaining = self.standing(key).await?.remaining();
        Ok(super::script::less(remaining, self.reserve.unwrap_or(0)))
    }

    /// See [`RedisLimiter::standing`]. Looking does not move the key to the view's plan.
    pub async fn standing<F>(self, key: impl RedisKey<F>) -> Result<Standing, Error> {
        let (key, peeks) = (&key.key_bytes(), self.quota.is_some());
        let standing = self.limiter.client.levels(self.target(key), peeks).await?;
        Ok(self.limiter.with_held(key, standing))
    }

    /// See [`RedisLimiter::take_up_to`]. It leaves the reserve.
    pub async fn take_up_to<F>(self, key: impl RedisKey<F>, tokens: u64) -> Result<u64, Error> {
        let (key, reserve) = (&key.key_bytes(), self.reserve.unwrap_or(0));
        self.limiter.end_lease(key);
        self.limiter
            .client
            .take_up_to(self.target(key), tokens, reserve)
            .await
    }

    /// See [`RedisLimiter::refund`].
    pub async fn refund<F>(self, key: impl RedisKey<F>, tokens: u64) -> Result<(), Error> {
        self.adjust(&key.key_bytes(), Op::Refund(tokens)).await
    }

    /// See [`RedisLimiter::refund_grant`].
    pub async fn refund_grant<F>(
        self,
        key: impl RedisKey<F>,
        receipt: Receipt,
        tokens: u64,
    ) -> Result<(), Error> {
        self.adjust(&key.key_bytes(), refund_of(&receipt, tokens))
            .await
    }

    /// See [`RedisLimiter::charge`].
    pub async fn charge<F>(self, key: impl RedisKey<F>, tokens: u64) -> Result<(), Error> {
        self.limiter
            .client
            .charge(self.target(&key.key_bytes()), tokens)
            .await
    }

    /// See [`RedisLimiter::settle`]. The view's plan plays no part.
    pub async fn settle<F>(
        self,
        key: impl RedisKey<F>,
        receipt: Receipt,
        real_cost: u64,
    ) -> Result<(), Error> {
        self.limiter
            .client
            .settle(&key.key_bytes(), &receipt, real_cost)
            .await
    }

    /// See [`RedisLimiter::set_remaining`].
    pub async fn set_remaining<F>(
        self,
        key: impl RedisKey<F>,
        limit_index: usize,
        tokens: u64,
    ) -> Result<(), Error> {
        let key = &key.key_bytes();
        self.limiter.end_lease(key);
        self.limiter
            .client
            .set_remaining(self.target(key), limit_index, tokens)
            .await
    }

    /// See [`RedisLimiter::reset`].
    pub async fn reset<F>(self, key: impl RedisKey<F>) -> Result<(), Error> {
        let key = &key.key_bytes();
        self.limiter.end_lease(key);
        self.adjust(key, Op::Reset).await
    }

    /// See [`RedisLimiter::block`].
    pub async fn block<F>(self, key: impl RedisKey<F>, duration: Duration) -> Result<(), Error> {
        if duration > TEN_YEARS {
            let duration = format!("{duration:?}");
            return Err(Error::out_of_range("the block", duration, "0s to 10 years"));
        }
        let key = &key.key_bytes();
        self.limiter.end_lease(key);
        self.adjust(key, Op::Block(duration)).await
    }

    /// See [`RedisLimiter::unblock`].
    pub async fn unblock<F>(self, key: impl RedisKey<F>) -> Result<(), Error> {
        self.adjust(&key.key_bytes(), Op::Unblock).await
    }

    /// The plan that the view brings for a key, or the key's own quota if that wins over it.
    #[inline]
    pub(super) fn plan_for(self, key: &[u8]) -> Result<Option<Arc<Plan>>, Error> {
        let plans = &self.limiter.client.plans;
        self.quota
            .map(|quota| plans.for_call(key, Some(quota)))
            .transpose()
    }

    /// With `details`, it also reports how each limit stands.
    #[inline]
    pub(super) async fn grant<F>(
        self,
        key: impl RedisKey<F>,
        cost: u64,
        max_wait: Option<Duration>,
        details: Option<&mut Details>,
    ) -> Result<Granted, Refusal> {
        // A caller that is answered from memory in a loop must not keep the runtime to itself.
        // tokio's `consume_budget` does the same, but is not inlined.
        poll_fn(|context| poll_proceed(context).map(|budget| budget.made_progress())).await;
        let key = &key.key_bytes();
        let plan = self.plan_for(key)?;
        let query = &Query {
            key,
            brought: plan.as_ref(),
            cost,
            max_wait,
            reserve: self.reserve,
            levels: details.is_some(),
        };
        if let Some(leases) = &self.limiter.leases
            && let Some(granted) = leases.take(query)
        {
            return Ok(granted);
        }
        let unread = &mut Details::default();
        Ok(self
            .limiter
            .decide_query(query, details.unwrap_or(unread))
            .await??)
    }

    async fn adjust(self, key: &[u8], op: Op) -> Result<(), Error> {
        self.limiter.client.adjust(self.target(key), op).await
    }

    fn target(self, key: &'a [u8]) -> Target<'a> {
        Target {
            key,
            quota: self.quota,
        }
    }
}
