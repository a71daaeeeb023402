//! Several charges for one request, scopes and refusals.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use penstock::http::{Charge, ClientKey, Gate, Headers, StatusCode, Verdict};
use penstock::{KeyedLimiter, MockClock, Quota};
use serde_json::json;

use crate::frameworks::{Framework, User};
use crate::server::*;
use crate::watch::{Events, until};

through_each_framework!(
    a_denial_by_one_charge_costs_the_others_nothing,
    the_longest_wait_of_all_charges_is_told,
    racing_requests_pay_all_their_charges_or_none,
    two_closures_both_apply,
    charges_on_one_bucket_add_up,
    a_request_that_waits_pays_its_other_charges_when_it_goes_through,
    a_scope_keeps_the_clients_key,
    a_charge_can_refuse_with_any_status,
    closures_see_the_same_request_in_each_framework,
    a_handler_settles_the_real_cost,
    a_charges_name_stays_text,
    a_shadow_charge_never_draws_on_an_enforced_bucket,
    two_quotas_for_one_bucket_get_a_500_that_names_the_cure,
    a_block_on_a_client_covers_its_scopes,
    background_requests_are_shed_first,
);

type Shared = Arc<KeyedLimiter<ClientKey>>;

/// A gate that charges the address under `own`, and then everyone under `global`.
fn with_global(own: &str, global: &str) -> (Gate, Shared, MockClock) {
    let (gate, clock) = timed(own);
    let everyone = Arc::new(limiter(global, &clock));
    let global = Charge::cost(1).key(ClientKey::GLOBAL).name("global");
    let both = Charge::cost(1)
        .name("own")
        .and(global.limiter(everyone.clone()));
    (gate.per_request(move |_| both.clone()), everyone, clock)
}

fn left(gate: &Gate, server: Server) -> u64 {
    gate.limiter().available(&gate.address_key(server.0.ip()))
}

async fn a_denial_by_one_charge_costs_the_others_nothing(web: Framework) {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        for headers in [Headers::Standard, Headers::None] {
            let (gate, _, _) = with_global(&format!("5/day {kind}"), "1/min");
            let server = web.start(gate.clone().headers(headers)).await;
            assert_eq!(server.statuses(["/"; 5]).await, [200, 429, 429, 429, 429]);
            assert_eq!(left(&gate, server), 4, "{kind}");
        }
    }
    let (gate, everyone, _) = with_global("1/day", "5/min");
    let server = web.start(gate).await;
    let items = server.get("/").await.items("ratelimit");
    assert_eq!(items, ["own: r=0 t=86400", "global: r=4 t=12"]);
    assert_eq!(
        server.get("/").await.items("ratelimit"),
        ["own: r=0 t=86400"]
    );
    assert_eq!(everyone.available(&ClientKey::GLOBAL), 4);
}

async fn the_longest_wait_of_all_charges_is_told(web: Framework) {
    for (own, global) in [("1/10s", "1/min"), ("1/min", "1/10s")] {
        let (gate, _, clock) = with_global(own, global);
        let server = web.start(gate).await;
        server.get("/").await;
        let reply = server.get("/").await;
        assert_eq!(reply.header("retry-after"), Some("60"));
        assert_eq!(reply.json()["violated-policies"], json!(["own", "global"]));
        clock.advance(Duration::from_secs(60));
        assert_eq!(server.get("/").await.status(), 200);
    }
}

async fn racing_requests_pay_all_their_charges_or_none(web: Framework) {
    let (gate, everyone, _) = with_global("100/day", "7/day");
    let server = web.start(gate.clone()).await;
    let replies = join_all((0..40).map(|_| server.get("/"))).await;
    assert_eq!(replies.iter().filter(|it| it.status() == 200).count(), 7);
    assert_eq!(
        (left(&gate, server), everyone.available(&ClientKey::GLOBAL)),
        (93, 0)
    );
}

async fn two_closures_both_apply(web: Framework) {
    let gate = layer("3/min").per_request(|_| Charge::cost(1));
    let gate = gate.per_request(|request| match request.header("key") {
        Some(key) => Charge::cost(2).key(key),
        None => Charge::exempt(),
    });
    let server = web.start(gate).await;
    let statuses = server.statuses_by("key", ["a", "a", "b"]).await;
    assert_eq!(statuses, [200, 429, 200]);
    assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);
}

async fn charges_on_one_bucket_add_up(web: Framework) {
    let twice =
        |cost| layer("5/min").per_request(move |_| Charge::cost(cost).and(Charge::cost(cost)));
    let reply = web.start(twice(2)).await.get("/").await;
    assert_eq!(reply.items("ratelimit"), ["5/min: r=1 t=12"]);
    for cost in [3, 1 << 63] {
        let reply = web.start(twice(cost)).await.get("/").await;
        assert_eq!((reply.status(), reply.header("retry-after")), (429, None));
    }
}

