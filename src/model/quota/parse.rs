//! The grammar of quota text. Ranges are checked later, by [`Quota::validate`].

use alloc::format;
use alloc::string::ToString;
use core::mem::replace;
use core::str::FromStr;

use super::calendar::{self, Zone};
use super::joined::Quota;
use super::limit::{Kind, Limit, MONTHS_NEED_WINDOWS};
use super::number::Number;
use super::period::{DAY, HOUR, MAX_NANOS, MINUTE, SECOND};
use super::scanner::Scanner;
use super::units::{self, Length};
use crate::model::error::Error;

const MAX_TEXT_BYTES: usize = 1_024;

#[rustfmt::skip]
const CALLS: &[&str] = &[
    "r", "req", "reqs", "request", "requests", "call", "calls", "attempt", "attempts",
    "message", "messages", "op", "ops", "query", "queries",
];
const TOKENS: &[&str] = &["token", "tokens"];
const BYTES: &[&str] = &["byte", "bytes"];
const PER: &[&str] = &["/", "per", "every", "each", "a", "an", "in"];
const AND: &[&str] = &["and", "&", "|"];
const SETTINGS: &str = "expected stepped, leaky, fixed, sliding, log, aligned, burst, queue, block, \
                        or `and` before another limit";

impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT_BYTES {
            let valid = format!("1 to {MAX_TEXT_BYTES}");
            let what = "the quota's length in bytes";
            return Err(Error::out_of_range(what, text.len(), valid));
        }
        let (text, mut quota) = (&mut Scanner::new(text), Self::unlimited());
        let mut first_counted = None;
        loop {
            if !text.eat(&["unlimited"]) {
                let (start, counted) = (text.at, counted(*text));
                quota = quota.and(limit(text)?.into());
                if let Some(this) = counted
                    && let first = *first_counted.get_or_insert(this)
                    && first != this
                {
                    let why = format!(
                        "this limit counts {this} and an earlier one {first}, but joined limits are \
                         all charged the same cost; use a limiter for each, and `acquire_all` or \
                         `try_acquire_all`"
                    );
                    return Err(text.error_at(start, &why));
                }
            } else if !ends_limit(text) {
                return Err(text.error("`unlimited` takes no settings"));
            }
            if text.peek().is_empty() {
                return quota.check_size().map(|()| quota);
            }
            if text.eat(AND) {
                text.eat(&["&"]);
            }
        }
    }
}

