//! The HTTP layer on Redis.

#[allow(dead_code)]
#[path = "../http/process.rs"]
mod process;
#[allow(dead_code)]
#[path = "../http/server.rs"]
pub mod web;

use std::convert::Infallible;
use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use axum::http::{Request, Response};
use futures_util::future::join_all;
use penstock::http::{Charge, ClientKey, RateLimitLayer, Store, WhenDown};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};

use crate::injected::{advance, paused};
use crate::server::Server;
use crate::suite::quota;
use crate::{builder, eventually};
use process::{Process, example};

/// The response to a request that comes by no socket, so that the clock can be paused.
pub async fn call<L: Clone>(layer: &RateLimitLayer<L>) -> Response<()> {
    let inner = service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) });
    let response = layer.layer(inner).oneshot(Request::new(())).await;
    response.unwrap().map(drop)
}

pub async fn status<L: Clone>(layer: &RateLimitLayer<L>) -> u16 {
    call(layer).await.status().as_u16()
}

#[tokio::test(start_paused = true)]
async fn replies_are_those_of_a_local_limiter() {
    let (server, redis) = paused();
    for text in ["3/10s", "3/10s sliding", "2/5s fixed and 5/min log"] {
        server.run("FLUSHALL");
        let ((local, clock), limiter) = (web::timed(text), redis.limiter(text));
        limiter.available("connect").await.unwrap();
        let [local, shared] = [local.erase(), RateLimitLayer::with_limiter(limiter).erase()]
            .map(RateLimitLayer::global);
        for _ in 0..100 {
            let [ours, theirs] =
                [&shared, &local].map(|layer| join_all([(); 2].map(|()| call(layer))));
            assert_eq!(
                format!("{:?}", ours.await),
                format!("{:?}", theirs.await),
                "{text}"
            );
            advance(600).await;
            clock.advance(Duration::from_millis(600));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_queue_shapes_the_requests_of_all_servers() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let layer = |()| RateLimitLayer::with_limiter(redis.limiter("10/s leaky queue 2")).global();
    let ends = [(); 4]
        .map(layer)
        .map(async |layer| (status(&layer).await, start.elapsed().as_millis()));
    let mut ends = join_all(ends).await;
    ends.sort();
    assert_eq!(ends, [(200, 0), (200, 100), (200, 200), (429, 0)]);
}

#[tokio::test]
async fn names_and_addresses_stay_apart_and_refunds_reach_redis() {
    let server = Server::start();
    let limiter = builder("1/day").url(&server.url()).unwrap();
    let layer = RateLimitLayer::with_limiter(limiter.clone()).refund_if(|r| r.status == 500);
    let web = web::Server::start(layer.key_by_header("key").unwrap()).await;
    assert_eq!(web.statuses(["/status/500"]).await, [500]);
    eventually("it is refunded", async || {
        limiter.available("ip:127.0.0.1").await == Ok(1)
    })
    .await;
    let names = ["", "", "127.0.0.1", "ip:127.0.0.1", "global", "global"];
    assert_eq!(
        web.statuses_by("key", names).await,
        [200, 429, 200, 200, 200, 429]
    );
}

#[tokio::test]
async fn each_choice_holds_while_redis_is_down() {
    for (choice, statuses) in [
        (WhenDown::Local, [200, 200, 429]),
        (WhenDown::Allow, [200; 3]),
        (WhenDown::Deny, [503; 3]),
    ] {
        let mut server = Server::start();
        let limiter = builder("1/day").url(&server.url()).unwrap();
        let layer = RateLimitLayer::with_limiter(Store::redis(limiter.clone(), choice));
        let web = web::Server::start(layer).await;
        assert_eq!(web.statuses(["/"]).await, [200]);
        server.kill();
        limiter.set_quota(quota("2/day")).unwrap();
        // The fallback is full under the quota that the limiter has now.
        assert_eq!(web.statuses(["/"; 3]).await, statuses, "{choice:?}");
        server.restart();
        eventually("Redis decides again", async || {
            web.get("/").await;
            server.query::<u64>("DBSIZE") == 1
        })
        .await;
    }
}

#[tokio::test]
async fn the_fallback_has_a_clients_own_quota_and_takes_its_own_refunds() {
    let mut server = Server::start();
    let limiter = builder("5/day").url(&server.url()).unwrap();
    limiter
        .set_key_quota(ClientKey::GLOBAL.redis_key(), quota("1/day"))
        .await
        .unwrap();
    let layer = RateLimitLayer::with_limiter(limiter).global();
    let web = web::Server::start(layer.refund_if(|r| r.status == 500)).await;
    server.kill();
    assert_eq!(
        web.statuses(["/status/500", "/", "/"]).await,
        [500, 200, 429]
    );
}

#[tokio::test]
async fn few_requests_wait_for_a_silent_redis() {
    let server = Server::start();
    let limiter = builder("1000/day").timeout(Duration::from_millis(250));
    let limiter = limiter.url(&server.url()).unwrap();
    let layer = RateLimitLayer::with_limiter(Store::redis(limiter, WhenDown::Deny)).global();
    eventually("it is served", async || status(&layer).await == 200).await;
    server.signal("STOP");
    let mut at_once = 0;
    for _ in 0..20 {
        match futures_util::FutureExt::now_or_never(status(&layer)) {
            Some(status) => at_once += usize::from(status == 503),
            None => assert_eq!(status(&layer).await, 503),
        }
    }
    assert!(at_once >= 10, "{at_once}");
    server.signal("CONT");
    eventually("it is served again", async || status(&layer).await == 200).await;
}

#[tokio::test]
async fn two_gateways_share_a_limit_and_say_when_they_cannot() {
    let mut server = Server::start();
    let [(mut first, a), (_second, b)] = [(); 2].map(|()| {
        let mut command = example("gateway");
        command.args(["--quota", "3/day", "--redis", &server.url()]);
        Process::start(command.stderr(Stdio::piped()))
    });
    let (a, b) = (web::Server(a), web::Server(b));
    assert_eq!(a.statuses(["/"; 2]).await, [200, 200]);
    assert_eq!(b.statuses(["/"; 2]).await, [200, 429]);
    server.kill();
    assert_eq!(a.statuses(["/"; 4]).await, [200, 200, 200, 429]);

    let (mut log, mut stderr) = (String::new(), first.0.stderr.take().unwrap());
    drop(first);
    stderr.read_to_string(&mut log).unwrap();
    assert_eq!(
        log.matches("falling back to a local limiter").count(),
        1,
        "{log}"
    );
}

#[tokio::test]
async fn tiers_and_layers_on_one_limiter_share_its_fallback() {
    let mut server = Server::start();
    server.kill();
    let tier = builder("2/day").url(&server.url()).unwrap();
    let direct = RateLimitLayer::with_limiter(tier.clone()).global().erase();
    let tiered = web::layer("100/s").global().erase();
    let tiered = tiered.per_request(move |_| Charge::cost(1).limiter(tier.clone()));
    for (layer, expected) in [
        (&tiered, 200),
        (&direct, 200),
        (&tiered, 429),
        (&direct, 429),
    ] {
        assert_eq!(status(layer).await, expected);
    }
}

#[tokio::test]
async fn a_name_of_any_length_is_limited() {
    let server = Server::start();
    let limiter = builder("1/day").url(&server.url()).unwrap();
    let layer = RateLimitLayer::with_limiter(Store::redis(limiter, WhenDown::Allow));
    let layer = layer.key_by_header("key").unwrap().max_key_bytes(8_192);
    let web = web::Server::start(layer.unwrap()).await;
    let names = [8_000, 8_000, 8_001].map(|bytes| "k".repeat(bytes));
    let names = names.each_ref().map(String::as_str);
    assert_eq!(web.statuses_by("key", names).await, [200, 429, 200]);
}

#[tokio::test]
async fn an_answer_ends_an_outage_even_if_its_request_has_to_wait() {
    let server = Server::start();
    let limiter = builder("1/day queue 1000").timeout(Duration::from_millis(250));
    let limiter = limiter.url(&server.url()).unwrap();
    let layer = RateLimitLayer::with_limiter(Store::redis(limiter.clone(), WhenDown::Deny));
    let stalled = layer.clone().per_request(|_| Charge::cost(1).key("other"));
    let layer = layer.global().max_wait(Duration::MAX);
    eventually("it is drained", async || {
        limiter.charge("global", 1).await.is_ok()
    })
    .await;
    server.signal("STOP");
    assert_eq!(status(&stalled).await, 503);
    server.signal("CONT");

    // Each request that asks Redis is booked for another day. During an outage, only one asks.
    eventually("two requests at once are queued", async || {
        let requests = [layer.clone(), layer.clone()]
            .map(|layer| tokio::spawn(async move { status(&layer).await }));
        tokio::time::sleep(Duration::from_millis(50)).await;
        !requests.iter().any(|request| request.is_finished())
    })
    .await;
}

#[tokio::test]
async fn a_leased_gateway_decides_a_busy_client_by_itself() {
    let server = Server::start();
    let mut command = example("gateway");
    command.args([
        "--quota",
        "100000/3650day",
        "--leased",
        "--redis",
        &server.url(),
    ]);
    let (gateway, address) = Process::start(&mut command);
    assert_eq!(web::Server(address).statuses(["/"; 400]).await, [200; 400]);
    let observer = builder("100000/3650day").url(&server.url()).unwrap();
    let name: String = server.query("RANDOMKEY");
    let (prefix, key) = name.split_once("{}").unwrap();
    let observer = penstock::RedisLimiter::builder(prefix, observer.quota())
        .connection_of(&observer)
        .unwrap();
    eventually("the unused tokens are back", async || {
        // On a stalled machine the gate's fallback may have served some of the 400.
        (99_600..100_000).contains(&observer.available(key).await.unwrap())
    })
    .await;
    assert!(server.info("cmdstat_set:calls=") < 300.0);
    drop(gateway);
}
