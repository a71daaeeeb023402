//! Permits in flight, across limiters and processes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use penstock::{ErrorKind, PermitRefusal, RedisInFlightLimiter, RedisLimiterBuilder, RedisPermit};
use tokio::time::sleep;

use crate::deployments::as_documented_user;
use crate::proxy::Twemproxy;
use crate::runtimes::runtime;
use crate::server::{Server, cluster};
use crate::{again, builder, eventually, seconds};

const EXPIRY: Duration = Duration::from_secs(2);

fn build(settings: RedisLimiterBuilder, url: &str, max: u32) -> RedisInFlightLimiter {
    RedisInFlightLimiter::beside(&settings.url(url).unwrap(), max).unwrap()
}

fn limiter(url: &str, max: u32) -> RedisInFlightLimiter {
    build(builder("1/s"), url, max)
}

fn short_lived(url: &str) -> RedisInFlightLimiter {
    build(builder("1/s").permit_expiry(EXPIRY), url, 1)
}

#[track_caller]
fn decided(result: Result<RedisPermit, PermitRefusal>) -> Option<RedisPermit> {
    assert!(
        !matches!(result, Err(PermitRefusal::Failed(_))),
        "{result:?}"
    );
    result.ok()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_fleet_never_has_more_out_than_its_limit() {
    let (server, nodes) = ([Server::start()], cluster(3, 0));
    let shards = [Server::start(), Server::start()];
    let proxy = Twemproxy::over(&shards);
    for url in [
        as_documented_user(&server),
        as_documented_user(&nodes),
        proxy.url.clone(),
    ] {
        let fleet = [(); 3].map(|()| limiter(&url, 4));
        let (out, most) = (&AtomicU32::new(0), &AtomicU32::new(0));
        let workers = fleet.iter().cycle().take(12).map(async |limiter| {
            for _ in 0..40 {
                if let Some(_permit) = decided(limiter.try_acquire("a").await) {
                    most.fetch_max(out.fetch_add(1, SeqCst) + 1, SeqCst);
                    limiter.in_flight("b").await.unwrap();
                    out.fetch_sub(1, SeqCst);
                }
            }
        });
        join_all(workers).await;
        assert_eq!(most.load(SeqCst), 4);
        for limiter in &fleet {
            limiter.flush().await.unwrap();
        }
        assert_eq!(fleet[0].in_flight("a").await, Ok(0));
    }
    assert_eq!(server[0].query::<u64>("DBSIZE"), 0);
}

#[tokio::test]
async fn a_permit_takes_one_round_trip_and_its_place_is_free_at_once() {
    let server = Server::start();
    let limiter = limiter(&server.url(), 40);
    let take_all = async || {
        let results = join_all((0..40).map(|_| limiter.try_acquire("a"))).await;
        Vec::from_iter(results.into_iter().map(Result::unwrap))
    };
    assert_eq!(limiter.in_flight("a").await, Ok(0));
    let before = server.scripts();
    let mut permits = take_all().await;
    assert!(decided(limiter.try_acquire("a").await).is_none());
    assert_eq!(server.scripts() - before, 40);
    for _ in 0..5 {
        assert!(decided(limiter.try_acquire("a").await).is_none());
        server.signal("STOP");
        permits.clear();
        server.signal("CONT");
        permits = take_all().await;
    }
    drop(permits);
    for _ in 0..200 {
        drop(limiter.try_acquire_with("b", 1).await.unwrap());
    }
}

#[tokio::test]
async fn each_call_can_bring_its_own_limit() {
    let server = Server::start();
    let limiter = limiter(&server.url(), 1);
    let mut permits = Vec::new();
    for (max, is_given) in [
        (0, false),
        (1, true),
        (1, false),
        (3, true),
        (2, false),
        (3, true),
    ] {
        let permit = decided(limiter.try_acquire_with("a", max).await);
        assert_eq!(permit.is_some(), is_given);
        permits.extend(permit);
    }
    assert_eq!(limiter.in_flight("a").await, Ok(3));
}

#[test]
fn a_live_holder_keeps_its_permit_and_a_killed_one_does_not() {
    const URL: &str = "PENSTOCK_PERMIT_URL";
    if let Ok(url) = std::env::var(URL) {
        // Its runtime has ended, and its only thread is blocked.
        let _permit = runtime()
            .block_on(short_lived(&url).try_acquire("a"))
            .unwrap();
        println!("\nholding");
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let server = Server::start();
    let mut command = again("permits::a_live_holder_keeps_its_permit_and_a_killed_one_does_not");
    command.env(URL, server.url()).stdin(Stdio::piped());
    let mut holder = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(holder.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "holding"));
    let (other, start) = (short_lived(&server.url()), Instant::now());
    runtime().block_on(async {
        while start.elapsed() < 2 * EXPIRY {
            assert!(decided(other.try_acquire("a").await).is_none());
            sleep(Duration::from_millis(50)).await;
        }
        server.run("FLUSHALL");
        eventually("it counts again", async || {
            other.in_flight("a").await == Ok(1)
        })
        .await;
        holder.kill().unwrap();
        holder.wait().unwrap();
        sleep(EXPIRY + Duration::from_millis(100)).await;
        assert_eq!(server.query::<u64>("EXISTS test:in-flight{}a"), 0);
        assert!(decided(other.try_acquire("a").await).is_some());
    });
}

#[tokio::test]
async fn an_expired_permit_makes_room_beside_a_live_one() {
    let server = Server::start();
    let limiter = limiter(&server.url(), 2);
    let _live = limiter.try_acquire("a").await.unwrap();
    server.run("ZADD test:in-flight{}a 1 expired");
    assert!(decided(limiter.try_acquire("a").await).is_some());
}

#[tokio::test]
async fn a_permit_that_comes_too_late_goes_back() {
    let server = Server::start();
    let limiter = build(
        builder("1/s").timeout(Duration::from_millis(250)),
        &server.url(),
        5,
    );
    eventually("it connects", async || limiter.in_flight("a").await.is_ok()).await;
    server.signal("STOP");
    let late = limiter.try_acquire("a").await.unwrap_err();
    assert!(matches!(late, PermitRefusal::Failed(error) if error.kind() == ErrorKind::Timeout));
    server.signal("CONT");
    limiter.flush().await.unwrap();
    assert_eq!(server.info("cmdstat_zadd:calls="), 1.0);
    assert_eq!(server.query::<u64>("DBSIZE"), 0);
}

#[test]
fn a_runtime_that_ends_gives_its_permits_back() {
    let server = Server::start();
    runtime().block_on(async {
        let permit = limiter(&server.url(), 1).try_acquire("a").await.unwrap();
        tokio::spawn(async move {
            std::future::pending::<()>().await;
            drop(permit)
        });
        server.run("CLIENT PAUSE 200 WRITE");
    });
    assert_eq!(server.query::<u64>("DBSIZE"), 0);
}

#[tokio::test]
async fn bad_input_is_named_and_changes_nothing() {
    let server = Server::start();
    let url = server.url();
    let none = RedisInFlightLimiter::new(&url, "test", 0).unwrap_err();
    assert!(none.to_string().contains("the limit in flight is 0"));
    let brief = builder("1/s")
        .permit_expiry(seconds(0))
        .url(&url)
        .unwrap_err();
    assert!(brief.to_string().contains("permit_expiry"));

    server.run("SET test:in-flight{}s3cr3t text");
    for (key, kind) in [
        ("s3cr3t".into(), ErrorKind::ForeignData),
        ("k".repeat(5_000), ErrorKind::OutOfRange),
    ] {
        let Err(PermitRefusal::Failed(error)) = limiter(&url, 1).try_acquire(key).await else {
            panic!("it was decided");
        };
        assert!(
            error.kind() == kind && !error.to_string().contains("s3cr3t"),
            "{error}"
        );
    }
    assert_eq!(server.query::<String>("GET test:in-flight{}s3cr3t"), "text");
}
