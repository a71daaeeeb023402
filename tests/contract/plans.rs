//! Standings, receipts, plans and blocks, on small inputs with known results.

use std::time::Duration;

use penstock::{Quota, Reason};

use super::cases::{KINDS, assert_waits, drained, full, passes};
use super::changes::turns_at_each_boundary;
use super::{DAY, HOUR, KeyedFace, MS, PlanFace, SECOND, YEAR, quota};

const MINUTE: u64 = 60 * SECOND;

fn remaining(face: &mut impl PlanFace) -> Vec<u64> {
    face.standing()
        .iter()
        .map(|limit| limit.remaining())
        .collect()
}

#[track_caller]
fn assert_blocked<F: PlanFace>(face: &mut F, nanos: u64) {
    let denied = face.try_acquire(1).unwrap_err();
    assert_eq!((denied.reason(), denied.remaining()), (Reason::Blocked, 0));
    assert_waits(face, 1, nanos);
    assert_eq!((face.available(), face.take_up_to(1)), (0, 0));
}

pub fn a_standing_tells_each_limit_and_spends_nothing<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("100/s {kind} and 100000/day fixed"));
        assert_eq!(remaining(&mut face), [100, 100_000], "{kind}");
        face.try_acquire(70).unwrap();
        assert_eq!(remaining(&mut face), [30, 99_930], "{kind}");
        face.advance(HOUR);
        let standing = face.standing();
        let resets: Vec<_> = standing
            .iter()
            .map(|limit| limit.reset_after().as_secs())
            .collect();
        assert_eq!(resets, [0, 23 * 3_600], "{kind}");
        assert_eq!(remaining(&mut face), [100, 99_930], "{kind}");
    }
    let standing = F::new(Quota::unlimited()).standing();
    assert_eq!((standing.iter().len(), standing.remaining()), (0, u64::MAX));
    let standing = full::<F>("0/s").standing();
    assert!(standing.is_limited() && standing.iter().len() == 1);
}

pub fn a_late_refund_does_not_return_what_time_has<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("3/min {kind}"));
        let successes = [(); 3].map(|()| face.try_acquire_refundable(1).unwrap());
        face.advance(61 * SECOND);
        let early = passes(&mut face, 5);
        face.advance(SECOND);
        for receipt in successes {
            face.refund_grant(receipt, 1);
        }
        face.advance(SECOND);
        assert_eq!(early + passes(&mut face, 5), 3, "{kind}");
    }
}

pub fn a_prompt_refund_returns_the_grant_and_no_more<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("10/day {kind}"));
        let [first, second] = [4, 5].map(|cost| face.try_acquire_refundable(cost).unwrap());
        assert_eq!(
            (first.cost(), first.granted().remaining()),
            (4, 6),
            "{kind}"
        );
        assert_eq!(face.try_acquire_refundable(2).unwrap_err().remaining(), 1);
        face.refund_grant(first, u64::MAX);
        assert_eq!(face.available(), 5, "{kind}");
        face.advance(SECOND);
        face.refund_grant(second, 2);
        assert_eq!(face.available(), 7, "{kind}");
    }
}

pub fn a_refund_goes_to_each_limit_that_still_counts_it<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("5/s {kind} and 100/day fixed"));
        let receipt = face.try_acquire_refundable(5).unwrap();
        face.advance(2 * SECOND);
        face.try_acquire(4).unwrap();
        face.refund_grant(receipt, 5);
        assert_eq!(remaining(&mut face), [1, 96], "{kind}");
    }
    // A bucket has refilled 4 of the 10.
    let mut face = full::<F>("10/10s");
    let receipt = face.try_acquire_refundable(10).unwrap();
    face.advance(4 * SECOND);
    face.try_acquire(4).unwrap();
    face.refund_grant(receipt, 10);
    assert_eq!(face.available(), 6);

    // A log forgets that call, and not the latest.
    let mut face = full::<F>("2/min log");
    let receipt = face.try_acquire_refundable(1).unwrap();
    face.advance(30 * SECOND);
    face.try_acquire(1).unwrap();
    face.refund_grant(receipt, 1);
    assert_waits(&mut face, 2, MINUTE);
}

