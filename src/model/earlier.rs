//! What a bucket keeps from earlier quotas, for as long as its present limits do not show it.
//! [`super::change`] says why. Every grant is charged to these too.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::time::Duration;

use super::algorithm::{Balance, TOKEN, Usage};
use super::meter::{Meter, State};
use super::quota::{Limit, Quota};
use super::rule::Rule;
use super::time::Now;

#[derive(Clone, Debug)]
pub(crate) struct Earlier {
    pub(crate) role: Role,
    pub(crate) meter: Meter,
    pub(crate) state: State,
    /// The present limit that it belongs to. Only a limit that was set aside can have none.
    pub(crate) successor: Option<usize>,
    /// When it is forgotten, unless it lasts until its successor has spent as much.
    pub(crate) until: u64,
    /// Whether it is an old limit whose state does not show every grant: it was too empty or too
    /// small to count one, or was held back. It then gets no refund, which may be that grant's.
    pub(crate) has_missed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// This limit, which denies nothing until it comes back. Its meter may have a higher rate.
    SetAside(Limit),
    /// A token bucket with the largest burst and the highest rate of a run of changes.
    Ceiling,
    /// The successor, as it would be had all that it took over been spent at the change.
    Carried,
    /// The limit that those tokens were spent under.
    Source,
}

impl Role {
    /// Whether it is one of the pair that holds back what a change carried over.
    pub(super) fn holds_back(self) -> bool {
        matches!(self, Self::Carried | Self::Source)
    }
}

/// A token bucket that holds `burst`, at the highest rate among `limits`.
pub(crate) fn token_bucket<'a>(burst: u64, limits: impl IntoIterator<Item = &'a Limit>) -> Meter {
    let faster = |a: &'a Limit, b: &'a Limit| if b.is_faster_than(a) { b } else { a };
    let fastest = limits.into_iter().reduce(faster);
    let (count, period) = fastest.map_or((0, 1), |it| (it.count(), it.period_nanos()));
    let quota = Quota::new(count, Duration::from_nanos(period)).burst(burst);
    Meter::new(quota.limits()[0], Now::default(), 0)
}

impl Earlier {
    pub(crate) fn open<R>(&mut self, now: Now, visit: impl FnOnce(&mut dyn Balance) -> R) -> R {
        self.meter.open(&mut self.state, now, true, visit)
    }

    #[inline(never)]
    pub(crate) fn usage(&mut self, now: Now) -> Usage {
        (self.meter).open(&mut self.state, now, false, |balance| balance.usage())
    }

    #[inline(never)]
    pub(super) fn spent(&mut self, now: Now) -> u128 {
        (self.meter).open(&mut self.state, now, false, |balance| balance.spent())
    }

    /// When it will be full, if nothing more is taken.
    pub(super) fn full_at(&mut self, now: Now) -> u64 {
        self.meter.full_at(&mut self.state, now)
    }

    /// The limit that was set aside, if it is one.
    pub(crate) fn limit(&self) -> Option<&Limit> {
        match &self.role {
            Role::SetAside(limit) => Some(limit),
            _ => None,
        }
    }

    /// Whether it is `limit`, set aside.
    pub(super) fn is(&self, limit: &Limit) -> bool {
        self.limit().is_some_and(|own| own.same_state(limit))
    }
}

/// Those in `list` that have `role` for the present limit at `index`.
pub(super) fn with_role(
    list: &mut [Earlier],
    role: Role,
    index: usize,
) -> impl Iterator<Item = &mut Earlier> {
    (list.iter_mut())
        .filter(move |earlier| earlier.successor == Some(index) && earlier.role == role)
}

/// No more than `most` of the limits `aside`. The largest bursts remember the most.
pub(super) fn largest(mut aside: Vec<Earlier>, most: usize) -> Vec<Earlier> {
    aside.sort_by_key(|it| Reverse(it.meter.limit.burst()));
    aside.truncate(most);
    aside
}

/// Charges `tokens` to each, down to empty. Those that can deny go into debt for the last `owed`.
#[cold]
pub(super) fn debit(list: &mut [Earlier], now: Now, tokens: u64, owed: u64) {
    for earlier in list {
        let owed = if earlier.limit().is_some() { 0 } else { owed };
        let misses = earlier.open(now, |balance| {
            let (spent, empty) = (balance.spent(), u128::from(balance.burst()) * TOKEN);
            let deepest = spent.max(empty) + u128::from(owed) * TOKEN;
            let wanted = spent + u128::from(tokens) * TOKEN;
            balance.spend_up_to(wanted.min(deepest));
            wanted > deepest
        });
        earlier.has_missed |= misses && matches!(earlier.role, Role::SetAside(_) | Role::Source);
    }
}

/// Drops those that no longer know anything that the present `states` do not.
#[cold]
pub(super) fn prune(list: &mut Vec<Earlier>, (rule, states): (&Rule, &mut [State]), now: Now) {
    let is_busy = list.iter_mut().any(|earlier| earlier.spent(now) > 0)
        || (rule.meters().iter().zip(&mut *states))
            .any(|(meter, state)| meter.open(state, now, false, |balance| balance.spent()) > 0);
    let only_buckets = list
        .iter()
        .all(|it| it.limit().is_none() || it.meter.is_smooth());
    list.retain_mut(|earlier| {
        let (spent, is_recent) = (earlier.spent(now), now.mono < earlier.until);
        let successor = (earlier.successor).map(|at| (&rule.meters()[at], &mut states[at]));
        let shown = |(meter, state): (&Meter, &mut State)| {
            meter.open(state, now, false, |balance| balance.usage().spent)
        };
        match (earlier.role, successor) {
            // A log can free all that it has spent at once.
            (Role::Ceiling, Some(successor)) if !successor.0.is_log() => spent > shown(successor),
            (Role::SetAside(_), Some(successor))
                if successor.0.is_smooth() && earlier.meter.is_smooth() =>
            {
                spent > shown(successor) || !only_buckets && is_busy && is_recent
            }
            // That it is full is worth knowing, while another limit counts what it has freed.
            (Role::SetAside(_), _) => is_busy && is_recent,
            _ => spent > 0 && is_recent,
        }
    });
    // What was carried and its source mean nothing apart.
    for index in 0..states.len() {
        let mut has = |role| with_role(list, role, index).next().is_some();
        if has(Role::Carried) != has(Role::Source) {
            list.retain(|earlier| earlier.successor != Some(index) || !earlier.role.holds_back());
        }
    }
}

/// Makes `list` no better off than `others`, which belong to a bucket under the same rule.
pub(super) fn lower_to(list: &mut Vec<Earlier>, others: &mut [Earlier], now: Now) {
    for other in others {
        let kind = |earlier: &Earlier| (earlier.role, earlier.meter.limit, earlier.successor);
        match list.iter_mut().find(|own| kind(own) == kind(other)) {
            Some(own) => {
                own.open(now, |balance| balance.lower_to(&other.usage(now)));
                own.until = own.until.max(other.until);
                own.has_missed |= other.has_missed;
            }
            None => list.push(other.clone()),
        }
    }
}
