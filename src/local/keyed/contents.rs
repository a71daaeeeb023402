//! Buckets, as the contents of a table.

use super::floor::Floor;
use crate::clock::Timeline;
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Operation};
use crate::local::operations::{IsIdle, Spent};
use crate::local::timings::Timings;
use crate::model::algorithm::TOKEN;
use crate::model::change::Change;
use crate::model::meter::Meter;
use crate::model::rule::{Rule, Scope};
use crate::raw::slot::Word;
use crate::sync::{Arc, AtomicU64};
use crate::table::{Contents, State};

pub(crate) struct Buckets {
    pub(crate) time: Timeline,
    pub(crate) timings: Timings,
}

impl Buckets {
    /// Whether the key has to be kept for the sake of its last window, though it may be full.
    #[inline]
    fn keeps_window(&self, state: State<'_, Self>, mono: u64) -> bool {
        let rule = state.rule;
        rule.meters().iter().any(Meter::has_steps)
            && self.timings.differ()
            && Account::with((state.word, state.rest), rule, |account| {
                (account.bucket)
                    .may_have_spent_last_window(rule, self.time.moment(mono, rule.is_aligned))
            })
    }

    #[inline(always)]
    fn look<O: Operation>(&self, state: State<'_, Self>, mono: u64, mut look: O) -> O::Output {
        let (words, at) = ((state.word, state.rest), (&self.time, mono));
        // A look wakes nobody.
        driver::run_at(words, state.rule, at, &mut look, &mut Wakeups::default()).0
    }
}

impl Contents for Buckets {
    type Rule = Rule;
    type Heap = Account;
    type Floor = Floor;
    type Deferred = Wakeups;

    #[inline]
    fn width(rule: &Rule) -> usize {
        rule.width().unwrap_or(1)
    }

    #[inline]
    fn is_pinned(rule: &Rule) -> bool {
        rule.scope == Scope::Key
    }

    fn now(&self) -> u64 {
        self.time.now_exact()
    }

    #[inline]
    fn is_idle(&self, State { word, rest, rule }: State<'_, Self>, since: u64) -> bool {
        !self.keeps_window(State { word, rest, rule }, since)
            && self.look(State { word, rest, rule }, since, IsIdle())
    }

    #[inline]
    fn spent(&self, state: State<'_, Self>, now: u64) -> Option<u128> {
        self.look(state, now, Spent())
    }

    /// To a whole token, so that keys which made the same calls a moment apart go together.
    fn round_up(spent: u128) -> u128 {
        spent.checked_next_multiple_of(TOKEN).unwrap_or(u128::MAX)
    }

    fn lower_floor(&self, floor: &mut Floor, state: State<'_, Self>, now: u64) {
        Account::with((state.word, state.rest), state.rule, |account| {
            let now = account.advance(&self.time, now, state.rule.is_aligned);
            floor.lower_to(&mut account.bucket, state.rule, now);
        });
    }

    fn settle_floor(&self, floor: &mut Floor, rule: &Arc<Rule>, now: u64) -> bool {
        floor.settle(rule, &self.time, now)
    }

    fn convert(
        &self,
        State { word, rest, rule }: State<'_, Self>,
        (new_rule, new_rest): (&Rule, &[AtomicU64]),
        wakeups: &mut Wakeups,
    ) -> Word<Account> {
        // A key that could have been dropped fares as if it had been.
        let mono = self.now();
        if !Self::is_pinned(rule) && self.is_idle(State { word, rest, rule }, mono) {
            let now = self.time.moment(mono, new_rule.is_aligned);
            return Account::full_word(new_rule, now, new_rest);
        }
        let change = Change::new(rule, new_rule);
        Account::convert((word, rest), (&change, new_rest), &self.time, wakeups)
    }
}
