//! Runs everything at once: threads, a flood of keys past the cap, stripes, cancelled waiters,
//! blocks, snapshots, and quotas that change shape. It checks that the bounds hold, that memory is
//! flat, and that it comes back.
//!
//! `cargo run --release --features snapshot,tokio --example soak`

use std::alloc::System;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use penstock::{KeyedLimiter, Limiter, Quota, Reason};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MAX_KEYS: usize = 5_000;
const WATCHED: usize = 64;
/// The rounds of calls that a flooding thread makes between two looks at `--pace`.
const ROUNDS: u64 = 100;

/// The quotas that a limiter moves between, and the most that any one of them grants.
struct Quotas {
    texts: &'static [&'static str],
    /// The largest burst, with the count added for a step or a window.
    burst: u64,
    per_second: u64,
}

const KEYED: Quotas = Quotas {
    texts: &[
        "9/s burst 20",
        "10/s fixed",
        "20/2s sliding",
        "5/500ms log and 10/s burst 20",
        "20/2s log",
        "10/s stepped burst 20",
    ],
    burst: 40,
    per_second: 10,
};

const STRIPED: Quotas = Quotas {
    texts: &[
        "10000/s burst 5000",
        "9000/s burst 2000 and 10000/s burst 5000",
        "2000/200ms fixed",
    ],
    burst: 5_000,
    per_second: 10_000,
};

impl Quotas {
    fn any(&self) -> Quota {
        fastrand::choice(self.texts).unwrap().parse().unwrap()
    }

    /// Quotas that take turns give no more than all of them would side by side.
    fn bound(&self, elapsed: Duration) -> u64 {
        let each = self.burst + (elapsed.as_millis() as u64 + 1) * self.per_second / 1_000;
        each * self.texts.len() as u64
    }
}

/// Soaks a keyed limiter and a striped one.
#[derive(Parser)]
struct Arguments {
    /// How long to run
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(10..=86_400))]
    seconds: u64,
    /// A quota on the flood's new keys, such as 20000/s, to leave the processor for other work
    #[arg(long, default_value = "unlimited")]
    pace: Quota,
}

struct Soak {
    keyed: KeyedLimiter<String>,
    striped: Limiter,
    pace: Limiter,
    granted: [AtomicU64; WATCHED],
    counts: Counts,
    stop: AtomicBool,
}

#[derive(Debug, Default)]
struct Counts {
    calls: AtomicU64,
    striped_tokens: AtomicU64,
    cancelled_waits: AtomicU64,
    changes: AtomicU64,
    blocks: AtomicU64,
    snapshots: AtomicU64,
}

/// Stops the other threads when one ends, so that a failed check ends the run.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn keyed_limiter(quota: Quota) -> KeyedLimiter<String> {
    let builder = KeyedLimiter::builder(quota).max_keys(MAX_KEYS);
    builder.build().unwrap()
}

fn watched() -> (usize, String, u64) {
    let index = fastrand::usize(..WATCHED);
    (index, format!("watched-{index}"), fastrand::u64(1..=3))
}

fn heap_kilobytes() -> usize {
    let stats = HEAP.stats();
    (stats.bytes_allocated).saturating_sub(stats.bytes_deallocated) / 1_000
}

impl Soak {
    fn new(pace: Limiter) -> Self {
        let keyed = keyed_limiter(KEYED.any());
        // Two keys that no flood, change of quota or snapshot may alter.
        let plan = "1000/3650days log".parse().unwrap();
        keyed.set_key_quota("paid", plan).unwrap();
        keyed.try_acquire("paid", 900).unwrap();
        keyed.block("banned", Duration::from_secs(200_000)).unwrap();
        Self {
            keyed,
            striped: Limiter::builder(STRIPED.any()).striped().build().unwrap(),
            pace,
            granted: [const { AtomicU64::new(0) }; WATCHED],
            counts: Counts::default(),
            stop: AtomicBool::new(false),
        }
    }

    fn repeat(&self, pause_millis: u64, work: fn(&Self)) {
        let _stop = StopOnDrop(&self.stop);
        while !self.stop.load(Relaxed) {
            work(self);
            sleep(Duration::from_millis(pause_millis));
        }
    }

    fn flood(&self) {
        let paced = self.pace.acquire_blocking(ROUNDS);
        paced.expect("--pace has to allow a burst of 100");
        for _ in 0..ROUNDS {
            let (index, key, cost) = watched();
            if self.keyed.try_acquire(&key, cost).is_ok() {
                self.granted[index].fetch_add(cost, Relaxed);
            }
            let (number, width) = (fastrand::u64(..), fastrand::usize(16..96));
            _ = self.keyed.try_acquire(&format!("{number:width$x}"), 5);
        }
        let striped = (0..ROUNDS).filter(|_| self.striped.try_acquire(1).is_ok());
        (self.counts.striped_tokens).fetch_add(striped.count() as u64, Relaxed);
        self.counts.calls.fetch_add(3 * ROUNDS, Relaxed);
    }

