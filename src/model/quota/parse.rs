//! Quota text. This reads the grammar; ranges are checked when a limiter is built.

use std::str::FromStr;
use std::time::Duration;

use super::limit::{DAY, SECOND};
use super::number::{Number, is_thousands_mark};
use super::{Kind, Limit, Quota};
use crate::model::error::{Error, ErrorKind};

const MAX_TEXT_BYTES: usize = 1_024;

const NOUNS: [&str; 9] = [
    "r", "req", "reqs", "request", "requests", "call", "calls", "token", "tokens",
];

impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT_BYTES {
            let valid = format!("1 to {MAX_TEXT_BYTES}");
            let what = "the quota's length in bytes";
            return Err(Error::out_of_range(what, text.len(), valid));
        }
        let mut parser = Parser { text, at: 0 };
        let mut limits = vec![parser.limit()?];
        while parser.eat(&["and", "&"]) {
            limits.push(parser.limit()?);
        }
        let quota = Self { limits };
        quota.check_size().map(|()| quota)
    }
}

struct Parser<'a> {
    text: &'a str,
    /// The byte at which the unread text starts.
    at: usize,
}

impl<'a> Parser<'a> {
    fn limit(&mut self) -> Result<Limit, Error> {
        let count_at = self.at;
        let count = self.amount("a count, as in `10/s`")?;
        let period = self.period()?;

        // A fractional count is a whole one over a longer period: 2.5/s is 5/2s.
        let too_large = || self.error_at(count_at, "this rate is too large or too fine to hold");
        let nanos = period.checked_mul(count.denominator);
        let period = nanos.and_then(duration).ok_or_else(too_large)?;
        let tokens = count.numerator.try_into().map_err(|_| too_large())?;
        let mut limit = Limit::new(tokens, period);

        let burst = self.options(&mut limit)?;
        if count.whole().is_none() {
            if limit.family() != Kind::Bucket {
                let why = "steps and windows need a whole count; lengthen the period instead";
                return Err(self.error_at(count_at, why));
            }
            if limit.kind == Kind::Bucket {
                limit.burst = (count.numerator / count.denominator).max(1) as u64;
            }
        }
        limit.burst = burst.unwrap_or(limit.burst);
        Ok(limit)
    }

    /// Reads from after the count to the end of the period, and gives nanoseconds.
    fn period(&mut self) -> Result<u128, Error> {
        if self.eat(&["rps", "qps", "tps"]) {
            return Ok(SECOND);
        }
        if self.eat(&["rpm", "qpm", "tpm"]) {
            return Ok(60 * SECOND);
        }
        self.eat(&NOUNS);
        if !self.eat(&["/", "per", "every", "each", "a", "an", "in"]) {
            return Err(self.error("expected `/` or `per` and a period, as in `10/s`"));
        }
        let start = self.at;
        let multiple = self.number()?.unwrap_or(Number::ONE);
        let unit = match self.peek().to_lowercase().as_str() {
            "ns" | "nanosecond" | "nanoseconds" => 1,
            "us" | "µs" | "μs" | "microsecond" | "microseconds" => 1_000,
            "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1_000_000,
            "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3_600 * SECOND,
            "d" | "day" | "days" => DAY,
            "w" | "wk" | "week" | "weeks" => 7 * DAY,
            "y" | "yr" | "year" | "years" => 365 * DAY,
            "mo" | "month" | "months" => {
                return Err(self.error("months differ in length; write days, as in `30days`"));
            }
            _ => return Err(self.error("expected a unit: ns, us, ms, s, min, h, day, week, year")),
        };
        self.advance();
        let nanos = multiple.times(unit).and_then(|nanos| {
            let why = "a period must be a whole number of nanoseconds";
            nanos.whole().ok_or(why)
        });
        nanos.map_err(|why| self.error_at(start, why))
    }

    /// Reads the words after the period, in any order, and gives the burst if there is one.
    fn options(&mut self, limit: &mut Limit) -> Result<Option<u64>, Error> {
        let (mut kind, mut burst) = (None, None);
        loop {
            self.eat(&[",", ";"]);
            let start = self.at;
            let repeated = if matches!(&*self.peek().to_lowercase(), "" | "and" | "&") {
                limit.set_kind(kind.unwrap_or(Kind::Bucket));
                return Ok(burst);
            } else if self.eat(&["burst"]) {
                burst.replace(self.setting()?).is_some()
            } else if self.eat(&["queue"]) {
                limit.queue.replace(self.setting()?).is_some()
            } else if self.eat(&["aligned"]) {
                std::mem::replace(&mut limit.aligned, true)
            } else {
                kind.replace(self.kind()?).is_some()
            };
            if repeated {
                let why = "a limit takes one kind, and each setting once";
                return Err(self.error_at(start, why));
            }
        }
    }

