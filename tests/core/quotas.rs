//! Quotas from code and from text, and the errors for those that are wrong.

use std::time::Duration;

use fastrand::Rng;
use penstock::{ErrorKind, KeyedLimiter, Limiter, Quota};

use crate::{drained, ms, quota, secs};

#[test]
fn text_is_read_as_people_type_it() {
    let per_second = Quota::per_second;
    let cases: &[(&[&str], Quota)] = &[
        (
            &[
                "1000/hour;10/second",
                "1000/hour,10/second",
                "1,000/h; 10/s;",
                "1000/h\r\n10/s\r\n",
                "1k/h|10/s",
                "1000/h && 10/s",
                "unlimited and 1000/h, and 10/s",
            ],
            Quota::per_hour(1_000).and(per_second(10)),
        ),
        (
            &[
                "500/day burst 5,100/s",
                "500/day burst 5, 100/s",
                "500/day,burst=5;100/s",
            ],
            Quota::per_day(500).burst(5).and(per_second(100)),
        ),
        (
            &[
                "100/1h30m",
                "100/1H30M",
                "100 per 1 hour 30 minutes",
                "100/1h30m0s",
                "100/1.5h",
            ],
            Quota::new(100, secs(5_400)),
        ),
        (&["100/1m0s", "1e2/min", "100/0h1m"], Quota::per_minute(100)),
        (
            &[
                "1M/day",
                "1 million requests a day",
                "1e+06/day",
                "1M tpd",
                "0.001G/day",
            ],
            Quota::per_day(1_000_000),
        ),
        (
            &["10MB/s", "10 MB per second", "10000kB/s", "10M bytes/s"],
            per_second(10_000_000),
        ),
        (
            &["1MiB/s burst 64KiB", "1Mi/s burst 64Ki"],
            per_second(1 << 20).burst(1 << 16),
        ),
        (
            &["0.7692307692307693/s", "1/1.3000000000000003s"],
            Quota::new(1, ms(1_300)),
        ),
        (
            &["0.3333333333333333/s", "3.333333333333333e-01/s"],
            Quota::new(1, secs(3)),
        ),
        (
            &[
                "5/15min block 1h",
                "5/15m, BLOCK for 60 minutes",
                "5/15min block=1h0m0s",
            ],
            Quota::new(5, secs(900)).block(secs(3_600)),
        ),
        (&["0/s", "0.0 per second"], per_second(0)),
        (&["unlimited", " Unlimited\n"], Quota::unlimited()),
        (
            &["9/day fixed aligned", "9/day fixed aligned utc"],
            Quota::per_day(9).fixed().aligned(),
        ),
        (
            &[
                "100/minute",
                "100 per min",
                "100/MIN",
                " 100 / Minutes\n",
                "100r/m",
                "100 rpm",
                "100 requests per minute",
                "100/60s",
                "\u{feff}100\u{a0}a minute",
            ],
            Quota::per_minute(100),
        ),
        (
            &[
                "10r/s",
                "10/s",
                "10/1s",
                "10 Per Second",
                "10rps",
                "10 req/sec",
                "10.0/s",
                "10/1000ms",
                "10\t/\ts",
            ],
            per_second(10),
        ),
        (
            &["1_000/h", "1,000/hour", "1 000/hr", "1k/h", "1000 an hour"],
            Quota::per_hour(1_000),
        ),
        (
            &["0.5/s", ".5/s", "1/2s", "1 every 2 seconds"],
            Quota::new(1, secs(2)),
        ),
        (&["2.5/s"], Quota::new(5, secs(2)).burst(2)),
        (
            &["1/250ms", "1/0.25s", "1/250000µs"],
            Quota::new(1, ms(250)),
        ),
        (
            &["7/30days", "7 per 30 d"],
            Quota::new(7, secs(30 * 86_400)),
        ),
        (&["5/day", "5/24h"], Quota::per_day(5)),
        (
            &["10/s burst 100", "10/s, BURST=100", "10/s burst: 100"],
            per_second(10).burst(100),
        ),
        (
            &["10/s stepped burst 100", "10/s burst 100 stepped"],
            per_second(10).stepped().burst(100),
        ),
        (
            &["10/s leaky queue 3", "10/s Leaky Bucket, queue 3"],
            per_second(10).leaky().queue(3),
        ),
        (&["10/s fixed", "10/s fixed window"], per_second(10).fixed()),
        (
            &["10/s fixed aligned", "10/s aligned fixed"],
            per_second(10).fixed().aligned(),
        ),
        (
            &["10/s sliding", "10/s sliding window counter"],
            per_second(10).sliding(),
        ),
        (
            &["10/s log", "10/s sliding log", "10/s sliding window log"],
            per_second(10).log(),
        ),
        (
            &["10/s and 1000/h", "10/s AND 1000/h", "10/s & 1000/h"],
            per_second(10).and(Quota::per_hour(1_000)),
        ),
        (
            &["10/s burst 20 and 9/h log"],
            per_second(10).burst(20).and(Quota::per_hour(9).log()),
        ),
    ];
    for (texts, expected) in cases {
        for text in *texts {
            assert_eq!(text.parse().as_ref(), Ok(expected), "{text:?}");
        }
    }
}

