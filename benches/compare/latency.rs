//! The time of single calls, which come at leisure.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::chart::Chart;
use crate::harness::{quantile, row, table};
use crate::work::{COLUMNS, Verdict, each_hasher, governor};

const KEYS: usize = 2_000_000;

/// Each contender gets 20,000 calls a second for ten seconds, in turns. One key in ten is new.
pub fn tails(_: &mut Chart) {
    const CALLS: usize = 200_000;
    const GAP: Duration = Duration::from_nanos(50_000 / 3);
    type Decide = Box<dyn Fn(&u64) -> bool>;

    let ours = Verdict::Admit.penstock::<u64>();
    let [tuned, plain] = each_hasher!(S => {
        let theirs = governor::<u64, S>(Verdict::Admit.governor_quota());
        Box::new(move |key: &u64| theirs.check_key(key).is_ok()) as Decide
    });
    let contenders: [Decide; 3] = [
        Box::new(move |key| ours.try_acquire(key, 1).is_ok()),
        tuned,
        plain,
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<_> = (0..KEYS).map(|_| random.u64(..)).collect();
    assert!(contenders.iter().all(|decide| keys.iter().all(decide)));

    let mut samples = [(); 3].map(|()| vec![-1.0; CALLS]);
    let mut due = Instant::now();
    for call in 0..CALLS {
        let key = if call % 10 == 0 {
            random.u64(..)
        } else {
            keys[random.usize(..KEYS)]
        };
        for (decide, samples) in contenders.iter().zip(&mut samples) {
            due += GAP;
            while Instant::now() < due {}
            let start = Instant::now();
            assert!(decide(black_box(&key)));
            samples[call] = start.elapsed().as_secs_f64() * 1e6;
        }
    }
    table(
        "A call's time in µs: 2,000,000 u64 keys, 20,000 calls a second",
        &["Limiter", "p50", "p99", "p99.9", "longest"],
    );
    for (name, samples) in COLUMNS[1..4].iter().zip(samples) {
        let [a, b, c, d] =
            [0.5, 0.99, 0.999, 1.0].map(|share| format!("{:.2}", quantile(samples.clone(), share)));
        row(&[*name, &a, &b, &c, &d]);
    }
}
