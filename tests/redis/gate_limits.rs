//! The gate's permits, reserves and blocks on Redis.

use std::time::Duration;

use http::Request;
use penstock::RedisInFlightLimiter;
use penstock::http::{Admission, Charge, ClientKey, Gate, Store, Verdict, WhenDown};

use crate::injected::{advance, paused};
use crate::layer::status;
use crate::server::Server;
use crate::suite::quota;
use crate::{builder, seconds};

/// A request that stays in flight, or the status that refuses it.
async fn enter<L: Clone>(gate: &Gate<L>, path: &str) -> Result<Admission, u16> {
    let (head, ()) = Request::get(path).body(()).unwrap().into_parts();
    match gate.check(&head, None).await {
        Verdict::Admit(admission) => Ok(admission),
        Verdict::Refuse(reply) => Err(reply.status().as_u16()),
    }
}

#[tokio::test]
async fn gates_share_each_plans_permits() {
    let server = Server::start();
    let limiters = [(); 2].map(|()| builder("100/3650day").url(&server.url()).unwrap());
    let gates = limiters.clone().map(|limiter| {
        Gate::with_limiter(limiter).per_request(|request| match request.uri().path() {
            "/pro" => Charge::cost(1).key("pro").max_in_flight(3),
            _ => Charge::cost(1).key("free").max_in_flight(1),
        })
    });
    for (plan, most) in [("free", 1), ("pro", 3)] {
        let (path, key, mut held) = (format!("/{plan}"), ClientKey::from(plan), Vec::new());
        for gate in gates.iter().cycle().take(most) {
            held.push(enter(gate, &path).await.unwrap());
        }
        for gate in &gates {
            assert_eq!(enter(gate, &path).await.unwrap_err(), 429);
        }
        let permits = RedisInFlightLimiter::beside(&limiters[1], 1).unwrap();
        assert_eq!(permits.in_flight(&key).await, Ok(most as u32));
        assert_eq!(limiters[0].available(&key).await, Ok(100 - most as u64));
        drop(held.remove(0));
        assert!(enter(&gates[0], &path).await.is_ok());
    }
    limiters[0].flush().await.unwrap();
    limiters[1].flush().await.unwrap();
}

#[tokio::test]
async fn each_choice_holds_for_permits_while_redis_is_down() {
    let mut server = Server::start();
    server.kill();
    for (choice, expected) in [
        (WhenDown::Local, [200, 429]),
        (WhenDown::Allow, [200, 200]),
        (WhenDown::Deny, [503, 503]),
    ] {
        let store = Store::redis(builder("100/day").url(&server.url()).unwrap(), choice);
        let gate = Gate::with_limiter(store).global().max_in_flight(1).unwrap();
        let both = [enter(&gate, "/").await, enter(&gate, "/").await];
        assert_eq!(both.map(|entered| entered.err().unwrap_or(200)), expected);
    }
}

#[tokio::test]
async fn a_background_charge_leaves_its_reserve_on_redis_and_in_the_fallback() {
    for is_down in [false, true] {
        let mut server = Server::start();
        if is_down {
            server.kill();
        }
        let gate = Gate::with_limiter(builder("5/day").url(&server.url()).unwrap());
        let gate = gate
            .global()
            .per_request(|request| match request.uri().path() {
                "/batch" => Charge::cost(1).background(3),
                _ => Charge::cost(1),
            });
        for (path, expected) in [("/batch", 2), ("/", 3)] {
            let mut admitted = 0;
            for _ in 0..5 {
                admitted += usize::from(enter(&gate, path).await.is_ok());
            }
            assert_eq!(admitted, expected, "{path} {is_down}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_reaches_a_scope_and_leaves_the_clients_plan_alone() {
    let ((server, redis), plan) = (paused(), quota("7/day fixed"));
    let limiter = redis.limiter("100/day");
    let gate = Gate::with_limiter(limiter.clone()).global();
    let gate = gate.per_request(|_| Charge::cost(1).scope("search"));
    limiter.try_acquire_with("global", 1, &plan).await.unwrap();
    assert_eq!(status(&gate).await, 200);
    assert_eq!(limiter.standing("global").await.unwrap().quota(), plan);

    limiter.block("global", seconds(60)).await.unwrap();
    assert_eq!(status(&gate).await, 429);
    limiter.flush().await.unwrap();
    assert_eq!(status(&gate).await, 429);
    let before = server.scripts();
    for _ in 0..20 {
        assert_eq!(status(&gate).await, 429);
    }
    assert_eq!(server.scripts(), before, "a flood stays on its server");
    limiter.unblock("global").await.unwrap();
    assert_eq!(status(&gate).await, 200);
    assert_eq!(limiter.available("in:6:search:global").await, Ok(98));
}

#[tokio::test(start_paused = true)]
async fn a_scope_keeps_its_lease_and_hears_of_a_block() {
    let (server, redis) = paused();
    let (leased, elsewhere) = (redis.leased("100000/day"), redis.limiter("100000/day"));
    let gate = Gate::with_limiter(leased.clone()).global();
    let gate = gate.per_request(|_| Charge::cost(1).scope("search"));
    for _ in 0..1_000 {
        assert_eq!(status(&gate).await, 200);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    assert!(server.scripts() < 100, "{}", server.scripts());

    leased.block("global", seconds(60)).await.unwrap();
    assert_eq!(status(&gate).await, 429);
    leased.unblock("global").await.unwrap();
    assert_eq!(status(&gate).await, 200);
    elsewhere.block("global", seconds(60)).await.unwrap();
    advance(900).await;
    assert_eq!(status(&gate).await, 429);
}
