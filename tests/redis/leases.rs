//! Leased limiters, on a paused clock.

use std::time::Duration;

use penstock::{Reason, RedisLimiter};
use tokio::time::sleep;

use crate::injected::{advance, paused};
use crate::server::Server;
use crate::simulation::Fleet;
use crate::suite::quota;
use crate::{builder, denial, passes, seconds};

/// Calls until the limiter holds tokens for the key, and gives the grants.
async fn warm(limiter: &RedisLimiter) -> u64 {
    let passed = passes(limiter, "a", 500).await;
    sleep(Duration::from_millis(1)).await;
    passed as u64
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_gets_exactly_its_tokens_in_few_calls() {
    for kind in ["", "stepped", "fixed", "sliding", "and 99999/h"] {
        let (server, redis) = paused();
        let limiter = redis.leased(&format!("20000/day {kind}"));
        assert_eq!(passes(&limiter, "a", 20_000).await, 20_000, "{kind}");
        assert_eq!(passes(&limiter, "a", 100).await, 0, "{kind}");
        assert!(server.scripts() < 400, "{kind}: {}", server.scripts());
    }
}

#[tokio::test(start_paused = true)]
async fn mixed_costs_and_unleased_servers_share_the_key_exactly() {
    let ((_server, redis), rng) = (paused(), &mut fastrand::Rng::with_seed(6));
    let servers = [
        redis.leased("50000/day fixed"),
        redis.leased("50000/day fixed"),
        redis.limiter("50000/day fixed"),
    ];
    let mut granted = 0;
    for _ in 0..6_000 {
        let cost = [1, 1, 1, 2, 7, 60][rng.usize(..6)];
        granted += servers[rng.usize(..3)]
            .try_acquire("a", cost)
            .await
            .map_or(0, |_| cost);
        sleep(Duration::from_millis(rng.u64(..20) / 19)).await;
    }
    sleep(seconds(1)).await;
    assert_eq!(granted + servers[2].available("a").await.unwrap(), 50_000);
    assert!(granted > 49_900, "{granted}");
}

#[tokio::test(start_paused = true)]
async fn logs_small_quotas_and_quiet_keys_go_call_by_call() {
    for (text, pause) in [
        ("1000/day log", 0),
        ("63/day", 0),
        ("1000/s leaky", 1),
        ("9999/day", 200),
    ] {
        let (server, redis) = paused();
        let limiter = redis.leased(text);
        limiter.available("connect").await.unwrap();
        let before = server.scripts();
        for _ in 0..50 {
            limiter.try_acquire("a", 1).await.unwrap();
            advance(pause).await;
        }
        assert_eq!(server.scripts() - before, 50, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_drawn_in_one_window_is_not_spent_in_the_next() {
    let (_server, redis) = paused();
    let limiter = redis.leased("5000/s fixed");
    advance(900).await;
    warm(&limiter).await;
    advance(99).await;
    assert_eq!(passes(&limiter, "a", 6_000).await, 5_000);
}

#[tokio::test(start_paused = true)]
async fn unused_tokens_go_back_and_the_lease_ends() {
    let (server, redis) = paused();
    let (limiter, other) = (
        redis.leased("10000/day fixed"),
        redis.limiter("10000/day fixed"),
    );
    let left = 10_000 - warm(&limiter).await;
    let held = left - other.available("a").await.unwrap();
    assert!((1..=10_000 / 8).contains(&held), "{held}");
    assert_eq!(limiter.available("a").await, Ok(left));
    assert_eq!(
        limiter.try_acquire("a", 1).await.unwrap().remaining(),
        left - 1
    );
    sleep(seconds(1)).await;
    assert_eq!(other.available("a").await, Ok(left - 1));

    sleep(seconds(2)).await;
    let before = server.scripts();
    passes(&limiter, "a", 5).await;
    assert_eq!(server.scripts() - before, 5);
    let left = left - 6 - warm(&limiter).await;
    limiter.return_leases().await.unwrap();
    assert_eq!(other.available("a").await, Ok(left));
}

#[tokio::test(start_paused = true)]
async fn a_change_shows_here_at_once_and_elsewhere_within_a_second() {
    let (_server, redis) = paused();
    let [here, elsewhere] = [(); 2].map(|()| redis.leased("100000/day fixed"));
    warm(&here).await;
    warm(&elsewhere).await;
    here.block("a", seconds(60)).await.unwrap();
    assert_eq!(
        denial(here.try_acquire("a", 1).await).reason(),
        Reason::Blocked
    );
    assert_eq!(passes(&elsewhere, "a", 1).await, 1);
    advance(900).await;
    assert_eq!(
        denial(elsewhere.try_acquire("a", 1).await).reason(),
        Reason::Blocked
    );

    here.reset("a").await.unwrap();
    assert_eq!(warm(&here).await, 500);
    sleep(seconds(1)).await;
    assert_eq!(warm(&elsewhere).await, 500);
    assert_eq!(warm(&here).await, 500);
    here.set_key_quota("a", quota("10/day fixed"))
        .await
        .unwrap();
    elsewhere.set_quota(quota("10/day fixed")).unwrap();
    for limiter in [here, elsewhere] {
        assert_eq!(passes(&limiter, "a", 1).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn plans_receipts_and_waits_work_on_a_lease() {
    let (server, redis) = paused();
    let (limiter, plan) = (redis.leased("10000/day fixed"), quota("20000/day fixed"));
    for _ in 0..1_000 {
        limiter.try_acquire_with("a", 1, &plan).await.unwrap();
        limiter.acquire("b", 1).await.unwrap();
    }
    assert!(server.scripts() < 100, "{}", server.scripts());
    let receipt = limiter.try_acquire_refundable("b", 5).await.unwrap();
    limiter.refund_grant("b", receipt, 3).await.unwrap();
    assert_eq!(limiter.take_up_to("b", 99_999).await, Ok(8_998));
    // What was drawn under the plan is not spent under the limiter's quota.
    assert_eq!(passes(&limiter, "a", 10_000).await, 9_000);
}

#[test]
fn a_runtime_that_ends_waits_for_the_tokens_to_go_back() {
    let server = Server::start();
    let build = || {
        builder("100000/3650day")
            .leased()
            .url(&server.url())
            .unwrap()
    };
    for (runs, dropped_inside) in [(1, true), (2, false)] {
        let (runtime, limiter) = (crate::runtimes::runtime(), build());
        runtime.block_on(async {
            passes(&limiter, "a", 1_000).await;
            // No draw is under way after this.
            limiter.available("a").await.unwrap();
            limiter.available("a").await.unwrap();
        });
        if dropped_inside {
            runtime.block_on(async move { drop(limiter) });
        } else {
            drop(limiter);
        }
        drop(runtime);
        let left = crate::runtimes::runtime().block_on(build().available("a"));
        assert_eq!(left, Ok(100_000 - runs * 1_000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fleet_gets_its_quota_and_a_busy_server_starves_no_quiet_one() {
    let server = Server::start();
    let (servers, quota) = (8, "20000/s");
    let fleet = |demand| Fleet {
        servers,
        quota,
        demand,
        skew: 0.9,
        warm_up: 1_000,
        length: 3_000,
    };
    let over = fleet(40_000).simulate(&server).await;
    assert!((0.97..=1.0).contains(&over.share_of_bound), "{over:?}");
    assert!(
        over.share_granted_to_the_rest > 0.95 && over.share_that_waited < 0.001,
        "{over:?}"
    );
    let under = fleet(10_000).simulate(&server).await;
    assert!(
        under.share_granted == 1.0 && under.share_that_waited < 0.001,
        "{under:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_busy_server_leaves_tokens_for_one_that_holds_none() {
    let (_server, redis) = paused();
    let (busy, quiet) = (redis.leased("2000/s"), redis.limiter("2000/s"));
    let mut denied = 0;
    for millis in 1..=3_000 {
        denied += 6 - passes(&busy, "a", 6).await;
        sleep(Duration::from_millis(1)).await;
        if millis > 1_000 && millis % 97 == 0 {
            assert!(quiet.try_acquire("a", 20).await.is_ok(), "at {millis} ms");
        }
    }
    assert!(denied > 9_000, "{denied}");
}

/// Four leased limiters that have made 600 calls in turn, and hold tokens for more.
async fn four_that_hold(redis: &crate::injected::Injected, text: &str) -> [RedisLimiter; 4] {
    let limiters = [(); 4].map(|()| redis.leased(text));
    for limiter in limiters.iter().cycle().take(600) {
        limiter.try_acquire("a", 1).await.unwrap();
    }
    limiters
}

#[tokio::test(start_paused = true)]
async fn tokens_that_others_hold_start_no_block_and_are_soon_retried() {
    for (text, last) in [
        ("1000/day fixed block 1h", Reason::Blocked),
        ("1000/day fixed", Reason::Exhausted),
        ("1000/day", Reason::Exhausted),
    ] {
        let (_server, redis) = paused();
        let (limiters, mut granted) = (four_that_hold(&redis, text).await, 600);
        let (mut retries, start) = (0, tokio::time::Instant::now());
        let denied = loop {
            match crate::decision(limiters[0].try_acquire("a", 1).await) {
                Ok(_) => granted += 1,
                Err(denied) if denied.retry_after() > Some(seconds(2)) => break denied,
                Err(denied) => {
                    retries += 1;
                    sleep(denied.retry_after().unwrap()).await;
                }
            }
        };
        assert_eq!((granted, denied.reason()), (1_000, last), "{text}");
        assert!(retries > 0 && start.elapsed() < seconds(3), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_not_booked_past_the_tokens_that_others_hold() {
    let ((_server, redis), start) = (paused(), tokio::time::Instant::now());
    let (_holders, other) = (
        four_that_hold(&redis, "1000/day fixed").await,
        redis.limiter("1000/day fixed"),
    );
    assert!(other.available("a").await.unwrap() < 400);
    other.acquire("a", 400).await.unwrap();
    assert!(start.elapsed() < seconds(2));
    other.acquire("a", 1).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 86_400);
}
