//! Tables that grow, and keys that never come back.

use std::convert::identity;
use std::hint::black_box;
use std::time::{Duration, Instant};

use governor::RateLimiter;
use penstock::{KeyedLimiter, Quota};

use crate::chart::Chart;
use crate::harness::heap::live_bytes;
use crate::harness::{Round, quantile, race, row, table, time_threads};
use crate::keyed::{COLUMNS, cell, print_row};
use crate::work::{Traffic, Verdict, nonzero};

pub fn ten_million(chart: &mut Chart) {
    let traffic = Traffic::uniform(10_000_000, identity);
    table("Ten million keys", &COLUMNS);
    let [admit, _] = Verdict::BOTH.map(|verdict| cell("u64", &traffic, (1, verdict)));
    chart.add("10,000,000 u64 keys", admit[0]);

    let columns = [
        "Limiter",
        "longest call, ms",
        "bytes a key at the end",
        "mean from 1,000,000",
    ];
    table("Growing to ten million keys (median of 3)", &columns);
    let runs = [(); 3].map(|()| {
        let ours = Verdict::Admit.penstock::<u64>();
        let first = grow(&traffic.keys, move |key| ours.try_acquire(key, 1).is_ok());
        let theirs = Verdict::Admit.governor();
        [
            first,
            grow(&traffic.keys, move |key| theirs.check_key(key).is_ok()),
        ]
    });
    for (index, name) in ["penstock", "governor"].into_iter().enumerate() {
        let median = |figure: usize| quantile(runs.map(|run| run[index][figure]).to_vec(), 0.5);
        let [longest, last, mean] = [0, 1, 2].map(|figure| format!("{:.1}", median(figure)));
        row(&[name, &longest, &last, &mean]);
    }
}

/// The longest call in milliseconds, and the heap bytes a key: at the end, and on average.
fn grow(keys: &[u64], decide: impl Fn(&u64) -> bool) -> [f64; 3] {
    let mut sizes = Vec::with_capacity(keys.len() / 100_000);
    let (before, mut longest, mut last) = (live_bytes(), Duration::ZERO, Instant::now());
    for (count, key) in (1..).zip(keys) {
        assert!(decide(key));
        let now = Instant::now();
        (longest, last) = (longest.max(now - last), now);
        if count >= 1_000_000 && count % 100_000 == 0 {
            sizes.push((live_bytes() - before) as f64 / f64::from(count));
        }
    }
    let mean = sizes.iter().sum::<f64>() / sizes.len() as f64;
    [longest.as_secs_f64() * 1e3, sizes[sizes.len() - 1], mean]
}

/// Each bucket is full again 10 ms after its only call. governor sweeps every million keys, which
/// holds it to fewer than penstock's default cap; penstock is left to itself.
pub fn every_key_new(chart: &mut Chart) {
    const CALLS: usize = 1_000_000;
    fn fresh<'a>(
        decide: impl Fn(&u64) -> bool + Sync + 'a,
        sweep: impl Fn() + Sync + 'a,
    ) -> Round<'a> {
        let mut round = 0;
        Box::new(move || {
            round += 1;
            time_threads(1, |_| {
                let mut random = fastrand::Rng::with_seed(round);
                assert!((0..CALLS).all(|_| decide(black_box(&random.u64(..)))));
                sweep();
                CALLS
            })
        })
    }
    table("Every key new, 1 thread", &COLUMNS);
    let quota = governor::Quota::per_second(nonzero(100));
    let ours = KeyedLimiter::<u64>::new(Quota::per_second(100)).unwrap();
    let theirs = RateLimiter::keyed(quota);
    let tuned = RateLimiter::dashmap_with_hasher(quota, ahash::RandomState::new());
    let times = race(
        15,
        &mut [
            fresh(|key| ours.try_acquire(key, 1).is_ok(), || ()),
            fresh(
                |key| theirs.check_key(key).is_ok(),
                || theirs.retain_recent(),
            ),
            fresh(|key| tuned.check_key(key).is_ok(), || tuned.retain_recent()),
        ],
    );
    chart.add("every key new", print_row("u64".into(), &times)[0]);
}
