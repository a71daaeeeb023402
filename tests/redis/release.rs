//! Values that penstock 0.2 wrote in the middle of runs of changes.
//!
//! Each line of `release-0.2.values` is a name, which tells what its key went through; the
//! milliseconds after [`START`](crate::injected::START) at which that ended; and the value in hex.

use std::time::Duration;

use crate::injected::{Injected, paused};
use crate::server::Server;
use crate::suite::cases::KINDS;
use crate::{denial, passes};

/// Stores the named value under the key `a`, and gives a connection whose clock is at its time.
fn restore(server: &Server, name: &str) -> Injected {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/release-0.2.values");
    let lines = std::fs::read_to_string(path).unwrap();
    let prefix = format!("{name}\t");
    let line = lines.lines().find_map(|line| line.strip_prefix(&prefix));
    let (millis, hex) = line.expect(name).split_once('\t').unwrap();
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    let value: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
    server.run("FLUSHALL");
    redis::cmd("SET")
        .arg("test{}a")
        .arg(value)
        .exec(&mut server.connect())
        .unwrap();
    let redis = Injected::new(server);
    redis.step(millis.parse().unwrap());
    redis
}

async fn assert_left(server: &Server, name: &str, quota: &str, tokens: usize) {
    let limiter = restore(server, name).limiter(quota);
    let there = limiter.available("a").await;
    assert_eq!(there, Ok(tokens as u64), "{name}, then {quota}");
    limiter
        .take_up_to("a", tokens.saturating_sub(1) as u64)
        .await
        .unwrap();
    assert_eq!(
        passes(&limiter, "a", 2).await,
        tokens.min(1),
        "{name}, then {quota}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_was_set_aside_is_a_kept_count() {
    let (server, _) = paused();
    for (kind, cut) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, kind), (kind, "log")])
    {
        let name = &format!("900 of 1000/day {kind}; 10/day {cut}");
        assert_left(&server, name, &format!("10/day {cut}"), 0).await;
        assert_left(&server, name, &format!("1000/day {kind}"), 100).await;
        assert_left(&server, name, &format!("2000/day {kind}"), 1_100).await;
    }
    let name = "900 of 1000/month fixed aligned; unlimited";
    assert_left(&server, name, "2000/month fixed aligned", 1_100).await;
    let name = "300 calls of 400/h log; 350/2h log, 5 of 500/day and 400/h log in turns";
    assert_left(&server, name, "400/h log", 90).await;
    assert_left(&server, name, "500/day", 190).await;
}

#[tokio::test(start_paused = true)]
async fn what_a_limit_had_taken_over_stays_spent() {
    let (server, _) = paused();
    for kind in &KINDS[1..] {
        let (name, quota) = (
            format!("6 of 10/min; 1 of 10/min {kind}"),
            format!("10/min {kind}"),
        );
        assert_left(&server, &name, &quota, 3).await;
        assert_left(&server, &name, "10/min", 3).await;
    }
    let name = "6 of 10/min and 99/day; 1 of 99/day and 10/min fixed";
    assert_left(&server, name, "99/day and 10/min fixed", 3).await;
    // The log itself had dated the nine so early that it showed none of them.
    let limiter = restore(&server, "9 of 9/3s; 9/3s log").limiter("9/3s log");
    let wait = denial(limiter.try_acquire("a", 1).await).retry_after();
    assert_eq!(wait, Some(Duration::from_secs(3)));
}

#[tokio::test(start_paused = true)]
async fn a_debt_a_block_a_plan_and_a_line_come_through() {
    let (server, _) = paused();
    assert_left(&server, "25 of 10/day fixed; 20/day", "100/day", 75).await;

    let limiter = restore(&server, "7 of 10/day; plan 20/day fixed; blocked").limiter("1/s");
    let standing = limiter.standing("a").await.unwrap();
    assert_eq!(standing.quota().to_string(), "20/day fixed");
    assert_eq!(standing.blocked_for(), Some(Duration::from_secs(60)));
    limiter.unblock("a").await.unwrap();
    assert_eq!(limiter.available("a").await, Ok(13));

    // The four count until 2 s from now, and then the two waiters leave room for two.
    let limiter = restore(&server, "4 of 4/2s; 4/2s log, two waiters").limiter("4/2s log");
    let start = tokio::time::Instant::now();
    limiter.acquire("a", 2).await.unwrap();
    assert_eq!(start.elapsed(), Duration::from_secs(2));
}
