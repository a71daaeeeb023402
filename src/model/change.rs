//! Moving a bucket from one quota to another.
//!
//! Over any run of changes, a bucket must get no more than the largest burst and the highest rate
//! among them allow, and no less than the strictest quota would give alone. So:
//!
//! 1. An unchanged limit keeps its state. Any other [takes over](super::carry) what its predecessor
//!    had spent.
//! 2. That can lose something: what was spent beyond a smaller burst, or when it was spent. The old
//!    limit is then set aside, and charged with every grant.
//! 3. If that limit comes back, it resumes its own state.
//! 4. Until then, a raise gives no more than it has left.
//! 5. Where a window or a log is involved, grants also have to fit a [ceiling](super::ceiling).
//!
//! A token bucket that is set aside refills at the highest rate that has followed it. It and a
//! ceiling are kept until their successor has spent as much; any other until it would have been full.

use alloc::vec::Vec;

use smallvec::SmallVec;

use super::bucket::Bucket;
use super::carry::{Carry, adopt};
use super::ceiling::ceiling;
use super::earlier::{Earlier, Role, largest, token_bucket};
use super::meter::{Meter, State};
use super::quota::{Limit, MAX_LIMITS, nearest};
use super::rule::Rule;
use super::time::Now;

/// The most limits that are kept aside for each present one.
const MAX_ASIDE: usize = 16;

pub(crate) struct Change<'a> {
    pub(crate) old: &'a Rule,
    pub(crate) new: &'a Rule,
    /// For each new limit, the old one that it continues.
    predecessors: SmallVec<[Option<usize>; MAX_LIMITS]>,
}

impl<'a> Change<'a> {
    pub(crate) fn new(old: &'a Rule, new: &'a Rule) -> Self {
        let predecessors = new.quota().predecessors(&old.quota());
        Self {
            old,
            new,
            predecessors,
        }
    }

    /// Whether [`Change::apply`] needs the wall clock's time, for a bucket with no earlier limits.
    pub(crate) fn is_aligned(&self) -> bool {
        self.old.is_aligned || self.new.is_aligned
    }

    pub(crate) fn apply(&self, bucket: &mut Bucket, now: Now) {
        bucket.forget_spent_earlier(self.old, now);
        let mut earlier = bucket.take_earlier();
        let old = self.old.meters().iter().zip(bucket.states.drain(..));
        let old = old.enumerate().map(|(index, (meter, state))| Earlier {
            role: Role::SetAside(meter.limit),
            meter: meter.clone(),
            state,
            successor: Some(index),
            until: 0,
            has_missed: false,
        });
        let mut old: SmallVec<[Earlier; 1]> = old.collect();

        let mut kept = Vec::new();
        for (index, &from) in self.predecessors.iter().enumerate() {
            let mut dropped;
            let old = match from {
                Some(at) => Some(&mut old[at]),
                None => {
                    dropped = nearest_aside(&self.new.meters()[index].limit, &earlier);
                    dropped.as_mut()
                }
            };
            (bucket.states).push(self.start(index, (old, &mut earlier), &mut kept, now));
        }

        // A limit that nothing takes over from can still come back.
        let is_dropped = |it: &Earlier| {
            (it.successor.is_none() || !self.predecessors.contains(&it.successor))
                && it.limit().is_some_and(|limit| !self.continues(limit))
        };
        let old = old.into_iter().filter(is_dropped);
        earlier.retain(is_dropped);
        earlier.extend(old.map(|old| set_aside(old, now)));
        earlier.iter_mut().for_each(|it| it.successor = None);
        kept.extend(largest(earlier, MAX_ASIDE));
        bucket.set_earlier(kept);
        bucket.forget_spent_earlier(self.new, now);
    }

    /// The state of the new limit at `index`, which follows `old`. It adds its earlier limits to `kept`.
    fn start(
        &self,
        index: usize,
        (old, earlier): (Option<&mut Earlier>, &mut [Earlier]),
        kept: &mut Vec<Earlier>,
        now: Now,
    ) -> State {
        let (meter, start) = (&self.new.meters()[index], self.new.start);
        let Some(old) = old else {
            return meter.full(now);
        };
        let carry = Carry {
            meter,
            index,
            start,
            now,
        };
        let mut state = carry.first_state(old, earlier, kept);
        kept.extend(ceiling((meter, index), old, earlier, now));
        let before = earlier.iter().filter(|it| it.successor == old.successor);
        let mut aside: Vec<_> = before.filter(|it| it.limit().is_some()).cloned().collect();
        if !is_covered(old, (meter, &mut state), now) {
            aside.push(set_aside(old.clone(), now));
        }
        kept.extend(follow(aside, (meter, index), now));
        state
    }

    /// Whether the new rule has `limit`.
    fn continues(&self, limit: &Limit) -> bool {
        self.new.limits().any(|new| new.same_state(limit))
    }
}

/// What a `new` limit takes over from after `unlimited`, which has no limit to follow.
fn nearest_aside(new: &Limit, earlier: &[Earlier]) -> Option<Earlier> {
    let limits: Vec<_> = earlier.iter().map(|it| it.meter.limit).collect();
    nearest(new, &limits).map(|at| Earlier {
        // None of the others counts as coming before it.
        successor: Some(0),
        ..earlier[at].clone()
    })
}

/// Whether the `new` limit shows all that the `old` one knows.
fn is_covered(old: &mut Earlier, (new, state): (&Meter, &mut State), now: Now) -> bool {
    let spent = old.spent(now);
    spent == 0
        || old.meter.has_timing_of(new) && spent <= new.open(state, now, false, |b| b.spent())
}

fn set_aside(mut old: Earlier, now: Now) -> Earlier {
    old.until = old.full_at(now);
    old
}

/// The limits `aside`, now that the `new` one at `index` follows them.
fn follow(
    mut aside: Vec<Earlier>,
    (new, index): (&Meter, usize),
    now: Now,
) -> impl Iterator<Item = Earlier> {
    aside.retain(|it| !it.is(&new.limit));
    largest(aside, MAX_ASIDE).into_iter().map(move |mut it| {
        if it.meter.is_smooth() {
            let own = it.meter.limit;
            let faster = token_bucket(own.burst(), [&own, &new.limit]);
            (it.state, it.meter) = (adopt(&faster, &it.usage(now), now), faster);
        }
        it.successor = Some(index);
        it
    })
}
