//! Waiting on timers that fire late, and on tokio's.

use std::sync::Arc;

use tokio::time::{Instant, timeout};

use crate::tasks::{Tasks, on_tokio, waiting_for};
use crate::{drained, ms, quota, secs};

#[test]
fn a_stall_is_followed_by_no_more_than_the_slack() {
    for (text, at_once) in [("1000/s leaky", 6), ("1/ms log", 1)] {
        let (limiter, clock) = drained(text);
        let mut tasks = waiting_for(&limiter, &clock, &[1; 100]);
        clock.advance(secs(1));
        tasks.run();
        assert_eq!(tasks.grants().len(), at_once, "{text}");
        tasks.run_until(1_010);
        assert_eq!(tasks.grants().len(), at_once + 10, "{text}");
    }
}

#[test]
fn a_late_timer_does_not_lower_the_rate() {
    for waiters in [1, 100] {
        let (limiter, clock) = drained("10000/s burst 1");
        let (limiter, mut tasks) = (&limiter, Tasks::new(&clock));
        for _ in 0..waiters {
            tasks.spawn(async move {
                for _ in 1..1_000 / waiters {
                    limiter.acquire(1).await?;
                }
                limiter.acquire(1).await
            });
        }
        tasks.run_until(200);
        assert_eq!(tasks.grants().last().unwrap().1, 100);
    }
}

#[test]
fn a_call_that_does_not_wait_gets_no_slack() {
    let (limiter, clock) = drained("1000/s burst 1");
    waiting_for(&limiter, &clock, &[1]).run_until(1);
    clock.advance(ms(4));
    assert_eq!(
        (0..10).filter(|_| limiter.try_acquire(1).is_ok()).count(),
        1
    );
}

#[test]
fn calls_that_take_nothing_do_not_slow_the_line() {
    let (limiter, clock) = drained("10000/s burst 1");
    let mut tasks = waiting_for(&limiter, &clock, &[1; 100]);
    for _ in 0..10 {
        clock.advance(ms(1));
        assert!(limiter.try_acquire(0).is_ok() && limiter.try_acquire(1).is_err());
        assert_eq!((limiter.available(), limiter.take_up_to(1)), (0, 0));
        tasks.run();
    }
    assert_eq!(tasks.grants().len(), 100);
}

#[test]
fn each_waiter_is_polled_a_few_times_however_many_there_are() {
    let (limiter, clock) = drained("1000/s burst 1");
    let mut tasks = waiting_for(&limiter, &clock, &[1; 1_000]);
    tasks.run_until(1_000);
    assert_eq!(tasks.grants().len(), 1_000);
    assert!(tasks.polls <= 3_000, "{}", tasks.polls);
}

#[tokio::test(start_paused = true)]
async fn a_limiter_can_follow_tokios_paused_clock() {
    for text in ["1/h", "1/h fixed", "1/h log"] {
        let (limiter, start) = (on_tokio(text), Instant::now());
        for hour in 0..3 {
            limiter.acquire(1).await.unwrap();
            assert_eq!(start.elapsed().as_secs(), hour * 3_600, "{text}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn overload_with_time_outs_keeps_the_rate() {
    let (limiter, start) = (on_tokio("100/s burst 1"), Instant::now());
    let client = |patience| {
        let limiter = limiter.clone();
        tokio::spawn(async move {
            let mut granted = 0;
            while start.elapsed() < secs(5) {
                let result = timeout(ms(patience), limiter.acquire(1)).await;
                granted += u32::from(result.is_ok() && start.elapsed() <= secs(5));
            }
            granted
        })
    };
    let mut granted = 0;
    for client in Vec::from_iter((7..57).map(client)) {
        granted += client.await.unwrap();
    }
    assert_eq!(granted, 501);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn real_tasks_that_cancel_at_random_all_end_within_the_bound() {
    let start = std::time::Instant::now();
    let limiter = Arc::new(penstock::KeyedLimiter::<u64>::new(quota("10000/s burst 5")).unwrap());
    let client = |seed| {
        let (limiter, mut rng) = (limiter.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(async move {
            for _ in 0..20 {
                if rng.bool()
                    && timeout(ms(rng.u64(..3)), limiter.acquire(&0, 2))
                        .await
                        .is_ok()
                {
                    continue;
                }
                limiter.acquire(&0, 2).await.unwrap();
            }
        })
    };
    for client in Vec::from_iter((0..50).map(client)) {
        timeout(secs(60), client).await.unwrap().unwrap();
    }
    assert!(start.elapsed() >= ms(199));
}
