//! Small inputs with known results, most of which some other limiter once got wrong.
//!
//! A subject with a narrower range than the local limiters' must still hold every quota here, except
//! where [`Subject::holds`] is asked.

use std::time::Duration;

use penstock::{Quota, Reason};

use super::{DAY, HOUR, MS, SECOND, Subject, US, YEAR, quota};

/// Each algorithm's word in a quota's text.
pub const KINDS: [&str; 5] = ["", "stepped", "fixed", "sliding", "log"];

pub const EVERY_KIND: [&str; 6] = [
    "10/s",
    "10/s stepped",
    "10/s fixed",
    "10/s sliding",
    "10/s log",
    "10/s and 20/s log",
];

pub fn full<S: Subject>(text: &str) -> S {
    S::new(quota(text))
}

pub fn drained<S: Subject>(text: &str) -> S {
    let mut subject = full::<S>(text);
    subject.take_up_to(u64::MAX);
    subject
}

pub fn passes(subject: &mut impl Subject, calls: usize) -> usize {
    (0..calls)
        .filter(|_| subject.try_acquire(1).is_ok())
        .count()
}

/// The tokens got by draining after each of `times` pauses.
pub fn harvest(subject: &mut impl Subject, pause: u64, times: u64) -> u64 {
    let drain = |_| {
        subject.advance(pause);
        subject.take_up_to(u64::MAX)
    };
    (0..times).map(drain).sum()
}

#[track_caller]
pub fn assert_waits<S: Subject>(subject: &mut S, cost: u64, nanos: u64) {
    let wait = subject
        .try_acquire(cost)
        .unwrap_err()
        .retry_after()
        .unwrap();
    let allowed = Duration::from_nanos(nanos - S::EARLY)..=Duration::from_nanos(nanos);
    assert!(allowed.contains(&wait), "{wait:?} is not in {allowed:?}");
}

pub fn the_burst_then_the_rate<S: Subject>() {
    let mut subject = full::<S>("10/s burst 100");
    assert_eq!(passes(&mut subject, 101), 100);
    subject.advance(SECOND);
    assert_eq!(passes(&mut subject, 11), 10);

    let mut subject = drained::<S>("5/s");
    subject.advance(2 * SECOND);
    assert_eq!(passes(&mut subject, 5), 5);
    assert_waits(&mut subject, 1, 200 * MS);
}

pub fn polling_loses_no_fraction<S: Subject>() {
    let mut subject = drained::<S>("10/s burst 1");
    let poll = |_: &u32| {
        subject.advance(MS);
        subject.try_acquire(1).is_ok()
    };
    assert_eq!((0..1_000).filter(poll).count(), 10);
    let mut subject = drained::<S>("80000/s burst 100");
    assert_eq!(harvest(&mut subject, 100 * US, 10_000), 80_000);
}

pub fn high_rates_are_exact<S: Subject>() {
    for (text, total) in [
        ("7000000/s burst 700000", 70_000_000),
        ("700000000/s burst 70000000", 7_000_000_000),
        ("1250000000/s burst 125000000", 12_500_000_000),
        ("12500000000/s burst 1250000000", 125_000_000_000),
    ] {
        if total < 100_000_000 || S::holds(&quota(text)) {
            assert_eq!(harvest(&mut drained::<S>(text), 50 * MS, 200), total);
        }
    }
}

pub fn a_cost_above_the_burst_never_fits<S: Subject>() {
    for (text, first, costs) in [
        ("1/day burst 5", 0, [6, 213_505, 1 << 63, u64::MAX]),
        ("10/min log", 5, [11, 100, 1 << 32, u64::MAX]),
    ] {
        let mut subject = full::<S>(text);
        subject.try_acquire(first).unwrap();
        for cost in costs {
            let denied = subject.try_acquire(cost).unwrap_err();
            assert_eq!(denied.reason(), Reason::NeverFits);
            assert_eq!((denied.retry_after(), subject.available()), (None, 5));
        }
    }
}

