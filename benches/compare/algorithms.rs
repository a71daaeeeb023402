//! Each algorithm beside `rate-net`'s, and two limits beside two governor limiters.

use std::convert::identity;
use std::time::Duration;

use governor::RateLimiter;
use penstock::{KeyedLimiter, Quota};
use rate_net::{Algorithm, Eviction};

use crate::chart::Chart;
use crate::harness::{race, row, table};
use crate::work::{ROUNDS, Traffic, Verdict, grouped, nanos, nonzero, ratio};

const DAY: Duration = Duration::from_secs(86_400);

fn each_shape(mut run: impl FnMut(&Traffic<u64>, (usize, Verdict), String)) {
    for count in [1_000, 1_000_000] {
        let traffic = Traffic::uniform(count, identity);
        for (threads, verdict) in [1, 2]
            .into_iter()
            .flat_map(|t| Verdict::BOTH.map(|v| (t, v)))
        {
            let label = format!(
                "{} keys, {threads} thr., {}",
                grouped(count),
                verdict.name()
            );
            run(&traffic, (threads, verdict), label);
        }
    }
}

pub fn kinds(_: &mut Chart) {
    let columns = [
        "Work",
        "penstock",
        "rate-net",
        "our bucket",
        "v. rate-net",
        "cost v. our bucket",
    ];
    table(
        "Each algorithm (rate-net has no stepped bucket, and runs its token bucket)",
        &columns,
    );
    let kinds = [
        ("stepped", Algorithm::TokenBucket),
        ("fixed", Algorithm::FixedWindow),
        ("sliding", Algorithm::SlidingWindowCounter),
        ("log", Algorithm::SlidingWindowLog),
    ];
    for (kind, algorithm) in kinds {
        each_shape(|traffic, shape, label| {
            // The period is long, so that no window ends and no key is forgotten during the run.
            let count = if shape.1 == Verdict::Admit { 30_000 } else { 1 };
            let ours = KeyedLimiter::<u64>::new(format!("{count}/30days {kind}").parse().unwrap());
            let (ours, bucket) = (ours.unwrap(), shape.1.penstock::<u64>());
            let theirs = rate_net::RateLimiter::builder()
                .algorithm(algorithm)
                .quota(count, 30 * DAY);
            let theirs = theirs
                .eviction(Eviction::capacity(4_000_000))
                .try_build()
                .unwrap();
            let times = race(
                ROUNDS,
                &mut [
                    traffic.contender(shape, |key| ours.try_acquire(key, 1).is_ok()),
                    traffic.contender(shape, |key| {
                        theirs.check_bytes(key.to_ne_bytes()).is_allow()
                    }),
                    traffic.contender(shape, |key| bucket.try_acquire(key, 1).is_ok()),
                ],
            );
            let mut cells = vec![format!("{kind}, {label}")];
            cells.extend(times.iter().copied().map(nanos));
            cells.extend([times[1] / times[0], times[0] / times[2]].map(ratio));
            row(&cells);
        });
    }
}

pub fn joined(_: &mut Chart) {
    table(
        "Two limits",
        &["Work", "penstock", "two of governor", "v. governor"],
    );
    each_shape(|traffic, shape, label| {
        // The first limit always admits, so that both contenders always look at both.
        let fast = Quota::per_second(1_000_000);
        let ours = KeyedLimiter::<u64>::new(fast.and(shape.1.penstock::<u64>().quota())).unwrap();
        let first = RateLimiter::keyed(governor::Quota::per_second(nonzero(1_000_000)));
        let second = shape.1.governor();
        let both = |key: &u64| first.check_key(key).is_ok() && second.check_key(key).is_ok();
        let times = race(
            ROUNDS,
            &mut [
                traffic.contender(shape, |key| ours.try_acquire(key, 1).is_ok()),
                traffic.contender(shape, both),
            ],
        );
        row(&[
            label,
            nanos(times[0]),
            nanos(times[1]),
            ratio(times[1] / times[0]),
        ]);
    });
}
