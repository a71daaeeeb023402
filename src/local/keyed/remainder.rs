//! What a floor keeps of the keys whose plans it has no room for.

use crate::model::algorithm::{Balance, TOKEN};
use crate::model::bucket::Bucket;
use crate::model::earlier::Role;
use crate::model::limits::Limits;
use crate::model::rule::Rule;
use crate::model::time::Now;

/// The worst of some buckets under any rules. It does not refill, but ends when all would be full.
#[derive(Clone, Copy, Default)]
pub(crate) struct Remainder {
    /// The most that any limit has spent of its burst, in [`TOKEN`]s.
    pub(crate) spent: u128,
    /// The most that any owes beyond that.
    pub(crate) debt: u128,
    pub(crate) until: u64,
    pub(crate) blocked_until: u64,
}

impl Remainder {
    pub(super) fn of(bucket: &mut Bucket, rule: &Rule, now: Now) -> Self {
        let mut worst = Self {
            blocked_until: bucket.blocked_until,
            ..Self::default()
        };
        let mut add = |balance: &mut dyn Balance| {
            let (spent, burst) = (balance.spent(), u128::from(balance.burst()) * TOKEN);
            worst = worst.and(Self {
                spent: spent.min(burst),
                debt: spent.saturating_sub(burst),
                until: (now.mono).saturating_add(balance.wait(balance.burst()).nanos()),
                blocked_until: 0,
            });
        };
        (bucket.limits(rule, now)).each(false, |_, _, balance| add(balance));
        // A ceiling lacks a whole window's tokens that the key may never have spent.
        let counted = (bucket.earlier_mut().iter_mut()).filter(|it| it.role != Role::Ceiling);
        counted.for_each(|earlier| earlier.open(now, &mut add));
        worst
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            spent: self.spent.max(other.spent),
            debt: self.debt.max(other.debt),
            until: self.until.max(other.until),
            blocked_until: self.blocked_until.max(other.blocked_until),
        }
    }

    pub(super) fn is_over(&self, mono: u64) -> bool {
        self.until.max(self.blocked_until) <= mono
    }

    /// A bucket under `rule` that is no better off than any that this stands for.
    pub(super) fn bucket(&self, rule: &Rule, now: Now) -> Bucket {
        let mut worst = Bucket::full(rule, now);
        worst.blocked_until = self.blocked_until;
        if now.mono < self.until {
            worst.limits(rule, now).each(true, |_, _, balance| {
                let burst = u128::from(balance.burst()) * TOKEN;
                balance.spend_up_to(self.spent.min(burst) + self.debt);
            });
        }
        if self.debt > 0 {
            self.shorten_debts(&mut worst, rule, now);
        }
        worst
    }

    /// Cuts the debts of `bucket` to what it can pay by the time that those it stands for are full.
    /// A moment's debt under a fast plan would otherwise shut out a slow plan's newcomers for days.
    pub(super) fn shorten_debts(&self, bucket: &mut Bucket, rule: &Rule, now: Now) {
        let left = u128::from(self.until.saturating_sub(now.mono));
        bucket.limits(rule, now).each(true, |_, meter, balance| {
            let (count, period) = (meter.limit.count(), meter.limit.period_nanos());
            let payable = (left * u128::from(count)).div_ceil(period.into());
            let debt = u128::from(balance.tokens().min(0).unsigned_abs());
            balance.credit(debt.saturating_sub(payable) as u64);
        });
    }
}
