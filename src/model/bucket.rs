//! A bucket in the form that holds any value, as it is on the heap.

use alloc::boxed::Box;
use alloc::vec::Vec;

use smallvec::SmallVec;

use super::algorithm::{Balance, Usage};
use super::allowance::Allowance;
use super::decision::{Denied, Granted, Reason, Span};
use super::earlier::{self, Earlier, Role};
use super::hint::less_likely;
use super::limits::{Limits, Refund, check};
use super::meter::{Meter, State};
use super::packed::shares;
use super::rule::Rule;
use super::standing::Standing;
use super::time::Now;

/// The most earlier limits in a bucket that stands for several. Every new key copies a floor's.
const MAX_MERGED: usize = 8;

/// One state for each limit of a rule.
pub(crate) type States = SmallVec<[State; 1]>;

#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    pub(crate) states: States,
    /// When its block ends, or 0.
    pub(crate) blocked_until: u64,
    /// Never empty if it is there.
    #[allow(clippy::box_collection)] // Few buckets have any, so it should take one word.
    earlier: Option<Box<Vec<Earlier>>>,
}

/// States that are not packed, at one moment.
pub(crate) struct Unpacked<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) states: &'a mut [State],
    pub(crate) now: Now,
}

impl Limits for Unpacked<'_> {
    #[inline(always)]
    fn rule(&self) -> &Rule {
        self.rule
    }

    #[inline(always)]
    fn now(&self) -> Now {
        self.now
    }

    #[inline(always)]
    fn each(&mut self, store: bool, mut visit: impl FnMut(usize, &Meter, &mut dyn Balance)) {
        for (index, (meter, state)) in self.rule.meters().iter().zip(&mut *self.states).enumerate()
        {
            meter.open(
                state,
                self.now,
                store,
                #[inline(always)]
                |balance| visit(index, meter, balance),
            );
        }
    }
}

impl Bucket {
    pub(crate) fn new(states: States) -> Self {
        Self {
            states,
            blocked_until: 0,
            earlier: None,
        }
    }

    pub(crate) fn full(rule: &Rule, now: Now) -> Self {
        Self::new(rule.meters().iter().map(|meter| meter.full(now)).collect())
    }

    /// The bucket in words that [`Bucket::pack`] wrote.
    pub(crate) fn unpack(rule: &Rule, words: &mut [u64]) -> Self {
        let states = shares(rule, words).map(|(meter, words)| meter.unpack(words));
        Self::new(states.collect())
    }

    /// Writes it into as many `words` as its rule takes, and says whether they hold all of it.
    #[inline]
    pub(crate) fn pack(&self, rule: &Rule, now: Now, words: &mut [u64]) -> bool {
        self.blocked_for(now) == 0
            && self.earlier.is_none()
            && (shares(rule, words).zip(&self.states))
                .all(|((meter, words), state)| meter.pack(state, now, words))
    }

    #[inline(always)]
    pub(crate) fn limits<'a>(&'a mut self, rule: &'a Rule, now: Now) -> Unpacked<'a> {
        let states = &mut self.states;
        Unpacked { rule, states, now }
    }

    /// The nanoseconds left of its block.
    #[inline(always)]
    pub(crate) fn blocked_for(&self, now: Now) -> u64 {
        self.blocked_until.saturating_sub(now.mono)
    }