pub fn a_plan_carries_over_as_a_change_does<F: KeyedFace>() {
    for kind in KINDS {
        let free = quota(&format!("10/day {kind}"));
        let pro = quota(&format!("500/s and 100/day {kind}"));
        let mut face = full::<F>(&format!("20/day {kind}"));
        assert_eq!(
            face.try_acquire_with(10, &free).unwrap().remaining(),
            0,
            "{kind}"
        );
        assert!(face.try_acquire_with(1, &free).is_err(), "{kind}");
        assert_eq!(
            face.try_acquire_with(50, &pro).unwrap().remaining(),
            40,
            "{kind}"
        );
        assert_eq!(remaining(&mut face), [440, 40], "{kind}");
        face.refund(5);
        assert_eq!(face.available(), 45, "{kind}");

        // A plain call is under the limiter's quota again, and none of this mints a token.
        assert!(face.try_acquire(1).is_err(), "{kind}");
        assert_eq!(
            face.try_acquire_with(0, &pro).unwrap().remaining(),
            45,
            "{kind}"
        );

        let denied = face.try_acquire_with(1, &quota("0/s")).unwrap_err();
        assert_eq!(denied.reason(), Reason::NeverFits, "{kind}");
        assert!(face.try_acquire_with(1 << 40, &Quota::unlimited()).is_ok());
    }
}

pub fn a_keys_own_quota_wins_over_a_plan<F: KeyedFace>() {
    let (mut face, plan) = (full::<F>("10/day"), quota("500/day"));
    assert_eq!(face.try_acquire_with(1, &plan).unwrap().remaining(), 499);
    face.set_key_quota(quota("30/day"));
    assert_eq!(face.try_acquire_with(1, &plan).unwrap().remaining(), 28);
}

pub fn no_plan_lifts_a_block<F: KeyedFace>() {
    let (mut face, plan) = (full::<F>("10/day"), quota("1/day block 1h"));
    face.try_acquire_with(1, &plan).unwrap();
    for plan in [plan, quota("500/s log"), Quota::unlimited()] {
        let denied = face.try_acquire_with(1, &plan).unwrap_err();
        assert_eq!(denied.reason(), Reason::Blocked, "{plan}");
    }
    assert_blocked(&mut face, HOUR);
}

pub fn a_standing_shows_what_a_change_holds_back<F: PlanFace>() {
    let standing = super::changes::holding_back::<F>().standing();
    let limit = standing.iter().next().unwrap();
    let seconds = [limit.next_after(), limit.reset_after()].map(|time| time.as_secs_f64().round());
    assert_eq!((limit.remaining(), seconds), (4, [6.0, 36.0]));
}

pub fn a_refund_follows_its_grant_through_a_change<F: PlanFace>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut face = F::new(quota(&format!("10/h {from}")));
        face.advance(5 * HOUR / 2);
        let receipt = face.try_acquire_refundable(6).unwrap();
        face.advance(SECOND);
        assert!(face.set_quota(quota(&format!("20/day {to}"))));
        assert_eq!(face.available(), 14, "{from} to {to}");
        face.refund_grant(receipt, 4);
        assert_eq!(face.available(), 18, "{from} to {to}");
    }
}