async fn a_request_that_waits_pays_its_other_charges_when_it_goes_through(web: Framework) {
    let (gate, everyone, clock) = with_global("5/day", "1/10s queue 1");
    let server = web.start(gate.clone()).await;
    let wait = || everyone.try_acquire(&ClientKey::GLOBAL, 1).unwrap_err();
    let queued = async || wait().retry_after() > Some(Duration::from_secs(15));
    assert_eq!(server.get("/").await.status(), 200);

    let waiting = tokio::spawn(server.get("/"));
    until(queued).await;
    assert_eq!(
        (server.get("/").await.status(), left(&gate, server)),
        (429, 4)
    );
    clock.advance(Duration::from_secs(10));
    assert_eq!(
        (waiting.await.unwrap().status(), left(&gate, server)),
        (200, 3)
    );

    // If the other charge is refused by then, the one waited for is given back.
    let waiting = tokio::spawn(server.get("/"));
    until(queued).await;
    gate.limiter()
        .take_up_to(&gate.address_key(server.0.ip()), 3);
    clock.advance(Duration::from_secs(10));
    assert_eq!(waiting.await.unwrap().status(), 429);
    assert_eq!(everyone.available(&ClientKey::GLOBAL), 1);
}

async fn a_scope_keeps_the_clients_key(web: Framework) {
    let gate = behind_loopback(layer("1/min")).per_request(|request| match request.uri().path() {
        "/" => Charge::cost(1),
        path => Charge::cost(1).scope(path[1..].to_owned()),
    });
    let server = web.start(gate.clone()).await;
    let mut admitted = Vec::new();
    for path in ["/search", "/login", "/"] {
        for host in 1..=50 {
            let client = format!("2001:db8::{host}");
            if server.send(path, &[(XFF, &client)]).await.status() == 200 {
                admitted.push((path, host));
            }
        }
    }
    assert_eq!(admitted, [("/search", 1), ("/login", 1), ("/", 1)]);
    assert_eq!(server.get("/search").await.status(), 200);

    let client = gate.address_key("2001:db8::7".parse().unwrap());
    let left = ["search", "other"].map(|scope| gate.limiter().available(&client.scoped(scope)));
    assert_eq!(left, [0, 1]);
    let too_long = format!("/{}", "s".repeat(257));
    assert_eq!(server.get(&too_long).await.status(), 400);
}

async fn a_charge_can_refuse_with_any_status(web: Framework) {
    let gate = layer("5/min").per_request(|_| Charge::cost(1));
    let gate = gate.per_request(|request| {
        Charge::refuse(request.uri().path()[1..].parse::<StatusCode>().unwrap())
    });
    let server = web.start(gate.clone()).await;
    assert_eq!(server.statuses(["/451", "/204"]).await, [451, 204]);
    let reply = server.get("/403").await;
    assert_eq!(
        (reply.status(), &reply.json()["title"]),
        (403, &json!("Forbidden"))
    );
    let reply = server
        .send("/403", &[("content-type", "application/grpc")])
        .await;
    assert_eq!(
        (reply.status(), reply.header("grpc-status")),
        (200, Some("7"))
    );
    assert_eq!(left(&gate, server), 5);
}

async fn closures_see_the_same_request_in_each_framework(web: Framework) {
    let gate = layer("1/min").global().per_request(|_| Charge::cost(2));
    let gate = gate.denial_body("text/plain".parse().unwrap(), |denial| {
        let it = denial.request();
        let lines: Vec<_> = it.headers().get_all("a").iter().collect();
        let user = it.extension::<User>().unwrap().0;
        let (address, key) = (it.client_address().unwrap(), it.address_key().unwrap());
        let (first, bad) = (it.header("A"), [it.header("b"), it.header("no name")]);
        format!(
            "{} {} {lines:?} {first:?} {bad:?} {user} {address} {key}",
            it.method(),
            it.uri()
        )
    });
    let headers = [("a", "1"), ("a", "2"), ("b", "é"), ("user", "ada")];
    let reply = web.start(gate).await.send("/p?q=1", &headers).await;
    let expected = r#"GET /p?q=1 ["1", "2"] Some("1") [None, None] ada 127.0.0.1 127.0.0.1"#;
    assert_eq!(reply.0.body(), expected);
}

