//! What clients and operators are told.

use std::io::{self, Read};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use axum::http::{Request, Response};
use penstock::Reason;
use penstock::http::{Charge, Headers};
use serde_json::json;
use tower::{Layer, ServiceExt, service_fn};

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(
    a_denial_in_full,
    obeying_retry_after_succeeds_under_every_algorithm,
    each_limit_has_an_item,
    racing_requests_each_see_their_own_decision,
    odd_periods_and_huge_counts_stay_valid_fields,
    more_quotas_than_a_thread_keeps_are_each_told_right,
    a_name_stays_text,
    a_cost_that_never_fits_has_no_retry_time,
    headers_can_be_off,
    the_body_can_be_replaced,
);

async fn a_denial_in_full(web: Framework) {
    let server = web.start(layer("5/s burst 1")).await;
    assert_eq!(server.get("/").await.0.body(), "hello");
    let reply = server.get("/").await;
    assert_eq!(reply.status(), 429);
    assert_eq!(reply.header("retry-after"), Some("1"));
    assert_eq!(reply.header("cache-control"), Some("no-store"));
    let content_type = reply.header("content-type");
    assert_eq!(content_type, Some("application/problem+json"));
    assert_eq!(reply.items("ratelimit-policy"), ["5/s burst 1: q=5 w=1"]);
    assert_eq!(reply.items("ratelimit"), ["5/s burst 1: r=0 t=1"]);
    let problem = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "The rate limit was reached.",
        "violated-policies": ["5/s burst 1"],
        "retry_after": 1,
    });
    assert_eq!(reply.json(), problem);
}

async fn obeying_retry_after_succeeds_under_every_algorithm(web: Framework) {
    for (quota, seconds) in [
        ("1/3s", 3),
        ("1/3s leaky", 3),
        ("1/3s stepped", 3),
        ("1/3s fixed", 3),
        ("1/3s sliding", 6),
        ("1/3s log", 3),
    ] {
        let (layer, clock) = timed(quota);
        let server = web.start(layer).await;
        assert_eq!(server.get("/").await.status(), 200);
        clock.advance(Duration::from_millis(500));
        let reply = server.get("/").await;
        assert_eq!(reply.header("retry-after"), Some(&*seconds.to_string()));
        assert_eq!(
            reply.items("ratelimit"),
            [format!("{quota}: r=0 t={seconds}")]
        );
        clock.advance(Duration::from_secs(seconds - 1));
        assert_eq!(server.get("/").await.status(), 429, "{quota}");
        clock.advance(Duration::from_secs(1));
        assert_eq!(server.get("/").await.status(), 200, "{quota}");
    }
}

async fn each_limit_has_an_item(web: Framework) {
    let (layer, clock) = timed("1/s and 2/h fixed");
    let server = web.start(layer).await;
    let reply = server.get("/").await;
    let policies = ["1/s: q=1 w=1", "2/h fixed: q=2 w=3600"];
    assert_eq!(reply.items("ratelimit-policy"), policies);
    let standing = ["1/s: r=0 t=1", "2/h fixed: r=1 t=3600"];
    assert_eq!(reply.items("ratelimit"), standing);

    let reply = server.get("/").await;
    assert_eq!(reply.items("ratelimit"), ["1/s: r=0 t=1", "2/h fixed: r=1"]);
    assert_eq!(reply.json()["violated-policies"], json!(["1/s"]));

    clock.advance(Duration::from_secs(1));
    assert_eq!(server.get("/").await.status(), 200);
    let reply = server.get("/").await;
    assert_eq!(reply.header("retry-after"), Some("3599"));
    let violated = json!(["1/s", "2/h fixed"]);
    assert_eq!(reply.json()["violated-policies"], violated);
}

