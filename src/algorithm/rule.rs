//! A checked quota, ready for arithmetic: all its limits, applied together.

use smallvec::SmallVec;

use super::{Algorithm, Meter, OneWord, Outcome, State, WORD_BITS, with_one_word};
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::{Limit, Quota};

/// One state for each limit of a rule.
pub(crate) type States = SmallVec<[State; 2]>;

/// One moment on both clocks. `wall` is only read for rules that have an aligned limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub(crate) mono: u64,
    pub(crate) wall: u64,
}

impl Now {
    /// The moment at which the monotonic clock reads `mono`.
    #[inline]
    pub(crate) fn at(self, mono: u64) -> Self {
        let wall = self
            .wall
            .saturating_add_signed(mono.wrapping_sub(self.mono) as i64);
        Self { mono, wall }
    }

    #[inline(always)]
    fn of(self, limit: &Limit) -> u64 {
        if limit.is_aligned() {
            self.wall
        } else {
            self.mono
        }
    }
}

#[derive(Debug)]
pub(crate) struct Rule {
    /// The only meter, if there is just one and it has a word.
    pub(crate) one_word: Option<Meter>,
    pub(crate) aligned: bool,
    /// The largest cost that fits every limit.
    pub(crate) burst: u64,
    pub(crate) quota: Quota,
    meters: Vec<Meter>,
    /// The number of limits if each has a word, and otherwise 0.
    words: usize,
    generation: u64,
}

impl Rule {
    /// `generation` counts the rules that have encoded the same word before.
    pub(crate) fn new(quota: Quota, now: Now, generation: u64) -> Result<Self, Error> {
        quota.validate()?;
        // An odd multiplier: no two of 2^63 generations share a salt.
        let salt = generation.wrapping_mul(0x9E37_79B9_7F4A_7C15) & ((1 << WORD_BITS) - 1);
        let limits = quota.limits();
        let meter = |limit| Meter::new(limit, now.of(limit), salt);
        let meters: Vec<_> = limits.iter().map(meter).collect();
        Ok(Self {
            one_word: match meters[..] {
                [Meter::Log(_)] | [_, _, ..] | [] => None,
                [meter] => Some(meter),
            },
            words: quota.words(),
            aligned: quota.is_aligned(),
            burst: limits.iter().map(Limit::burst).min().unwrap_or(0),
            quota,
            meters,
            generation,
        })
    }

    /// The rule that follows this one.
    pub(crate) fn successor(&self, quota: Quota, now: Now) -> Result<Self, Error> {
        Self::new(quota, now, self.generation + 1)
    }

    /// Each limit's meter and its reading of `now`.
    #[inline(always)]
    pub(crate) fn meters(&self, now: Now) -> impl Iterator<Item = (&Meter, u64)> {
        let times = self.quota.limits().iter().map(move |limit| now.of(limit));
        self.meters.iter().zip(times)
    }

    pub(crate) fn has_log(&self) -> bool {
        self.has_words(0)
    }

    #[inline]
    pub(crate) fn full(&self, now: Now) -> States {
        let mut states = States::new();
        for (meter, now) in self.meters(now) {
            states.push(meter.full(now));
        }
        states
    }

    /// States in which each limit holds `tokens`, or is full if it holds fewer.
    pub(crate) fn holding(&self, tokens: u64, now: Now) -> Result<States, Error> {
        let most = self.meters.iter().map(Meter::burst).max().unwrap_or(0);
        if tokens > most {
            let what = format!("under `{}`, the number of initial tokens", self.quota);
            return Err(Error::out_of_range(what, tokens, format!("0 to {most}")));
        }
        let mut states = self.full(now);
        for ((meter, now), state) in self.meters(now).zip(&mut states) {
            meter.debit(state, now, meter.burst().saturating_sub(tokens));
        }
        Ok(states)
    }

    #[inline]
    pub(crate) fn is_full(&self, states: &mut [State], now: Now) -> bool {
        let mut limits = self.meters(now).zip(states);
        limits.all(|((meter, now), state)| meter.balance(state, now) == meter.burst() as i64)
    }

