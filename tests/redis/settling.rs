//! Settlements and grants through a shutdown, a stall and an outage.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use penstock::http::{Charge, ClientKey, Gate, Grant, Grants, Store, WhenDown};
use penstock::{ErrorKind, RedisLimiter};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};

use crate::layer::status;
use crate::runtimes::runtime;
use crate::server::{Server, cluster};
use crate::suite::quota;
use crate::{builder, denial, eventually, failure, seconds};

const MONTH: &str = "1000000/3650day fixed";
const DEADLINE: Duration = Duration::from_millis(250);

/// The grant of a request with this estimate.
async fn admitted(limiter: &RedisLimiter, estimate: u64) -> Grant {
    let gate = Gate::with_limiter(limiter.clone()).global().attach_grants();
    grant_of(&gate.per_request(move |_| Charge::cost(estimate))).await
}

async fn grant_of(gate: &Gate<RedisLimiter>) -> Grant {
    let grant = Arc::new(Mutex::new(None));
    let inner = service_fn(|request: Request<()>| {
        *grant.lock().unwrap() = request
            .extensions()
            .get::<Grants>()
            .unwrap()
            .first()
            .cloned();
        async { Ok::<_, std::convert::Infallible>(Response::new(())) }
    });
    gate.layer(inner).oneshot(Request::new(())).await.unwrap();
    grant.lock().unwrap().take().expect("it was refused")
}

async fn billed(server: &Server) -> u64 {
    let observer = builder(MONTH).url(&server.url()).unwrap();
    1_000_000 - observer.available("global").await.unwrap()
}

/// A limiter with a short time-out, which has connected.
async fn impatient(server: &Server, quota: &str) -> RedisLimiter {
    let limiter = builder(quota).timeout(DEADLINE).url(&server.url()).unwrap();
    eventually("it connects", async || limiter.available("a").await.is_ok()).await;
    limiter
}

#[test]
fn a_runtime_that_ends_waits_for_its_settlements() {
    /// Settles as a stream does that its runtime drops.
    struct SettlesOnDrop(Grant);
    impl Drop for SettlesOnDrop {
        fn drop(&mut self) {
            self.0.settle(100).unwrap();
        }
    }
    let server = Server::start();
    for round in 1..=10 {
        let ending = match round % 2 {
            0 => runtime(),
            _ => tokio::runtime::Runtime::new().unwrap(),
        };
        let limiter = builder(MONTH).url(&server.url()).unwrap();
        ending.block_on(async {
            let stream = SettlesOnDrop(admitted(&limiter, 1_000).await);
            tokio::spawn(async move {
                std::future::pending::<()>().await;
                drop(stream)
            });
            let grant = admitted(&limiter, 1_000).await;
            server.run("CLIENT PAUSE 100 WRITE");
            grant.settle(9_000).unwrap();
        });
        drop((limiter, ending));
        // Unlike a script, this is answered during the pause.
        let stored = server.query::<Vec<u8>>("GET test{}global");
        assert_eq!(runtime().block_on(billed(&server)), round * 9_100);
        assert_eq!(server.query::<Vec<u8>>("GET test{}global"), stored);
    }
}

#[tokio::test]
async fn an_estimate_that_the_fallback_served_does_not_stay() {
    let server = Server::start();
    let limiter = impatient(&server, MONTH).await;
    server.signal("STOP");
    admitted(&limiter, 50_000).await.settle(100).unwrap();
    server.signal("CONT");
    limiter.flush().await.unwrap();
    assert_eq!(billed(&server).await, 0);
    assert!(
        server.info("cmdstat_set:calls=") > 0.0,
        "the script ran late"
    );
}

#[tokio::test]
async fn a_grant_that_reaches_no_caller_is_given_back() {
    let server = Server::start();
    for text in [
        "100/3650day",
        "100/3650day fixed",
        "100/3650day sliding",
        "100/3650day log",
        "100/3650day fixed and 500/3650day log",
    ] {
        server.run("FLUSHALL");
        let limiter = impatient(&server, text).await;
        limiter.charge("a", 30).await.unwrap();
        server.signal("STOP");
        // The first goes alone, and the others through a lane.
        let calls = join_all(["a", "a", "b"].map(|key| limiter.try_acquire(key, 5))).await;
        assert!(
            calls
                .into_iter()
                .all(|call| failure(call) == ErrorKind::Timeout)
        );
        assert!(
            timeout(Duration::from_millis(20), limiter.acquire("a", 7))
                .await
                .is_err()
        );
        assert!(
            timeout(Duration::from_millis(20), limiter.take_up_to("a", 9))
                .await
                .is_err()
        );
        server.signal("CONT");
        limiter.flush().await.unwrap();
        let observer = builder(text).url(&server.url()).unwrap();
        let left = join_all(["a", "b"].map(|key| observer.available(key))).await;
        assert_eq!(left, [Ok(70), Ok(100)], "{text}");
    }
}

