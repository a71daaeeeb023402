//! One bucket.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use governor::RateLimiter;
use governor::clock::QuantaUpkeepClock;
use penstock::{Clock, Limiter, Quota};

use crate::chart::Chart;
use crate::harness::{Round, quantile, race, row, table, time_threads};
use crate::work::{Verdict, grouped, nanos, nonzero, ratio};

const ROUNDS: usize = 21;
const CALLS: usize = 300_000;
const BILLION: u32 = 1_000_000_000;

fn quotas(verdict: Verdict) -> (Quota, governor::Quota) {
    match verdict {
        Verdict::Admit => (
            Quota::per_second(BILLION.into()),
            governor::Quota::per_second(nonzero(BILLION)),
        ),
        Verdict::Deny => (Quota::per_hour(1), verdict.governor_quota()),
    }
}

/// Each thread makes its own `decide`, and runs `between` after each call.
fn contender<'a, D: FnMut() -> bool>(
    (threads, verdict, calls): (usize, Verdict, usize),
    between: impl Fn() + Sync + 'a,
    make: impl Fn() -> D + Sync + 'a,
) -> Round<'a> {
    make()();
    Box::new(move || {
        time_threads(threads, |_| {
            let mut decide = make();
            let admitted = (0..calls).filter(|_| (decide(), between()).0);
            verdict.check(admitted.count(), calls);
            calls
        })
    })
}

/// A chain of dependent multiplications, `steps` long.
fn compute(steps: u64) {
    black_box((0..black_box(steps)).fold(1u64, |x, _| (x ^ x >> 7).wrapping_mul(0x9E37_79B9)));
}

pub fn exact(chart: &mut Chart) {
    let columns = [
        "Work",
        "penstock",
        "governor",
        "ratelimit",
        "floor",
        "v. governor",
        "v. floor",
    ];
    table("One bucket", &columns);
    let step = time_threads(1, |_| (compute(10_000_000), 10_000_000).1);
    for (threads, verdict) in [1, 2]
        .into_iter()
        .flat_map(|t| Verdict::BOTH.map(|v| (t, v)))
    {
        let label = format!(
            "{threads} thread{}, {}",
            &"s"[..threads - 1],
            verdict.name()
        );
        let speedup = one_row(&label, (threads, verdict, CALLS), || ());
        chart.add(format!("one bucket, {label}"), [speedup; 2]);
    }
    let work = || compute((200.0 / step) as u64);
    one_row(
        "2 threads, admit, 200 ns of work between",
        (2, Verdict::Admit, CALLS / 10),
        work,
    );

    table(
        "One bucket, 2 threads, admit: time of a call",
        &["Limiter", "p50", "p99", "p99.9"],
    );
    let (ours, theirs) = quotas(Verdict::Admit);
    let (ours, theirs) = (Limiter::new(ours).unwrap(), RateLimiter::direct(theirs));
    latencies("penstock", || ours.try_acquire(1).is_ok());
    latencies("governor", || theirs.check().is_ok());
}

fn one_row(label: &str, shape: (usize, Verdict, usize), between: impl Fn() + Sync + Copy) -> f64 {
    let admit = shape.1 == Verdict::Admit;
    let (ours, theirs) = quotas(shape.1);
    let (ours, theirs) = (Limiter::new(ours).unwrap(), RateLimiter::direct(theirs));
    let (count, period) = if admit {
        (BILLION.into(), 1)
    } else {
        (1, 3_600)
    };
    let other = ratelimit::Ratelimiter::builder(count).period(Duration::from_secs(period));
    let other = other
        .max_tokens(count)
        .initial_available(count)
        .build()
        .unwrap();
    let (clock, word) = (quanta::Clock::new(), CachePadded::new(AtomicU64::new(0)));
    // One clock read and, to admit, one compare-and-swap. It decides nothing.
    let floor = || {
        let mut seen = word.load(Ordering::Acquire);
        let now = black_box(&clock).delta_as_nanos(0, clock.raw());
        while admit
            && let Err(newer) =
                word.compare_exchange(seen, now, Ordering::AcqRel, Ordering::Acquire)
        {
            seen = newer;
        }
        admit || now < seen
    };
    let times = race(
        ROUNDS,
        &mut [
            contender(shape, between, || {
                || black_box(&ours).try_acquire(1).is_ok()
            }),
            contender(shape, between, || || black_box(&theirs).check().is_ok()),
            contender(shape, between, || || black_box(&other).try_wait().is_ok()),
            contender(shape, between, || floor),
        ],
    );
    let mut cells = vec![label.to_owned()];
    cells.extend(times.iter().copied().map(nanos));
    cells.extend([times[1], times[3]].map(|time| ratio(time / times[0])));
    row(&cells);
    times[1] / times[0]
}

