//! A bucket in the form that holds any value, as it is on the heap.

use alloc::boxed::Box;
use alloc::vec::Vec;

use smallvec::SmallVec;

use super::algorithm::{Balance, Usage};
use super::decision::{Denied, Reason, Span};
use super::earlier::{self, Earlier};
use super::limits::{Limits, Refund, check};
use super::meter::{Meter, State};
use super::packed::shares;
use super::rule::Rule;
use super::time::Now;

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

    /// The most that a block and earlier quotas let it grant now, whatever its limits hold.
    #[inline(always)]
    pub(crate) fn allowance(&mut self, now: Now) -> u64 {
        match (self.blocked_for(now), &mut self.earlier) {
            (0, None) => u64::MAX,
            (0, Some(list)) => earlier::allowance(list, now),
            _ => 0,
        }
    }

    /// The longest block among the limits that deny `cost`, in nanoseconds.
    pub(crate) fn block_for_denial(&mut self, rule: &Rule, now: Now, ahead: u64, cost: u64) -> u64 {
        let mut longest = 0;
        self.limits(rule, now).each(false, |_, meter, balance| {
            if check(meter, balance, ahead, cost).is_err() {
                longest = longest.max(meter.limit.block_nanos());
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
        if let Some(list) = &mut self.earlier {
            verdict = earlier::check(list, (rule, now), (ahead, cost), verdict);
        }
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

    /// Charges a grant to the earlier limits too, down to empty.
    #[inline(always)]
    pub(crate) fn debit_earlier(&mut self, now: Now, tokens: u64) {
        if let Some(list) = &mut self.earlier {
            earlier::debit(list, now, tokens);
        }
    }

    pub(crate) fn credit(&mut self, rule: &Rule, now: Now, tokens: u64) {
        self.limits(rule, now).credit(tokens);
        for earlier in self.earlier_mut() {
            earlier.open(now, |balance| balance.credit(tokens));
        }
    }

    pub(crate) fn give_back(&mut self, rule: &Rule, now: Now, refund: &Refund<'_>) {
        self.limits(rule, now).give_back(refund);
        for Earlier { meter, state, .. } in self.earlier_mut() {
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
