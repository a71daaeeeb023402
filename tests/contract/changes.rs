//! Changes of quota with known results: what is spent stays spent, and nothing more is.

use super::cases::{KINDS, assert_waits, drained, full, harvest, passes};
use super::{DAY, HOUR, MS, SECOND, Subject, quota};

fn changed<S: Subject>(from: &str, after: u64, to: &str) -> S {
    let mut subject = drained::<S>(from);
    subject.advance(after);
    assert!(subject.set_quota(quota(to)));
    subject
}

pub fn a_new_quota_keeps_what_is_spent<S: Subject>() {
    let mut subject = changed::<S>("10/s", 0, "20/s burst 10");
    subject.advance(100 * MS);
    assert_eq!(passes(&mut subject, 20), 2);

    let mut subject = changed::<S>("10/s burst 20", 0, "5/s burst 10");
    assert_eq!(passes(&mut subject, 1), 0);
    subject.advance(200 * MS);
    assert_eq!(passes(&mut subject, 1), 1);

    assert_eq!(changed::<S>("10/s", 0, "10/s burst 100").available(), 90);
    for kind in KINDS {
        let mut subject = drained::<S>(&format!("10/s {kind}"));
        assert!(subject.charge(7));
        assert!(subject.set_quota(quota(&format!("100/min {kind}"))));
        assert_eq!(subject.available(), 83, "{kind}");
    }
}

pub fn a_new_quota_is_not_backdated<S: Subject>() {
    let mut subject = changed::<S>("1/s burst 1000", 10 * SECOND, "100/s burst 1000");
    assert_eq!(subject.available(), 10);
}

pub fn a_quota_changes_between_any_rates<S: Subject>() {
    let fast = quota("1000000000/s");
    if S::holds(&fast) {
        let mut subject = changed::<S>("1/day", 0, "1000000000/s");
        assert_eq!(subject.take_up_to(u64::MAX), 999_999_999);
        assert_eq!(harvest(&mut subject, MS, 1), 1_000_000);
        assert!(subject.set_quota(quota("1/day")));
        assert_waits(&mut subject, 1, DAY);
    }
    assert_waits(&mut changed::<S>("1000/s", 0, "1/day"), 1, DAY);
}

pub fn changing_back_and_forth_mints_nothing<S: Subject>() {
    for kind in KINDS {
        let quotas = ["7/s", "7/h", "700/min"].map(|rate| quota(&format!("{rate} {kind}")));
        let mut subject = drained::<S>(&format!("7/s {kind}"));
        subject.advance(100 * MS);
        for next in quotas.iter().cycle().take(10) {
            assert!(subject.set_quota(next.clone()));
        }
        assert_eq!(subject.available(), 0, "{kind}");
    }
}

pub fn a_refused_change_changes_nothing<S: Subject>() {
    let mut subject = drained::<S>("1000/s");
    assert!(subject.charge(100_000));
    for refused in ["5/s burst 0", "1/s and 5/0s", "5/s log burst 9"] {
        assert!(!subject.set_quota(quota(refused)), "{refused}");
        assert_waits(&mut subject, 1, 100_001 * MS);
    }
}

pub fn a_cut_and_a_raise_forget_nothing<S: Subject>() {
    for (kind, cut_kind) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let original = quota(&format!("1000/day {kind}"));
        let mut subject = S::new(original.clone());
        subject.try_acquire(900).unwrap();
        assert!(subject.set_quota(quota(&format!("10/day {cut_kind}"))));
        assert_eq!(subject.available(), 0, "{kind} to {cut_kind}");
        assert!(subject.set_quota(original.clone()));
        assert_eq!(subject.available(), 100, "{kind} to {cut_kind}");
        assert!(subject.set_quota(quota(&format!("10/day {cut_kind}"))));
        assert!(subject.set_quota(quota(&format!("2000/day {kind}"))));
        assert_eq!(
            subject.available(),
            1_100,
            "{kind} to {cut_kind}, then raised"
        );

        let mut subject = S::new(original.clone());
        subject.try_acquire(900).unwrap();
        subject.visit_quota(quota(&format!("1/day {cut_kind}")), original);
        assert_eq!(subject.available(), 100, "{kind} by way of {cut_kind}");
    }
}

pub fn an_unchanged_limit_keeps_its_state<S: Subject>() {
    for kind in KINDS {
        let from = format!("2000/s {kind} and 1000/day {kind}");
        let to = format!("1000/day {kind} and 5000/week {kind}");
        assert_eq!(changed::<S>(&from, SECOND, &to).available(), 0, "{kind}");

        // Its fractions and dates too: the wait is the same as with no change.
        let text = format!("10/h {kind}");
        let mut plain = drained::<S>(&text);
        plain.advance(100 * SECOND);
        let to = format!("99/s and {text} queue 5");
        let wait = |subject: &mut S| subject.try_acquire(3).unwrap_err().retry_after();
        assert_eq!(
            wait(&mut changed(&text, 100 * SECOND, &to)),
            wait(&mut plain),
            "{kind}"
        );
    }
}

