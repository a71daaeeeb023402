//! What a shard remembers of the keys that it dropped at the cap: a bucket that is no better off
//! than any of them would be. It refills like any other, and new keys start as a copy of it.

use crate::clock::Timeline;
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::sync::Arc;

/// One bucket for each rule that a dropped or a new key has had. It is usually empty.
#[derive(Clone, Default)]
pub(crate) struct Floor(Vec<RuleFloor>);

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
        self.0.is_empty()
    }

    fn position(&mut self, rule: &Arc<Rule>, now: Now) -> usize {
        let known = self
            .0
            .iter()
            .position(|floor| Arc::ptr_eq(&floor.rule, rule));
        known.unwrap_or_else(|| {
            self.0.push(RuleFloor {
                rule: rule.clone(),
                bucket: Bucket::full(rule, now),
                covers_others: false,
            });
            self.0.len() - 1
        })
    }

    /// Makes it no better off than `bucket`.
    pub(crate) fn lower_to(&mut self, bucket: &mut Bucket, rule: &Arc<Rule>, now: Now) {
        let index = self.position(rule, now);
        self.0[index].bucket.lower_to(bucket, rule, now);
        self.0
            .iter_mut()
            .for_each(|floor| floor.covers_others = false);
    }

    /// What a new key under `rule` starts as, unless that is a full bucket. `now` has its wall time.
    pub(crate) fn start(&mut self, rule: &Arc<Rule>, now: Now) -> Option<&Bucket> {
        let index = self.position(rule, now);
        if !std::mem::replace(&mut self.0[index].covers_others, true) {
            for other in (0..self.0.len()).filter(|&other| other != index) {
                let mut carried = self.0[other].bucket.clone();
                Change::new(&self.0[other].rule, rule).apply(&mut carried, now);
                // The other rule's own floor goes on remembering what this one cannot.
                carried.flatten(rule, now);
                self.0[index].bucket.lower_to(&mut carried, rule, now);
            }
        }
        let bucket = &mut self.0[index].bucket;
        (!bucket.is_idle(rule, now)).then_some(bucket)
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
        for mut old in self.0.extract_if(.., is_outdated).collect::<Vec<_>>() {
            Change::new(&old.rule, rule).apply(&mut old.bucket, now);
            self.lower_to(&mut old.bucket, rule, now);
        }
        self.0
            .retain_mut(|floor| !floor.bucket.is_idle(&floor.rule, now));
        !self.is_empty()
    }

    #[cfg(feature = "snapshot")]
    pub(crate) fn buckets(&mut self) -> impl Iterator<Item = (&Arc<Rule>, &mut Bucket)> {
        self.0
            .iter_mut()
            .map(|floor| (&floor.rule, &mut floor.bucket))
    }
}
