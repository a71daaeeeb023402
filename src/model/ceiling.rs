//! The ceiling on a run of changes.
//!
//! Windows and logs free their tokens in lumps, so limits that take turns could add their rates up.
//! Where one is involved, every grant also has to fit a token bucket with the run's highest rate,
//! which holds its largest burst and its largest step. No one limit of the run can overtake it, so
//! it withholds nothing that the strictest would give.

use super::algorithm::{Dates, TOKEN};
use super::earlier::{Earlier, Role, token_bucket};
use super::meter::Meter;
use super::quota::{Kind, Limit};
use super::time::Now;

/// What a limit can grant at once beyond its burst: a step's count, on the other side of that step.
fn lump(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Stepped | Kind::Fixed => limit.count(),
        Kind::Bucket | Kind::Leaky | Kind::Sliding | Kind::Log => 0,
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
    let successor = old.successor;
    let is_before = |other: &Earlier| other.successor == successor;
    let before = || earlier.iter().filter(|other| is_before(other));
    let is_bucket = |other: &Earlier| other.limit().is_some() && other.meter.is_smooth();
    let only_buckets = old.meter.is_smooth() && new.is_smooth() && before().all(is_bucket);
    let in_tokens = |meter: &Meter| u128::from(meter.limit.burst()) * TOKEN;
    let fits = old.spent(now).min(in_tokens(&old.meter)) <= in_tokens(new);
    let loses_nothing = fits && before().count() == 0;
    if only_buckets || old.meter.has_timing_of(new) && loses_nothing {
        return None;
    }
    let usage = old.usage(now);
    let limits = || {
        let before = before().filter(|other| other.role != Role::Ceiling);
        (before.map(|other| &other.meter.limit)).chain([&old.meter.limit, &new.limit])
    };
    let burst = limits().map(Limit::burst).max()? + limits().map(lump).max()?;
    let last = before().find(|other| other.role == Role::Ceiling);
    let last = last.map(|other| &other.meter.limit);
    let meter = token_bucket(
        burst.max(last.map_or(0, Limit::burst)),
        limits().chain(last),
    );
    // It never starts in debt, or it could lock a key out.
    let empty = in_tokens(&meter);
    let mut spent = match &usage.dates {
        Dates::Entries(calls) => {
            let calls = calls.iter().map(|&(age, n)| (age, u128::from(n) * TOKEN));
            spent_after(&meter, old.meter.limit.period_nanos(), calls)
        }
        _ => usage.spent,
    };
    // Just before its last step, it may have spent that step's count as well.
    if let Some(age) = old.meter.since_step(now) {
        let then = spent + u128::from(lump(&old.meter.limit)) * TOKEN;
        spent = spent.max(spent_after(&meter, age, [(age, then.min(empty))]));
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
