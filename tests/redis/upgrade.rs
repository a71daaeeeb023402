//! What penstock 0.1 stored, written here byte by byte as its manual gave the format.

use std::time::Duration;

use penstock::http::ClientKey;

use crate::injected::{START, advance, paused};
use crate::proxy::Twemproxy;
use crate::server::{Server, cluster};
use crate::{builder, denial, passes, seconds};

const NOW: u64 = START / 1_000;
const SECOND: u64 = 1_000_000;

fn doubles(numbers: &[u64]) -> Vec<u8> {
    numbers
        .iter()
        .flat_map(|&number| (number as f64).to_le_bytes())
        .collect()
}

/// Stores a value whose state is as of the paused clock's start.
pub fn stored(server: &Server, key: &str, head: &str, states: &[u64], line: &[u8]) {
    let value = [
        format!("pk1 {head}\n").as_bytes(),
        &doubles(&[NOW]),
        &doubles(states),
        line,
    ]
    .concat();
    let mut set = redis::cmd("SET");
    set.arg(format!("test{{}}{key}"))
        .arg(value)
        .exec(&mut server.connect())
        .unwrap();
}

/// A log with entries of so many tokens, which expire in so many milliseconds.
pub fn log_state(debt: u64, entries: &[(u64, u64)]) -> Vec<u64> {
    let (mut state, mut total) = (vec![debt, 7, entries.len() as u64], 7);
    for (millis, tokens) in entries {
        total += tokens;
        state.extend([NOW + 1_000 * millis, total]);
    }
    state
}

