//! The limiter with one bucket.

use std::borrow::Borrow;
use std::fmt;
use std::time::Duration;

use crate::account::{Account, Manner};
use crate::clock::{Clock, Timeline};
use crate::local::claim::{Claim, Cost};
use crate::local::lease::Lease;
use crate::local::wait;
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::store::{Intent, Lone, Place};

/// A rate limiter with one bucket, shared by reference or in an `Arc`.
///
/// | To | Call |
/// |---|---|
/// | refuse what is over the limit | [`try_acquire`](Self::try_acquire) |
/// | wait for it | `acquire` (feature `tokio`), [`acquire_blocking`](Self::acquire_blocking) |
/// | take what there is | [`take_up_to`](Self::take_up_to) |
/// | settle an estimate afterwards | [`refund`](Self::refund), [`charge`](Self::charge) |
///
/// ```
/// use penstock::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_minute(10).burst(100))?;
/// assert_eq!(limiter.try_acquire(60)?.remaining(), 40);
/// assert!(limiter.try_acquire(60).unwrap_err().retry_after().is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Limiter {
    lone: Lone,
}

/// Settings for a [`Limiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LimiterBuilder {
    quota: Quota,
    clock: Option<Clock>,
    initial_tokens: Option<u64>,
}

impl LimiterBuilder {
    /// Sets the clock, in place of [`Clock::default`].
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Starts with this many tokens instead of full. A joined limit that holds fewer starts full.
    pub fn initial_tokens(mut self, tokens: u64) -> Self {
        self.initial_tokens = Some(tokens);
        self
    }

    /// Checks the settings and builds the limiter. Its time starts now.
    pub fn build(self) -> Result<Limiter, Error> {
        let time = Timeline::start(self.clock.unwrap_or_default())?;
        let lone = Lone::new(self.quota, time, self.initial_tokens)?;
        Ok(Limiter { lone })
    }
}

impl Limiter {
    /// A full limiter on the default clock, or an error if the quota is out of range.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        Self::builder(quota).build()
    }

    /// Starts to build a limiter with other settings.
    pub fn builder(quota: Quota) -> LimiterBuilder {
        LimiterBuilder {
            quota,
            clock: None,
            initial_tokens: None,
        }
    }

    /// Takes `cost` tokens if they are there now; otherwise takes nothing.
    ///
    /// A cost of 0 always passes, and one above the burst never does. Tokens that waiters are in
    /// line for are not there to take.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Granted, Denied> {
        self.lone.decide(cost, Manner::Try)
    }

    /// Waits for `cost` tokens, first come, first served.
    ///
    /// It fails at once if the cost is above the burst, or if the quota's `queue` has no room. The
    /// wait begins at the first poll, and needs tokio's timer unless the clock is a mock.
    ///
    /// # Cancel safety
    /// Nothing is taken until the poll that returns the grant, so dropping the future only gives up
    /// its place. A future that is kept but no longer polled holds up those behind it.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Granted, Denied>> + Send + '_ {
        wait::acquire(Handle(self), cost, None)
    }

    /// Like [`acquire`](Self::acquire), but fails at once if the wait would pass `max_wait`, and
    /// later if a charge or a new quota makes it so.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + '_ {
        wait::acquire(Handle(self), cost, Some(max_wait))
    }

    /// Blocks the thread until it has `cost` tokens, in the same queue as async callers.
    ///
    /// It fails at once if the cost is above the burst, or if the quota's `queue` has no room.
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Granted, Denied> {
        wait::acquire_blocking(Handle(self), cost, None)
    }

    /// Like [`acquire_blocking`](Self::acquire_blocking), but fails at once if the wait would pass
    /// `max_wait`, and later if a charge or a new quota makes it so.
    #[inline]
    pub fn acquire_blocking_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied> {
        wait::acquire_blocking(Handle(self), cost, Some(max_wait))
    }

    /// The whole tokens that could be taken now.
    pub fn available(&self) -> u64 {
        self.lone.available()
    }

    /// Takes as many tokens as there are, up to `tokens`, and says how many.
    pub fn take_up_to(&self, tokens: u64) -> u64 {
        self.lone.take_up_to(tokens)
    }

    /// Gives tokens back. Debt is paid first, and the balance never passes the burst.
    pub fn refund(&self, tokens: u64) {
        self.lone.refund(tokens);
    }

    /// Takes tokens after the fact, into debt if need be. Refill pays debt off before anything
    /// more is granted.
    ///
    /// It fails, and takes nothing, if the debt would pass [`Limit::max_debt`](crate::Limit::max_debt).
    pub fn charge(&self, tokens: u64) -> Result<(), Error> {
        self.lone.charge(tokens)
    }

    /// Fills the bucket and forgives any debt.
    pub fn reset(&self) {
        self.lone.reset();
    }

    /// The quota in force.
    pub fn quota(&self) -> Quota {
        self.lone.quota()
    }

    /// Changes the quota while serving.
    ///
    /// What is spent stays spent: the balance becomes `max(0, new burst - spent) - debt`, and the
    /// new rate counts from now. It fails, and changes nothing, if the quota is out of range, has
    /// other kinds of limit, or could not hold the debt.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.lone.set_quota(quota)
    }

    /// A cost to take together with others, through [`try_acquire_all`](crate::try_acquire_all).
    pub fn claim(&self, cost: u64) -> impl Claim + '_ {
        Cost(Handle(self), cost)
    }

    /// A handle for one thread that draws `block` tokens at a time. Keep the blocks of all the
    /// threads well under the burst, or there is seldom a whole block to draw.
    pub fn lease(&self, block: u64) -> Lease<'_> {
        Lease::new(&self.lone, block)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("Limiter");
        limiter
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}

/// A limiter's bucket, by reference or by `Arc`.
pub(crate) struct Handle<L>(pub(crate) L);

impl<L: Borrow<Limiter>> Place for Handle<L> {
    fn time(&self) -> &Timeline {
        self.0.borrow().lone.time()
    }

    #[inline(always)]
    fn decide(&self, cost: u64, manner: Manner) -> Decision {
        self.0.borrow().lone.decide(cost, manner)
    }

    fn update<R>(&self, intent: Intent, op: impl FnMut(&mut Account<'_>) -> R) -> R {
        self.0.borrow().lone.update(intent, op)
    }

    fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R {
        self.0.borrow().lone.with_quota_fixed(body)
    }
}
