//! Known keys.

use std::convert::identity;
use std::hint::black_box;
use std::sync::Arc;

use penstock::Key;

use crate::chart::Chart;
use crate::harness::{geometric_mean, race, row, selected, table};
use crate::work::{
    COLUMNS, ROUNDS, Traffic, Verdict, address, grouped, ipv4, ipv6, print_row, ratio, text, zipf,
};

/// Prints one row, and gives the ratios to governor with ahash and with its defaults.
pub fn cell<K: Key>(label: &str, traffic: &Traffic<K>, shape: (usize, Verdict)) -> [f64; 2] {
    let (threads, verdict) = shape;
    let ours = verdict.penstock::<K>();
    let (theirs, tuned) = (verdict.governor(), verdict.governor_with_ahash());
    let times = race(
        ROUNDS,
        &mut [
            traffic.contender(shape, |key| ours.try_acquire(key, 1).is_ok()),
            traffic.contender(shape, |key| tuned.check_key(key).is_ok()),
            traffic.contender(shape, |key| theirs.check_key(key).is_ok()),
        ],
    );
    let keys = grouped(traffic.keys.len());
    print_row(
        format!("{keys} {label}, {threads} thr., {}", verdict.name()),
        &times,
    )
}

pub fn grid(chart: &mut Chart) {
    fn cells<K: Key>(chart: &mut Chart, label: &str, key: impl Fn(u64) -> K) -> Vec<[f64; 2]> {
        let mut ratios = Vec::new();
        for count in [1_000, 100_000, 1_000_000] {
            let traffic = Traffic::uniform(count, &key);
            for threads in [1, 2] {
                ratios
                    .extend(Verdict::BOTH.map(|verdict| cell(label, &traffic, (threads, verdict))));
            }
        }
        chart.add(
            format!("1,000 to 1,000,000 {label} keys, mean"),
            summary(&ratios, geometric_mean),
        );
        ratios
    }
    table("The keyed grid", &COLUMNS);
    let mut ratios = Vec::new();
    if selected("grid-u64") {
        ratios.extend(cells(chart, "u64", identity));
    }
    if selected("grid-address") {
        ratios.extend(cells(chart, "IpAddr", address));
    }
    if selected("grid-string") {
        ratios.extend(cells(chart, "32-byte String", |seed| text(seed, 32)));
    }
    let worst = summarise(&ratios);
    chart.add(
        format!("the worst of those {} keyed cases", ratios.len()),
        worst,
    );
}

pub fn summary(ratios: &[[f64; 2]], of: impl Fn(&[f64]) -> f64) -> [f64; 2] {
    [0, 1].map(|peer| of(&ratios.iter().map(|r| r[peer]).collect::<Vec<_>>()))
}

/// Prints the mean and the worst of the cells above, and gives the worst.
fn summarise(ratios: &[[f64; 2]]) -> [f64; 2] {
    let means = summary(ratios, geometric_mean);
    let worst = summary(ratios, |column| {
        column.iter().copied().fold(f64::MAX, f64::min)
    });
    for (label, [ahash, defaults]) in [("**geometric mean**", means), ("**worst cell**", worst)] {
        row(&[label, "", "", "", &ratio(ahash), &ratio(defaults)]);
    }
    worst
}

fn one_thread<K: Key>(label: &str, count: usize, key: impl Fn(u64) -> K) -> [[f64; 2]; 2] {
    let traffic = Traffic::uniform(count, key);
    Verdict::BOTH.map(|verdict| cell(label, &traffic, (1, verdict)))
}

/// The usual types of key, on one thread, in tables that stay in cache.
pub fn types(_: &mut Chart) {
    table("Each type of key, up to 100,000", &COLUMNS);
    let mut ratios = Vec::new();
    for count in [1_000, 100_000] {
        if selected("types-plain") {
            ratios.extend(one_thread("u32", count, |seed| seed as u32));
            ratios.extend(one_thread("UUID as u128", count, |seed| {
                u128::from(seed) << 64 | u128::from(!seed)
            }));
            ratios.extend(one_thread("IPv4 as IpAddr", count, ipv4));
            ratios.extend(one_thread("IPv6 as IpAddr", count, ipv6));
        }
        if selected("types-string") {
            for len in [8, 20, 36, 50, 64] {
                ratios.extend(one_thread(&format!("{len}-byte String"), count, |seed| {
                    text(seed, len)
                }));
            }
            // A request has its own copy of the text, and not a second pointer to the table's.
            let mut shared = Traffic::uniform(count, |seed| Arc::<str>::from(text(seed, 24)));
            shared
                .requests
                .iter_mut()
                .for_each(|key| *key = Arc::from(&**key));
            ratios.extend(
                Verdict::BOTH.map(|verdict| cell("24-byte Arc<str>", &shared, (1, verdict))),
            );
        }
    }
    summarise(&ratios);
}

pub fn tuples(_: &mut Chart) {
    table("Tuple keys", &COLUMNS);
    let mut ratios = Vec::new();
    for count in [50_000, 1_000_000] {
        ratios.extend(one_thread("(u32, u16)", count, |seed| {
            (seed as u32, (seed >> 32) as u16)
        }));
        ratios.extend(one_thread("(String, u16)", count, |seed| {
            (text(seed, 16), seed as u16)
        }));
    }
    ratios.extend(one_thread("(IpAddr, route)", 50_000, |seed| {
        (
            address(seed),
            ["/login", "/search", "/v1/orders"][seed as usize % 3],
        )
    }));
    summarise(&ratios);
}

