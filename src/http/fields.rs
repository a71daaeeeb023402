//! The headers that tell a client how it stands.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::policy::{MAX_INTEGER, Policy, SECOND};
use super::text::{number, printable};
use crate::model::decision::Span;
use crate::{LimitStanding, Standing};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Which rate-limit headers go on admitted and denied replies. `Retry-After` is sent regardless.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit` and `RateLimit-Policy`, of the IETF's draft 10, with one item a limit.
    #[default]
    Standard,
    /// `X-RateLimit-Limit` (the burst), `-Remaining` and `-Reset` (seconds until full), of the
    /// limit with the fewest tokens left.
    Legacy,
    /// Neither.
    None,
}

/// One request's headers, kept until there is a response to put them on.
#[derive(Default)]
pub(super) enum Fields {
    #[default]
    None,
    Standard {
        policy: HeaderValue,
        standing: HeaderValue,
    },
    Legacy {
        limit: u64,
        remaining: u64,
        reset: u64,
    },
}

/// A denial's cost, and the seconds of its `Retry-After`.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub(super) cost: u64,
    pub(super) seconds: u64,
}

/// A response's headers, in any framework's type.
pub(super) trait HeaderSink {
    fn append(&mut self, name: HeaderName, value: HeaderValue);

    /// Sets a header to a number, and gives the number that it had.
    fn replace(&mut self, name: HeaderName, value: u64) -> Option<u64>;
}

impl HeaderSink for HeaderMap {
    #[inline(always)]
    fn append(&mut self, name: HeaderName, value: HeaderValue) {
        self.append(name, value);
    }

    #[inline(always)]
    fn replace(&mut self, name: HeaderName, value: u64) -> Option<u64> {
        self.insert(name, number(value))?
            .to_str()
            .ok()?
            .parse()
            .ok()
    }
}

impl Fields {
    /// Adds one charge's limits. In place, since moving header values just written stalls the processor.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        style: Headers,
        name: Option<&str>,
        standing: &Standing,
        retry: Option<Retry>,
    ) {
        match style {
            Headers::Standard if !standing.limits.is_empty() => {
                self.add_standard(name, standing, retry)
            }
            Headers::Legacy => standing
                .iter()
                .for_each(|limit| self.add_legacy(limit, standing)),
            _ => {}
        }
    }

    #[inline]
    fn add_standard(&mut self, name: Option<&str>, standing: &Standing, retry: Option<Retry>) {
        Policy::with(name, standing, |words| {
            let items = standing_field(words, standing, retry);
            if let Self::Standard { policy, standing } = self {
                let join = |a: &HeaderValue, b: &HeaderValue| {
                    printable(&[a.as_bytes(), b", ", b.as_bytes()].concat())
                };
                (*policy, *standing) = (join(policy, &words.field), join(standing, &items));
                return;
            }
            *self = Self::Standard {
                standing: items,
                policy: words.field.clone(),
            };
        });
    }

    /// Keeps the limit with the fewest tokens left, and of those the last to be full.
    #[inline]
    fn add_legacy(&mut self, limit: &LimitStanding, standing: &Standing) {
        let (left, full) = match standing.blocked {
            0 => (limit.remaining, seconds(limit.full)),
            nanos => (0, seconds(limit.full).max(nanos.div_ceil(SECOND))),
        };
        if !matches!(*self, Self::Legacy { remaining, reset, .. } if (remaining, full) <= (left, reset))
        {
            *self = Self::Legacy {
                limit: limit.limit.burst(),
                remaining: left,
                reset: full,
            };
        }
    }

    /// An inner gate may have written its own. Lists are added to; of single values the tighter stay.
    #[inline]
    pub(super) fn write(&mut self, headers: &mut impl HeaderSink) {
        match std::mem::take(self) {
            Self::None => {}
            Self::Standard { policy, standing } => {
                headers.append(POLICY, policy);
                headers.append(RATELIMIT, standing);
            }
            Self::Legacy {
                limit,
                remaining,
                reset,
            } => match headers.replace(X_REMAINING, remaining) {
                Some(inner) if inner <= remaining => _ = headers.replace(X_REMAINING, inner),
                _ => {
                    headers.replace(X_LIMIT, limit);
                    headers.replace(X_RESET, reset);
                }
            },
        }
    }
}

/// The value of `RateLimit`.
#[inline]
fn standing_field(policy: &mut Policy, standing: &Standing, retry: Option<Retry>) -> HeaderValue {
    let text = &mut policy.scratch;
    text.0.clear();
    for (name, limit) in policy.names.iter().zip(standing) {
        if !text.0.is_empty() {
            text.push(", ");
        }
        // During a block nothing can be taken, whatever the limit holds.
        let (remaining, next) = match (standing.blocked, limit.remaining) {
            (0, remaining) => (remaining, seconds(limit.next)),
            (nanos, 0) => (0, seconds(limit.next).max(nanos.div_ceil(SECOND))),
            (nanos, _) => (0, nanos.div_ceil(SECOND)),
        };
        text.push(name)
            .push(";r=")
            .push_number(remaining.min(MAX_INTEGER));
        // No `t` may be later than `Retry-After`. A limit that had room does without one; for a
        // full queue, room in it is what arrives.
        let next = match retry {
            Some(Retry { cost, seconds }) if next > seconds => {
                (remaining < cost).then_some(seconds)
            }
            _ => Some(next),
        };
        if let Some(next) = next {
            text.push(";t=").push_number(next);
        }
    }
    printable(&text.0)
}

#[inline]
fn seconds(span: Span) -> u64 {
    span.nanos().div_ceil(SECOND)
}
