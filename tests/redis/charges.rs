//! The gate's several charges, plans and secrets on Redis.

use std::time::Duration;

use penstock::RedisLimiter;
use penstock::http::{Charge, ClientKey, RateLimitLayer, Store, WhenDown};

use crate::injected::{advance, paused};
use crate::layer::{call, status, web};
use crate::server::{Server, cluster};
use crate::suite::quota;
use crate::{builder, seconds};

async fn statuses<L: Clone, const N: usize>(layer: &RateLimitLayer<L>) -> [u16; N] {
    let mut statuses = [0; N];
    for slot in &mut statuses {
        *slot = status(layer).await;
        tokio::task::yield_now().await;
    }
    statuses
}

#[tokio::test]
async fn a_denial_by_one_limit_costs_the_others_nothing() {
    for (servers, is_whole) in [(vec![Server::start()], true), (cluster(3, 0), false)] {
        let build = |prefix, text| {
            let builder = RedisLimiter::builder(prefix, quota(text)).timeout(seconds(60));
            builder
                .remember_denials(Duration::ZERO)
                .url(&servers[0].url())
                .unwrap()
        };
        let (users, all) = (build("users", "5/day log"), build("all", "2/day"));
        let second = all.clone();
        let layer = RateLimitLayer::with_limiter(users.clone()).global();
        let layer = layer
            .per_request(move |_| Charge::cost(1).and(Charge::cost(1).limiter(second.clone())));
        assert_eq!(status(&layer).await, 200);

        let before = servers[0].scripts();
        assert_eq!(statuses(&layer).await, [200, 429, 429, 429, 429]);
        assert!(!is_whole || servers[0].scripts() - before == 5);
        assert_eq!(users.available("global").await, Ok(3));
        assert_eq!(all.available("global").await, Ok(0));
    }
}

#[tokio::test(start_paused = true)]
async fn two_charges_on_one_key_count_together() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("5/day");
    let layer = RateLimitLayer::with_limiter(limiter.clone()).global();
    let layer = layer.per_request(|_| Charge::cost(2).and(Charge::cost(1)));
    assert_eq!(statuses(&layer).await, [200, 429, 429]);
    assert_eq!(limiter.available("global").await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn a_charge_brings_its_plan_and_the_layers_limiter_acts_on_redis() {
    let (_server, redis) = paused();
    let layer = RateLimitLayer::with_limiter(redis.limiter("1/day")).global();
    let pro = layer
        .clone()
        .per_request(|_| Charge::cost(1).quota(quota("3/day block 2day")));
    assert_eq!(statuses(&layer).await, [200, 429]);
    assert_eq!(statuses(&pro).await, [200, 200, 429]);
    assert_eq!(call(&pro).await.headers()["retry-after"], "172800");

    layer.limiter().reset("global").await.unwrap();
    layer.limiter().set_quota(quota("2/day")).unwrap();
    assert_eq!(statuses(&layer).await, [200, 200, 429]);
    let invalid = layer.per_request(|_| Charge::cost(1).quota(quota("1/1500ns")));
    assert_eq!(status(&invalid).await, 500);
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_layers_longest_is_refused_at_once() {
    let ((_server, redis), start) = (paused(), tokio::time::Instant::now());
    let limiter = redis.limiter("10/s burst 5 queue 20 and 3/day fixed aligned");
    let layer = RateLimitLayer::with_limiter(limiter).global();
    assert_eq!(statuses(&layer).await, [200, 200, 200, 429, 429]);
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_denial_outlasts_an_outage_until_its_retry_time() {
    let (_server, redis) = paused();
    let layer = RateLimitLayer::with_limiter(redis.limiter("5/day")).global();
    assert_eq!(statuses(&layer).await, [200, 200, 200, 200, 200, 429]);
    redis.set_down(true);
    advance(17_279_000).await;
    let reply = call(&layer).await;
    assert_eq!(
        (reply.status().as_u16(), &reply.headers()["retry-after"]),
        (429, &1.into())
    );
    advance(1_000).await;
    assert_eq!(status(&layer).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_denial_that_redis_has_since_overturned_is_not_repeated_in_an_outage() {
    let (_server, redis) = paused();
    let layer = RateLimitLayer::with_limiter(redis.limiter("2/day")).global();
    assert_eq!(statuses(&layer).await, [200, 200, 429]);
    redis.limiter("2/day").reset("global").await.unwrap();
    advance(1_000).await;
    assert_eq!(status(&layer).await, 200);
    redis.set_down(true);
    assert_eq!(status(&layer).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_tier_follows_the_layers_choice_for_an_outage() {
    let (_server, redis) = paused();
    let (base, tier) = (redis.limiter("5/day"), redis.limiter("50/day"));
    let layer = RateLimitLayer::with_limiter(Store::redis(base, WhenDown::Deny)).global();
    let layer = layer.per_request(move |_| Charge::cost(1).limiter(tier.clone()));
    assert_eq!(status(&layer).await, 200);
    redis.set_down(true);
    assert_eq!(status(&layer).await, 503);
}

#[tokio::test(start_paused = true)]
async fn a_leased_limiter_serves_the_gate_and_spends_what_it_holds_in_an_outage() {
    let (server, redis) = paused();
    let store = Store::redis(redis.leased("100000/day"), WhenDown::Deny);
    let layer = RateLimitLayer::with_limiter(store).global();
    assert_eq!(statuses(&layer).await, [200; 2_000]);
    assert!(server.scripts() < 40, "{}", server.scripts());
    let told = call(&layer).await.headers()["ratelimit"]
        .to_str()
        .unwrap()
        .to_owned();
    assert!(told.contains("r=97999"), "{told}");

    redis.set_down(true);
    assert_eq!(statuses(&layer).await, [200; 100]);
    advance(1_000).await;
    assert_eq!(status(&layer).await, 503);
}

#[tokio::test]
async fn only_the_hash_of_a_name_leaves_the_process() {
    let server = Server::start();
    let layer = RateLimitLayer::with_limiter(builder("1/day").url(&server.url()).unwrap());
    let web = web::Server::start(layer.key_by_header("x-api-key").unwrap()).await;
    assert_eq!(
        web.statuses_by("x-api-key", ["abc", "abc"]).await,
        [200, 429]
    );
    let digest = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(
        server.query::<Vec<String>>("KEYS *"),
        [format!("test{{}}{digest}")]
    );
    assert_eq!(ClientKey::from("abc").redis_key(), digest.as_bytes());

    let scoped = ClientKey::from("abc")
        .scoped(&"s".repeat(9_000))
        .redis_key();
    assert!(scoped.len() < 200);
}
