//! One limiter's view of its clock: nanoseconds since it was built.

use core::task::Waker;

#[cfg(feature = "std")]
use super::coarse::Coarse;
#[cfg(feature = "std")]
use super::counter::{Precise, SystemTime, inline_now};
use super::mock::Alarm;
use super::source::{Clock, Source};
use crate::model::error::Error;
#[cfg(feature = "std")]
use crate::model::hint::less_likely;
use crate::model::time::Now;
use crate::sync::{Acquire, AtomicU64, Relaxed};

#[derive(Debug)]
#[repr(C)]
pub(crate) struct Timeline {
    source: Source,
    /// The source's time when the limiter was built.
    origin: u64,
    /// Unix time less this timeline's, wrapping, and the time until which that is good.
    wall_lead: AtomicU64,
    wall_good_until: AtomicU64,
}

/// One reading of the default clock, for several limiters to share.
#[derive(Default)]
pub(crate) struct Reading(Option<u64>);

impl Timeline {
    #[inline]
    pub(crate) fn start(clock: Clock) -> Result<Self, Error> {
        let mut timeline = Self {
            source: clock.0?,
            origin: 0,
            wall_lead: AtomicU64::new(0),
            wall_good_until: AtomicU64::new(0),
        };
        timeline.origin = match &timeline.source {
            #[cfg(feature = "std")]
            Source::Coarse(coarse) => coarse.refresh(),
            _ => timeline.now_uncached(),
        };
        Ok(timeline)
    }

    /// The time, as cheaply as it can be had. It may be a little stale: see [`Timeline::doubts`].
    #[inline(always)]
    pub(crate) fn now(&self) -> u64 {
        #[cfg(feature = "std")]
        if !matches!(self.source, Source::Inline) {
            less_likely();
            if let Source::Coarse(coarse) = &self.source {
                return coarse.cached().saturating_sub(self.origin);
            }
            return self.now_by_call();
        }
        self.now_uncached()
    }

    /// The time, never from a cache. It may still be read ahead of earlier loads.
    #[inline]
    pub(crate) fn now_uncached(&self) -> u64 {
        self.now_sharing(&mut Reading(None))
    }

    /// The time of `reading`, which is taken now if it has not been. Other clocks are read anew.
    #[inline(always)]
    pub(crate) fn now_sharing(&self, reading: &mut Reading) -> u64 {
        #[cfg(feature = "std")]
        if let Source::Inline = self.source {
            reading.0 = reading.0.or_else(inline_now);
            if let Some(now) = reading.0.and_then(|now| now.checked_sub(self.origin)) {
                return now;
            }
        }
        let _ = reading.0;
        self.now_by_call()
    }

    #[cold]
    #[inline(never)]
    fn now_by_call(&self) -> u64 {
        match &self.source {
            #[cfg(feature = "std")]
            Source::Precise(precise) => precise.now().saturating_sub(self.origin),
            _ => self.now_exact(),
        }
    }

    /// A time no earlier than that of any word which this thread has loaded.
    #[inline(never)]
    pub(crate) fn now_exact(&self) -> u64 {
        let now = match &self.source {
            #[cfg(feature = "std")]
            Source::Inline => Precise::Inline.now_ordered(),
            #[cfg(feature = "std")]
            Source::Precise(precise) => precise.now_ordered(),
            #[cfg(feature = "std")]
            Source::Coarse(coarse) => coarse.checked(),
            #[cfg(feature = "tokio")]
            Source::Tokio(start) => crate::model::time::nanos(start.elapsed()),
            Source::Mock(mock) => mock.now(),
            Source::Custom(custom) => custom.now(),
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
        match self.source {
            #[cfg(feature = "std")]
            Source::Coarse(_) => Coarse::check_is_due(),
            _ => soon,
        }
    }

    /// Whether a later reading can be an earlier time. Only a mock clock's can.
    #[inline]
    pub(crate) fn can_step_back(&self) -> bool {
        matches!(self.source, Source::Mock(_))
    }

    /// The moment `mono`, with the wall clock's reading if `with_wall` is set.
    #[inline]
    pub(crate) fn moment(&self, mono: u64, with_wall: bool) -> Now {
        let wall = if with_wall { self.wall(mono) } else { 0 };
        Now { mono, wall }
    }

    /// The Unix time, in nanoseconds, at this timeline's `now`.
    #[inline]
    fn wall(&self, now: u64) -> u64 {
        // Pairs with the store in `read_system_wall`, which publishes the lead.
        match now < self.wall_good_until.load(Acquire) {
            true => now.wrapping_add(self.wall_lead.load(Relaxed)),
            false => self.read_wall(now),
        }
    }

    #[cold]
    fn read_wall(&self, now: u64) -> u64 {
        /// How often the wall clock is read. The counter drifts from it by microseconds in this time.
        #[cfg(feature = "std")]
        const REFRESH_NANOS: u64 = 100_000_000;
        now.wrapping_add(match &self.source {
            Source::Mock(mock) => self.origin.wrapping_add(mock.wall_lead()),
            Source::Custom(_) => self.origin,
            // Paused time would never reach a boundary if it were pulled back to the real one.
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => self.read_system_wall(u64::MAX),
            #[cfg(feature = "std")]
            _ => self.read_system_wall(now.saturating_add(REFRESH_NANOS)),
        })
    }

    /// Notes the wall clock's lead, and gives it.
    #[cfg(feature = "std")]
    fn read_system_wall(&self, good_until: u64) -> u64 {
        // A pre-emption between the two clocks would be taken for a step of the wall clock. So this
        // is the closest pair of readings in a few tries.
        let mut closest = (u64::MAX, 0);
        for _ in 0..4 {
            let before = self.now_exact();
            let unix = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
            let after = self.now_exact();
            let lead = crate::model::time::nanos(unix.unwrap_or_default()).wrapping_sub(after);
            closest = closest.min((after.saturating_sub(before), lead));
            if closest.0 < 100_000 {
                break;
            }
        }
        self.wall_lead.store(closest.1, Relaxed);
        self.wall_good_until.store(good_until, crate::sync::Release);
        closest.1
    }

    /// Whether this is tokio's clock, which only tokio's timer follows.
    #[cfg(all(feature = "tokio", feature = "async"))]
    pub(crate) fn is_tokio(&self) -> bool {
        matches!(self.source, Source::Tokio(_))
    }

    /// On a mock clock, has `waker` woken at the time `at`. Other clocks need a real timer.
    pub(crate) fn mock_alarm(&self, at: u64, waker: &Waker) -> Option<Alarm> {
        match &self.source {
            Source::Mock(mock) => Some(mock.alarm(at.saturating_add(self.origin), waker)),
            _ => None,
        }
    }
}
