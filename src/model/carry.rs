//! How a new limit takes over what an old one has spent.
//!
//! Its first balance is `max(0, burst - spent) - debt`. Between limits whose tokens come back alike,
//! that is all. Otherwise it matters when they were spent, which only a log remembers. To date them
//! at the change would make the key wait twice for the same tokens, so:
//!
//! - The new limit counts them from the earliest time at which they can have been spent.
//! - If that leaves it more than the first balance, two more limits hold the rest back: a copy of it
//!   that has them dated at the change, and a copy of the old limit. A call has to fit one of the two,
//!   until the old limit would have been full.

use alloc::vec::Vec;

use super::algorithm::Usage;
use super::earlier::{Earlier, Role, with_role};
use super::meter::{Meter, State};
use super::quota::Limit;
use super::time::Now;

/// A state for `meter` that takes over `usage`, all of it as of now unless the dates fit as they are.
pub(super) fn adopt(meter: &Meter, usage: &Usage, now: Now) -> State {
    let mut state = meter.full(now);
    meter.open(&mut state, now, true, |balance| balance.adopt(usage));
    state
}

/// A new limit, at the moment of the change.
pub(super) struct Carry<'a> {
    pub(super) meter: &'a Meter,
    /// Its place in the new quota.
    pub(super) index: usize,
    /// The time from which its windows count. Nothing was spent before it.
    pub(super) start: i64,
    pub(super) now: Now,
}

/// Tokens that count as spent for as long as `source` has not freed them.
struct HeldBack {
    spent: u128,
    source: Earlier,
}

