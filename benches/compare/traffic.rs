//! Keys that come and go, on the real clock: rare keys fill up, and are forgotten.

use std::convert::identity;
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use penstock::{Key, KeyedLimiter, Quota};

use crate::bare::Bare;
use crate::chart::Chart;
use crate::harness::{Round, geometric_mean, race, row, table, time_threads};
use crate::work::{
    ROUNDS, Traffic, Verdict, WithAhash, address, governor, grouped, nanos, nonzero, ratio, text,
    zipf,
};

const COLUMNS: [&str; 6] = [
    "Work",
    "penstock",
    "governor with ahash",
    "bare table",
    "v. governor",
    "bare v. governor",
];
const CLIENTS: usize = 3_000_000;
/// The calls of one round, and the rounds' worth that are made ahead.
const CALLS: usize = 1 << 19;
const STRETCHES: usize = 8;
/// The quota is `125/s`.
const TOKEN: Duration = Duration::from_millis(8);
const BURST: u32 = 125;
/// governor has to be told to forget keys. It is tried with each of these numbers of calls between.
const SWEEPS: [usize; 3] = [1 << 15, 1 << 17, 1 << 19];

/// The calls that a contender has admitted, and those that it was given.
#[derive(Default)]
struct Tally([AtomicUsize; 2]);

impl Tally {
    fn share(&self) -> String {
        let [admitted, calls] = self.0.each_ref().map(|count| count.load(Relaxed) as f64);
        format!("{:.0}%", 100.0 * admitted / calls)
    }
}

struct Load<'a, K> {
    requests: &'a [K],
    threads: usize,
}

impl<'a, K: Key> Load<'a, K> {
    /// Each round has an untimed stretch first, so that the timed one finds the table as steady
    /// traffic leaves it. The first thread calls `sweep` after each `every` calls of all.
    fn contender(
        &self,
        tally: &'a Tally,
        decide: impl Fn(&K) -> bool + Sync + 'a,
        (every, sweep): (usize, impl Fn() + Sync + 'a),
    ) -> Round<'a> {
        let (threads, mut stretches) = (self.threads, self.requests.chunks(CALLS).cycle());
        let mut next = move || {
            let stretch = stretches.next().unwrap();
            time_threads(threads, |thread| {
                let own = stretch.chunks(CALLS / threads).nth(thread).unwrap();
                for part in own.chunks(every / threads) {
                    let admitted = part.iter().filter(|&key| decide(black_box(key))).count();
                    tally.0[0].fetch_add(admitted, Relaxed);
                    if thread == 0 {
                        sweep();
                    }
                }
                tally.0[1].fetch_add(own.len(), Relaxed);
                own.len()
            })
        };
        Box::new(move || [next(), next()][1])
    }

    /// Prints a row, and gives penstock's and the bare table's speed as multiples of governor's.
    fn cell(&self, label: String, busy_keys: usize) -> [f64; 2] {
        let tallies: [Tally; 2 + SWEEPS.len()] = Default::default();
        let ours = KeyedLimiter::<K>::new(Quota::new(1, TOKEN).burst(BURST.into())).unwrap();
        let bare = Bare::new(busy_keys, TOKEN, BURST);
        let quota = governor::Quota::with_period(TOKEN)
            .unwrap()
            .allow_burst(nonzero(BURST));
        let theirs: [WithAhash<K>; SWEEPS.len()] = SWEEPS.map(|_| governor(quota));
        let load = Load {
            requests: self.requests,
            threads: self.threads,
        };
        let mut contenders = vec![
            load.contender(
                &tallies[0],
                |key| ours.try_acquire(key, 1).is_ok(),
                (CALLS, || ()),
            ),
            load.contender(&tallies[1], |key| bare.try_acquire(key), (CALLS, || ())),
        ];
        for ((theirs, every), tally) in theirs.iter().zip(SWEEPS).zip(&tallies[2..]) {
            let sweep = (every, || theirs.retain_recent());
            contenders.push(load.contender(tally, |key| theirs.check_key(key).is_ok(), sweep));
        }
        let times = race(ROUNDS, &mut contenders);
        let best = (2..times.len())
            .min_by(|&a, &b| times[a].total_cmp(&times[b]))
            .unwrap();
        let ratios = [times[best] / times[0], times[best] / times[1]];
        let mut cells = vec![label];
        cells.extend([0, best, 1].map(|contender| nanos(times[contender])));
        cells.extend(ratios.map(ratio));
        cells.push(grouped(SWEEPS[best - 2]));
        cells.push(format!("{}, {}", tallies[0].share(), tallies[best].share()));
        row(&cells);
        ratios
    }
}

