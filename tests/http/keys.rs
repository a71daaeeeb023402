//! Whose bucket pays, how much, and what is given back.

use std::sync::Arc;

use futures_util::future::join_all;
use penstock::MockClock;
use penstock::http::{Charge, ClientKey, Headers};

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(
    connections_and_routes_share_the_limit,
    quotas_change_while_serving,
    a_header_key_falls_back_to_the_address_and_never_equals_one,
    a_long_key_is_refused_and_not_stored,
    two_different_keys_are_refused,
    a_closure_exempts_and_picks_the_cost_key_and_tier,
    a_response_can_earn_a_refund,
    a_refund_goes_to_the_bucket_that_paid,
);

const KEY: &str = "x-api-key";

async fn connections_and_routes_share_the_limit(web: Framework) {
    for headers in [Headers::Standard, Headers::None] {
        let server = web.start(layer("5/min").headers(headers)).await;
        let replies = join_all((0..10).map(|n| server.get(["/", "/status/200"][n % 2]))).await;
        let count = |status| replies.iter().filter(|r| r.status() == status).count();
        assert_eq!((count(200), count(429)), (5, 5));
    }
}

async fn quotas_change_while_serving(web: Framework) {
    let layer = layer("1/min");
    let server = web.start(layer.clone()).await;
    assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);

    layer.limiter().set_quota("3/min".parse().unwrap()).unwrap();
    let reply = server.get("/").await;
    assert_eq!(reply.items("ratelimit"), ["3/min: r=1 t=20"]);

    let client = layer.address_key(server.0.ip());
    let own = "60/min".parse().unwrap();
    layer.limiter().set_key_quota(&client, own).unwrap();
    let reply = server.get("/").await;
    assert_eq!(reply.items("ratelimit-policy"), ["60/min: q=60 w=60"]);
    assert_eq!(reply.items("ratelimit"), ["60/min: r=57 t=1"]);
}

async fn a_header_key_falls_back_to_the_address_and_never_equals_one(web: Framework) {
    let layer = layer("1/min").key_by_header("X-API-Key").unwrap();
    let server = web.start(layer.clone()).await;
    let keys = ["a", "a", "A", "127.0.0.1", "é", "é"];
    let statuses = server.statuses_by(KEY, keys).await;
    assert_eq!(statuses, [200, 429, 200, 200, 200, 429]);
    assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);
    assert_eq!(server.statuses_by(KEY, [""]).await, [429]);

    layer.limiter().reset(&ClientKey::from("a"));
    assert_eq!(server.statuses_by(KEY, ["a"]).await, [200]);
}

async fn a_long_key_is_refused_and_not_stored(web: Framework) {
    let (longest, over) = ("k".repeat(256), "k".repeat(257));
    let by_header = layer("5/min").key_by_header(KEY).unwrap();
    let by_closure = layer("5/min").per_request(|r| Charge::cost(1).key(r.header(KEY).unwrap()));
    for layer in [by_header, by_closure] {
        let server = web.start(layer.clone()).await;
        let reply = server.send("/", &[(KEY, &over)]).await;
        assert_eq!((reply.status(), layer.limiter().len()), (400, 0));
        assert!(reply.detail().contains("256 bytes"));
        assert_eq!(server.statuses_by(KEY, [&longest]).await, [200]);

        assert!(layer.clone().max_key_bytes(0).is_err());
        let server = web.start(layer.max_key_bytes(257).unwrap()).await;
        assert_eq!(server.statuses_by(KEY, [&over]).await, [200]);
    }
}

async fn two_different_keys_are_refused(web: Framework) {
    let server = web.start(layer("5/min").key_by_header(KEY).unwrap()).await;
    let reply = server.send("/", &[(KEY, "made-up"), (KEY, "real")]).await;
    assert_eq!(reply.status(), 400);
    assert!(reply.detail().contains("several values"));
    let reply = server.send("/", &[(KEY, "real"), (KEY, "real")]).await;
    assert_eq!(reply.status(), 200);
}

#[tokio::test]
async fn an_address_limit_in_front_stops_made_up_keys() {
    let by_key = layer("5/min").key_by_header(KEY).unwrap().name("key");
    let by_address = layer("3/min").name("address").unwrap();
    let server = Server::of(routes().layer(by_key.unwrap()).layer(by_address)).await;
    let items = server.send("/", &[(KEY, "a")]).await.items("ratelimit");
    assert_eq!(items, ["key: r=4 t=12", "address: r=2 t=20"]);
    let statuses = server.statuses_by(KEY, ["b", "c", "d"]).await;
    assert_eq!(statuses, [200, 200, 429]);
}

#[test]
fn a_global_bucket_is_for_everyone_and_needs_no_address() {
    let layer = layer("2/min").global();
    let peers = [None, Some("192.0.2.1:1"), Some("192.0.2.2:1")];
    let statuses = peers.map(|peer| status_from(&layer, peer, &[]));
    assert_eq!(statuses, [200, 200, 429]);
    assert_eq!(layer.limiter().available(&ClientKey::GLOBAL), 0);
}

async fn a_closure_exempts_and_picks_the_cost_key_and_tier(web: Framework) {
    let pro = Arc::new(limiter("100/min", &MockClock::new()));
    let layer = layer("6/min").per_request(move |request| match request.uri().path() {
        "/health" => Charge::exempt(),
        "/search" => Charge::cost(5),
        "/pro" => Charge::cost(10).key("ada").limiter(pro.clone()),
        _ => Charge::cost(1),
    });
    let server = web.start(layer).await;
    let statuses = server.statuses(["/search", "/search", "/", "/"]).await;
    assert_eq!(statuses, [200, 429, 200, 429]);
    let exempt = server.get("/health").await;
    assert_eq!((exempt.status(), exempt.header("ratelimit")), (200, None));
    let items = server.get("/pro").await.items("ratelimit");
    assert_eq!(items, ["100/min: r=90 t=1"]);
}

async fn a_response_can_earn_a_refund(web: Framework) {
    for headers in [Headers::Standard, Headers::None] {
        let layer = layer("2/min").headers(headers);
        let server = web
            .start(layer.refund_if(|reply| reply.status != 401))
            .await;
        let (good, bad) = ("/status/200", "/status/401");
        let statuses = server.statuses([bad, good, good, bad, good, good]).await;
        // The layer's own 429 passes the test too, but took nothing and so gives nothing.
        assert_eq!(statuses, [401, 200, 200, 401, 429, 429]);
    }
}

async fn a_refund_goes_to_the_bucket_that_paid(web: Framework) {
    let tier = Arc::new(limiter("10/min", &MockClock::new()));
    let charge = Charge::cost(3).key("ada").limiter(tier.clone());
    let layer = layer("1/min").per_request(move |_| charge.clone());
    let server = web
        .start(layer.refund_if(|reply| reply.status.is_server_error()))
        .await;
    assert_eq!(server.statuses(["/", "/status/503"]).await, [200, 503]);
    assert_eq!(tier.available(&ClientKey::from("ada")), 7);
}
