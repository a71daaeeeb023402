//! Plans, blocks, and refunds that belong to their grants.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::{Request, Response};
use penstock::Quota;
use penstock::http::{Charge, ClientKey, Headers};
use tower::{Layer, Service, service_fn};

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(
    a_charge_carries_its_plan,
    a_plan_out_of_range_is_the_servers_fault,
    a_block_is_told_in_every_header,
    a_queue_delays_and_starts_no_block,
);

async fn a_charge_carries_its_plan(web: Framework) {
    let gate = layer("1/day").per_request(|request| {
        let plan: Quota = request.header("plan").unwrap().parse().unwrap();
        Charge::cost(1).quota(plan)
    });
    let server = web.start(gate).await;
    assert_eq!(
        server.statuses_by("plan", ["2/day"; 3]).await,
        [200, 200, 429]
    );
    let reply = server.send("/", &[("plan", "100/s and 10/day")]).await;
    assert_eq!(reply.items("ratelimit")[1], "10/day: r=7 t=8640");
    assert_eq!(server.statuses_by("plan", ["2/day"]).await, [429]);

    let reply = server.send("/", &[("plan", "unlimited")]).await;
    assert_eq!((reply.status(), reply.header("ratelimit")), (200, None));
    let reply = server.send("/", &[("plan", "0/s")]).await;
    assert_eq!((reply.status(), reply.header("retry-after")), (429, None));
    assert_eq!(reply.items("ratelimit-policy"), ["0/s: q=0 w=1"]);
}

async fn a_plan_out_of_range_is_the_servers_fault(web: Framework) {
    let bad = Charge::cost(1)
        .scope("s")
        .quota(Quota::new(1, Duration::ZERO));
    let gate = layer("5/day")
        .global()
        .per_request(move |_| Charge::cost(1).and(bad.clone()));
    assert_eq!(web.start(gate.clone()).await.get("/").await.status(), 500);
    assert_eq!(gate.limiter().available(&ClientKey::GLOBAL), 5);
}

async fn a_block_is_told_in_every_header(web: Framework) {
    let (gate, clock) = timed("1/min block 1h");
    let server = web.start(gate.clone().name("n").unwrap()).await;
    assert_eq!(server.get("/").await.status(), 200);
    assert_eq!(server.get("/").await.header("retry-after"), Some("3600"));
    clock.advance(Duration::from_secs(600));
    let reply = server.get("/").await;
    assert_eq!(reply.header("retry-after"), Some("3000"));
    assert_eq!(reply.items("ratelimit"), ["n: r=0 t=3000"]);
    assert_eq!(reply.json()["violated-policies"][0], "n");

    let reply = web
        .start(gate.headers(Headers::Legacy))
        .await
        .get("/")
        .await;
    let told = ["x-ratelimit-remaining", "x-ratelimit-reset"].map(|name| reply.header(name));
    assert_eq!(told, [Some("0"), Some("3000")]);
}

async fn a_queue_delays_and_starts_no_block(web: Framework) {
    let gate = penstock::http::Gate::new("20/s burst 1 queue 5 block 1h".parse().unwrap());
    let server = web.start(gate.unwrap()).await;
    assert_eq!(server.statuses(["/"; 3]).await, [200; 3]);
}

/// Three successes run from 0 to 62 s, by when time has given their tokens back already.
#[tokio::test]
async fn a_late_refund_does_not_return_what_time_has_returned() {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        let (gate, clock) = timed(&format!("3/min {kind}"));
        let gate = gate.global().refund_if(|reply| reply.status.is_success());
        let mut service = gate.layer(service_fn(|request: Request<u16>| async move {
            Ok::<_, Infallible>(
                Response::builder()
                    .status(*request.body())
                    .body(())
                    .unwrap(),
            )
        }));
        let successes = [(); 3].map(|()| service.call(Request::new(200)));
        let mut guess = async || {
            let mut admitted = 0;
            while service.call(Request::new(401)).await.unwrap().status() == 401 {
                admitted += 1;
            }
            admitted
        };
        clock.advance(Duration::from_secs(61));
        let before = guess().await;
        clock.advance(Duration::from_secs(1));
        for success in successes {
            assert_eq!(success.await.unwrap().status(), 200);
        }
        clock.advance(Duration::from_secs(1));
        assert_eq!(before + guess().await, 3, "{kind}");
    }
}
