//! Changes of quota with known results: what is spent stays spent, and nothing more is.

use penstock::Quota;

use super::cases::{KINDS, assert_waits, drained, full, harvest, passes};
use super::model::{Model, Side};
use super::{DAY, Face, HOUR, MS, SECOND, quota};

fn changed<F: Face>(from: &str, after: u64, to: &str) -> F {
    let mut face = drained::<F>(from);
    face.advance(after);
    assert!(face.set_quota(quota(to)));
    face
}

pub fn a_new_quota_keeps_what_is_spent<F: Face>() {
    let mut face = changed::<F>("10/s", 0, "20/s burst 10");
    face.advance(100 * MS);
    assert_eq!(passes(&mut face, 20), 2);

    let mut face = changed::<F>("10/s burst 20", 0, "5/s burst 10");
    assert_eq!(passes(&mut face, 1), 0);
    face.advance(200 * MS);
    assert_eq!(passes(&mut face, 1), 1);

    assert_eq!(changed::<F>("10/s", 0, "10/s burst 100").available(), 90);
    for kind in KINDS {
        let mut face = drained::<F>(&format!("10/s {kind}"));
        assert!(face.charge(7));
        assert!(face.set_quota(quota(&format!("100/min {kind}"))));
        assert_eq!(face.available(), 83, "{kind}");
    }
}

pub fn a_new_quota_is_not_backdated<F: Face>() {
    let mut face = changed::<F>("1/s burst 1000", 10 * SECOND, "100/s burst 1000");
    assert_eq!(face.available(), 10);
}

pub fn a_quota_changes_between_any_rates<F: Face>() {
    let fast = quota("1000000000/s");
    if F::holds(&fast) {
        let mut face = changed::<F>("1/day", 0, "1000000000/s");
        assert_eq!(face.take_up_to(u64::MAX), 999_999_999);
        assert_eq!(harvest(&mut face, MS, 1), 1_000_000);
        assert!(face.set_quota(quota("1/day")));
        assert_waits(&mut face, 1, DAY);
    }
    assert_waits(&mut changed::<F>("1000/s", 0, "1/day"), 1, DAY);
}

pub fn changing_back_and_forth_mints_nothing<F: Face>() {
    for kind in KINDS {
        let quotas = ["7/s", "7/h", "700/min"].map(|rate| quota(&format!("{rate} {kind}")));
        let mut face = drained::<F>(&format!("7/s {kind}"));
        face.advance(100 * MS);
        for next in quotas.iter().cycle().take(10) {
            assert!(face.set_quota(next.clone()));
        }
        assert_eq!(face.available(), 0, "{kind}");
    }
}

pub fn a_refused_change_changes_nothing<F: Face>() {
    let mut face = drained::<F>("1000/s");
    assert!(face.charge(100_000));
    for refused in ["5/s burst 0", "1/s and 5/0s", "5/s log burst 9"] {
        assert!(!face.set_quota(quota(refused)), "{refused}");
        assert_waits(&mut face, 1, 100_001 * MS);
    }
}

pub fn a_cut_and_a_raise_forget_nothing<F: Face>() {
    for (kind, cut_kind) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let original = quota(&format!("1000/day {kind}"));
        let mut face = F::new(original.clone());
        face.try_acquire(900).unwrap();
        assert!(face.set_quota(quota(&format!("10/day {cut_kind}"))));
        assert_eq!(face.available(), 0, "{kind} to {cut_kind}");
        assert!(face.set_quota(original.clone()));
        assert_eq!(face.available(), 100, "{kind} to {cut_kind}");
        assert!(face.set_quota(quota(&format!("10/day {cut_kind}"))));
        assert!(face.set_quota(quota(&format!("2000/day {kind}"))));
        assert_eq!(face.available(), 1_100, "{kind} to {cut_kind}, then raised");

        let mut face = F::new(original.clone());
        face.try_acquire(900).unwrap();
        face.visit_quota(quota(&format!("1/day {cut_kind}")), original);
        assert_eq!(face.available(), 100, "{kind} by way of {cut_kind}");
    }
}

