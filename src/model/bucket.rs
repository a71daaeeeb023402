//! A bucket in the form that holds any value, as it is on the heap.

use smallvec::SmallVec;

use super::algorithm::Balance;
use super::decision::{Denied, Granted, Reason, Span};
use super::limits::{Limits, check};
use super::meter::{Meter, State};
use super::packed::shares;
use super::rule::Rule;
use super::standing::Standing;
use super::time::Now;

/// One state for each limit of a rule.
pub(crate) type States = SmallVec<[State; 1]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Bucket {
    pub(crate) states: States,
    /// When its block ends, or 0.
    pub(crate) blocked_until: u64,
}

/// States that are not packed, at one moment.
pub(crate) struct Unpacked<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) states: &'a mut [State],
    pub(crate) now: Now,
}

impl Limits for Unpacked<'_> {
    #[inline]
    fn rule(&self) -> &Rule {
        self.rule
    }

    #[inline]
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
        }
    }

    /// The bucket in which each limit has the `state` that is given for it.
    #[inline(always)]
    pub(crate) fn from_fn(rule: &Rule, mut state: impl FnMut(&Meter) -> State) -> Self {
        // `collect` copies each state twice, which is most of what a state costs.
        Self::new(match rule.meters() {
            [meter] => States::from_buf([state(meter)]),
            meters => States::from_vec(meters.iter().map(state).collect()),
        })
    }

    pub(crate) fn full(rule: &Rule, now: Now) -> Self {
        Self::from_fn(rule, |meter| meter.full(now))
    }

    /// A copy of `limits`, wherever they are stored.
    pub(crate) fn copy_of(limits: &mut impl Limits) -> Self {
        let (mut states, now) = (States::new(), limits.now());
        limits.each(false, |_, meter, balance| {
            states.push(meter.adopt(&balance.usage(), now))
        });
        Self::new(states)
    }

    /// The bucket in words that [`Bucket::pack`] wrote.
    #[inline]
    pub(crate) fn unpack(rule: &Rule, words: &mut [u64]) -> Self {
        let mut shares = shares(rule, words).map(|(_, words)| words);
        Self::from_fn(rule, |meter| {
            meter.unpack(shares.next().unwrap_or_default())
        })
    }

    /// Writes it into as many `words` as its rule takes, and says whether they hold all of it.
    #[inline]
    pub(crate) fn pack(&self, rule: &Rule, now: Now, words: &mut [u64]) -> bool {
        self.blocked_for(now) == 0
            && (shares(rule, words).zip(&self.states))
                .all(|((meter, words), state)| meter.pack(state, now, words))
    }

    #[inline]
    pub(crate) fn limits<'a>(&'a mut self, rule: &'a Rule, now: Now) -> Unpacked<'a> {
        let states = &mut self.states;
        Unpacked { rule, states, now }
    }

    /// The nanoseconds left of its block.
    #[inline]
    pub(crate) fn blocked_for(&self, now: Now) -> u64 {
        self.blocked_until.saturating_sub(now.mono)
    }

    /// The most that it can grant now.
    pub(crate) fn available(&mut self, rule: &Rule, now: Now) -> u64 {
        match self.blocked_for(now) {
            0 => self.limits(rule, now).available(),
            _ => 0,
        }
    }

    /// Takes `tokens`, into debt if need be, and says how it stands then. Its limits count them from
    /// `date`.
    #[inline]
    pub(crate) fn debit(&mut self, rule: &Rule, now: Now, date: Now, tokens: u64) -> Granted {
        let mut granted = self.limits(rule, date).debit(tokens);
        if self.blocked_for(now) > 0 {
            granted.remaining = 0;
        }
        granted
    }

    /// As [`Limits::report`], with its block.
    pub(crate) fn report(&mut self, rule: &Rule, now: Now, ahead: u64, standing: &mut Standing) {
        self.limits(rule, now).report(ahead, standing);
        standing.blocked = self.blocked_for(now);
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
    #[inline]
    pub(crate) fn check(
        &mut self,
        rule: &Rule,
        now: Now,
        ahead: u64,
        cost: u64,
    ) -> Result<(), Denied> {
        let verdict = self.limits(rule, now).check(ahead, cost);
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
        self.blocked_for(now) == 0 && self.limits(rule, now).spent() == 0
    }

    /// Takes what it must never to hold more than `other`, a bucket under the same rule.
    #[cfg(feature = "snapshot")]
    pub(crate) fn lower_to(&mut self, other: &mut Self, rule: &Rule, now: Now) {
        self.limits(rule, now).each(true, |index, meter, balance| {
            balance.lower_to(&meter.usage(&mut other.states[index], now));
        });
        self.blocked_until = self.blocked_until.max(other.blocked_until);
    }
}
