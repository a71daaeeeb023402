//! Standings, receipts, plans and blocks, on small inputs with known results.

use std::time::Duration;

use penstock::{Quota, Reason};

use super::cases::{KINDS, assert_waits, drained, full, passes};
use super::{DAY, HOUR, KeyedSubject, PlanSubject, SECOND, YEAR, quota};

const MINUTE: u64 = 60 * SECOND;

fn remaining(subject: &mut impl PlanSubject) -> Vec<u64> {
    subject
        .standing()
        .iter()
        .map(|limit| limit.remaining())
        .collect()
}

#[track_caller]
fn assert_blocked<S: PlanSubject>(subject: &mut S, nanos: u64) {
    let denied = subject.try_acquire(1).unwrap_err();
    assert_eq!((denied.reason(), denied.remaining()), (Reason::Blocked, 0));
    assert_waits(subject, 1, nanos);
    assert_eq!((subject.available(), subject.take_up_to(1)), (0, 0));
}

pub fn a_standing_tells_each_limit_and_spends_nothing<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("100/s {kind} and 100000/day fixed"));
        assert_eq!(remaining(&mut subject), [100, 100_000], "{kind}");
        subject.try_acquire(70).unwrap();
        assert_eq!(remaining(&mut subject), [30, 99_930], "{kind}");
        subject.advance(HOUR);
        let standing = subject.standing();
        let resets: Vec<_> = standing
            .iter()
            .map(|limit| limit.reset_after().as_secs())
            .collect();
        assert_eq!(resets, [0, 23 * 3_600], "{kind}");
        assert_eq!(remaining(&mut subject), [100, 99_930], "{kind}");
    }
    let standing = S::new(Quota::unlimited()).standing();
    assert_eq!((standing.iter().len(), standing.remaining()), (0, u64::MAX));
    let standing = full::<S>("0/s").standing();
    assert!(standing.is_limited() && standing.iter().len() == 1);
}

pub fn a_late_refund_does_not_return_what_time_has<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("3/min {kind}"));
        let successes = [(); 3].map(|()| subject.try_acquire_refundable(1).unwrap());
        subject.advance(61 * SECOND);
        let early = passes(&mut subject, 5);
        subject.advance(SECOND);
        for receipt in successes {
            subject.refund_grant(receipt, 1);
        }
        subject.advance(SECOND);
        assert_eq!(early + passes(&mut subject, 5), 3, "{kind}");
    }
}

pub fn a_prompt_refund_returns_the_grant_and_no_more<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("10/day {kind}"));
        let [first, second] = [4, 5].map(|cost| subject.try_acquire_refundable(cost).unwrap());
        assert_eq!(
            (first.cost(), first.granted().remaining()),
            (4, 6),
            "{kind}"
        );
        assert_eq!(
            subject.try_acquire_refundable(2).unwrap_err().remaining(),
            1
        );
        subject.refund_grant(first, u64::MAX);
        assert_eq!(subject.available(), 5, "{kind}");
        subject.advance(SECOND);
        subject.refund_grant(second, 2);
        assert_eq!(subject.available(), 7, "{kind}");
    }
}

pub fn a_refund_goes_to_each_limit_that_still_counts_it<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("5/s {kind} and 100/day fixed"));
        let receipt = subject.try_acquire_refundable(5).unwrap();
        subject.advance(2 * SECOND);
        subject.try_acquire(4).unwrap();
        subject.refund_grant(receipt, 5);
        assert_eq!(remaining(&mut subject), [1, 96], "{kind}");
    }
    // A bucket has refilled 4 of the 10.
    let mut subject = full::<S>("10/10s");
    let receipt = subject.try_acquire_refundable(10).unwrap();
    subject.advance(4 * SECOND);
    subject.try_acquire(4).unwrap();
    subject.refund_grant(receipt, 10);
    assert_eq!(subject.available(), 6);

    // A log forgets that call, and not the latest.
    let mut subject = full::<S>("2/min log");
    let receipt = subject.try_acquire_refundable(1).unwrap();
    subject.advance(30 * SECOND);
    subject.try_acquire(1).unwrap();
    subject.refund_grant(receipt, 1);
    assert_waits(&mut subject, 2, MINUTE);
}

pub fn a_plan_carries_over_as_a_change_does<S: KeyedSubject>() {
    for kind in KINDS {
        let free = quota(&format!("10/day {kind}"));
        let pro = quota(&format!("500/s and 100/day {kind}"));
        let mut subject = full::<S>(&format!("20/day {kind}"));
        assert_eq!(
            subject.try_acquire_with(10, &free).unwrap().remaining(),
            0,
            "{kind}"
        );
        assert!(subject.try_acquire_with(1, &free).is_err(), "{kind}");
        assert_eq!(
            subject.try_acquire_with(50, &pro).unwrap().remaining(),
            40,
            "{kind}"
        );
        assert_eq!(remaining(&mut subject), [450, 40], "{kind}");
        subject.refund(5);
        assert_eq!(subject.available(), 45, "{kind}");

        // A plain call is under the limiter's quota again, and none of this mints a token.
        assert!(subject.try_acquire(1).is_err(), "{kind}");
        assert_eq!(
            subject.try_acquire_with(0, &pro).unwrap().remaining(),
            45,
            "{kind}"
        );

        let denied = subject.try_acquire_with(1, &quota("0/s")).unwrap_err();
        assert_eq!(denied.reason(), Reason::NeverFits, "{kind}");
        assert!(
            subject
                .try_acquire_with(1 << 40, &Quota::unlimited())
                .is_ok()
        );
    }
}