#[test]
fn an_error_points_at_what_is_wrong() {
    for (text, place, cause) in [
        ("", "at its end", "expected a count"),
        ("ten/s", "\"ten\" (column 1)", "expected a count"),
        ("-1/s", "\"-\" (column 1)", "expected a count"),
        ("10", "at its end", "expected `/`"),
        ("10/", "at its end", "expected a unit"),
        (
            "10/fortnight",
            "\"fortnight\" (column 4)",
            "expected a unit",
        ),
        ("10/month", "\"month\" (column 4)", "months differ"),
        ("1.500/s", "\"1.500\" (column 1)", "fraction or thousands"),
        ("1,5/s", "\"1,5\" (column 1)", "in threes"),
        (
            "10/0.5ns",
            "\"0.5\" (column 4)",
            "whole number of nanoseconds",
        ),
        ("0.5/s fixed", "\"0.5\" (column 1)", "whole count"),
        ("10/s burst", "at its end", "a number of tokens"),
        ("10/s burst 1.5", "\"1.5\" (column 12)", "whole number"),
        ("10/s burst 1 burst 2", "\"burst\" (column 14)", "once"),
        ("10/s fixed log", "\"log\" (column 12)", "one kind"),
        ("10/s brust 5", "\"brust\" (column 6)", "burst"),
        ("10/s 100/h", "\"100\" (column 6)", "`and`"),
        ("1000/1M", "\"M\" (column 7)", "minute or month"),
        ("1000/M", "\"M\" (column 6)", "minute or month"),
        ("5/h block 1M", "\"M\" (column 12)", "minute or month"),
        ("5/h block 1month", "\"1\" (column 11)", "months differ"),
        ("5/h block 1h block 2h", "\"block\" (column 14)", "once"),
        ("5/h block", "at its end", "expected a unit"),
        ("1m/day", "\"m\" (column 2)", "million"),
        ("1B/day", "\"B\" (column 2)", "bytes or a billion"),
        ("10Mb/s", "\"Mb\" (column 3)", "bits or bytes"),
        ("10Mbps", "\"Mbps\" (column 3)", "bits or bytes"),
        ("100/1h30", "\"30\" (column 7)", "expected"),
        ("100/30m1h", "\"1\" (column 8)", "expected"),
        ("1/s burst 1,000,100/h", "(column 11)", "which comma"),
        ("unlimited burst 5", "\"burst\" (column 11)", "no settings"),
        ("1/day fixed Europe/Paris", "(column 13)", "after `aligned`"),
        ("1/day fixed aligned brust 5", "(column 21)", "burst"),
        ("10/s and", "at its end", "expected a count"),
        ("10/µs é", "\"é\" (column 7)", "expected"),
        ("18446744073709551616/s", "(column 1)", "too large"),
    ] {
        let error = text.parse::<Quota>().unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Syntax, "{message}");
        assert!(
            message.contains(place) && message.contains(cause),
            "{message}"
        );
    }
    for too_much in [
        "1".repeat(1 << 20),
        ["1/s"; 9].join("&"),
        "1/999years".into(),
    ] {
        assert_eq!(
            too_much.parse::<Quota>().unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
    }
}