#[tokio::test(start_paused = true)]
async fn every_kind_opens_with_its_fractions_and_debts() {
    let (server, redis) = paused();
    let (log, owing) = (
        log_state(0, &[(2_000, 3), (5_000, 4)]),
        log_state(4, &[(2_000, 3), (5_000, 7)]),
    );
    let joined = [&[1, 0], &log[..]].concat();
    let cases: [(&str, &str, &[u64], u64, u64); 12] = [
        ("10/10s", "b10,10000000,10", &[4, 2_500_000], 6, 750),
        ("10/10s", "b10,10000000,10", &[25, 0], 0, 16_000),
        ("10/s leaky", "b10,1000000,1", &[1, 0], 0, 100),
        (
            "10/10s stepped burst 30",
            "s10,10000000,30",
            &[45, 0],
            0,
            20_000,
        ),
        ("10/10s fixed", "f10,10000000,10", &[7, 0], 3, 10_000),
        ("10/10s fixed", "f10,10000000,10", &[27, 0], 0, 20_000),
        ("10/10s sliding", "c10,10000000,10", &[5, 2], 3, 2_000),
        ("10/10s sliding", "c10,10000000,10", &[0, 15], 0, 16_000),
        ("10/10s log", "l10,10000000,10", &log, 3, 2_000),
        ("10/10s log", "l10,10000000,10", &owing, 0, 5_000),
        (
            "9/s and 10/10s log",
            "b9,1000000,9 l10,10000000,10",
            &joined,
            3,
            2_000,
        ),
        // This quota's own state, as one that another quota kept.
        (
            "10/10s",
            "b2,1000000,2 +b10,10000000,10",
            &[2, 0, NOW + 600 * SECOND, 9, 0],
            1,
            1_000,
        ),
    ];
    for (text, head, states, tokens, millis) in cases {
        stored(&server, "a", head, states, &[]);
        server.run("DEL expiries");
        let limiter = redis.limiter(text);
        assert_eq!(
            limiter.available("a").await,
            Ok(tokens),
            "{text} {states:?}"
        );
        let wait = denial(limiter.try_acquire("a", tokens + 1).await).retry_after();
        assert_eq!(
            wait,
            Some(Duration::from_millis(millis)),
            "{text} {states:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_line_opens_with_its_waiters_and_gaps() {
    let ((server, redis), start) = (paused(), tokio::time::Instant::now());
    let (drained, last) = (log_state(0, &[(1_000, 1)]), log_state(0, &[(5_000, 1)]));
    let cases: [(&str, &str, &[u64], &[u64]); 3] = [
        ("1/s", "b1,1000000,1!", &[1, 0], &[1, 0]),
        ("1/s fixed", "f1,1000000,1!", &[1, 0], &[1, 0]),
        ("1/s log", "l1,1000000,1!", &drained, &last),
    ];
    let newcomers = cases.map(async |(text, head, states, forecast)| {
        let bookings = [1, 2, 3, 4].map(|second| [NOW + second * SECOND, 1]);
        let line = [
            doubles(&[2, 4]),
            b"wxgw".into(),
            doubles(bookings.as_flattened()),
            doubles(forecast),
        ];
        stored(&server, text, head, states, &line.concat());
        let limiter = redis.limiter(text);
        assert_eq!(limiter.available(text).await, Ok(0));
        for end in [3, 5] {
            limiter.acquire(text, 1).await.unwrap();
            assert_eq!(start.elapsed(), seconds(end), "{text}");
        }
    });
    futures_util::future::join_all(newcomers).await;
}

#[tokio::test(start_paused = true)]
async fn an_aligned_week_keeps_what_it_spent_until_monday() {
    let (server, redis) = paused();
    for (kind, letter, state, on_monday) in
        [("fixed", 'f', [70, 0], 100), ("sliding", 'c', [0, 70], 30)]
    {
        stored(
            &server,
            kind,
            &format!("{letter}100,604800000000,100"),
            &state,
            &[],
        );
        let limiter = redis.limiter(&format!("100/week {kind} aligned"));
        assert_eq!(limiter.available(kind).await, Ok(30));
        // From Saturday to the last moment of Sunday, and on.
        for (millis, tokens) in [(2 * 86_400_000 - 1, 30), (1, on_monday)] {
            redis.step(millis);
            assert_eq!(limiter.available(kind).await, Ok(tokens), "{kind}");
        }
        redis.step(-2 * 86_400_000);
    }
}

#[tokio::test(start_paused = true)]
async fn what_format_1_could_hold_is_written_as_it_was() {
    let (server, redis) = paused();
    let limiter = redis.limiter("1/s and 5/10s log");
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let mut wait = Box::pin(limiter.acquire("a", 1));
    assert!(
        tokio::time::timeout(Duration::from_millis(1), &mut wait)
            .await
            .is_err()
    );
    let (first, second) = (NOW + 10 * SECOND, NOW + 11 * SECOND);
    let expected = [
        b"pk1 b1,1000000,1 l5,10000000,5!\n".to_vec(),
        doubles(&[NOW, 1, 0, 0, 0, 1, first, 1, 1, 1]),
        b"w".into(),
        doubles(&[NOW + SECOND, 1, 1, 0, 0, 0, 2, first, 1, second, 2]),
    ];
    assert_eq!(server.query::<Vec<u8>>("GET test{}a"), expected.concat());
    advance(1_000).await;
}

async fn clear_names_move_to_their_hashes(url: &str, servers: &[Server]) {
    let limiter = builder("100/week").url(url).unwrap();
    let hashed = |name: &str| ClientKey::from(name).redis_key();
    for number in 1..=60 {
        limiter
            .charge(format!("name:secret{number}"), 2 * number)
            .await
            .unwrap();
    }
    // New servers have charged these already.
    for (name, tokens) in [("secret1", 5), ("secret45", 30), ("secret60", 10)] {
        limiter.charge(hashed(name), tokens).await.unwrap();
    }
    limiter.charge("ip:192.0.2.1", 3).await.unwrap();

    assert_eq!(limiter.migrate_clear_names().await, Ok(60));
    assert_eq!(limiter.migrate_clear_names().await, Ok(0));
    for (name, balance) in [
        ("secret1", 93),
        ("secret2", 96),
        ("secret45", 0),
        ("secret55", -10),
        ("secret60", -20),
    ] {
        limiter
            .refund(hashed(name), if balance > 0 { 0 } else { 50 })
            .await
            .unwrap();
        let expected = if balance > 0 { balance } else { balance + 50 };
        assert_eq!(
            limiter.available(hashed(name)).await,
            Ok(expected as u64),
            "{name}"
        );
    }
    assert_eq!(limiter.available("ip:192.0.2.1").await, Ok(97));
    let mut names = 0;
    for server in servers {
        for name in server.query::<Vec<String>>("KEYS *") {
            assert!(
                !name.contains("secret") && server.query::<i64>(&format!("TTL {name}")) > 0,
                "{name}"
            );
            names += 1;
        }
    }
    assert_eq!(names, 61);
}

#[tokio::test]
async fn clear_names_move_on_a_server_in_a_cluster_and_behind_a_proxy() {
    for servers in [vec![Server::start()], cluster(3, 0)] {
        clear_names_move_to_their_hashes(&servers[0].url(), &servers).await;
    }
    let shards = [Server::start(), Server::start()];
    clear_names_move_to_their_hashes(&Twemproxy::over(&shards).url, &shards).await;
}
