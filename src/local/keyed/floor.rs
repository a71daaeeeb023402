//! What a shard remembers of the keys that it dropped at the cap: a bucket that is no better off
//! than any of them would be. It refills like any other, and new keys start as a copy of it.
//!
//! Each plan has a bucket of its own, up to [`MAX_RULES`]. The keys of any further plans are summed
//! up in a [`Remainder`], so that no number of plans makes a floor large or slow.

use std::borrow::Cow;

use super::remainder::Remainder;
use crate::clock::Timeline;
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::sync::Arc;

const MAX_RULES: usize = 16;

/// It is usually empty.
#[derive(Clone, Default)]
pub(crate) struct Floor {
    rules: Vec<RuleFloor>,
    remainder: Option<Box<Remainder>>,
    /// The worst of all the above, if a key under a plan with no room has needed it since they changed.
    worst: Option<Box<Remainder>>,
}

/// The floor for one rule that a dropped or a new key has had.
#[derive(Clone)]
struct RuleFloor {
    rule: Arc<Rule>,
    bucket: Bucket,
    /// Whether it also stands for the keys that were dropped under other rules, any of which could
    /// come back under this one.
    covers_others: bool,
}

impl Floor {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.remainder.is_none()
    }

    /// Where the floor for `rule` is. It is added if there is room, as there always is for the
    /// limiter's own.
    fn position(&mut self, rule: &Arc<Rule>, now: Now) -> Option<usize> {
        let known = (self.rules.iter()).position(|floor| Arc::ptr_eq(&floor.rule, rule));
        known.or_else(|| {
            (self.rules.len() < MAX_RULES || rule.scope == Scope::Limiter).then(|| {
                self.rules.push(RuleFloor {
                    rule: rule.clone(),
                    bucket: Bucket::full(rule, now),
                    covers_others: false,
                });
                self.rules.len() - 1
            })
        })
    }

    /// Makes it no better off than `bucket`.
    pub(crate) fn lower_to(&mut self, bucket: &mut Bucket, rule: &Arc<Rule>, now: Now) {
        let Some(index) = self.position(rule, now) else {
            return self.lower_remainder(Remainder::of(bucket, rule, now));
        };
        self.rules[index].bucket.lower_to(bucket, rule, now);
        self.uncover();
    }

    pub(crate) fn lower_remainder(&mut self, other: Remainder) {
        let own = self.remainder.get_or_insert_default();
        **own = own.and(other);
        self.uncover();
    }

    fn uncover(&mut self) {
        (self.rules.iter_mut()).for_each(|floor| floor.covers_others = false);
        self.worst = None;
    }

    fn worst(&mut self, now: Now) -> &Remainder {
        self.worst.get_or_insert_with(|| {
            let each =
                (self.rules.iter_mut()).map(|it| Remainder::of(&mut it.bucket, &it.rule, now));
            Box::new(each.fold(
                self.remainder.as_deref().copied().unwrap_or_default(),
                Remainder::and,
            ))
        })
    }

    /// `bucket`, which is under `rule`, made no better off than the floors of all other rules.
    fn cover(&self, mut bucket: Bucket, rule: &Arc<Rule>, now: Now) -> Bucket {
        for other in self.rules.iter().filter(|it| !Arc::ptr_eq(&it.rule, rule)) {
            let mut carried = other.bucket.clone();
            let before = Remainder::of(&mut carried, &other.rule, now);
            Change::new(&other.rule, rule).apply(&mut carried, now);
            // The other rule's own floor goes on remembering what this one cannot.
            carried.flatten(rule, now);
            before.shorten_debts(&mut carried, rule, now);
            bucket.lower_to(&mut carried, rule, now);
        }
        if let Some(remainder) = &self.remainder {
            bucket.lower_to(&mut remainder.bucket(rule, now), rule, now);
        }
        bucket
    }

    /// What a new key under `rule` starts as, unless that is a full bucket. `now` has its wall time.
    /// It is owned if the floor has no room for it, and so it refills only if the key is stored.
    pub(crate) fn start(&mut self, rule: &Arc<Rule>, now: Now) -> Option<Cow<'_, Bucket>> {
        let Some(index) = self.position(rule, now) else {
            let mut bucket = self.worst(now).bucket(rule, now);
            return (!bucket.is_idle(rule, now)).then_some(Cow::Owned(bucket));
        };
        if !std::mem::replace(&mut self.rules[index].covers_others, true) {
            self.rules[index].bucket = self.cover(self.rules[index].bucket.clone(), rule, now);
        }
        let bucket = &mut self.rules[index].bucket;
        (!bucket.is_idle(rule, now)).then_some(Cow::Borrowed(bucket))
    }

    /// Moves to the limiter's `rule`, drops what has refilled, and says whether anything is left.
    pub(crate) fn settle(&mut self, rule: &Arc<Rule>, time: &Timeline, mono: u64) -> bool {
        if self.is_empty() {
            return false;
        }
        let now = time.moment(mono, true);
        let is_outdated = |floor: &mut RuleFloor| {
            floor.rule.scope == Scope::Limiter && !Arc::ptr_eq(&floor.rule, rule)
        };
        for mut old in self.rules.extract_if(.., is_outdated).collect::<Vec<_>>() {
            Change::new(&old.rule, rule).apply(&mut old.bucket, now);
            self.lower_to(&mut old.bucket, rule, now);
        }
        self.remainder.take_if(|it| it.is_over(mono));
        self.worst = None;
        // One that covers the others stays as long as they do, or it would be lowered to them again.
        let is_idle = |floor: &mut RuleFloor| floor.bucket.is_idle(&floor.rule, now);
        let is_over = self.remainder.is_none() && self.rules.iter_mut().all(is_idle);
        (self.rules).retain_mut(|floor| !is_over && (floor.covers_others || !is_idle(floor)));
        !self.is_empty()
    }

    #[cfg(feature = "snapshot")]
    pub(crate) fn buckets(&mut self) -> impl Iterator<Item = (&Arc<Rule>, &mut Bucket)> {
        (self.rules.iter_mut()).map(|floor| (&floor.rule, &mut floor.bucket))
    }

    #[cfg(feature = "snapshot")]
    pub(crate) fn remainder(&self) -> Option<Remainder> {
        self.remainder.as_deref().copied()
    }
}