async fn racing_requests_each_see_their_own_decision(web: Framework) {
    let server = web.start(layer("40/40s")).await;
    let replies = futures_util::future::join_all((0..40).map(|_| server.get("/"))).await;
    let mut seen: Vec<_> = replies.iter().flat_map(|r| r.items("ratelimit")).collect();
    let mut all: Vec<_> = (0..40).map(|n| format!("40/40s: r={n} t=1")).collect();
    seen.sort();
    all.sort();
    assert_eq!(seen, all);
}

async fn odd_periods_and_huge_counts_stay_valid_fields(web: Framework) {
    for (quota, policy, standing) in [
        ("2/250ms", "q=8 w=1", "r=1 t=1"),
        ("4/1500ms", "q=5 w=2", "r=3 t=1"),
        (
            "5000000000000000/30days",
            "q=999999999999999 w=2592000",
            "r=999999999999999 t=1",
        ),
    ] {
        let reply = web.start(layer(quota)).await.get("/").await;
        assert_eq!(
            reply.items("ratelimit-policy"),
            [format!("{quota}: {policy}")]
        );
        assert_eq!(reply.items("ratelimit"), [format!("{quota}: {standing}")]);
    }
}

async fn more_quotas_than_a_thread_keeps_are_each_told_right(web: Framework) {
    let layer = layer("100/s");
    let server = web.start(layer.clone()).await;
    for count in (100..500).chain(100..140) {
        let quota = penstock::Quota::per_second(count);
        layer.limiter().set_quota(quota).unwrap();
        let items = server.get("/").await.items("ratelimit-policy");
        assert_eq!(items, [format!("{count}/s: q={count} w=1")]);
    }
}

async fn a_name_stays_text(web: Framework) {
    let name = r#"a", "b";q=1\"#;
    let server = web.start(layer("1/s and 9/s").name(name).unwrap()).await;
    server.get("/").await;
    let reply = server.get("/").await;
    let items = [1, 9].map(|n| format!("{name} {n}/s: q={n} w=1"));
    assert_eq!(reply.items("ratelimit-policy"), items);
    assert_eq!(reply.json()["violated-policies"][0], format!("{name} 1/s"));
    for name in ["", "a\r\nb: c", "é", &"n".repeat(65)] {
        assert!(layer("1/s").name(name).is_err(), "{name}");
    }
}

async fn a_cost_that_never_fits_has_no_retry_time(web: Framework) {
    let server = web
        .start(layer("5/s").per_request(|_| Charge::cost(u64::MAX)))
        .await;
    let reply = server.get("/").await;
    assert_eq!((reply.status(), reply.header("retry-after")), (429, None));
    assert_eq!(reply.json().get("retry_after"), None);
    assert_eq!(reply.items("ratelimit"), ["5/s: r=5 t=0"]);
}

#[tokio::test]
async fn legacy_headers_show_the_tightest_limit_of_all_layers() {
    let legacy = |quota| layer(quota).headers(Headers::Legacy);
    for app in [
        routes().layer(legacy("9/s and 2/min")),
        routes().layer(legacy("9/s")).layer(legacy("2/min")),
        routes().layer(legacy("2/min")).layer(legacy("9/s")),
    ] {
        let server = Server::of(app).await;
        for (status, left, reset) in [(200, "1", "30"), (200, "0", "60"), (429, "0", "60")] {
            let reply = server.get("/").await;
            let value = |name| reply.header(&format!("x-ratelimit-{name}")).unwrap();
            let values = ["limit", "remaining", "reset"].map(value);
            assert_eq!((reply.status(), values), (status, ["2", left, reset]));
            assert_eq!(reply.header("ratelimit"), None);
        }
    }
}

async fn headers_can_be_off(web: Framework) {
    let server = web.start(layer("1/min").headers(Headers::None)).await;
    for retry_after in [None, Some("60")] {
        let reply = server.get("/").await;
        assert_eq!(reply.header("retry-after"), retry_after);
        let mut names = reply.0.headers().keys();
        assert!(!names.any(|name| name.as_str().contains("ratelimit")));
    }
}

