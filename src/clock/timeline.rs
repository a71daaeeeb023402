//! One limiter's view of its clock: nanoseconds since it was built.

use std::task::Waker;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Alarm, Clock, Coarse, InlineCounter, Source, nanos};
use crate::model::error::Error;
use crate::sync::{Acquire, Arc, AtomicU64, Relaxed, Release};

/// How often the wall clock is read. The counter drifts from it by microseconds in this time.
const WALL_REFRESH_NANOS: u64 = 100_000_000;

#[derive(Debug)]
pub(crate) struct Timeline {
    source: Source,
    /// The source again, if it is one of the two that the hot path reads in line.
    counter: Option<InlineCounter>,
    coarse: Option<Arc<Coarse>>,
    /// The source's time when the limiter was built. A precise source is restarted instead.
    origin: u64,
    /// Unix time less this timeline's, wrapping, and the time until which that is good.
    wall_lead: AtomicU64,
    wall_good_until: AtomicU64,
}

impl Timeline {
    pub(crate) fn start(clock: Clock) -> Result<Self, Error> {
        let (source, origin) = match clock.0? {
            Source::Precise(precise) => (Source::Precise(precise.restarted()), 0),
            Source::Coarse(coarse) => (Source::Coarse(coarse.clone()), coarse.refresh()),
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => (Source::Tokio(tokio::time::Instant::now()), 0),
            Source::Mock(mock) => (Source::Mock(mock.clone()), mock.now()),
        };
        Ok(Self {
            counter: match &source {
                Source::Precise(precise) => precise.inline(),
                _ => None,
            },
            coarse: match &source {
                Source::Coarse(coarse) => Some(coarse.clone()),
                _ => None,
            },
            source,
            origin,
            wall_lead: AtomicU64::new(0),
            wall_good_until: AtomicU64::new(0),
        })
    }

    /// The time, as cheaply as it can be had. It may be a little stale: see [`Timeline::doubts`].
    #[inline(always)]
    pub(crate) fn now(&self) -> u64 {
        match (self.counter, &self.coarse) {
            (Some(counter), _) => counter.now(),
            (None, Some(coarse)) => coarse.cached().saturating_sub(self.origin),
            (None, None) => self.now_by_call(),
        }
    }

    /// The time, never from a cache. It may still be read ahead of earlier loads.
    #[inline(always)]
    pub(crate) fn now_uncached(&self) -> u64 {
        self.counter
            .map_or_else(|| self.now_by_call(), InlineCounter::now)
    }

    #[cold]
    #[inline(never)]
    fn now_by_call(&self) -> u64 {
        match &self.source {
            Source::Precise(precise) => precise.now(),
            _ => self.now_exact(),
        }
    }

    /// A time no earlier than that of any word which this thread has loaded.
    #[inline(never)]
    pub(crate) fn now_exact(&self) -> u64 {
        let now = match &self.source {
            Source::Precise(precise) => precise.now_ordered(),
            Source::Coarse(coarse) => coarse.checked(),
            #[cfg(feature = "tokio")]
            Source::Tokio(origin) => nanos(origin.elapsed()),
            Source::Mock(mock) => mock.now(),
        };
        now.saturating_sub(self.origin)
    }

    /// Whether a denial made at [`Timeline::now`] should be made again at [`Timeline::now_exact`].
    ///
    /// The CPU may read its counter ahead of the load before it, by under a microsecond. (A
    /// pre-emption adds nothing: an interrupt discards whatever ran ahead.) That matters only if
    /// the tokens are due `soon`.
    #[inline(always)]
    pub(crate) fn doubts(&self, soon: bool) -> bool {
        match self.coarse {
            Some(_) => Coarse::check_is_due(),
            None => soon,
        }
    }

    /// The Unix time, in nanoseconds, at this timeline's `now`.
    #[inline]
    pub(crate) fn wall(&self, now: u64) -> u64 {
        // Pairs with the store in `read_wall`, which publishes the lead.
        if now < self.wall_good_until.load(Acquire) {
            return now.wrapping_add(self.wall_lead.load(Relaxed));
        }
        self.read_wall(now)
    }

    #[cold]
    fn read_wall(&self, now: u64) -> u64 {
        let good_until = match &self.source {
            Source::Mock(mock) => {
                return now.wrapping_add(self.origin).wrapping_add(mock.wall_lead());
            }
            // Paused time would never reach a boundary if it were pulled back to the real one.
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => u64::MAX,
            _ => now.saturating_add(WALL_REFRESH_NANOS),
        };
        let lead = loop {
            let before = self.now_exact();
            let unix = SystemTime::now().duration_since(UNIX_EPOCH);
            let after = self.now_exact();
            // A pre-emption between the two clocks would be taken for a step of the wall clock.
            if after.saturating_sub(before) < 100_000 {
                break nanos(unix.unwrap_or_default()).wrapping_sub(after);
            }
        };
        self.wall_lead.store(lead, Relaxed);
        self.wall_good_until.store(good_until, Release);
        now.wrapping_add(lead)
    }

    /// On a mock clock, has `waker` woken at the time `at`. Other clocks need a real timer.
    pub(crate) fn mock_alarm(&self, at: u64, waker: &Waker) -> Option<Alarm> {
        match &self.source {
            Source::Mock(mock) => Some(mock.alarm(at.saturating_add(self.origin), waker)),
            _ => None,
        }
    }
}
