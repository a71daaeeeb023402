//! What a reply's headers say of the provider's limits. Whatever cannot be read is left out.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use sfv::{Dictionary, Item, List, ListEntry, Parameters, Parser};

/// The counts read from one reply, and kept for one host.
pub(super) const MAX_COUNTS: usize = 16;
const MAX_FIELD_BYTES: usize = 4_096;
/// A reset from here on, about 32 years, is a Unix time. A thousand times as much is one in milliseconds.
const UNIX_TIMES: f64 = 1e9;

#[derive(Debug, PartialEq)]
pub(super) struct Advice {
    pub(super) retry_after: Option<Duration>,
    pub(super) counts: Vec<Count>,
}

/// How one of the provider's limits stood when it counted a call.
#[derive(Debug, PartialEq)]
pub(super) struct Count {
    /// Tells this limit from the host's others.
    pub(super) name: Box<str>,
    pub(super) unit: Unit,
    pub(super) remaining: u64,
    pub(super) reset: Option<Reset>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unit {
    Calls,
    Cost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reset {
    /// The time until the limit is full again.
    Full(Duration),
    /// The time until there is more than `remaining`, as the IETF's field has it.
    More(Duration, Option<Policy>),
}

/// An item of `RateLimit-Policy`: so much in each window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Policy {
    pub(super) quota: u64,
    pub(super) window: Duration,
}

impl Reset {
    pub(super) fn after(self) -> Duration {
        let (Self::Full(after) | Self::More(after, _)) = self;
        after
    }
}

/// Two headers that give one count.
struct Pair {
    remaining: &'static str,
    /// The first that can be read is used.
    resets: &'static [&'static str],
    /// `None` if the names do not say.
    unit: Option<Unit>,
}

const PAIRS: [Pair; 7] = [
    Pair {
        remaining: "x-ratelimit-remaining",
        resets: &["x-ratelimit-reset-after", "x-ratelimit-reset"],
        unit: None,
    },
    Pair {
        remaining: "x-rate-limit-remaining",
        resets: &["x-rate-limit-reset"],
        unit: None,
    },
    // The IETF's drafts up to 6.
    Pair {
        remaining: "ratelimit-remaining",
        resets: &["ratelimit-reset"],
        unit: None,
    },
    Pair {
        remaining: "x-ratelimit-remaining-requests",
        resets: &["x-ratelimit-reset-requests"],
        unit: Some(Unit::Calls),
    },
    Pair {
        remaining: "x-ratelimit-remaining-tokens",
        resets: &["x-ratelimit-reset-tokens"],
        unit: Some(Unit::Cost),
    },
    Pair {
        remaining: "anthropic-ratelimit-requests-remaining",
        resets: &["anthropic-ratelimit-requests-reset"],
        unit: Some(Unit::Calls),
    },
    // Of Anthropic's limits on tokens, this is whichever is the tightest.
    Pair {
        remaining: "anthropic-ratelimit-tokens-remaining",
        resets: &["anthropic-ratelimit-tokens-reset"],
        unit: Some(Unit::Cost),
    },
];

impl Advice {
    /// `usual` is the unit of a count that names none.
    pub(super) fn read(headers: &HeaderMap, usual: Unit, now: SystemTime) -> Self {
        let mut reply = Reply { headers, now };
        // A time in a header is on the provider's clock, which `Date` gives to the second.
        if let Some(date) = reply.text("date").and_then(date) {
            reply.now = now.clamp(date, date + Duration::from_secs(1));
        }
        let in_milliseconds = |text| seconds(number(text)? / 1e3);
        let retry_after = (reply.text("retry-after-ms").and_then(in_milliseconds))
            .or_else(|| reply.delay(reply.text("retry-after")?));
        let pairs = PAIRS.iter().filter_map(|pair| reply.pair(pair, usual));
        let counts = pairs.chain(reply.standard(usual)).take(MAX_COUNTS);
        Self {
            retry_after,
            counts: counts.collect(),
        }
    }
}

struct Reply<'a> {
    headers: &'a HeaderMap,
    now: SystemTime,
}

