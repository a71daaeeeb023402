//! Requests that wait.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::{Request, Response};
use futures_util::FutureExt;
use penstock::http::{Charge, Headers, RateLimitLayer, RequestHead, StatusCode};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tower::{Service, ServiceBuilder, ServiceExt};

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(
    requests_are_delayed_in_order_until_the_queue_is_full,
    a_client_that_disconnects_gives_up_its_place,
    a_delayed_request_can_earn_a_refund,
    real_time_releases_the_queue,
    a_request_waits_no_longer_than_the_longest_wait,
);

const STEP: Duration = Duration::from_secs(10);

/// Returns once `waiters` are in line at a drained bucket that gains a token each [`STEP`].
async fn until_waiting(layer: &RateLimitLayer, server: Server, waiters: u32) {
    let key = layer.address_key(server.0.ip());
    let wait = || layer.limiter().try_acquire(&key, 1).unwrap_err();
    soon(async {
        while wait().retry_after().unwrap().as_secs_f64().round() as u32 != 10 * (waiters + 1) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

async fn requests_are_delayed_in_order_until_the_queue_is_full(web: Framework) {
    for headers in [Headers::Standard, Headers::None] {
        let (layer, clock) = timed("1/10s leaky queue 3");
        let layer = layer.headers(headers).name("n").unwrap();
        let server = web.start(layer.clone()).await;
        assert_eq!(server.get("/").await.status(), 200);
        let mut waiting = Vec::new();
        for place in 1..=3 {
            waiting.push(tokio::spawn(server.get("/")));
            until_waiting(&layer, server, place).await;
        }

        let dropped = server.get("/").await;
        assert_eq!(dropped.status(), 429);
        assert_eq!(dropped.header("retry-after"), Some("10"));
        assert!(dropped.detail().contains("waiting"));
        let told = |t| Vec::from_iter((headers != Headers::None).then(|| format!("n: r=0 t={t}")));
        assert_eq!(dropped.items("ratelimit"), told(10));

        for next_free in [30, 20, 10] {
            assert!(!waiting.iter().any(|request| request.is_finished()));
            clock.advance(STEP);
            let reply = waiting.remove(0).await.unwrap();
            assert_eq!(reply.0.body(), "hello");
            assert_eq!(reply.items("ratelimit"), told(next_free));
        }
    }
}

async fn a_client_that_disconnects_gives_up_its_place(web: Framework) {
    for request in [
        "GET / HTTP/1.1\r\nhost: a\r\n\r\n",
        "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{}",
    ] {
        let (layer, clock) = timed("1/10s leaky queue 1");
        let server = web.start(layer.clone()).await;
        assert_eq!(server.get("/").await.status(), 200);
        let mut leaver = TcpStream::connect(server.0).await.unwrap();
        leaver.write_all(request.as_bytes()).await.unwrap();
        until_waiting(&layer, server, 1).await;
        drop(leaver);
        until_waiting(&layer, server, 0).await;

        let next = tokio::spawn(server.get("/"));
        until_waiting(&layer, server, 1).await;
        clock.advance(STEP);
        assert_eq!(next.await.unwrap().status(), 200);
    }
}

async fn a_delayed_request_can_earn_a_refund(web: Framework) {
    let (layer, clock) = timed("1/10s queue 1");
    let layer = layer.refund_if(|reply| reply.status.is_server_error());
    let server = web.start(layer.clone()).await;
    assert_eq!(server.get("/").await.status(), 200);
    let failing = tokio::spawn(server.get("/status/500"));
    until_waiting(&layer, server, 1).await;
    clock.advance(STEP);
    assert_eq!(failing.await.unwrap().status(), 500);
    assert_eq!(server.get("/").await.status(), 200);
}

#[tokio::test]
async fn a_waiting_request_holds_no_slot_of_the_inner_service() {
    let (layer, clock) = timed("1/10s queue 1");
    let mut service = ServiceBuilder::new()
        .layer(layer.per_request(|request| Charge::cost(1).key(request.uri().path())))
        .concurrency_limit(1)
        .service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) });
    let request = |path| Request::get(path).body(()).unwrap();
    service.clone().oneshot(request("/a")).await.unwrap();

    let mut waiting = Box::pin(service.ready().await.unwrap().call(request("/a")));
    assert!(waiting.as_mut().now_or_never().is_none());
    let other = service.clone().oneshot(request("/b")).now_or_never();
    assert_eq!(other.unwrap().unwrap().status(), 200);
    clock.advance(STEP);
    assert_eq!(soon(waiting).await.unwrap().status(), 200);
}

async fn real_time_releases_the_queue(web: Framework) {
    let layer = RateLimitLayer::new("50/s leaky queue 5".parse().unwrap()).unwrap();
    let (server, start) = (web.start(layer).await, std::time::Instant::now());
    let replies = futures_util::future::join_all((0..6).map(|_| server.get("/"))).await;
    assert!(replies.iter().all(|reply| reply.status() == 200));
    assert!(start.elapsed() >= Duration::from_millis(99));
}

async fn a_request_waits_no_longer_than_the_longest_wait(web: Framework) {
    let (layer, clock) = timed("10/s burst 5 queue 20 and 3/day fixed aligned");
    let server = web.start(layer).await;
    assert_eq!(server.statuses(["/"; 4]).await, [200, 200, 200, 429]);
    clock.advance(Duration::from_secs(86_400));
    assert_eq!(server.get("/").await.status(), 200);

    for (longest, waiters) in [(None, 3), (Some(STEP), 1), (Some(Duration::ZERO), 0)] {
        let layer = timed("1/10s queue 9").0;
        let layer = longest.into_iter().fold(layer, RateLimitLayer::max_wait);
        let server = web.start(layer.clone()).await;
        assert_eq!(server.get("/").await.status(), 200);
        let mut waiting = Vec::new();
        for place in 1..=waiters {
            waiting.push(tokio::spawn(server.get("/")));
            until_waiting(&layer, server, place).await;
        }
        let reply = server.get("/").await;
        assert!(reply.status() == 429 && reply.header("retry-after").is_some());
        waiting.iter().for_each(|request| request.abort());
    }
}

#[tokio::test]
async fn a_refusal_frees_what_readiness_reserved() {
    let refuse = |_: &RequestHead<'_>| Charge::refuse(StatusCode::FORBIDDEN);
    for layer in [layer("1/min").global(), layer("1/min").per_request(refuse)] {
        let mut service = ServiceBuilder::new()
            .layer(layer)
            .concurrency_limit(1)
            .service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) });
        service.clone().oneshot(Request::new(())).await.unwrap();
        let reply = service.ready().await.unwrap().call(Request::new(()));
        assert!(reply.await.unwrap().status().is_client_error());
        assert!(service.clone().ready().now_or_never().is_some());
    }
}

#[tokio::test]
async fn a_caller_that_retries_at_once_lets_other_tasks_run() {
    let layer = layer("1/min").global();
    let inner = tower::service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) });
    let service = tower::Layer::layer(&layer, inner);
    let (head, ()) = Request::new(()).into_parts();
    for is_tower in [true, false] {
        let other = tokio::spawn(async {});
        for _ in 0..1_000 {
            match is_tower {
                true => drop(service.clone().oneshot(Request::new(())).await),
                false => drop(layer.check(&head, None).await),
            }
        }
        assert!(other.is_finished());
    }
}
