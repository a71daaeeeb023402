//! A quota, checked and compiled. All the buckets under one quota share its rule.

use alloc::boxed::Box;

use super::error::Error;
use super::meter::Meter;
use super::quota::{Limit, Quota};
use super::time::Now;
use crate::sync::Arc;

/// The most words that a bucket takes in a slot. A wider one goes on the heap.
pub(crate) const MAX_WIDTH: usize = 12;

#[derive(Clone, Debug)]
#[repr(C)] // What a decision reads comes first, in one cache line.
pub(crate) struct Rule {
    /// The words that its buckets take, or 0 if they are always on the heap.
    width: u8,
    pub(crate) is_aligned: bool,
    pub(crate) has_log: bool,
    /// Whether a denial can start a block.
    pub(crate) can_block: bool,
    pub(crate) scope: Scope,
    meters: Meters,
    /// The time from which unaligned windows count. It is 0 unless a snapshot was restored.
    pub(crate) start: i64,
    /// Lets whoever compiled it count the rules that are alive.
    pub(crate) tally: Option<Arc<()>>,
}

/// Which keys a rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    /// Those that have no other.
    Limiter,
    /// Those that were given it by `set_key_quota`.
    Key,
    /// Those whose last decision named it.
    Call,
}

/// One limit needs no allocation.
#[derive(Clone, Debug)]
enum Meters {
    One(Meter),
    Other(Box<[Meter]>),
}

impl Rule {
    #[inline]
    pub(crate) fn new(quota: &Quota, scope: Scope, now: Now, start: i64) -> Result<Self, Error> {
        quota.validate()?;
        let meter = |&limit| Meter::new(limit, now, start);
        let mut rule = Self {
            width: 0,
            is_aligned: quota.is_aligned(),
            has_log: false,
            can_block: quota.limits().iter().any(|limit| limit.block().is_some()),
            scope,
            meters: match quota.limits() {
                [limit] => Meters::One(meter(limit)),
                limits => Meters::Other(limits.iter().map(meter).collect()),
            },
            start,
            tally: None,
        };
        rule.has_log = rule.meters().iter().any(Meter::is_log);
        let width: Option<usize> = rule.meters().iter().map(Meter::width).sum();
        // Even `unlimited` takes a word, since a slot has at least one.
        rule.width = width.filter(|&w| w <= MAX_WIDTH).map_or(0, |w| w.max(1)) as u8;
        Ok(rule)
    }

    #[inline(always)]
    pub(crate) fn meters(&self) -> &[Meter] {
        match &self.meters {
            Meters::One(meter) => core::slice::from_ref(meter),
            Meters::Other(meters) => meters,
        }
    }

    /// The meter, if there is just one.
    #[inline(always)]
    pub(crate) fn only(&self) -> Option<&Meter> {
        match &self.meters {
            Meters::One(meter) => Some(meter),
            Meters::Other(_) => None,
        }
    }

    /// The words that a bucket takes in a slot. `None` if it is always on the heap.
    #[inline(always)]
    pub(crate) fn width(&self) -> Option<usize> {
        (self.width > 0).then_some(usize::from(self.width).min(MAX_WIDTH))
    }

    /// Those after the first, or more than any slot has if it is always on the heap.
    #[inline(always)]
    pub(crate) fn further_words(&self) -> usize {
        usize::from(self.width).wrapping_sub(1)
    }

    #[inline(always)]
    pub(crate) fn limits(&self) -> impl ExactSizeIterator<Item = &Limit> {
        self.meters().iter().map(|meter| &meter.limit)
    }

    pub(crate) fn quota(&self) -> Quota {
        Quota::from_limits(self.limits().copied())
    }

    /// Whether this is what `quota` compiles to.
    #[inline(always)]
    pub(crate) fn is_for(&self, quota: &Quota) -> bool {
        match (&self.meters, quota.limits()) {
            (Meters::One(meter), [limit]) => meter.limit == *limit,
            (_, limits) => self.limits().eq(limits),
        }
    }

    /// The same rule, under which no denial starts a block.
    pub(crate) fn without_blocks(&self) -> Self {
        let can_block = false;
        Self {
            can_block,
            ..self.clone()
        }
    }

    /// The largest cost that can ever pass.
    pub(crate) fn max_cost(&self) -> u64 {
        self.limits().map(Limit::max_cost).fold(u64::MAX, u64::min)
    }

    /// The bound on waiting tokens, if any limit gives one.
    pub(crate) fn queue_size(&self) -> Option<u64> {
        self.limits().filter_map(Limit::queue).min()
    }
}