pub fn batches(chart: &mut Chart) {
    fn cells<K: Key>(label: &str, count: usize, key: impl Fn(u64) -> K) -> [[f64; 2]; 2] {
        let traffic = Traffic::uniform(count, key);
        Verdict::BOTH.map(|verdict| {
            let ours = verdict.penstock::<K>();
            let (theirs, tuned) = (verdict.governor(), verdict.governor_with_ahash());
            traffic
                .keys
                .iter()
                .for_each(|key| _ = ours.try_acquire(key, 1));
            let in_batches = traffic.rounds(1, |requests| {
                let batch = |keys: &[K]| {
                    let results =
                        ours.try_acquire_batch(black_box(keys).iter().map(|key| (key, 1)));
                    results.iter().filter(|result| result.is_ok()).count()
                };
                verdict.check(requests.chunks(32).map(batch).sum(), requests.len());
            });
            let times = race(
                ROUNDS,
                &mut [
                    in_batches,
                    traffic.contender((1, verdict), |key| tuned.check_key(key).is_ok()),
                    traffic.contender((1, verdict), |key| theirs.check_key(key).is_ok()),
                ],
            );
            print_row(
                format!("{} {label}, {}", grouped(count), verdict.name()),
                &times,
            )
        })
    }
    table(
        "Batches of 32, 1 thread (governor has no batch call)",
        &COLUMNS,
    );
    let [admit, _] = cells("u64", 1_000_000, identity);
    chart.add("1,000,000 u64 keys, batches of 32", admit);
    cells("32-byte String", 1_000_000, |seed| text(seed, 32));
    cells("u64", 1_000, identity);
}

/// Keys and orders that nothing was tuned to.
pub fn shapes(_: &mut Chart) {
    const KEYS: usize = 50_000;
    fn uniform<K: Key>(label: &str, key: impl Fn(u64) -> K) {
        cell(label, &Traffic::uniform(KEYS, key), (1, Verdict::Admit));
    }
    table("Other keys and orders", &COLUMNS);
    let sequence = || (0..KEYS as u64).collect::<Vec<_>>();
    let mut next = (0..KEYS).cycle();
    let in_order = Traffic::new(sequence(), |_| next.next().unwrap());
    cell(
        "sequential integers, in order",
        &in_order,
        (1, Verdict::Admit),
    );
    let zipf = Traffic::new(sequence(), |random| zipf(random, KEYS));
    for threads in [1, 2] {
        cell("u64, Zipf", &zipf, (threads, Verdict::Admit));
    }
    cell(
        "u64",
        &Traffic::uniform(KEYS, identity),
        (16, Verdict::Admit),
    );
    uniform("200-byte String", |seed| text(seed, 200));
    uniform("String of 8 to 200 bytes", |seed| {
        text(seed, 8 + seed as usize % 193)
    });

    let hot = Traffic::uniform(1, identity);
    for threads in [1, 2] {
        let quota = governor::Quota::per_second(crate::work::nonzero(1_000_000_000));
        let ours = penstock::KeyedLimiter::<u64>::new(penstock::Quota::per_second(1_000_000_000));
        let (ours, theirs) = (ours.unwrap(), governor::RateLimiter::keyed(quota));
        let tuned = governor::RateLimiter::dashmap_with_hasher(quota, ahash::RandomState::new());
        let shape = (threads, Verdict::Admit);
        let times = race(
            ROUNDS,
            &mut [
                hot.contender(shape, |key| ours.try_acquire(key, 1).is_ok()),
                hot.contender(shape, |key| tuned.check_key(key).is_ok()),
                hot.contender(shape, |key| theirs.check_key(key).is_ok()),
            ],
        );
        print_row(format!("one hot key, {threads} thr., admit"), &times);
    }

    // The odd keys are drained, so that the verdict cannot be predicted.
    let (mixed, verdict) = (Traffic::uniform(KEYS, identity), Verdict::Admit);
    let ours = verdict.penstock::<u64>();
    let (theirs, tuned) = (verdict.governor(), verdict.governor_with_ahash());
    let burst = verdict.governor_quota().burst_size();
    for key in mixed.keys.iter().filter(|&key| key % 2 == 1) {
        assert!(ours.try_acquire(key, burst.get().into()).is_ok());
        assert!(theirs.check_key_n(key, burst).unwrap().is_ok());
        assert!(tuned.check_key_n(key, burst).unwrap().is_ok());
    }
    let shape = (1, verdict);
    let times = race(
        ROUNDS,
        &mut [
            mixed.contender(shape, |key| {
                ours.try_acquire(key, 1).is_ok() == (key % 2 == 0)
            }),
            mixed.contender(shape, |key| tuned.check_key(key).is_ok() == (key % 2 == 0)),
            mixed.contender(shape, |key| theirs.check_key(key).is_ok() == (key % 2 == 0)),
        ],
    );
    print_row(
        format!("{} u64, 1 thr., half denied", grouped(KEYS)),
        &times,
    );
}