async fn a_handler_settles_the_real_cost(web: Framework) {
    let gate = layer("100/day").headers(Headers::None).attach_grants();
    let gate = gate.per_request(|request| match request.header("free") {
        Some(_) => Charge::exempt(),
        None => Charge::cost(10),
    });
    // A grant is settled once, so this gives nothing more back.
    let server = web
        .start(gate.clone().refund_if(|it| it.status == 200))
        .await;
    assert_eq!(server.get("/settle/3").await.0.body(), "127.0.0.1");
    assert_eq!(left(&gate, server), 97);
    server.get("/settle/40").await;
    assert_eq!(left(&gate, server), 57);
    assert_eq!(
        server.get(&format!("/settle/{}", u64::MAX)).await.status(),
        422
    );
    assert_eq!(left(&gate, server), 47);
    assert_eq!(server.send("/settle/1", &[("free", "")]).await.0.body(), "");
}

#[tokio::test]
async fn a_handler_finds_the_grants_of_every_gate_in_front() {
    let handler = async |grants: axum::Extension<penstock::http::Grants>| {
        let left = |name| grants.named(name).unwrap().standing().unwrap().remaining();
        format!(
            "{:?} {} {}",
            grants.first().unwrap().name(),
            left("outer"),
            left("inner")
        )
    };
    let gate = |quota, name| layer(quota).name(name).unwrap().attach_grants();
    let app = axum::Router::new()
        .fallback(handler)
        .layer(gate("9/min", "inner"));
    let reply = Server::of(app.layer(gate("5/min", "outer")))
        .await
        .get("/")
        .await;
    assert_eq!(reply.0.body(), r#"Some("outer") 4 8"#);
}

async fn a_charges_name_stays_text(web: Framework) {
    let gate = layer("1/min").per_request(|_| Charge::cost(2).name("é\"\r\nb: c"));
    let reply = web.start(gate).await.get("/").await;
    assert_eq!(reply.items("ratelimit"), ["%C3%A9\"%0D%0Ab: c: r=1 t=0"]);
    assert_eq!(
        reply.json()["violated-policies"],
        json!(["%C3%A9\"%0D%0Ab: c"])
    );
}

#[test]
fn keys_have_a_stable_form() {
    let gate = layer("1/s");
    let address = |text: &str| gate.address_key(text.parse().unwrap());
    let rows: [(ClientKey, &[u8]); 7] = [
        (ClientKey::GLOBAL, &[0]),
        (address("192.0.2.1"), &[1, 192, 0, 2, 1]),
        (address("2001:db8::1"), &[2, 0x20, 1, 0xd, 0xb8]),
        (address("::1"), &[2]),
        ("".into(), &[3]),
        (b"\xffa"[..].into(), b"\x03\xffa"),
        (ClientKey::from("b").scoped("a"), b"\x04a\xff\x03b"),
    ];
    for (key, bytes) in rows {
        assert_eq!(key.to_bytes(), bytes);
        assert_eq!(ClientKey::from_bytes(bytes).as_ref(), Some(&key));
        let json = serde_json::to_string(&key).unwrap();
        assert_eq!(serde_json::from_str::<ClientKey>(&json).unwrap(), key);
    }
    let bad: [&[u8]; 7] = [
        &[],
        &[0, 0],
        &[1, 2],
        &[2; 18],
        &[4, 97],
        &[4, 0xc3, 255, 0],
        &[5],
    ];
    assert_eq!(bad.map(ClientKey::from_bytes), [const { None }; 7]);
}

async fn a_shadow_charge_never_draws_on_an_enforced_bucket(web: Framework) {
    let trial: Arc<Quota> = Arc::new("5/h block 1h".parse().unwrap());
    let scoped_key = ClientKey::GLOBAL.scoped("export");
    for (charge, scope) in [
        (Charge::cost(1), "~shadow"),
        (Charge::cost(1).scope("export"), "~shadow:export"),
        (Charge::cost(1).key(scoped_key), "~shadow:export"),
    ] {
        let both = charge.clone().and(charge.quota(trial.clone()).shadow());
        let gate = layer("100/h").global().per_request(move |_| both.clone());
        let server = web.start(gate.clone()).await;
        assert_eq!(server.statuses(["/"; 100]).await, [200; 100]);
        assert_eq!(server.get("/").await.status(), 429);
        let shadowed = gate.limiter().standing(&ClientKey::GLOBAL.scoped(scope));
        assert!(shadowed.blocked_for().is_some());
    }
}

async fn two_quotas_for_one_bucket_get_a_500_that_names_the_cure(web: Framework) {
    let plan = |quota: &str| (Charge::cost(1).key("o")).quota(quota.parse::<Quota>().unwrap());
    for both in [
        plan("3/min").and(plan("10000/min")),
        plan("10000/min").and(plan("3/min")),
        Charge::cost(1).key("o").and(plan("10000/min")),
    ] {
        let gate = layer("3/min").per_request(move |_| both.clone());
        let reply = web.start(gate.clone()).await.get("/").await;
        assert_eq!(reply.status(), 500);
        assert!(reply.detail().contains("scope"));
        assert!(gate.limiter().is_empty());
    }
    for (both, served) in [
        (plan("4/min").and(plan("4/min")), 2),
        (plan("3/min").and(plan("10000/min").scope("a")), 3),
    ] {
        let server = web.start(layer("1/min").per_request(move |_| both.clone()));
        let statuses = server.await.statuses(["/"; 5]).await;
        assert_eq!(statuses.iter().filter(|&&it| it == 200).count(), served);
    }
}

async fn a_block_on_a_client_covers_its_scopes(web: Framework) {
    let (gate, clock) = timed("5/day");
    let gate = gate.per_request(|_| Charge::cost(1).scope("export"));
    let (gate, events) = Events::of(gate.attach_grants());
    let server = web.start(gate.clone()).await;
    let (limiter, client) = (gate.limiter(), gate.address_key(server.0.ip()));
    let plan: Quota = "100/day".parse().unwrap();
    limiter.try_acquire_with(&client, 100, &plan).unwrap();

    // The look at the plain key is no charge: it shows nowhere, and leaves the key's plan alone.
    let reply = server.get("/settle/1").await;
    assert_eq!(reply.0.body(), r#"127.0.0.1 in "export""#);
    assert_eq!(reply.items("ratelimit").len(), 1);
    assert_eq!(events.take(), ["admitted 5/day"]);
    assert_eq!(limiter.standing(&client).quota(), plan);

    limiter.block(&client, Duration::from_secs(600)).unwrap();
    let reply = server.get("/").await;
    assert_eq!(
        (reply.status(), reply.header("retry-after")),
        (429, Some("600"))
    );
    assert_eq!(limiter.available(&client.scoped("export")), 4);
    clock.advance(Duration::from_secs(600));
    assert_eq!(server.get("/").await.status(), 200);
}

async fn background_requests_are_shed_first(web: Framework) {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        let gate = layer(&format!("5/day {kind}")).per_request(|request| {
            let reserve = request.uri().path()[1..].parse().unwrap();
            Charge::cost(1).background(reserve)
        });
        let server = web.start(gate).await;
        let statuses = server.statuses(["/3", "/3", "/3", "/1", "/1", "/1", "/0", "/0"]);
        assert_eq!(statuses.await, [200, 200, 429, 200, 200, 429, 200, 429]);
    }
    let gate = layer("5/5min").per_request(|_| Charge::cost(2).background(3));
    let server = web.start(gate).await;
    server.get("/").await;
    let reply = server.get("/").await;
    assert_eq!(reply.header("retry-after"), Some("120"));
    assert_eq!(reply.json()["violated-policies"], json!(["5/5min"]));
}

#[tokio::test]
async fn an_urgent_request_passes_one_that_waits_in_the_background() {
    let (gate, clock) = timed("3/3min queue 5");
    let gate = (gate.global().max_wait(Duration::MAX)).per_request(|request| {
        Charge::cost(1).background(if request.method() == "PUT" { 2 } else { 0 })
    });
    let [urgent, bulk] = ["GET", "PUT"].map(|method| {
        let request = http::Request::builder().method(method).body(());
        request.unwrap().into_parts().0
    });
    let is_admitted = |verdict| matches!(verdict, Some(Verdict::Admit(_)));
    assert!(is_admitted(gate.check(&bulk, None).now_or_never()));
    let mut waiting = Box::pin(gate.check(&bulk, None));
    assert!(waiting.as_mut().now_or_never().is_none());
    assert!(is_admitted(gate.check(&urgent, None).now_or_never()));
    clock.advance(Duration::from_secs(120));
    assert!(is_admitted(Some(soon(waiting).await)));
}

#[tokio::test]
async fn a_late_settlement_is_charged_under_the_requests_plan() {
    let (gate, clock) = timed("unlimited");
    let plan: Quota = "1000000/day".parse().unwrap();
    let charge = Charge::cost(1).quota(plan.clone());
    let gate = (gate.global().attach_grants()).per_request(move |_| charge.clone());
    let (request, ()) = http::Request::new(()).into_parts();
    let Verdict::Admit(admission) = gate.check(&request, None).await else {
        panic!("the bucket is full");
    };
    clock.advance(Duration::from_secs(30));
    gate.limiter().sweep();
    assert!(gate.limiter().is_empty());
    admission.grants().first().unwrap().settle(500_001).unwrap();
    let standing = gate.limiter().standing_with(&ClientKey::GLOBAL, &plan);
    assert_eq!(standing.unwrap().remaining(), 500_000);
}
