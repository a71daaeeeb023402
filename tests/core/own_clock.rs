//! A time source of the user's own, which may misbehave.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use penstock::{Clock, KeyedLimiter, Limiter};

use crate::{kinds_and_a_pair, quota, secs};

const SECOND: u64 = 1_000_000_000;
const START: u64 = 1_000 * SECOND;

fn settable() -> (Clock, Arc<AtomicU64>) {
    let time = Arc::new(AtomicU64::new(START));
    let same = time.clone();
    (Clock::from_fn(move || same.load(SeqCst)), time)
}

#[test]
fn time_stands_still_while_it_stalls_or_is_behind() {
    for kind in kinds_and_a_pair() {
        let ((clock, time), quota) = (settable(), quota(&format!("4/s {kind}")));
        let limiter = Limiter::builder(quota.clone()).clock(clock.clone());
        let table = KeyedLimiter::<u8>::builder(quota).clock(clock);
        let (limiter, table) = (limiter.build().unwrap(), table.build().unwrap());
        for (seconds, due) in [
            (1_000, 4),
            (1_000, 0),
            (0, 0),
            (1_000, 0),
            (1_010, 4),
            (1_005, 0),
            (1_010, 0),
            (1_012, 4),
        ] {
            time.store(seconds * SECOND, SeqCst);
            table.sweep();
            let taken = (limiter.take_up_to(9), table.take_up_to(&0, 9));
            assert_eq!(taken, (due, due), "{kind} at {seconds}");
        }
    }
}

#[test]
fn an_aligned_limit_takes_it_for_unix_time() {
    let limiter = Limiter::builder(quota("1/h fixed aligned")).clock(settable().0);
    let limiter = limiter.build().unwrap();
    limiter.try_acquire(1).unwrap();
    let denied = limiter.try_acquire(1).unwrap_err();
    assert_eq!(denied.retry_after(), Some(secs(2_600)));
}

#[test]
fn a_panic_at_any_reading_leaves_a_change_of_quota_whole() {
    for panics_at in 0..12 {
        let countdown = Arc::new(AtomicU64::new(u64::MAX));
        let same = countdown.clone();
        let clock = Clock::from_fn(move || match same.fetch_sub(1, SeqCst) {
            // Skips the panic hook, and so prints nothing.
            0 => resume_unwind(Box::new(())),
            _ => START,
        });
        let limiter = Limiter::builder(quota("4/h")).clock(clock.clone());
        let table = KeyedLimiter::<u8>::builder(quota("4/h")).clock(clock);
        let (limiter, table) = (limiter.build().unwrap(), table.build().unwrap());
        limiter.try_acquire(1).unwrap();
        table.try_acquire(&0, 1).unwrap();

        countdown.store(panics_at, SeqCst);
        limiter.set_quota(quota("6/h")).unwrap();
        table.set_quota(quota("6/h")).unwrap();
        let left = [
            limiter.available(),
            table.available(&0),
            table.available(&1),
        ];
        assert_eq!(left, [5, 5, 6]);
    }
}
