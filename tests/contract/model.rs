//! What each quota means for one key, written plainly in wide integers.
//!
//! A token bucket may be a little early, so a limiter is held between two models: it must allow all
//! that the [`Side::Lower`] allows, and nothing that the [`Side::Upper`] refuses. For every other
//! algorithm the two are the same.

use penstock::{Kind, Limit, Quota};

use super::Subject;
use super::meter::{Meter, Side};
use super::rule::{self, Kept};

/// All the limits of one key.
#[derive(Clone, Debug)]
pub struct Model {
    meters: Vec<Meter>,
    kept: Vec<Kept>,
    charges_kept: bool,
    side: Side,
    now: i128,
    /// The nanoseconds left of a block.
    pub blocked: u64,
}

impl Model {
    /// A full model, at the start of a subject's clock.
    pub fn new<S: Subject>(quota: &Quota, side: Side) -> Self {
        let now = S::START.into();
        let meter = |&limit| Meter::full(limit, side, now);
        Self {
            meters: quota.limits().iter().map(meter).collect(),
            kept: Vec::new(),
            charges_kept: S::CHARGES_KEPT_COUNTS,
            side,
            now,
            blocked: 0,
        }
    }

    pub fn change(&mut self, quota: &Quota) {
        let old = std::mem::take(&mut self.meters);
        let full = |&limit| Meter::full(limit, self.side, self.now);
        self.meters = quota.limits().iter().map(full).collect();
        rule::change(old, &mut self.meters, &mut self.kept, self.now);
    }

    pub fn advance(&mut self, nanos: u64) {
        self.meters.iter_mut().for_each(|m| m.advance(nanos.into()));
        self.now += i128::from(nanos);
        self.kept.retain(|kept| self.now < kept.expiry);
        for kept in &mut self.kept {
            kept.meter.advance(nanos.into());
        }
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
        self.balances().min().unwrap_or(u64::MAX.into())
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

    pub fn is_full(&self) -> bool {
        self.meters.iter().all(|m| m.balance() == m.burst())
    }

    /// The most that can be charged before some limit's debt passes its bound.
    pub fn headroom(&self) -> i128 {
        let room = |m: &Meter| m.balance() + i128::from(m.limit.max_debt());
        self.meters.iter().map(room).min().unwrap_or(i128::MAX)
    }

    pub fn charge(&mut self, tokens: u64) {
        self.meters.iter_mut().for_each(|m| m.charge(tokens.into()));
        for kept in self.kept.iter_mut().filter(|_| self.charges_kept) {
            kept.meter.charge_down_to_empty(tokens.into());
        }
    }

    pub fn refund(&mut self, tokens: u64) {
        self.meters.iter_mut().for_each(|m| m.refund(tokens.into()));
    }

    pub fn reset(&mut self) {
        self.blocked = 0;
        self.kept.clear();
        for meter in &mut self.meters {
            *meter = Meter::full(meter.limit, self.side, self.now);
        }
    }
}

pub fn max_cost(limit: &Limit) -> u64 {
    match limit.kind() {
        Kind::Leaky => limit.max_debt(),
        _ => limit.burst(),
    }
}
