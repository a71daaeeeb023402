//! What the contract suite leaves: text, clocks, the table, leases, threads and waiting.

#[cfg(target_family = "wasm")]
#[macro_use]
extern crate penstock_test_wasm;

#[cfg(feature = "tokio")]
mod background;
mod blocking;
mod cap;
mod claims;
mod clocks;
#[cfg(feature = "tokio")]
mod executors;
mod floor;
mod in_flight;
#[cfg(feature = "tokio")]
mod joint;
mod leases;
#[cfg(feature = "tokio")]
mod llm;
mod overrides;
mod own_clock;
#[cfg(feature = "tokio")]
mod pacing;
#[cfg(all(feature = "tokio", feature = "snapshot"))]
mod pairs;
mod quotas;
mod reuse;
mod stalls;
mod stress;
mod stripes;
mod table;
#[cfg(feature = "tokio")]
mod tasks;
#[cfg(feature = "tokio")]
mod timers;
mod traits;
#[cfg(feature = "tokio")]
mod views;
mod visits;
#[cfg(feature = "tokio")]
mod waiting;
#[cfg(feature = "tokio")]
mod waiting_property;

use std::time::{Duration, Instant};

use penstock::{Key, KeyedLimiter, Limiter, MockClock, Quota};

/// Each algorithm's word in a quota's text.
const KINDS: [&str; 5] = ["", "stepped", "fixed", "sliding", "log"];

/// Each algorithm, and then two joined limits, which a table keeps side by side. The second is
/// loose and soon full.
fn kinds_and_a_pair() -> impl Iterator<Item = &'static str> {
    KINDS.into_iter().chain(["and 1000000/ms"])
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn lone(text: &str) -> (Limiter, MockClock) {
    let clock = MockClock::new();
    let builder = Limiter::builder(quota(text)).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

fn drained(text: &str) -> (Limiter, MockClock) {
    let (limiter, clock) = lone(text);
    limiter.take_up_to(u64::MAX);
    (limiter, clock)
}

fn keyed<K: Key>(text: &str) -> (KeyedLimiter<K>, MockClock) {
    capped(text, 4_000_000)
}

fn capped<K: Key>(text: &str, max_keys: usize) -> (KeyedLimiter<K>, MockClock) {
    let clock = MockClock::new();
    let builder = KeyedLimiter::builder(quota(text)).clock(clock.clone());
    (builder.max_keys(max_keys).build().unwrap(), clock)
}

/// Waits for another thread to bring something about.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < secs(60), "it did not happen in a minute");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Runs `work` on several threads at once, and adds up the results.
fn sum_over_threads(threads: u64, work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let (start, work) = (&std::sync::Barrier::new(threads as usize), &work);
    std::thread::scope(|scope| {
        let spawn = |thread| {
            scope.spawn(move || {
                start.wait();
                work(thread)
            })
        };
        let handles: Vec<_> = (0..threads).map(spawn).collect();
        handles.into_iter().map(|h| h.join().unwrap()).sum()
    })
}
