//! One limit's algorithm and state, chosen at run time.

use super::bucket::Base;
use super::log::{Entries, Log};
use super::sliding::Windows;
use super::{Algorithm, Bucket, OneWord, Part, Sliding, Smooth, Steps, take_one, take_two};
use crate::model::decision::{Decision, Denied, Granted, Span};
use crate::model::quota::{Kind, Limit};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Meter {
    Smooth(Bucket<Smooth>),
    Stepped(Bucket<Steps>),
    Sliding(Sliding),
    Log(Log),
}

#[derive(Clone, Debug)]
pub(crate) enum State {
    Bucket(Base),
    Sliding(Windows),
    Log(Entries),
}

/// Runs `$body` with a meter's algorithm and a state's contents.
macro_rules! dispatch {
    ($meter:expr, $state:expr, |$algorithm:ident, $inner:ident| $body:expr) => {
        match ($meter, $state) {
            (Meter::Smooth($algorithm), State::Bucket($inner)) => $body,
            (Meter::Stepped($algorithm), State::Bucket($inner)) => $body,
            (Meter::Sliding($algorithm), State::Sliding($inner)) => $body,
            (Meter::Log($algorithm), State::Log($inner)) => $body,
            _ => unreachable!("a state is only ever used with the meter that made it"),
        }
    };
}

/// Runs `$body` with a meter's algorithm if that has a word, and `$otherwise` if not.
macro_rules! with_one_word {
    ($meter:expr, |$algorithm:ident| $body:expr, $otherwise:expr) => {
        match $meter {
            $crate::algorithm::Meter::Smooth($algorithm) => $body,
            $crate::algorithm::Meter::Stepped($algorithm) => $body,
            $crate::algorithm::Meter::Sliding($algorithm) => $body,
            $crate::algorithm::Meter::Log(_) => $otherwise,
        }
    };
}
pub(crate) use with_one_word;

impl Meter {
    /// The meter for a valid limit, from `now` on.
    pub(super) fn new(limit: &Limit, now: u64, salt: u64) -> Self {
        let (count, period) = (limit.count(), limit.period_nanos());
        let steps = Steps::new(count, period, now);
        match limit.kind() {
            Kind::Bucket | Kind::Leaky => {
                Self::Smooth(Bucket::new(Smooth::new(count, period), limit.burst(), salt))
            }
            Kind::Stepped | Kind::Fixed => Self::Stepped(Bucket::new(steps, limit.burst(), salt)),
            Kind::Sliding => Self::Sliding(Sliding::new(steps, salt)),
            Kind::Log => Self::Log(Log::new(count, period)),
        }
    }

    /// [`take_one`], compiled for each algorithm.
    #[inline(never)]
    pub(super) fn take(&self, state: &mut State, now: u64, cost: u64) -> Decision {
        dispatch!(self, state, |a, state| take_one((a, state, now), cost))
    }

    /// [`take_two`], compiled for each pair of algorithms.
    #[inline(always)]
    pub(super) fn take_two(first: Part<'_, Self>, second: Part<'_, Self>, cost: u64) -> Decision {
        #[inline(never)]
        fn apart<A: Algorithm, B: Algorithm>(
            a: &A,
            b: &B,
            a_state: &mut A::State,
            b_state: &mut B::State,
            (a_now, b_now): (u64, u64),
            cost: u64,
        ) -> Decision {
            take_two((a, a_state, a_now), (b, b_state, b_now), cost)
        }
        let now = (first.2, second.2);
        dispatch!(first.0, first.1, |a, a_state| {
            dispatch!(second.0, second.1, |b, b_state| apart(
                a, b, a_state, b_state, now, cost
            ))
        })
    }

    #[inline]
    pub(super) fn pack(&self, state: &State, now: u64) -> Option<u64> {
        match (self, state) {
            (Self::Smooth(bucket), State::Bucket(base)) => bucket.pack(base, now),
            (Self::Stepped(bucket), State::Bucket(base)) => bucket.pack(base, now),
            (Self::Sliding(sliding), State::Sliding(windows)) => sliding.pack(windows, now),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn word_balance(&self, word: u64, now: u64) -> i64 {
        with_one_word!(self, |a| a.balance(&mut a.unpack(word), now), 0)
    }

    #[inline]
    pub(super) fn unpack(&self, word: u64) -> State {
        match self {
            Self::Smooth(bucket) => State::Bucket(bucket.unpack(word)),
            Self::Stepped(bucket) => State::Bucket(bucket.unpack(word)),
            Self::Sliding(sliding) => State::Sliding(sliding.unpack(word)),
            Self::Log(_) => unreachable!("a log is never packed"),
        }
    }
}

impl State {
    /// The entries that a clone has to copy.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Log(entries) => entries.len(),
            _ => 0,
        }
    }
}

impl Algorithm for Meter {
    type State = State;

    #[inline]
    fn burst(&self) -> u64 {
        match self {
            Self::Smooth(bucket) => bucket.burst(),
            Self::Stepped(bucket) => bucket.burst(),
            Self::Sliding(sliding) => sliding.burst(),
            Self::Log(log) => log.burst(),
        }
    }

    #[inline]
    fn full(&self, now: u64) -> State {
        match self {
            Self::Smooth(bucket) => State::Bucket(bucket.full(now)),
            Self::Stepped(bucket) => State::Bucket(bucket.full(now)),
            Self::Sliding(sliding) => State::Sliding(sliding.full(now)),
            Self::Log(log) => State::Log(log.full(now)),
        }
    }

    #[inline]
    fn balance(&self, state: &mut State, now: u64) -> i64 {
        dispatch!(self, state, |a, state| a.balance(state, now))
    }

    fn wait(&self, state: &mut State, now: u64, tokens: u128) -> Span {
        dispatch!(self, state, |a, state| a.wait(state, now, tokens))
    }

    #[inline(always)]
    fn check(&self, state: &mut State, now: u64, ahead: u128, cost: u64) -> Result<(), Denied> {
        dispatch!(self, state, |a, state| a.check(state, now, ahead, cost))
    }

    #[inline(always)]
    fn standing(&self, state: &mut State, now: u64) -> Granted {
        dispatch!(self, state, |a, state| a.standing(state, now))
    }

    #[inline(always)]
    fn debit(&self, state: &mut State, now: u64, tokens: u64) {
        dispatch!(self, state, |a, state| a.debit(state, now, tokens));
    }

    fn credit(&self, state: &mut State, now: u64, tokens: u64) {
        dispatch!(self, state, |a, state| a.credit(state, now, tokens));
    }

    fn carry(&self, now: u64, old: &Self, state: State, old_now: u64) -> State {
        match (self, old, state) {
            (Self::Smooth(new), Self::Smooth(old), State::Bucket(base)) => {
                State::Bucket(new.carry(now, old, base, old_now))
            }
            (Self::Stepped(new), Self::Stepped(old), State::Bucket(base)) => {
                State::Bucket(new.carry(now, old, base, old_now))
            }
            (Self::Sliding(new), Self::Sliding(old), State::Sliding(windows)) => {
                State::Sliding(new.carry(now, old, windows, old_now))
            }
            (Self::Log(new), Self::Log(old), State::Log(entries)) => {
                State::Log(new.carry(now, old, entries, old_now))
            }
            _ => unreachable!("a change of kind is refused before any state is carried"),
        }
    }

    fn mark(&self, state: &State) -> u128 {
        dispatch!(self, state, |a, state| a.mark(state))
    }
}
