//! How little reaches Redis: merged calls and repeated denials.

use std::time::Duration;

use futures_util::future::join_all;
use penstock::{KeyedLimiter, MockClock, Reason};

use crate::injected::{advance, paused};
use crate::server::Server;
use crate::suite::quota;
use crate::{builder, decision, denial, passes};

#[tokio::test]
async fn concurrent_calls_share_a_few_scripts() {
    let server = Server::start();
    let limiter = builder("500/day").url(&server.url()).unwrap();
    limiter.available("warm").await.unwrap();
    for (keys, passed) in [(1, 500), (640, 639)] {
        let before = server.scripts();
        let calls = (0..640).map(|call| limiter.try_acquire((call % keys).to_string(), 1));
        let results = join_all(calls).await.into_iter().map(decision);
        assert_eq!(results.filter(Result::is_ok).count(), passed);
        assert!(server.scripts() - before <= 32);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_decides_as_single_calls_do() {
    let (server, redis) = paused();
    let rng = &mut fastrand::Rng::with_seed(1);
    for text in [
        "20/s",
        "20/s fixed",
        "20/s sliding",
        "20/s log",
        "20/s and 50/min log",
    ] {
        server.run("FLUSHALL");
        let limiter = builder(text).remember_denials(Duration::ZERO);
        let (limiter, clock) = (limiter.connection(redis.clone()).unwrap(), MockClock::new());
        let local = KeyedLimiter::<u8>::builder(quota(text)).clock(clock.clone());
        let local = local.build().unwrap();
        limiter.available("connect").await.unwrap();
        for _ in 0..20 {
            let calls: Vec<_> = (0..30)
                .map(|_| (rng.u8(..3), [0, 1, 1, 1, 3, 21][rng.usize(..6)]))
                .collect();
            let results = join_all(
                calls
                    .iter()
                    .map(|&(key, cost)| limiter.try_acquire([key], cost)),
            );
            for (result, (key, cost)) in results.await.into_iter().zip(&calls) {
                let [ours, theirs] = [decision(result), local.try_acquire(key, *cost)].map(|d| {
                    d.map(|g| g.remaining())
                        .map_err(|d| (d.reason(), d.remaining()))
                });
                assert_eq!(ours, theirs, "{text}");
            }
            advance(250).await;
            clock.advance(Duration::from_millis(250));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_stays_local_and_loses_nothing() {
    let (server, redis) = paused();
    let (limiter, mut passed) = (redis.limiter("10/s"), 0);
    for _ in 0..=1_000 {
        passed += passes(&limiter, "a", 20).await;
        advance(1).await;
    }
    assert_eq!(passed, 20);
    assert!(server.scripts() <= 33);
}

#[tokio::test(start_paused = true)]
async fn a_denial_holds_for_its_cost_or_more() {
    let (server, redis) = paused();
    let limiter = redis.limiter("10/s");
    limiter.try_acquire("a", 5).await.unwrap();
    denial(limiter.try_acquire("a", 8).await);
    advance(50).await;
    let before = server.scripts();
    for (cost, wait) in [
        (8, Some(250)),
        (10, Some(450)),
        (11, None),
        (u64::MAX, None),
    ] {
        let denied = denial(limiter.try_acquire("a", cost).await);
        assert_eq!(denied.retry_after(), wait.map(Duration::from_millis));
    }
    assert_eq!(server.scripts(), before);
    assert_eq!(passes(&limiter, "a", 1).await, 1);

    for _ in 0..10 {
        assert_eq!(
            denial(limiter.try_acquire("b", 11).await).reason(),
            Reason::NeverFits
        );
    }
    assert_eq!(server.scripts(), before + 2);
    assert!(limiter.try_acquire("b", 10).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_denial_ends_with_a_local_change_or_within_a_second() {
    let (_server, redis) = paused();
    let (limiter, other) = (redis.limiter("1/day"), redis.limiter("1/day"));
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    other.refund("a", 1).await.unwrap();
    advance(999).await;
    assert_eq!(passes(&limiter, "a", 1).await, 0);
    advance(1).await;
    assert_eq!(passes(&limiter, "a", 2).await, 1);

    limiter.refund("a", 1).await.unwrap();
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    limiter.reset("a").await.unwrap();
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    limiter.set_quota(quota("2/day")).unwrap();
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    limiter.set_key_quota("a", quota("3/day")).await.unwrap();
    assert_eq!(passes(&limiter, "a", 2).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_local_charge_shows_in_the_next_retry_time() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("1/s");
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    limiter.charge("a", 4).await.unwrap();
    let wait = denial(limiter.try_acquire("a", 1).await).retry_after();
    assert_eq!(wait, Some(Duration::from_secs(5)));
}
