//! Each verb of the limiters, written once. The public methods only say which bucket it is for.

use core::time::Duration;

use super::access::Planned;
use super::account::{Mode, OpenAccount};
use super::claim::Cost;
use super::operations::{
    Attempt, Available, Charge, Credit, GiveBack, OnHeap, Report, Reported, Reset, SetRemaining,
    Settle, Take, TakeUpTo, Unblock,
};
#[cfg(feature = "std")]
use super::wait;
use crate::model::decision::{Decision, Denied};
use crate::model::error::Error;
use crate::model::limits::{NewBalance, Refund};
use crate::model::quota::Quota;
use crate::model::request::{Request, Reserve};
use crate::model::standing::{Receipt, Standing};
use crate::model::time::block_nanos;

/// A bucket as one caller uses it: under the caller's plan, and leaving the caller's reserve.
pub(crate) struct Verbs<B> {
    pub(crate) bucket: B,
    pub(crate) reserve: Reserve,
}

impl<B: Planned> Verbs<B> {
    #[inline]
    pub(crate) fn request(&self, cost: u64) -> Request {
        let reserve = self.reserve;
        Request { cost, reserve }
    }

    /// The bucket, if the plan is valid. Operations that have no answer for a bad plan need that.
    #[inline]
    fn checked(&self) -> Result<&B, Error> {
        self.bucket.plan().map(Quota::validate).transpose()?;
        Ok(&self.bucket)
    }

    #[inline(always)]
    pub(crate) fn try_acquire(self, cost: u64) -> Decision {
        match self.reserve {
            None => self.bucket.try_take(Take(cost, Mode::Try)),
            Some(_) => attempt(&self.bucket, self.request(cost), Mode::Try),
        }
    }

    pub(crate) fn try_acquire_refundable(self, cost: u64) -> Result<Receipt, Denied> {
        let (request, mode, mut standing) = (self.request(cost), Mode::Try, Standing::default());
        self.bucket.run(Reported {
            attempt: Attempt { request, mode },
            standing: &mut standing,
            on_grant: true,
        })?;
        Ok(Receipt::new(cost, standing))
    }

    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline]
    pub(crate) fn acquire<'a>(self, cost: u64, max_wait: Option<Duration>) -> wait::Acquiring<'a, B>
    where
        B: Send + Sync + 'a,
    {
        let request = self.request(cost);
        wait::Acquiring::new(self.bucket, request, max_wait)
    }

    #[cfg(feature = "std")]
    #[inline]
    pub(crate) fn acquire_blocking(self, cost: u64, max_wait: Option<Duration>) -> Decision {
        let request = self.request(cost);
        wait::acquire_blocking(self.bucket, request, max_wait)
    }

    #[inline]
    pub(crate) fn claim(self, cost: u64) -> Cost<B> {
        Cost {
            request: self.request(cost),
            bucket: self.bucket,
        }
    }

    #[inline]
    pub(crate) fn available(self) -> u64 {
        (self.checked()).map_or(0, |bucket| bucket.run(Available(self.reserve)))
    }

    pub(crate) fn standing(self) -> Result<Standing, Error> {
        let mut standing = Standing::default();
        self.checked()?.run(Report(&mut standing));
        Ok(standing)
    }

    pub(crate) fn take_up_to(self, tokens: u64) -> u64 {
        (self.checked()).map_or(0, |bucket| bucket.run(TakeUpTo(self.request(tokens))))
    }

    #[inline]
    pub(crate) fn refund(self, tokens: u64) -> Result<(), Error> {
        self.checked().map(|bucket| bucket.run(Credit(tokens)))
    }

    pub(crate) fn refund_grant(self, receipt: &Receipt, tokens: u64) -> Result<(), Error> {
        let refund = GiveBack(Refund::of(receipt, tokens));
        self.checked().map(|bucket| bucket.run(refund))
    }

    #[inline(always)]
    pub(crate) fn charge(self, tokens: u64) -> Result<(), Error> {
        self.checked()?.run(Charge(tokens)).map_err(|error| *error)
    }

    pub(crate) fn settle(self, receipt: &Receipt, real_cost: u64) -> Result<(), Error> {
        // The limiter's quota, or a key's own, may have changed since. The present one counts.
        let plan = receipt.standing.has_plan.then(|| receipt.standing.quota());
        (self.checked()?)
            .run_under(plan.as_ref(), Settle { receipt, real_cost })
            .map_err(|error| *error)
    }

    pub(crate) fn set_remaining(self, limit_index: usize, tokens: u64) -> Result<(), Error> {
        self.checked()?.run(SetRemaining(NewBalance {
            limit_index,
            tokens,
        }))
    }

    pub(crate) fn block(self, duration: Duration) -> Result<(), Error> {
        let nanos = block_nanos(duration)?;
        let block = OnHeap::<_, false>(|account: &mut OpenAccount<'_>| account.block(nanos));
        self.checked().map(|bucket| bucket.run(block))
    }

    pub(crate) fn unblock(self) -> Result<(), Error> {
        self.checked().map(|bucket| bucket.run(Unblock()))
    }

    pub(crate) fn reset(self) -> Result<(), Error> {
        self.checked().map(|bucket| bucket.run(Reset()))
    }
}

/// Decides a background call. It is out of line, so that a plain call has none of its code.
#[inline(never)]
pub(super) fn attempt(bucket: &impl Planned, request: Request, mode: Mode) -> Decision {
    bucket.run(Attempt { request, mode })
}

/// The result of a verb that fails only for a bad plan, on a view that has no plan.
#[inline]
pub(super) fn unplanned<T: Default>(result: Result<T, Error>) -> T {
    debug_assert!(result.is_ok());
    result.unwrap_or_default()
}
