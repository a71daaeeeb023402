//! The headers that tell a client how it stands.

use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::policy::{MAX_INTEGER, Policy, SECOND, printable};
use crate::account::Standing;
use crate::decision::Span;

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

/// One decision's headers, kept until there is a response to put them on.
pub(super) enum Fields {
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

impl Fields {
    #[inline]
    pub(super) fn new(
        style: Headers,
        layer: Option<&str>,
        report: &[Standing],
        retry: Option<Retry>,
    ) -> Option<Self> {
        match style {
            Headers::Standard if !report.is_empty() => {
                Some(Policy::with(layer, report, |policy| Self::Standard {
                    standing: standing_field(&policy.names, report, retry),
                    policy: policy.field.clone(),
                }))
            }
            Headers::Legacy => {
                let tighter = |a: &&Standing, b: &&Standing| {
                    let longer = || b.full.nanos().cmp(&a.full.nanos());
                    a.remaining.cmp(&b.remaining).then_with(longer)
                };
                report.iter().min_by(tighter).map(|tightest| Self::Legacy {
                    limit: tightest.limit.burst(),
                    remaining: tightest.remaining,
                    reset: seconds(tightest.full),
                })
            }
            _ => None,
        }
    }

    /// An inner layer may have written its own. Lists are added to; of single values the tighter stay.
    #[inline]
    pub(super) fn write(self, headers: &mut HeaderMap) {
        match self {
            Self::Standard { policy, standing } => {
                headers.append(POLICY, policy);
                headers.append(RATELIMIT, standing);
            }
            Self::Legacy {
                limit,
                remaining,
                reset,
            } => {
                if let Some(inner) = headers.insert(X_REMAINING, number(remaining))
                    && (inner.to_str().ok())
                        .is_some_and(|text| text.parse().is_ok_and(|left: u64| left <= remaining))
                {
                    headers.insert(X_REMAINING, inner);
                    return;
                }
                headers.insert(X_LIMIT, number(limit));
                headers.insert(X_RESET, number(reset));
            }
        }
    }
}

/// The value of `RateLimit`.
#[inline]
fn standing_field(names: &[String], report: &[Standing], retry: Option<Retry>) -> HeaderValue {
    let mut text = Text::default();
    for (name, standing) in names.iter().zip(report) {
        text.separate(", ").push(name).push(";r=");
        text.push_number(standing.remaining.min(MAX_INTEGER));
        // No `t` may be later than `Retry-After`. A limit that had room does without one; for a
        // full queue, room in it is what arrives.
        let next = seconds(standing.next);
        let next = match retry {
            Some(Retry { cost, seconds }) if next > seconds => {
                (standing.remaining < cost).then_some(seconds)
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

#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    printable(itoa::Buffer::new().format(value).as_bytes())
}

/// Text put together on the stack, several times faster than by `format!`.
#[derive(Default)]
pub(super) struct Text(pub(super) SmallVec<[u8; 256]>);

impl Text {
    #[inline(always)]
    pub(super) fn push(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    pub(super) fn push_number(&mut self, value: u64) -> &mut Self {
        self.push(itoa::Buffer::new().format(value))
    }

    /// Pushes `separator` unless this is the start.
    #[inline(always)]
    fn separate(&mut self, separator: &str) -> &mut Self {
        if self.0.is_empty() {
            self
        } else {
            self.push(separator)
        }
    }
}