pub fn overlapping_blocks_do_not_add_up<F: PlanFace>() {
    let texts = KINDS.map(|kind| format!("10/s {kind}"));
    for text in texts
        .iter()
        .map(String::as_str)
        .chain(["10/s and 99/h", "unlimited"])
    {
        let mut face = full::<F>(text);
        face.try_acquire(10).unwrap();
        assert!((0..5).all(|_| face.block(30 * SECOND)));
        face.advance(10 * SECOND);
        assert!(face.block(SECOND) && face.block(0) && !face.block(11 * YEAR));
        assert_blocked(&mut face, 20 * SECOND);
        assert_eq!(face.standing().blocked_for(), Some(Duration::from_secs(20)));
        assert!(face.try_acquire(0).is_ok(), "{text}");
        face.advance(20 * SECOND);
        assert_eq!(face.standing().blocked_for(), None, "{text}");
        assert!(face.try_acquire(10).is_ok(), "{text}");
    }
    // The tokens come after the block ends.
    let mut face = drained::<F>("1/h");
    assert!(face.block(MINUTE));
    assert_blocked(&mut face, HOUR);
}

pub fn the_first_denial_starts_the_quotas_block<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("5/15min {kind} block 1h"));
        assert_eq!(face.try_acquire(6).unwrap_err().reason(), Reason::NeverFits);
        assert_eq!(passes(&mut face, 5), 5, "{kind}");
        assert_eq!(
            (face.take_up_to(1), face.standing().blocked_for()),
            (0, None)
        );
        assert_blocked(&mut face, HOUR);
        face.advance(59 * MINUTE);
        assert_blocked(&mut face, MINUTE);
        assert_eq!(face.try_acquire(6).unwrap_err().reason(), Reason::NeverFits);
        face.advance(MINUTE);
        assert_eq!(passes(&mut face, 5), 5, "{kind}");
        assert_eq!(
            face.try_acquire_refundable(1).unwrap_err().reason(),
            Reason::Blocked
        );
    }
}

pub fn the_longest_block_of_those_that_deny_starts<F: PlanFace>() {
    let text = "2/s block 1min and 4/h fixed block 1day and 3/10s fixed";
    let mut face = drained::<F>(text);
    assert_blocked(&mut face, MINUTE);
    face.advance(MINUTE);
    face.try_acquire(2).unwrap();
    assert_blocked(&mut face, DAY);

    let mut face = drained::<F>("2/s and 9/h block 1day");
    assert_eq!(face.try_acquire(1).unwrap_err().reason(), Reason::Exhausted);
}

pub fn a_block_outlasts_a_change_and_not_a_reset<F: PlanFace>() {
    for kind in KINDS {
        let mut face = full::<F>(&format!("10/s {kind}"));
        assert!(face.block(DAY));
        // The bucket is full all the while, which must not let the key be forgotten.
        (0..4).for_each(|_| face.advance(HOUR));
        face.refund(5);
        assert!(face.set_quota(quota("7/min and 9/h log")));
        assert_blocked(&mut face, 20 * HOUR);
        face.reset();
        assert_eq!(passes(&mut face, 9), 7, "{kind}");
    }
}

/// Takes all that there is under a plan.
pub fn drain_with(face: &mut impl KeyedFace, plan: &Quota) -> u64 {
    face.try_acquire_with(1, plan).map_or(0, |granted| {
        face.try_acquire_with(granted.remaining(), plan).unwrap();
        1 + granted.remaining()
    })
}

pub fn plans_that_take_turns_at_each_boundary_do_not_add_up<F: KeyedFace>() {
    turns_at_each_boundary::<F>(drain_with);
}

pub fn a_stop_in_between_does_not_hide_a_change_of_timing<F: KeyedFace>() {
    let (mut face, plan, mut total) = (full::<F>("10/s fixed"), quota("9/s fixed"), 0);
    face.try_acquire_with(1, &plan).unwrap();
    assert!(face.set_quota(quota("0/s")) && face.set_quota(quota("10/s")));
    for _ in 0..100 {
        face.advance(999 * MS);
        face.clean_up();
        total += drain_with(&mut face, &plan);
        face.advance(MS);
        face.clean_up();
        total += face.try_acquire(9).map_or(0, |_| 9);
    }
    assert!((900..=1_020).contains(&total), "{total}");
}