async fn the_body_can_be_replaced(web: Framework) {
    let layer = layer("1/min").denial_body("text/plain".parse().unwrap(), |denial| {
        format!("wait {:?}", denial.retry_after_secs())
    });
    let server = web.start(layer).await;
    server.get("/").await;
    let reply = server.get("/").await;
    assert_eq!(reply.0.body(), "wait Some(60)");
    assert_eq!(reply.header("content-type"), Some("text/plain"));
    assert_eq!(reply.header("retry-after"), Some("60"));
}

#[tokio::test]
async fn a_denial_reaches_the_hook_and_the_log_but_its_key_only_the_hook() {
    let (mut log, writer) = io::pipe().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(Mutex::new(writer));
    let subscriber = subscriber.with_max_level(tracing::Level::DEBUG).finish();
    // While there is only one, `tracing` lets another test's thread turn an event off for good.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let guard = tracing::subscriber::set_default(subscriber);

    let (sender, denials) = mpsc::channel();
    let layer = layer("1/min").key_by_header("x-api-key").unwrap();
    let layer = layer.on_denied(move |denial| {
        let (path, reason) = (denial.request().uri().to_string(), denial.denied().reason());
        let seen = (denial.key(), path, denial.cost(), reason);
        sender.send(seen).unwrap();
    });
    let server = Server::start(layer).await;
    let statuses = server.statuses_by("x-api-key", ["secret"; 2]).await;
    assert_eq!(statuses, [200, 429]);
    let expected = ("secret".into(), "/".into(), 1, Reason::Exhausted);
    assert_eq!(denials.try_iter().collect::<Vec<_>>(), [expected]);

    drop(guard);
    let mut text = String::new();
    log.read_to_string(&mut text).unwrap();
    assert_eq!(text.matches("request denied").count(), 1, "{text}");
    assert!(text.contains("retry_after_ms=60000"), "{text}");
    assert!(!text.contains("secret"), "{text}");
}

#[tokio::test]
async fn the_inner_error_comes_through_and_stays_charged() {
    let inner = service_fn(|_| async { Err::<Response<()>, _>(io::ErrorKind::BrokenPipe) });
    let service = layer("1/min").global().refund_if(|_| true).layer(inner);
    let result = service.clone().oneshot(Request::new(())).await;
    assert_eq!(result.unwrap_err(), io::ErrorKind::BrokenPipe);
    let response = service.oneshot(Request::new(())).await.unwrap();
    assert_eq!(response.status(), 429);
}

/// A thread keeps its last replies. These differ in one respect each, and share a `Retry-After`.
#[test]
fn a_repeated_denial_is_never_taken_for_another() {
    let reply = |(quota, name, headers, spent, cost): (&str, &str, Headers, u64, u64)| {
        let gate = layer(quota).global().name(name).unwrap().headers(headers);
        gate.limiter()
            .charge(&penstock::http::ClientKey::GLOBAL, spent)
            .unwrap();
        let gate = gate.per_request(move |_| Charge::cost(cost));
        let (head, ()) = Request::new(()).into_parts();
        format!(
            "{:?}",
            futures_util::FutureExt::now_or_never(gate.check(&head, None))
        )
    };
    let usual = ("5/s and 9/s", "a", Headers::Standard, 5, 1);
    for other in [
        ("5/s and 9/s fixed", "a", Headers::Standard, 5, 1),
        ("5/s and 9/s", "b", Headers::Standard, 5, 1),
        ("5/s and 9/s", "a", Headers::None, 5, 1),
        ("5/s and 9/s", "a", Headers::Standard, 6, 1),
        ("5/s and 9/s", "a", Headers::Standard, 5, 5),
    ] {
        let afresh = std::thread::spawn(move || reply(other)).join().unwrap();
        assert!(afresh.contains("429") && [usual; 3].map(reply)[2] != afresh);
        assert_eq!([other; 3].map(reply), [&*afresh; 3], "{other:?}");
    }
}