pub fn a_keys_own_quota_wins_over_a_plan<S: KeyedSubject>() {
    let (mut subject, plan) = (full::<S>("10/day"), quota("500/day"));
    assert_eq!(subject.try_acquire_with(1, &plan).unwrap().remaining(), 499);
    subject.set_key_quota(quota("30/day"));
    assert_eq!(subject.try_acquire_with(1, &plan).unwrap().remaining(), 28);
}

pub fn no_plan_lifts_a_block<S: KeyedSubject>() {
    let (mut subject, plan) = (full::<S>("10/day"), quota("1/day block 1h"));
    subject.try_acquire_with(1, &plan).unwrap();
    for plan in [plan, quota("500/s log"), Quota::unlimited()] {
        let denied = subject.try_acquire_with(1, &plan).unwrap_err();
        assert_eq!(denied.reason(), Reason::Blocked, "{plan}");
    }
    assert_blocked(&mut subject, HOUR);
}

pub fn a_refund_follows_its_grant_through_a_change<S: PlanSubject>() {
    for (from, to) in KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b))) {
        let mut subject = S::new(quota(&format!("10/h {from}")));
        subject.advance(5 * HOUR / 2);
        let receipt = subject.try_acquire_refundable(6).unwrap();
        subject.advance(SECOND);
        assert!(subject.set_quota(quota(&format!("20/day {to}"))));
        assert_eq!(subject.available(), 14, "{from} to {to}");
        subject.refund_grant(receipt, 4);
        assert_eq!(subject.available(), 18, "{from} to {to}");
    }
}

pub fn overlapping_blocks_do_not_add_up<S: PlanSubject>() {
    let texts = KINDS.map(|kind| format!("10/s {kind}"));
    for text in texts
        .iter()
        .map(String::as_str)
        .chain(["10/s and 99/h", "unlimited"])
    {
        let mut subject = full::<S>(text);
        subject.try_acquire(10).unwrap();
        assert!((0..5).all(|_| subject.block(30 * SECOND)));
        subject.advance(10 * SECOND);
        assert!(subject.block(SECOND) && subject.block(0) && !subject.block(11 * YEAR));
        assert_blocked(&mut subject, 20 * SECOND);
        assert_eq!(
            subject.standing().blocked_for(),
            Some(Duration::from_secs(20))
        );
        assert!(subject.try_acquire(0).is_ok(), "{text}");
        subject.advance(20 * SECOND);
        assert_eq!(subject.standing().blocked_for(), None, "{text}");
        assert!(subject.try_acquire(10).is_ok(), "{text}");
    }
    // The tokens come after the block ends.
    let mut subject = drained::<S>("1/h");
    assert!(subject.block(MINUTE));
    assert_blocked(&mut subject, HOUR);
}

pub fn the_first_denial_starts_the_quotas_block<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("5/15min {kind} block 1h"));
        assert_eq!(
            subject.try_acquire(6).unwrap_err().reason(),
            Reason::NeverFits
        );
        assert_eq!(passes(&mut subject, 5), 5, "{kind}");
        assert_eq!(
            (subject.take_up_to(1), subject.standing().blocked_for()),
            (0, None)
        );
        assert_blocked(&mut subject, HOUR);
        subject.advance(59 * MINUTE);
        assert_blocked(&mut subject, MINUTE);
        assert_eq!(
            subject.try_acquire(6).unwrap_err().reason(),
            Reason::NeverFits
        );
        subject.advance(MINUTE);
        assert_eq!(passes(&mut subject, 5), 5, "{kind}");
        assert_eq!(
            subject.try_acquire_refundable(1).unwrap_err().reason(),
            Reason::Blocked
        );
    }
}

pub fn the_longest_block_of_those_that_deny_starts<S: PlanSubject>() {
    let text = "2/s block 1min and 4/h fixed block 1day and 3/10s fixed";
    let mut subject = drained::<S>(text);
    assert_blocked(&mut subject, MINUTE);
    subject.advance(MINUTE);
    subject.try_acquire(2).unwrap();
    assert_blocked(&mut subject, DAY);

    let mut subject = drained::<S>("2/s and 9/h block 1day");
    assert_eq!(
        subject.try_acquire(1).unwrap_err().reason(),
        Reason::Exhausted
    );
}

pub fn a_block_outlasts_a_change_and_not_a_reset<S: PlanSubject>() {
    for kind in KINDS {
        let mut subject = full::<S>(&format!("10/s {kind}"));
        assert!(subject.block(DAY));
        // The bucket is full all the while, which must not let the key be forgotten.
        (0..4).for_each(|_| subject.advance(HOUR));
        subject.refund(5);
        assert!(subject.set_quota(quota("7/min and 9/h log")));
        assert_blocked(&mut subject, 20 * HOUR);
        subject.reset();
        assert_eq!(passes(&mut subject, 9), 7, "{kind}");
    }
}
