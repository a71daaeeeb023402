//! The ceiling on a run of changes.
//!
//! Windows and logs free their tokens in lumps, so limits that take turns could add their rates up.
//! Where one is involved, every grant also has to fit a token bucket with the largest burst and the
//! highest rate of the run. No one limit of the run can overtake it, so it withholds nothing that
//! the strictest would give.

use super::algorithm::{Dates, TOKEN};
use super::earlier::{Earlier, Role, token_bucket};
use super::meter::Meter;
use super::quota::{Kind, Limit};
use super::time::Now;

/// How far a limit alone can get ahead of its rate. A step's count can be had on each side of it.
fn lead(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Stepped | Kind::Fixed => limit.burst() + limit.count(),
        Kind::Bucket | Kind::Leaky | Kind::Sliding | Kind::Log => limit.burst(),
    }
}

/// What a token `bucket` lacks after `calls`, given as their age and amount. None is older than `span`.
fn spent_after(bucket: &Meter, span: u64, calls: impl IntoIterator<Item = (u64, u128)>) -> u128 {
    let at = |age| Now::default().at(span - age);
    let mut state = bucket.full(at(span));
    for (age, amount) in calls {
        bucket.open(&mut state, at(age), true, |balance| {
            balance.spend_up_to(balance.spent() + amount)
        });
    }
    bucket.open(&mut state, at(0), false, |balance| balance.spent())
}

/// The ceiling for the `new` limit at `index`, which follows `old`, if it needs one.
pub(super) fn ceiling(
    (new, index): (&Meter, usize),
    old: &mut Earlier,
    earlier: &mut [Earlier],
    now: Now,
) -> Option<Earlier> {
    let (successor, spent) = (
        old.successor,
        old.spent(now)
            .div_ceil(TOKEN)
            .min(old.meter.limit.burst().into()),
    );
    let is_before = |other: &Earlier| other.successor == successor;
    let before = || earlier.iter().filter(|other| is_before(other));
    let is_bucket = |other: &Earlier| other.limit().is_some() && other.meter.is_smooth();
    let only_buckets = old.meter.is_smooth() && new.is_smooth() && before().all(is_bucket);
    let loses_nothing = before().count() == 0 && spent <= new.limit.burst().into();
    if only_buckets || old.meter.has_timing_of(new) && loses_nothing {
        return None;
    }
    let usage = old.usage(now);
    let limits = || {
        let before = before().map(|other| &other.meter.limit);
        before.chain([&old.meter.limit, &new.limit])
    };
    let meter = token_bucket(limits().map(lead).max()?, limits());
    // It takes over no debt, or it could lock a key out.
    let empty = u128::from(meter.limit.burst()) * TOKEN;
    let mut spent = match &usage.dates {
        Dates::Entries(calls) => {
            let calls = calls.iter().map(|&(age, n)| (age, u128::from(n) * TOKEN));
            spent_after(&meter, old.meter.limit.period_nanos(), calls)
        }
        _ => usage.spent,
    };
    // Just before its last step, it may have spent that step's count as well. That is a guess,
    // so it takes nothing from the new limit's first balance, and leaves a full bucket full.
    if let Some(age) = old.meter.since_step(now).filter(|_| spent > 0) {
        let then = (spent + u128::from(old.meter.limit.count()) * TOKEN).min(empty);
        let guess = spent_after(&meter, age, [(age, then)]);
        let first = (u128::from(new.limit.burst()) * TOKEN).saturating_sub(usage.spent);
        spent = spent.max(guess.min(empty - first));
    }
    // One that is not a token bucket has been under a ceiling since it was set aside.
    for other in earlier.iter_mut().filter(|other| is_before(other)) {
        if other.role == Role::Ceiling || is_bucket(other) {
            spent = spent.max(other.spent(now));
        }
    }
    let mut state = meter.full(now);
    meter.open(&mut state, now, true, |balance| {
        balance.spend_up_to(spent.min(empty))
    });
    Some(Earlier {
        role: Role::Ceiling,
        meter,
        state,
        successor: Some(index),
        until: u64::MAX,
        has_missed: false,
    })
}
