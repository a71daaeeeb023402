//! Months and time zones, on dates in 2028, a leap year.

use super::cases::{assert_waits, full};
use super::{DAY, HOUR, SECOND, Subject, quota};

/// Midnight UTC at the start of each month.
const JANUARY: u64 = 21_184 * DAY;
const FEBRUARY: u64 = JANUARY + 31 * DAY;
const MARCH: u64 = FEBRUARY + 29 * DAY;
const NOVEMBER: u64 = MARCH + 245 * DAY;

fn drained_at<S: Subject>(text: &str, unix: u64) -> S {
    let mut subject = full::<S>(text);
    subject.advance(unix - S::START);
    subject.take_up_to(u64::MAX);
    subject
}

/// The windows from now on end after these times, and each brings `count` tokens.
#[track_caller]
fn assert_windows<S: Subject>(subject: &mut S, count: u64, lengths: &[u64]) {
    for &length in lengths {
        assert_waits(subject, 1, length);
        subject.advance(length - S::GRAIN);
        assert_eq!(subject.available(), 0);
        subject.advance(S::GRAIN);
        assert_eq!(subject.take_up_to(u64::MAX), count);
    }
}

pub fn a_month_resets_on_the_first<S: Subject>() {
    let days = [1, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31, 28].map(|days| days * DAY);
    for text in [
        "1000/month fixed aligned",
        "1000/month stepped aligned and 5000/s",
    ] {
        assert_windows(&mut drained_at::<S>(text, FEBRUARY - DAY), 1_000, &days);
    }
    let mut subject = drained_at::<S>("7/quarter fixed aligned", MARCH);
    assert_windows(&mut subject, 7, &[31 * DAY, 91 * DAY, 92 * DAY]);
    let mut subject = drained_at::<S>("7/year fixed aligned", JANUARY);
    assert_windows(&mut subject, 7, &[366 * DAY, 365 * DAY]);
}

pub fn a_billing_day_moves_to_the_end_of_a_short_month<S: Subject>() {
    // 31 January, 29 February, 31 March, 30 April, 31 May.
    let mut subject = drained_at::<S>("5/month fixed aligned day 31", JANUARY);
    assert_windows(
        &mut subject,
        5,
        &[30, 29, 31, 30, 31].map(|days| days * DAY),
    );
    let mut subject = drained_at::<S>("5/month fixed aligned Asia/Tokyo day 15", JANUARY);
    assert_windows(&mut subject, 5, &[14 * DAY - 9 * HOUR, 31 * DAY]);
}

pub fn a_day_follows_daylight_saving<S: Subject>() {
    // The clocks there change on 12 March and 5 November.
    for kind in ["fixed", "stepped"] {
        let text = format!("100/day {kind} aligned America/Los_Angeles");
        let mut subject = drained_at::<S>(&text, MARCH + 10 * DAY);
        assert_windows(
            &mut subject,
            100,
            &[8, 24, 23, 24].map(|hours| hours * HOUR),
        );
        let mut subject = drained_at::<S>(&text, NOVEMBER + 3 * DAY);
        assert_windows(
            &mut subject,
            100,
            &[7, 24, 25, 24].map(|hours| hours * HOUR),
        );
    }
}

pub fn steps_and_debts_go_by_whole_months<S: Subject>() {
    let mut subject = drained_at::<S>("10/month stepped aligned burst 100", JANUARY);
    assert_waits(&mut subject, 25, 91 * DAY);
    subject.advance(366 * DAY - SECOND);
    assert_eq!(subject.available(), 100);

    let mut subject = drained_at::<S>("10/month fixed aligned", JANUARY + DAY);
    assert!(subject.charge(125));
    assert_windows(&mut subject, 5, &[(365 + 31) * DAY]);
}

pub fn a_sliding_month_is_weighed_by_its_own_length<S: Subject>() {
    let mut subject = drained_at::<S>("290/month sliding aligned", FEBRUARY - DAY);
    assert_waits(&mut subject, 10, 2 * DAY);
    subject.advance(15 * DAY);
    assert_eq!(subject.available(), 140);
    assert_waits(&mut subject, 290, 15 * DAY);
}

pub fn a_change_of_calendar_keeps_what_is_spent<S: Subject>() {
    let mut subject = drained_at::<S>("100/month fixed aligned", JANUARY + 9 * DAY);
    assert!(subject.set_quota(quota("500/month fixed aligned day 20")));
    assert_eq!(subject.take_up_to(u64::MAX), 400);
    assert_windows(&mut subject, 500, &[10 * DAY, 31 * DAY]);
    assert!(subject.set_quota(quota("600/31days")));
    assert_eq!(subject.available(), 100);
}

pub fn a_daily_limit_that_is_added_starts_full<S: Subject>() {
    let mut subject = full::<S>("1000000/month fixed aligned");
    subject.advance(JANUARY - S::START);
    subject.try_acquire(200_000).unwrap();
    subject.advance(20 * DAY + HOUR);
    let both = quota("1000000/month fixed aligned and 100000/day fixed aligned");
    assert!(subject.set_quota(both));
    assert_eq!(subject.available(), 100_000);
}

pub fn a_new_billing_day_brings_a_whole_month<S: Subject>() {
    let mut subject = full::<S>("1000000/month fixed aligned");
    subject.advance(JANUARY - S::START);
    subject.try_acquire(980_000).unwrap();
    subject.advance(13 * DAY);
    assert!(subject.set_quota(quota("1000000/month fixed aligned day 15")));
    assert_eq!(subject.available(), 20_000);
    subject.advance(DAY);
    assert_eq!(subject.available(), 1_000_000);
}
