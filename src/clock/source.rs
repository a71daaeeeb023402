//! The clocks that a user can choose from.

use alloc::boxed::Box;
use core::fmt;
use core::panic::RefUnwindSafe;
#[cfg(feature = "std")]
use core::time::Duration;

use super::mock::MockClock;
#[cfg(feature = "std")]
use super::{coarse::Coarse, counter::Precise};
use crate::model::error::Error;
use crate::sync::{AcqRel, Arc, AtomicU64, contain_panic};

/// A source of time for a limiter. Every clock is this one type.
///
/// The default reads the CPU's counter through `quanta`. Where that counter cannot be trusted to
/// agree across cores, it is the same as `Clock::system`. On Linux the kernel's verdict decides;
/// elsewhere only ARM's architectural counter is trusted. If the counter ever steps back, as it does
/// after some sleep states, the system's clock takes over, and time jumps at most 0.11 s.
///
/// Without the feature `std` there is no default: use [`Clock::from_fn`].
#[derive(Clone, Debug)]
pub struct Clock(pub(super) Result<Source, Error>);

#[derive(Clone, Debug)]
pub(super) enum Source {
    /// [`Precise::Inline`], as a variant of its own so that one test finds it.
    #[cfg(feature = "std")]
    Inline,
    #[cfg(feature = "std")]
    Precise(Precise),
    #[cfg(feature = "std")]
    Coarse(Arc<Coarse>),
    #[cfg(feature = "tokio")]
    Tokio(Arc<tokio::time::Instant>),
    Mock(MockClock),
    Custom(Arc<Custom>),
}

/// The user's function, and the latest time that it has given.
pub(super) struct Custom {
    read: Box<dyn Fn() -> u64 + Send + Sync>,
    latest: AtomicU64,
}

impl Custom {
    pub(super) fn now(&self) -> u64 {
        // It is read half way through changes that must not stop there.
        let mut now = 0;
        contain_panic(|| now = (self.read)());
        // Pairs with itself: whoever sees a word dated by this time gets this time or a later one.
        self.latest.fetch_max(now, AcqRel).max(now)
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Custom").finish_non_exhaustive()
    }
}

// A panic in the user's function leaves nothing here half changed.
impl RefUnwindSafe for Custom {}

impl Clock {
    /// A time source of your own, in nanoseconds: for a simulator, a board with no operating system,
    /// or a WebAssembly host.
    ///
    /// It may start anywhere, and `aligned` limits take it for Unix time. If it stalls, steps back
    /// or panics, time stands still until it has caught up, so nothing is minted. It may be called while
    /// a key is held, so it must not call the limiter. Waits sleep in real time, and then look again.
    ///
    /// ```
    /// use penstock::{Clock, Limiter, Quota};
    /// # fn uptime_micros() -> u64 { 0 }
    ///
    /// let clock = Clock::from_fn(|| uptime_micros() * 1_000);
    /// let limiter = Limiter::builder(Quota::per_second(10)).clock(clock).build()?;
    /// assert_eq!(limiter.available(), 10);
    /// # Ok::<(), penstock::Error>(())
    /// ```
    pub fn from_fn(nanoseconds: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        Self(Ok(Source::Custom(Arc::new(Custom {
            read: Box::new(nanoseconds),
            latest: AtomicU64::new(0),
        }))))
    }

    /// The operating system's monotonic clock, [`std::time::Instant`].
    #[cfg(feature = "std")]
    pub fn system() -> Self {
        Self(Ok(Source::Precise(Precise::System)))
    }

    /// A cached time, which a thread of its own refreshes every `resolution` (10 µs to 1 s).
    ///
    /// A decision then costs a load in place of a clock read. The cached time is never ahead, so
    /// the total granted never passes the quota's bound. It lags by the resolution plus the
    /// thread's scheduling delay: a token can come that much late, and a short interval can be
    /// granted that much extra refill.
    ///
    /// It cannot freeze unnoticed, after a `fork` for example: denials check the real clock and
    /// move the cached time on. Only in a flood do they skip that, at most 63 in a row a thread.
    ///
    /// Clone it to share the thread, which ends with the last clone. It does not touch quanta's
    /// process-wide upkeep. A resolution out of range is reported when the limiter is built.
    #[cfg(feature = "std")]
    pub fn coarse(resolution: Duration) -> Self {
        Self(Coarse::start(resolution).map(Source::Coarse))
    }

    /// tokio's clock, which tests can pause and advance. Use it only from within the runtime.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        Self(Ok(Source::Tokio(Arc::new(tokio::time::Instant::now()))))
    }
}

#[cfg(feature = "std")]
impl Default for Clock {
    #[inline]
    fn default() -> Self {
        Self(Ok(match Precise::fastest() {
            Precise::Inline => Source::Inline,
            precise => Source::Precise(precise),
        }))
    }
}

impl From<MockClock> for Clock {
    fn from(clock: MockClock) -> Self {
        Self(Ok(Source::Mock(clock)))
    }
}