    /// The reading of `now` for one limit.
    #[inline(always)]
    pub(crate) fn time_of(&self, index: usize, now: Now) -> u64 {
        if self.aligned {
            now.of(&self.quota.limits()[index])
        } else {
            now.mono
        }
    }

    #[inline(always)]
    pub(crate) fn is_full_word(&self, word: u64, now: Now) -> bool {
        let now = self.time_of(0, now);
        self.meters[0].word_balance(word, now) == self.burst as i64
    }

    /// Whether each limit has a word, and there are this many limits.
    #[inline(always)]
    pub(crate) fn has_words(&self, count: usize) -> bool {
        self.words == count
    }

    /// One word for the first limit and `EXTRA` for the others, if that holds the states.
    #[inline(always)]
    pub(crate) fn pack<const EXTRA: usize>(
        &self,
        states: &[State],
        now: Now,
    ) -> Option<(u64, [u64; EXTRA])> {
        if !self.has_words(1 + EXTRA) {
            return None;
        }
        let pack = |index: usize| self.meters[index].pack(&states[index], self.time_of(index, now));
        let mut extra = [0; EXTRA];
        for (index, word) in extra.iter_mut().enumerate() {
            *word = pack(1 + index)?;
        }
        Some((pack(0)?, extra))
    }

    /// The states in words that [`Rule::pack`] made.
    #[inline(always)]
    pub(crate) fn unpack(&self, word: u64, extra: &[u64]) -> States {
        let mut states = States::new();
        states.push(self.meters[0].unpack(word));
        for (meter, &word) in self.meters[1..].iter().zip(extra) {
            states.push(meter.unpack(word));
        }
        states
    }

    /// [`OneWord::decide`] for two limits: both words change, or neither.
    #[inline(always)]
    pub(crate) fn decide_pair(
        &self,
        words: [u64; 2],
        now: Now,
        cost: u64,
    ) -> Option<Outcome<[u64; 2]>> {
        use Outcome::{Denied as No, Granted as Yes};
        let [first, second] = &self.meters[..] else {
            return None;
        };
        let first = with_one_word!(
            first,
            |a| a.decide(words[0], self.time_of(0, now), cost),
            None
        )?;
        let second = with_one_word!(
            second,
            |a| a.decide(words[1], self.time_of(1, now), cost),
            None
        )?;
        let by_second = |denied| Denied { limit: 1, ..denied };
        Some(match (first, second) {
            (
                Yes { granted, word },
                Yes {
                    granted: other,
                    word: next,
                },
            ) => Yes {
                granted: granted.and(other),
                word: [word, next],
            },
            (
                No { denied, soon },
                No {
                    denied: other,
                    soon: too,
                },
            ) => No {
                denied: denied.and(by_second(other)),
                soon: soon && too,
            },
            (No { denied, soon }, _) => No { denied, soon },
            (_, No { denied, soon }) => No {
                denied: by_second(denied),
                soon,
            },
        })
    }

    /// The smallest balance.
    #[inline]
    pub(crate) fn balance(&self, states: &mut [State], now: Now) -> i64 {
        let balances = self.meters(now).zip(states);
        let balances = balances.map(|((meter, now), state)| meter.balance(state, now));
        balances.fold(i64::MAX, i64::min)
    }

