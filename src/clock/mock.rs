//! A clock that moves only when told to.

use alloc::collections::BTreeMap;
use core::task::Waker;
use core::time::Duration;

use crate::model::time::nanos;
use crate::sync::{AcqRel, Acquire, Arc, AtomicU64, Mutex, contain_panic};

/// A clock for tests, which moves only when told to. Clones share one time.
///
/// It starts at zero, which `aligned` limits take for the Unix epoch. Moving it wakes the
/// waiters that are due.
///
/// ```
/// use penstock::{Limiter, MockClock, Quota};
/// use std::time::Duration;
///
/// let clock = MockClock::new();
/// let limiter = Limiter::builder(Quota::per_second(1)).clock(clock.clone()).build()?;
/// assert!(limiter.try_acquire(1).is_ok());
/// assert!(limiter.try_acquire(1).is_err());
/// clock.advance(Duration::from_secs(1));
/// assert!(limiter.try_acquire(1).is_ok());
/// # Ok::<(), penstock::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct MockClock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    now: AtomicU64,
    /// The wall clock's lead over `now`, wrapping.
    wall_lead: AtomicU64,
    alarms: Mutex<Alarms>,
}

#[derive(Debug, Default)]
struct Alarms {
    /// By time, then by a number that keeps equal times apart.
    wakers: BTreeMap<(u64, u64), Waker>,
    issued: u64,
}

impl MockClock {
    /// A clock at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time since zero.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.now())
    }

    /// Moves the time forward. It ends at 584 years.
    pub fn advance(&self, by: Duration) {
        self.move_to(|now| now.saturating_add(nanos(by)));
    }

    /// Sets the time since zero. An earlier time plays a clock that steps back.
    pub fn set(&self, elapsed: Duration) {
        self.move_to(|_| nanos(elapsed));
    }

    /// Sets the wall clock that `aligned` limits follow, and leaves the monotonic time alone.
    pub fn set_unix_time(&self, since_epoch: Duration) {
        self.move_to(|now| {
            let lead = nanos(since_epoch).wrapping_sub(now);
            // Pairs with `wall_lead`.
            self.0.wall_lead.swap(lead, AcqRel);
            now
        });
    }

    fn move_to(&self, time: impl FnOnce(u64) -> u64) {
        let mut alarms = self.0.alarms.lock();
        let now = time(self.now());
        // Pairs with `now`: whoever sees a word dated by this time sees this time too.
        self.0.now.swap(now, AcqRel);
        let later = alarms.wakers.split_off(&(now, u64::MAX));
        let due = core::mem::replace(&mut alarms.wakers, later);
        drop(alarms);
        due.into_values()
            .for_each(|waker| contain_panic(|| waker.wake()));
    }

    pub(super) fn now(&self) -> u64 {
        self.0.now.load(Acquire)
    }

    pub(super) fn wall_lead(&self) -> u64 {
        self.0.wall_lead.load(Acquire)
    }

    /// Wakes `waker` at the time `at`, or at once if that has passed.
    pub(super) fn alarm(&self, at: u64, waker: &Waker) -> Alarm {
        let waker = waker.clone();
        let mut alarms = self.0.alarms.lock();
        alarms.issued += 1;
        let key = (at, alarms.issued);
        if at > self.now() {
            alarms.wakers.insert(key, waker);
        } else {
            drop(alarms);
            waker.wake();
        }
        let clock = self.clone();
        Alarm { clock, key }
    }
}

/// A wake-up that a [`MockClock`] owes. Dropping it calls it off.
pub(crate) struct Alarm {
    clock: MockClock,
    key: (u64, u64),
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let waker = self.clock.0.alarms.lock().wakers.remove(&self.key);
        // Outside the lock, since a waker may own a task that owns another alarm.
        drop(waker);
    }
}