    fn change_quotas(&self) {
        self.keyed.set_quota(KEYED.any()).unwrap();
        self.keyed.set_key_quota(&watched().1, KEYED.any()).unwrap();
        self.keyed.remove_key_quota(&watched().1).unwrap();
        self.striped.set_quota(STRIPED.any()).unwrap();
        assert!(self.keyed.len() <= MAX_KEYS, "the cap was passed");
        self.counts.changes.fetch_add(1, Relaxed);
    }

    /// The striped limiter refills during its block, so its stripes have something to draw after.
    fn block(&self) {
        let (start, length, key) = (Instant::now(), Duration::from_millis(200), watched().1);
        self.keyed.block(&key, length).unwrap();
        self.striped.block(length).unwrap();
        sleep(length / 2);
        for decision in [self.keyed.try_acquire(&key, 1), self.striped.try_acquire(1)] {
            let is_blocked = decision.is_err_and(|denied| denied.reason() == Reason::Blocked);
            assert!(is_blocked || start.elapsed() >= length, "a block was lost");
        }
        self.counts.blocks.fetch_add(2, Relaxed);
    }

    fn save_and_restore(&self) {
        let (mut snapshot, restored) = (Vec::new(), keyed_limiter(KEYED.any()));
        self.keyed.save(&mut snapshot).unwrap();
        restored.restore(&snapshot[..]).unwrap();
        for limiter in [&self.keyed, &restored] {
            assert_eq!(limiter.available("paid"), 100);
            assert!(limiter.standing("banned").blocked_for().is_some());
            assert!(limiter.len() <= MAX_KEYS, "the cap was passed");
        }
        self.counts.snapshots.fetch_add(1, Relaxed);
    }

    async fn wait_and_cancel(self: Arc<Self>) {
        while !self.stop.load(Relaxed) {
            let ((index, key, cost), patience) = (watched(), fastrand::u64(..1_000));
            let wait = self.keyed.acquire(&key, cost);
            match tokio::time::timeout(Duration::from_millis(patience), wait).await {
                Ok(result) => self.granted[index].fetch_add(result.map(|_| cost).unwrap(), Relaxed),
                Err(_) => self.counts.cancelled_waits.fetch_add(1, Relaxed),
            };
        }
    }

    /// The most heap that is in use over the next `time`, in kilobytes.
    fn heap_peak(&self, time: Duration) -> usize {
        let (start, mut peak) = (Instant::now(), 0);
        while start.elapsed() < time && !self.stop.load(Relaxed) {
            sleep(Duration::from_millis(10));
            peak = peak.max(heap_kilobytes());
        }
        println!("heap peak {peak} KB, {:?}", self.keyed.stats());
        peak
    }

    /// Ordinary traffic, with no call to `sweep`, has to bring the memory back.
    fn quieten(&self) {
        for index in 0..WATCHED {
            let key = format!("watched-{index}");
            self.keyed.remove_key_quota(&key).unwrap();
        }
        for _ in 0..1_000 {
            _ = self.keyed.try_acquire("quiet", 1);
            sleep(Duration::from_millis(10));
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Arguments { seconds, pace } = Arguments::parse();
    let (before, start) = (heap_kilobytes(), Instant::now());
    let soak = Arc::new(Soak::new(Limiter::new(pace)?));
    let runtime = tokio::runtime::Runtime::new()?;
    let tasks: Vec<_> = (0..256)
        .map(|_| runtime.spawn(soak.clone().wait_and_cancel()))
        .collect();
    let peaks = std::thread::scope(|scope| {
        let _stop = StopOnDrop(&soak.stop);
        (0..4).for_each(|_| _ = scope.spawn(|| soak.repeat(0, Soak::flood)));
        scope.spawn(|| soak.repeat(700, Soak::change_quotas));
        scope.spawn(|| soak.repeat(1_300, Soak::block));
        scope.spawn(|| soak.repeat(900, Soak::save_and_restore));
        [(); 10].map(|()| soak.heap_peak(Duration::from_secs(seconds) / 10))
    });
    for task in tasks {
        runtime.block_on(task)?;
    }
    drop(runtime);

    let (bound, striped_bound) = (KEYED.bound(start.elapsed()), STRIPED.bound(start.elapsed()));
    let granted = soak.granted.each_ref().map(|count| count.load(Relaxed));
    let (least, most) = (granted.iter().min().unwrap(), granted.iter().max().unwrap());
    let striped = soak.counts.striped_tokens.load(Relaxed);
    println!("{:.0?}: {:?}", start.elapsed(), soak.counts);
    println!("each watched key got {least} to {most} tokens; the bound is {bound}");
    println!("the striped limiter granted {striped}; the bound is {striped_bound}");

    soak.quieten();
    let (keys, left) = (soak.keyed.len(), heap_kilobytes().saturating_sub(before));
    println!("after 10 quiet seconds: {keys} keys, {left} KB");

    assert!(*most <= bound, "a key's bound was passed");
    assert!(striped <= striped_bound, "the striped bound was passed");
    assert!(soak.keyed.stats().displaced > 0, "the cap was never met");
    let [early, late] = [&peaks[..5], &peaks[5..]].map(|half| *half.iter().max().unwrap());
    assert!(late <= early * 3 / 2, "memory grew");
    assert!(left < 300, "memory did not come back");
    Ok(())
}