    fn kind(&mut self) -> Result<Kind, Error> {
        let names = [
            ("stepped", Kind::Stepped),
            ("leaky", Kind::Leaky),
            ("fixed", Kind::Fixed),
            ("sliding", Kind::Sliding),
            ("log", Kind::Log),
        ];
        let Some((_, kind)) = names.into_iter().find(|(name, _)| self.eat(&[name])) else {
            return Err(self.error(
                "expected stepped, leaky, fixed, sliding, log, aligned, burst, queue, \
                 or `and` before another limit",
            ));
        };
        // The long names: leaky bucket, fixed window, sliding window counter, sliding window log.
        match kind {
            Kind::Leaky | Kind::Stepped => self.eat(&["bucket"]),
            _ => self.eat(&["window"]),
        };
        if kind == Kind::Sliding && !self.eat(&["counter"]) && self.eat(&["log"]) {
            return Ok(Kind::Log);
        }
        Ok(kind)
    }

    /// The value after `burst` or `queue`.
    fn setting(&mut self) -> Result<u64, Error> {
        self.eat(&["=", ":", "of"]);
        let start = self.at;
        let tokens = self.amount("a number of tokens")?.whole();
        let tokens = tokens.and_then(|tokens| tokens.try_into().ok());
        tokens.ok_or_else(|| self.error_at(start, "expected a whole number below 2^64"))
    }

    /// A number of tokens, with `k` for thousands.
    fn amount(&mut self, expected: &str) -> Result<Number, Error> {
        let start = self.at;
        let Some(number) = self.number()? else {
            return Err(self.error(&format!("expected {expected}")));
        };
        let factor = if self.eat(&["k"]) { 1_000 } else { 1 };
        let number = number.times(factor);
        number.map_err(|why| self.error_at(start, why))
    }

    fn number(&mut self) -> Result<Option<Number>, Error> {
        let token = self.peek();
        if !starts_number(token) {
            return Ok(None);
        }
        let number = Number::parse(token).map_err(|why| self.error(why))?;
        self.advance();
        Ok(Some(number))
    }

    /// The next number, word or sign; empty at the end.
    fn peek(&self) -> &'a str {
        token(self.unread(self.at))
    }

    fn advance(&mut self) {
        self.at = self.text.len() - self.unread(self.at).len() + self.peek().len();
    }

    fn eat(&mut self, choices: &[&str]) -> bool {
        let token = self.peek();
        let found = choices.iter().any(|c| c.eq_ignore_ascii_case(token));
        if found {
            self.advance();
        }
        found
    }

    fn unread(&self, from: usize) -> &'a str {
        self.text[from..].trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
    }

    fn error(&self, why: &str) -> Error {
        self.error_at(self.at, why)
    }

    fn error_at(&self, from: usize, why: &str) -> Error {
        let (text, rest) = (self.text, self.unread(from));
        let column = text[..text.len() - rest.len()].chars().count() + 1;
        let place = match token(rest) {
            "" => "at its end".to_owned(),
            token => format!("at {token:?} (column {column})"),
        };
        let message = format!("cannot read the quota {text:?} {place}: {why}");
        Error::new(ErrorKind::Syntax, message)
    }
}

fn starts_number(text: &str) -> bool {
    let digits = text.strip_prefix('.').unwrap_or(text);
    digits.starts_with(|c: char| c.is_ascii_digit())
}

fn token(text: &str) -> &str {
    let end = if starts_number(text) {
        let ends_number = |&(at, c): &(usize, char)| {
            let joins = c == '.' || c == '_' || is_thousands_mark(c);
            let digit_follows = text[at + c.len_utf8()..].starts_with(|c: char| c.is_ascii_digit());
            !(c.is_ascii_digit() || joins && digit_follows)
        };
        text.char_indices().find(ends_number).map(|(at, _)| at)
    } else if text.starts_with(char::is_alphabetic) {
        text.find(|c: char| !c.is_alphabetic())
    } else {
        text.chars().next().map(char::len_utf8)
    };
    &text[..end.unwrap_or(text.len())]
}

fn duration(nanos: u128) -> Option<Duration> {
    let seconds = (nanos / SECOND).try_into().ok()?;
    Some(Duration::new(seconds, (nanos % SECOND) as u32))
}
