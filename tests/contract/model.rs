//! What each quota means, written plainly in wide integers. Nothing here is packed or rounded.
//!
//! A token bucket may be a little early, so a limiter is held between two models: it must allow all
//! that the [`Side::Floor`] allows, and nothing that the [`Side::Ceiling`] refuses. For every other
//! algorithm the two are the same.

use std::collections::VecDeque;

use penstock::{Kind, Limit, Quota};

use super::DAY;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// A change of quota may lose the refill of under this many nanoseconds.
    Floor(u64),
    /// Token buckets run ahead by this many nanoseconds.
    Ceiling(u64),
}

/// All the limits of one key.
#[derive(Clone, Debug)]
pub struct Model {
    meters: Vec<Meter>,
    /// The nanoseconds left of a block.
    pub blocked: u64,
}

impl Model {
    /// A full model, at `now` on the clock that its windows follow.
    pub fn new(quota: &Quota, side: Side, now: u64) -> Self {
        let meter = |&limit| Meter::full(limit, side, now.into());
        let meters = quota.limits().iter().map(meter).collect();
        Self { meters, blocked: 0 }
    }

    pub fn advance(&mut self, nanos: u64) {
        self.meters.iter_mut().for_each(|m| m.advance(nanos.into()));
        self.blocked = self.blocked.saturating_sub(nanos);
    }

    /// This model, `nanos` later.
    pub fn after(&self, nanos: u64) -> Self {
        let mut later = self.clone();
        later.advance(nanos);
        later
    }

    /// Each limit's whole tokens; negative in debt.
    pub fn balances(&self) -> impl Iterator<Item = i128> {
        self.meters.iter().map(Meter::balance)
    }

    pub fn balance(&self) -> i128 {
        self.balances().min().unwrap()
    }

    pub fn available(&self) -> u64 {
        if self.blocked > 0 {
            0
        } else {
            self.balance().max(0) as u64
        }
    }

    /// The limits that have too few tokens for `cost` now. A leaky bucket only needs to be full.
    pub fn short_of(&self, cost: u64) -> impl Iterator<Item = (usize, Limit)> {
        let is_short = move |(_, m): &(usize, &Meter)| match m.limit.kind() {
            _ if cost == 0 => false,
            Kind::Leaky => m.balance() < 1,
            _ => m.balance() < cost.into(),
        };
        self.meters
            .iter()
            .enumerate()
            .filter(is_short)
            .map(|(index, m)| (index, m.limit))
    }

    pub fn admits(&self, cost: u64) -> bool {
        let never_fits = self.meters.iter().any(|m| cost > max_cost(&m.limit));
        cost == 0 || self.blocked == 0 && !never_fits && self.short_of(cost).next().is_none()
    }

    /// Takes what there is.
    pub fn drain(&mut self) -> u64 {
        let tokens = self.available();
        self.charge(tokens);
        tokens
    }

    pub fn is_full(&self) -> bool {
        self.meters.iter().all(|m| m.balance() == m.burst())
    }

    /// The most that can be charged before some limit's debt passes its bound.
    pub fn headroom(&self) -> i128 {
        let room = |m: &Meter| m.balance() + i128::from(m.limit.max_debt());
        self.meters.iter().map(room).min().unwrap()
    }

    pub fn charge(&mut self, tokens: u64) {
        self.meters.iter_mut().for_each(|m| m.charge(tokens.into()));
    }

    pub fn refund(&mut self, tokens: u64) {
        self.meters.iter_mut().for_each(|m| m.refund(tokens.into()));
    }

    pub fn reset(&mut self) {
        self.blocked = 0;
        for meter in &mut self.meters {
            *meter = Meter::full(meter.limit, meter.side, meter.now);
        }
    }

    /// This model under another quota, if no earlier change has left anything aside.
    pub fn changed(&self, quota: &Quota) -> Self {
        let old: Vec<_> = self.meters.iter().map(|meter| meter.limit).collect();
        let sources = sources(&old, quota.limits()).expect("the limits pair up one way");
        let carry = |(source, &limit): (usize, _)| self.meters[source].changed(limit);
        let meters = sources.into_iter().zip(quota.limits()).map(carry).collect();
        Self { meters, ..*self }
    }
}

