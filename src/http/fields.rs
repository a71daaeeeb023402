//! The headers that tell a client how it stands.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::policy::{MAX_INTEGER, Policy, SECOND};
use super::text::{number, printable};
use crate::account::Standing;
use crate::model::decision::Span;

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

impl Fields {
    /// In place, since moving header values just written stalls the processor.
    #[inline]
    pub(super) fn fill(
        &mut self,
        style: Headers,
        layer: Option<&str>,
        report: &[Standing],
        retry: Option<Retry>,
    ) {
        match style {
            Headers::Standard if !report.is_empty() => Policy::with(layer, report, |policy| {
                *self = Self::Standard {
                    standing: standing_field(policy, report, retry),
                    policy: policy.field.clone(),
                };
            }),
            Headers::Legacy => {
                let tighter = |a: &&Standing, b: &&Standing| {
                    let longer = || b.full.nanos().cmp(&a.full.nanos());
                    a.remaining.cmp(&b.remaining).then_with(longer)
                };
                if let Some(tightest) = report.iter().min_by(tighter) {
                    *self = Self::Legacy {
                        limit: tightest.limit.burst(),
                        remaining: tightest.remaining,
                        reset: seconds(tightest.full),
                    };
                }
            }
            _ => {}
        }
    }

    /// An inner layer may have written its own. Lists are added to; of single values the tighter stay.
    #[inline]
    pub(super) fn write(&mut self, headers: &mut HeaderMap) {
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
fn standing_field(policy: &mut Policy, report: &[Standing], retry: Option<Retry>) -> HeaderValue {
    let text = &mut policy.scratch;
    text.0.clear();
    for (name, standing) in policy.names.iter().zip(report) {
        if !text.0.is_empty() {
            text.push(", ");
        }
        text.push(name).push(";r=");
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
