//! Buckets, as the contents of a table.

use super::floor::Floor;
use super::plans::Plans;
use crate::clock::Timeline;
use crate::local::account::{Account, OpenAccount, Wakeups};
use crate::local::driver::{self, Operation};
use crate::local::operations::IsIdle;
use crate::model::algorithm::{Balance, TOKEN};
use crate::model::change::Change;
use crate::model::kept::Kept;
use crate::model::limits::Limits;
use crate::model::meter::Meter;
use crate::model::packed::Work;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::raw::slot::Word;
use crate::sync::Arc;
use crate::table::{Contents, Converted, KeyState, Loss, Spending};

#[repr(C)]
pub(crate) struct Buckets {
    pub(crate) time: Timeline,
    pub(crate) plans: Plans,
}

/// Shows a closure each limit of a bucket, perhaps more than once. It gives when the bucket's block
/// ends, or `None` if it has waiters.
struct Inspect<F>(F);

impl<F: FnMut(&Meter, &dyn Balance, u64)> Work for Inspect<F> {
    type Output = Option<u64>;

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output> {
        let mono = limits.now().mono;
        limits.each(
            false,
            #[inline(always)]
            |_, meter, balance| self.0(meter, balance, mono),
        );
        Some(Some(0))
    }
}

impl<F: FnMut(&Meter, &dyn Balance, u64)> Operation for Inspect<F> {
    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output {
        self.run(&mut account.bucket.limits(account.rule, account.now));
        (!account.has_waiters()).then_some(account.bucket.blocked_until)
    }
}

impl Buckets {
    /// Shows `visit` each of a key's counts, with its moment and whether it is in force or only kept.
    /// The result is that of [`Inspect`].
    #[inline(always)]
    fn each_count(
        &self,
        state: KeyState<'_, Self>,
        now: u64,
        mut visit: impl FnMut(&Meter, &dyn Balance, Now, bool),
    ) -> Option<u64> {
        let (KeyState { slot, rule, kept }, now) = (state, self.time.moment(now, true));
        let inspect = &mut Inspect(
            #[inline(always)]
            |meter: &Meter, balance: &dyn Balance, mono| visit(meter, balance, now.at(mono), true),
        );
        // A look wakes nobody.
        let wakeups = &mut Wakeups::default();
        let (blocked_until, _) = driver::run_at(slot, rule, &self.time, now.mono, inspect, wakeups);
        for kept in kept.iter().filter(|kept| now.mono < kept.until()) {
            let meter = kept.meter();
            meter.open(&mut kept.state(), now, false, |balance| {
                visit(meter, balance, now, false)
            });
        }
        blocked_until
    }
}

/// Whole tokens, rounded up, so that keys which made the same calls a moment apart go together.
/// What rounding has added to an amount does not count.
fn whole(amount: u128) -> u64 {
    amount.saturating_sub(TOKEN >> 20).div_ceil(TOKEN) as u64
}

impl Contents for Buckets {
    type Rule = Rule;
    type Heap = Account;
    type Kept = Kept;
    type Change<'a> = Change<'a>;
    type Floor = Floor;
    type Deferred = Wakeups;

    const REUSES: bool = true;

    #[inline]
    fn width(rule: &Rule) -> usize {
        rule.width().unwrap_or(1)
    }

    #[inline]
    fn is_pinned(rule: &Rule) -> bool {
        rule.scope == Scope::Key
    }

    #[inline]
    fn can_step_back(&self) -> bool {
        self.time.can_step_back()
    }

    fn now(&self) -> u64 {
        self.time.now_exact()
    }

    #[inline(always)]
    fn is_idle(&self, state: KeyState<'_, Self>, since: u64) -> bool {
        // A look wakes nobody.
        let (time, wakeups) = (&self.time, &mut Wakeups::default());
        driver::run_at(state.slot, state.rule, time, since, &mut IsIdle(), wakeups).0
    }

    fn expiry(kept: &Kept) -> u64 {
        kept.until()
    }

    fn heap_bytes(kept: &Kept) -> usize {
        kept.heap_bytes()
    }

    fn loss(&self, state: KeyState<'_, Self>, floor: &mut Floor, now: u64) -> Loss {
        let (mut most, mut in_debt_until) = (Spending::default(), 0);
        let blocked_until = self.each_count(
            state,
            now,
            #[inline(always)]
            |meter, balance, now, is_in_force| {
                if is_in_force && balance.tokens() < 0 {
                    in_debt_until =
                        in_debt_until.max(now.mono.saturating_add(balance.wait(0).nanos()));
                }
                let spent = balance.spent();
                let beyond = || whole(spent.saturating_sub(floor.spent(&meter.limit, now)));
                most.beyond_floor = most.beyond_floor.max((spent > 0).then(beyond));
                most.in_all = most.in_all.max(whole(spent));
            },
        );
        match blocked_until.map(|end| end.max(in_debt_until)) {
            None => Loss::Waiters,
            Some(end) if end > now => Loss::Penalty(end),
            Some(_) => Loss::Tokens(most),
        }
    }

    fn lower_floor(&self, floor: &mut Floor, state: KeyState<'_, Self>, now: u64) {
        self.each_count(state, now, |meter, balance, now, _| {
            floor.lower_to(meter, balance, now)
        });
    }

    fn settle_floor(&self, floor: &mut Floor, now: u64) -> bool {
        floor.settle(now)
    }

    fn convert_floor(&self, floor: &mut Floor, change: &mut Change<'_>) {
        floor.convert(change, self.time.moment(self.now(), true));
    }

    fn change<'a>(&self, old: &'a Arc<Rule>, new: &'a Rule, is_for_many: bool) -> Change<'a> {
        Change::new(old, new, self.time.now_uncached(), is_for_many)
    }

    fn convert(
        &self,
        change: &mut Change<'_>,
        from: KeyState<'_, Self>,
        to: Converted<'_, Self>,
        wakeups: &mut Wakeups,
    ) -> Word<Account> {
        let (word, kept) =
            Account::convert(from.slot, from.kept, change, to.rest, &self.time, wakeups);
        *to.kept = kept;
        word
    }

    fn release_rules(&self) {
        self.plans.release();
    }
}
