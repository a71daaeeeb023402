//! A limiter whose threads each draw tokens ahead.

use std::sync::{Barrier, mpsc};
use std::thread;

use penstock::{Limiter, MockClock, Reason};

use crate::{kinds_and_a_pair, ms, quota, secs, sum_over_threads};

fn striped(text: &str) -> (Limiter, MockClock) {
    let clock = MockClock::new();
    let builder = Limiter::builder(quota(text)).clock(clock.clone());
    (builder.striped().build().unwrap(), clock)
}

fn take(limiter: &Limiter, calls: u64) -> u64 {
    let granted = (0..calls).filter(|_| limiter.try_acquire(1).is_ok());
    granted.count() as u64
}

/// 100 of its 1,600 tokens are spent, and this thread's stripe holds some of the rest.
fn with_tokens_in_a_stripe(extras: &str) -> (Limiter, MockClock) {
    let (limiter, clock) = striped(&format!("1600/h {extras}"));
    assert_eq!(take(&limiter, 100), 100);
    (limiter, clock)
}

#[test]
fn racing_threads_get_exactly_the_burst() {
    for kind in kinds_and_a_pair() {
        let (limiter, _) = striped(&format!("20000/h {kind}"));
        let granted = sum_over_threads(4, |_| take(&limiter, 6_000));
        assert_eq!(granted, 20_000, "{kind}");
    }
}

#[test]
fn no_call_is_denied_while_others_draw_the_last_tokens() {
    for _ in 0..20 {
        let (limiter, _) = striped("4000/h");
        assert_eq!(sum_over_threads(4, |_| take(&limiter, 1_000)), 4_000);
    }
}

#[test]
fn tokens_are_taken_back_from_idle_and_ended_threads() {
    let ((limiter, _), pause) = (striped("1600/h"), Barrier::new(2));
    thread::scope(|scope| {
        assert_eq!(scope.spawn(|| take(&limiter, 100)).join().unwrap(), 100);
        let idle = scope.spawn(|| {
            let before = take(&limiter, 100);
            pause.wait();
            pause.wait();
            (before, take(&limiter, 1))
        });
        pause.wait();
        let rest = limiter.try_acquire(1_400);
        pause.wait();
        assert!(rest.is_ok());
        assert_eq!(idle.join().unwrap(), (100, 0));
    });
}

#[test]
fn a_moment_passes_the_burst_by_a_sixteenth_at_most_and_the_total_never() {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        let ((limiter, clock), mut total) = (striped(&format!("1600/s {kind}")), 0);
        for round in 1..=5 {
            total += take(&limiter, 200);
            clock.advance(secs(2));
            let at_once = take(&limiter, 2_000);
            assert!((1_600..=1_700).contains(&at_once), "{kind}: {at_once}");
            total += at_once;
            assert!(total <= 1_600 * (1 + 4 * round - 2), "{kind}: {total}");
            clock.advance(secs(2));
        }
    }
}

#[test]
fn looks_and_adjustments_count_the_tokens_in_stripes() {
    type Adjustment = fn(&Limiter);
    let adjustments: [(Adjustment, u64); 7] = [
        (|limiter| assert_eq!(limiter.available(), 1_500), 1_500),
        (|limiter| assert_eq!(limiter.take_up_to(9_999), 1_500), 0),
        (|limiter| limiter.charge(1_500).unwrap(), 0),
        (|limiter| limiter.refund(30), 1_530),
        (|limiter| limiter.refund(500), 1_600),
        (Limiter::reset, 1_600),
        (|limiter| _ = limiter.lease(1).try_acquire(1_500), 0),
    ];
    for (index, (adjust, left)) in adjustments.into_iter().enumerate() {
        let (limiter, _) = with_tokens_in_a_stripe("");
        adjust(&limiter);
        assert_eq!(take(&limiter, 2_000), left, "{index}");
    }
}

#[test]
fn a_new_quota_reaches_the_tokens_in_stripes() {
    for (new, left) in [("110/h", 10), ("0/s", 0), ("1700/day log", 1_600)] {
        let (limiter, _) = with_tokens_in_a_stripe("");
        limiter.set_quota(quota(new)).unwrap();
        assert_eq!(take(&limiter, 2_000), left, "{new}");
    }
}

#[test]
fn a_block_stops_the_stripes_and_keeps_their_tokens() {
    let (limiter, clock) = with_tokens_in_a_stripe("fixed");
    limiter.block(secs(5)).unwrap();
    let denied = limiter.try_acquire(1).unwrap_err();
    assert_eq!(denied.reason(), Reason::Blocked);
    clock.advance(secs(5));
    assert_eq!(take(&limiter, 2_000), 1_500);
}

#[test]
fn a_quotas_block_starts_only_when_the_stripes_are_empty_too() {
    let (limiter, _) = with_tokens_in_a_stripe("block 1day");
    limiter.try_acquire(1_500).unwrap();
    let denied = limiter.try_acquire(1).unwrap_err();
    assert_eq!(denied.reason(), Reason::Blocked);
    assert_eq!(denied.retry_after(), Some(secs(86_400)));
}

#[test]
fn a_wait_counts_the_tokens_in_stripes_and_keeps_them_from_others() {
    let (limiter, _) = with_tokens_in_a_stripe("");
    assert!(limiter.acquire_blocking_within(1_500, ms(0)).is_ok());

    let ((limiter, clock), (done, result)) = (with_tokens_in_a_stripe("fixed"), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| done.send(limiter.acquire_blocking(1_600)));
        crate::eventually(|| limiter.available() == 0);
        let taken = take(&limiter, 10);
        clock.advance(secs(3_600));
        assert!(result.recv().unwrap().is_ok() && taken == 0);
    });
}
