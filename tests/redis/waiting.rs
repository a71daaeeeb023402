//! Waiting, with one line for the whole fleet.

use std::time::Duration;

use futures_util::future::join_all;
use penstock::{Limiter, MockClock, Reason, RedisLimiter};
use tokio::time::{Instant, sleep, timeout};

use crate::injected::{advance, paused};
use crate::{decision, denial, passes};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The millisecond at which a wait ends, counted from `start`.
async fn ends(limiter: &RedisLimiter, cost: u64, start: Instant) -> Result<u128, Reason> {
    let decision = decision(limiter.acquire("a", cost).await);
    decision
        .map(|_| start.elapsed().as_millis())
        .map_err(|d| d.reason())
}

#[tokio::test(start_paused = true)]
async fn waiters_on_many_servers_share_one_pace_and_one_queue() {
    for (quota, times) in [
        ("10/s leaky queue 3", &[0, 100, 200, 300][..]),
        ("10/s burst 3 queue 1", &[0, 0, 0, 100]),
        ("2/s fixed", &[0, 0, 1_000, 1_000, 2_000, 2_000]),
        ("2/s log queue 3", &[0, 0, 1_000, 1_000, 2_000]),
        ("2/s sliding queue 2", &[0, 0, 1_500, 2_000]),
        // The spacing holds after a wait that the other limit caused.
        (
            "10/s leaky and 3/s fixed",
            &[0, 100, 200, 1_000, 1_100, 1_200],
        ),
    ] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let fleet = [(); 6].map(|()| redis.limiter(quota));
        let mut results = join_all(fleet.iter().map(|server| ends(server, 1, start))).await;
        results.sort_by_key(|result| result.unwrap_or(u128::MAX));
        let mut expected: Vec<_> = times.iter().copied().map(Ok).collect();
        expected.resize(6, Err(Reason::QueueFull));
        assert_eq!(results, expected, "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_wait_is_not_starved() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let (limiter, other) = (redis.limiter("10/s"), redis.limiter("10/s"));
    limiter.try_acquire("a", 10).await.unwrap();
    assert_eq!(ends(&limiter, 11, start).await, Err(Reason::NeverFits));
    let small = async {
        sleep(ms(500)).await;
        assert_eq!(
            denial(other.try_acquire("a", 1).await).retry_after(),
            Some(ms(600))
        );
        assert_eq!(other.available("a").await, Ok(0));
        ends(&other, 1, start).await
    };
    assert_eq!(
        tokio::join!(ends(&limiter, 10, start), small),
        (Ok(1_000), Ok(1_100))
    );
}

#[tokio::test(start_paused = true)]
async fn the_last_in_line_gives_its_place_back() {
    for quota in ["1/s", "1/s queue 1", "1/s fixed", "1/s log queue 1"] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let limiter = redis.limiter(quota);
        assert_eq!(passes(&limiter, "a", 1).await, 1);
        assert!(timeout(ms(200), limiter.acquire("a", 1)).await.is_err());
        sleep(ms(100)).await;
        assert_eq!(passes(&limiter, "a", 1).await, 0, "{quota}");
        assert_eq!(ends(&limiter, 1, start).await, Ok(1_000), "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_place_in_mid_line_goes_to_the_next_caller_once() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let limiter = redis.limiter("1/s");
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let later = async |millis| {
        sleep(ms(millis)).await;
        ends(&limiter, 1, start).await
    };
    let cancelled = timeout(ms(200), limiter.acquire("a", 1));
    let (_, second, third, fourth) = tokio::join!(cancelled, later(100), later(300), later(400));
    assert_eq!([second, third, fourth], [Ok(2_000), Ok(1_000), Ok(3_000)]);
}

#[tokio::test(start_paused = true)]
async fn a_line_that_all_have_left_cost_nothing() {
    for quota in ["10/s", "10/s fixed", "10/s sliding", "10/s log and 100/day"] {
        let (_server, redis) = paused();
        let limiter = redis.limiter(quota);
        limiter.try_acquire("a", 6).await.unwrap();
        let waits = join_all((0..200).map(|_| limiter.acquire("a", 5)));
        assert!(timeout(ms(20), waits).await.is_err());
        sleep(ms(1)).await;
        assert_eq!(limiter.available("a").await, Ok(4), "{quota}");
    }
}

/// Far more callers than the quota serves, most of whom give up.
#[tokio::test(start_paused = true)]
async fn impatient_callers_get_the_rate_and_no_more() {
    for (quota, costs, per_second) in [
        ("10/s leaky", 1, 10),
        ("10/s burst 3", 3, 10),
        ("4/s log queue 9", 2, 4),
        ("2/s sliding", 1, 1),
        ("10/s leaky and 3/s fixed", 1, 3),
    ] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let (limiter, rng) = (&redis.limiter(quota), &mut fastrand::Rng::with_seed(2));
        let callers = (0..600).map(|caller| {
            let (cost, patience) = (rng.u64(1..=costs), rng.u64(50..150) * 10 + 5);
            async move {
                sleep(ms(caller * 50)).await;
                let end = timeout(ms(patience), ends(limiter, cost, start)).await;
                Some((end.ok()?.ok()? as u64, cost))
            }
        });
        let mut grants: Vec<_> = join_all(callers).await.into_iter().flatten().collect();
        grants.sort();

        let clock = MockClock::new();
        let judge = Limiter::builder(quota.parse().unwrap()).clock(clock.clone());
        let judge = judge.build().unwrap();
        for &(millis, cost) in &grants {
            clock.set(ms(millis));
            assert!(judge.try_acquire(cost).is_ok(), "{quota} at {millis} ms");
        }
        let total: u64 = grants.iter().map(|grant| grant.1).sum();
        let share = total as f64 / f64::from(30 * per_second);
        assert!(share > 0.85, "{quota}: {share}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_charge_or_a_new_quota_delays_those_who_come_later() {
    for (tokens, quota, end) in [(2, "1/s", 4_000), (0, "1/2s", 4_000)] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let limiter = redis.limiter("1/s");
        assert_eq!(passes(&limiter, "a", 1).await, 1);
        let cancelled = timeout(ms(200), limiter.acquire("a", 1));
        let kept = async {
            sleep(ms(100)).await;
            ends(&limiter, 1, start).await
        };
        let late = async {
            sleep(ms(300)).await;
            let other = redis.limiter(quota);
            other.charge("a", tokens).await.unwrap();
            ends(&other, 1, start).await
        };
        let (_, kept, late) = tokio::join!(cancelled, kept, late);
        assert_eq!((kept, late), (Ok(2_000), Ok(end)), "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_wait_takes_nothing_and_says_when_to_retry() {
    let ((server, redis), start) = (paused(), Instant::now());
    let limiter = redis.limiter("1/s queue 1");
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let denied = denial(limiter.acquire_within("a", 1, ms(999)).await);
    assert_eq!(
        (denied.reason(), denied.retry_after()),
        (Reason::WaitTooLong, Some(ms(1_000)))
    );
    let flood = async {
        sleep(ms(1)).await;
        advance(249).await;
        let before = server.scripts();
        for _ in 0..100 {
            let denied = denial(limiter.acquire("a", 1).await);
            assert_eq!(
                (denied.reason(), denied.retry_after()),
                (Reason::QueueFull, Some(ms(750)))
            );
        }
        assert_eq!(server.scripts(), before + 1);
    };
    assert_eq!(tokio::join!(ends(&limiter, 1, start), flood).0, Ok(1_000));
}

#[tokio::test]
async fn ten_thousand_waiters_keep_the_rate() {
    let server = crate::server::Server::start();
    let limiter = crate::builder("10000/s burst 1")
        .url(&server.url())
        .unwrap();
    let start = Instant::now();
    let ends = join_all((0..10_000).map(|_| ends(&limiter, 1, start))).await;
    let mut ends: Vec<_> = ends.into_iter().map(Result::unwrap).collect();
    ends.sort();
    assert!((0..).zip(ends).all(|(index, end)| end + 1 >= index / 10));
}

#[tokio::test(start_paused = true)]
async fn more_waiters_than_may_be_pending_can_leave_at_once() {
    let (_server, redis) = paused();
    let limiter = crate::builder("1/s").max_pending(2);
    let limiter = limiter.connection(redis).unwrap();
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let waits = (0..20).map(async |millis| {
        sleep(ms(millis)).await;
        limiter.acquire("a", 1).await.unwrap()
    });
    assert!(timeout(ms(100), join_all(waits)).await.is_err());
    sleep(ms(900)).await;
    assert_eq!(limiter.available("a").await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn a_wait_dropped_outside_the_runtime_gives_its_place_back() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let limiter = redis.limiter("1/s");
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let mut wait = Box::pin(limiter.acquire("a", 1));
    assert!(timeout(ms(100), &mut wait).await.is_err());
    std::thread::scope(|scope| scope.spawn(|| drop(wait)).join().unwrap());
    sleep(ms(1)).await;
    assert_eq!(ends(&limiter, 1, start).await, Ok(1_000));
}

#[tokio::test(start_paused = true)]
async fn waiters_get_what_a_change_took_over_as_the_new_quota_frees_it() {
    let ((_server, redis), start) = (paused(), Instant::now());
    redis.limiter("4/2s").try_acquire("a", 4).await.unwrap();
    let limiter = redis.limiter("4/2s log");
    let times = join_all([(); 5].map(|()| ends(&limiter, 1, start))).await;
    assert_eq!(times, [2_000, 2_000, 2_000, 2_000, 4_000].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_dropped_just_as_its_time_comes_is_not_charged() {
    // Its time comes at 1 s on Redis and at 1.05 s here. At 1.1 s it would hear that there is no block.
    for millis in [1_025, 1_075] {
        let (_server, redis) = paused();
        let limiter = redis.limiter("1/s and 100/day fixed");
        assert_eq!(passes(&limiter, "a", 1).await, 1);
        redis.delay(50);
        assert!(timeout(ms(millis), limiter.acquire("a", 1)).await.is_err());
        let standing = limiter.standing("a").await.unwrap();
        assert_eq!(standing.iter().last().unwrap().remaining(), 99, "{millis}");
    }
}