#[test]
fn a_value_out_of_range_is_named_with_the_range() {
    let nine_limits = (1..=9).map(Quota::per_second).reduce(Quota::and).unwrap();
    for (refused, value, range) in [
        (quota("0/s burst 5"), "burst is 5", "0 to 0"),
        (quota("5/s block 0s"), "block is 0s", "1ns to 3653days"),
        (
            quota("5/s block 11years"),
            "block is 4015days",
            "1ns to 3653days",
        ),
        (Quota::per_months(5, 121), "months is 121", "1 to 120"),
        (Quota::per_months(5, 0), "period is 0s", "1ns to"),
        (Quota::per_month(5).billing_day(32), "day is 32", "1 to 31"),
        (Quota::per_month(5).billing_day(0), "day is 0", "1 to 31"),
        (quota("5/0s"), "period is 0s", "1ns to 3653days"),
        (quota("5/s burst 0"), "burst is 0", "1 to 1578096000"),
        (
            quota("1/300years"),
            "period is 109500days",
            "1ns to 3653days",
        ),
        (
            quota("12500000001/s"),
            "count is 12500000001",
            "0 to 12500000000",
        ),
        (quota("1/day burst 3654"), "burst is 3654", "1 to 3653"),
        (
            quota("1/s and 2/h burst 0"),
            "`2/h burst 0`, the burst is 0",
            "1 to",
        ),
        (Quota::new(u64::MAX, Duration::MAX), "period is", "1ns to"),
        (
            Quota::per_day(u64::MAX),
            "count is 18446744073709551615",
            "0 to",
        ),
        (nine_limits, "limits is 9", "1 to 8"),
    ] {
        let error = Limiter::new(refused.clone()).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::OutOfRange, "{message}");
        assert!(
            message.contains(value) && message.contains(range),
            "{message}"
        );
        assert_eq!(refused.validate().unwrap_err(), error);
        assert_eq!(KeyedLimiter::<u64>::new(refused).unwrap_err(), error);
    }
    let no_keys = KeyedLimiter::<u64>::builder(quota("1/s")).max_keys(0);
    assert_eq!(no_keys.build().unwrap_err().kind(), ErrorKind::OutOfRange);
}

#[test]
fn settings_that_do_not_go_together_are_refused() {
    for text in [
        "10/s fixed burst 5",
        "10/s sliding burst 20",
        "10/s log burst 20",
        "10/s leaky burst 10",
        "10/s aligned",
        "10/s log aligned",
        "10/day fixed aligned day 15",
    ] {
        let error = Limiter::new(quota(text)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Conflict, "{text}");
    }
}

#[test]
fn the_ends_of_the_valid_range_work() {
    for rate in [
        "1/3653days",
        "12/ns",
        "1/ns",
        "1000000000000000000/3653days",
    ] {
        for kind in crate::KINDS {
            let (limiter, clock) = drained(&format!("{rate} {kind}"));
            let limit = limiter.quota().limits()[0];
            limiter.charge(limit.max_debt()).unwrap();
            let denied = limiter.try_acquire(limit.burst()).unwrap_err();
            clock.advance(denied.retry_after().unwrap());
            assert!(limiter.try_acquire(limit.burst()).is_ok(), "{limit}");
        }
    }
}

#[test]
fn a_printed_float_is_read_within_a_nanosecond_a_token() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..3_000 {
        let rate = 10f64.powf(rng.f64() * 9.0 - 2.0);
        for (unit, seconds) in [("s", 1.0), ("min", 60.0), ("h", 3_600.0)] {
            let quota = quota(&format!("{rate}/{unit}"));
            quota.validate().unwrap();
            let limit = quota.limits()[0];
            let (read, meant) = (
                limit.period().as_nanos() as f64 / limit.count() as f64,
                seconds * 1e9 / rate,
            );
            // The test's own floats are good to a few parts in 10^16.
            let error = (read - meant).abs() - meant * 1e-15;
            assert!(error <= 1f64.min(meant * 1e-12), "{rate}/{unit} is {quota}");
            assert_eq!(limit.burst(), (rate as u64).max(1));
        }
    }
}

