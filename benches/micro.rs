//! Criterion timings of the hot paths, for comparing one change with the last.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use penstock::{Key, KeyedLimiter, Limiter};

const ADMITS: &str = "1_000_000_000/s";
const DENIES: &str = "1/h";

fn one_bucket(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("one bucket");
    for quota in [
        ADMITS,
        DENIES,
        "1/h fixed",
        "1/h sliding",
        "1/h log",
        "10/s and 1/h",
    ] {
        let limiter = Limiter::new(quota.parse().unwrap()).unwrap();
        group.bench_function(quota, |b| b.iter(|| black_box(&limiter).try_acquire(1)));
    }
}

fn keyed_by<K: Key>(criterion: &mut Criterion, name: &str, key: impl Fn(u64) -> K) {
    let mut group = criterion.benchmark_group(name);
    for count in [1_000, 1_000_000] {
        let mut random = fastrand::Rng::with_seed(1);
        let requests: Vec<K> = (0..1 << 21).map(|_| key(random.u64(..count))).collect();
        for quota in [ADMITS, DENIES] {
            let limiter = KeyedLimiter::<K>::new(quota.parse().unwrap()).unwrap();
            let mut keys = requests.iter().cycle();
            group.throughput(Throughput::Elements(1));
            group.bench_function(format!("{count} keys, {quota}"), |b| {
                b.iter(|| keys.next().map(|key| limiter.try_acquire(key, 1)));
            });
            let mut batches = requests.chunks(32).cycle();
            let decide = |batch: &[K]| limiter.try_acquire_batch(batch.iter().map(|key| (key, 1)));
            group.throughput(Throughput::Elements(32));
            group.bench_function(format!("{count} keys, {quota}, batches of 32"), |b| {
                b.iter(|| batches.next().map(decide));
            });
        }
    }
}

fn keyed(criterion: &mut Criterion) {
    keyed_by(criterion, "u64", |key| key);
    keyed_by(criterion, "String", |key| format!("{key:032}"));
}

criterion_group!(benches, one_bucket, keyed);
criterion_main!(benches);