/// The old limit that each new one continues, or `None` if that takes the breaking of a tie.
pub fn sources(old: &[Limit], new: &[Limit]) -> Option<Vec<usize>> {
    let ties = |limits: &[Limit]| {
        (0..limits.len()).any(|a| (0..a).any(|b| limits[a].period() == limits[b].period()))
    };
    if ties(old) || ties(new) {
        return None;
    }
    let unchanged = |limit| old.iter().position(|other| is_unchanged(limit, other));
    let mut found: Vec<_> = new.iter().map(unchanged).collect();
    let mut from: Vec<_> = (0..old.len())
        .filter(|&at| !found.contains(&Some(at)))
        .collect();
    let mut to: Vec<_> = (0..new.len()).filter(|&at| found[at].is_none()).collect();
    if from.len() == to.len() {
        let kinds = |limits: &[Limit], left: &[usize]| {
            let mut kinds: Vec<_> = left.iter().map(|&at| family(&limits[at])).collect();
            kinds.sort();
            kinds
        };
        let by_kind = kinds(old, &from) == kinds(new, &to);
        let rank = |limit: &Limit| (by_kind.then(|| family(limit)), limit.period());
        from.sort_by_key(|&at| rank(&old[at]));
        to.sort_by_key(|&at| rank(&new[at]));
        to.iter()
            .zip(from)
            .for_each(|(&to, from)| found[to] = Some(from));
    } else {
        for to in to {
            let distance = |at: usize| {
                old[at]
                    .period()
                    .div_duration_f64(new[to].period())
                    .ln()
                    .abs()
            };
            let mut near: Vec<_> = (0..old.len()).collect();
            near.sort_by(|&a, &b| distance(a).total_cmp(&distance(b)));
            let is_clear = near.len() == 1 || distance(near[1]) - distance(near[0]) > 1e-9;
            found[to] = is_clear.then_some(near[0]);
        }
    }
    found.into_iter().collect()
}

fn is_unchanged(a: &Limit, b: &Limit) -> bool {
    let terms = |l: &Limit| (l.count(), l.period(), l.burst(), family(l), l.is_aligned());
    terms(a) == terms(b)
}

/// How far a limit alone can get ahead of its rate. A step's count can be had on each side of it.
pub fn lead(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Stepped | Kind::Fixed => limit.burst() + limit.count(),
        _ => limit.burst(),
    }
}

pub fn max_cost(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Leaky => limit.max_debt(),
        _ => limit.burst(),
    }
}

/// How far into its window a limit is at `now`. Aligned weeks start on Monday, 5 January 1970.
pub fn into_window(limit: &Limit, now: i128) -> i128 {
    let (period, day) = (limit.period().as_nanos() as i128, i128::from(DAY));
    let by_weeks = limit.is_aligned() && period % (7 * day) == 0;
    (now - if by_weeks { 4 * day } else { 0 }).rem_euclid(period)
}

fn family(limit: &Limit) -> Kind {
    match limit.kind() {
        Kind::Leaky => Kind::Bucket,
        kind => kind,
    }
}

#[derive(Clone, Debug)]
struct Meter {
    limit: Limit,
    side: Side,
    now: i128,
    state: State,
    /// After a change of quota, a lump of tokens may be held back while it would take the key past
    /// the largest burst and highest rate of the two limits. The floor has that bound here.
    /// The ceiling has its first balance here, until time passes or tokens are refunded.
    bound: Option<Box<Meter>>,
}

#[derive(Clone, Debug)]
enum State {
    /// Tokens times the period, so that each nanosecond adds the count.
    Smooth(i128),
    Stepped(i128),
    /// A current count above the limit is debt, which the following windows take over.
    Sliding {
        previous: i128,
        current: i128,
    },
    /// Each call's expiry and cost. Debt takes over tokens for another period as they expire.
    Log {
        calls: VecDeque<(i128, i128)>,
        debt: i128,
    },
}

