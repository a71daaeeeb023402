//! The cost of every local operation, on one bucket and over 10,000 keys, on one thread.

mod harness;

use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use harness::{Round, race, row, table, time_threads};
use penstock::{KeyedLimiter, Limiter, Quota, try_acquire_all};

const KEYS: u64 = 10_000;
const CALLS: usize = 100_000;
/// Never empty and never full again within a run.
const ROOMY: &str = "10/s burst 1_000_000_000";

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn limiters(text: &str) -> (Limiter, KeyedLimiter<u64>) {
    let keyed = KeyedLimiter::new(quota(text)).unwrap();
    (0..KEYS).for_each(|key| _ = keyed.try_acquire(&key, 1_000));
    (Limiter::new(quota(text)).unwrap(), keyed)
}

/// Times `call` on random keys. It says whether it went as meant.
fn timed<'a>(call: impl Fn(&u64) -> bool + Sync + 'a) -> Round<'a> {
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<_> = (0..CALLS).map(|_| random.u64(..KEYS)).collect();
    let run = move |_| {
        assert!(keys.iter().all(|key| call(black_box(key))));
        CALLS
    };
    Box::new(move || time_threads(1, &run))
}

fn done<T>(result: T) -> bool {
    black_box(result);
    true
}

#[inline(always)]
fn at_once<T, E>(future: impl Future<Output = Result<T, E>>) -> bool {
    let poll = pin!(future).poll(&mut Context::from_waker(Waker::noop()));
    matches!(poll, std::task::Poll::Ready(Ok(_)))
}

fn main() {
    let (mut names, mut rounds) = (Vec::new(), Vec::new());
    macro_rules! case {
        ($name:expr, $quota:expr, |$lone:ident| $one:expr, |$keyed:ident, $key:ident| $many:expr) => {
            let ($lone, $keyed) = limiters($quota);
            names.push($name);
            rounds.extend([timed(move |_| $one), timed(move |$key| $many)]);
        };
        ($name:expr, $quota:expr, $method:ident($($argument:expr)?), $check:expr) => {
            case!($name, $quota, |lone| $check(lone.$method($($argument)?)),
                |keyed, key| $check(keyed.$method(key $(, $argument)?)));
        };
    }
    fn ok<T, E>(result: Result<T, E>) -> bool {
        result.is_ok()
    }
    case!("`try_acquire`", ROOMY, try_acquire(1), ok);
    case!("`acquire`, tokens there", ROOMY, acquire(1), at_once);
    case!(
        "`acquire_blocking`, tokens there",
        ROOMY,
        acquire_blocking(1),
        ok
    );
    case!("`available`", ROOMY, available(), done);
    case!("`take_up_to`", ROOMY, take_up_to(1), done);
    case!("`refund`", ROOMY, refund(1), done);
    case!("`charge`", ROOMY, charge(1), ok);
    case!("`charge` into debt", "1_000/h", charge(10), ok);
    case!("`reset`", ROOMY, reset(), done);
    for (name, text) in [
        ("`stepped`", "10/s stepped burst 1_000_000_000"),
        ("`fixed`", "1_000_000_000/day fixed"),
        ("`fixed aligned`", "1_000_000_000/day fixed aligned"),
        ("`sliding`", "10_000_000/day sliding"),
        ("`sliding`, 10^9 a second", "1_000_000_000/s sliding"),
        ("`log`", "10_000_000/day log"),
        ("two limits", "1_000_000_000/s and 1_000_000_000/day"),
        (
            "three limits",
            "1_000_000_000/s and 1_000_000_000/h and 1_000_000_000/day fixed",
        ),
    ] {
        case!(name, text, try_acquire(1), ok);
    }
    let global = &*Box::leak(Box::new(Limiter::new(quota(ROOMY)).unwrap()));
    case!(
        "`try_acquire_all`, with a global limiter",
        ROOMY,
        |lone| ok(try_acquire_all(&[&lone.claim(1), &global.claim(1)])),
        |keyed, key| ok(try_acquire_all(&[&keyed.claim(key, 1), &global.claim(1)]))
    );

    let own = limiters(ROOMY).1;
    (0..KEYS).for_each(|key| own.set_key_quota(&key, quota(ROOMY)).unwrap());
    let capped = KeyedLimiter::<u64>::builder(quota(ROOMY))
        .max_keys(1)
        .build()
        .unwrap();
    assert!(capped.try_acquire(&KEYS, 1_000).is_ok());
    let (changed, roomy) = (limiters(ROOMY).1, quota(ROOMY));
    let keyed_only = [
        "a key with its own quota",
        "a newcomer at a cap of one key",
        "`set_key_quota`",
    ];
    rounds.push(timed(move |key| ok(own.try_acquire(key, 1))));
    rounds.push(timed(move |key| ok(capped.try_acquire(key, 1))));
    rounds.push(timed(move |key| {
        ok(changed.set_key_quota(key, roomy.clone()))
    }));

    let times = race(9, &mut rounds);
    let (pairs, rest) = times.split_at(2 * names.len());
    table(
        "Nanoseconds a call",
        &["Operation", "`Limiter`", "`KeyedLimiter`"],
    );
    for (name, pair) in names.iter().zip(pairs.chunks(2)) {
        row(&[
            name.to_string(),
            format!("{:.1}", pair[0]),
            format!("{:.1}", pair[1]),
        ]);
    }
    for (name, time) in keyed_only.iter().zip(rest) {
        row(&[*name, "", &format!("{time:.1}")]);
    }
    let (lone, keyed) = limiters(ROOMY);
    let change = |set: &dyn Fn(Quota), each: u64| {
        let start = Instant::now();
        (1..=100).for_each(|count| set(Quota::per_second(count + 10).burst(1_000_000_000)));
        format!(
            "{:.1}",
            start.elapsed().as_nanos() as f64 / (100 * each) as f64
        )
    };
    let one = change(&|quota| lone.set_quota(quota).unwrap(), 1);
    row(&[
        "`set_quota`, for each key",
        &one,
        &change(&|q| keyed.set_quota(q).unwrap(), KEYS),
    ]);
}
