//! Tables that grow, and a table at its cap.

use std::convert::identity;
use std::hint::black_box;
use std::time::{Duration, Instant};

use penstock::{KeyedLimiter, Quota};

use crate::chart::Chart;
use crate::harness::heap::live_bytes;
use crate::harness::{Round, quantile, race, row, table, time_threads};
use crate::keyed::cell;
use crate::work::{
    COLUMNS, Traffic, Verdict, each_hasher, governor, grouped, nanos, ratio, versus,
};

pub fn ten_million(chart: &mut Chart) {
    let traffic = Traffic::uniform(10_000_000, identity);
    table("Ten million keys", &COLUMNS);
    let [admit, _] = Verdict::BOTH.map(|verdict| cell("u64", &traffic, (1, verdict)));
    chart.add("10,000,000 u64 keys", admit);
}

/// Each round fills a new table. No key refills, so none can take another's place.
pub fn filling(_: &mut Chart) {
    fn fill(keys: &[u64], decide: impl Fn(&u64) -> bool + Sync) -> f64 {
        time_threads(1, |_| {
            assert!(keys.iter().all(|key| decide(black_box(key))));
            keys.len()
        })
    }
    table("New u64 keys that stay spent, 1 thread", &COLUMNS);
    let mut random = fastrand::Rng::with_seed(1);
    for count in [10_000, 100_000, 1_000_000] {
        let keys = &Vec::from_iter((0..count).map(|_| random.u64(..)));
        versus(
            format!("from none to {}", grouped(count)),
            Box::new(|| {
                let ours = Verdict::Admit.penstock::<u64>();
                fill(keys, |key| ours.try_acquire(key, 1).is_ok())
            }),
            each_hasher!(S => Box::new(|| {
                let theirs = governor::<u64, S>(Verdict::Admit.governor_quota());
                fill(keys, |key| theirs.check_key(key).is_ok())
            }) as Round<'_>),
        );
    }
}

pub fn growth(_: &mut Chart) {
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<_> = (0..10_000_000).map(|_| random.u64(..)).collect();
    let columns = [
        "Limiter",
        "longest call, µs",
        "bytes a key at the end",
        "mean from 1,000,000",
    ];
    table("Growing to ten million keys (median of 3)", &columns);
    let runs = [(); 3].map(|()| {
        let ours = Verdict::Admit.penstock::<u64>();
        let first = grow(&keys, move |key| ours.try_acquire(key, 1).is_ok());
        let [tuned, plain] = each_hasher!(S => {
            let theirs = governor::<u64, S>(Verdict::Admit.governor_quota());
            grow(&keys, move |key| theirs.check_key(key).is_ok())
        });
        // With no limiter at all, the longest call is the machine's own longest pause.
        let idle = grow(&keys, |key| {
            (0..100).fold(*key, |x, _| black_box(x)) == *key
        });
        [first, tuned, plain, idle]
    });
    for (index, name) in COLUMNS[1..4].iter().chain(&["an empty loop"]).enumerate() {
        let median = |figure: usize| quantile(runs.map(|run| run[index][figure]).to_vec(), 0.5);
        let [longest, last, mean] = [0, 1, 2].map(|figure| format!("{:.1}", median(figure)));
        row(&[*name, &longest, &last, &mean]);
    }
}

/// The longest call in microseconds, and the heap bytes a key: at the end, and on average.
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
    [longest.as_secs_f64() * 1e6, sizes[sizes.len() - 1], mean]
}

/// New keys that stay spent. Below the cap, a table goes from half full to nine tenths; at the cap,
/// one that has already had twice its keys takes as many more.
pub fn at_the_cap(_: &mut Chart) {
    table(
        "A new key, 1 thread",
        &["Quota, cap", "below the cap", "at the cap", "cost"],
    );
    for (quota, cap, plans) in [
        ("100/day", 100_000, 0),
        ("100/day", 1_000_000, 0),
        ("100/day and 10/s", 100_000, 0),
        ("1000/h log", 100_000, 0),
        ("100/day", 100_000, 1_000),
    ] {
        let name = match plans {
            0 => format!("`{quota}`, {}", grouped(cap)),
            _ => format!("{} plans, {}", grouped(plans), grouped(cap)),
        };
        let plans = Vec::from_iter((100..).take(plans).map(Quota::per_day));
        let call = |limiter: &KeyedLimiter<u64>, key: &u64| match plans.len() {
            0 => limiter.try_acquire(key, 1),
            count => limiter.try_acquire_with(key, 1, &plans[*key as usize % count]),
        };
        let mut seeds = 0..;
        let build = || {
            KeyedLimiter::<u64>::builder(quota.parse().unwrap())
                .max_keys(cap)
                .build()
                .unwrap()
        };
        let flood = |limiter: &KeyedLimiter<u64>, keys: usize, seed: u64| {
            time_threads(1, |_| {
                let mut random = fastrand::Rng::with_seed(seed);
                assert!((0..keys).all(|_| call(limiter, black_box(&random.u64(..))).is_ok()));
                keys
            })
        };
        let full = build();
        flood(&full, 2 * cap, seeds.next().unwrap());
        let below: Round<'_> = Box::new(|| {
            let limiter = build();
            flood(&limiter, cap / 2, 1);
            flood(&limiter, cap * 4 / 10, 2)
        });
        let times = race(
            7,
            &mut [
                below,
                Box::new(|| flood(&full, cap * 4 / 10, seeds.next().unwrap())),
            ],
        );
        row(&[
            name,
            nanos(times[0]),
            nanos(times[1]),
            ratio(times[1] / times[0]),
        ]);
    }
}