pub fn an_unchanged_limit_keeps_its_state<F: Face>() {
    for kind in KINDS {
        let from = format!("2000/s {kind} and 1000/day {kind}");
        let to = format!("1000/day {kind} and 5000/week {kind}");
        assert_eq!(changed::<F>(&from, SECOND, &to).available(), 0, "{kind}");

        // Its fractions and dates too: the wait is the same as with no change.
        let text = format!("10/h {kind}");
        let mut plain = drained::<F>(&text);
        plain.advance(100 * SECOND);
        let to = format!("99/s and {text} queue 5");
        let wait = |face: &mut F| face.try_acquire(3).unwrap_err().retry_after();
        assert_eq!(
            wait(&mut changed(&text, 100 * SECOND, &to)),
            wait(&mut plain),
            "{kind}"
        );
    }
}

pub fn alternating_quotas_starve_nobody<F: Face>() {
    for kind in KINDS {
        let quotas = ["100/min", "100/2min"].map(|rate| quota(&format!("{rate} {kind}")));
        let mut face = F::new(quotas[0].clone());
        let mut alone = quotas
            .each_ref()
            .map(|quota| (Model::new(quota, Side::Floor(0), F::START), 0));
        let mut total = 0;
        for turn in 1..=24 * HOUR / (30 * SECOND) {
            for _ in 0..2 {
                total += face.take_up_to(u64::MAX);
                face.advance(15 * SECOND);
                for (model, total) in &mut alone {
                    *total += model.drain();
                    model.advance(15 * SECOND);
                }
            }
            assert!(face.set_quota(quotas[turn as usize % 2].clone()));
        }
        let allowed = alone[1].1..=alone[0].1;
        assert!(
            allowed.contains(&total),
            "{kind}: {total} is not in {allowed:?}"
        );
    }
}

pub fn alternating_quotas_do_not_add_their_rates<F: Face>() {
    for (slow, fast) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let quotas = [format!("100/10s {slow}"), format!("10/s {fast}")];
        let (mut face, mut total) = (full::<F>(&quotas[0]), 0);
        for second in 0..200 {
            assert!(face.set_quota(quota(&quotas[usize::from(second % 10 > 0)])));
            total += face.take_up_to(u64::MAX);
            face.advance(SECOND);
        }
        assert!(total <= 2_000 + 200, "{quotas:?}: {total}");
    }
}

/// For 500 s, a greedy key is under steps just before each boundary and another limit just after
/// it. The rate allows 700, and each quota finds the key full. `drain` takes all under a quota.
pub fn turns_at_each_boundary<F: Face>(drain: impl Fn(&mut F, &Quota) -> u64) {
    for steps in ["7/5s fixed", "7/5s stepped"] {
        for other in ["7/5s burst 6", "6/4500ms log"] {
            let (mut face, mut total) = (full::<F>(steps), 0);
            for _ in 0..100 {
                for (pause, text) in [(4_990, steps), (10, other)] {
                    face.advance(pause * MS);
                    face.clean_up();
                    total += drain(&mut face, &quota(text));
                }
            }
            assert!((700..=714).contains(&total), "{steps}, {other}: {total}");
        }
    }
}

pub fn a_full_bucket_does_not_forget_its_last_window<F: Face>() {
    turns_at_each_boundary::<F>(|face, quota| {
        assert!(face.set_quota(quota.clone()));
        face.take_up_to(u64::MAX)
    });
}

pub fn a_long_window_in_between_does_not_keep_what_a_short_one_has_freed<F: Face>() {
    for detour in [
        &["10/5s fixed"][..],
        &["2/s fixed", "10/5s fixed", "10/10s sliding"],
    ] {
        let mut face = full::<F>("1/s fixed");
        for second in 0..30 {
            assert_eq!(face.take_up_to(u64::MAX), 1, "{detour:?}, at {second} s");
            face.advance(700 * MS);
            detour
                .iter()
                .for_each(|text| assert!(face.set_quota(quota(text))));
            face.available();
            face.advance(300 * MS);
            assert!(face.set_quota(quota("1/s fixed")));
        }
    }
}

