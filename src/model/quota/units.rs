//! The quantities in quota text: amounts of tokens and lengths of time, with their units.

use alloc::format;

use super::number::{Number, TOO_LARGE};
use super::period::{self, DAY, HOUR, MINUTE, Period, SECOND, WEEK};
use super::scanner::Scanner;
use crate::model::error::Error;

/// A length of time as it was written.
#[derive(Clone, Copy)]
pub(super) enum Length {
    Nanos(u64),
    /// Years of 365 days, unless the limit turns out to be aligned.
    Years {
        nanos: u64,
        months: Option<u8>,
    },
    Months(u8),
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Nanos(u64),
    Months(u8),
}

const YEAR: u64 = 365 * DAY;

/// A number of tokens, with a multiplier such as `k` or `MiB`.
pub(super) fn amount(text: &mut Scanner<'_>, expected: &str) -> Result<Number, Error> {
    let start = text.at;
    let Some(number) = text.number()? else {
        return Err(text.error(&format!("expected {expected}")));
    };
    let number = number.times(factor(text)?.into());
    number.map_err(|why| text.error_at(start, why))
}

/// Reads a multiplier, or gives 1.
pub(super) fn factor(text: &mut Scanner<'_>) -> Result<u64, Error> {
    let factor = multiplier(text.peek()).map_err(|why| text.error(why))?;
    Ok(factor.inspect(|_| text.advance()).unwrap_or(1))
}

fn multiplier(word: &str) -> Result<Option<u64>, &'static str> {
    const BITS: &str = "bits or bytes? Write bytes, as in `10MB`, or a plain number, as in `10M`";
    Ok(Some(match &*word.to_lowercase() {
        "m" if word == "m" => return Err("write `M` for a million; `m` could be a thousandth"),
        "b" => return Err("bytes or a billion? Write `bytes` or `G`"),
        "kb" | "mb" | "gb" | "tb" if word.ends_with('b') => return Err(BITS),
        "kbit" | "mbit" | "gbit" | "bps" | "kbps" | "mbps" | "gbps" => return Err(BITS),
        "k" | "kb" | "thousand" => 1_000,
        "m" | "mb" | "million" => 1_000_000,
        "g" | "gb" | "bn" | "billion" => 1_000_000_000,
        "t" if word == "t" => return Ok(None),
        "t" | "tb" | "trillion" => 1_000_000_000_000,
        "ki" | "kib" => 1 << 10,
        "mi" | "mib" => 1 << 20,
        "gi" | "gib" => 1 << 30,
        "ti" | "tib" => 1 << 40,
        _ => return Ok(None),
    }))
}

/// A length of time: a unit, a number of them, or a sum in falling units such as `1h30m`.
pub(super) fn length(text: &mut Scanner<'_>, what: &str) -> Result<Length, Error> {
    let start = text.at;
    let multiple = text.number()?;
    if text.peek() == "M" {
        return Err(text.error("minute or month? Write `min` or `month`"));
    }
    let Some(first) = unit(text.peek()) else {
        return Err(text.error("expected a unit: ns, us, ms, s, min, h, day, week, month, year"));
    };
    text.advance();
    let is_counted = multiple.is_some();
    let multiple = multiple.unwrap_or(Number::ONE);
    let months = |each: u8| u8::try_from(multiple.times(each.into()).ok()?.whole()?).ok();
    let mut last = match first {
        Unit::Nanos(size) => size,
        Unit::Months(each) => {
            let months = months(each).filter(|&months| months > 0);
            let why = "expected a whole number of months, from 1 to 120";
            return Ok(Length::Months(
                months.ok_or_else(|| text.error_at(start, why))?,
            ));
        }
    };

    let mut sum = nanos(multiple, last).map_err(|why| text.error_at(start, why))?;
    while let Some((multiple, size)) = is_counted.then(|| smaller_part(text, last)).flatten() {
        let part = nanos(multiple, size).and_then(|part| sum.checked_add(part).ok_or(TOO_LARGE));
        (sum, last) = (part.map_err(|why| text.error_at(start, why))?, size);
    }
    let too_long = |_| Error::out_of_range(format!("the {what}"), Period(sum), period::RANGE);
    let nanos = sum.try_into().map_err(too_long)?;
    Ok(match last {
        YEAR => Length::Years {
            nanos,
            months: months(12),
        },
        _ => Length::Nanos(nanos),
    })
}

/// Reads a number and a unit below `than`, if they come next on this line.
fn smaller_part(text: &mut Scanner<'_>, than: u64) -> Option<(Number, u64)> {
    let mut ahead = *text;
    let multiple = ahead.number().ok()??;
    // `M` is minutes only where months could not stand.
    let is_ambiguous = ahead.peek() == "M" && than == YEAR;
    match unit(ahead.peek())? {
        Unit::Nanos(size) if size < than && !is_ambiguous && !text.sees_new_line() => {
            ahead.advance();
            *text = ahead;
            Some((multiple, size))
        }
        _ => None,
    }
}

/// Digits past the nanosecond, as a printed float has, are rounded off a microsecond or more.
fn nanos(multiple: Number, unit: u64) -> Result<u128, &'static str> {
    let nanos = multiple.times(unit.into())?;
    let rounded = Some(nanos.rounded()).filter(|&nanos| nanos >= 1_000);
    let why = "a time this short must be a whole number of nanoseconds";
    nanos.whole().or(rounded).ok_or(why)
}

fn unit(word: &str) -> Option<Unit> {
    Some(Unit::Nanos(match &*word.to_lowercase() {
        "ns" | "nanosecond" | "nanoseconds" => 1,
        "us" | "µs" | "μs" | "microsecond" | "microseconds" => 1_000,
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
        "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
        "d" | "day" | "days" => DAY,
        "w" | "wk" | "wks" | "week" | "weeks" => WEEK,
        "y" | "yr" | "yrs" | "year" | "years" => YEAR,
        "mo" | "mos" | "month" | "months" => return Some(Unit::Months(1)),
        "quarter" | "quarters" => return Some(Unit::Months(3)),
        _ => return None,
    }))
}
