//! Moving a bucket from one quota to another.
//!
//! Over any run of changes, a bucket must get no more than the largest burst and the highest rate
//! among them allow, and no less than the strictest quota would give alone. So:
//!
//! 1. An unchanged limit keeps its state. Any other takes over what its predecessor had spent, and
//!    starts at `max(0, burst - spent) - debt`.
//! 2. That can lose something: what was spent beyond a smaller burst, or when it was spent. The old
//!    limit is then kept aside as an [`Earlier`] one.
//! 3. If that limit comes back, it resumes its own state.
//! 4. Until then, it caps what a raise gives: no limit gets more than the earlier one has left.
//! 5. Windows gain their tokens in lumps, so limits that take turns could add their rates up. Where
//!    one is involved, the bucket also gets an envelope: a token bucket with the largest burst and
//!    the highest rate of the run, which every grant has to fit.
//!
//! An earlier token bucket refills at the highest rate that has followed it. It and an envelope are
//! kept until their successor has spent as much; any other limit until it would have been full.

use alloc::vec::Vec;

use smallvec::SmallVec;

use super::algorithm::{Dates, TOKEN, Usage};
use super::bucket::{Bucket, States};
use super::earlier::{Earlier, lead, token_bucket};
use super::meter::{Meter, State};
use super::quota::{Limit, MAX_LIMITS};
use super::rule::Rule;
use super::time::Now;

/// The most earlier limits that a bucket keeps. Past it, those in the middle of the run go.
const MAX_EARLIER: usize = 16;

pub(crate) struct Change<'a> {
    pub(crate) old: &'a Rule,
    pub(crate) new: &'a Rule,
    /// For each new limit, the old one that it continues.
    predecessors: SmallVec<[Option<usize>; MAX_LIMITS]>,
}

/// A state for `meter` that takes over `usage`.
pub(crate) fn adopt(meter: &Meter, usage: &Usage, now: Now) -> State {
    let mut state = meter.full(now);
    meter.open(&mut state, now, true, |balance| balance.adopt(usage));
    state
}