/// Each run ends with a cut, after which the key has all that the strictest quota would give alone.
pub fn a_cut_does_not_hold_back_what_was_only_taken_over<F: Face>() {
    // Each step is the milliseconds at which a quota comes, the tokens taken, and the quota.
    let runs = [
        (
            "0 8 8/10s; 2109 0 12/3s; 2183 0 12/3s stepped burst 15; 2770 0 8/10s",
            2,
        ),
        (
            "0 4 4/s log; 178 0 12/3s log; 1402 4 4/s log; 2026 0 6/s burst 15; 3184 0 4/s log",
            4,
        ),
        (
            "0 1 4/5s burst 1; 400 0 4/3s log; 600 0 4/5s burst 1; 1400 0 7/5s; \
          1600 0 4/3s log; 1700 0 4/5s burst 1",
            1,
        ),
        (
            "0 7 7/2s; 55 0 6/s stepped burst 11; 281 0 10/s; 386 1 7/2s; 467 0 11/s; 582 0 7/2s",
            1,
        ),
        (
            "0 2 2/2s fixed; 1000 0 12/10s fixed; 1500 0 12/5s sliding; 2000 0 2/2s fixed",
            2,
        ),
        ("0 1 1/s fixed; 700 0 10/5s fixed; 1000 0 1/s stepped", 1),
        ("0 2 2/5s fixed; 4400 0 9/10s fixed; 6800 0 3/5s fixed", 2),
    ];
    for (run, due) in runs {
        let steps = run
            .split("; ")
            .map(|step| Vec::from_iter(step.splitn(3, ' ')));
        let (mut face, mut now) = (full::<F>(steps.clone().next().unwrap()[2]), 0);
        for step in steps {
            let [time, cost] = [step[0], step[1]].map(|number| number.parse::<u64>().unwrap());
            face.advance((time - std::mem::replace(&mut now, time)) * MS);
            assert!(face.set_quota(quota(step[2])));
            face.try_acquire(cost).unwrap();
        }
        assert!(face.available() >= due, "{run}");
    }
}

/// Each of these quotas alone gives 9 tokens every 3 s, to a caller who comes just then.
pub fn a_change_makes_nobody_wait_twice_for_the_same_tokens<F: Face>() {
    let kinds = ["", "stepped", "fixed", "log"];
    for (from, to) in kinds.into_iter().flat_map(|a| kinds.map(|b| (a, b))) {
        let mut face = changed::<F>(&format!("9/3s {from}"), 2_900 * MS, &format!("9/3s {to}"));
        assert_waits(&mut face, 9, 100 * MS);
        face.advance(100 * MS);
        assert_eq!(face.take_up_to(u64::MAX), 9, "{from} to {to}");
    }
}

/// A `10/min fixed` whose key has spent 6 under `10/min`, which it cannot date.
pub fn holding_back<F: Face>() -> F {
    let mut face = full::<F>("10/min");
    face.advance(HOUR);
    face.try_acquire(6).unwrap();
    assert!(face.set_quota(quota("10/min fixed")));
    face
}

pub fn what_is_held_back_stays_so_through_further_changes<F: Face>() {
    for detour in [
        "10/min",
        "10/min fixed queue 5",
        "10/min fixed and 99/day",
        "12/30s fixed",
    ] {
        let mut face = holding_back::<F>();
        face.try_acquire(1).unwrap();
        for next in [detour, "10/min fixed"] {
            assert!(face.set_quota(quota(next)));
        }
        assert_eq!(face.available(), 3, "by way of {detour}");
    }
}

pub fn a_small_limit_that_is_full_does_not_overrule_a_large_one_that_is_empty<F: Face>() {
    let mut face = full::<F>("1000/day log");
    face.try_acquire(1_000).unwrap();
    face.advance(5 * HOUR);
    for next in ["20/h log", "500/h fixed"] {
        assert!(face.set_quota(quota(next)));
        face.available();
    }
    let raised = face.available();
    assert!(face.set_quota(quota("400/2h fixed")));
    assert_eq!((raised, face.available()), (0, 0));
}

pub fn a_refund_does_not_refill_a_limit_that_was_too_small_for_the_grant<F: Face>() {
    for kind in KINDS {
        let [large, small] = ["1000/day", "10/day"].map(|rate| format!("{rate} {kind}"));
        let mut face = full::<F>(&large);
        face.try_acquire(900).unwrap();
        // A long window beside it keeps the small limit remembered.
        for next in [&small, "2000/2day fixed", &large] {
            assert!(face.set_quota(quota(next)));
            face.available();
        }
        face.refund(20);
        assert!(face.set_quota(quota(&small)));
        assert_eq!(face.available(), 0, "{kind}");
    }
}

pub fn a_refund_is_not_held_back<F: Face>() {
    let mut face = full::<F>("10/min");
    face.advance(HOUR);
    face.try_acquire(10).unwrap();
    assert!(face.set_quota(quota("30/min fixed")));
    // The first goes beyond the old limit, and the second beyond the first balance.
    assert_eq!(
        harvest(&mut face, 0, 1) + harvest(&mut face, 12 * SECOND, 1),
        22
    );
    face.refund(5);
    assert_eq!(face.available(), 5);
}

