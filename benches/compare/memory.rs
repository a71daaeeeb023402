//! What limiters cost to hold and to build.

use std::convert::identity;
use std::hint::black_box;

use penstock::{Key, Limiter, Quota};

use crate::chart::Chart;
use crate::harness::heap::live_bytes;
use crate::harness::{Round, race, row, table, time_threads};
use crate::work::{
    COLUMNS, ROUNDS, Verdict, address, each_hasher, governor, grouped, ipv4, nanos, nonzero, text,
};

/// The bytes of a value and of all that it allocates. It is made twice, so that what a process sets
/// up only once is left out.
fn bytes<T>(make: impl Fn() -> T) -> String {
    let _first = make();
    let before = live_bytes();
    let value = make();
    grouped(size_of_val(&value) + (live_bytes() - before) as usize)
}

fn building<'a, T>(make: impl Fn() -> T + Sync + 'a) -> Round<'a> {
    const TIMES: usize = 20_000;
    Box::new(move || time_threads(1, |_| (0..TIMES).map(|_| drop(black_box(make()))).count()))
}

pub fn sizes(_: &mut Chart) {
    let ours = || Limiter::new(Quota::per_second(black_box(100))).unwrap();
    // One clock is shared, as quanta advises: building one is far slower than building a limiter.
    let clock = governor::clock::DefaultClock::default();
    let theirs = || {
        let quota = governor::Quota::per_second(nonzero(black_box(100)));
        governor::RateLimiter::direct_with_clock(quota, clock.clone())
    };
    table(
        "A limiter for each connection",
        &["", "penstock", "governor"],
    );
    row(&["bytes", &bytes(ours), &bytes(theirs)]);
    let times = race(ROUNDS, &mut [building(ours), building(theirs)]);
    row(&["built and dropped, ns", &nanos(times[0]), &nanos(times[1])]);

    table("A keyed limiter's bytes", &COLUMNS[..4]);
    for count in [0, 200] {
        let ours = bytes(|| {
            let ours = Verdict::Admit.penstock::<u64>();
            assert!((0..count).all(|key| ours.try_acquire(&key, 1).is_ok()));
            ours
        });
        let [tuned, plain] = each_hasher!(S => bytes(|| {
            let theirs = governor::<u64, S>(Verdict::Admit.governor_quota());
            assert!((0..count).all(|key| theirs.check_key(&key).is_ok()));
            theirs
        }));
        row(&[format!("in all, with {count} u64 keys"), ours, tuned, plain]);
    }
    per_key("u64", identity);
    per_key("IPv4 as IpAddr", ipv4);
    per_key("IpAddr, one in five IPv6", address);
    per_key("32-byte String", |seed| text(seed, 32));
}

/// A table's size goes in steps, so this is the mean while it doubles from 1,000,000 keys.
fn per_key<K: Key>(label: &str, key: impl Fn(u64) -> K) {
    let mean = |decide: &dyn Fn(&K) -> bool| {
        let (mut random, before, mut sum) = (fastrand::Rng::with_seed(1), live_bytes(), 0.0);
        for count in 1..=2_000_000 {
            assert!(decide(&key(random.u64(..))));
            if count > 1_000_000 && count % 10_000 == 0 {
                sum += (live_bytes() - before) as f64 / f64::from(count);
            }
        }
        format!("{:.1}", sum / 100.0)
    };
    let limiter = Verdict::Admit.penstock::<K>();
    let ours = mean(&|key| limiter.try_acquire(key, 1).is_ok());
    let [tuned, plain] = each_hasher!(S => {
        let theirs = governor::<K, S>(Verdict::Admit.governor_quota());
        mean(&|key| theirs.check_key(key).is_ok())
    });
    row(&[
        format!("for each {label}, from 1 to 2 million"),
        ours,
        tuned,
        plain,
    ]);
}
