//! `RedisLimiter` against real servers, which the tests start on loopback and stop again.
//!
//! `PENSTOCK_REDIS_SERVER` names another program than `redis-server`, such as `valkey-server`.

#[macro_use]
#[path = "../contract/suite.rs"]
mod suite;

mod background;
mod blocks;
mod calendar;
mod charges;
mod claims;
mod cluster;
mod contract;
mod deployments;
mod deploys;
mod failures;
mod fleet;
mod gate_limits;
mod injected;
mod layer;
mod leased_fleet;
mod leases;
mod ledger;
mod long_values;
mod mocks;
mod permits;
mod plans;
mod provider;
mod proxy;
mod receipts;
mod release;
mod resends;
mod runtimes;
mod server;
mod settling;
mod simulation;
mod storage;
mod together;
mod traffic;
mod upgrade;
mod views;
mod waiting;

use std::time::{Duration, Instant};

use penstock::{Denied, ErrorKind, Granted, RedisLimiter, RedisLimiterBuilder, Refusal};

/// Long enough that a loaded machine never runs into it.
const PATIENCE: Duration = Duration::from_secs(60);

fn builder(quota: &str) -> RedisLimiterBuilder {
    RedisLimiter::builder("test", suite::quota(quota)).timeout(PATIENCE)
}

#[track_caller]
fn decision<T>(result: Result<T, Refusal>) -> Result<T, Denied> {
    result.map_err(|refusal| match refusal {
        Refusal::Denied(denied) => denied,
        Refusal::Failed(error) => panic!("no decision: {error}"),
    })
}

#[track_caller]
fn denial(result: Result<Granted, Refusal>) -> Denied {
    decision(result).unwrap_err()
}

#[track_caller]
fn failure(result: Result<Granted, Refusal>) -> ErrorKind {
    match result {
        Err(Refusal::Failed(error)) => error.kind(),
        other => panic!("expected a failure, got {other:?}"),
    }
}

/// How many of `calls`, made one after another, pass.
async fn passes(limiter: &RedisLimiter, key: &str, calls: usize) -> usize {
    let mut passed = 0;
    for _ in 0..calls {
        passed += usize::from(decision(limiter.try_acquire(key, 1).await).is_ok());
    }
    passed
}

/// Runs one test of this program again, in a process of its own.
fn again(test: &str) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]);
    command
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
