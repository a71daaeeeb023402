//! The verbs of a [`KeyedLimiter`], under a plan or with a reserve.

use std::fmt;
use std::time::Duration;

use super::limiter::KeyedLimiter;
use super::route::KeyBucket;
use crate::local::access::Planned;
use crate::local::claim::Claim;
use crate::local::driver::Operation;
use crate::local::verbs::Verbs;
use crate::model::decision::{Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::request::Reserve;
use crate::model::standing::{Receipt, Standing};
use crate::table::{Key, Lookup};

/// A [`KeyedLimiter`] whose calls name a plan, or leave a reserve, or both. It is made by
/// [`with_quota`](KeyedLimiter::with_quota) or [`background`](KeyedLimiter::background), and costs
/// nothing to make.
///
/// Under a plan that is out of range, a call for tokens is denied with
/// [`Reason::InvalidQuota`](crate::Reason::InvalidQuota), `available` and `take_up_to` give 0, and
/// every other verb gives the error of [`Quota::validate`]. None of them changes anything.
#[must_use]
pub struct KeyedView<'a, K> {
    limiter: &'a KeyedLimiter<K>,
    plan: Option<&'a Quota>,
    reserve: Reserve,
}

impl<'a, K: Key> KeyedView<'a, K> {
    #[inline]
    pub(crate) fn new(
        limiter: &'a KeyedLimiter<K>,
        plan: Option<&'a Quota>,
        reserve: Reserve,
    ) -> Self {
        Self {
            limiter,
            plan,
            reserve,
        }
    }

    #[inline]
    pub(crate) fn verbs<Q: ?Sized>(self, key: &'a Q) -> Verbs<KeyBucket<'a, K, Q>> {
        let (keys, plan) = (&self.limiter.keys, self.plan);
        Verbs {
            bucket: KeyBucket { keys, key, plan },
            reserve: self.reserve,
        }
    }

    /// See [`KeyedLimiter::with_quota`].
    #[inline]
    pub fn with_quota(self, plan: &'a Quota) -> Self {
        let plan = Some(plan);
        Self { plan, ..self }
    }

    /// See [`KeyedLimiter::background`].
    #[inline]
    pub fn background(self, reserve: u64) -> Self {
        let reserve = Some(reserve);
        Self { reserve, ..self }
    }

    /// See [`KeyedLimiter::try_acquire`].
    #[inline(always)]
    pub fn try_acquire<Q: Lookup<K> + ?Sized>(self, key: &Q, cost: u64) -> Result<Granted, Denied> {
        self.verbs(key).try_acquire(cost)
    }

    /// See [`KeyedLimiter::try_acquire_refundable`].
    pub fn try_acquire_refundable<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        cost: u64,
    ) -> Result<Receipt, Denied> {
        self.verbs(key).try_acquire_refundable(cost)
    }

