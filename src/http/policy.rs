//! A quota in the words that clients are told. Each thread keeps the last few, ready to send.

use std::cell::RefCell;
use std::collections::VecDeque;

use http::HeaderValue;

use crate::account::Standing;
use crate::quota::Limit;

/// The largest integer of a structured field.
pub(super) const MAX_INTEGER: u64 = 999_999_999_999_999;
pub(super) const SECOND: u64 = 1_000_000_000;
const KEPT: usize = 16;

thread_local! {
    static RECENT: RefCell<VecDeque<Policy>> = const { RefCell::new(VecDeque::new()) };
}

pub(super) struct Policy {
    layer: Option<Box<str>>,
    limits: Vec<Limit>,
    /// Each limit's name in quotes. Printable ASCII is escaped alike in JSON and structured fields.
    pub(super) names: Vec<String>,
    /// The value of `RateLimit-Policy`.
    pub(super) field: HeaderValue,
}

impl Policy {
    /// Runs `body` on the policy of the limits in `report`, under a layer's name if it has one.
    #[inline]
    pub(super) fn with<R>(
        layer: Option<&str>,
        report: &[Standing],
        body: impl FnOnce(&Self) -> R,
    ) -> R {
        RECENT.with_borrow_mut(|recent| {
            let limits = || report.iter().map(|standing| &standing.limit);
            let fits = |it: &&Self| it.layer.as_deref() == layer && it.limits.iter().eq(limits());
            if let Some(policy) = recent.iter().find(fits) {
                return body(policy);
            }
            recent.truncate(KEPT - 1);
            recent.push_front(Self::new(layer, limits().copied().collect()));
            body(&recent[0])
        })
    }

    #[cold]
    fn new(layer: Option<&str>, limits: Vec<Limit>) -> Self {
        let name = |limit| match layer {
            Some(layer) if limits.len() == 1 => quoted(layer),
            Some(layer) => quoted(&format!("{layer} {limit}")),
            None => quoted(&format!("{limit}")),
        };
        let names: Vec<_> = limits.iter().map(name).collect();
        let item = |(limit, name): (&Limit, _)| {
            // A window is whole seconds. The count is scaled to it, never to a higher rate.
            let window = limit.period_nanos().div_ceil(SECOND);
            let count = u128::from(limit.count()) * u128::from(window * SECOND);
            let count = (count / limit.period().as_nanos()).min(MAX_INTEGER.into());
            format!("{name};q={count};w={window}")
        };
        let items: Vec<_> = limits.iter().zip(&names).map(item).collect();
        Self {
            layer: layer.map(Box::from),
            field: printable(items.join(", ").as_bytes()),
            limits,
            names,
        }
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

#[inline]
pub(super) fn printable(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("a layer's name is checked, and the rest is our own ASCII")
}