    /// Whether `cost` fits every limit after `ahead` tokens; if not, the longest wait.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        states: &mut [State],
        now: Now,
        ahead: u128,
        cost: u64,
    ) -> Result<(), Denied> {
        let mut verdict: Result<(), Denied> = Ok(());
        for (index, ((meter, now), state)) in self.meters(now).zip(states).enumerate() {
            // A limit that has room holds more than one that has not, so it cannot be the fewest.
            if let Err(mut denied) = meter.check(state, now, ahead, cost) {
                denied.limit = index as u8;
                verdict = Err(verdict.err().map_or(denied, |worst| worst.and(denied)));
            }
        }
        verdict
    }

    /// Takes `cost` from every limit if it fits them all.
    #[inline(always)]
    pub(crate) fn take(&self, states: &mut [State], now: Now, cost: u64) -> Decision {
        let time = |index| self.time_of(index, now);
        match (&self.meters[..], states) {
            ([meter], [state]) => meter.take(state, time(0), cost),
            ([a, b], [a_state, b_state]) => {
                Meter::take_two((a, a_state, time(0)), (b, b_state, time(1)), cost)
            }
            (_, states) => self.take_many(states, now, cost),
        }
    }

    #[inline(never)]
    fn take_many(&self, states: &mut [State], now: Now, cost: u64) -> Decision {
        self.check(states, now, 0, cost)?;
        Ok(self.debit(states, now, cost))
    }

    /// Takes `tokens` from every limit, and says how they stand then.
    #[inline(always)]
    pub(crate) fn debit(&self, states: &mut [State], now: Now, tokens: u64) -> Granted {
        let mut granted = Granted::UNLIMITED;
        for ((meter, now), state) in self.meters(now).zip(states) {
            meter.debit(state, now, tokens);
            granted = granted.and(meter.standing(state, now));
        }
        granted
    }

    pub(crate) fn credit(&self, states: &mut [State], now: Now, tokens: u64) {
        for ((meter, now), state) in self.meters(now).zip(states) {
            meter.credit(state, now, tokens);
        }
    }

    /// The most that can be debited before some limit's debt passes its bound, and that limit.
    pub(crate) fn headroom(&self, states: &mut [State], now: Now) -> (u64, &Limit) {
        let limits = self.quota.limits();
        let mut least = (u64::MAX, &limits[0]);
        for (((meter, now), state), limit) in self.meters(now).zip(states).zip(limits) {
            let room = limit
                .max_debt()
                .saturating_add_signed(meter.balance(state, now));
            if room < least.0 {
                least = (room, limit);
            }
        }
        least
    }

    pub(crate) fn marks(&self, states: &[State]) -> SmallVec<[u128; 2]> {
        let mut marks = SmallVec::new();
        for (meter, state) in self.meters.iter().zip(states) {
            marks.push(meter.mark(state));
        }
        marks
    }
}

/// The move of balances from one rule to another of the same kinds.
pub(crate) struct Change<'a> {
    old: &'a Rule,
    new: &'a Rule,
    /// For each new limit, the old one that it continues.
    sources: Vec<usize>,
}

impl<'a> Change<'a> {
    pub(crate) fn new(old: &'a Rule, new: &'a Rule) -> Result<Self, Error> {
        let sources: Vec<_> = new
            .quota
            .predecessors(&old.quota)
            .into_iter()
            .flatten()
            .collect();
        let (from, to) = (old.quota.limits(), new.quota.limits());
        let same_kind =
            |(limit, &source): (&Limit, &usize)| limit.family() == from[source].family();
        if from.len() != to.len() || !to.iter().zip(&sources).all(same_kind) {
            let message = "a new quota must have as many limits, of the same kinds";
            return Err(Error::new(crate::ErrorKind::KindChange, message));
        }
        Ok(Self { old, new, sources })
    }

    /// Whether some limit holds less debt than before.
    pub(crate) fn narrows_debt(&self) -> bool {
        let mut pairs = self.new.quota.limits().iter().zip(&self.sources);
        pairs.any(|(new, &source)| new.max_debt() < self.old.quota.limits()[source].max_debt())
    }

    /// Refuses a debt that the new rule could not hold.
    pub(crate) fn check(&self, states: &mut [State], now: Now) -> Result<(), Error> {
        for (limit, &source) in self.new.quota.limits().iter().zip(&self.sources) {
            let old_now = now.of(&self.old.quota.limits()[source]);
            let balance = self.old.meters[source].balance(&mut states[source], old_now);
            let (debt, most) = (balance.min(0).unsigned_abs(), limit.max_debt());
            if debt > most {
                let message = format!(
                    "cannot change to `{limit}`: it holds a debt of at most {most} tokens, \
                     and {debt} are owed"
                );
                return Err(Error::new(ErrorKind::DebtLimit, message));
            }
        }
        Ok(())
    }

    pub(crate) fn carry(&self, states: &[State], now: Now) -> States {
        let carry = |((meter, new_now), &source): ((&Meter, u64), &usize)| {
            let old_now = now.of(&self.old.quota.limits()[source]);
            meter.carry(
                new_now,
                &self.old.meters[source],
                states[source].clone(),
                old_now,
            )
        };
        self.new.meters(now).zip(&self.sources).map(carry).collect()
    }
}