    /// See [`KeyedLimiter::acquire`].
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline]
    pub fn acquire<Q: Lookup<K> + Sync + ?Sized>(
        self,
        key: &'a Q,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.verbs(key).acquire(cost, None)
    }

    /// See [`KeyedLimiter::acquire_within`].
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline]
    pub fn acquire_within<Q: Lookup<K> + Sync + ?Sized>(
        self,
        key: &'a Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.verbs(key).acquire(cost, Some(max_wait))
    }

    /// See [`KeyedLimiter::acquire_blocking`].
    #[inline]
    pub fn acquire_blocking<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        cost: u64,
    ) -> Result<Granted, Denied> {
        self.verbs(key).acquire_blocking(cost, None)
    }

    /// See [`KeyedLimiter::acquire_blocking_within`].
    #[inline]
    pub fn acquire_blocking_within<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied> {
        self.verbs(key).acquire_blocking(cost, Some(max_wait))
    }

    /// See [`KeyedLimiter::claim`].
    #[inline]
    pub fn claim<Q: Lookup<K> + Sync + ?Sized>(self, key: &'a Q, cost: u64) -> impl Claim + 'a {
        self.verbs(key).claim(cost)
    }

    /// See [`KeyedLimiter::available`]. The reserve is left out.
    #[inline]
    pub fn available<Q: Lookup<K> + ?Sized>(self, key: &Q) -> u64 {
        self.verbs(key).available()
    }

    /// See [`KeyedLimiter::standing`]. Looking changes no quota.
    pub fn standing<Q: Lookup<K> + ?Sized>(self, key: &Q) -> Result<Standing, Error> {
        self.verbs(key).standing()
    }

    /// See [`KeyedLimiter::take_up_to`]. It leaves the reserve.
    pub fn take_up_to<Q: Lookup<K> + ?Sized>(self, key: &Q, tokens: u64) -> u64 {
        self.verbs(key).take_up_to(tokens)
    }

    /// See [`KeyedLimiter::refund`].
    #[inline]
    pub fn refund<Q: Lookup<K> + ?Sized>(self, key: &Q, tokens: u64) -> Result<(), Error> {
        self.verbs(key).refund(tokens)
    }

    /// See [`KeyedLimiter::refund_grant`].
    pub fn refund_grant<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        receipt: Receipt,
        tokens: u64,
    ) -> Result<(), Error> {
        self.verbs(key).refund_grant(&receipt, tokens)
    }

    /// See [`KeyedLimiter::charge`].
    #[inline(always)]
    pub fn charge<Q: Lookup<K> + ?Sized>(self, key: &Q, tokens: u64) -> Result<(), Error> {
        self.verbs(key).charge(tokens)
    }

    /// See [`KeyedLimiter::settle`]. The receipt's plan counts, and not the view's.
    pub fn settle<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        receipt: Receipt,
        real_cost: u64,
    ) -> Result<(), Error> {
        self.verbs(key).settle(&receipt, real_cost)
    }

    /// See [`KeyedLimiter::set_remaining`].
    pub fn set_remaining<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        limit_index: usize,
        tokens: u64,
    ) -> Result<(), Error> {
        self.verbs(key).set_remaining(limit_index, tokens)
    }

    /// See [`KeyedLimiter::block`].
    pub fn block<Q: Lookup<K> + ?Sized>(self, key: &Q, duration: Duration) -> Result<(), Error> {
        self.verbs(key).block(duration)
    }

    /// See [`KeyedLimiter::unblock`].
    pub fn unblock<Q: Lookup<K> + ?Sized>(self, key: &Q) -> Result<(), Error> {
        self.verbs(key).unblock()
    }

    /// See [`KeyedLimiter::reset`].
    pub fn reset<Q: Lookup<K> + ?Sized>(self, key: &Q) -> Result<(), Error> {
        self.verbs(key).reset()
    }

    /// See [`KeyedLimiter::try_acquire_batch`]. Under a plan or with a reserve, it is no faster than
    /// the same calls made one by one.
    #[must_use]
    pub fn try_acquire_batch<'k, Q: Lookup<K> + ?Sized + 'k>(
        self,
        requests: impl IntoIterator<Item = (&'k Q, u64)>,
    ) -> Vec<Result<Granted, Denied>> {
        let decide = |(key, cost)| self.try_acquire(key, cost);
        requests.into_iter().map(decide).collect()
    }
}

impl<K> Clone for KeyedView<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for KeyedView<'_, K> {}

impl<K: Key> fmt::Debug for KeyedView<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedView")
            .field("limiter", self.limiter)
            .field("plan", &self.plan)
            .field("reserve", &self.reserve)
            .finish()
    }
}

impl<K: Key, Q: Lookup<K> + ?Sized> Planned for KeyBucket<'_, K, Q> {
    #[inline]
    fn plan(&self) -> Option<&Quota> {
        self.plan
    }

    #[inline]
    fn run_under<O: Operation>(&self, plan: Option<&Quota>, operation: O) -> O::Output {
        self.keys.run(self.key, plan, operation)
    }
}
