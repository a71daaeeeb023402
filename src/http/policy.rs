//! A quota in the words that clients are told. Each thread keeps the recent ones, ready to send.

use std::cell::RefCell;

use bytes::Bytes;

use super::text::Text;
use crate::{Limit, LimitStanding, Standing};

/// The largest integer of a structured field.
pub(super) const MAX_INTEGER: u64 = 999_999_999_999_999;
pub(super) const SECOND: u64 = 1_000_000_000;
/// A policy is kept in one of this many sets, each of which holds the last [`KEPT`].
const SETS: usize = 64;
const KEPT: usize = 4;

thread_local! {
    static RECENT: RefCell<[Vec<Policy>; SETS]> = const { RefCell::new([const { Vec::new() }; SETS]) };
}

pub(super) struct Policy {
    name: Option<Box<str>>,
    limits: Vec<Limit>,
    /// Each limit's name in quotes. Printable ASCII is escaped alike in JSON and structured fields.
    pub(super) names: Vec<String>,
    /// The value of `RateLimit-Policy`.
    pub(super) field: Bytes,
    /// Room in which to put a header together.
    pub(super) scratch: Text,
}

impl Policy {
    /// Runs `body` on the policy of the limits in `standing`, under its name if it has one.
    #[inline]
    pub(super) fn with<R>(
        name: Option<&str>,
        standing: &Standing,
        body: impl FnOnce(&mut Self) -> R,
    ) -> R {
        RECENT.with_borrow_mut(|sets| {
            let recent = &mut sets[set_of(name, standing)];
            let limits = || standing.iter().map(|it| it.limit());
            let fits = |it: &Self| it.name.as_deref() == name && it.limits.iter().eq(limits());
            let index = recent.iter().position(fits).unwrap_or_else(|| {
                recent.truncate(KEPT - 1);
                recent.insert(0, Self::new(name, limits().copied().collect()));
                0
            });
            body(&mut recent[index])
        })
    }

    #[cold]
    fn new(name: Option<&str>, limits: Vec<Limit>) -> Self {
        let item_name = |limit| match name {
            Some(name) if limits.len() == 1 => quoted(name),
            Some(name) => quoted(&format!("{name} {limit}")),
            None => quoted(&format!("{limit}")),
        };
        let names: Vec<_> = limits.iter().map(item_name).collect();
        let item = |(limit, name): (&Limit, _)| {
            // A window is whole seconds. The count is scaled to it, never to a higher rate.
            let period = limit.period().as_nanos().max(1);
            let window = period.div_ceil(SECOND.into());
            let count = u128::from(limit.count()).saturating_mul(window * u128::from(SECOND));
            let count = (count / period).min(MAX_INTEGER.into());
            format!("{name};q={count};w={window}")
        };
        let items: Vec<_> = limits.iter().zip(&names).map(item).collect();
        Self {
            name: name.map(Box::from),
            field: items.join(", ").into(),
            scratch: Text(Vec::new()),
            limits,
            names,
        }
    }
}

/// Any spread will do: policies that meet in one set are only worded again more often.
#[inline]
fn set_of(name: Option<&str>, standing: &Standing) -> usize {
    let mix = |hash: u64, value: u64| (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let name = name
        .unwrap_or_default()
        .bytes()
        .fold(0, |sum, byte| sum + u64::from(byte));
    let limits = standing.iter().map(LimitStanding::limit);
    let hash = limits.fold(name, |hash, it| mix(mix(hash, it.count()), it.burst()));
    (hash >> (u64::BITS - SETS.ilog2())) as usize
}

/// A byte that is not printable ASCII is written as in a URL.
fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}