pub fn a_charge_beyond_what_is_held_back_is_owed<F: Face>() {
    let mut face = holding_back::<F>();
    assert!(face.charge(7));
    assert_waits(&mut face, 1, 24 * SECOND);
}

pub fn quick_changes_do_not_prolong_a_lock_out<F: Face>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("10/day {kind}"));
        face.advance(2 * DAY + HOUR);
        face.try_acquire(10).unwrap();
        for next in ["10/s log", "9/s log"].iter().cycle().take(10) {
            assert!(face.set_quota(quota(next)));
            face.advance(100 * MS);
        }
        assert_eq!(face.available(), 9, "{kind}");
    }
}

pub fn a_change_gives_no_third_window_at_once<F: Face>() {
    let mut face = full::<F>("10/2s fixed");
    face.advance(1_999 * MS);
    assert_eq!(harvest(&mut face, 0, 1) + harvest(&mut face, MS, 1), 20);
    assert!(face.set_quota(quota("10/2250ms fixed")));
    face.advance(250 * MS);
    assert_eq!(face.available(), 1);
}

/// The counter's whole tokens hide that it is a part of one ahead of the bound.
pub fn a_sliding_counter_does_not_overtake_the_ceiling<F: Face>() {
    let mut face = full::<F>("3/5s sliding");
    face.advance(102_230 * MS);
    face.try_acquire(3).unwrap();
    face.advance(77 * MS);
    assert!(face.set_quota(quota("3/2s sliding")));
    face.advance(1_047 * MS);
    assert_eq!(face.available(), 1);
}

pub fn a_cut_to_a_longer_period_still_counts_what_was_spent<F: Face>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut face = full::<F>(&format!("10/s {from}"));
        face.advance(HOUR);
        face.try_acquire(10).unwrap();
        assert!(face.set_quota(quota(&format!("10/day {to}"))));
        face.advance(HOUR);
        assert_eq!(face.available(), 0, "{from} to {to}");
    }
}

/// The last limit takes over from `4/4s`, which could show only 4 of the 16 that were spent.
pub fn a_limit_that_splits_and_joins_again_mints_nothing<F: Face>() {
    for first in ["2/2s burst 20", "3/3s burst 16"] {
        let mut face = drained::<F>("3/3s burst 16");
        assert!(face.set_quota(quota(&format!("{first} and 4/4s"))));
        assert_eq!(face.available(), 0);
        assert!(face.set_quota(quota("4/4s burst 17")));
        assert_eq!(face.available(), 1, "by way of {first}");
    }
}

pub fn a_fast_small_quota_does_not_clear_what_a_slow_large_one_has_spent<F: Face>() {
    for (from, to) in KINDS
        .into_iter()
        .flat_map(|a| ["", "sliding", "log"].map(|b| (a, b)))
    {
        let mut face = full::<F>(&format!("1000/day {from}"));
        face.try_acquire(900).unwrap();
        assert!(face.set_quota(quota("10/s")));
        assert!(face.set_quota(quota(&format!("1000/2min {to}"))));
        // A window's count can be had twice.
        let most = if ["stepped", "fixed"].contains(&from) {
            1_000
        } else {
            100
        };
        assert!((100..=most).contains(&face.available()), "{from} to {to}");
    }
}

pub fn the_largest_burst_of_a_long_run_is_not_forgotten<F: Face>() {
    let mut face = drained::<F>("1/h burst 50");
    for burst in [40, 1_000].into_iter().chain((1..40).rev()) {
        assert!(face.set_quota(quota(&format!("1/h burst {burst}"))));
        face.take_up_to(u64::MAX);
    }
    assert!(face.set_quota(quota("1/h burst 1001")));
    assert_eq!(face.available(), 1);
}

pub fn any_kind_carries_over_to_any_other<F: Face>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        for (charged, count, left) in [(4, 25, 21), (4, 3, 0), (17, 25, 8), (17, 12, 0)] {
            let mut face = full::<F>(&format!("10/h {from}"));
            assert!(face.charge(charged));
            assert!(face.set_quota(quota(&format!("{count}/day {to}"))));
            assert_eq!(
                face.available(),
                left,
                "{from} less {charged}, to {count} {to}"
            );
        }
    }
}

