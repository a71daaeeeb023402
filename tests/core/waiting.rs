//! The queue: order, cancelling, bounds, and changes while callers wait.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use penstock::{Reason, try_acquire_all};

use crate::blocking::line_seconds;
use crate::tasks::{Tasks, waiting_for};
use crate::{KINDS, capped, drained, eventually, keyed, lone, ms, quota, secs};

#[test]
fn a_bounded_queue_matches_nginx() {
    for (text, times) in [
        ("10/s leaky queue 3", [0, 100, 200, 300]),
        ("10/s burst 3 queue 1", [0, 0, 0, 100]),
    ] {
        let (limiter, clock) = lone(text);
        let mut tasks = waiting_for(&limiter, &clock, &[1; 6]);
        tasks.run_until(1_000);
        assert_eq!(
            tasks.grants(),
            Vec::from_iter(times.into_iter().enumerate())
        );
        for (time, denied) in [tasks.denial(4), tasks.denial(5)] {
            assert_eq!((time, denied.reason()), (0, Reason::QueueFull));
            assert!(denied.retry_after().unwrap().abs_diff(ms(100)).as_nanos() <= 2);
        }
    }
}

#[test]
fn every_algorithm_releases_its_waiters_when_they_are_due() {
    for (text, times) in [
        ("4/s", [750, 1_250, 1_500, 2_500]),
        ("4/s stepped burst 8", [1_000, 2_000, 2_000, 3_000]),
        ("4/s fixed", [1_000, 2_000, 2_000, 3_000]),
        ("4/s sliding", [1_750, 2_334, 2_667, 4_000]),
        ("4/s log", [1_000, 2_000, 2_000, 3_000]),
        ("4/s and 9/3s fixed", [750, 1_250, 3_000, 3_250]),
    ] {
        let (limiter, clock) = keyed::<String>(text);
        limiter.take_up_to("a", u64::MAX);
        let mut tasks = Tasks::new(&clock);
        for cost in [3, 2, 1, 4] {
            tasks.spawn(limiter.acquire("a", cost));
        }
        tasks.run_until(5_000);
        assert_eq!(
            tasks.grants(),
            Vec::from_iter(times.into_iter().enumerate()),
            "{text}"
        );
    }
}

#[test]
fn nothing_starves_a_large_waiter() {
    for small_ones_wait in [true, false] {
        let (limiter, clock) = drained("10/s");
        let mut tasks = waiting_for(&limiter, &clock, &[10]);
        for time in (100..1_000).step_by(100) {
            tasks.run_until(time);
            if small_ones_wait {
                tasks.spawn(limiter.acquire(1));
            }
            assert!(limiter.try_acquire(1).is_err() && limiter.lease(1).try_acquire(1).is_err());
            assert!(try_acquire_all(&[&limiter.claim(1)]).is_err());
            assert_eq!((limiter.available(), limiter.take_up_to(1)), (0, 0));
        }
        tasks.run_until(1_099);
        assert_eq!(tasks.grants(), [(0, 1_000)]);
    }
}

#[test]
fn one_keys_queue_never_delays_another_and_is_not_evicted() {
    let (limiter, clock) = keyed::<u8>("1/s");
    let mut tasks = Tasks::new(&clock);
    for key in [&0, &0, &0, &1, &1] {
        tasks.spawn(limiter.acquire(key, 1));
    }
    clock.advance(secs(10));
    limiter.sweep();
    assert_eq!(limiter.len(), 2);
    tasks.run_until(12_000);
    assert_eq!(
        tasks.grants(),
        [(0, 0), (3, 0), (4, 10_000), (1, 10_000), (2, 10_995)]
    );
    limiter.sweep();
    assert!(limiter.is_empty());
}

#[test]
fn a_cost_above_the_burst_fails_at_once() {
    let (limiter, clock) = drained("10/s");
    let (time, denied) = waiting_for(&limiter, &clock, &[1, 11]).denial(1);
    assert_eq!((time, denied.reason()), (0, Reason::NeverFits));
}

#[test]
fn a_cancelled_waiter_loses_no_token_and_frees_its_place() {
    for text in ["1/s", "1/s queue 1"] {
        let (limiter, clock) = drained(text);
        let mut tasks = waiting_for(&limiter, &clock, &[1]);
        tasks.run_until(200);
        tasks.cancel(0);
        tasks.run_until(300);
        tasks.spawn(limiter.acquire(1));
        tasks.run_until(3_000);
        assert_eq!(tasks.grants(), [(1, 1_000)]);
    }
}