    /// Shows `visit` what earlier quotas allow each limit, if there are any.
    #[inline(always)]
    fn allowances(&mut self, rule: &Rule, now: Now, mut visit: impl FnMut(usize, Allowance<'_>)) {
        if let Some(list) = &mut self.earlier {
            less_likely();
            (0..rule.meters().len()).for_each(|at| visit(at, Allowance::of(list, rule, at, now)));
        }
    }

    /// The most that earlier quotas let it grant now, whatever its limits hold.
    #[inline(always)]
    fn allowance(&mut self, rule: &Rule, now: Now) -> u64 {
        let mut fewest = u64::MAX;
        self.allowances(rule, now, |_, mut it| fewest = fewest.min(it.tokens()));
        fewest
    }

    /// The most that it can grant now.
    pub(crate) fn available(&mut self, rule: &Rule, now: Now) -> u64 {
        match self.blocked_for(now) {
            0 => (self.limits(rule, now).available()).min(self.allowance(rule, now)),
            _ => 0,
        }
    }

    /// Takes `tokens`, into debt if need be, and says how it stands then. Its present limits count
    /// them from `date`.
    #[inline(always)]
    pub(crate) fn debit(&mut self, rule: &Rule, (now, date): (Now, Now), tokens: u64) -> Granted {
        let owed = tokens.saturating_sub(self.allowance(rule, now));
        if let Some(list) = &mut self.earlier {
            earlier::debit(list, now, tokens, owed);
        }
        let mut granted = self.limits(rule, date).debit(tokens);
        self.allowances(rule, now, |_, mut it| {
            let (remaining, reset) = (it.tokens(), Span::from_nanos(it.wait(0, u64::MAX)));
            granted = granted.and(Granted { remaining, reset });
        });
        if self.blocked_for(now) > 0 {
            granted.remaining = 0;
        }
        granted
    }

    /// As [`Limits::report`], with its block and what earlier quotas allow.
    pub(crate) fn report(&mut self, rule: &Rule, now: Now, ahead: u64, standing: &mut Standing) {
        self.limits(rule, now).report(ahead, standing);
        standing.blocked = self.blocked_for(now);
        self.allowances(rule, now, |index, mut it| {
            let limit = &mut standing.limits[index];
            let allowed = it.tokens().saturating_sub(ahead);
            if allowed < limit.remaining {
                (limit.remaining, limit.next) = (allowed, Span::ZERO);
            }
            let later = |own: Span, wait: u64| Span::from_nanos(own.nanos().max(wait));
            limit.next = later(limit.next, it.wait(ahead, limit.remaining + 1));
            limit.full = later(limit.full, it.wait(0, u64::MAX));
        });
    }

    /// The longest block among the limits that deny `cost`, in nanoseconds.
    pub(crate) fn block_for_denial(&mut self, rule: &Rule, now: Now, ahead: u64, cost: u64) -> u64 {
        let mut longest = 0;
        self.limits(rule, now).each(false, |_, meter, balance| {
            if check(meter, balance, ahead, cost).is_err() {
                longest = longest.max(meter.limit.block_nanos());
            }
        });
        self.allowances(rule, now, |index, mut it| {
            if it.check((ahead, cost), Ok(())).is_err() {
                longest = longest.max(rule.meters()[index].limit.block_nanos());
            }
        });
        longest
    }

    /// As [`Limits::check`], and a block denies too.
    #[inline(always)]
    pub(crate) fn check(
        &mut self,
        rule: &Rule,
        now: Now,
        ahead: u64,
        cost: u64,
    ) -> Result<(), Denied> {
        let mut verdict = self.limits(rule, now).check(ahead, cost);
        self.allowances(rule, now, |_, mut it| {
            verdict = it.check((ahead, cost), verdict)
        });
        match self.blocked_for(now) {
            blocked if blocked == 0 || cost == 0 => verdict,
            blocked => {
                let by_block = Denied::new(Some(Span::from_nanos(blocked)), 0);
                let mut denied = verdict.err().map_or(by_block, |by_limit| {
                    let limit = by_limit.limit;
                    Denied {
                        limit,
                        ..by_limit.and(by_block)
                    }
                });
                if denied.reason == Reason::Exhausted {
                    denied.reason = Reason::Blocked;
                }
                Err(denied)
            }
        }
    }

    /// Whether forgetting it would change nothing, at `now` or later.
    pub(crate) fn is_idle(&mut self, rule: &Rule, now: Now) -> bool {
        self.forget_spent_earlier(rule, now);
        self.blocked_for(now) == 0 && self.earlier.is_none() && self.limits(rule, now).spent() == 0
    }

    /// Whether it may have spent a window's tokens just before its last step. A change of quota has
    /// to allow for those, even if it is full now.
    pub(crate) fn may_have_spent_last_window(&self, rule: &Rule, now: Now) -> bool {
        let mut limits = rule.meters().iter().zip(&self.states);
        limits.any(|(meter, state)| meter.may_have_spent_last_window(state, now))
    }

    /// The most that any limit has spent, earlier ones included. A block counts as more than any.
    pub(crate) fn spent(&mut self, rule: &Rule, now: Now) -> u128 {
        let own = self.limits(rule, now).spent();
        let most = self
            .earlier_mut()
            .iter_mut()
            .fold(own, |most, earlier| most.max(earlier.spent(now)));
        if self.blocked_for(now) > 0 {
            u128::MAX
        } else {
            most
        }
    }

    /// What each limit has spent, in the quota's order.
    pub(crate) fn usages(&mut self, rule: &Rule, now: Now) -> SmallVec<[Usage; 1]> {
        let mut usages = SmallVec::new();
        (self.limits(rule, now)).each(false, |_, _, balance| usages.push(balance.usage()));
        usages
    }

    /// Takes what it must never to hold more than `other`, a bucket under the same rule.
    pub(crate) fn lower_to(&mut self, other: &mut Self, rule: &Rule, now: Now) {
        let usages = other.usages(rule, now);
        (self.limits(rule, now)).each(true, |index, _, balance| balance.lower_to(&usages[index]));
        self.blocked_until = self.blocked_until.max(other.blocked_until);
        if let Some(others) = &mut other.earlier {
            earlier::lower_to(self.earlier.get_or_insert_default(), others, now);
        }
        if self.earlier_mut().len() > MAX_MERGED {
            let aside = self.earlier_mut().iter().filter(|it| it.limit().is_some());
            let aside = earlier::largest(aside.cloned().collect(), MAX_MERGED / 2);
            self.flatten(rule, now);
            self.set_earlier(aside);
        }
    }

    #[inline(always)]
    pub(crate) fn earlier_mut(&mut self) -> &mut [Earlier] {
        self.earlier.as_deref_mut().map_or(&mut [], |list| list)
    }

    pub(crate) fn take_earlier(&mut self) -> Vec<Earlier> {
        self.earlier.take().map_or_else(Vec::new, |list| *list)
    }

    pub(crate) fn set_earlier(&mut self, earlier: Vec<Earlier>) {
        self.earlier = (!earlier.is_empty()).then(|| Box::new(earlier));
    }

    /// Forgets the earlier limits. What a change carried over counts from that change instead.
    pub(crate) fn flatten(&mut self, rule: &Rule, now: Now) {
        for mut earlier in self.take_earlier() {
            if let (Role::Carried, Some(at)) = (earlier.role, earlier.successor) {
                let usage = earlier.usage(now);
                rule.meters()[at].open(&mut self.states[at], now, true, |b| b.lower_to(&usage));
            }
        }
    }

    fn refundable_earlier(&mut self) -> impl Iterator<Item = &mut Earlier> {
        self.earlier_mut().iter_mut().filter(|it| !it.has_missed)
    }

    pub(crate) fn credit(&mut self, rule: &Rule, now: Now, tokens: u64) {
        self.limits(rule, now).credit(tokens);
        for earlier in self.refundable_earlier() {
            earlier.open(now, |balance| balance.credit(tokens));
        }
    }

    pub(crate) fn give_back(&mut self, rule: &Rule, now: Now, refund: &Refund<'_>) {
        self.limits(rule, now).give_back(refund);
        for Earlier { meter, state, .. } in self.refundable_earlier() {
            meter.open(state, now, true, |balance| refund.pay(meter, balance, now));
        }
    }

    /// Drops the earlier limits that no longer know anything that the present ones do not.
    #[inline(always)]
    pub(crate) fn forget_spent_earlier(&mut self, rule: &Rule, now: Now) {
        if let Some(list) = &mut self.earlier {
            earlier::prune(list, (rule, &mut self.states), now);
            self.earlier.take_if(|list| list.is_empty());
        }
    }
}
