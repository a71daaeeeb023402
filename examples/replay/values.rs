//! One recorded call, and the times and numbers that it is read from.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

pub const SECOND: u64 = 1_000_000_000;

pub struct Call<'a> {
    /// In nanoseconds since 1970, or since the recording began.
    pub time: u64,
    pub key: &'a [u8],
    pub cost: u64,
    pub line: u64,
}

/// Takes each call of a file in turn, and may refuse it.
pub type Sink<'a> = &'a mut dyn FnMut(Call<'_>) -> Result<(), String>;

/// A date and time, or a number of `unit` nanoseconds. With no unit, the number's size tells it.
pub fn time(text: &str, unit: Option<u64>) -> Result<u64, &'static str> {
    const EXPECTED: &str = "expected a Unix time, or a date such as 2027-03-14T09:26:53Z";
    if text.as_bytes().get(4) == Some(&b'-') {
        // A date alone would put a whole day's calls at midnight.
        return unix_nanos(date(text).filter(|_| text.len() > 10).ok_or(EXPECTED)?);
    }
    if text.contains('/') {
        return unix_nanos(log_date(text.as_bytes()).ok_or(EXPECTED)?);
    }
    if text.contains(['e', 'E']) && text.parse::<f64>().is_ok() {
        return Err("an exponent may have rounded it off; save the column with all its digits");
    }
    let (whole, fraction) = match text
        .split_once('.')
        .or(text.split_once(',').filter(|(whole, _)| whole.len() > 3))
    {
        Some((whole, fraction)) if fraction.bytes().all(|b| b.is_ascii_digit()) => {
            (whole, fraction)
        }
        _ => (text, ""),
    };
    let could_be_thousands = match unit {
        Some(..SECOND) => fraction.len() == 3 && whole.len() <= 3 && whole != "0",
        _ => text.len() <= 7 && text.contains(',') && fraction.is_empty(),
    };
    let whole = whole_number(whole).ok_or(EXPECTED)?;
    if could_be_thousands {
        return Err(
            "its mark could be a decimal point or a thousands separator; remove separators",
        );
    }
    // As seconds, 10^11 is the year 5138; as milliseconds, it is 1973.
    let unit = unit.unwrap_or(match whole {
        ..100_000_000_000 => SECOND,
        100_000_000_000..100_000_000_000_000 => 1_000_000,
        100_000_000_000_000..100_000_000_000_000_000 => 1_000,
        _ => 1,
    });
    let mut place = unit;
    let part = fraction.bytes().map(|digit| {
        place /= 10;
        u64::from(digit - b'0') * place
    });
    let nanos = whole
        .checked_mul(unit)
        .and_then(|nanos| nanos.checked_add(part.sum()));
    nanos.ok_or(OUT_OF_RANGE)
}

const OUT_OF_RANGE: &str = "expected a time from 1970 to 2554";

/// A date with no offset is in UTC.
fn date(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| {
        let civil: DateTime = text.strip_suffix(" UTC").unwrap_or(text).parse().ok()?;
        Offset::UTC.to_timestamp(civil).ok()
    })
}

/// A date as access logs have it, such as `14/Mar/2027:09:26:53 +0000`.
pub fn log_date(text: &[u8]) -> Option<Timestamp> {
    Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()
}

pub fn unix_nanos(time: Timestamp) -> Result<u64, &'static str> {
    time.as_nanosecond().try_into().map_err(|_| OUT_OF_RANGE)
}

/// Also reads `12.0`, `1,200` and `1.2E+03`, as spreadsheets write them. `1.000` is ambiguous, and refused.
pub fn whole_number(text: &str) -> Option<u64> {
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    if text.contains(['e', 'E']) {
        let is_exact = |number: &f64| number.fract() == 0.0 && (0.0..9e15).contains(number);
        return text
            .parse()
            .ok()
            .filter(is_exact)
            .map(|number| number as u64);
    }
    let zeros = [".00", ".0", ",00", ",0"];
    let text = zeros
        .iter()
        .find_map(|zeros| text.strip_suffix(zeros))
        .unwrap_or(text);
    let groups: Vec<_> = text
        .split([',', '_', '\'', '’', ' ', '\u{a0}', '\u{202f}'])
        .collect();
    let in_threes = groups[1..].iter().all(|group| group.len() == 3);
    in_threes.then(|| groups.concat().parse().ok())?
}

pub fn trimmed(field: &[u8]) -> &[u8] {
    match field.is_ascii() {
        true => field.trim_ascii(),
        false => str::from_utf8(field).map_or(field.trim_ascii(), |text| text.trim().as_bytes()),
    }
}

/// The start of a field, quoted for a message.
pub fn quoted(field: &[u8]) -> String {
    let text = String::from_utf8_lossy(&field[..field.len().min(60)]);
    format!("{text:?}{}", if field.len() > 60 { "..." } else { "" })
}