#[cfg(feature = "calendar")]
#[test]
fn the_calendar_is_read_and_written() {
    let in_zone = |quota: Quota, zone| quota.aligned_in(zone).unwrap();
    let daily = || Quota::per_day(9).fixed();
    let cases: &[(&[&str], Quota)] = &[
        (
            &[
                "9/month fixed aligned",
                "9 per Month, fixed, aligned, day 1",
                "9/1mo fixed aligned UTC+0",
            ],
            Quota::per_month(9),
        ),
        (
            &["9/3months stepped aligned", "9/quarter aligned stepped"],
            Quota::per_months(9, 3).stepped(),
        ),
        (
            &["9/12months fixed aligned", "9/year fixed aligned"],
            Quota::per_months(9, 12),
        ),
        (
            &[
                "9/month fixed aligned Europe/Paris day 31",
                "9/month aligned on the 31st in europe/paris fixed",
                "9/month fixed aligned to Europe/Paris, billing day: 31",
            ],
            in_zone(Quota::per_month(9).billing_day(31), "Europe/Paris"),
        ),
        (
            &["9/day fixed aligned America/Port-au-Prince"],
            in_zone(daily(), "AMERICA/PORT-AU-PRINCE"),
        ),
        (
            &["9/day fixed aligned UTC-08:00", "9/day fixed aligned -0800"],
            in_zone(daily(), "utc-8"),
        ),
        (
            &[
                "9/day fixed aligned Etc/GMT+5 and 1/s",
                "9/day fixed aligned Etc/GMT+5,1/s",
            ],
            in_zone(daily(), "Etc/GMT+5").and(Quota::per_second(1)),
        ),
    ];
    for (texts, expected) in cases {
        expected.validate().unwrap();
        assert_eq!(expected.to_string(), texts[0]);
        for text in *texts {
            assert_eq!(text.parse().as_ref(), Ok(expected), "{text:?}");
        }
    }
    for (text, cause) in [
        ("9/month fixed", "add `fixed aligned`"),
        ("9/1.5months fixed aligned", "whole number of months"),
        (
            "9/day fixed aligned Mars/Olympus",
            "\"Mars/Olympus\" is not a time zone",
        ),
        ("9/day fixed aligned UTC+24", "not a time zone"),
        ("9/day fixed aligned UTC Asia/Tokyo", "once"),
        ("9/month fixed aligned day", "day of the month"),
    ] {
        let error = text.parse::<Quota>().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[cfg(not(feature = "calendar"))]
#[test]
fn without_the_calendar_the_error_names_its_feature() {
    let texts = [
        "9/month fixed aligned",
        "9/year fixed aligned",
        "9/day fixed aligned Asia/Tokyo",
    ];
    let built = [
        Quota::per_month(9).validate().unwrap_err(),
        Quota::per_day(9).aligned_in("Asia/Tokyo").unwrap_err(),
    ];
    for error in texts
        .map(|text| text.parse::<Quota>().unwrap_err())
        .iter()
        .chain(&built)
    {
        assert!(error.to_string().contains("feature `calendar`"), "{error}");
    }
}

#[test]
fn a_limiter_can_start_empty_or_part_full() {
    for kind in crate::KINDS {
        let builder = Limiter::builder(quota(&format!("10/day {kind}")));
        for tokens in [0, 3, 10] {
            let limiter = builder.clone().initial_tokens(tokens).build().unwrap();
            assert_eq!(limiter.available(), tokens, "{kind}");
        }
        let error = builder.initial_tokens(11).build().unwrap_err();
        assert!(error.to_string().contains("is 11"), "{error}");
    }
}

#[test]
fn every_quota_reads_back_from_its_text() {
    let mut rng = Rng::with_seed(1);
    let mut limit = || {
        let mut number = || rng.u64(..) >> rng.u32(..64);
        let unit = [1, 1_000, 1_000_000_000, 3_600_000_000_000][number() as usize % 4];
        let period = Duration::from_nanos(number().saturating_mul(unit));
        let mut quota = Quota::new(number(), period);
        let kinds = [
            Quota::stepped,
            Quota::leaky,
            Quota::fixed,
            Quota::sliding,
            Quota::log,
            |q| q,
        ];
        quota = kinds[number() as usize % 6](quota);
        let aligned = |quota: Quota, _| quota.aligned();
        let block = |quota: Quota, nanos| quota.block(Duration::from_nanos(nanos));
        for setting in [Quota::burst, Quota::queue, aligned, block] {
            if number() % 2 == 1 {
                quota = setting(quota, number());
            }
        }
        quota
    };
    for round in 0..2_000 {
        let quota = (0..round % 3).fold(limit(), |quota, _| quota.and(limit()));
        assert_eq!(quota.to_string().parse(), Ok(quota));
    }
}

#[test]
fn any_text_gives_a_quota_or_an_error() {
    let pieces = "10|0|1|.|,|_| |/|/s|/h|per|k|s|ms|year|burst |queue | and |log|leaky|aligned|µ|\u{202f}|\
                  99999999999999999999|0.000000000000000000001|000|block |;|e|-|M|1h|month|day |UTC|+|unlimited|:";
    let (pieces, mut rng): (Vec<_>, _) = (pieces.split('|').collect(), Rng::with_seed(2));
    let mut read = 0;
    for _ in 0..150_000 {
        let text: String = (0..rng.usize(1..7))
            .map(|_| pieces[rng.usize(..pieces.len())])
            .collect();
        if let Ok(quota) = text.parse::<Quota>() {
            assert_eq!(quota.to_string().parse().as_ref(), Ok(&quota), "{text:?}");
            read += usize::from(quota.validate().is_ok());
        }
    }
    assert!(read > 50, "only {read} were quotas");
}

#[cfg(feature = "serde")]
#[test]
fn serde_goes_through_the_text() {
    let quota = quota("100 per minute burst 7 and 5/h log");
    let json = serde_json::to_string(&quota).unwrap();
    assert_eq!(json, r#""100/min burst 7 and 5/h log""#);
    assert_eq!(
        serde_json::from_reader::<_, Quota>(json.as_bytes()).unwrap(),
        quota
    );
    let error = serde_json::from_str::<Quota>(r#""10/moon""#).unwrap_err();
    assert!(error.to_string().contains("\"moon\" (column 4)"), "{error}");
}

#[test]
fn limits_that_count_different_things_cannot_be_joined() {
    for text in [
        "100 rpm and 10k tpm",
        "10k tokens/min, 5/s, 100 requests/min",
        "10 req/s and 5MB/s",
        "1M bytes/s; 9 tpd",
    ] {
        let error = text.parse::<Quota>().unwrap_err();
        assert!(error.to_string().contains("`acquire_all`"), "{error}");
    }
    for text in [
        "100 rpm and 5k calls/day",
        "10k tpm and 1M/day",
        "1MB/s and 9G bytes/h",
        "5 tps and 99 rpm",
    ] {
        assert_eq!(quota(text).limits().len(), 2);
    }
}

#[test]
fn a_rate_can_be_a_float() {
    for (rate, text) in [
        (3.125, "25/8s burst 3"),
        (0.1, "1/10s"),
        (1e3, "1000/s"),
        (-0.0, "0/s"),
        (1.0 / 3.0, "1/3s"),
    ] {
        assert_eq!(Quota::from_rate(rate, secs(1)), Ok(quota(text)));
    }
    for rate in [
        f64::NAN,
        f64::INFINITY,
        -1.0,
        1e-12,
        1e-300,
        2e10,
        1e30,
        f64::MAX,
    ] {
        let error = Quota::from_rate(rate, secs(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfRange, "{rate}");
    }
    for period in [Duration::ZERO, Duration::MAX] {
        assert!(Quota::from_rate(0.123_456_789_012_345_6, period).is_err());
    }
}
