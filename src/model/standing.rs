//! How a bucket stands at one moment, and the receipt that ties a refund to its grant.

use core::fmt;
use core::time::Duration;

use smallvec::SmallVec;

use super::decision::{Granted, Span};
use super::quota::{Limit, Quota};
use super::time::Now;

/// How each limit of a bucket's quota stands at one moment.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// In the order of the quota in force.
    pub(crate) limits: SmallVec<[LimitStanding; 1]>,
    /// The nanoseconds left of a block, or 0.
    pub(crate) blocked: u64,
    pub(crate) has_own_quota: bool,
    /// Whether the bucket is under a plan that a call named.
    pub(crate) has_plan: bool,
    /// The moment, in nanoseconds on the clock of the limiter that gave this.
    pub(crate) at: u64,
    /// The same moment as Unix time, if a local limit is aligned.
    pub(crate) wall: u64,
    /// After a local wait, the nanoseconds by which the grant is dated before `at`.
    pub(crate) backdated: u64,
}

/// How one limit stands. See [`Standing::iter`].
#[derive(Clone, Copy)]
pub struct LimitStanding {
    pub(crate) limit: Limit,
    pub(crate) remaining: u64,
    pub(crate) used: u64,
    pub(crate) next: Span,
    pub(crate) full: Span,
}

impl Standing {
    pub(crate) fn moment(&self) -> Now {
        Now {
            mono: self.at,
            wall: self.wall,
        }
    }

    /// A standing of these limits, for a back end of your own.
    pub fn new(limits: impl IntoIterator<Item = LimitStanding>) -> Self {
        Self {
            limits: limits.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Each limit, in the quota's order. There are none under `unlimited`.
    #[inline]
    pub fn iter(&self) -> core::slice::Iter<'_, LimitStanding> {
        self.limits.iter()
    }

    /// The whole tokens that could be taken now: the fewest of any limit, or 0 during a block.
    pub fn remaining(&self) -> u64 {
        let fewest = self.iter().map(LimitStanding::remaining).min();
        match self.blocked {
            0 => fewest.unwrap_or(u64::MAX),
            _ => 0,
        }
    }

    /// Whether a call of cost 1 would be denied now.
    pub fn is_limited(&self) -> bool {
        self.remaining() == 0
    }

    /// The time until a block ends, if there is one.
    pub fn blocked_for(&self) -> Option<Duration> {
        (self.blocked > 0).then(|| Duration::from_nanos(self.blocked))
    }

    /// The quota in force.
    pub fn quota(&self) -> Quota {
        Quota::from_limits(self.iter().map(|standing| standing.limit))
    }

    /// Whether the key was given its quota by `set_key_quota`.
    pub fn has_own_quota(&self) -> bool {
        self.has_own_quota
    }
}

impl<'a> IntoIterator for &'a Standing {
    type Item = &'a LimitStanding;
    type IntoIter = core::slice::Iter<'a, LimitStanding>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl LimitStanding {
    /// The standing of one limit, for a back end of your own.
    pub fn new(limit: Limit, remaining: u64, next_after: Duration, reset_after: Duration) -> Self {
        Self {
            limit,
            remaining,
            used: limit.burst().saturating_sub(remaining),
            next: Span::from_nanos(next_after.as_nanos()),
            full: Span::from_nanos(reset_after.as_nanos()),
        }
    }

    /// The limit.
    #[inline]
    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    /// The whole tokens that it holds and that no waiter is in line for. A block does not lower it.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The whole tokens that are spent, rounded up. Debt is included, so it can be above the burst.
    /// Tokens that waiters are in line for are not.
    ///
    /// ```
    /// # use penstock::Limiter;
    /// let limiter = Limiter::new("1000/day fixed".parse()?)?;
    /// limiter.charge(1_300)?;
    /// assert_eq!(limiter.standing().iter().next().unwrap().used(), 1_300);
    /// # Ok::<(), penstock::Error>(())
    /// ```
    #[inline]
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The time until [`remaining`](Self::remaining) next grows, or zero if the limit is full.
    #[inline]
    pub fn next_after(&self) -> Duration {
        self.next.duration()
    }

    /// The time until the limit is full, if nothing more is taken. Rounded up.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.full.duration()
    }
}

impl fmt::Debug for LimitStanding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitStanding")
            .field("limit", &format_args!("{}", self.limit))
            .field("remaining", &self.remaining)
            .field("used", &self.used)
            .field("next_after", &self.next_after())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

/// Proof of a grant, with which its cost can be corrected later: see
/// [`Limiter::settle`](crate::Limiter::settle).
///
/// It is not `Clone`, and settling uses it up, so no grant is settled twice.
#[derive(Debug)]
pub struct Receipt {
    pub(crate) cost: u64,
    /// The bucket just after the grant.
    pub(crate) standing: Standing,
}

impl Receipt {
    /// The receipt for a grant of `cost` that left the bucket at `standing`, for a back end of
    /// your own.
    #[inline]
    pub fn new(cost: u64, standing: Standing) -> Self {
        Self { cost, standing }
    }

    /// The tokens that were taken.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// How the bucket stood just after the grant.
    #[inline]
    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    /// The grant, as `try_acquire` would have reported it.
    pub fn granted(&self) -> Granted {
        let granted = |limit: &LimitStanding| Granted {
            remaining: limit.remaining,
            reset: limit.full,
        };
        let limits = self.standing.iter().map(granted);
        limits.fold(Granted::UNLIMITED, Granted::and)
    }
}
