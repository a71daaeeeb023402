use http::{HeaderName, HeaderValue};

use super::*;

/// 2027-01-15T08:00:00Z, a Friday.
const NOW: u64 = 1_800_000_000;

/// Lines of `name: value`.
fn read(lines: &str) -> Advice {
    let header = |line: &str| {
        let (name, value) = line.split_once(": ").unwrap();
        let value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
        (name.parse::<HeaderName>().unwrap(), value)
    };
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(NOW);
    Advice::read(&lines.lines().map(header).collect(), Unit::Cost, now)
}

fn counts(lines: &str) -> Vec<String> {
    let describe = |it: Count| format!("{} {:?} {:?}", it.remaining, it.unit, it.reset);
    read(lines).counts.into_iter().map(describe).collect()
}

#[test]
fn retry_after_is_read_in_each_form() {
    for (lines, milliseconds) in [
        ("retry-after: 120", 120_000),
        ("retry-after: 1.5", 1_500),
        ("retry-after: Fri, 15 Jan 2027 08:00:30 GMT", 30_000),
        ("retry-after: Friday, 15-Jan-27 08:00:30 GMT", 30_000),
        ("retry-after: Fri Jan 15 08:00:30 2027", 30_000),
        ("retry-after: Fri, 15 Jan 2027 07:00:00 GMT", 0),
        ("retry-after: 1\nretry-after-ms: 250", 250),
        ("retry-after: 1\nretry-after-ms: soon", 1_000),
        // The provider's clock is an hour ahead.
        (
            "retry-after: Fri, 15 Jan 2027 09:00:30 GMT\ndate: Fri, 15 Jan 2027 09:00:00 GMT",
            30_000,
        ),
    ] {
        let expected = Some(Duration::from_millis(milliseconds));
        assert_eq!(read(lines).retry_after, expected, "{lines}");
    }
}

#[test]
fn a_reset_is_a_delay_or_a_time() {
    for reset in [
        "x-ratelimit-reset: 90",
        "x-ratelimit-reset: 1800000090",
        "x-ratelimit-reset: 1800000090000",
        "x-ratelimit-reset: 2027-01-15T09:01:30+01:00",
        "x-ratelimit-reset: 1800000005.5\nx-ratelimit-reset-after: 90.000",
    ] {
        let lines = format!("x-ratelimit-remaining: 7.0\n{reset}");
        assert_eq!(counts(&lines), ["7 Cost Some(Full(90s))"], "{reset}");
    }
}

#[test]
fn requests_and_tokens_are_counted_apart() {
    let openai = "x-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 12ms\n\
                  x-ratelimit-remaining-tokens: 149984\nx-ratelimit-reset-tokens: 6m0.5s";
    assert_eq!(
        counts(openai),
        [
            "59 Calls Some(Full(12ms))",
            "149984 Cost Some(Full(360.5s))"
        ]
    );
    let anthropic = "anthropic-ratelimit-requests-remaining: 999\n\
                     anthropic-ratelimit-requests-reset: 2027-01-15T07:59:59Z\n\
                     anthropic-ratelimit-tokens-remaining: 96000\n\
                     anthropic-ratelimit-tokens-reset: 2027-01-15T08:00:04Z";
    assert_eq!(
        counts(anthropic),
        ["999 Calls Some(Full(0ns))", "96000 Cost Some(Full(4s))"]
    );
}

#[test]
fn each_draft_of_the_standard_is_read() {
    let with_policy = "7 Cost Some(More(20s, Some(Policy { quota: 100, window: 60s })))";
    for (lines, expected) in [
        (
            "ratelimit-remaining: 7\nratelimit-reset: 20",
            "7 Cost Some(Full(20s))",
        ),
        (
            "ratelimit: limit=100, remaining=7, reset=20",
            "7 Cost Some(Full(20s))",
        ),
        ("ratelimit: burst;r=7;t=20", "7 Cost Some(More(20s, None))"),
        ("ratelimit: \"a\";r=7;pk=:YQ==:", "7 Cost None"),
        (
            "ratelimit: \"a\";r=7;t=20\nratelimit-policy: \"b\";q=1;w=1, \"a\";q=100;w=60",
            with_policy,
        ),
        (
            "ratelimit: \"a\";a=7;w=20\nratelimit-policy: \"a\";q=100;w=60",
            with_policy,
        ),
        (
            "ratelimit: \"a\";r=7\nratelimit: \"b\";r=0\nratelimit-policy: \"b\";q=9;qu=\"content-bytes\"",
            "7 Cost None",
        ),
    ] {
        assert_eq!(counts(lines), [expected], "{lines}");
    }
}

#[test]
fn what_cannot_be_read_is_left_out() {
    let huge = "9".repeat(400);
    for bad in [
        "", "-1", "-1s", "1e3", "inf", "NaN", "1.2.3", "é", "soon", &huge,
    ] {
        let advice = read(&format!(
            "retry-after: {bad}\nratelimit: a;r={bad}\ndate: {bad}"
        ));
        assert!(
            advice.retry_after.is_none() && advice.counts.is_empty(),
            "{bad}"
        );
        let lines = format!("x-ratelimit-remaining: 1\nx-ratelimit-reset: {bad}");
        assert_eq!(counts(&lines), ["1 Cost None"], "{bad}");
    }
    // Some providers send this for a limit that does not apply.
    assert!(counts("x-ratelimit-remaining-tokens: -1").is_empty());
    let many = |items| format!("ratelimit: {}", vec!["a;r=1"; items].join(","));
    assert_eq!(
        [100, 1_000].map(|items| counts(&many(items)).len()),
        [MAX_COUNTS, 0]
    );
}
