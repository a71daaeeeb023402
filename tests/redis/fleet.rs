//! Four processes on one key, in real time.

use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;

use crate::server::Server;
use crate::{builder, passes};

const URL: &str = "PENSTOCK_FLEET_URL";
const RATE: f64 = 500.0;
const BURST: f64 = 2_000.0;

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Prints what one process was granted, and the times around its first and its last call.
async fn hammer(url: &str) {
    let limiter = builder(&format!("{RATE}/s burst {BURST}"))
        .url(url)
        .unwrap();
    limiter.available("key").await.unwrap();
    let before_first = now();
    let mut passed = passes(&limiter, "key", 1).await;
    let after_first = now();
    loop {
        let before_last = now();
        let round: usize = join_all([(); 16].map(|()| passes(&limiter, "key", 4)))
            .await
            .iter()
            .sum();
        passed += round;
        if round < 64 && before_last > after_first + 2.0 {
            return println!(
                "\nresult {passed} {before_first} {after_first} {before_last} {}",
                now()
            );
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[tokio::test]
async fn four_processes_get_the_bound_and_no_more() {
    if let Ok(url) = std::env::var(URL) {
        return hammer(&url).await;
    }
    let server = Server::start();
    let children = [(); 4].map(|()| {
        Command::new(std::env::current_exe().unwrap())
            .args(["four_processes_get_the_bound_and_no_more", "--nocapture"])
            .env(URL, server.url())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    });
    let results = children.map(|child| {
        let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        let line = output
            .lines()
            .find_map(|line| line.strip_prefix("result "))
            .expect(&output);
        line.split(' ')
            .map(|n| n.parse().unwrap())
            .collect::<Vec<f64>>()
    });
    let column = |index: usize| results.iter().map(move |result| result[index]);
    let bound = |from, to| {
        BURST + RATE * (column(to).fold(0.0, f64::max) - column(from).fold(f64::MAX, f64::min))
    };
    let (passed, most, least) = (column(0).sum::<f64>(), bound(1, 4), 0.99 * bound(2, 3));
    println!("{passed} passed, of at most {most:.1}");
    assert!(
        (least..=most).contains(&passed),
        "{passed} is not in {least} to {most}"
    );
}
