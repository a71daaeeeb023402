//! What every algorithm can do.

use smallvec::SmallVec;

use crate::model::decision::Span;

/// The bits of a word that an algorithm may use. The top one is not among them.
pub(crate) const WORD_BITS: u32 = 63;

/// One token, in the fixed point in which algorithms compare what they have spent.
pub(crate) const TOKEN: u128 = 1 << 60;

/// One limit's state, opened at one moment.
pub(crate) trait Balance {
    /// The most tokens held.
    fn burst(&self) -> u64;

    /// Whole tokens, rounded down; negative in debt.
    fn tokens(&self) -> i64;

    /// Whole tokens, or 0 in debt.
    #[inline(always)]
    fn room(&self) -> u64 {
        self.tokens().max(0) as u64
    }

    /// Whether `tokens` are at most [`Balance::room`].
    #[inline(always)]
    fn has(&self, tokens: u64) -> bool {
        tokens <= self.room()
    }

    /// The time until the balance reaches `tokens`, which is at most 2^62. Past the burst, the
    /// excess counts as taken the moment that it arrives, so no queue that long is served sooner.
    fn wait(&self, tokens: u64) -> Span;

    /// When it will be full if nothing more is taken, on a clock that reads `now`.
    #[inline]
    fn full_at(&self, now: u64) -> u64 {
        now.saturating_add(self.wait(self.burst()).nanos())
    }

    /// The time until `cost` fits, once `ahead` tokens have gone to waiters. Each is under 2^61.
    #[inline(always)]
    fn wait_behind(&self, ahead: u64, cost: u64) -> Span {
        self.wait(ahead + cost)
    }

    /// True if [`Balance::wait_behind`] is under 4 µs, and perhaps if it is a little longer.
    #[inline(always)]
    fn is_due_soon(&self, ahead: u64, cost: u64) -> bool {
        self.wait_behind(ahead, cost).is_brief()
    }

    /// Takes tokens, into debt if need be. The caller keeps the debt within the limit's bound.
    fn debit(&mut self, tokens: u64);

    /// Gives tokens back, debt first, and never above the burst.
    fn credit(&mut self, tokens: u64);

    /// Gives back up to `tokens` of a grant, but only what that grant still costs.
    fn give_back(&mut self, grant: Grant, tokens: u64);

    /// Makes it full.
    fn fill(&mut self);

    /// What is missing from the burst, debt included, in [`TOKEN`]s.
    fn spent(&self) -> u128;

    /// Takes what it must for [`Balance::spent`] to be at least `spent`.
    fn spend_up_to(&mut self, spent: u128);

    /// What is spent and when, for another limit to take over.
    fn usage(&self) -> Usage;

    /// Takes over another limit's usage. This one is full before, and its balance is
    /// `max(0, burst - spent) - debt` after.
    fn adopt(&mut self, usage: &Usage) {
        self.spend_up_to(usage.carried(self.burst()));
    }

    /// Takes what it must never to hold more than the same limit with this `usage` would.
    fn lower_to(&mut self, usage: &Usage) {
        self.spend_up_to(usage.spent);
    }
}

/// What is known of an earlier grant.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    /// When it was made.
    pub(crate) date: u64,
    /// At least the whole tokens that were missing from the burst just after it, or its cost if
    /// that is not known.
    pub(crate) deficit: u64,
    /// When the limit was then due to be full, or `u64::MAX` if that is not known.
    pub(crate) full_at: u64,
}

/// What a limit has spent, in a form that depends on no clock and no encoding.
#[derive(Clone, Debug)]
pub(crate) struct Usage {
    /// As [`Balance::spent`] gives it, but never rounded to a whole token.
    pub(crate) spent: u128,
    /// The burst that it is missing from.
    pub(crate) burst: u64,
    pub(crate) dates: Dates,
}

/// When the tokens of a [`Usage`] were spent, as far as the algorithm remembers.
#[derive(Clone, Debug)]
pub(crate) enum Dates {
    Unknown,
    /// A sliding counter's two windows. The current one is `length` long and `age` old.
    Windows {
        previous: u64,
        current: u64,
        age: u64,
        length: u64,
    },
    /// A log's entries. Debt is not among them.
    Entries(Calls),
}

/// Calls, oldest first, as their age and their tokens.
pub(crate) type Calls = SmallVec<[(u64, u64); 2]>;

impl Usage {
    pub(crate) fn debt(&self) -> u128 {
        self.spent.saturating_sub(u128::from(self.burst) * TOKEN)
    }

    pub(crate) fn without_debt(mut self) -> Self {
        self.spent -= self.debt();
        self
    }

    /// What counts as spent under a limit that holds `burst`. A sliding counter's is rounded up.
    pub(crate) fn carried(&self, burst: u64) -> u128 {
        let exact = (self.spent - self.debt()).min(u128::from(burst) * TOKEN) + self.debt();
        match self.dates {
            Dates::Windows { .. } => exact.next_multiple_of(TOKEN),
            _ => exact,
        }
    }
}

/// An amount in [`TOKEN`]s as whole tokens, rounded up, and no more than a state can hold.
pub(super) fn whole(amount: u128) -> u64 {
    amount.div_ceil(TOKEN).min(1 << 61) as u64
}
