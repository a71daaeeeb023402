//! Small inputs with known results, most of which some other limiter once got wrong.
//!
//! A face with a narrower range than the local limiters' must still hold every quota here, except
//! where [`Face::holds`] is asked.

use std::time::Duration;

use penstock::{Quota, Reason};

use super::{DAY, Face, HOUR, MS, SECOND, US, YEAR, quota};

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

pub fn full<F: Face>(text: &str) -> F {
    F::new(quota(text))
}

pub fn drained<F: Face>(text: &str) -> F {
    let mut face = full::<F>(text);
    face.take_up_to(u64::MAX);
    face
}

pub fn passes(face: &mut impl Face, calls: usize) -> usize {
    (0..calls).filter(|_| face.try_acquire(1).is_ok()).count()
}

/// The tokens got by draining after each of `times` pauses.
pub fn harvest(face: &mut impl Face, pause: u64, times: u64) -> u64 {
    let drain = |_| {
        face.advance(pause);
        face.take_up_to(u64::MAX)
    };
    (0..times).map(drain).sum()
}

#[track_caller]
pub fn assert_waits<F: Face>(face: &mut F, cost: u64, nanos: u64) {
    let wait = face.try_acquire(cost).unwrap_err().retry_after().unwrap();
    let allowed = Duration::from_nanos(nanos - F::EARLY)..=Duration::from_nanos(nanos);
    assert!(allowed.contains(&wait), "{wait:?} is not in {allowed:?}");
}

pub fn the_burst_then_the_rate<F: Face>() {
    let mut face = full::<F>("10/s burst 100");
    assert_eq!(passes(&mut face, 101), 100);
    face.advance(SECOND);
    assert_eq!(passes(&mut face, 11), 10);

    let mut face = drained::<F>("5/s");
    face.advance(2 * SECOND);
    assert_eq!(passes(&mut face, 5), 5);
    assert_waits(&mut face, 1, 200 * MS);
}

pub fn polling_loses_no_fraction<F: Face>() {
    let mut face = drained::<F>("10/s burst 1");
    let poll = |_: &u32| {
        face.advance(MS);
        face.try_acquire(1).is_ok()
    };
    assert_eq!((0..1_000).filter(poll).count(), 10);
    let mut face = drained::<F>("80000/s burst 100");
    assert_eq!(harvest(&mut face, 100 * US, 10_000), 80_000);
}

pub fn high_rates_are_exact<F: Face>() {
    for (text, total) in [
        ("7000000/s burst 700000", 70_000_000),
        ("700000000/s burst 70000000", 7_000_000_000),
        ("1250000000/s burst 125000000", 12_500_000_000),
        ("12500000000/s burst 1250000000", 125_000_000_000),
    ] {
        if total < 100_000_000 || F::holds(&quota(text)) {
            assert_eq!(harvest(&mut drained::<F>(text), 50 * MS, 200), total);
        }
    }
}

pub fn a_cost_above_the_burst_never_fits<F: Face>() {
    for (text, first, costs) in [
        ("1/day burst 5", 0, [6, 213_505, 1 << 63, u64::MAX]),
        ("10/min log", 5, [11, 100, 1 << 32, u64::MAX]),
    ] {
        let mut face = full::<F>(text);
        face.try_acquire(first).unwrap();
        for cost in costs {
            let denied = face.try_acquire(cost).unwrap_err();
            assert_eq!(denied.reason(), Reason::NeverFits);
            assert_eq!((denied.retry_after(), face.available()), (None, 5));
        }
    }
}

pub fn a_cost_of_zero_always_passes<F: Face>() {
    for text in EVERY_KIND {
        let mut face = full::<F>(text);
        assert_eq!(face.try_acquire(0).unwrap().remaining(), 10, "{text}");
        assert!(face.charge(25));
        assert_eq!(face.try_acquire(0).unwrap().remaining(), 0, "{text}");
    }
}

pub fn long_idling_fills_the_bucket_and_no_more<F: Face>() {
    let mut face = drained::<F>("1/day burst 5");
    for pause in [50 * DAY, 10 * YEAR] {
        face.advance(pause);
        assert_eq!(passes(&mut face, 6), 5);
    }
}

pub fn half_a_token_is_not_available<F: Face>() {
    let mut face = drained::<F>("1/s");
    face.advance(500 * MS);
    assert_eq!(face.available(), 0);
    assert_waits(&mut face, 1, 500 * MS);
}

pub fn no_step_is_lost<F: Face>() {
    let mut face = full::<F>("100/10s stepped");
    let (mut total, mut late) = (face.take_up_to(u64::MAX), 0);
    for next in [10, 0, 7, 3, 9, 1, 0, 10, 5, 2] {
        total += harvest(&mut face, 10 * SECOND + next * MS - late * MS, 1);
        late = next;
    }
    assert_eq!(total, 1_100);

    let mut face = drained::<F>("10/s stepped burst 100");
    assert_eq!(harvest(&mut face, 1_500 * MS, 10), 150);
}

pub fn windows_end_on_their_boundaries<F: Face>() {
    let mut face = drained::<F>("2/20s fixed");
    face.advance(19 * SECOND);
    assert_waits(&mut face, 1, SECOND);

    let mut face = full::<F>("1/s sliding");
    face.advance(900 * MS);
    assert_eq!(passes(&mut face, 1), 1);
    face.advance(200 * MS);
    assert_waits(&mut face, 1, 900 * MS);
}