pub fn a_cost_of_zero_always_passes<S: Subject>() {
    for text in EVERY_KIND {
        let mut subject = full::<S>(text);
        assert_eq!(subject.try_acquire(0).unwrap().remaining(), 10, "{text}");
        assert!(subject.charge(25));
        assert_eq!(subject.try_acquire(0).unwrap().remaining(), 0, "{text}");
    }
}

pub fn long_idling_fills_the_bucket_and_no_more<S: Subject>() {
    let mut subject = drained::<S>("1/day burst 5");
    for pause in [50 * DAY, 10 * YEAR] {
        subject.advance(pause);
        assert_eq!(passes(&mut subject, 6), 5);
    }
}

pub fn half_a_token_is_not_available<S: Subject>() {
    let mut subject = drained::<S>("1/s");
    subject.advance(500 * MS);
    assert_eq!(subject.available(), 0);
    assert_waits(&mut subject, 1, 500 * MS);
}

pub fn no_step_is_lost<S: Subject>() {
    let mut subject = full::<S>("100/10s stepped");
    let (mut total, mut late) = (subject.take_up_to(u64::MAX), 0);
    for next in [10, 0, 7, 3, 9, 1, 0, 10, 5, 2] {
        total += harvest(&mut subject, 10 * SECOND + next * MS - late * MS, 1);
        late = next;
    }
    assert_eq!(total, 1_100);

    let mut subject = drained::<S>("10/s stepped burst 100");
    assert_eq!(harvest(&mut subject, 1_500 * MS, 10), 150);
}

pub fn windows_end_on_their_boundaries<S: Subject>() {
    let mut subject = drained::<S>("2/20s fixed");
    subject.advance(19 * SECOND);
    assert_waits(&mut subject, 1, SECOND);

    let mut subject = full::<S>("1/s sliding");
    subject.advance(900 * MS);
    assert_eq!(passes(&mut subject, 1), 1);
    subject.advance(200 * MS);
    assert_waits(&mut subject, 1, 900 * MS);
}

pub fn a_log_never_passes_its_count_in_any_window<S: Subject>() {
    let mut subject = full::<S>("1000/h log");
    let (mut admitted, mut now) = (Vec::new(), 0);
    while now < 3 * HOUR {
        admitted.extend((0..passes(&mut subject, 7)).map(|_| now));
        subject.advance(12 * SECOND);
        now += 12 * SECOND;
    }
    assert_eq!(admitted.len(), 3_000);
    assert!(admitted.windows(1_001).all(|w| w[1_000] - w[0] >= HOUR));
}

pub fn a_denial_charges_no_joined_limit<S: Subject>() {
    for (text, second) in [("10/s and 1000/h", 0), ("1000/h and 10/s", 1)] {
        let mut subject = full::<S>(text);
        assert_eq!(passes(&mut subject, 100), 10);
        assert_eq!(subject.try_acquire(1).unwrap_err().limit_index(), second);
        // Ten tokens of the hourly limit come back in 36 s.
        let reset = subject.try_acquire(0).unwrap().reset_after().as_nanos() as u64;
        assert!((36 * SECOND - S::EARLY..=36 * SECOND).contains(&reset));
    }
}

pub fn a_refund_stops_at_the_burst<S: Subject>() {
    for text in EVERY_KIND {
        let mut subject = drained::<S>(text);
        subject.refund(4);
        assert_eq!(subject.available(), 4, "{text}");
        subject.refund(u64::MAX);
        assert_eq!(passes(&mut subject, 11), 10, "{text}");
    }
}

pub fn settling_afterwards_keeps_the_rate<S: Subject>() {
    let (mut subject, mut total) = (full::<S>("60000/min"), 0);
    for _ in 0..=1_200 {
        while subject.try_acquire(1_000).is_ok() {
            assert!(subject.charge(3_000));
            total += 4_000;
        }
        subject.advance(500 * MS);
    }
    assert!((660_000..=663_000).contains(&total), "{total}");
}