fn cells<K: Key>(name: &str, key: impl Fn(u64) -> K) -> Vec<[f64; 2]> {
    let (mut random, mut ratios) = (fastrand::Rng::with_seed(1), Vec::new());
    let clients: Vec<_> = (0..CLIENTS).map(|_| random.u64(..)).collect();
    for (traffic, busy_keys) in [("Zipf", 80_000), ("every key new", 200_000)] {
        let mut request = |_| match traffic {
            "Zipf" => key(clients[zipf(&mut random, CLIENTS)]),
            _ => key(random.u64(..)),
        };
        let requests = &Vec::from_iter((0..STRETCHES * CALLS).map(&mut request));
        for threads in [1, 2] {
            let label = format!("{name}, {traffic}, {threads} thr.");
            ratios.push(Load { requests, threads }.cell(label, busy_keys));
        }
    }
    ratios
}

/// The faster contender has less refill for each call, so the shares admitted are printed too.
pub fn come_and_go(chart: &mut Chart) {
    table(
        "Keys that come and go, under `125/s`",
        &[&COLUMNS[..], &["best sweep", "admitted"]].concat(),
    );
    let mut ratios = cells("u64", identity);
    ratios.extend(cells("IpAddr", address));
    ratios.extend(cells("32-byte String", |seed| text(seed, 32)));
    let [ours, bare] = [0, 1].map(|at| Vec::from_iter(ratios.iter().map(|cell| cell[at])));
    let worst = |ratios: &[f64]| ratios.iter().copied().fold(f64::MAX, f64::min);
    for (label, summary) in [
        ("geometric mean", geometric_mean as fn(&[f64]) -> f64),
        ("worst cell", worst),
    ] {
        row(&[
            &format!("**{label}**"),
            "",
            "",
            "",
            &ratio(summary(&ours)),
            &ratio(summary(&bare)),
            "",
            "",
        ]);
        chart.add(
            format!("keys that come and go, {label}"),
            [summary(&ours); 2],
        );
    }
}

/// The cells of the grid of known keys in which the table matters most, beside their floor.
pub fn floor_of_known_keys(_: &mut Chart) {
    table("Known u64 keys, admitted", &COLUMNS);
    for keys in [1_000, 100_000, 1_000_000] {
        let traffic = Traffic::uniform(keys, identity);
        for threads in [1, 2] {
            let (work, (period, burst)) = ((threads, Verdict::Admit), Verdict::Admit.keyed_limit());
            let (ours, theirs) = (
                Verdict::Admit.penstock::<u64>(),
                Verdict::Admit.governor_with_ahash(),
            );
            let bare = Bare::new(keys, period, burst);
            let mut contenders = [
                traffic.contender(work, |key| ours.try_acquire(key, 1).is_ok()),
                traffic.contender(work, |key| theirs.check_key(key).is_ok()),
                traffic.contender(work, |key| bare.try_acquire(key)),
            ];
            let times = race(ROUNDS, &mut contenders);
            let mut cells = vec![format!("{} keys, {threads} thr.", grouped(keys))];
            cells.extend(times.iter().copied().map(nanos));
            cells.extend([times[0], times[2]].map(|time| ratio(times[1] / time)));
            row(&cells);
        }
    }
}