pub fn a_log_never_passes_its_count_in_any_window<F: Face>() {
    let mut face = full::<F>("1000/h log");
    let (mut admitted, mut now) = (Vec::new(), 0);
    while now < 3 * HOUR {
        admitted.extend((0..passes(&mut face, 7)).map(|_| now));
        face.advance(12 * SECOND);
        now += 12 * SECOND;
    }
    assert_eq!(admitted.len(), 3_000);
    assert!(admitted.windows(1_001).all(|w| w[1_000] - w[0] >= HOUR));
}

pub fn a_denial_charges_no_joined_limit<F: Face>() {
    for (text, second) in [("10/s and 1000/h", 0), ("1000/h and 10/s", 1)] {
        let mut face = full::<F>(text);
        assert_eq!(passes(&mut face, 100), 10);
        assert_eq!(face.try_acquire(1).unwrap_err().limit_index(), second);
        // Ten tokens of the hourly limit come back in 36 s.
        let reset = face.try_acquire(0).unwrap().reset_after().as_nanos() as u64;
        assert!((36 * SECOND - F::EARLY..=36 * SECOND).contains(&reset));
    }
}

pub fn a_refund_stops_at_the_burst<F: Face>() {
    for text in EVERY_KIND {
        let mut face = drained::<F>(text);
        face.refund(4);
        assert_eq!(face.available(), 4, "{text}");
        face.refund(u64::MAX);
        assert_eq!(passes(&mut face, 11), 10, "{text}");
    }
}

pub fn settling_afterwards_keeps_the_rate<F: Face>() {
    let (mut face, mut total) = (full::<F>("60000/min"), 0);
    for _ in 0..=1_200 {
        while face.try_acquire(1_000).is_ok() {
            assert!(face.charge(3_000));
            total += 4_000;
        }
        face.advance(500 * MS);
    }
    assert!((660_000..=663_000).contains(&total), "{total}");
}

pub fn debt_reaches_a_hundred_bursts<F: Face>() {
    for (kind, days) in [
        ("", 101),
        ("stepped", 101),
        ("fixed", 101),
        ("sliding", 102),
        ("log", 101),
    ] {
        for count in [1, 1_000] {
            let mut face = drained::<F>(&format!("{count}/day {kind}"));
            assert!(face.charge(100 * count));
            assert_waits(&mut face, count, days * DAY);
            face.advance(days * DAY - SECOND);
            assert!(face.available() < count, "{count} {kind}");
            face.advance(SECOND);
            assert_eq!(face.available(), count, "{count} {kind}");
        }
    }
}

pub fn debt_stops_at_its_stated_limit<F: Face>() {
    for text in EVERY_KIND {
        let mut face = full::<F>(text);
        assert!(!face.charge(u64::MAX), "{text}");
        assert!(
            face.charge(quota(text).limits()[0].max_debt() + 10),
            "{text}"
        );
        assert!(!face.charge(1), "{text}");
        let wait = face.try_acquire(1).unwrap_err().retry_after().unwrap();
        assert_eq!(wait.as_secs() / 86_400, 3_653, "{text}");
        face.reset();
        assert_eq!(face.available(), 10, "{text}");
    }
}

pub fn a_count_of_zero_denies_everything<F: Face>() {
    let alone = KINDS.map(|kind| (format!("0/s {kind}"), 0));
    let others = [("0/s leaky".into(), 0), ("5/s and 0/day".into(), 1)];
    for (text, index) in alone.into_iter().chain(others) {
        let mut face = full::<F>(&text);
        face.refund(5);
        face.reset();
        face.advance(YEAR);
        let denied = face.try_acquire(1).unwrap_err();
        assert_eq!(denied.reason(), Reason::NeverFits, "{text}");
        assert_eq!((denied.retry_after(), denied.limit_index()), (None, index));
        assert_eq!((face.available(), face.take_up_to(5)), (0, 0), "{text}");
        assert_eq!(face.try_acquire(0).unwrap().remaining(), 0, "{text}");
    }
}

pub fn unlimited_admits_everything<F: Face>() {
    let mut face = F::new(Quota::unlimited());
    for cost in [0, 1, u64::MAX, u64::MAX] {
        let granted = face.try_acquire(cost).unwrap();
        assert_eq!(
            (granted.remaining(), granted.reset_after()),
            (u64::MAX, Duration::ZERO)
        );
    }
    assert!(face.charge(u64::MAX));
    face.refund(7);
    assert_eq!((face.available(), face.take_up_to(9)), (u64::MAX, 9));
}

pub fn a_leaky_bucket_spaces_calls_by_their_cost<F: Face>() {
    let text = "200/s leaky queue 100";
    let mut face = full::<F>(text);
    face.try_acquire(4).unwrap();
    assert_waits(&mut face, 1, 20 * MS);
    assert_waits(&mut face, 50, 20 * MS);
    face.advance(20 * MS);
    face.try_acquire(50).unwrap();
    assert_waits(&mut face, 4, 250 * MS);
    let too_much = quota(text).limits()[0].max_debt() + 1;
    assert_eq!(
        face.try_acquire(too_much).unwrap_err().reason(),
        Reason::NeverFits
    );

    let mut face = full::<F>("200/s leaky and 3/s");
    let denied = face.try_acquire(4).unwrap_err();
    assert_eq!(
        (denied.reason(), denied.limit_index()),
        (Reason::NeverFits, 1)
    );
}

pub fn weeks_start_on_monday<F: Face>() {
    // Day 21,188 of Unix time is Wednesday, 5 January 2028.
    for (text, days) in [
        ("100/week fixed aligned", 5),
        ("100/7days stepped aligned", 5),
        ("100/2weeks fixed aligned", 12),
        ("100/week sliding aligned", 12),
    ] {
        let mut face = full::<F>(text);
        face.advance(21_188 * DAY - F::START);
        face.try_acquire(100).unwrap();
        assert_waits(&mut face, 100, days * DAY);
    }
}