pub fn limits_can_be_added_and_dropped<F: Face>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("100/day {kind}"));
        face.try_acquire(30).unwrap();
        assert!(face.set_quota(quota(&format!("500/s and 200/day {kind}"))));
        assert_eq!(face.available(), 170, "{kind}");
        face.try_acquire(20).unwrap();
        face.advance(SECOND);
        assert!(face.set_quota(quota(&format!("300/2days {kind}"))));
        assert_eq!(face.available(), 250, "{kind}");
    }
}

pub fn a_debt_is_carried_whole<F: Face>() {
    // The debt is more than `charge` could run up under the new quota.
    for (kind, days) in [
        ("", 5_001),
        ("stepped", 5_001),
        ("fixed", 5_001),
        ("sliding", 5_002),
        ("log", 5_001),
    ] {
        let mut face = drained::<F>("1000/s");
        assert!(face.charge(5_000));
        assert!(face.set_quota(quota(&format!("1/day {kind}"))));
        assert_waits(&mut face, 1, days * DAY);
        assert!(!face.charge(1), "{kind}");
    }
}

pub fn a_limit_that_comes_back_takes_over_a_debt_and_no_other_charge<F: Face>() {
    for (other, hours) in [("10/h", 10), ("5000/h", 1), ("unlimited", 1)] {
        let mut face = full::<F>("100/h fixed");
        face.try_acquire(50).unwrap();
        assert!(face.set_quota(quota(other)) && face.charge(1_040));
        face.advance(SECOND);
        assert!(face.set_quota(quota("100/h fixed")));
        assert_waits(&mut face, 1, hours * HOUR - SECOND);
    }
    let mut face = full::<F>("100/h");
    face.try_acquire(50).unwrap();
    assert!(face.set_quota(quota("10/h fixed")) && face.charge(1_040));
    face.advance(SECOND);
    assert!(face.set_quota(quota("100/h")));
    face.advance(9 * HOUR);
    assert_eq!(face.available(), 0);
}

pub fn a_sliding_counters_debt_is_carried_in_whole_tokens<F: Face>() {
    let mut face = full::<F>("3/s sliding");
    assert!(face.charge(8));
    face.advance(1_100 * MS);
    assert!(face.set_quota(quota("1/min")));
    assert_waits(&mut face, 1, 6 * 60 * SECOND);
}

pub fn a_debt_of_centuries_goes_through_changes<F: Face>() {
    let mut face = full::<F>("1000000/day");
    assert!(face.charge(1_400_000));
    for next in ["10/day", "1000000/day", "10/day"] {
        assert!(face.set_quota(quota(next)));
        assert_eq!(passes(&mut face, 2), 0, "{next}");
    }
}

pub fn a_refund_reaches_an_earlier_limit_only_if_the_grant_did<F: Face>() {
    for (kind, (spent, left)) in ["stepped", "fixed", "sliding", "log"]
        .into_iter()
        .flat_map(|kind| [(kind, (100, 0)), (kind, (30, 70))])
    {
        let original = quota(&format!("100/day {kind}"));
        let mut face = F::new(original.clone());
        face.try_acquire(spent).unwrap();
        assert!(face.set_quota(quota("100/s")));
        face.advance(2 * SECOND);
        face.try_acquire(50).unwrap();
        face.refund(50);
        assert!(face.set_quota(original));
        assert_eq!(face.available(), left, "{kind}");
    }
}

pub fn a_cut_locks_out_for_one_refill_at_most<F: Face>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut face = changed::<F>(&format!("1000/day {from}"), 0, &format!("10/min {to}"));
        face.advance(if to == "sliding" { 120 } else { 60 } * SECOND);
        assert_eq!(face.available(), 10, "{from} to {to}");
    }
}

pub fn a_stop_or_a_spell_without_limits_mints_nothing<F: Face>() {
    for (kind, other) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, "0/s"), (kind, "unlimited")])
    {
        let original = quota(&format!("100/day {kind}"));
        let mut face = F::new(original.clone());
        face.try_acquire(60).unwrap();
        assert!(face.set_quota(quota(other)));
        assert_eq!(face.available(), if other == "0/s" { 0 } else { u64::MAX });
        face.advance(SECOND);
        assert!(face.set_quota(original));
        assert_eq!(face.available(), 40, "{kind} by way of {other}");
        assert!(face.set_quota(quota(other)));
        assert!(face.set_quota(quota(&format!("200/day {kind}"))));
        assert_eq!(
            face.available(),
            140,
            "{kind} by way of {other}, then raised"
        );
    }
    let mut face = full::<F>("0/s");
    assert!(face.set_quota(quota("5/s")));
    assert_eq!(face.available(), 5);
}
