//! Runs threads, key churn past the cap, quota changes and cancelled waiters together, and checks
//! that the bound holds, that memory is flat, and that it comes back.

use std::alloc::System;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::Parser;
use penstock::{KeyedLimiter, Quota};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MAX_KEYS: usize = 50_000;
const WATCHED: usize = 64;
const BURST: u64 = 20;
/// The quota moves between these rates, with one burst, so that a change hands nothing out.
const RATES: [u64; 2] = [90, 100];

/// Soaks a keyed limiter.
#[derive(Parser)]
struct Arguments {
    /// How long to run
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(10..=86_400))]
    seconds: u64,
}

struct Soak {
    limiter: KeyedLimiter<String>,
    granted: [AtomicU64; WATCHED],
    calls: AtomicU64,
    cancelled: AtomicU64,
    stop: AtomicBool,
}

fn quota(rate: u64) -> Quota {
    Quota::per_second(rate).burst(BURST)
}

fn watched() -> (usize, String, u64) {
    let index = fastrand::usize(..WATCHED);
    (index, format!("watched-{index}"), fastrand::u64(1..=3))
}

fn heap_kilobytes() -> usize {
    let stats = HEAP.stats();
    stats
        .bytes_allocated
        .saturating_sub(stats.bytes_deallocated)
        / 1_000
}

impl Soak {
    fn flood(&self) {
        while !self.stop.load(Relaxed) {
            let (index, key, cost) = watched();
            if self.limiter.try_acquire(&key, cost).is_ok() {
                self.granted[index].fetch_add(cost, Relaxed);
            }
            let width = fastrand::usize(16..64);
            _ = self
                .limiter
                .try_acquire(&format!("{:width$x}", fastrand::u64(..)), BURST);
            self.calls.fetch_add(2, Relaxed);
        }
    }

    fn change_quotas(&self) {
        for rate in RATES
            .into_iter()
            .cycle()
            .take_while(|_| !self.stop.load(Relaxed))
        {
            self.limiter.set_quota(quota(rate)).unwrap();
            self.limiter
                .set_key_quota(&watched().1, quota(rate))
                .unwrap();
            self.limiter.remove_key_quota(&watched().1).unwrap();
            assert!(self.limiter.len() <= MAX_KEYS);
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    async fn wait_and_cancel(self: Arc<Self>) {
        while !self.stop.load(Relaxed) {
            let ((index, key, cost), patience) = (watched(), fastrand::u64(..100));
            let wait = self.limiter.acquire(&key, cost);
            match tokio::time::timeout(Duration::from_millis(patience), wait).await {
                Ok(result) => self.granted[index].fetch_add(result.map(|_| cost).unwrap(), Relaxed),
                Err(_) => self.cancelled.fetch_add(1, Relaxed),
            };
        }
    }
}

fn main() {
    let Arguments { seconds } = Arguments::parse();
    let (before, start) = (heap_kilobytes(), Instant::now());
    let limiter = KeyedLimiter::builder(quota(RATES[0])).max_keys(MAX_KEYS);
    let soak = Arc::new(Soak {
        limiter: limiter.build().unwrap(),
        granted: [const { AtomicU64::new(0) }; WATCHED],
        calls: AtomicU64::new(0),
        cancelled: AtomicU64::new(0),
        stop: AtomicBool::new(false),
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let tasks: Vec<_> = (0..256)
        .map(|_| runtime.spawn(soak.clone().wait_and_cancel()))
        .collect();
    let peaks: Vec<_> = std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| soak.flood()));
        scope.spawn(|| soak.change_quotas());
        let tenth = |_| {
            let sample = |_| {
                (
                    std::thread::sleep(Duration::from_millis(10)),
                    heap_kilobytes(),
                )
                    .1
            };
            let peak = (0..seconds * 10).map(sample).max().unwrap();
            println!(
                "{:4.0?}: heap peak {peak} KB, {:?}",
                start.elapsed(),
                soak.limiter.stats()
            );
            peak
        };
        let peaks = (0..10).map(tenth).collect();
        soak.stop.store(true, Relaxed);
        peaks
    });
    tasks
        .into_iter()
        .for_each(|task| runtime.block_on(task).unwrap());
    drop(runtime);

    let bound = BURST + (start.elapsed().as_millis() as u64 + 1) * RATES[1] / 1_000;
    let granted = soak.granted.each_ref().map(|count| count.load(Relaxed));
    let (least, most) = (granted.iter().min().unwrap(), granted.iter().max().unwrap());
    println!(
        "{:?} calls, {:?} waits cancelled",
        soak.calls, soak.cancelled
    );
    println!("each watched key got {least} to {most} tokens; the bound is {bound}");

    // Ordinary traffic, with no call to `sweep`, has to bring the memory back.
    for _ in 0..500 {
        _ = soak.limiter.try_acquire("quiet", 1);
        std::thread::sleep(Duration::from_millis(10));
    }
    let left = heap_kilobytes().saturating_sub(before);
    println!(
        "after 5 quiet seconds: {} keys, {left} KB",
        soak.limiter.len()
    );

    assert!(*most <= bound, "the bound was passed");
    assert!(
        soak.limiter.stats().overflow_calls > 0,
        "the cap was never reached"
    );
    let (early, late) = (
        peaks[..5].iter().max().unwrap(),
        peaks[5..].iter().max().unwrap(),
    );
    assert!(*late <= early * 3 / 2, "memory grew");
    assert!(left < 300, "memory did not come back");
}
