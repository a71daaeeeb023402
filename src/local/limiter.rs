//! The limiter with one bucket.

use core::borrow::Borrow;
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::time::Duration;

use super::access::Access;
use super::claim::{Claim, Cost};
use super::driver::Operation;
use super::lease::Lease;
use super::operations::{Available, Charge, Credit, QuotaInForce, Reset, TakeUpTo};
use super::single::Single;
use super::unkeyed::Unkeyed;
#[cfg(feature = "std")]
use super::{stripes::Stripes, wait};
use crate::clock::{Clock, Timeline};
use crate::model::decision::{Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::standing::{Receipt, Standing};

/// A rate limiter with one bucket, shared by reference or in an `Arc`.
///
/// | To | Call |
/// |---|---|
/// | refuse what is over the limit | [`try_acquire`](Self::try_acquire) |
/// | wait for it | `acquire` (feature `tokio`), [`acquire_blocking`](Self::acquire_blocking) |
/// | take what there is | [`take_up_to`](Self::take_up_to) |
/// | settle an estimate afterwards | [`refund_grant`](Self::refund_grant), [`charge`](Self::charge) |
/// | see what is left | [`standing`](Self::standing) |
/// | pause everyone | [`block`](Self::block) |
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
    pub(super) bucket: Unkeyed,
}

/// Settings for a [`Limiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LimiterBuilder {
    quota: Quota,
    clock: Option<Clock>,
    initial_tokens: Option<u64>,
    #[cfg(feature = "std")]
    is_striped: bool,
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

    /// Lets one hot limit scale with the cores. Each thread's [`try_acquire`](Limiter::try_acquire)
    /// then takes from a stripe of its own, which holds about a millisecond's worth of its calls.
    ///
    /// The total never passes the quota's bound, and no call is denied or made to wait while tokens
    /// lie in a stripe. A token can be used later than it was drawn, so a short interval can pass
    /// the bound by what the stripes hold: at most a sixteenth of the burst for each calling thread.
    /// A grant's `remaining` and `reset_after` are as of its stripe's last draw.
    ///
    /// Every other call empties the stripes first, under a lock.
    #[cfg(feature = "std")]
    pub fn striped(mut self) -> Self {
        self.is_striped = true;
        self
    }

    /// Checks the settings and builds the limiter. Its time starts now.
    #[inline]
    pub fn build(self) -> Result<Limiter, Error> {
        #[cfg(feature = "std")]
        let clock = self.clock.unwrap_or_default();
        #[cfg(not(feature = "std"))]
        let clock = self.clock.ok_or_else(|| {
            let message =
                "without the feature `std` there is no default clock: give `Clock::from_fn`";
            Error::new(crate::model::error::ErrorKind::Conflict, message)
        })?;
        let bucket = Unkeyed {
            single: Single::new(&self.quota, Timeline::start(clock)?, self.initial_tokens)?,
            #[cfg(feature = "std")]
            stripes: self.is_striped.then(|| Box::new(Stripes::new(&self.quota))),
        };
        Ok(Limiter { bucket })
    }
}

impl Limiter {
    /// A full limiter on the default clock, or an error if the quota is out of range.
    #[cfg(feature = "std")]
    #[inline]
    pub fn new(quota: Quota) -> Result<Self, Error> {
        Self::builder(quota).build()
    }

    /// Starts to build a limiter with other settings.
    #[inline]
    pub fn builder(quota: Quota) -> LimiterBuilder {
        LimiterBuilder {
            quota,
            clock: None,
            initial_tokens: None,
            #[cfg(feature = "std")]
            is_striped: false,
        }
    }