/// What the limit that starts here counts, if it says. `tps` could be transactions or tokens.
fn counted(mut text: Scanner<'_>) -> Option<&'static str> {
    text.number().ok()?;
    if text.sees(&["kB", "MB", "GB", "TB", "KiB", "MiB", "GiB", "TiB"]) {
        return Some("bytes");
    }
    units::factor(&mut text).ok()?;
    let calls = ["rps", "qps", "rpm", "qpm", "rph", "qph", "rpd", "qpd"];
    match () {
        () if text.sees(CALLS) || text.sees(&calls) => Some("calls"),
        () if text.sees(TOKENS) || text.sees(&["tpm", "tph", "tpd"]) => Some("tokens"),
        () => text.sees(BYTES).then_some("bytes"),
    }
}

fn limit(text: &mut Scanner<'_>) -> Result<Limit, Error> {
    let count_at = text.at;
    let count = units::amount(text, "a count, as in `10/s`")?;
    let (period_at, length) = period(text)?;
    let nanos = match length {
        Length::Nanos(nanos) | Length::Years { nanos, .. } => nanos,
        Length::Months(_) => DAY,
    };
    let too_large = || text.error_at(count_at, "this rate is too large or too fine to hold");
    let mut limit = rate(count, nanos).ok_or_else(too_large)?;

    let burst = settings(text, &mut limit)?;
    let months = match length {
        Length::Months(months) => Some(months),
        Length::Years { months, .. } if limit.aligned => months,
        _ => None,
    };
    if let Some(months) = months {
        let fault = match (calendar::MISSING, limit.aligned) {
            (Some(missing), _) => Some(format!(
                "months differ in length, and {missing}; or write days, as in `30days` or `365days`"
            )),
            (None, false) => Some(MONTHS_NEED_WINDOWS.to_string()),
            (None, true) => None,
        };
        if let Some(why) = fault {
            return Err(text.error_at(period_at, &why));
        }
        limit.set_months(months);
    }
    if count.whole().is_none() {
        if limit.family() != Kind::Bucket {
            let why = "steps and windows need a whole count; lengthen the period instead";
            return Err(text.error_at(count_at, why));
        }
        if limit.kind == Kind::Bucket {
            limit.burst = count.default_burst();
        }
    }
    limit.burst = burst.unwrap_or(limit.burst);
    Ok(limit)
}

/// A fractional count is a whole one over a longer period: 2.5/s is 5/2s. If that period would be
/// too long, as a printed float's is, this is the simplest rate within a nanosecond a token of it.
pub(super) fn rate(count: Number, period: u64) -> Option<Limit> {
    let limit = |count: u128, period: u128| {
        Some(Limit::new(count.try_into().ok()?, period.try_into().ok()?))
    };
    let exact = count.denominator.saturating_mul(period.into());
    if count.whole().is_some() || exact <= MAX_NANOS.into() {
        return limit(count.numerator, exact);
    }
    u64::try_from(count.rounded()).ok()?;
    let each = count.inverse().times(period.into()).ok()?;
    // Whole microseconds are tried first, since Redis needs them.
    let simplified = |grain| each.simplified(grain, MAX_NANOS.into());
    match simplified(1_000).or_else(|| simplified(1)) {
        Some(each) => limit(each.denominator, each.numerator),
        None => limit(count.numerator, exact),
    }
}

/// Reads from after the count to the end of the period, and says where the period starts.
fn period(text: &mut Scanner<'_>) -> Result<(usize, Length), Error> {
    let short_forms = [
        (["rps", "qps", "tps"], SECOND),
        (["rpm", "qpm", "tpm"], MINUTE),
        (["rph", "qph", "tph"], HOUR),
        (["rpd", "qpd", "tpd"], DAY),
    ];
    if let Some((_, nanos)) = short_forms.iter().find(|(names, _)| text.eat(names)) {
        return Ok((text.at, Length::Nanos(*nanos)));
    }
    _ = text.eat(CALLS) || text.eat(TOKENS) || text.eat(BYTES);
    if !text.eat(PER) {
        return Err(text.error("expected `/` or `per` and a period, as in `10/s`"));
    }
    Ok((text.at, units::length(text, "period")?))
}

/// Passes over a comma or semicolon, and says whether the text ends or another limit follows.
fn ends_limit(text: &mut Scanner<'_>) -> bool {
    let is_apart = text.eat(&[",", ";"]) || text.sees_new_line();
    text.sees(&[""])
        || text.sees(AND)
        || is_apart && (text.sees_number() || text.sees(&["unlimited"]))
}

/// Reads the words after the period, in any order, and gives the burst if there is one.
fn settings(text: &mut Scanner<'_>, limit: &mut Limit) -> Result<Option<u64>, Error> {
    let (mut kind, mut burst, mut day, mut zone) = (None, None, None, None);
    while !ends_limit(text) {
        let start = text.at;
        let repeated = if text.eat(&["burst"]) {
            burst.replace(tokens(text)?).is_some()
        } else if text.eat(&["queue"]) {
            let before = limit.queue();
            limit.set_queue(tokens(text)?);
            before.is_some()
        } else if text.eat(&["block"]) {
            let before = limit.block();
            limit.set_block(block(text)?);
            before.is_some()
        } else if text.eat(&["aligned"]) {
            replace(&mut limit.aligned, true)
        } else if text.sees(&["day", "billing", "on"]) {
            day.replace(billing_day(text)?).is_some()
        } else if let Some(named) = kind_name(text) {
            kind.replace(named).is_some()
        } else if limit.aligned && !text.sees_number() && !text.peek_name().is_empty() {
            zone.replace(time_zone(text)?).is_some()
        } else if text.peek_name().contains('/') && text.peek().starts_with(char::is_alphabetic) {
            return Err(text.error("a time zone goes after `aligned`"));
        } else {
            return Err(text.error(SETTINGS));
        };
        if repeated {
            let why = "a limit takes one kind, and each setting once";
            return Err(text.error_at(start, why));
        }
    }
    limit.set_kind(kind.unwrap_or(Kind::Bucket));
    limit.day = day.unwrap_or(limit.day);
    limit.zone = zone.unwrap_or(limit.zone);
    Ok(burst)
}

fn kind_name(text: &mut Scanner<'_>) -> Option<Kind> {
    let names = [
        ("stepped", Kind::Stepped),
        ("leaky", Kind::Leaky),
        ("fixed", Kind::Fixed),
        ("sliding", Kind::Sliding),
        ("log", Kind::Log),
    ];
    let (_, kind) = names.into_iter().find(|(name, _)| text.eat(&[name]))?;
    // The long names: leaky bucket, fixed window, sliding window counter, sliding window log.
    match kind {
        Kind::Leaky | Kind::Stepped => text.eat(&["bucket"]),
        _ => text.eat(&["window"]),
    };
    if kind == Kind::Sliding && !text.eat(&["counter"]) && text.eat(&["log"]) {
        return Some(Kind::Log);
    }
    Some(kind)
}

/// The value after `burst`, `queue` or `day`.
fn tokens(text: &mut Scanner<'_>) -> Result<u64, Error> {
    text.eat(&["=", ":", "of"]);
    let (start, digits) = (text.at, text.peek());
    let mut ahead = *text;
    ahead.advance();
    // In `burst 5,100/h` the comma comes before another limit, and does not mark thousands.
    let number = match digits.split_once(',') {
        Some((_, rest)) if rest.contains(',') && ahead.sees(&["/", "per"]) => {
            return Err(text.error("which comma ends this limit? Write `and` between limits"));
        }
        Some((own, _)) if ahead.sees(&["/", "per"]) => {
            text.skip(own);
            Number::parse(own).map_err(|why| text.error_at(start, why))?
        }
        _ => units::amount(text, "a number of tokens")?,
    };
    let tokens = number.whole().and_then(|tokens| tokens.try_into().ok());
    tokens.ok_or_else(|| text.error_at(start, "expected a whole number below 2^64"))
}

/// The time after `block`, in nanoseconds.
fn block(text: &mut Scanner<'_>) -> Result<u64, Error> {
    text.eat(&["=", ":", "of", "for"]);
    let start = text.at;
    match units::length(text, "block")? {
        Length::Nanos(nanos) | Length::Years { nanos, .. } => Ok(nanos),
        Length::Months(_) => {
            Err(text.error_at(start, "months differ in length; write days, as in `30days`"))
        }
    }
}

/// `day 15`, `billing day 15` or `on the 15th`.
fn billing_day(text: &mut Scanner<'_>) -> Result<u8, Error> {
    for word in ["on", "the", "billing", "day"] {
        text.eat(&[word]);
    }
    let start = text.at;
    let day = tokens(text).ok().and_then(|day| day.try_into().ok());
    text.eat(&["st", "nd", "rd", "th"]);
    day.ok_or_else(|| text.error_at(start, "expected a day of the month, from 1 to 31"))
}

fn time_zone(text: &mut Scanner<'_>) -> Result<Zone, Error> {
    text.eat(&["to", "in"]);
    let name = text.peek_name();
    let zone =
        Zone::named(name).map_err(|error| text.error(&format!("{error}; otherwise {SETTINGS}")))?;
    text.skip(name);
    Ok(zone)
}
