//! Servers that call one provider under a quota that they share.

use std::time::Duration;

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use penstock::http::{ClientKey, Provider, Store, WhenDown};
use penstock::{ErrorKind, RedisLimiter};
use tokio::time::{Instant, sleep};

use crate::injected::paused;
use crate::suite::quota;

const HOST: &str = "api.example";

/// The milliseconds from now at which each server's call may go, in order.
async fn times(servers: &[&Provider<RedisLimiter>]) -> Vec<u128> {
    let start = Instant::now();
    let calls = servers.iter().map(async |server| {
        server.acquire(HOST, 1).await.unwrap();
        start.elapsed().as_millis()
    });
    let mut times = join_all(calls).await;
    times.sort_unstable();
    times
}

#[tokio::test(start_paused = true)]
async fn one_servers_refusal_pauses_the_fleet_which_resumes_at_the_quotas_pace() {
    let (_server, redis) = paused();
    let [one, two, three] =
        [(); 3].map(|()| Provider::with_limiter(redis.limiter("2/s burst 50 and 1000/day")));
    assert_eq!(times(&[&one, &two]).await, [0, 0]);

    let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, 5.into())]);
    one.observe(HOST, StatusCode::TOO_MANY_REQUESTS, &headers);
    sleep(Duration::from_millis(1)).await;
    let times = times(&[&two, &two, &two, &three, &three, &three]).await;
    assert!(times[0] >= 5_000 && times[5] <= 8_100, "{times:?}");
    // Each server may have had one call booked for the end of the pause.
    assert!(times[2] >= 5_500 && times[5] >= 7_000, "{times:?}");

    let standing = one.limiter().standing(ClientKey::from(HOST)).await.unwrap();
    assert_eq!(standing.iter().nth(1).unwrap().remaining(), 992);
}

#[tokio::test(start_paused = true)]
async fn the_fleet_shares_the_quota_and_its_settlements() {
    let (_server, redis) = paused();
    let [one, two] = [(); 2].map(|()| Provider::with_limiter(redis.limiter("1/s burst 10")));
    one.acquire(HOST, 2).await.unwrap().settle(10).unwrap();
    one.limiter().flush().await.unwrap();
    assert_eq!(times(&[&one, &two]).await, [1_000, 2_000]);
}

#[tokio::test]
async fn while_redis_is_down_the_stores_choice_applies() {
    let server = crate::server::Server::start();
    let limiter = RedisLimiter::new(&server.url(), "test", quota("1/day")).unwrap();
    drop(server);
    let provider = |when_down| Provider::with_limiter(Store::redis(limiter.clone(), when_down));
    provider(WhenDown::Local).acquire(HOST, 1).await.unwrap();
    provider(WhenDown::Allow).acquire(HOST, 1).await.unwrap();
    let error = provider(WhenDown::Deny).acquire(HOST, 1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}
