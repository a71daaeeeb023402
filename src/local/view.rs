//! The verbs of a [`Limiter`], under a plan or with a reserve.

use core::time::Duration;

use super::claim::Claim;
use super::limiter::Limiter;
use super::unkeyed::LimiterBucket;
use super::verbs::Verbs;
use crate::model::decision::{Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::request::Reserve;
use crate::model::standing::{Receipt, Standing};

/// A [`Limiter`] whose calls name a plan, or leave a reserve, or both. It is made by
/// [`with_quota`](Limiter::with_quota) or [`background`](Limiter::background), and costs
/// nothing to make.
///
/// Under a plan that is out of range, a call for tokens is denied with
/// [`Reason::InvalidQuota`](crate::Reason::InvalidQuota), `available` and `take_up_to` give 0, and
/// every other verb gives the error of [`Quota::validate`]. None of them changes anything.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LimiterView<'a> {
    limiter: &'a Limiter,
    plan: Option<&'a Quota>,
    reserve: Reserve,
}

impl<'a> LimiterView<'a> {
    #[inline]
    pub(super) fn plain(limiter: &'a Limiter) -> Self {
        Self {
            limiter,
            plan: None,
            reserve: None,
        }
    }

    #[inline]
    pub(super) fn verbs(self) -> Verbs<LimiterBucket<'a>> {
        let (bucket, plan) = (&self.limiter.bucket, self.plan);
        Verbs {
            bucket: LimiterBucket { bucket, plan },
            reserve: self.reserve,
        }
    }

    /// See [`Limiter::with_quota`].
    #[inline]
    pub fn with_quota(self, plan: &'a Quota) -> Self {
        let plan = Some(plan);
        Self { plan, ..self }
    }

    /// See [`Limiter::background`].
    #[inline]
    pub fn background(self, reserve: u64) -> Self {
        let reserve = Some(reserve);
        Self { reserve, ..self }
    }

    /// See [`Limiter::try_acquire`].
    #[inline(always)]
    pub fn try_acquire(self, cost: u64) -> Result<Granted, Denied> {
        self.verbs().try_acquire(cost)
    }

    /// See [`Limiter::try_acquire_refundable`].
    pub fn try_acquire_refundable(self, cost: u64) -> Result<Receipt, Denied> {
        self.verbs().try_acquire_refundable(cost)
    }

    /// See [`Limiter::acquire`].
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline]
    pub fn acquire(self, cost: u64) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.verbs().acquire(cost, None)
    }

    /// See [`Limiter::acquire_within`].
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline]
    pub fn acquire_within(
        self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.verbs().acquire(cost, Some(max_wait))
    }

    /// See [`Limiter::acquire_blocking`].
    #[cfg(feature = "std")]
    #[inline]
    pub fn acquire_blocking(self, cost: u64) -> Result<Granted, Denied> {
        self.verbs().acquire_blocking(cost, None)
    }

    /// See [`Limiter::acquire_blocking_within`].
    #[cfg(feature = "std")]
    #[inline]
    pub fn acquire_blocking_within(self, cost: u64, max_wait: Duration) -> Result<Granted, Denied> {
        self.verbs().acquire_blocking(cost, Some(max_wait))
    }

    /// See [`Limiter::claim`].
    #[inline]
    pub fn claim(self, cost: u64) -> impl Claim + 'a {
        self.verbs().claim(cost)
    }

    /// See [`Limiter::available`]. The reserve is left out.
    #[inline]
    pub fn available(self) -> u64 {
        self.verbs().available()
    }

    /// See [`Limiter::standing`]. Looking changes no quota.
    pub fn standing(self) -> Result<Standing, Error> {
        self.verbs().standing()
    }

    /// See [`Limiter::take_up_to`]. It leaves the reserve.
    pub fn take_up_to(self, tokens: u64) -> u64 {
        self.verbs().take_up_to(tokens)
    }

    /// See [`Limiter::refund`].
    #[inline]
    pub fn refund(self, tokens: u64) -> Result<(), Error> {
        self.verbs().refund(tokens)
    }

    /// See [`Limiter::refund_grant`].
    pub fn refund_grant(self, receipt: Receipt, tokens: u64) -> Result<(), Error> {
        self.verbs().refund_grant(&receipt, tokens)
    }

    /// See [`Limiter::charge`].
    #[inline]
    pub fn charge(self, tokens: u64) -> Result<(), Error> {
        self.verbs().charge(tokens)
    }

    /// See [`Limiter::settle`]. The receipt's plan counts, and not the view's.
    pub fn settle(self, receipt: Receipt, real_cost: u64) -> Result<(), Error> {
        self.verbs().settle(&receipt, real_cost)
    }

    /// See [`Limiter::set_remaining`].
    pub fn set_remaining(self, limit_index: usize, tokens: u64) -> Result<(), Error> {
        self.verbs().set_remaining(limit_index, tokens)
    }

    /// See [`Limiter::block`].
    pub fn block(self, duration: Duration) -> Result<(), Error> {
        self.verbs().block(duration)
    }

    /// See [`Limiter::unblock`].
    pub fn unblock(self) -> Result<(), Error> {
        self.verbs().unblock()
    }

    /// See [`Limiter::reset`].
    pub fn reset(self) -> Result<(), Error> {
        self.verbs().reset()
    }
}
