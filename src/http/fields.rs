//! The headers that tell a client how it stands.

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::policy::{MAX_INTEGER, Policy, SECOND};
use super::text::{number, printable, steady_number};
use crate::{LimitStanding, Standing};

/// Which rate-limit headers go on admitted and denied replies. `Retry-After` is sent regardless.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit` and `RateLimit-Policy` of the IETF's drafts 8 to 12, with one item a limit.
    ///
    /// Draft 12 renamed `r` and `t` to `a` and `w`, so an item has both pairs. The first is the
    /// tokens left: 0 during a block, and with a burst perhaps more than `q`. The second is the
    /// seconds until there is one more, or 0 when the limit is full. On a 429 it is never later than
    /// `Retry-After`; a limit that had room leaves it out if it would be.
    ///
    /// A policy's `w` is whole seconds, so `2/250ms` is `q=8;w=1`. Counts stop at 15 digits, as
    /// the format does.
    #[default]
    Standard,
    /// `X-RateLimit-Limit` (the burst), `-Remaining` and `-Reset` (seconds until full), of the
    /// limit with the fewest tokens left.
    Legacy,
    /// Neither.
    None,
}

/// One of the rate-limit headers.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Policy,
    Standing,
    Limit,
    Remaining,
    Reset,
}

/// A [`Field`]'s name as a constant of `$type`, which each version of the `http` crate has.
macro_rules! field_name {
    ($field:expr, $type:ty) => {
        match $field {
            Field::Policy => const { <$type>::from_static("ratelimit-policy") },
            Field::Standing => const { <$type>::from_static("ratelimit") },
            Field::Limit => const { <$type>::from_static("x-ratelimit-limit") },
            Field::Remaining => const { <$type>::from_static("x-ratelimit-remaining") },
            Field::Reset => const { <$type>::from_static("x-ratelimit-reset") },
        }
    };
}
#[cfg(feature = "actix")]
pub(super) use field_name;

/// A response's headers, in any framework's type.
pub(super) trait HeaderSink {
    fn append(&mut self, field: Field, value: Bytes);

    /// Sets a header to a number, and gives the number that it had.
    fn replace(&mut self, field: Field, value: Bytes) -> Option<u64>;
}

impl HeaderSink for HeaderMap {
    #[inline]
    fn append(&mut self, field: Field, value: Bytes) {
        self.append(field_name!(field, HeaderName), printable(value));
    }

    #[inline]
    fn replace(&mut self, field: Field, value: Bytes) -> Option<u64> {
        let before = self.insert(field_name!(field, HeaderName), printable(value))?;
        before.to_str().ok()?.parse().ok()
    }
}

/// What a client is told of one limit.
struct Figures {
    remaining: u64,
    /// Until there are more tokens or, in [`Headers::Legacy`], until the limit is full.
    seconds: u64,
}

#[inline]
fn figures(style: Headers, limit: &LimitStanding, standing: &Standing) -> Figures {
    let span = if style == Headers::Legacy {
        limit.full
    } else {
        limit.next
    };
    // During a block nothing can be taken, whatever the limit holds.
    let (remaining, nanos) = match (standing.blocked, limit.remaining) {
        (0, remaining) => (remaining, span.nanos()),
        (blocked, 1..) if style != Headers::Legacy => (0, blocked),
        (blocked, _) => (0, span.nanos().max(blocked)),
    };
    let seconds = nanos.div_ceil(SECOND);
    Figures { remaining, seconds }
}

/// One request's headers, kept until there is a response to put them on.
#[derive(Clone, Default)]
pub(super) enum Fields {
    #[default]
    None,
    Standard {
        policy: Bytes,
        standing: Bytes,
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
    /// Adds one charge's limits. In place, since moving values just written stalls the processor.
    #[inline]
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
            Headers::Legacy => self.add_legacy(standing),
            _ => {}
        }
    }

    #[inline]
    fn add_standard(&mut self, name: Option<&str>, standing: &Standing, retry: Option<Retry>) {
        Policy::with(name, standing, |worded| {
            let items = standing_field(worded, standing, retry);
            if let Self::Standard { policy, standing } = self {
                let join = |a: &[u8], b: &[u8]| [a, b", ", b].concat().into();
                (*policy, *standing) = (join(policy, &worded.field), join(standing, &items));
                return;
            }
            *self = Self::Standard {
                standing: items,
                policy: worded.field.clone(),
            };
        });
    }

    /// Keeps the limit with the fewest tokens left, and of those the last to be full.
    #[inline]
    fn add_legacy(&mut self, standing: &Standing) {
        for limit in standing {
            let Figures {
                remaining: left,
                seconds: full,
            } = figures(Headers::Legacy, limit, standing);
            if !matches!(*self, Self::Legacy { remaining, reset, .. } if (remaining, full) <= (left, reset))
            {
                *self = Self::Legacy {
                    limit: limit.limit.burst(),
                    remaining: left,
                    reset: full,
                };
            }
        }
    }

    /// An inner gate may have written its own. Lists are added to; of single values the tighter stay.
    #[inline]
    pub(super) fn write(&mut self, headers: &mut impl HeaderSink) {
        if !matches!(self, Self::None) {
            self.write_some(headers);
        }
    }

    #[inline]
    fn write_some(&mut self, headers: &mut impl HeaderSink) {
        match std::mem::take(self) {
            Self::None => {}
            Self::Standard { policy, standing } => {
                headers.append(Field::Policy, policy);
                headers.append(Field::Standing, standing);
            }
            Self::Legacy {
                limit,
                remaining,
                reset,
            } => match headers.replace(Field::Remaining, number(remaining)) {
                Some(inner) if inner <= remaining => {
                    _ = headers.replace(Field::Remaining, number(inner))
                }
                _ => {
                    headers.replace(Field::Limit, steady_number(limit));
                    headers.replace(Field::Reset, number(reset));
                }
            },
        }
    }
}

/// The value of `RateLimit`.
#[inline]
fn standing_field(policy: &mut Policy, standing: &Standing, retry: Option<Retry>) -> Bytes {
    let text = &mut policy.scratch;
    text.0.clear();
    for (name, limit) in policy.names.iter().zip(standing) {
        if !text.0.is_empty() {
            text.push(", ");
        }
        let Figures {
            remaining,
            seconds: next,
        } = figures(Headers::Standard, limit, standing);
        text.push(name);
        // No `t` may be later than `Retry-After`. A limit that had room does without one; for a
        // full queue, room in it is what arrives.
        let next = match retry {
            Some(Retry { cost, seconds }) if next > seconds => {
                (remaining < cost).then_some(seconds)
            }
            _ => Some(next),
        };
        let start = text.0.len();
        text.push(";r=").push_number(remaining.min(MAX_INTEGER));
        let middle = text.0.len();
        if let Some(next) = next {
            text.push(";t=").push_number(next);
        }
        // The same again, under the names of draft 12.
        let length = text.0.len() - start;
        text.0.extend_from_within(start..);
        text.0[start + length + 1] = b'a';
        if next.is_some() {
            text.0[middle + length + 1] = b'w';
        }
    }
    Bytes::copy_from_slice(&text.0)
}