pub fn a_long_window_in_between_does_not_keep_what_a_short_one_has_freed<S: Subject>() {
    for detour in [
        &["10/5s fixed"][..],
        &["2/s fixed", "10/5s fixed", "10/10s sliding"],
    ] {
        let mut subject = full::<S>("1/s fixed");
        for second in 0..30 {
            assert_eq!(subject.take_up_to(u64::MAX), 1, "{detour:?}, at {second} s");
            subject.advance(700 * MS);
            detour
                .iter()
                .for_each(|text| assert!(subject.set_quota(quota(text))));
            subject.available();
            subject.advance(300 * MS);
            assert!(subject.set_quota(quota("1/s fixed")));
        }
    }
}

pub fn quick_changes_do_not_prolong_a_lock_out<S: Subject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("10/day {kind}"));
        subject.advance(2 * DAY + HOUR);
        subject.try_acquire(10).unwrap();
        for next in ["10/s log", "9/s log"].iter().cycle().take(10) {
            assert!(subject.set_quota(quota(next)));
            subject.advance(100 * MS);
        }
        assert_eq!(subject.available(), 9, "{kind}");
    }
}

pub fn a_cut_to_a_longer_period_still_counts_what_was_spent<S: Subject>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut subject = full::<S>(&format!("10/s {from}"));
        subject.advance(HOUR);
        subject.try_acquire(10).unwrap();
        assert!(subject.set_quota(quota(&format!("10/day {to}"))));
        subject.advance(HOUR);
        assert_eq!(subject.available(), 0, "{from} to {to}");
    }
}

pub fn the_largest_burst_of_a_long_run_is_not_forgotten<S: Subject>() {
    let mut subject = drained::<S>("1/h burst 50");
    for burst in [40, 1_000].into_iter().chain((1..40).rev()) {
        assert!(subject.set_quota(quota(&format!("1/h burst {burst}"))));
        subject.take_up_to(u64::MAX);
    }
    assert!(subject.set_quota(quota("1/h burst 1001")));
    assert_eq!(subject.available(), 1);
}

pub fn any_kind_carries_over_to_any_other<S: Subject>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        for (charged, count, left) in [(4, 25, 21), (4, 3, 0), (17, 25, 8), (17, 12, 0)] {
            let mut subject = full::<S>(&format!("10/h {from}"));
            assert!(subject.charge(charged));
            assert!(subject.set_quota(quota(&format!("{count}/day {to}"))));
            assert_eq!(
                subject.available(),
                left,
                "{from} less {charged}, to {count} {to}"
            );
        }
    }
}

pub fn limits_can_be_added_and_dropped<S: Subject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("100/day {kind}"));
        subject.try_acquire(30).unwrap();
        assert!(subject.set_quota(quota(&format!("500/s and 200/day {kind}"))));
        assert_eq!(subject.available(), 170, "{kind}");
        subject.try_acquire(20).unwrap();
        subject.advance(SECOND);
        assert!(subject.set_quota(quota(&format!("300/2days {kind}"))));
        assert_eq!(subject.available(), 250, "{kind}");
    }
}

pub fn a_debt_is_carried_whole<S: Subject>() {
    // The debt is more than `charge` could run up under the new quota.
    for (kind, days) in [
        ("", 5_001),
        ("stepped", 5_001),
        ("fixed", 5_001),
        ("sliding", 5_002),
        ("log", 5_001),
    ] {
        let mut subject = drained::<S>("1000/s");
        assert!(subject.charge(5_000));
        assert!(subject.set_quota(quota(&format!("1/day {kind}"))));
        assert_waits(&mut subject, 1, days * DAY);
        assert!(!subject.charge(1), "{kind}");
    }
}

pub fn a_sliding_counters_debt_is_carried_in_whole_tokens<S: Subject>() {
    let mut subject = full::<S>("3/s sliding");
    assert!(subject.charge(8));
    subject.advance(1_100 * MS);
    assert!(subject.set_quota(quota("1/min")));
    assert_waits(&mut subject, 1, 6 * 60 * SECOND);
}

pub fn a_debt_of_centuries_goes_through_changes<S: Subject>() {
    let mut subject = full::<S>("1000000/day");
    assert!(subject.charge(1_400_000));
    for next in ["10/day", "1000000/day", "10/day"] {
        assert!(subject.set_quota(quota(next)));
        assert_eq!(passes(&mut subject, 2), 0, "{next}");
    }
}

pub fn a_cut_locks_out_for_one_refill_at_most<S: Subject>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut subject = changed::<S>(&format!("1000/day {from}"), 0, &format!("10/min {to}"));
        subject.advance(if to == "sliding" { 120 } else { 60 } * SECOND);
        assert_eq!(subject.available(), 10, "{from} to {to}");
    }
}

