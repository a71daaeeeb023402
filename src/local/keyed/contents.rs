//! Buckets, as the contents of a table.

use super::floor::Floor;
use super::plans::Plans;
use crate::clock::Timeline;
use crate::local::account::{Account, Wakeups};
use crate::local::driver;
use crate::local::operations::IsIdle;
use crate::model::algorithm::TOKEN;
use crate::model::change::Change;
use crate::model::kept::Kept;
use crate::model::limits::Limits;
use crate::model::meter::{Meter, State};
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

/// Shows `visit` each of a key's counts: its limits', and those that it keeps.
fn each_count(
    rule: &Rule,
    states: &mut [State],
    kept: &[Kept],
    now: Now,
    mut visit: impl FnMut(&Meter, &mut State),
) {
    (rule.meters().iter().zip(states)).for_each(|(meter, state)| visit(meter, state));
    let kept = kept.iter().filter(|kept| now.mono < kept.until());
    kept.for_each(|kept| visit(kept.meter(), &mut kept.state()));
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
        let KeyState { slot, rule, kept } = state;
        Account::with(slot, rule, |account| {
            if account.has_waiters() {
                return Loss::Waiters;
            }
            let now = account.advance(&self.time, now, true);
            let mut penalty = account.bucket.blocked_for(now);
            let mut limits = account.bucket.limits(rule, now);
            limits.each(false, |_, _, balance| {
                if balance.tokens() < 0 {
                    penalty = penalty.max(balance.wait(0).nanos());
                }
            });
            if penalty > 0 {
                return Loss::Penalty(now.mono.saturating_add(penalty));
            }
            let mut most = Spending::default();
            each_count(rule, limits.states, kept, now, |meter, state| {
                let spent = meter.spent(state, now);
                let beyond = || whole(spent.saturating_sub(floor.spent(&meter.limit, now)));
                most.beyond_floor = most.beyond_floor.max((spent > 0).then(beyond));
                most.in_all = most.in_all.max(whole(spent));
            });
            Loss::Tokens(most)
        })
    }

    fn lower_floor(&self, floor: &mut Floor, state: KeyState<'_, Self>, now: u64) {
        let KeyState { slot, rule, kept } = state;
        Account::with(slot, rule, |account| {
            let now = account.advance(&self.time, now, true);
            let lower = |meter: &Meter, state: &mut _| floor.lower_to(meter, state, now);
            each_count(rule, &mut account.bucket.states, kept, now, lower);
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
