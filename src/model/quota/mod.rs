//! What is allowed: quotas, their text and their valid ranges.

mod limit;
mod number;
mod parse;
#[cfg(feature = "serde")]
mod serde;

use std::fmt;
use std::time::Duration;

pub use limit::{Kind, Limit};

use crate::model::error::{Error, ErrorKind};

/// The most limits that one quota can join.
pub(crate) const MAX_LIMITS: usize = 8;

/// One limit, or several that must all admit a call.
///
/// Write it in code or parse it from text; [`Display`](fmt::Display) gives text that parses back.
/// Its values are checked when a limiter is built.
///
/// ```
/// use penstock::Quota;
///
/// let quota = Quota::per_second(10).burst(100).and(Quota::per_day(50_000).fixed().aligned());
/// assert_eq!(quota, "10/s burst 100 and 50000/day fixed aligned".parse()?);
/// assert_eq!("100 per Minute".parse::<Quota>()?.to_string(), "100/min");
/// # Ok::<(), penstock::Error>(())
/// ```
///
/// The text is `COUNT/PERIOD [KIND] [aligned] [burst N] [queue N]`, with limits joined by `and`.
/// The methods that modify a limit apply to the last one.
#[derive(Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct Quota {
    /// Never empty.
    limits: Vec<Limit>,
}

impl Quota {
    /// A token bucket that gains `count` tokens evenly over each `period`, and holds `count`.
    pub fn new(count: u64, period: Duration) -> Self {
        Limit::new(count, period).into()
    }

    /// A token bucket of `count` a second.
    pub fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// A token bucket of `count` a minute.
    pub fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// A token bucket of `count` an hour.
    pub fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3_600))
    }

    /// A token bucket of `count` in 24 hours.
    pub fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(86_400))
    }

    /// Sets how many tokens a token bucket or a stepped bucket holds. The default is its count.
    pub fn burst(self, tokens: u64) -> Self {
        self.modify(|limit| limit.burst = tokens)
    }

    /// Makes it a [stepped bucket](Kind::Stepped).
    pub fn stepped(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Stepped))
    }

    /// Makes it a [leaky bucket](Kind::Leaky). Give it a [`queue`](Self::queue).
    pub fn leaky(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Leaky))
    }

    /// Makes it a [fixed window](Kind::Fixed).
    pub fn fixed(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Fixed))
    }

    /// Makes it a [sliding counter](Kind::Sliding).
    pub fn sliding(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Sliding))
    }

    /// Makes it a [sliding log](Kind::Log).
    pub fn log(self) -> Self {
        self.modify(|limit| limit.set_kind(Kind::Log))
    }

    /// Counts steps or windows from the Unix epoch on the wall clock, not from when the limiter
    /// is built. For stepped, fixed and sliding limits.
    pub fn aligned(self) -> Self {
        self.modify(|limit| limit.aligned = true)
    }

    /// Bounds the tokens that may be waited for at once, per key. Callers past it are denied.
    ///
    /// Limits that are joined share one queue, of the smallest size given.
    pub fn queue(self, tokens: u64) -> Self {
        self.modify(|limit| limit.queue = Some(tokens))
    }

    /// Joins two quotas: a call passes all their limits, or is charged to none.
    pub fn and(mut self, other: Self) -> Self {
        self.limits.extend(other.limits);
        self
    }

    /// The limits, in the order written.
    pub fn limits(&self) -> &[Limit] {
        &self.limits
    }

    pub(crate) fn from_limits(limits: impl IntoIterator<Item = Limit>) -> Self {
        let limits = limits.into_iter().collect();
        Self { limits }
    }

    fn modify(mut self, change: impl FnOnce(&mut Limit)) -> Self {
        self.limits.last_mut().map(change);
        self
    }

    /// The bound on waiting tokens, if any limit gives one.
    pub(crate) fn queue_size(&self) -> Option<u64> {
        self.limits.iter().filter_map(Limit::queue).min()
    }

    /// The number of limits if each one's state fits a word, and otherwise 0.
    pub(crate) fn words(&self) -> usize {
        let has_log = self.limits.iter().any(|limit| limit.kind == Kind::Log);
        if has_log { 0 } else { self.limits.len() }
    }

    /// Whether any limit follows the wall clock.
    pub(crate) fn is_aligned(&self) -> bool {
        self.limits.iter().any(Limit::is_aligned)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.check_size()?;
        self.limits.iter().try_for_each(Limit::validate)
    }

    fn check_size(&self) -> Result<(), Error> {
        if self.limits.len() > MAX_LIMITS {
            let valid = format!("1 to {MAX_LIMITS}");
            let what = "the number of limits";
            return Err(Error::out_of_range(what, self.limits.len(), valid));
        }
        Ok(())
    }

    /// For each limit of `self`, the index of the limit of `old` whose balance it takes over.
    ///
    /// Limits pair up by algorithm and then by period, so their written order does not matter.
    pub(crate) fn predecessors(&self, old: &Self) -> Result<Vec<usize>, Error> {
        let ranked = |quota: &Self| {
            let rank = |(index, limit): (usize, &Limit)| (limit.family(), limit.period, index);
            let mut ranks: Vec<_> = quota.limits.iter().enumerate().map(rank).collect();
            ranks.sort();
            ranks
        };
        let (from, to) = (ranked(old), ranked(self));
        if !from.iter().map(|r| r.0).eq(to.iter().map(|r| r.0)) {
            let message = format!(
                "cannot change `{old}` to `{self}`: a new quota must have as many limits, \
                 of the same kinds"
            );
            return Err(Error::new(ErrorKind::KindChange, message));
        }
        let mut sources = vec![0; to.len()];
        for (from, to) in from.iter().zip(&to) {
            sources[to.2] = from.2;
        }
        Ok(sources)
    }
}

impl From<Limit> for Quota {
    fn from(limit: Limit) -> Self {
        let limits = vec![limit];
        Self { limits }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits: Vec<_> = self.limits.iter().map(Limit::to_string).collect();
        f.pad(&limits.join(" and "))
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}
