//! What paid plans cost, beside penstock's own plain calls.

use std::convert::identity;
use std::hint::black_box;

use penstock::{Limiter, Quota};

use crate::chart::Chart;
use crate::harness::{Round, race, row, table, time_threads};
use crate::work::{CALLS, ROUNDS, Traffic, Verdict, grouped, keyed, nanos, ratio};

const ADMIT: (usize, Verdict) = (1, Verdict::Admit);

fn cost(label: String, plain: Round<'_>, other: Round<'_>) {
    let times = race(ROUNDS, &mut [plain, other]);
    row(&[
        label,
        nanos(times[0]),
        nanos(times[1]),
        ratio(times[1] / times[0]),
    ]);
}

pub fn quota_with_each_call(_: &mut Chart) {
    table(
        "A quota with each call, u64 keys, 1 thread",
        &["Work", "`try_acquire`", "`try_acquire_with`", "cost"],
    );
    for count in [1_000, 100_000] {
        let traffic = Traffic::uniform(count, identity);
        for (shape, limits, plans) in [
            ("one limit", "", 1),
            ("one limit", "", 4),
            ("one limit", "", 64),
            ("two limits", "1000000/s and", 4),
        ] {
            // Each key keeps to its plan, and none of them is the limiter's quota.
            let text = |plan: u64| format!("{limits} 1/200s burst {}", 1_000_000 + plan);
            let quotas: Vec<Quota> = (1..=plans)
                .map(|plan| text(plan).parse().unwrap())
                .collect();
            let plan = |key: &u64| black_box(&quotas[(key & (plans - 1)) as usize]);
            let (plain, planned) = (keyed::<u64>(&text(0)), keyed::<u64>(&text(0)));
            cost(
                format!("{} keys, {plans} plans of {shape}", grouped(count)),
                traffic.contender(ADMIT, |key| plain.try_acquire(key, 1).is_ok()),
                traffic.contender(ADMIT, |key| {
                    planned.try_acquire_with(key, 1, plan(key)).is_ok()
                }),
            );
        }
    }
}

pub fn calendar(_: &mut Chart) {
    fn alone(quota: &str) -> Round<'static> {
        let limiter = Limiter::new(quota.parse().unwrap()).unwrap();
        Box::new(move || {
            time_threads(1, |_| {
                assert!((0..CALLS).all(|_| black_box(&limiter).try_acquire(1).is_ok()));
                CALLS
            })
        })
    }
    table(
        "The calendar, 1 thread, admit",
        &["Window", "`day fixed`", "this window", "cost"],
    );
    let traffic = Traffic::uniform(10_000, identity);
    for window in [
        "day fixed aligned",
        "day fixed aligned America/Los_Angeles",
        "month fixed aligned",
        "month fixed aligned Europe/Paris day 31",
    ] {
        let [plain, other] = ["day fixed", window].map(|window| format!("1G/{window}"));
        cost(
            format!("`{window}`, one bucket"),
            alone(&plain),
            alone(&other),
        );
        let (plain, other) = (keyed::<u64>(&plain), keyed::<u64>(&other));
        cost(
            format!("`{window}`, 10,000 keys"),
            traffic.contender(ADMIT, |key| plain.try_acquire(key, 1).is_ok()),
            traffic.contender(ADMIT, |key| other.try_acquire(key, 1).is_ok()),
        );
    }
}