impl Meter {
    fn full(limit: Limit, side: Side, now: i128) -> Self {
        let burst = i128::from(limit.burst());
        let state = match family(&limit) {
            Kind::Bucket => State::Smooth(burst * limit.period().as_nanos() as i128),
            Kind::Stepped | Kind::Fixed => State::Stepped(burst),
            Kind::Sliding => State::Sliding {
                previous: 0,
                current: 0,
            },
            Kind::Log => State::Log {
                calls: VecDeque::new(),
                debt: 0,
            },
            kind => panic!("the model has no {kind:?}"),
        };
        Self {
            limit,
            side,
            now,
            state,
            bound: None,
        }
    }

    fn burst(&self) -> i128 {
        self.limit.burst().into()
    }

    /// The count, the period and the burst.
    fn terms(&self) -> (i128, i128, i128) {
        let period = self.limit.period().as_nanos() as i128;
        (self.limit.count().into(), period, self.burst())
    }

    fn advance(&mut self, nanos: i128) {
        let (count, period, burst) = self.terms();
        let boundaries = (into_window(&self.limit, self.now) + nanos) / period;
        self.now += nanos;
        self.bound
            .take_if(|_| matches!(self.side, Side::Ceiling(_)) && nanos > 0);
        self.bound.iter_mut().for_each(|bound| bound.advance(nanos));
        match &mut self.state {
            State::Smooth(level) => *level = (*level + nanos * count).min(burst * period),
            State::Stepped(level) => *level = (*level + boundaries * count).min(burst),
            State::Sliding { previous, current } => {
                for _ in 0..boundaries {
                    if (*previous, *current) == (0, 0) {
                        break;
                    }
                    *previous = count.min(*current);
                    *current -= *previous;
                }
            }
            State::Log { calls, debt } => {
                while let Some(&(expiry, cost)) = calls.front().filter(|call| call.0 <= self.now) {
                    calls.pop_front();
                    let paid = cost.min(*debt);
                    *debt -= paid;
                    calls.extend((paid > 0).then_some((expiry + period, paid)));
                }
            }
        }
    }

    /// A token bucket's level, as far ahead as this side may be.
    fn ahead(&self, level: i128) -> i128 {
        let (count, period, burst) = self.terms();
        match self.side {
            Side::Floor(_) => level,
            Side::Ceiling(early) => (level + i128::from(early) * count).min(burst * period),
        }
    }

    fn balance(&self) -> i128 {
        let bounds = self.bound.iter().map(|bound| bound.balance());
        bounds.fold(self.own_balance(), i128::min)
    }

    fn own_balance(&self) -> i128 {
        let (count, period, _) = self.terms();
        match &self.state {
            State::Smooth(level) => self.ahead(*level).div_euclid(period),
            State::Stepped(level) => *level,
            State::Sliding { previous, current } => {
                let unexpired = period - into_window(&self.limit, self.now);
                ((count - current) * period - previous * unexpired).div_euclid(period)
            }
            State::Log { calls, debt } => count - debt - calls.iter().map(|c| c.1).sum::<i128>(),
        }
    }

    fn charge(&mut self, tokens: i128) {
        let ((_, period, _), balance) = (self.terms(), self.own_balance());
        self.bound.iter_mut().for_each(|bound| bound.charge(tokens));
        match &mut self.state {
            State::Smooth(level) => *level -= tokens * period,
            State::Stepped(level) => *level -= tokens,
            State::Sliding { current, .. } => *current += tokens,
            State::Log { calls, debt } => {
                let logged = tokens.min(balance.max(0));
                calls.extend((logged > 0).then_some((self.now + period, logged)));
                *debt += tokens - logged;
            }
        }
    }

    /// Debt is forgiven first, then the latest calls.
    fn refund(&mut self, mut tokens: i128) {
        let (_, period, burst) = self.terms();
        self.bound
            .take_if(|_| matches!(self.side, Side::Ceiling(_)));
        self.bound.iter_mut().for_each(|bound| bound.refund(tokens));
        let mut forgive = |owed: &mut i128| {
            let part = tokens.min(*owed);
            *owed -= part;
            tokens -= part;
        };
        match &mut self.state {
            State::Smooth(level) => *level = (*level + tokens * period).min(burst * period),
            State::Stepped(level) => *level = (*level + tokens).min(burst),
            State::Sliding { previous, current } => {
                forgive(current);
                forgive(previous);
            }
            State::Log { calls, debt } => {
                forgive(debt);
                calls.iter_mut().rev().for_each(|call| forgive(&mut call.1));
                calls.retain(|call| call.1 > 0);
            }
        }
    }

