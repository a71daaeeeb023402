//! Pure arithmetic, one file an algorithm: no atomics, no clock, no keys.
//!
//! Times are nanoseconds on the limit's own clock: since the limiter was built, or Unix time if
//! the limit is aligned. A time older than the state mints nothing.

mod bucket;
mod log;
mod meter;
mod refill;
mod rule;
mod sliding;

pub(crate) use bucket::Bucket;
pub(crate) use meter::{Meter, State, with_one_word};
pub(crate) use refill::{Smooth, Steps};
pub(crate) use rule::{Change, Now, Rule, States};
pub(crate) use sliding::Sliding;

use crate::model::decision::{Decision, Denied, Granted, Span};

/// The bits of a word that an algorithm may use. The top one is not among them.
pub(crate) const WORD_BITS: u32 = 63;

/// What every algorithm can do, on state that is not confined to a word.
pub(crate) trait Algorithm {
    type State;

    /// The state in which every key starts.
    fn full(&self, now: u64) -> Self::State;

    /// Whole tokens, rounded down; negative in debt.
    fn balance(&self, state: &mut Self::State, now: u64) -> i64;

    /// The time until the balance reaches `tokens`. Past the burst, the excess counts as taken
    /// the moment that it arrives, so no queue of that many tokens is served sooner.
    fn wait(&self, state: &mut Self::State, now: u64, tokens: u128) -> Span;

    /// Takes tokens, into debt if need be. The caller keeps the debt within the limit's bound.
    fn debit(&self, state: &mut Self::State, now: u64, tokens: u64);

    /// Gives tokens back, never above the burst.
    fn credit(&self, state: &mut Self::State, now: u64, tokens: u64);

    /// Takes over the state of `old`, with the balance `max(0, burst - spent) - debt`.
    /// Each has its own reading of the same moment.
    fn carry(&self, now: u64, old: &Self, state: Self::State, old_now: u64) -> Self::State;

    /// A value that every debit changes and that the passing of time does not.
    fn mark(&self, state: &Self::State) -> u128;

    fn burst(&self) -> u64;

    /// How the state stands, in the terms of a grant.
    #[inline(always)]
    fn standing(&self, state: &mut Self::State, now: u64) -> Granted {
        Granted {
            remaining: self.balance(state, now).max(0) as u64,
            reset: self.wait(state, now, self.burst().into()),
        }
    }

    /// Whether `cost` fits after `ahead` tokens have gone to waiters. Takes nothing.
    #[inline(always)]
    fn check(
        &self,
        state: &mut Self::State,
        now: u64,
        ahead: u128,
        cost: u64,
    ) -> Result<(), Denied> {
        let balance = self.balance(state, now).max(0) as u128;
        let tokens = ahead + u128::from(cost);
        if tokens <= balance || cost == 0 {
            return Ok(());
        }
        let wait = (cost <= self.burst()).then(|| self.wait(state, now, tokens));
        Err(Denied::new(wait, balance.saturating_sub(ahead) as u64))
    }
}

/// A limit's algorithm, its state and its time.
pub(crate) type Part<'a, A> = (&'a A, &'a mut <A as Algorithm>::State, u64);

/// Takes `cost` from one limit if it fits.
#[inline(always)]
fn take_one<A: Algorithm>((algorithm, state, now): Part<'_, A>, cost: u64) -> Decision {
    algorithm.check(state, now, 0, cost)?;
    algorithm.debit(state, now, cost);
    Ok(algorithm.standing(state, now))
}

/// Takes `cost` from two limits if it fits both.
#[inline(always)]
fn take_two<A: Algorithm, B: Algorithm>(a: Part<'_, A>, b: Part<'_, B>, cost: u64) -> Decision {
    let second =
        b.0.check(b.1, b.2, 0, cost)
            .map_err(|denied| Denied { limit: 1, ..denied });
    match (a.0.check(a.1, a.2, 0, cost), second) {
        (Ok(()), Ok(())) => Ok(take_one(a, cost)?.and(take_one(b, cost)?)),
        (Err(first), Err(second)) => Err(first.and(second)),
        (Err(denied), _) | (_, Err(denied)) => Err(denied),
    }
}

/// Tokens that are due within this many nanoseconds are due soon; so may some later ones be.
const SOON_NANOS: u64 = 4_096;

pub(crate) enum Outcome<W = u64> {
    Granted { granted: Granted, word: W },
    Denied { denied: Denied, soon: bool },
}

/// An algorithm whose usual states fit the low [`WORD_BITS`] of one word.
pub(crate) trait OneWord: Algorithm + Copy {
    /// Whether it can follow the wall clock.
    const CAN_ALIGN: bool = true;

    /// The word for a state, unless it is too large, too deep in debt or too late in time.
    fn pack(&self, state: &Self::State, now: u64) -> Option<u64>;

    fn unpack(&self, word: u64) -> Self::State;

    /// Decides a call. `None` if the state after it has no word.
    #[inline(always)]
    fn decide(&self, word: u64, now: u64, cost: u64) -> Option<Outcome> {
        let mut state = self.unpack(word);
        Some(match take_one((self, &mut state, now), cost) {
            Ok(granted) => {
                let word = self.pack(&state, now)?;
                Outcome::Granted { granted, word }
            }
            Err(denied) => {
                let soon = denied.wait.is_under(SOON_NANOS);
                Outcome::Denied { denied, soon }
            }
        })
    }

    /// Writes out the parameters, as at most [`PARAMETERS`] numbers.
    fn save(&self, put: &mut impl FnMut(u64));

    /// Reads back what [`OneWord::save`] wrote. Any mix of saved numbers is safe to read.
    fn restore(get: &mut impl FnMut() -> u64) -> Self;
}

pub(crate) const PARAMETERS: usize = 8;
