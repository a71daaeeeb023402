//! A quota in the words that clients are told. Each thread keeps the last few, ready to send.

use std::cell::RefCell;

use http::HeaderValue;

use super::text::{Text, printable};
use crate::account::Standing;
use crate::model::quota::Limit;

/// The largest integer of a structured field.
pub(super) const MAX_INTEGER: u64 = 999_999_999_999_999;
pub(super) const SECOND: u64 = 1_000_000_000;
const KEPT: usize = 16;

thread_local! {
    static RECENT: RefCell<Vec<Policy>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Policy {
    layer: Option<Box<str>>,
    limits: Vec<Limit>,
    /// Each limit's name in quotes. Printable ASCII is escaped alike in JSON and structured fields.
    pub(super) names: Vec<String>,
    /// The value of `RateLimit-Policy`.
    pub(super) field: HeaderValue,
    /// Room in which to put a header together.
    pub(super) scratch: Text,
}

impl Policy {
    /// Runs `body` on the policy of the limits in `report`, under a layer's name if it has one.
    #[inline]
    pub(super) fn with<R>(
        layer: Option<&str>,
        report: &[Standing],
        body: impl FnOnce(&mut Self) -> R,
    ) -> R {
        RECENT.with_borrow_mut(|recent| {
            let limits = || report.iter().map(|standing| &standing.limit);
            let fits = |it: &Self| it.layer.as_deref() == layer && it.limits.iter().eq(limits());
            let index = recent.iter().position(fits).unwrap_or_else(|| {
                recent.truncate(KEPT - 1);
                recent.insert(0, Self::new(layer, limits().copied().collect()));
                0
            });
            body(&mut recent[index])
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
            scratch: Text(Vec::new()),
            limits,
            names,
        }
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
