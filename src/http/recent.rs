//! The last replies to denials that each thread has made. In a flood nearly all are alike, and a
//! copy costs less than putting one together.

use std::cell::RefCell;

use bytes::Bytes;
use http::Response;

use super::fields::{Headers, figures};
use crate::{Limit, Reason, Standing};

/// A reply's place is its `Retry-After` modulo this, so a minute's worth fit.
const KEPT: u64 = 64;

thread_local! {
    static RECENT: RefCell<Vec<Option<Box<Entry>>>> = const { RefCell::new(Vec::new()) };
}

/// With the policy's name and its limits' figures, all that the usual reply to a denial says.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Summary {
    pub(super) style: Headers,
    pub(super) reason: Reason,
    pub(super) limit_index: usize,
    pub(super) cost: u64,
    pub(super) retry_seconds: Option<u64>,
}

struct Entry {
    summary: Summary,
    name: Option<Box<str>>,
    limits: Vec<(Limit, u64, (u64, u64))>,
    /// Kept only once it has been asked for twice, so that replies which differ are not copied.
    reply: Option<Response<Bytes>>,
}

/// The reply that `make` gives, which must depend only on the other arguments.
#[inline]
pub(super) fn reply(
    summary: Summary,
    name: Option<&str>,
    standing: &Standing,
    make: impl FnOnce() -> Response<Bytes>,
) -> Response<Bytes> {
    let limits = || {
        standing
            .iter()
            .map(|it| (it.limit, it.remaining, figures(summary.style, it, standing)))
    };
    RECENT.with_borrow_mut(|recent| {
        recent.resize_with(KEPT as usize, || None);
        let entry = recent[(summary.retry_seconds.unwrap_or(0) % KEPT) as usize]
            .get_or_insert_with(|| {
                Box::new(Entry {
                    summary,
                    name: None,
                    limits: Vec::new(),
                    reply: None,
                })
            });
        let is_same_name = entry.name.as_deref() == name;
        if is_same_name && entry.summary == summary && entry.limits.iter().copied().eq(limits()) {
            return entry.reply.get_or_insert_with(make).clone();
        }
        if !is_same_name {
            entry.name = name.map(Box::from);
        }
        (entry.summary, entry.reply) = (summary, None);
        entry.limits.clear();
        entry.limits.extend(limits());
        make()
    })
}
