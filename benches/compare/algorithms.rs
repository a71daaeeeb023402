//! Each algorithm beside `rate-net`'s, and joined limits beside as many governor limiters.

use std::convert::identity;
use std::time::Duration;

use penstock::{KeyedLimiter, Quota};
use rate_net::{Algorithm, Eviction};

use crate::chart::Chart;
use crate::harness::{geometric_mean, race, row, selected, table};
use crate::keyed::summary;
use crate::work::{
    COLUMNS, ROUNDS, Traffic, Verdict, each_hasher, governor, grouped, nanos, nonzero, ratio,
    versus,
};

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
        if !selected(&format!("algorithms-{kind}")) {
            continue;
        }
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

pub fn joined(chart: &mut Chart) {
    table("Joined limits, beside as many governor limiters", &COLUMNS);
    if selected("joined-two") {
        join(chart, [1_000_000]);
    }
    if selected("joined-three") {
        join(chart, [1_000_000, 2_000_000]);
    }
}

/// Limits of these rates come first and always admit, so that every contender looks at every limit.
fn join<const N: usize>(chart: &mut Chart, rates: [u32; N]) {
    let mut ratios = Vec::new();
    each_shape(|traffic, shape, label| {
        let fast = rates.map(|rate| Quota::per_second(rate.into()));
        let quota = fast
            .into_iter()
            .chain([shape.1.penstock::<u64>().quota()])
            .reduce(Quota::and);
        let ours = KeyedLimiter::<u64>::new(quota.unwrap()).unwrap();
        ratios.push(versus(
            format!("{} limits, {label}", N + 1),
            traffic.contender(shape, |key| ours.try_acquire(key, 1).is_ok()),
            each_hasher!(S => {
                let fast = rates.map(|rate| governor::Quota::per_second(nonzero(rate)));
                let fast = fast.map(governor::<u64, S>);
                let last = governor::<u64, S>(shape.1.governor_quota());
                traffic.contender(shape, move |key| {
                    fast.iter().all(|limiter| limiter.check_key(key).is_ok())
                        && last.check_key(key).is_ok()
                })
            }),
        ));
    });
    chart.add(
        format!("{} limits, mean", N + 1),
        summary(&ratios, geometric_mean),
    );
}
