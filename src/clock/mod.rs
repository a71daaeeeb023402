//! Where time comes from.

mod coarse;
mod mock;
mod precise;
mod timeline;

use std::time::Duration;

use coarse::Coarse;
pub(crate) use mock::Alarm;
pub use mock::MockClock;
use precise::{InlineCounter, Precise};
pub(crate) use timeline::Timeline;

use crate::model::error::Error;
use crate::sync::Arc;

/// A source of time for a limiter. Every clock is this one type.
///
/// The default reads the CPU's counter through `quanta`. Where that counter cannot be trusted to
/// agree across cores, it is the same as [`Clock::system`]. On Linux the kernel's verdict decides;
/// elsewhere only ARM's architectural counter is trusted.
#[derive(Clone, Debug)]
pub struct Clock(Result<Source, Error>);

#[derive(Clone, Debug)]
enum Source {
    Precise(Precise),
    Coarse(Arc<Coarse>),
    #[cfg(feature = "tokio")]
    Tokio(tokio::time::Instant),
    Mock(MockClock),
}

impl Clock {
    /// The operating system's monotonic clock, [`std::time::Instant`].
    pub fn system() -> Self {
        Self(Ok(Source::Precise(Precise::system())))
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
    pub fn coarse(resolution: Duration) -> Self {
        Self(Coarse::start(resolution).map(Source::Coarse))
    }

    /// tokio's clock, which tests can pause and advance. Use it only from within the runtime.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        Self(Ok(Source::Tokio(tokio::time::Instant::now())))
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self(Ok(Source::Precise(Precise::fastest())))
    }
}

impl From<MockClock> for Clock {
    fn from(clock: MockClock) -> Self {
        Self(Ok(Source::Mock(clock)))
    }
}

/// Whole nanoseconds, which last for 584 years; anything longer counts as that long.
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