pub fn a_stop_or_a_spell_without_limits_mints_nothing<S: Subject>() {
    for (kind, other) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, "0/s"), (kind, "unlimited")])
    {
        let original = quota(&format!("100/day {kind}"));
        let mut subject = S::new(original.clone());
        subject.try_acquire(60).unwrap();
        assert!(subject.set_quota(quota(other)));
        assert_eq!(
            subject.available(),
            if other == "0/s" { 0 } else { u64::MAX }
        );
        subject.advance(SECOND);
        assert!(subject.set_quota(original));
        assert_eq!(subject.available(), 40, "{kind} by way of {other}");
        assert!(subject.set_quota(quota(other)));
        assert!(subject.set_quota(quota(&format!("200/day {kind}"))));
        assert_eq!(
            subject.available(),
            140,
            "{kind} by way of {other}, then raised"
        );
    }
    let mut subject = full::<S>("0/s");
    assert!(subject.set_quota(quota("5/s")));
    assert_eq!(subject.available(), 5);
}

/// A subject under `from` that spent `tokens` at the start.
fn having_spent<S: Subject>(from: &str, tokens: u64) -> S {
    let mut subject = full::<S>(from);
    subject.try_acquire(tokens).unwrap();
    subject
}

/// What is available under `to`, which comes `after` so long.
fn left(subject: &mut impl Subject, after: u64, to: &str) -> u64 {
    subject.advance(after);
    subject.clean_up();
    assert!(subject.set_quota(quota(to)));
    subject.available()
}

pub fn an_added_limit_and_a_shorter_window_start_full<S: Subject>() {
    for to in [
        "1000000/30days fixed and 100000/day fixed",
        "100000/day fixed",
    ] {
        let subject = &mut having_spent::<S>("1000000/30days fixed", 200_000);
        assert_eq!(left(subject, 20 * DAY, to), 100_000, "{to}");
        assert_eq!(left(subject, 0, "1000000/30days fixed"), 800_000, "{to}");
    }
}

pub fn what_another_kind_has_spent_is_dated_at_the_change<S: Subject>() {
    let mut subject = changed::<S>("9/3s fixed", 2_900 * MS, "9/3s log");
    assert_waits(&mut subject, 9, 3 * SECOND);
    // A log knows its calls' dates.
    let mut subject = changed::<S>("9/3s log", 900 * MS, "9/2s log");
    assert_waits(&mut subject, 9, 1_100 * MS);
}

pub fn a_count_is_kept_until_both_limits_would_have_refilled<S: Subject>() {
    let subject = &mut having_spent::<S>("1000/day fixed", 900);
    assert_eq!(left(subject, 0, "10/day"), 0);
    assert_eq!(left(subject, DAY / 2, "1000/day fixed"), 100);

    // The minute's count outlasts its own window, and then stands in for the day's.
    for (pause, tokens) in [(DAY - SECOND, 10), (DAY, 9)] {
        let subject = &mut having_spent::<S>("10/min fixed", 1);
        assert_eq!(left(subject, 0, "100/day"), 99);
        subject.advance(pause - HOUR);
        subject.clean_up();
        subject.advance(HOUR - 600 * SECOND);
        subject.try_acquire(1).unwrap();
        assert_eq!(left(subject, 600 * SECOND, "10/min fixed"), tokens);
    }
}

pub fn a_kept_count_gets_no_refund<S: Subject>() {
    let subject = &mut having_spent::<S>("100/day fixed", 30);
    assert_eq!(left(subject, 0, "100/s"), 100);
    subject.try_acquire(50).unwrap();
    subject.refund(50);
    let tokens = if S::CHARGES_KEPT_COUNTS { 20 } else { 70 };
    assert_eq!(left(subject, 0, "100/day fixed"), tokens);
}

pub fn a_debt_is_owed_in_one_place<S: Subject>() {
    let mut subject = drained::<S>("10/day fixed");
    assert!(subject.charge(50));
    // The day's window says nothing of this minute, but its debt comes along.
    assert_eq!(left(&mut subject, 0, "100/min fixed"), 50);
    assert_eq!(left(&mut subject, HOUR, "10/day fixed"), 0);
    assert_waits(&mut subject, 10, 23 * HOUR);

    // Where there is no limit to take it, it waits.
    for other in ["unlimited", "0/s"] {
        let mut subject = drained::<S>("10/day fixed");
        assert!(subject.charge(50));
        left(&mut subject, 0, other);
        assert_eq!(left(&mut subject, 3 * DAY, "40/day fixed"), 10, "{other}");
    }
}

pub fn the_eight_counts_with_the_most_spent_are_kept<S: Subject>() {
    for (others, tokens) in [(7, 99), (8, 100)] {
        let subject = &mut having_spent::<S>("1/100day fixed", 1);
        // Each of these is shorter than the one before, so it starts full.
        for days in (1..=others).rev() {
            assert_eq!(left(subject, 0, &format!("2/{days}day fixed")), 2);
            subject.try_acquire(2).unwrap();
        }
        left(subject, 0, "unlimited");
        assert_eq!(left(subject, 0, "100/100day fixed"), tokens, "{others}");
    }
}
