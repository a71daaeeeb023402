//! What is stored, under which key and for how long; and what is refused.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use penstock::{ErrorKind, Quota, RedisLimiter};

use crate::injected::{advance, paused};
use crate::server::Server;
use crate::{builder, decision, denial, failure, passes};

#[tokio::test(start_paused = true)]
async fn milliseconds_are_not_seconds() {
    let (_server, redis) = paused();
    let (limiter, mut passed) = (redis.limiter("10/s burst 100"), 0);
    for _ in 0..300 {
        passed += passes(&limiter, "a", 1).await;
        advance(1).await;
    }
    assert_eq!(passed, 102);
}

#[tokio::test(start_paused = true)]
async fn calls_in_one_microsecond_all_count() {
    let (_server, redis) = paused();
    assert_eq!(passes(&redis.limiter("5/min log"), "a", 10).await, 5);

    let limiter = redis.limiter("1000/min burst 1001");
    limiter.available("connect").await.unwrap();
    let calls = join_all([1, 1, 1].map(|cost| limiter.try_acquire("b", cost))).await;
    let left: Vec<_> = calls.into_iter().map(|c| c.unwrap().remaining()).collect();
    assert_eq!(left, [1_000, 999, 998]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_not_rounded_to_seconds() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("1/10s");
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    advance(9_500).await;
    let wait = denial(limiter.try_acquire("a", 1).await).retry_after();
    assert_eq!(wait, Some(Duration::from_millis(500)));
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_steps_back_mints_nothing() {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        let (_server, redis) = paused();
        let limiter = redis.limiter(&format!("5/10s {kind}"));
        assert_eq!(passes(&limiter, "a", 4).await, 4);
        redis.step(-60_000);
        assert_eq!(passes(&limiter, "a", 2).await, 1, "{kind}");
        let wait = denial(limiter.try_acquire("a", 1).await)
            .retry_after()
            .unwrap();
        assert!(wait >= Duration::from_secs(62), "{kind}: {wait:?}");
        redis.step(60_000);
        assert_eq!(limiter.available("a").await, Ok(0), "{kind}");
    }
}

#[tokio::test]
async fn the_real_clock_refills() {
    let server = Server::start();
    let limiter = builder("20/s burst 1").url(&server.url()).unwrap();
    let start = Instant::now();
    for _ in 0..5 {
        limiter.acquire("a", 1).await.unwrap();
    }
    assert!(start.elapsed() >= Duration::from_millis(199));
}

#[tokio::test]
async fn a_key_has_the_documented_form_and_expires_when_full() {
    let server = Server::start();
    let limiter = builder("1/min burst 2").url(&server.url()).unwrap();
    limiter.try_acquire("a", 1).await.unwrap();
    let value: Vec<u8> = server.query("GET test{}a");
    let numbers = value.strip_prefix(b"pk1 b1,60000000,2\n").unwrap();
    let numbers = numbers
        .as_chunks()
        .0
        .iter()
        .map(|&n| f64::from_le_bytes(n) as u64);
    let [stamp, 1, 0] = numbers.collect::<Vec<_>>()[..] else {
        panic!("{value:?}")
    };
    let expiry: u64 = server.query("PEXPIRETIME test{}a");
    assert_eq!(expiry, (stamp + 60_000_000).div_ceil(1_000));

    limiter.refund("a", 1).await.unwrap();
    assert_eq!(limiter.available("b").await, Ok(2));
    assert_eq!(server.query::<u64>("DBSIZE"), 0);

    let limiter = builder("1/s").url(&server.url()).unwrap();
    let start = Instant::now();
    limiter.try_acquire("a", 1).await.unwrap();
    assert!(server.query::<i64>("PTTL test{}a") <= 1_001);
    crate::eventually("it expires", async || {
        !server.query::<bool>("EXISTS test{}a")
    })
    .await;
    assert!(start.elapsed() >= Duration::from_millis(999));
}

#[tokio::test]
async fn state_outlives_the_limiter_whatever_its_connection() {
    let server = Server::start();
    assert_eq!(
        passes(&builder("5/day").url(&server.url()).unwrap(), "a", 3).await,
        3
    );
    let client = redis::Client::open(server.url()).unwrap();
    let connection = client.get_multiplexed_async_connection().await.unwrap();
    assert_eq!(
        passes(&builder("5/day").connection(connection).unwrap(), "a", 3).await,
        2
    );
}

#[tokio::test]
async fn foreign_data_fails_its_own_call_and_is_left_alone() {
    let server = Server::start();
    let limiter = builder("5/day").url(&server.url()).unwrap();
    let head = b"pk1 b5,86400000000,5\n".as_slice();
    let values = [
        b"hello".to_vec(),
        b"".to_vec(),
        b"pk2 b5,86400000000,5\n".to_vec(),
        [head, b"short"].concat(),
        [head, &[0xff; 24]].concat(),
        [head, &[0; 25]].concat(),
        [b"pk1 z5,1,5\n".as_slice(), &[0; 24]].concat(),
        [b"pk1 b0,0,0\n".as_slice(), &[0; 24]].concat(),
    ];
    for value in values {
        let mut set = redis::cmd("SET");
        set.arg("test{}text")
            .arg(&value)
            .exec(&mut server.connect())
            .unwrap();
        server.run("HSET test{}hash field 1");
        let keys = ["a", "text", "hash", "text", "z"];
        let [a, text, hash, again, z] = join_all(keys.map(|key| limiter.try_acquire(key, 1)))
            .await
            .try_into()
            .unwrap();
        assert_eq!(
            [text, hash, again].map(failure),
            [ErrorKind::ForeignData; 3]
        );
        assert_eq!([a, z].map(|call| call.unwrap().remaining()), [4, 4]);
        for key in keys {
            assert_eq!(limiter.reset(key).await.is_ok(), key.len() == 1);
        }
        assert_eq!(server.query::<Vec<u8>>("GET test{}text"), value);
        assert_eq!(server.query::<u64>("HGET test{}hash field"), 1);
    }
}

#[tokio::test]
async fn keys_and_prefixes_never_collide() {
    let server = Server::start();
    let long = [b'k'; 4_096];
    let keys: [&[u8]; 9] = [
        b"", b"a", b":a", b"b:a", b"{}a", b"\0", b"\r\n", b"\xff", &long,
    ];
    for prefix in ["p", "p:", "p:b", "p:b:"] {
        let limiter = RedisLimiter::builder(prefix, Quota::per_day(1)).timeout(crate::PATIENCE);
        let limiter = limiter.url(&server.url()).unwrap();
        for passes in [true, false] {
            let calls = join_all(keys.map(|key| limiter.try_acquire(key, 1))).await;
            assert!(
                calls
                    .into_iter()
                    .all(|call| decision(call).is_ok() == passes)
            );
        }
        assert_eq!(
            failure(limiter.try_acquire([0; 4_097], 1).await),
            ErrorKind::OutOfRange
        );
    }
}

#[tokio::test]
async fn a_password_and_a_database_come_from_the_url() {
    let server = Server::with("--requirepass sesame");
    let url = |password| format!(" redis://:{password}@127.0.0.1:{}/3\n", server.port);
    assert_eq!(
        passes(&builder("1/day").url(&url("sesame")).unwrap(), "a", 2).await,
        1
    );
    for (url, cause) in [(url("guess"), "password"), (server.url(), "auth")] {
        let error = builder("1/day")
            .url(&url)
            .unwrap()
            .available("a")
            .await
            .unwrap_err();
        assert!(error.to_string().to_lowercase().contains(cause), "{error}");
    }
}

#[test]
fn bad_settings_are_named() {
    let with_prefix = |prefix| RedisLimiter::builder(prefix, Quota::per_day(1));
    for (builder, cause) in [
        (builder("1/1500ns"), "whole microseconds"),
        (builder("1/s and 100001/h log"), "0 to 100000"),
        (
            builder("1000000000/s burst 1000000000000001"),
            "burst is 1000000000000001",
        ),
        (
            RedisLimiter::builder("p", Quota::per_day(1).burst(0)),
            "burst is 0",
        ),
        (with_prefix(""), "prefix"),
        (with_prefix("{a}"), "brace"),
        (builder("1/s").timeout(Duration::ZERO), "timeout"),
        (builder("1/s").timeout(Duration::MAX), "timeout"),
        (builder("1/s").max_pending(0), "max_pending"),
        (
            builder("1/s").remember_denials(Duration::from_secs(2)),
            "0s to 1s",
        ),
    ] {
        let error = builder.url("redis://127.0.0.1").unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = builder("1/s")
        .url("http://:secret@127.0.0.1")
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("redis://") && !error.contains("secret"),
        "{error}"
    );
}
