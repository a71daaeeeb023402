//! What operators see: the hook, shadow mode and the warning about proxies.

use std::sync::Arc;
use std::time::Duration;

use penstock::http::{Charge, ClientKey, Gate, StatusCode, TrustedProxies};

use crate::frameworks::Framework;
use crate::server::*;
use crate::watch::{Events, logged, until};

through_each_framework!(
    the_hook_sees_each_outcome,
    a_shadowed_gate_reports_the_same_and_tells_the_client_nothing,
    a_shadowed_queue_fills_as_it_would_and_delays_nobody,
    a_shadowed_charge_counts_only_admitted_requests,
    a_shadowed_gate_refunds_as_it_would,
);

const PATHS: [&str; 6] = ["/", "/health", "/search", "/", "/banned", "/long"];

fn with_routes(gate: Gate) -> Gate {
    gate.per_request(|request| match request.uri().path() {
        "/health" => Charge::exempt().name("health"),
        "/search" => Charge::cost(1).name("search"),
        "/banned" => Charge::refuse(StatusCode::FORBIDDEN).name("list"),
        "/long" => Charge::cost(1).key("k".repeat(257)).name("key"),
        _ => Charge::cost(1),
    })
}

const EVENTS: [&str; 6] = [
    "admitted 2/min",
    "exempt health",
    "admitted search",
    "denied 2/min 429 30s",
    "denied list 403 0s",
    "denied key 400 0s",
];

async fn the_hook_sees_each_outcome(web: Framework) {
    let (gate, events) = Events::of(with_routes(layer("2/min")));
    let statuses = web.start(gate).await.statuses(PATHS).await;
    assert_eq!(statuses, [200, 200, 200, 429, 403, 400]);
    assert_eq!(events.take(), EVENTS);

    let (gate, clock) = timed("1/10s queue 1");
    let (gate, events) = Events::of(gate.global().name("line").unwrap());
    let server = web.start(gate.clone()).await;
    server.get("/").await;
    assert_eq!(
        events.next().await,
        ("admitted line".into(), Duration::ZERO)
    );
    let waiting = tokio::spawn(server.get("/"));
    until_queued(&gate).await;
    clock.advance(Duration::from_secs(10));
    assert_eq!(waiting.await.unwrap().status(), 200);
    let (event, wait) = events.next().await;
    assert_eq!((&*event, wait.is_zero()), ("delayed line", false));
}

/// Returns once a request is in line at a drained global bucket that gains a token in 10 s.
async fn until_queued(gate: &Gate) {
    let wait = || {
        gate.limiter()
            .try_acquire(&ClientKey::GLOBAL, 1)
            .unwrap_err()
    };
    until(async || wait().retry_after() > Some(Duration::from_secs(15))).await;
}

async fn a_shadowed_gate_reports_the_same_and_tells_the_client_nothing(web: Framework) {
    let (sender, denials) = std::sync::mpsc::channel();
    let gate = with_routes(layer("2/min")).shadow();
    let (gate, events) = Events::of(gate.on_denied(move |it| sender.send(it.is_shadow()).unwrap()));
    let server = web.start(gate).await;
    for path in PATHS {
        let reply = server.get(path).await;
        assert_eq!(reply.0.body(), "hello");
        let mut names = reply.0.headers().keys().map(|name| name.as_str());
        assert!(!names.any(|name| name.contains("ratelimit") || name == "retry-after"));
    }
    let expected = EVENTS.map(|event| event.replace("denied", "shadowed") + " shadow");
    assert_eq!(events.take(), expected);
    assert_eq!(denials.try_iter().collect::<Vec<_>>(), [true]);
}

async fn a_shadowed_queue_fills_as_it_would_and_delays_nobody(web: Framework) {
    let (gate, clock) = timed("1/10s queue 1");
    let (gate, events) = Events::of(gate.global().name("line").unwrap().shadow());
    let server = web.start(gate.clone()).await;
    assert_eq!(server.statuses(["/", "/"]).await, [200, 200]);
    until_queued(&gate).await;
    assert_eq!(server.get("/").await.status(), 200);
    assert_eq!(events.next().await.0, "admitted line shadow");
    assert_eq!(events.next().await.0, "shadowed line 429 10s shadow");
    clock.advance(Duration::from_secs(10));
    assert_eq!(events.next().await.0, "delayed line shadow");
}

async fn a_shadowed_charge_counts_only_admitted_requests(web: Framework) {
    for (trial, left, last) in [
        ("1/min", 0, "shadowed trial 429 60s shadow"),
        ("9/min", 7, "admitted trial shadow"),
    ] {
        let (gate, clock) = timed("2/min");
        let trial = Arc::new(limiter(trial, &clock));
        let charge = Charge::cost(1).limiter(trial.clone()).name("trial");
        let gate = gate.per_request(move |_| charge.clone().shadow().and(Charge::cost(1)));
        let (gate, events) = Events::of(gate.global());
        let server = web.start(gate).await;
        assert_eq!(
            server.get("/").await.items("ratelimit"),
            ["2/min: r=1 t=30"]
        );
        assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);
        assert_eq!(
            events.take()[2..],
            ["admitted 2/min", last, "denied 2/min 429 30s"]
        );
        assert_eq!(trial.available(&ClientKey::GLOBAL.scoped("~shadow")), left);
    }
}

async fn a_shadowed_gate_refunds_as_it_would(web: Framework) {
    let (gate, clock) = timed("1/10s queue 1");
    let (gate, events) = Events::of(gate.global().shadow().refund_if(|it| it.status == 500));
    let server = web.start(gate.clone()).await;
    server.statuses(["/status/500", "/"]).await;
    assert_eq!(events.take(), ["admitted 1/10s queue 1 shadow"; 2]);

    // This one has its response before its turn comes.
    assert_eq!(server.get("/status/500").await.status(), 500);
    until_queued(&gate).await;
    clock.advance(Duration::from_secs(10));
    assert_eq!(events.next().await.0, "delayed 1/10s queue 1 shadow");
    assert_eq!(gate.limiter().available(&ClientKey::GLOBAL), 1);
}

#[test]
fn a_proxy_that_is_not_trusted_is_warned_of_once() {
    let warnings = |gate: Gate, peer, header| {
        let log = logged(|| {
            status_from(&gate, Some(peer), &[]);
            for gate in [gate.clone(), gate] {
                status_from(&gate, Some(peer), &[(header, b"203.0.113.7")]);
            }
        });
        log.matches("trusted_proxies").count()
    };
    for peer in ["10.0.0.1:1", "172.31.0.1:1", "127.0.0.1:1", "[fd00::1]:1"] {
        for header in [XFF, "forwarded", "x-real-ip"] {
            assert_eq!(warnings(layer("9/s"), peer, header), 1, "{peer} {header}");
        }
    }
    assert_eq!(warnings(layer("9/s"), "172.32.0.1:1", XFF), 0);
    assert_eq!(warnings(layer("9/s"), "10.0.0.1:1", "accept"), 0);
    assert_eq!(
        warnings(behind_loopback(layer("9/s")), "10.0.0.1:1", XFF),
        0
    );
    let nobody = TrustedProxies::ranges([""]).unwrap();
    assert_eq!(
        warnings(layer("9/s").trusted_proxies(nobody), "10.0.0.1:1", XFF),
        1
    );
}