impl<'a> Reply<'a> {
    fn text(&self, name: &str) -> Option<&'a str> {
        Some(self.headers.get(name)?.to_str().ok()?.trim())
    }

    /// Reads seconds, a Unix time, an HTTP date, an RFC 3339 time, or a duration such as `6m0s`.
    fn delay(&self, text: &str) -> Option<Duration> {
        let time = match number(text) {
            Some(delay) if delay < UNIX_TIMES => return seconds(delay),
            Some(time) => {
                let time = if time < 1e3 * UNIX_TIMES {
                    time
                } else {
                    time / 1e3
                };
                let now = self.now.duration_since(SystemTime::UNIX_EPOCH).ok()?;
                return Some(seconds(time)?.saturating_sub(now));
            }
            None => date(text).or_else(|| text.parse::<jiff::Timestamp>().ok()?.try_into().ok()),
        };
        match time {
            Some(time) => Some(time.duration_since(self.now).unwrap_or_default()),
            None => text.parse::<jiff::SignedDuration>().ok()?.try_into().ok(),
        }
    }

    fn pair(&self, pair: &Pair, usual: Unit) -> Option<Count> {
        let remaining = number(self.text(pair.remaining)?)? as u64;
        let reset = (pair.resets.iter()).find_map(|name| self.delay(self.text(name)?));
        Some(Count {
            name: pair.remaining.into(),
            unit: pair.unit.unwrap_or(usual),
            remaining,
            reset: reset.map(Reset::Full),
        })
    }

    /// A structured field's lines, joined.
    fn field(&self, name: &str) -> String {
        let lines = self.headers.get_all(name).iter();
        let lines: Vec<_> = lines.filter_map(|line| line.to_str().ok()).collect();
        let field = Some(lines.join(", ")).filter(|field| field.len() <= MAX_FIELD_BYTES);
        field.unwrap_or_default()
    }

    /// The counts in `RateLimit`: a list since draft 8, and a dictionary in draft 7.
    fn standard(&self, unit: Unit) -> Vec<Count> {
        let field = self.field("ratelimit");
        let Ok(list) = Parser::new(&field).parse::<List>() else {
            return Vec::from_iter(draft_7(&field, unit));
        };
        let policies = Parser::new(&self.field("ratelimit-policy")).parse::<List>();
        let policies = policies.unwrap_or_default();
        let count = |item: &Item| {
            let policy = items(&policies).find(|policy| policy.bare_item == item.bare_item);
            let policy = policy.map(|policy| &policy.params);
            // Bytes and concurrent requests are not what the caller pays in.
            let named_unit = policy.and_then(|policy| name(policy.get("qu")?));
            if named_unit.is_some_and(|unit| !unit.starts_with("request")) {
                return None;
            }
            let policy = policy.and_then(|policy| {
                let window = Duration::from_secs(integer(policy, &["w"])?);
                let quota = integer(policy, &["q"])?;
                Some(Policy { quota, window })
            });
            let more = integer(&item.params, &["w", "t"]).map(Duration::from_secs);
            Some(Count {
                name: name(&item.bare_item)?.into(),
                unit,
                remaining: integer(&item.params, &["a", "r"])?,
                reset: more.map(|after| Reset::More(after, policy)),
            })
        };
        items(&list).filter_map(count).collect()
    }
}

fn draft_7(field: &str, unit: Unit) -> Option<Count> {
    let members = Parser::new(field).parse::<Dictionary>().ok()?;
    let member = |name: &str| match members.get(name)? {
        ListEntry::Item(item) => u64::try_from(item.bare_item.as_integer()?).ok(),
        ListEntry::InnerList(_) => None,
    };
    Some(Count {
        name: "ratelimit".into(),
        unit,
        remaining: member("remaining")?,
        reset: member("reset").map(Duration::from_secs).map(Reset::Full),
    })
}

fn items(list: &List) -> impl Iterator<Item = &Item> {
    list.iter().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    })
}

fn name(item: &sfv::BareItem) -> Option<&str> {
    let string = item.as_string().map(|text| text.as_str());
    string.or_else(|| Some(item.as_token()?.as_str()))
}

/// The first of these parameters that is there, if it is an integer and not negative.
fn integer(parameters: &Parameters, keys: &[&str]) -> Option<u64> {
    let value = keys.iter().find_map(|&key| parameters.get(key))?;
    value.as_integer()?.try_into().ok()
}

/// Digits, perhaps with a fraction. `f64` alone would also take a sign, an exponent and `inf`.
fn number(text: &str) -> Option<f64> {
    let is_plain = text.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    text.parse().ok().filter(|_| is_plain)
}

fn seconds(number: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(number).ok()
}

fn date(text: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text).ok()
}

#[cfg(test)]
mod tests;