    /// The balance becomes `max(0, new burst - spent) - debt`.
    fn changed(&self, limit: Limit) -> Self {
        if is_unchanged(&self.limit, &limit) {
            return Self {
                limit,
                ..self.clone()
            };
        }
        let mut new = Self::full(limit, self.side, self.now);
        let ((old_count, old_period, old_burst), (count, period, burst)) =
            (self.terms(), new.terms());
        let balance = self.balance();
        let (spent, debt) = (old_burst - balance.max(0), -balance.min(0));
        match &self.state {
            _ if family(&limit) != family(&self.limit) => new.take_over(self, spent, debt),
            State::Smooth(level) => {
                // A limiter need not hold a fraction of a token finer than one grain's refill.
                let (level, rounding) = match self.side {
                    Side::Floor(_) if level % old_period == 0 => (*level, 0),
                    Side::Floor(grain) => (
                        (level - old_count * i128::from(grain))
                            .max(level - level.rem_euclid(old_period)),
                        -count * i128::from(grain),
                    ),
                    Side::Ceiling(_) => (self.ahead(*level), 1),
                };
                let whole = level.div_euclid(old_period) * period;
                let fraction = level.rem_euclid(old_period) * period / old_period;
                let level = whole + (fraction + rounding).max(0);
                let spent = (old_burst * period - level.max(0)).max(0);
                new.state = State::Smooth((burst * period - spent).max(0) + level.min(0));
            }
            // The same windows go on, as long as the new count holds what they hold.
            State::Sliding { .. }
                if period == old_period
                    && spent <= count
                    && limit.is_aligned() == self.limit.is_aligned() =>
            {
                new.state = self.state.clone();
            }
            // Calls keep their dates, and count for the new period.
            State::Log { calls, .. } => {
                let expiry = |old| old + period - old_period;
                let (mut kept, mut room) = (VecDeque::new(), count);
                for &(old, cost) in calls.iter().rev() {
                    if room > 0 && expiry(old) > self.now {
                        kept.push_front((expiry(old), cost.min(room)));
                    }
                    room -= cost;
                }
                new.state = State::Log {
                    calls: kept,
                    debt: 0,
                };
                new.charge(debt);
            }
            State::Stepped(_) if period == old_period => new.charge(spent.min(burst) + debt),
            _ => new.take_over(self, spent, debt),
        }
        let has_lumps = [family(&self.limit), family(&limit)] != [Kind::Bucket; 2];
        if has_lumps && matches!(self.side, Side::Floor(_)) {
            new.bound = Some(Box::new(self.bound_with(&new)));
        }
        new
    }

    /// Takes over from a limit whose tokens come back at other times. For the floor they were spent
    /// just now, and for the ceiling as long ago as that limit can remember.
    fn take_over(&mut self, old: &Self, spent: i128, debt: i128) {
        let ((count, period, burst), carried) = (old.terms(), spent.min(self.burst()) + debt);
        self.charge(carried);
        if matches!(self.side, Side::Ceiling(_)) {
            let age = match old.state {
                State::Smooth(_) => burst * period / count + 1_000,
                _ => (burst / count + 1) * period,
            };
            let mut long_ago = Self::full(self.limit, self.side, self.now - age);
            long_ago.charge(carried);
            long_ago.advance(age);
            long_ago.bound = Some(Box::new(self.clone()));
            *self = long_ago;
        }
    }

    /// The bound on this limit and the `new` one together, if this one has been as far ahead of its
    /// rate as it can have been. It takes nothing from the new limit's first balance.
    fn bound_with(&self, new: &Self) -> Self {
        let ((old_count, old_period, _), (count, period, _)) = (self.terms(), new.terms());
        let faster = if count * old_period > old_count * period {
            new.limit
        } else {
            self.limit
        };
        let burst = lead(&self.limit).max(lead(&new.limit));
        let limit = Quota::new(faster.count(), faster.period())
            .burst(burst)
            .limits()[0];
        let mut bound = Self::full(limit, self.side, self.now);
        let spent = i128::from(lead(&self.limit)) - self.balance();
        bound.charge(spent.min(i128::from(burst) - new.balance().max(0)));
        bound
    }
}
