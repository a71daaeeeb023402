//! A checked quota, ready for arithmetic: all its limits, applied together.

use smallvec::SmallVec;

use super::{Algorithm, Meter, State, WORD_BITS};
use crate::decision::{Decision, Denied, Granted};
use crate::error::{Error, ErrorKind};
use crate::quota::{Kind, Limit, Quota};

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

/// Which one-word algorithm a limiter has, if any. A change of quota never changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    Smooth,
    Stepped,
    Sliding,
    Spilled,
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
        self.quota.limits().iter().any(|l| l.kind() == Kind::Log)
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

    /// How decisions under this rule, and any that follows it, are made.
    pub(crate) fn path(&self) -> Path {
        match self.one_word {
            Some(Meter::Smooth(_)) => Path::Smooth,
            Some(Meter::Stepped(_)) => Path::Stepped,
            Some(Meter::Sliding(_)) => Path::Sliding,
            _ => Path::Spilled,
        }
    }

    /// The reading of `now` for a rule with one limit.
    #[inline(always)]
    pub(crate) fn time(&self, now: Now) -> u64 {
        if self.aligned { now.wall } else { now.mono }
    }

    #[inline(always)]
    pub(crate) fn is_full_word(&self, word: u64, now: Now) -> bool {
        let now = self.time(now);
        self.meters[0].word_balance(word, now) == self.burst as i64
    }

    #[inline(always)]
    pub(crate) fn pack(&self, states: &[State], now: Now) -> Option<u64> {
        let now = self.time(now);
        self.one_word.as_ref()?.pack(&states[0], now)
    }

    /// The state in a word that [`Rule::pack`] made.
    #[inline]
    pub(crate) fn unpack(&self, word: u64) -> State {
        self.meters[0].unpack(word)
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
        let time = |index: usize| match self.aligned {
            true => now.of(&self.quota.limits()[index]),
            false => now.mono,
        };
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
        let marks = self.meters.iter().zip(states);
        marks.map(|(meter, state)| meter.mark(state)).collect()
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
        let sources = new.quota.predecessors(&old.quota)?;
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
