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
//! ceiling are kept until their successor has spent as much. Where a window or a log is involved, the
//! limits that are set aside stay until all would have been full, since a long window goes on counting
//! what a short one has freed.

use alloc::vec::Vec;

use smallvec::SmallVec;

use super::algorithm::TOKEN;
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
        let old = old.enumerate().map(|(index, (meter, state))| {
            let mut old = Earlier {
                role: Role::SetAside(meter.limit),
                meter: meter.clone(),
                state,
                successor: Some(index),
                until: 0,
                has_missed: false,
            };
            old.has_missed = shows_too_little(&old, &mut earlier, now);
            old
        });
        let mut old: SmallVec<[Earlier; 1]> = old.collect();

        let (mut kept, mut all_full) = (Vec::new(), 0);
        for (index, &from) in self.predecessors.iter().enumerate() {
            let meter = &self.new.meters()[index];
            let mut dropped;
            let old = match from {
                Some(at) => Some(&mut old[at]),
                None => {
                    dropped = nearest_aside(&meter.limit, &earlier);
                    dropped.as_mut()
                }
            };
            let mut state = self.start(index, (old, &mut earlier), &mut kept, now);
            if !self.old.limits().any(|old| old.same_state(&meter.limit)) {
                all_full = all_full.max(meter.full_at(&mut state, now));
            }
            bucket.states.push(state);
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
        keep_together(&mut kept, all_full);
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
        let are_alike = aside.iter().all(|it| it.meter.has_timing_of(meter));
        if !are_alike || !is_covered(old, (meter, &mut state), now) {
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

/// Whether the `old` limit's state leaves out grants from before its time: those that another limit
/// holds back, or those that its burst was too small for.
fn shows_too_little(old: &Earlier, earlier: &mut [Earlier], now: Now) -> bool {
    let most = u128::from(old.meter.limit.burst()) * TOKEN;
    let mut before = earlier
        .iter_mut()
        .filter(|it| it.successor == old.successor);
    before.any(|other| match other.role {
        Role::Source => !old.is(&other.meter.limit),
        Role::SetAside(_) => other.meter.has_timing_of(&old.meter) && other.spent(now) > most,
        Role::Ceiling | Role::Carried => false,
    })
}

/// Whether the `new` limit shows all that the `old` one knows.
fn is_covered(old: &mut Earlier, (new, state): (&Meter, &mut State), now: Now) -> bool {
    old.meter.has_timing_of(new) && old.spent(now) <= new.open(state, now, false, |b| b.spent())
}

fn set_aside(mut old: Earlier, now: Now) -> Earlier {
    old.until = old.full_at(now);
    old
}

/// Keeps the limits that are set aside as long as any of them or any hold, and at least `until` then.
fn keep_together(list: &mut [Earlier], until: u64) {
    let others = list.iter().filter(|it| it.role != Role::Ceiling);
    let until = others.map(|it| it.until).fold(until, u64::max);
    (list.iter_mut().filter(|it| it.limit().is_some())).for_each(|it| it.until = until);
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
