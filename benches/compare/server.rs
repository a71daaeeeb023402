//! Traffic as a server has it: a few busy clients among very many, and calls that come at leisure.

use std::hint::black_box;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use governor::clock::Clock;

use crate::chart::Chart;
use crate::harness::{Round, quantile, race, row, table, time_threads};
use crate::work::{
    COLUMNS, Verdict, address, each_hasher, governor, keyed, nonzero, print_row, zipf,
};

const KEYS: usize = 2_000_000;

/// The calls that a contender has admitted, and those that it was given.
type Tally = Mutex<(usize, usize)>;

/// On the real clock, so rare keys fill up and are forgotten. governor sweeps once every million
/// calls, and penstock is left to itself. The faster contender has less refill for each call, so
/// the share that each admitted is printed too.
pub fn zipf_traffic(chart: &mut Chart) {
    const CALLS: usize = 1_000_000;
    fn serve<'a>(
        (requests, threads, tally): (&'a [IpAddr], usize, &'a Tally),
        retry_after: impl Fn(&IpAddr) -> Option<Duration> + Sync + 'a,
        sweep: impl Fn() + Sync + 'a,
    ) -> Round<'a> {
        let mut stretches = requests.chunks(CALLS).cycle();
        Box::new(move || {
            let stretch = stretches.next().unwrap();
            time_threads(threads, |thread| {
                let own = stretch.chunks(CALLS / threads).nth(thread).unwrap();
                let admitted = own
                    .iter()
                    .filter(|&key| black_box(retry_after(key)).is_none())
                    .count();
                if thread == 0 {
                    sweep();
                }
                let mut tally = tally.lock().unwrap();
                *tally = (tally.0 + admitted, tally.1 + own.len());
                own.len()
            })
        })
    }
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<_> = (0..KEYS).map(|_| address(random.u64(..))).collect();
    let requests: Vec<_> = (0..8 * CALLS)
        .map(|_| keys[zipf(&mut random, KEYS)])
        .collect();

    table(
        "Zipf over 2,000,000 addresses, `10/s burst 100`, `retry_after` read on each denial",
        &COLUMNS,
    );
    for threads in [1, 2] {
        let tallies = [(); 3].map(|()| Tally::default());
        let work = |contender: usize| (&requests[..], threads, &tallies[contender]);
        let ours = keyed::<IpAddr>("10/s burst 100");
        let quota = governor::Quota::per_second(nonzero(10)).allow_burst(nonzero(100));
        let mut contenders = 1..;
        let [tuned, plain] = each_hasher!(S => {
            let theirs = std::sync::Arc::new(governor::<IpAddr, S>(quota));
            let swept = theirs.clone();
            let retry_after = move |key: &IpAddr| {
                let denied = theirs.check_key(key).err()?;
                Some(denied.wait_time_from(theirs.clock().now()))
            };
            serve(work(contenders.next().unwrap()), retry_after, move || swept.retain_recent())
        });
        let ours = serve(
            work(0),
            |key| ours.try_acquire(key, 1).err()?.retry_after(),
            || (),
        );
        let times = race(15, &mut [ours, tuned, plain]);
        let ratios = print_row(format!("{threads} thr."), &times);
        let [a, b, c] = tallies.each_ref().map(|tally| {
            let (admitted, calls) = *tally.lock().unwrap();
            format!("{:.0}%", 100.0 * admitted as f64 / calls as f64)
        });
        row(&["share admitted", &a, &b, &c, "", ""]);
        if threads == 1 {
            chart.add("Zipf over 2,000,000 addresses", ratios);
        }
    }
}

/// Each contender gets 20,000 calls a second for ten seconds, in turns. One key in ten is new.
pub fn tail_latency(_: &mut Chart) {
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