    /// Takes `cost` tokens if they are there now; otherwise takes nothing.
    ///
    /// A cost of 0 always passes, and one above the burst never does. Tokens that waiters are in
    /// line for are not there to take.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Granted, Denied> {
        self.bucket.try_acquire(cost)
    }

    /// Like [`try_acquire`](Self::try_acquire), with a receipt for [`refund_grant`](Self::refund_grant).
    pub fn try_acquire_refundable(&self, cost: u64) -> Result<Receipt, Denied> {
        Handle(self).take_refundable(cost)
    }

    /// Waits for `cost` tokens, first come, first served.
    ///
    /// It fails at once if the cost is above the burst, or if the quota's `queue` has no room. The
    /// wait begins at the first poll, and sleeps on tokio's timer, or with the feature `async` on
    /// one that needs no runtime.
    ///
    /// # Cancel safety
    /// Nothing is taken until the poll that returns the grant, so dropping the future only gives up
    /// its place. A future that is kept but no longer polled holds up those behind it.
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline(always)]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Granted, Denied>> + Send + '_ {
        wait::acquire(Handle(self), cost, None)
    }

    /// Like [`acquire`](Self::acquire), but fails at once if the wait would pass `max_wait`, and
    /// later if a charge or a new quota makes it so.
    #[cfg(any(feature = "tokio", feature = "async"))]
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
    #[cfg(feature = "std")]
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Granted, Denied> {
        wait::acquire_blocking(Handle(self), cost, None)
    }

    /// Like [`acquire_blocking`](Self::acquire_blocking), but fails at once if the wait would pass
    /// `max_wait`, and later if a charge or a new quota makes it so.
    #[cfg(feature = "std")]
    #[inline]
    pub fn acquire_blocking_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied> {
        wait::acquire_blocking(Handle(self), cost, Some(max_wait))
    }

    /// The whole tokens that could be taken now.
    #[inline]
    pub fn available(&self) -> u64 {
        Handle(self).run(Available())
    }

    /// How each limit stands. It takes nothing.
    ///
    /// ```
    /// # use penstock::Limiter;
    /// let limiter = Limiter::new("10/h and 100/day fixed".parse()?)?;
    /// limiter.try_acquire(3)?;
    /// let left: Vec<_> = limiter.standing().iter().map(|limit| limit.remaining()).collect();
    /// assert_eq!(left, [7, 97]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn standing(&self) -> Standing {
        Handle(self).standing()
    }

    /// Takes as many tokens as there are, up to `tokens`, and says how many.
    pub fn take_up_to(&self, tokens: u64) -> u64 {
        Handle(self).run(TakeUpTo(tokens))
    }

    /// Gives tokens back. Debt is paid first, and the balance never passes the burst.
    ///
    /// It does not know when they were taken, so it can return what time has returned already. To
    /// undo a grant, use [`refund_grant`](Self::refund_grant).
    #[inline]
    pub fn refund(&self, tokens: u64) {
        Handle(self).run(Credit(tokens));
    }

    /// Gives back up to `tokens` of the grant that `receipt` is for, but only what it still costs.
    ///
    /// That is nothing once its window has passed or its log entry has expired. On a token bucket
    /// it is no more than the bucket lacked just after the grant, less the refill since. The receipt
    /// has to be from this limiter.
    ///
    /// ```
    /// # use penstock::Limiter;
    /// let limiter = Limiter::new("1000/h".parse()?)?;
    /// let receipt = limiter.try_acquire_refundable(500)?; // an estimate
    /// limiter.refund_grant(receipt, 380); // the work took 120
    /// assert_eq!(limiter.available(), 880);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn refund_grant(&self, receipt: Receipt, tokens: u64) {
        Handle(self).refund_grant(&receipt, tokens);
    }

    /// Takes tokens after the fact, into debt if need be. Refill pays debt off before anything
    /// more is granted.
    ///
    /// It fails, and takes nothing, if the debt would pass [`Limit::max_debt`](crate::Limit::max_debt).
    pub fn charge(&self, tokens: u64) -> Result<(), Error> {
        Handle(self).run(Charge(tokens))
    }

    /// Denies every call and holds every waiter for `duration`, which is at most ten years.
    ///
    /// Blocks do not add up: the one that ends last counts. Tokens go on refilling meanwhile.
    pub fn block(&self, duration: Duration) -> Result<(), Error> {
        Handle(self).block(duration)
    }

    /// Fills the bucket, forgives any debt and lifts any block.
    pub fn reset(&self) {
        Handle(self).run(Reset());
    }

    /// The quota in force.
    pub fn quota(&self) -> Quota {
        self.bucket.single.run(QuotaInForce())
    }

    /// Changes the quota while serving.
    ///
    /// The new one can have any shape. What is spent stays spent: an unchanged limit keeps its
    /// state, any other starts at `max(0, new burst - spent) - debt`, and the new rate counts from
    /// now. What a smaller burst cannot hold is remembered, so changing back mints nothing.
    ///
    /// It fails, and changes nothing, if the quota is out of range.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.bucket.set_quota(&quota, None)
    }

    /// A cost to take together with others, through [`try_acquire_all`](crate::try_acquire_all).
    #[inline]
    pub fn claim(&self, cost: u64) -> impl Claim + '_ {
        Cost(Handle(self), cost)
    }

    /// A handle for one thread that draws `block` tokens at a time. Keep the blocks of all the
    /// threads well under the burst, or there is seldom a whole block to draw.
    pub fn lease(&self, block: u64) -> Lease<'_> {
        Lease::new(&self.bucket, block)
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

// No panic leaves a bucket half changed.
impl UnwindSafe for Limiter {}
impl RefUnwindSafe for Limiter {}

/// A limiter's bucket, by reference or by `Arc`.
pub(crate) struct Handle<L>(pub(crate) L);

impl<L: Borrow<Limiter>> Access for Handle<L> {
    fn timeline(&self) -> &Timeline {
        self.0.borrow().bucket.timeline()
    }

    #[inline(always)]
    fn run<O: Operation>(&self, operation: O) -> O::Output {
        self.0.borrow().bucket.run(operation)
    }
}
