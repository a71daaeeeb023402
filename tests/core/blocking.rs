//! Waiting on a thread, which needs no feature.

use std::thread;
use std::time::Instant;

use penstock::{KeyedLimiter, Limiter, Reason};

use crate::{drained, eventually, keyed, kinds_and_a_pair, ms, quota, secs, sum_over_threads};

/// The whole seconds that one more token would wait, which shows who is in line.
pub fn line_seconds(limiter: &Limiter) -> u64 {
    let wait = limiter.try_acquire(1).unwrap_err().retry_after().unwrap();
    (wait + ms(1)).as_secs()
}

#[test]
fn waits_in_a_row_keep_the_rate_on_the_real_clock() {
    let start = Instant::now();
    let limiter = Limiter::new(quota("100/s burst 1")).unwrap();
    assert!((0..10).all(|_| limiter.acquire_blocking(1).is_ok()));
    // Less the drift that the CPU's counter may have.
    assert!(start.elapsed() >= ms(90) * 999 / 1_000);
}

#[test]
fn what_cannot_be_met_fails_at_once() {
    let ((limiter, _), (keys, _)) = (drained("10/s queue 5"), keyed::<u8>("10/s queue 5"));
    keys.try_acquire(&0, 10).unwrap();
    for (cost, max_wait, reason) in [
        (11, secs(9), Reason::NeverFits),
        (6, secs(9), Reason::QueueFull),
        (5, ms(499), Reason::WaitTooLong),
    ] {
        let denied = limiter.acquire_blocking_within(cost, max_wait).unwrap_err();
        assert_eq!(denied.reason(), reason);
        assert_eq!(
            keys.acquire_blocking_within(&0, cost, max_wait),
            Err(denied)
        );
    }
    assert!(limiter.acquire_blocking(0).is_ok());
}

#[test]
fn advancing_a_mock_clock_releases_threads_in_order() {
    let (limiter, clock) = drained("1/s burst 3");
    thread::scope(|scope| {
        let large = scope.spawn(|| limiter.acquire_blocking(3).map(|_| clock.elapsed()));
        eventually(|| line_seconds(&limiter) == 4);
        let small = scope.spawn(|| limiter.acquire_blocking(1).map(|_| clock.elapsed()));
        eventually(|| line_seconds(&limiter) == 5);
        clock.advance(secs(3));
        assert_eq!(large.join().unwrap(), Ok(secs(3)));
        clock.advance(secs(1));
        assert_eq!(small.join().unwrap(), Ok(secs(4)));
    });
}

#[test]
fn many_threads_all_get_their_turn_within_the_bound() {
    for kind in kinds_and_a_pair() {
        let start = Instant::now();
        let limiter = KeyedLimiter::<u64>::new(quota(&format!("10/2ms {kind}"))).unwrap();
        let granted = sum_over_threads(8, |thread| {
            for call in 0..20 {
                limiter
                    .acquire_blocking(&(thread % 2), 1 + call % 4)
                    .unwrap();
            }
            if thread == 0 {
                limiter.sweep();
            }
            50
        });
        assert_eq!(granted, 400);
        assert!(start.elapsed() >= ms(37), "{kind}");
    }
}
