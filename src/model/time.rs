//! Time, as the arithmetic sees it: whole nanoseconds.

use alloc::string::ToString;
use core::time::Duration;

use super::error::Error;

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// The time since the limiter was built.
    pub(crate) mono: u64,
    /// Unix time. It is read only for a rule that has an aligned limit, and is 0 otherwise.
    pub(crate) wall: u64,
}

impl Now {
    /// The moment at which the monotonic clock reads `mono`.
    #[inline]
    pub(crate) fn at(self, mono: u64) -> Self {
        let wall = match mono.checked_sub(self.mono) {
            Some(later) => self.wall.saturating_add(later),
            None => self.wall.saturating_sub(self.mono - mono),
        };
        Self { mono, wall }
    }

    /// The moment `nanos` earlier, or the limiter's start.
    #[inline]
    pub(crate) fn before(self, nanos: u64) -> Self {
        self.at(self.mono.saturating_sub(nanos))
    }
}

/// Whole nanoseconds, which last for 584 years; anything longer counts as that long.
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The length of a block that a user asks for.
pub(crate) fn block_nanos(duration: Duration) -> Result<u64, Error> {
    const TEN_YEARS: Duration = Duration::from_secs(3_653 * 86_400);
    if duration > TEN_YEARS {
        let value = format_args!("{duration:?}").to_string();
        return Err(Error::out_of_range(
            "the block",
            value,
            "0s to 3653days (10 years)",
        ));
    }
    Ok(nanos(duration))
}
