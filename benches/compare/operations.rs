//! Calls that governor does not have, beside the checks that a program would make in their place.

use std::convert::identity;
use std::hint::black_box;

use penstock::{Limiter, Quota, try_acquire_all};

use crate::chart::Chart;
use crate::harness::{Round, table, time_threads};
use crate::work::{
    CALLS, COLUMNS, Traffic, Verdict, each_hasher, governor, grouped, keyed, nonzero, versus,
};

const ADMIT: (usize, Verdict) = (1, Verdict::Admit);
const DENY: (usize, Verdict) = (1, Verdict::Deny);

/// governor, checking each key `TIMES` times.
fn checks<const TIMES: usize>(traffic: &Traffic<u64>, verdict: Verdict) -> [Round<'_>; 2] {
    each_hasher!(S => {
        let theirs = governor::<u64, S>(verdict.governor_quota());
        traffic.contender((1, verdict), move |key| (0..TIMES).all(|_| theirs.check_key(key).is_ok()))
    })
}

pub fn beside_checks(_: &mut Chart) {
    table("Other operations, u64 keys, 1 thread", &COLUMNS);
    for count in [1_000, 100_000] {
        let traffic = &Traffic::uniform(count, identity);
        let label = |work: &str| format!("{work}, {} keys", grouped(count));
        let spent = || {
            let ours = Verdict::Admit.penstock::<u64>();
            traffic
                .keys
                .iter()
                .for_each(|key| _ = ours.try_acquire(key, 1));
            ours
        };

        let ours = keyed::<u64>("1/h");
        let own = spent().quota();
        for key in &traffic.keys {
            ours.set_key_quota(key, own.clone()).unwrap();
        }
        versus(
            label("a key with its own quota"),
            traffic.contender(ADMIT, |key| ours.try_acquire(key, 1).is_ok()),
            checks::<1>(traffic, Verdict::Admit),
        );

        let ours = spent();
        versus(
            label("`available`, v. one check"),
            traffic.contender(ADMIT, |key| ours.available(key) > 0),
            checks::<1>(traffic, Verdict::Admit),
        );
        versus(
            label("take then `refund`, v. two checks"),
            traffic.contender(ADMIT, |key| {
                (ours.try_acquire(key, 1).is_ok(), ours.refund(key, 1)).0
            }),
            checks::<2>(traffic, Verdict::Admit),
        );

        let global = Limiter::new(Quota::per_second(1_000_000_000)).unwrap();
        versus(
            label("a user's and a global limit, v. two checks"),
            traffic.contender(ADMIT, |key| {
                try_acquire_all(&[&ours.claim(key, 1), &global.claim(1)]).is_ok()
            }),
            each_hasher!(S => {
                let users = governor::<u64, S>(Verdict::Admit.governor_quota());
                let quota = governor::Quota::per_second(nonzero(1_000_000_000));
                let global = governor::RateLimiter::direct(quota);
                traffic.contender(ADMIT, move |key| {
                    users.check_key(key).is_ok() && global.check().is_ok()
                })
            }),
        );

        let logins = keyed::<u64>("5/15min log");
        for key in traffic.keys.iter().flat_map(|key| [key; 5]) {
            logins.try_acquire(key, 1).unwrap();
        }
        versus(
            label("`5/15min log`, deny, v. one check"),
            traffic.contender(DENY, |key| logins.try_acquire(key, 1).is_ok()),
            checks::<1>(traffic, Verdict::Deny),
        );
        versus(
            label("`5/15min log`, admit, v. one check"),
            short_log(traffic),
            checks::<1>(traffic, Verdict::Admit),
        );
    }
}

/// A log of five admits only five calls, so each pass is on a new limiter that has seen every key
/// once. The other four calls for each key are timed, in random order.
fn short_log(traffic: &Traffic<u64>) -> Round<'_> {
    let mut calls = traffic.keys.repeat(4);
    fastrand::Rng::with_seed(3).shuffle(&mut calls);
    let passes = CALLS.div_ceil(calls.len());
    Box::new(move || {
        let pass = |_| {
            let logins = keyed::<u64>("5/15min log");
            let all_pass = |keys: &[u64]| {
                keys.iter()
                    .all(|key| logins.try_acquire(black_box(key), 1).is_ok())
            };
            assert!(all_pass(&traffic.keys));
            time_threads(1, |_| {
                assert!(all_pass(&calls));
                calls.len()
            })
        };
        (0..passes).map(pass).sum::<f64>() / passes as f64
    })
}