impl Carry<'_> {
    /// Its state, after the predecessor `old`. It adds to `kept` what has to hold it back.
    pub(super) fn first_state(
        &self,
        old: &mut Earlier,
        earlier: &mut [Earlier],
        kept: &mut Vec<Earlier>,
    ) -> State {
        let (meter, now, successor) = (self.meter, self.now, Some(self.index));
        if old.is(&meter.limit) {
            let holds_back = |it: &&Earlier| it.successor == old.successor && it.role.holds_back();
            let same = earlier.iter().filter(holds_back).cloned();
            kept.extend(same.map(|it| Earlier { successor, ..it }));
            // A log's state depends on nothing but its limit, and is quicker to copy than to list.
            return match meter.is_log() {
                true => old.state.clone(),
                false => adopt(meter, &old.usage(now), now),
            };
        }

        let still_held = old.successor.and_then(|at| self.still_held(earlier, at));
        let returning = earlier.iter_mut().filter(|it| it.is(&meter.limit));
        let returning = returning.map(|it| (it.usage(now), it.has_missed));
        let (state, held) = match returning.max_by_key(|it| it.0.spent) {
            Some((usage, has_missed)) => {
                let (state, mut held) = (self.resume(&usage, old), still_held);
                // One that has counted every grant waits for no other limit. As its own source it
                // passes the hold on to the next.
                if let Some(HeldBack { source, .. }) = held.as_mut().filter(|_| !has_missed) {
                    (source.meter, source.state) = (meter.clone(), state.clone());
                }
                (state, held)
            }
            None => {
                let (state, held) = self.take_over(old, earlier);
                let held = held.into_iter().chain(still_held).max_by_key(|it| it.spent);
                (state, held)
            }
        };
        let held = held.map(|held| self.lighten(held, old.successor, earlier));
        if let Some(HeldBack { spent, source }) = held {
            let mut carried = Earlier {
                role: Role::Carried,
                meter: meter.clone(),
                state: meter.full(now),
                successor,
                until: source.until,
                has_missed: false,
            };
            carried.open(now, |balance| balance.spend_up_to(spent));
            let role = Role::Source;
            kept.extend([
                carried,
                Earlier {
                    role,
                    successor,
                    ..source
                },
            ]);
        }
        state
    }

    /// The state of a limit that comes back with `usage`. It was charged only down to empty, so it
    /// takes over any debt of the `old` one.
    fn resume(&self, usage: &Usage, old: &mut Earlier) -> State {
        let (mut state, now) = (adopt(self.meter, usage, self.now), self.now);
        if old.open(now, |balance| balance.tokens()) < 0 {
            let spent = old.usage(now).carried(usage.burst);
            (self.meter).open(&mut state, now, true, |balance| balance.spend_up_to(spent));
        }
        state
    }

    /// The state of a limit that is new to the bucket, and what that state does not show.
    fn take_over(&self, old: &mut Earlier, earlier: &mut [Earlier]) -> (State, Option<HeldBack>) {
        let (meter, now) = (self.meter, self.now);
        let (source, usage) = self.poorest(old, earlier);
        let are_logs = source.meter.is_log() && meter.is_log();
        if are_logs || source.meter.has_timing_of(meter) || usage.debt() > 0 {
            return (adopt(meter, &usage, now), None);
        }
        let mut state = self.backdate(&source.meter, &usage);
        let spent = usage.carried(meter.limit.burst());
        let is_short = meter.open(&mut state, now, false, |balance| balance.spent()) < spent;
        let held = is_short.then(|| {
            let (until, source) = (source.full_at(now), source.clone());
            let source = Earlier { until, ..source };
            HeldBack { spent, source }
        });
        (state, held)
    }

    /// After a cut, `held` may be tokens that its source had itself only taken over. So no more is
    /// held than a limit from `before` has spent, if that has counted every grant. The source is the
    /// one of those that has this limit's timing, or else will be full first.
    fn lighten(
        &self,
        mut held: HeldBack,
        before: Option<usize>,
        earlier: &mut [Earlier],
    ) -> HeldBack {
        let (burst, now) = (self.meter.limit.burst(), self.now);
        if held.source.meter.limit.burst() <= burst {
            return held;
        }
        // One with a smaller burst knows too little to overrule a source that is running out.
        let has_room = held.source.open(now, |balance| balance.room()) >= burst;
        let rank = |it: &Earlier, until| (!it.meter.has_timing_of(self.meter), until);
        let has_counted_all = |it: &&mut Earlier| {
            it.successor == before
                && !it.has_missed
                && it.limit().is_some_and(|it| has_room || it.burst() >= burst)
        };
        for other in earlier.iter_mut().filter(has_counted_all) {
            held.spent = held.spent.min(other.usage(now).carried(burst));
            let until = other.full_at(now);
            if rank(other, until) < rank(&held.source, held.source.until) {
                held.source = Earlier {
                    until,
                    ..other.clone()
                };
            }
        }
        held
    }

    /// What an earlier change still holds back from the old limit at `index`. However many changes
    /// follow, it ends when that limit would have freed it.
    fn still_held(&self, earlier: &mut [Earlier], index: usize) -> Option<HeldBack> {
        let (burst, now) = (self.meter.limit.burst(), self.now);
        let mut poorest = |role| {
            let each = with_role(earlier, role, index).map(|it| (it.usage(now).carried(burst), it));
            let (spent, it) = each.max_by_key(|&(spent, _)| spent)?;
            Some((spent, it.clone()))
        };
        let (carried, mut copy) = poorest(Role::Carried)?;
        let (spent, mut source) = poorest(Role::Source)?;
        source.until = source.until.min(copy.full_at(now));
        let spent = spent.min(carried);
        Some(HeldBack { spent, source })
    }

    /// Of the predecessor `old` and the limits before it, the one that leaves the new limit least,
    /// and what it has spent. One from before leaves what it has, and what the burst has grown by.
    fn poorest<'a>(
        &self,
        old: &'a mut Earlier,
        earlier: &'a mut [Earlier],
    ) -> (&'a mut Earlier, Usage) {
        let (burst, usage) = (self.meter.limit.burst(), old.usage(self.now));
        let (successor, limit) = (old.successor, old.meter.limit);
        // One with no larger a burst than its successor's has lost nothing to it. And a slower one
        // holds nothing back, or each change among faster quotas would lock the key out anew.
        let knows_more = |other: &&mut Earlier| {
            let is_alike = other.meter.has_timing_of(self.meter);
            let is_cut =
                |it: &Limit| it.burst() > limit.burst() && (is_alike || !limit.is_faster_than(it));
            other.successor == successor && other.limit().is_some_and(is_cut)
        };
        let mut poorest = (old, usage);
        for other in earlier.iter_mut().filter(knows_more) {
            let usage = other.usage(self.now).with_balance_in(burst);
            if usage.carried(burst) > poorest.1.carried(burst) {
                poorest = (other, usage);
            }
        }
        poorest
    }

    /// Its state had it been charged with `usage` of `source` at the earliest possible times.
    fn backdate(&self, source: &Meter, usage: &Usage) -> State {
        let (limit, now) = (self.meter.limit, self.now);
        let calls = source.earliest_calls(usage, usage.carried(limit.burst()), now);
        let uptime = (i128::from(now.mono) - i128::from(self.start)).max(0);
        let oldest = (calls.first()).map_or(0, |&(age, _)| uptime.min(age.into()) as u64);

        // They may be older than the limit's own clock reaches, so this one starts with the oldest.
        let wall = now.wall.saturating_sub(oldest);
        let then = Now { mono: 0, wall };
        let start = i128::from(self.start) - i128::from(now.mono) + i128::from(oldest);
        let start = start.rem_euclid(limit.period_nanos().into()) as i64;
        let meter = Meter::new(limit, then, start);
        let mut state = meter.full(then);
        for (age, tokens) in calls {
            let date = then.at(oldest.saturating_sub(age));
            meter.open(&mut state, date, true, |balance| {
                balance.debit(tokens.min(balance.room()))
            });
        }
        let usage = meter.open(&mut state, then.at(oldest), false, |b| b.usage());
        adopt(self.meter, &usage, now)
    }
}
