//! Tokens drawn in blocks, for one thread to hand out.

use core::fmt;

use super::access::Access;
use super::account::Mode;
use super::operations::{Available, Credit, QuotaInForce, Take};
use super::unkeyed::Unkeyed;
use crate::model::decision::{Decision, Denied, Granted, Span};
use crate::model::quota::Quota;

/// One thread's handle on a [`Limiter`](crate::Limiter), which draws tokens in blocks, so that most
/// decisions touch neither the clock nor shared memory. See [`Limiter::lease`](crate::Limiter::lease).
///
/// The total granted never passes the quota's bound, since every token was drawn under it. A token
/// can be used later than it was drawn, so a short interval can pass the bound by the blocks held:
/// at most one a lease. Held tokens are not available to others. They go back on drop.
///
/// ```
/// use penstock::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_hour(1_000))?;
/// let mut lease = limiter.lease(100);
/// lease.try_acquire(1)?;
/// assert_eq!((lease.held(), limiter.available()), (99, 900));
/// drop(lease);
/// assert_eq!(limiter.available(), 999);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Lease<'a> {
    bucket: &'a Unkeyed,
    block: u64,
    held: u64,
    /// The limiter's time to fill, as it was at the last draw.
    reset: Span,
}

impl<'a> Lease<'a> {
    pub(super) fn new(bucket: &'a Unkeyed, block: u64) -> Self {
        Self {
            bucket,
            block,
            held: 0,
            reset: Span::ZERO,
        }
    }

    /// Takes `cost` tokens from the block, and draws another if that has too few.
    ///
    /// [`Granted::remaining`] is what the lease still holds, and [`Granted::reset_after`] is as of
    /// the last draw. When the limiter has less than a block, the lease draws only what it needs.
    #[inline]
    pub fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        if cost > self.held {
            self.draw(cost)?;
        }
        self.held -= cost;
        Ok(Granted {
            remaining: self.held,
            reset: self.reset,
        })
    }

    /// The tokens drawn and not yet used.
    pub fn held(&self) -> u64 {
        self.held
    }

    /// Raises `held` to at least `cost`.
    #[inline(never)]
    fn draw(&mut self, cost: u64) -> Decision {
        let (needed, wanted) = (cost - self.held, cost.max(self.block) - self.held);
        // Held tokens must not let a cost above the burst through.
        let take = |tokens, mode| self.bucket.run(Take(tokens, mode));
        let exceeds = |quota: Quota| quota.limits().iter().any(|limit| cost > limit.max_cost());
        if self.held > 0 && exceeds(self.bucket.run(QuotaInForce())) {
            return take(cost, Mode::Try);
        }
        // A leaky bucket would lend a whole block, as it does to a heavy call.
        let has_block = wanted > needed && self.bucket.run(Available(None)) >= wanted;
        let (drawn, granted) = match has_block.then(|| take(wanted, Mode::Quiet)) {
            Some(Ok(granted)) => (wanted, granted),
            _ => (needed, take(needed, Mode::Try)?),
        };
        self.held += drawn;
        self.reset = granted.reset;
        Ok(granted)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if self.held > 0 {
            self.bucket.run(Credit(self.held));
        }
    }
}

impl fmt::Debug for Lease<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lease = f.debug_struct("Lease");
        lease
            .field("block", &self.block)
            .field("held", &self.held)
            .finish()
    }
}
