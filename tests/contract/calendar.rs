//! Months and time zones, on dates in 2028, a leap year.

use super::cases::{assert_waits, full};
use super::{DAY, Face, HOUR, SECOND, quota};

/// Midnight UTC at the start of each month.
const JANUARY: u64 = 21_184 * DAY;
const FEBRUARY: u64 = JANUARY + 31 * DAY;
const MARCH: u64 = FEBRUARY + 29 * DAY;
const NOVEMBER: u64 = MARCH + 245 * DAY;

fn drained_at<F: Face>(text: &str, unix: u64) -> F {
    let mut face = full::<F>(text);
    face.advance(unix - F::START);
    face.take_up_to(u64::MAX);
    face
}

/// The windows from now on end after these times, and each brings `count` tokens.
#[track_caller]
fn assert_windows<F: Face>(face: &mut F, count: u64, lengths: &[u64]) {
    for &length in lengths {
        assert_waits(face, 1, length);
        face.advance(length - F::GRAIN);
        assert_eq!(face.available(), 0);
        face.advance(F::GRAIN);
        assert_eq!(face.take_up_to(u64::MAX), count);
    }
}

pub fn a_month_resets_on_the_first<F: Face>() {
    let days = [1, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31, 28].map(|days| days * DAY);
    for text in [
        "1000/month fixed aligned",
        "1000/month stepped aligned and 5000/s",
    ] {
        assert_windows(&mut drained_at::<F>(text, FEBRUARY - DAY), 1_000, &days);
    }
    let mut face = drained_at::<F>("7/quarter fixed aligned", MARCH);
    assert_windows(&mut face, 7, &[31 * DAY, 91 * DAY, 92 * DAY]);
    let mut face = drained_at::<F>("7/year fixed aligned", JANUARY);
    assert_windows(&mut face, 7, &[366 * DAY, 365 * DAY]);
}

pub fn a_billing_day_moves_to_the_end_of_a_short_month<F: Face>() {
    // 31 January, 29 February, 31 March, 30 April, 31 May.
    let mut face = drained_at::<F>("5/month fixed aligned day 31", JANUARY);
    assert_windows(&mut face, 5, &[30, 29, 31, 30, 31].map(|days| days * DAY));
    let mut face = drained_at::<F>("5/month fixed aligned Asia/Tokyo day 15", JANUARY);
    assert_windows(&mut face, 5, &[14 * DAY - 9 * HOUR, 31 * DAY]);
}

pub fn a_day_follows_daylight_saving<F: Face>() {
    // The clocks there change on 12 March and 5 November.
    for kind in ["fixed", "stepped"] {
        let text = format!("100/day {kind} aligned America/Los_Angeles");
        let mut face = drained_at::<F>(&text, MARCH + 10 * DAY);
        assert_windows(&mut face, 100, &[8, 24, 23, 24].map(|hours| hours * HOUR));
        let mut face = drained_at::<F>(&text, NOVEMBER + 3 * DAY);
        assert_windows(&mut face, 100, &[7, 24, 25, 24].map(|hours| hours * HOUR));
    }
}

pub fn steps_and_debts_go_by_whole_months<F: Face>() {
    let mut face = drained_at::<F>("10/month stepped aligned burst 100", JANUARY);
    assert_waits(&mut face, 25, 91 * DAY);
    face.advance(366 * DAY - SECOND);
    assert_eq!(face.available(), 100);

    let mut face = drained_at::<F>("10/month fixed aligned", JANUARY + DAY);
    assert!(face.charge(125));
    assert_windows(&mut face, 5, &[(365 + 31) * DAY]);
}

pub fn a_sliding_month_is_weighed_by_its_own_length<F: Face>() {
    let mut face = drained_at::<F>("290/month sliding aligned", FEBRUARY - DAY);
    assert_waits(&mut face, 10, 2 * DAY);
    face.advance(15 * DAY);
    assert_eq!(face.available(), 140);
    assert_waits(&mut face, 290, 15 * DAY);
}

pub fn a_change_of_calendar_keeps_what_is_spent<F: Face>() {
    let mut face = drained_at::<F>("100/month fixed aligned", JANUARY + 9 * DAY);
    assert!(face.set_quota(quota("500/month fixed aligned day 20")));
    assert_eq!(face.take_up_to(u64::MAX), 400);
    assert_windows(&mut face, 500, &[10 * DAY, 31 * DAY]);
    assert!(face.set_quota(quota("600/30days")));
    assert_eq!(face.available(), 100);
}