#[test]
fn those_behind_a_cancelled_waiter_move_up() {
    for order in [[0, 2], [2, 0]] {
        let (limiter, clock) = drained("1/s");
        let mut tasks = waiting_for(&limiter, &clock, &[1, 1, 1]);
        order.into_iter().for_each(|task| tasks.cancel(task));
        tasks.run_until(3_000);
        assert_eq!(tasks.grants(), [(1, 1_000)]);
    }
    let (limiter, clock) = drained("100/s");
    let mut tasks = waiting_for(&limiter, &clock, &[100, 100]);
    tasks.cancel(0);
    tasks.spawn(limiter.acquire(100));
    tasks.run_until(3_000);
    assert_eq!(tasks.grants(), [(1, 1_000), (2, 2_000)]);
}

#[test]
fn a_waiter_that_is_woken_and_then_dropped_passes_its_turn_on() {
    let (limiter, clock) = drained("1/s");
    let mut tasks = waiting_for(&limiter, &clock, &[1, 1, 1]);
    clock.advance(secs(1));
    tasks.cancel(0);
    tasks.cancel(1);
    tasks.run();
    assert_eq!(tasks.grants(), [(2, 1_000)]);
}

#[test]
fn a_future_that_moves_to_another_task_wakes_that_one() {
    let (limiter, clock) = drained("1/s");
    let mut tasks = Tasks::new(&clock);
    for _ in 0..2 {
        let mut future = Box::pin(limiter.acquire(1));
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        tasks.spawn(future);
    }
    tasks.run_until(2_000);
    assert_eq!(tasks.grants(), [(0, 1_000), (1, 2_000)]);
}

#[test]
fn a_longest_wait_is_met_or_refused_at_once() {
    for (text, due) in [
        ("4/s", 1_500),
        ("4/s fixed", 2_000),
        ("4/s sliding", 2_667),
        ("4/s log", 2_000),
    ] {
        let (limiter, clock) = drained(text);
        let mut tasks = waiting_for(&limiter, &clock, &[3]);
        tasks.spawn(limiter.acquire_within(3, ms(due - 1)));
        tasks.spawn(limiter.acquire_within(3, ms(due)));
        tasks.spawn(limiter.acquire_within(1, Duration::MAX));
        tasks.run_until(4_000);
        let (time, denied) = tasks.denial(1);
        assert_eq!((time, denied.reason()), (0, Reason::WaitTooLong), "{text}");
        assert_eq!(
            (tasks.grants()[1], tasks.grants().len()),
            ((2, due), 3),
            "{text}"
        );
    }
}

#[test]
fn the_wait_behind_a_long_line_is_exact_and_soon_so_again_after_a_cancel() {
    // Each window serves one waiter and wastes four tokens.
    let (limiter, clock) = drained("10/s fixed");
    let mut tasks = waiting_for(&limiter, &clock, &[6; 500]);
    let wait = || limiter.try_acquire(6).unwrap_err().retry_after().unwrap();
    assert_eq!(wait(), secs(501));
    tasks.run_until(100_000);
    assert_eq!(wait(), secs(401));
    let refused = limiter.acquire_blocking_within(6, secs(400)).unwrap_err();
    assert_eq!(refused.reason(), Reason::WaitTooLong);

    for (cancelled, exact) in [(300, 400), (301, 399)] {
        tasks.cancel(cancelled);
        let waits: Vec<_> = (0..=400 / 64).map(|_| wait()).collect();
        assert!(waits.is_sorted(), "{waits:?}");
        assert_eq!(waits.last(), Some(&secs(exact)));
    }
    limiter.refund(10);
    assert!((0..8).any(|_| wait() == secs(398)));
}

#[test]
fn a_charge_ends_the_waits_that_it_makes_too_long() {
    let (limiter, clock) = drained("1/s");
    let mut tasks = waiting_for(&limiter, &clock, &[1]);
    tasks.spawn(limiter.acquire_within(1, secs(2)));
    limiter.charge(5).unwrap();
    tasks.run_until(7_000);
    let (time, denied) = tasks.denial(1);
    assert!(time <= 2_005 && denied.reason() == Reason::WaitTooLong);
    assert_eq!(tasks.grants(), [(0, 6_000)]);
}

