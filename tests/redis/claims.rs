//! Several keys or limiters, all or nothing.

use futures_util::future::join_all;
use penstock::{Reason, RedisLimiter};
use tokio::time::{Instant, timeout};

use crate::injected::{Injected, paused};
use crate::server::cluster;
use crate::suite::quota;
use crate::{builder, denial, seconds};

fn global(quota_text: &str) -> penstock::RedisLimiterBuilder {
    RedisLimiter::builder("global", quota(quota_text)).timeout(crate::PATIENCE)
}

async fn all_or_nothing(users: &RedisLimiter, global: &RedisLimiter) {
    let estimate = global.claim("all", 6).refundable();
    let granted = RedisLimiter::try_acquire_all(&[&users.claim("a", 1), &estimate]).await;
    assert_eq!(granted.unwrap().remaining(), 2);
    let receipt = estimate.into_receipt().unwrap();
    global.settle("all", receipt, 7).await.unwrap();

    for (user, both, reason, index) in [
        (
            users.claim("b", 1),
            global.claim("all", 4),
            Reason::Exhausted,
            1,
        ),
        (
            users.claim("b", 4),
            global.claim("all", 1),
            Reason::NeverFits,
            0,
        ),
        (
            users.claim("b", 1),
            global.background(3).claim("all", 1),
            Reason::Exhausted,
            1,
        ),
        (
            global.claim("all", 2),
            global.claim("all", 2),
            Reason::Exhausted,
            1,
        ),
    ] {
        let user = user.refundable();
        let denied = denial(RedisLimiter::try_acquire_all(&[&user, &both]).await);
        assert_eq!((denied.reason(), denied.claim_index()), (reason, index));
        assert!(user.into_receipt().is_none());
        assert_eq!(users.available("b").await, Ok(3));
        assert_eq!(global.available("all").await, Ok(3));
    }
}

#[tokio::test]
async fn claims_are_taken_together_on_one_connection_on_two_and_in_a_cluster() {
    let (server, redis) = paused();
    for shares in [true, false] {
        server.run("FLUSHALL");
        let users = redis.limiter("3/day");
        let global = match shares {
            true => global("10/day").connection_of(&users),
            false => global("10/day").connection(redis.clone()),
        };
        all_or_nothing(&users, &global.unwrap()).await;
    }
    let nodes = cluster(2, 0);
    let users = builder("3/day").url(&nodes[0].url()).unwrap();
    all_or_nothing(&users, &global("10/day").connection_of(&users).unwrap()).await;
}

fn pair(redis: &Injected, user: &str, all: &str) -> (RedisLimiter, RedisLimiter) {
    let users = redis.limiter(user);
    let global = global(all).connection_of(&users).unwrap();
    (users, global)
}

#[tokio::test(start_paused = true)]
async fn a_user_that_waits_holds_nobody_up_and_starts_no_block() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let (users, global) = pair(&redis, "1/10s block 1h", "1000/s");
    users.try_acquire("a", 1).await.unwrap();
    let wait = async |user| {
        let claims = [&users.claim(user, 1), &global.claim("all", 1)];
        RedisLimiter::acquire_all(&claims).await.unwrap();
        start.elapsed().as_secs()
    };
    assert!(timeout(seconds(0), wait("a")).await.is_err());
    assert_eq!(join_all(["a", "a", "b"].map(wait)).await, [10, 20, 0]);
}

#[tokio::test(start_paused = true)]
async fn waiters_on_two_tight_limits_get_the_tighter_ones_rate() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let (requests, tokens) = pair(&redis, "10/s burst 1", "900/s burst 100");
    let wait = async |_| {
        let estimate = tokens.claim("a", 100).refundable();
        RedisLimiter::acquire_all(&[&requests.claim("a", 1), &estimate])
            .await
            .unwrap();
        estimate.into_receipt().unwrap().cost()
    };
    assert_eq!(join_all((0..91).map(wait)).await, [100; 91]);
    assert_eq!(start.elapsed().as_secs(), 10);

    let lone = tokens.claim("a", 100).refundable();
    RedisLimiter::acquire_all(&[&lone]).await.unwrap();
    assert!(lone.into_receipt().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_line_that_never_ends_starves_no_claim() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let (users, global) = pair(&redis, "1/3s", "10/s burst 1");
    users.try_acquire("a", 1).await.unwrap();
    let busy = join_all((0..5).map(async |_| {
        while start.elapsed() < seconds(20) {
            global.acquire("all", 1).await.unwrap();
        }
    }));
    let both = async {
        RedisLimiter::acquire_all(&[&users.claim("a", 1), &global.claim("all", 1)])
            .await
            .unwrap();
        start.elapsed().as_secs()
    };
    assert!((3..5).contains(&tokio::join!(busy, both).1));
}

#[tokio::test(start_paused = true)]
async fn many_users_who_wait_on_two_shared_limits_get_most_of_the_tighter_ones_rate() {
    for (requests, tokens) in [
        ("10/s", "900/s burst 1000"),
        ("10/s burst 100", "900/s"),
        ("9/s", "1000/s burst 9000"),
    ] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let (requests, tokens) = pair(&redis, requests, tokens);
        redis.delay(1);
        let wait = async |user: u32| {
            let claims = [
                &requests.claim(user, 1),
                &requests.claim("a", 1),
                &tokens.claim("a", 100),
            ];
            RedisLimiter::acquire_all(&claims).await.unwrap();
        };
        join_all((0..100).map(wait)).await;
        assert!(
            (9..13).contains(&start.elapsed().as_secs()),
            "{:?}",
            start.elapsed()
        );
    }
}
