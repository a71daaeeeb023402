//! What a bucket keeps from earlier quotas, for as long as its present limits do not show it.
//! [`super::change`] says why. Every grant is charged to these too, down to empty.

use alloc::vec::Vec;
use core::time::Duration;

use super::algorithm::{Balance, TOKEN, Usage};
use super::decision::Denied;
use super::meter::{Meter, State};
use super::quota::{Kind, Limit, Quota};
use super::rule::Rule;
use super::time::Now;

#[derive(Clone, Debug)]
pub(crate) struct Earlier {
    /// The limit that was set aside. `None` for an envelope, which stands for a whole run of them.
    pub(crate) limit: Option<Limit>,
    /// That limit's meter, or a token bucket of a higher rate.
    pub(crate) meter: Meter,
    pub(crate) state: State,
    /// The present limit that took over from it, unless it was dropped.
    pub(crate) successor: Option<usize>,
    /// When it is forgotten, unless it lasts until its successor has spent as much.
    pub(crate) until: u64,
}

/// A token bucket that holds `burst`, at the highest rate among `limits`.
pub(crate) fn token_bucket<'a>(burst: u64, limits: impl IntoIterator<Item = &'a Limit>) -> Meter {
    let (mut count, mut period) = (0, 1);
    for limit in limits {
        if u128::from(limit.count()) * u128::from(period)
            > u128::from(count) * u128::from(limit.period_nanos())
        {
            (count, period) = (limit.count(), limit.period_nanos());
        }
    }
    let quota = Quota::new(count, Duration::from_nanos(period)).burst(burst);
    Meter::new(quota.limits()[0], Now::default(), 0)
}

/// How far a limit alone can get ahead of its rate. A window's count can be had on each side of
/// its boundary.
pub(super) fn lead(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Stepped | Kind::Fixed | Kind::Sliding => limit.burst() + limit.count(),
        Kind::Bucket | Kind::Leaky | Kind::Log => limit.burst(),
    }
}

impl Earlier {
    pub(crate) fn open<R>(&mut self, now: Now, visit: impl FnOnce(&mut dyn Balance) -> R) -> R {
        self.meter.open(&mut self.state, now, true, visit)
    }

    pub(crate) fn usage(&mut self, now: Now) -> Usage {
        self.open(now, |balance| balance.usage())
    }

    pub(super) fn spent(&mut self, now: Now) -> u128 {
        self.open(now, |balance| balance.spent())
    }

    /// Whether it is `limit`, set aside.
    pub(super) fn is(&self, limit: &Limit) -> bool {
        self.limit.is_some_and(|own| own.same_state(limit))
    }
}

/// Charges a grant to each, down to empty.
#[cold]
pub(super) fn debit(list: &mut [Earlier], now: Now, tokens: u64) {
    for earlier in list {
        earlier.open(now, |balance| {
            let empty = u128::from(balance.burst()) * TOKEN;
            balance.spend_up_to((balance.spent() + u128::from(tokens) * TOKEN).min(empty));
        });
    }
}

/// The fewest tokens in any envelope.
#[cold]
pub(super) fn allowance(list: &mut [Earlier], now: Now) -> u64 {
    let envelopes = list.iter_mut().filter(|earlier| earlier.limit.is_none());
    let tokens = envelopes.map(|envelope| envelope.open(now, |balance| balance.room()));
    tokens.fold(u64::MAX, u64::min)
}

/// Adds the envelopes' say to the present limits' `verdict` on `cost`, behind `ahead` tokens.
#[cold]
pub(super) fn check(
    list: &mut [Earlier],
    (rule, now): (&Rule, Now),
    (ahead, cost): (u64, u64),
    mut verdict: Result<(), Denied>,
) -> Result<(), Denied> {
    for envelope in list.iter_mut().filter(|earlier| earlier.limit.is_none()) {
        let index = envelope.successor.unwrap_or(0);
        // A leaky bucket lets a heavy call through on one token.
        let (limit, cost) = (index as u8, cost.min(rule.meters()[index].limit.burst()));
        envelope.open(now, |balance| {
            let room = balance.room().saturating_sub(ahead);
            if cost > room {
                let denied = Denied {
                    limit,
                    ..Denied::new(Some(balance.wait_behind(ahead, cost)), room)
                };
                verdict = Err(verdict.err().map_or(denied, |worst| worst.and(denied)));
            }
        });
    }
    verdict
}

/// Drops those that no longer know anything that the present `states` do not.
#[cold]
pub(super) fn prune(list: &mut Vec<Earlier>, (rule, states): (&Rule, &mut [State]), now: Now) {
    list.retain_mut(|earlier| {
        let spent = earlier.spent(now);
        match earlier
            .successor
            .map(|at| (&rule.meters()[at], &mut states[at]))
        {
            // A log can free all that it has spent at once.
            Some((meter, _)) if earlier.limit.is_none() && meter.is_log() => spent > 0,
            Some((meter, state))
                if earlier.limit.is_none() || meter.is_smooth() && earlier.meter.is_smooth() =>
            {
                spent > meter.open(state, now, false, |balance| balance.spent())
            }
            _ => spent > 0 && now.mono < earlier.until,
        }
    });
}

/// Makes `list` no better off than `others`, which belong to a bucket under the same rule.
pub(super) fn lower_to(list: &mut Vec<Earlier>, others: &mut [Earlier], now: Now) {
    for other in others {
        let kind = |earlier: &Earlier| (earlier.limit, earlier.meter.limit, earlier.successor);
        match list.iter_mut().find(|own| kind(own) == kind(other)) {
            Some(own) => {
                own.open(now, |balance| balance.lower_to(&other.usage(now)));
                own.until = own.until.max(other.until);
            }
            None => list.push(other.clone()),
        }
    }
}