#[tokio::test]
async fn an_answer_that_has_come_but_is_never_read_is_given_back() {
    let server = Server::start();
    let limiter = builder(MONTH).url(&server.url()).unwrap();
    let mut calls = Box::pin(join_all(
        [1, 20].map(|cost| limiter.try_acquire("global", cost)),
    ));
    assert!(futures_util::poll!(&mut calls).is_pending());
    eventually("the lane's call has run", async || {
        billed(&server).await >= 20
    })
    .await;
    limiter.available("global").await.unwrap();
    drop(calls);
    limiter.flush().await.unwrap();
    assert_eq!(billed(&server).await, 0);
}

#[tokio::test]
async fn a_settlement_outlasts_a_stall_a_restart_and_a_full_server() {
    let mut server = Server::with("--appendonly yes --appendfsync always");
    let limiter = impatient(&server, MONTH).await;
    let patient = builder(MONTH).url(&server.url()).unwrap();
    let mut grants = join_all([(); 3].map(|()| admitted(&patient, 1_000))).await;
    let mut settle = async |cost| {
        grants.pop().unwrap().settle(cost).unwrap();
        sleep(2 * DEADLINE).await;
    };
    let receipt = patient.try_acquire_refundable("global", 500).await.unwrap();

    server.signal("STOP");
    settle(2_000).await;
    let late = limiter.settle("global", receipt, 5).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Timeout);
    server.signal("CONT");
    limiter.flush().await.unwrap();
    patient.flush().await.unwrap();

    server.kill();
    // Time for every connection to be seen closed.
    sleep(DEADLINE).await;
    settle(30).await;
    server.restart();
    patient.flush().await.unwrap();

    server.run("CONFIG SET maxmemory 1");
    settle(40_000).await;
    server.run("CONFIG SET maxmemory 0");
    patient.flush().await.unwrap();
    assert_eq!(billed(&server).await, 42_035);
}

#[tokio::test]
async fn a_call_sees_what_was_settled_before_it() {
    for server in [Server::start(), cluster(1, 0).remove(0)] {
        let limiter = builder(MONTH).url(&server.url()).unwrap();
        for round in 1..=20 {
            admitted(&limiter, 900_000).await.settle(1).unwrap();
            assert_eq!(limiter.available("global").await, Ok(1_000_000 - round));
        }
    }
}

#[tokio::test]
async fn flush_reports_a_settlement_that_redis_refused_once() {
    let server = Server::start();
    let limiter = builder(MONTH).url(&server.url()).unwrap();
    let grant = admitted(&limiter, 10).await;
    server.run("SET test{}global text");
    grant.settle(20).unwrap();
    assert_eq!(
        limiter.flush().await.unwrap_err().kind(),
        ErrorKind::ForeignData
    );
    assert_eq!(limiter.flush().await, Ok(()));
}

#[tokio::test]
async fn after_a_pause_every_charge_of_a_request_goes_back_to_redis() {
    let server = Server::start();
    let limiter = impatient(&server, "1000/day").await;
    let gate = Gate::with_limiter(Store::redis(limiter.clone(), WhenDown::Local));
    let gate = gate.per_request(|_| Charge::cost(1).key("user").and(Charge::cost(1).key("team")));
    let operator = builder("1000/day").url(&server.url()).unwrap();
    // Once when a probe is due, and once when nobody has asked for a long time.
    for quiet in [Duration::from_millis(1_100), seconds(3)] {
        let team = ClientKey::from("team").redis_key();
        server.signal("STOP");
        assert_eq!(status(&gate).await, 200);
        server.signal("CONT");
        operator.block(&team, seconds(60)).await.unwrap();
        sleep(quiet).await;
        assert_eq!(status(&gate).await, 429);
        limiter.reset(&team).await.unwrap();
    }
}

#[tokio::test]
async fn a_plan_is_settled_under_its_own_quota() {
    let server = Server::start();
    let limiter = builder("unlimited").url(&server.url()).unwrap();
    let gate = Gate::with_limiter(limiter.clone()).global().attach_grants();
    let gate = gate.per_request(|_| Charge::cost(1).quota(quota(MONTH)));
    let grant = grant_of(&gate).await;
    server.run("FLUSHALL");
    grant.settle(500_001).unwrap();
    assert_eq!(limiter.available("global").await, Ok(500_000));
}

#[test]
fn a_runtime_that_ends_gives_up_the_places_of_its_waiters() {
    let server = Server::start();
    let limiter = builder("1/day").url(&server.url()).unwrap();
    let days_to_wait = async || {
        let denied = denial(limiter.acquire_within("a", 1, seconds(1)).await);
        denied.retry_after().unwrap().as_secs().div_ceil(86_400)
    };
    runtime().block_on(async {
        limiter.try_acquire("a", 1).await.unwrap();
        let waiter = limiter.clone();
        tokio::spawn(async move { waiter.acquire("a", 1).await });
        tokio::task::yield_now().await;
        // These follow the booking on its connection.
        for _ in 0..3 {
            limiter.available("a").await.unwrap();
        }
        assert_eq!(days_to_wait().await, 2);
    });
    let observer = builder("1/day").url(&server.url()).unwrap();
    let denied = denial(runtime().block_on(observer.try_acquire("a", 1)));
    assert!(denied.retry_after().unwrap() <= seconds(86_400));
}