/// Times one call in 16, so that the timer does not thin the contention out.
fn latencies(name: &str, decide: impl Fn() -> bool + Sync) {
    let samples = std::sync::Mutex::new(Vec::new());
    time_threads(2, |_| {
        let sample = |_| {
            assert!((0..15).all(|_| decide()));
            let start = Instant::now();
            black_box(decide());
            start.elapsed().as_nanos() as f64
        };
        let own: Vec<_> = (0..CALLS).map(sample).collect();
        samples.lock().unwrap().extend(own);
        CALLS
    });
    let samples = samples.into_inner().unwrap();
    let [p50, p99, p999] =
        [0.5, 0.99, 0.999].map(|q| format!("{:.0}", quantile(samples.clone(), q)));
    row(&[name, &p50, &p99, &p999]);
}

pub fn past_the_floor(chart: &mut Chart) {
    let resolution = Duration::from_millis(1);
    let upkeep = QuantaUpkeepClock::from_interval(resolution).unwrap();
    std::thread::sleep(10 * resolution);
    let columns = [
        "Work",
        "penstock",
        "governor",
        "on upkeep",
        "v. governor",
        "v. upkeep",
    ];
    table("The coarse clock (1 ms), 1 thread", &columns);
    for verdict in Verdict::BOTH {
        let (shape, (ours, theirs)) = ((1, verdict, CALLS), quotas(verdict));
        let ours = Limiter::builder(ours)
            .clock(Clock::coarse(resolution))
            .build()
            .unwrap();
        let cached = RateLimiter::direct_with_clock(theirs, upkeep.clone());
        let theirs = RateLimiter::direct(theirs);
        let times = race(
            ROUNDS,
            &mut [
                contender(shape, || (), || || black_box(&ours).try_acquire(1).is_ok()),
                contender(shape, || (), || || black_box(&theirs).check().is_ok()),
                contender(shape, || (), || || black_box(&cached).check().is_ok()),
            ],
        );
        let mut cells = vec![verdict.name().to_owned()];
        cells.extend(times.iter().copied().map(nanos));
        cells.extend([times[1], times[2]].map(|time| ratio(time / times[0])));
        row(&cells);
        chart.add(
            format!("one bucket, coarse clock, {}", verdict.name()),
            [times[1] / times[0]; 2],
        );
    }
    drop(upkeep);

    let columns = [
        "Block, threads",
        "penstock",
        "governor",
        "v. governor",
        "v. 1 thread",
    ];
    table("Leases, admit", &columns);
    leases(&mut Chart::default(), 10_000);
    leases(chart, 1_000);
}

fn leases(chart: &mut Chart, block: usize) {
    // A lease outruns governor's top rate, so its quota is higher and its rounds are longer.
    let ours = Limiter::new(Quota::per_second(12_500_000_000)).unwrap();
    let theirs = RateLimiter::direct(quotas(Verdict::Admit).1);
    let lease = || {
        let mut lease = ours.lease(block as u64);
        move || black_box(&mut lease).try_acquire(1).is_ok()
    };
    let pair = |threads| {
        let shape = |calls| (threads, Verdict::Admit, calls);
        [
            contender(shape(100 * CALLS), || (), lease),
            contender(
                shape(CALLS),
                || (),
                || || black_box(&theirs).check().is_ok(),
            ),
        ]
    };
    let times = race(ROUNDS, [1, 2].map(pair).as_flattened_mut());
    for (threads, pair) in (1..).zip(times.chunks(2)) {
        let [speedup, scaling] = [pair[1], times[0]].map(|time| time / pair[0]);
        row(&[
            format!("{} tokens, {threads}", grouped(block)),
            format!("{:.2}", pair[0]),
            nanos(pair[1]),
            ratio(speedup),
            ratio(scaling),
        ]);
        chart.add(
            format!(
                "one bucket, leases, {threads} thread{}",
                &"s"[..threads - 1]
            ),
            [speedup; 2],
        );
    }
}

/// Every thread calls the one limiter's `try_acquire`, as it calls governor's `check`.
pub fn stripes(chart: &mut Chart) {
    table(
        "Stripes, admit",
        &[
            "Threads",
            "penstock",
            "governor",
            "v. governor",
            "v. 1 thread",
        ],
    );
    let (ours, theirs) = quotas(Verdict::Admit);
    let ours = Limiter::builder(ours).striped().build().unwrap();
    let theirs = RateLimiter::direct(theirs);
    let pair = |threads| {
        let shape = |calls| (threads, Verdict::Admit, calls);
        [
            contender(
                shape(10 * CALLS),
                || (),
                || || black_box(&ours).try_acquire(1).is_ok(),
            ),
            contender(
                shape(CALLS),
                || (),
                || || black_box(&theirs).check().is_ok(),
            ),
        ]
    };
    let times = race(ROUNDS, [1, 2].map(pair).as_flattened_mut());
    for (threads, pair) in (1..).zip(times.chunks(2)) {
        let [speedup, scaling] = [pair[1], times[0]].map(|time| time / pair[0]);
        row(&[
            threads.to_string(),
            nanos(pair[0]),
            nanos(pair[1]),
            ratio(speedup),
            ratio(scaling),
        ]);
        chart.add(
            format!(
                "one bucket, striped, {threads} thread{}",
                &"s"[..threads - 1]
            ),
            [speedup; 2],
        );
    }
}