pub fn debt_reaches_a_hundred_bursts<S: Subject>() {
    for (kind, days) in [
        ("", 101),
        ("stepped", 101),
        ("fixed", 101),
        ("sliding", 102),
        ("log", 101),
    ] {
        for count in [1, 1_000] {
            let mut subject = drained::<S>(&format!("{count}/day {kind}"));
            assert!(subject.charge(100 * count));
            assert_waits(&mut subject, count, days * DAY);
            subject.advance(days * DAY - SECOND);
            assert!(subject.available() < count, "{count} {kind}");
            subject.advance(SECOND);
            assert_eq!(subject.available(), count, "{count} {kind}");
        }
    }
}

pub fn debt_stops_at_its_stated_limit<S: Subject>() {
    for text in EVERY_KIND {
        let mut subject = full::<S>(text);
        assert!(!subject.charge(u64::MAX), "{text}");
        assert!(
            subject.charge(quota(text).limits()[0].max_debt() + 10),
            "{text}"
        );
        assert!(!subject.charge(1), "{text}");
        let wait = subject.try_acquire(1).unwrap_err().retry_after().unwrap();
        assert_eq!(wait.as_secs() / 86_400, 3_653, "{text}");
        subject.reset();
        assert_eq!(subject.available(), 10, "{text}");
    }
}

pub fn a_count_of_zero_denies_everything<S: Subject>() {
    let alone = KINDS.map(|kind| (format!("0/s {kind}"), 0));
    let others = [("0/s leaky".into(), 0), ("5/s and 0/day".into(), 1)];
    for (text, index) in alone.into_iter().chain(others) {
        let mut subject = full::<S>(&text);
        subject.refund(5);
        subject.reset();
        subject.advance(YEAR);
        let denied = subject.try_acquire(1).unwrap_err();
        assert_eq!(denied.reason(), Reason::NeverFits, "{text}");
        assert_eq!((denied.retry_after(), denied.limit_index()), (None, index));
        assert_eq!(
            (subject.available(), subject.take_up_to(5)),
            (0, 0),
            "{text}"
        );
        assert_eq!(subject.try_acquire(0).unwrap().remaining(), 0, "{text}");
    }
}

pub fn unlimited_admits_everything<S: Subject>() {
    let mut subject = S::new(Quota::unlimited());
    for cost in [0, 1, u64::MAX, u64::MAX] {
        let granted = subject.try_acquire(cost).unwrap();
        assert_eq!(
            (granted.remaining(), granted.reset_after()),
            (u64::MAX, Duration::ZERO)
        );
    }
    assert!(subject.charge(u64::MAX));
    subject.refund(7);
    assert_eq!((subject.available(), subject.take_up_to(9)), (u64::MAX, 9));
}

pub fn a_leaky_bucket_spaces_calls_by_their_cost<S: Subject>() {
    let text = "200/s leaky queue 100";
    let mut subject = full::<S>(text);
    subject.try_acquire(4).unwrap();
    assert_waits(&mut subject, 1, 20 * MS);
    assert_waits(&mut subject, 50, 20 * MS);
    subject.advance(20 * MS);
    subject.try_acquire(50).unwrap();
    assert_waits(&mut subject, 4, 250 * MS);
    let too_much = quota(text).limits()[0].max_debt() + 1;
    assert_eq!(
        subject.try_acquire(too_much).unwrap_err().reason(),
        Reason::NeverFits
    );

    let mut subject = full::<S>("200/s leaky and 3/s");
    let denied = subject.try_acquire(4).unwrap_err();
    assert_eq!(
        (denied.reason(), denied.limit_index()),
        (Reason::NeverFits, 1)
    );
}

pub fn weeks_start_on_monday<S: Subject>() {
    // Day 21,188 of Unix time is Wednesday, 5 January 2028.
    for (text, days) in [
        ("100/week fixed aligned", 5),
        ("100/7days stepped aligned", 5),
        ("100/2weeks fixed aligned", 12),
        ("100/week sliding aligned", 12),
    ] {
        let mut subject = full::<S>(text);
        subject.advance(21_188 * DAY - S::START);
        subject.try_acquire(100).unwrap();
        assert_waits(&mut subject, 100, days * DAY);
    }
}