#[test]
fn waiters_react_to_a_refund_a_reset_and_a_new_quota() {
    for kind in KINDS {
        let (limiter, clock) = drained(&format!("4/h {kind}"));
        let mut tasks = waiting_for(&limiter, &clock, &[1, 1, 4, 4, 4, 1]);
        limiter.refund(2);
        tasks.run_until(1);
        limiter.reset();
        tasks.run_until(2);
        limiter.set_quota(quota(&format!("8/h {kind}"))).unwrap();
        tasks.run_until(3);
        limiter.set_quota(quota(&format!("3/10ms {kind}"))).unwrap();
        tasks.run_until(30);
        assert_eq!(
            tasks.grants()[..4],
            [(0, 0), (1, 0), (2, 1), (3, 2)],
            "{kind}"
        );
        let (time, denied) = tasks.denial(4);
        assert_eq!((time, denied.reason()), (3, Reason::NeverFits));
        assert_eq!(tasks.grants()[4].0, 5);
    }
}

#[test]
fn a_keys_waiters_react_to_its_quota_and_to_the_common_one() {
    let (limiter, clock) = keyed::<u8>("1/h");
    let mut tasks = Tasks::new(&clock);
    for key in [&0, &1, &0, &1, &0] {
        tasks.spawn(limiter.acquire(key, 1));
    }
    limiter.set_key_quota(&0, quota("1/100ms")).unwrap();
    limiter.set_quota(quota("1/50ms")).unwrap();
    tasks.run_until(100);
    limiter.remove_key_quota(&0).unwrap();
    tasks.run_until(500);
    assert_eq!(tasks.grants()[2..], [(3, 50), (2, 100), (4, 150)]);
}

#[test]
fn keys_with_waiters_outlast_the_cap_and_keep_their_own_lines() {
    let (limiter, clock) = capped::<u8>("1/s", 1);
    limiter.try_acquire(&0, 1).unwrap();
    let mut tasks = Tasks::new(&clock);
    for key in [&0, &0, &1, &1] {
        tasks.spawn(limiter.acquire(key, 1));
    }
    assert_eq!((limiter.len(), limiter.stats().displaced), (2, 0));
    tasks.run_until(9_000);
    let mut grants = tasks.grants().to_vec();
    grants.sort();
    assert_eq!(grants, [(0, 1_000), (1, 2_000), (2, 0), (3, 1_000)]);
    limiter.sweep();
    (0..9).for_each(|key| _ = limiter.try_acquire(&key, 1));
    assert!(limiter.len() <= 1);
}

#[test]
fn threads_and_tasks_share_one_queue() {
    let (limiter, clock) = drained("1/s");
    let mut tasks = waiting_for(&limiter, &clock, &[1]);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| limiter.acquire_blocking(1).map(|_| clock.elapsed()));
        eventually(|| line_seconds(&limiter) == 3);
        tasks.spawn(limiter.acquire(1));
        tasks.run_until(2_000);
        assert_eq!(thread.join().unwrap(), Ok(secs(2)));
    });
    tasks.run_until(4_000);
    assert_eq!(tasks.grants(), [(0, 1_000), (1, 3_000)]);
}

#[test]
fn a_long_queue_on_a_sliding_counter_refuses_no_wait_that_it_can_meet() {
    let (limiter, clock) = drained("50/s sliding");
    let mut tasks = waiting_for(&limiter, &clock, &[1; 109]);
    let forecast = limiter.try_acquire(1).unwrap_err().retry_after().unwrap();
    tasks.spawn(limiter.acquire(1));
    tasks.run_until(4_000);
    let took = ms(tasks.grants()[109].1);
    assert!(
        forecast <= took && took <= forecast + ms(100),
        "{forecast:?} {took:?}"
    );
}

#[test]
fn a_waker_may_call_the_limiter() {
    struct Calls(
        Arc<penstock::KeyedLimiter<u8>>,
        std::sync::mpsc::Sender<u64>,
    );
    impl std::task::Wake for Calls {
        fn wake(self: Arc<Self>) {
            self.0.set_key_quota(&9, self.0.quota()).unwrap();
            self.1.send(self.0.available(&0)).unwrap();
        }
    }
    let ((limiter, clock), (sender, wakes)) = (keyed::<u8>("1/s"), std::sync::mpsc::channel());
    let limiter = Arc::new(limiter);
    let waker = Waker::from(Arc::new(Calls(limiter.clone(), sender)));
    let changes: [&dyn Fn(); 4] = [
        &|| limiter.refund(&0, 1),
        &|| limiter.set_quota(quota("1/2s")).unwrap(),
        &|| limiter.set_key_quota(&0, quota("1/3s")).unwrap(),
        &|| clock.advance(secs(9)),
    ];
    for change in changes {
        limiter.take_up_to(&0, 1);
        let mut future = Box::pin(limiter.acquire(&0, 1));
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        change();
        assert_eq!(Vec::from_iter(wakes.try_iter()), [0]);
    }
}
