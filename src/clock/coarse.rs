//! A cached time, kept by a thread of its own and repaired by denials if that thread stops.

use std::cell::Cell;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::counter::Precise;
use crate::model::error::{Error, ErrorKind};
use crate::model::time::nanos;
use crate::sync::{AcqRel, Acquire, Arc, AtomicU64};

/// In a flood, a thread checks the real clock on one denial in this many.
const FLOOD_STRIDE: u32 = 64;
/// Checks closer together than this are a flood.
const FLOOD_NANOS: u64 = 10_000;

thread_local! {
    static DENIALS_TO_SKIP: Cell<u32> = const { Cell::new(0) };
    static LAST_CHECK: Cell<u64> = const { Cell::new(u64::MAX) };
}

#[derive(Debug)]
pub(super) struct Coarse {
    cached: CachePadded<AtomicU64>,
    precise: Precise,
    resolution: u64,
}

impl Coarse {
    pub(super) fn start(resolution: Duration) -> Result<Arc<Self>, Error> {
        if !(Duration::from_micros(10)..=Duration::from_secs(1)).contains(&resolution) {
            let (what, value) = ("the coarse clock's resolution", format!("{resolution:?}"));
            return Err(Error::out_of_range(what, value, "10µs to 1s"));
        }
        let coarse = Arc::new(Self::without_thread(resolution));
        let weak = Arc::downgrade(&coarse);
        let tick = move || {
            while weak.upgrade().map(|coarse| coarse.refresh()).is_some() {
                std::thread::sleep(resolution);
            }
        };
        let thread = std::thread::Builder::new().name("penstock-clock".into());
        match thread.spawn(tick) {
            Ok(_) => Ok(coarse),
            Err(cause) => Err(Error::caused(
                ErrorKind::System,
                "cannot start the coarse clock's thread",
                cause,
            )),
        }
    }

    fn without_thread(resolution: Duration) -> Self {
        Self {
            cached: CachePadded::new(AtomicU64::new(0)),
            precise: Precise::fastest(),
            resolution: nanos(resolution),
        }
    }

    #[inline]
    pub(super) fn cached(&self) -> u64 {
        // Pairs with `refresh`.
        self.cached.load(Acquire)
    }

    pub(super) fn refresh(&self) -> u64 {
        let now = self.precise.now();
        // Pairs with `cached`. A maximum, since any thread may refresh.
        self.cached.fetch_max(now, AcqRel);
        now
    }

    /// The real time. Moves the cached time on if the thread has fallen behind.
    pub(super) fn checked(&self) -> u64 {
        let now = self.precise.now_ordered();
        if now.wrapping_sub(LAST_CHECK.replace(now)) < FLOOD_NANOS {
            DENIALS_TO_SKIP.set(FLOOD_STRIDE - 1);
        }
        if now.saturating_sub(self.cached()) > self.resolution {
            return self.refresh();
        }
        now
    }

    /// Whether this thread's denial is one that should be checked against the real clock.
    #[inline]
    pub(super) fn check_is_due() -> bool {
        // `LocalKey::set` is a call, which costs more than the rest of the denial.
        DENIALS_TO_SKIP.with(|skip| skip.replace(skip.get().saturating_sub(1)) == 0)
    }
}

#[cfg(all(test, not(penstock_loom)))]
mod tests {
    use super::*;
    use crate::clock::source::{Clock, Source};
    use crate::{Limiter, Quota};

    /// A limiter on a coarse clock whose thread is gone, as after a fork.
    fn frozen(quota: &str) -> Limiter {
        frozen_at(Duration::from_micros(100), quota)
    }

    fn frozen_at(resolution: Duration, quota: &str) -> Limiter {
        let coarse = Coarse::without_thread(resolution);
        let builder = Limiter::builder(quota.parse::<Quota>().unwrap());
        let clock = Clock(Ok(Source::Coarse(Arc::new(coarse))));
        builder.clock(clock).build().unwrap()
    }

    #[test]
    fn a_frozen_clock_denies_nothing_that_is_due() {
        for quota in ["1/ms", "1/ms fixed", "1/ms sliding", "1/ms log"] {
            let limiter = frozen(quota);
            for _ in 0..5 {
                assert!(limiter.try_acquire(1).is_ok(), "{quota}");
                std::thread::sleep(Duration::from_millis(3));
            }
        }
    }

    #[test]
    fn a_log_dates_a_grant_by_the_real_time() {
        for quota in ["1/h log", "1/h log and 9/s", "1/h log and 99/h log"] {
            // The cached time stays at 0, since it lags by less than the resolution.
            let limiter = frozen_at(Duration::from_secs(1), quota);
            std::thread::sleep(Duration::from_millis(50));
            let start = std::time::Instant::now();
            limiter.try_acquire(1).unwrap();
            let wait = limiter.try_acquire_refundable(1).unwrap_err().retry_after();
            let lasts = wait.unwrap() + start.elapsed();
            assert!(
                lasts > Duration::from_millis(3_599_975),
                "{quota}: {lasts:?}"
            );
        }
    }

    #[test]
    fn a_flood_notices_a_frozen_clock_within_the_stride() {
        let limiter = frozen("1/20ms");
        let denials = (0..10_000).filter(|_| limiter.try_acquire(1).is_err());
        assert!(denials.count() > 0);
        std::thread::sleep(Duration::from_millis(25));
        assert!((0..FLOOD_STRIDE).any(|_| limiter.try_acquire(1).is_ok()));
    }
}
