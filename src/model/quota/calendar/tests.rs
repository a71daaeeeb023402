//! The tables against jiff's own arithmetic.

use fastrand::Rng;
use jiff::civil::Weekday;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::registry::Registry;
use super::{Calendar, Schedule, Zone};
use crate::model::quota::period::{DAY, HOUR, MINUTE, MONTH};
use crate::{ErrorKind, Quota};

/// Among them: changes at midnight, of half an hour and of two hours, and a day that was skipped.
const ZONES: [&str; 9] = [
    "America/Los_Angeles",
    "Europe/Berlin",
    "America/Havana",
    "America/Sao_Paulo",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
    "Pacific/Apia",
    "Asia/Kolkata",
    "Africa/Casablanca",
];

fn calendar(period: &str, place: &str) -> Calendar {
    let quota: Quota = format!("1/{period} fixed aligned {place}").parse().unwrap();
    quota.validate().unwrap();
    quota.limits()[0].calendar().unwrap()
}

fn unix(text: &str) -> u64 {
    text.parse::<Timestamp>().unwrap().as_nanosecond() as u64
}

fn local(unix: u64, zone: &str) -> jiff::civil::DateTime {
    let time = Timestamp::from_nanosecond(unix.into()).unwrap();
    TimeZone::get(zone).unwrap().to_datetime(time)
}

fn midnight_in(zone: &str, date: jiff::civil::Date) -> u64 {
    let time = TimeZone::get(zone)
        .unwrap()
        .to_timestamp(date.at(0, 0, 0, 0));
    time.unwrap().as_nanosecond() as u64
}

/// The start and end of the window that `at` is in, after checking that they agree with `locate`.
fn window(calendar: Calendar, at: u64) -> (u64, u64) {
    let (number, left) = calendar.locate(at);
    let (start, end) = (calendar.start(number), calendar.start(number + 1));
    assert!(start <= at && at + left == end && left > 0, "at {at}");
    assert_eq!(calendar.locate(start), (number, end - start), "at {at}");
    assert_eq!(calendar.locate(end - 1), (number, 1), "at {at}");
    assert_eq!(calendar.locate(end).0, number + 1, "at {at}");
    (start, end)
}

/// Times around each change of the zone's clocks until 2040, and at random until 2540.
fn times(zone: &str) -> Vec<u64> {
    let mut rng = Rng::with_seed(3);
    let zone = TimeZone::get(zone).unwrap();
    let changes = zone.following("1972-01-01T00:00Z".parse().unwrap());
    let changes = changes.map(|change| change.timestamp().as_nanosecond() as u64);
    let changes = changes.take_while(|&at| at < 70 * 365 * DAY);
    let around = |at| [at - DAY, at - HOUR, at - 1, at, at + HOUR, at + DAY];
    let random = (0..300).map(|_| rng.u64(800 * DAY..570 * 365 * DAY));
    changes.flat_map(around).chain(random).collect()
}

#[test]
fn days_and_weeks_start_at_local_midnight() {
    for zone in ZONES {
        let (days, weeks) = (calendar("day", zone), calendar("week", zone));
        for at in times(zone) {
            let today = local(at, zone).date();
            let monday = today
                .tomorrow()
                .unwrap()
                .nth_weekday(-1, Weekday::Monday)
                .unwrap();
            let midnight = |date: jiff::civil::Date| midnight_in(zone, date);
            let expected = (midnight(today), midnight(today + 1.day()));
            assert_eq!(window(days, at), expected, "{}", local(at, zone));
            let expected = (midnight(monday), midnight(monday + 1.week()));
            assert_eq!(window(weeks, at), expected, "{}", local(at, zone));
        }
    }
}

#[test]
fn months_start_on_the_billing_day_or_the_last() {
    for zone in ZONES {
        for (months, day) in [(1, 1), (1, 15), (1, 30), (1, 31), (3, 31), (12, 1)] {
            let calendar = calendar(&format!("{months}months"), &format!("{zone} day {day}"));
            // jiff clamps the day when it adds months.
            let start = |n: i64| {
                let date = jiff::civil::date(1970, 1, day) + (n * months).months();
                midnight_in(zone, date)
            };
            for at in times(zone).into_iter().step_by(5) {
                let n = calendar.locate(at).0 as i64;
                assert_eq!(
                    window(calendar, at),
                    (start(n - 1), start(n)),
                    "{zone} {at}"
                );
            }
        }
    }
}

#[test]
fn windows_have_the_lengths_on_the_wall() {
    for (period, place, at, length) in [
        ("day", "America/Los_Angeles", "2027-03-14T20:00Z", 23 * HOUR),
        ("day", "America/Los_Angeles", "2027-11-07T20:00Z", 25 * HOUR),
        ("6h", "Europe/Berlin", "2027-03-28T00:00Z", 5 * HOUR),
        ("6h", "Europe/Berlin", "2027-10-31T00:00Z", 7 * HOUR),
        ("2h", "Europe/Berlin", "2027-10-31T00:00Z", 3 * HOUR),
        ("h", "Europe/Berlin", "2027-10-31T00:30Z", HOUR),
        ("h", "Europe/Berlin", "2027-10-31T01:30Z", HOUR),
        ("min", "Europe/Berlin", "2027-10-31T01:00Z", MINUTE),
        ("month", "", "2028-02-10T00:00Z", 29 * DAY),
        ("month", "", "2100-02-10T00:00Z", 28 * DAY),
        ("month", "day 31", "2028-02-10T00:00Z", 29 * DAY),
        ("month", "day 31", "2028-02-29T00:00Z", 31 * DAY),
        ("year", "", "2028-06-01T00:00Z", 366 * DAY),
    ] {
        let (start, end) = window(calendar(period, place), unix(at));
        assert_eq!(end - start, length, "{period} {place} {at}");
    }
    let hour = window(calendar("h", "UTC+05:30"), unix("2027-01-01T00:00Z"));
    assert_eq!(hour.0, unix("2026-12-31T23:30Z"));
}

#[test]
fn every_time_and_number_has_an_answer() {
    for period in [
        "ns",
        "7ms",
        "45min",
        "h",
        "5h",
        "30days",
        "3653days",
        "month",
        "120months",
    ] {
        for zone in ZONES {
            let calendar = calendar(period, zone);
            for at in times(zone)
                .into_iter()
                .filter(|&at| at < u64::MAX - 3_700 * DAY)
            {
                window(calendar, at);
            }
            window(calendar, 0);
            let (last, left) = calendar.locate(u64::MAX);
            assert!(left >= 1 && calendar.start(last) < u64::MAX);
            assert_eq!(calendar.start(last + 1), u64::MAX);
            assert_eq!((calendar.start(0), calendar.start(u64::MAX)), (0, u64::MAX));
        }
    }
}

#[test]
fn a_full_registry_refuses_new_calendars_and_keeps_the_old() {
    let mut registry = Registry::new(10_000);
    let mut add = |day| {
        registry.add(Schedule {
            period: MONTH,
            months: 1,
            day,
            zone: Zone::UTC,
        })
    };
    let first = add(1).unwrap();
    add(2).unwrap();
    assert_eq!(add(3).unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(add(1), Ok(first));
}
