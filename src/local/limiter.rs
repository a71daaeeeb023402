//! The limiter with one bucket.

use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::time::Duration;

use super::claim::Claim;
use super::lease::Lease;
use super::single::Single;
#[cfg(feature = "std")]
use super::stripes::Stripes;
use super::unkeyed::Unkeyed;
use super::verbs::unplanned;
use super::view::LimiterView;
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
/// | settle an estimate afterwards | [`try_acquire_refundable`](Self::try_acquire_refundable), then [`settle`](Self::settle) |
/// | leave tokens for urgent calls | [`background`](Self::background) |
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

    #[inline]
    pub(super) fn view(&self) -> LimiterView<'_> {
        LimiterView::plain(self)
    }

    /// The same limiter, with every verb under `plan` in place of its quota.
    ///
    /// A verb that takes or changes anything moves the bucket to the plan, and the next plain call
    /// for tokens moves it back. Each move carries the balance over as [`set_quota`](Self::set_quota)
    /// does, and costs as much. Other plain verbs use the quota that the bucket is under.
    #[inline]
    pub fn with_quota<'a>(&'a self, plan: &'a Quota) -> LimiterView<'a> {
        self.view().with_quota(plan)
    }

    /// The same limiter, for calls that pass only if they leave `reserve` tokens in every limit.
    ///
    /// Such a call waits behind every plain call and every call with a smaller reserve, even those
    /// that come later, and first come, first served among its equals. So it can wait for ever, and
    /// its `retry_after` is only the earliest time. Its denial starts no block, and it takes no room
    /// in a `queue` from those ahead of it.
    ///
    /// If a limit cannot hold both the cost and the reserve, the call never fits. A leaky bucket
    /// holds one token, so give it a reserve of 0, which only lets others go first.
    ///
    /// ```
    /// # use penstock::Limiter;
    /// let limiter = Limiter::new("100/h".parse()?)?;
    /// let crawler = limiter.background(20);
    /// assert!(crawler.try_acquire(80).is_ok());
    /// assert!(crawler.try_acquire(1).is_err());
    /// assert!(limiter.try_acquire(20).is_ok());
    /// # Ok::<(), penstock::Error>(())
    /// ```
    #[inline]
    pub fn background(&self, reserve: u64) -> LimiterView<'_> {
        self.view().background(reserve)
    }

    /// Takes `cost` tokens if they are there now; otherwise takes nothing.
    ///
    /// A cost of 0 always passes, and one above the burst never does. Tokens that waiters are in
    /// line for are not there to take.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Granted, Denied> {
        self.view().try_acquire(cost)
    }

    /// Like [`try_acquire`](Self::try_acquire), with a receipt to [`settle`](Self::settle).
    pub fn try_acquire_refundable(&self, cost: u64) -> Result<Receipt, Denied> {
        self.view().try_acquire_refundable(cost)
    }

    /// Waits for `cost` tokens, first come, first served.
    ///
    /// It fails at once if the cost is above the burst, or if the quota's `queue` has no room. The
    /// wait begins at the first poll, and sleeps on tokio's timer, or with the feature `async` on
    /// one that needs no runtime. With both features, only `Clock::tokio` uses tokio's timer. With
    /// `tokio`, each call counts towards the task's cooperative budget, so a loop of them lets other
    /// tasks run.
    ///
    /// # Cancel safety
    /// Nothing is taken until the poll that returns the grant, so dropping the future only gives up
    /// its place. A future that is kept but no longer polled holds up those behind it.
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline(always)]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Granted, Denied>> + Send + '_ {
        self.view().acquire(cost)
    }

    /// Like [`acquire`](Self::acquire), but fails at once if the wait would pass `max_wait`, and
    /// later if a charge, a block, a new quota or a more urgent call makes it so. That is at most 5 ms
    /// past the deadline.
    ///
    /// Under anything but one token bucket, the wait behind a line is found by simulating the line,
    /// 64 waiters' worth for each call. Until a long line is done, the wait is a lower bound, so the
    /// call may fail at its deadline instead of at once.
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + '_ {
        self.view().acquire_within(cost, max_wait)
    }

    /// Blocks the thread until it has `cost` tokens, in the same queue as async callers.
    ///
    /// It fails at once if the cost is above the burst, or if the quota's `queue` has no room.
    #[cfg(feature = "std")]
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Granted, Denied> {
        self.view().acquire_blocking(cost)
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
        self.view().acquire_blocking_within(cost, max_wait)
    }

    /// The whole tokens that could be taken now.
    #[inline]
    pub fn available(&self) -> u64 {
        self.view().available()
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
        unplanned(self.view().standing())
    }

    /// Takes as many tokens as there are, up to `tokens`, and says how many.
    pub fn take_up_to(&self, tokens: u64) -> u64 {
        self.view().take_up_to(tokens)
    }

    /// Gives tokens back. Debt is paid first, and the balance never passes the burst.
    ///
    /// It does not know when they were taken, so it can return what time has returned already. To
    /// undo a grant, use [`refund_grant`](Self::refund_grant).
    #[inline]
    pub fn refund(&self, tokens: u64) {
        unplanned(self.view().refund(tokens));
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
        unplanned(self.view().refund_grant(receipt, tokens));
    }

    /// Takes tokens after the fact, into debt if need be. Refill pays debt off before anything
    /// more is granted.
    ///
    /// It fails, and takes nothing, if the debt would pass [`Limit::max_debt`](crate::Limit::max_debt).
    pub fn charge(&self, tokens: u64) -> Result<(), Error> {
        self.view().charge(tokens)
    }

    /// Makes the grant that `receipt` is for cost `real_cost`: it gives the difference back as
    /// [`refund_grant`](Self::refund_grant) does, or takes it as [`charge`](Self::charge) does, and
    /// fails as that does.
    ///
    /// It may come at any time, and is settled under the quota then in force. If that is
    /// `unlimited`, a grant under a plan is settled under that plan.
    ///
    /// ```
    /// # use penstock::Limiter;
    /// let limiter = Limiter::new("1000/h".parse()?)?;
    /// let receipt = limiter.try_acquire_refundable(500)?; // an estimate
    /// limiter.settle(receipt, 620)?;
    /// assert_eq!(limiter.available(), 380);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn settle(&self, receipt: Receipt, real_cost: u64) -> Result<(), Error> {
        self.view().settle(receipt, real_cost)
    }

    /// Sets the whole tokens of one limit, as a provider's reply reports them, and forgives that
    /// limit's debt. `limit_index` is its place in [`Quota::limits`]. Waiters are served from the new
    /// balance, and a block stays.
    ///
    /// It fails, and changes nothing, if there is no such limit or `tokens` is above its burst.
    pub fn set_remaining(&self, limit_index: usize, tokens: u64) -> Result<(), Error> {
        self.view().set_remaining(limit_index, tokens)
    }

    /// Denies every call and holds every waiter for `duration`, which is at most ten years.
    ///
    /// Blocks do not add up: the one that ends last counts. Tokens go on refilling meanwhile.
    /// A denial's `retry_after` is the end of the block or the time of the tokens, whichever is
    /// later. A cost of 0 still passes.
    pub fn block(&self, duration: Duration) -> Result<(), Error> {
        self.view().block(duration)
    }

    /// Lifts any block, and leaves what is spent.
    pub fn unblock(&self) {
        unplanned(self.view().unblock());
    }

    /// Fills the bucket, forgives any debt and lifts any block.
    pub fn reset(&self) {
        unplanned(self.view().reset());
    }

    /// The quota of the calls that name no plan.
    pub fn quota(&self) -> Quota {
        self.bucket.single.quota()
    }

    /// Changes the quota while serving.
    ///
    /// The new one can have any shape. A limit that replaces another starts with what was spent, up
    /// to its own burst, and with any debt. One that is added starts full, and so does one that
    /// replaces a window or a log with a longer period. The replaced limit's count is kept until both
    /// would have refilled, and a limit of the same kind and period that comes by then goes on from
    /// it. Blocks and waiters stay.
    ///
    /// It fails, and changes nothing, if the quota is out of range.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.bucket.set_quota(&quota, None)
    }

    /// A cost to take together with others, through [`try_acquire_all`](crate::try_acquire_all).
    #[inline]
    pub fn claim(&self, cost: u64) -> impl Claim + '_ {
        self.view().claim(cost)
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