/// Whether what one has spent comes back at the same times under the other, rates apart.
fn has_same_timing(old: &Meter, new: &Meter) -> bool {
    let (a, b) = (&old.limit, &new.limit);
    let windows = |limit: &Limit| {
        (
            limit.family(),
            limit.period(),
            limit.is_aligned(),
            limit.calendar(),
        )
    };
    old.is_smooth() && new.is_smooth() || windows(a) == windows(b)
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
        let (usages, mut earlier) = (bucket.usages(self.old, now), bucket.take_earlier());
        let limits = self.new.meters().iter().zip(&self.predecessors);
        let states =
            limits.map(|(meter, &from)| self.carry(meter, from, &usages, &mut earlier, now));
        let mut states: States = states.collect();

        let envelope = |index| self.envelope(index, &mut bucket.states, &mut earlier, now);
        let envelopes: Vec<_> = (0..states.len()).filter_map(envelope).collect();

        earlier.retain(|earlier| earlier.limit.is_some_and(|limit| !self.continues(&limit)));
        for earlier in &mut earlier {
            earlier.successor = earlier.successor.and_then(|old| self.successor(old));
        }
        for (index, state) in bucket.states.drain(..).enumerate() {
            earlier.extend(self.keep_aside(index, state, &mut states, now));
        }
        for earlier in &mut earlier {
            if let Some(index) = earlier.successor.filter(|_| earlier.meter.is_smooth()) {
                let own = earlier.meter.limit;
                let faster = token_bucket(own.burst(), [&own, &self.new.meters()[index].limit]);
                earlier.state = adopt(&faster, &earlier.usage(now), now);
                earlier.meter = faster;
            }
        }
        while earlier.len() > MAX_EARLIER {
            earlier.remove(1);
        }
        earlier.extend(envelopes);
        bucket.states = states;
        bucket.set_earlier(earlier);
        bucket.forget_spent_earlier(self.new, now);
    }

    /// Whether the new rule has `limit`.
    fn continues(&self, limit: &Limit) -> bool {
        self.new.limits().any(|new| new.same_state(limit))
    }

    /// The new limit that takes over from the old one at `index`.
    fn successor(&self, index: usize) -> Option<usize> {
        let old = &self.old.meters()[index].limit;
        let unchanged = self.new.limits().position(|new| new.same_state(old));
        unchanged.or_else(|| {
            self.predecessors
                .iter()
                .position(|&from| from == Some(index))
        })
    }

    /// The first state of the new limit `meter`, whose predecessor is at `from`.
    fn carry(
        &self,
        meter: &Meter,
        from: Option<usize>,
        usages: &[Usage],
        earlier: &mut [Earlier],
        now: Now,
    ) -> State {
        let usage = from.map(|index| &usages[index]);
        let is_first_change = earlier.is_empty();
        let returning = earlier.iter_mut().find(|old| old.is(&meter.limit));
        let returning = returning.map(|old| old.usage(now));
        let mut state = match (&returning, from.zip(usage)) {
            (Some(usage), _) => adopt(meter, usage, now),
            // A counter whose windows move has all that it spent in its current one. Over a run of
            // changes that would never fade, so later ones estimate when it was spent.
            (None, Some((index, usage)))
                if is_first_change
                    && matches!(usage.dates, Dates::Windows { .. })
                    && !has_same_timing(&self.old.meters()[index], meter) =>
            {
                let dates = Dates::Unknown;
                adopt(meter, &Usage { dates, ..*usage }, now)
            }
            (None, Some((_, usage))) => adopt(meter, usage, now),
            (None, None) => meter.full(now),
        };
        let (Some(index), Some(usage)) = (from, usage) else {
            return state;
        };
        if self.old.meters()[index].limit.same_state(&meter.limit) {
            return state;
        }
        let burst = meter.limit.burst();
        // A limit that was set aside is charged only down to empty, so it has missed any debt.
        let empty = u128::from(burst) * TOKEN;
        let mut at_least = match returning.is_some_and(|usage| usage.spent >= empty) {
            true => empty + usage.debt(),
            false => 0,
        };
        for earlier in earlier
            .iter_mut()
            .filter(|old| old.successor == from && old.limit.is_some())
        {
            // One with no larger a burst than its successor's has lost nothing to it.
            let larger_by = earlier.meter.limit.burst().saturating_sub(burst);
            if earlier.meter.limit.burst() > usage.burst {
                let spent = earlier.usage(now).spent;
                at_least = at_least.max(spent.saturating_sub(u128::from(larger_by) * TOKEN));
            }
        }
        meter.open(&mut state, now, true, |balance| {
            balance.spend_up_to(at_least)
        });
        state
    }

    /// The envelope for the new limit at `index`, if it needs one.
    fn envelope(
        &self,
        index: usize,
        states: &mut [State],
        earlier: &mut [Earlier],
        now: Now,
    ) -> Option<Earlier> {
        let from = self.predecessors[index]?;
        let (old, new) = (&self.old.meters()[from], &self.new.meters()[index]);
        let mut before: Vec<_> = earlier
            .iter_mut()
            .filter(|earlier| earlier.successor == Some(from))
            .collect();
        let usage = old.open(&mut states[from], now, false, |balance| balance.usage());
        let is_bucket =
            |earlier: &&mut Earlier| earlier.limit.is_some() && earlier.meter.is_smooth();
        let loses_nothing = before.is_empty() && usage.carried(new.limit.burst()) == usage.spent;
        let only_buckets = old.is_smooth() && new.is_smooth() && before.iter().all(is_bucket);
        if only_buckets || has_same_timing(old, new) && loses_nothing {
            return None;
        }
        let limits = || {
            before
                .iter()
                .map(|earlier| &earlier.meter.limit)
                .chain([&old.limit, &new.limit])
        };
        let meter = token_bucket(limits().map(lead).max()?, limits());
        // An envelope is never in debt, or it could lock a key out.
        let empty = u128::from(meter.limit.burst()) * TOKEN;
        let (mut state, mut spent) = (meter.full(now.at(0)), 0);
        if let Dates::Entries(entries) = &usage.dates {
            for &(age, tokens) in entries {
                meter.open(&mut state, now.before(age), true, |balance| {
                    balance.debit(tokens)
                });
            }
        } else {
            spent = usage.spent;
        }
        // Just before its last step, it may have spent that step's count as well. That is a guess,
        // so it counts only as far as it takes nothing from the new limit's first balance.
        if let Some(then) = old.since_step(now).map(|age| now.before(age + 1)) {
            let guess = old.open(&mut states[from], then, false, |balance| balance.spent());
            let mut guessed = meter.full(then);
            meter.open(&mut guessed, then, true, |balance| {
                balance.spend_up_to(guess.min(empty))
            });
            let guess = meter.open(&mut guessed, now, false, |balance| balance.spent());
            let first = (u128::from(new.limit.burst()) * TOKEN).saturating_sub(usage.spent);
            spent = spent.max(guess.min(empty - first));
        }
        // One that is not a token bucket has been part of an envelope since it was set aside.
        for earlier in before
            .iter_mut()
            .filter(|earlier| earlier.meter.is_smooth())
        {
            spent = spent.max(earlier.spent(now));
        }
        meter.open(&mut state, now, true, |balance| {
            balance.spend_up_to(spent.min(empty))
        });
        Some(Earlier {
            limit: None,
            meter,
            state,
            successor: Some(index),
            until: u64::MAX,
        })
    }

    /// The old limit at `index`, if the new `states` do not show all that it knows.
    fn keep_aside(
        &self,
        index: usize,
        mut state: State,
        states: &mut [State],
        now: Now,
    ) -> Option<Earlier> {
        let old = &self.old.meters()[index];
        let (spent, to_full) = old.open(&mut state, now, false, |balance| {
            (balance.spent(), balance.wait(balance.burst()).nanos())
        });
        let successor = self.successor(index);
        let is_covered = successor.is_some_and(|index| {
            let new = &self.new.meters()[index];
            has_same_timing(old, new)
                && spent <= new.open(&mut states[index], now, false, |b| b.spent())
        });
        (spent > 0 && !is_covered && !self.continues(&old.limit)).then(|| Earlier {
            limit: Some(old.limit),
            meter: old.clone(),
            state,
            successor,
            until: now.mono.saturating_add(to_full),
        })
    }
}
