//! The model of one limit.

use std::cmp::Ordering;
use std::collections::VecDeque;

use penstock::{Kind, Limit};

use super::DAY;

/// Which way a model errs, where a limiter's token bucket may round.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// A change of quota may lose the refill of under this many nanoseconds.
    Lower(u64),
    /// Token buckets run ahead by this many nanoseconds.
    Upper(u64),
}

/// A number of tokens, as a fraction.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    scaled: i128,
    scale: i128,
}

impl Tokens {
    pub const NONE: Self = Self::whole(0);

    pub const fn whole(scaled: i128) -> Self {
        Self { scaled, scale: 1 }
    }

    /// The tokens times `scale`, rounded up.
    fn times(self, scale: i128) -> i128 {
        let part = self.scaled % self.scale * scale;
        self.scaled / self.scale * scale + (part + self.scale - 1) / self.scale
    }
}

impl Ord for Tokens {
    fn cmp(&self, other: &Self) -> Ordering {
        let parts = |a: &Self, b: &Self| (a.scaled / a.scale, a.scaled % a.scale * b.scale);
        parts(self, other).cmp(&parts(other, self))
    }
}

impl PartialOrd for Tokens {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Tokens {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Tokens {}

/// How far into its window a limit is at `now`. Aligned weeks start on Monday, 5 January 1970.
pub fn into_window(limit: &Limit, now: i128) -> i128 {
    let (period, day) = (limit.period().as_nanos() as i128, i128::from(DAY));
    let by_weeks = limit.is_aligned() && period % (7 * day) == 0;
    (now - if by_weeks { 4 * day } else { 0 }).rem_euclid(period)
}

pub fn family(limit: &Limit) -> Kind {
    match limit.kind() {
        Kind::Leaky => Kind::Bucket,
        kind => kind,
    }
}

#[derive(Clone, Debug)]
pub struct Meter {
    pub limit: Limit,
    side: Side,
    now: i128,
    state: State,
}

#[derive(Clone, Debug)]
enum State {
    /// Tokens times the period, so that each nanosecond adds the count.
    Smooth(i128),
    Stepped(i128),
    /// A current count above the limit is debt, which the following windows take over.
    Sliding {
        previous: i128,
        current: i128,
    },
    /// Each call's expiry and cost. Debt takes over tokens for another period as they expire.
    Log {
        calls: VecDeque<(i128, i128)>,
        debt: i128,
    },
}

impl Meter {
    pub fn full(limit: Limit, side: Side, now: i128) -> Self {
        let burst = i128::from(limit.burst());
        let state = match family(&limit) {
            Kind::Bucket => State::Smooth(burst * limit.period().as_nanos() as i128),
            Kind::Stepped | Kind::Fixed => State::Stepped(burst),
            Kind::Sliding => State::Sliding {
                previous: 0,
                current: 0,
            },
            Kind::Log => State::Log {
                calls: VecDeque::new(),
                debt: 0,
            },
            kind => panic!("the model has no {kind:?}"),
        };
        Self {
            limit,
            side,
            now,
            state,
        }
    }

    pub fn burst(&self) -> i128 {
        self.limit.burst().into()
    }

    /// The count, the period and the burst.
    fn terms(&self) -> (i128, i128, i128) {
        let period = self.limit.period().as_nanos() as i128;
        (self.limit.count().into(), period, self.burst())
    }

    pub fn advance(&mut self, nanos: i128) {
        let (count, period, burst) = self.terms();
        let boundaries = (into_window(&self.limit, self.now) + nanos) / period;
        self.now += nanos;
        match &mut self.state {
            State::Smooth(level) => *level = (*level + nanos * count).min(burst * period),
            State::Stepped(level) => *level = (*level + boundaries * count).min(burst),
            State::Sliding { previous, current } => {
                for _ in 0..boundaries {
                    if (*previous, *current) == (0, 0) {
                        break;
                    }
                    *previous = count.min(*current);
                    *current -= *previous;
                }
            }
            State::Log { calls, debt } => {
                while let Some(&(expiry, cost)) = calls.front().filter(|call| call.0 <= self.now) {
                    calls.pop_front();
                    let paid = cost.min(*debt);
                    *debt -= paid;
                    calls.extend((paid > 0).then_some((expiry + period, paid)));
                }
            }
        }
    }

    /// A token bucket's level, as far ahead as this side may be.
    fn ahead(&self, level: i128) -> i128 {
        let (count, period, burst) = self.terms();
        match self.side {
            Side::Lower(_) => level,
            Side::Upper(early) => (level + i128::from(early) * count).min(burst * period),
        }
    }

    pub fn balance(&self) -> i128 {
        let (count, period, _) = self.terms();
        match &self.state {
            State::Smooth(level) => self.ahead(*level).div_euclid(period),
            State::Stepped(level) => *level,
            State::Sliding { previous, current } => {
                let unexpired = period - into_window(&self.limit, self.now);
                ((count - current) * period - previous * unexpired).div_euclid(period)
            }
            State::Log { calls, debt } => count - debt - calls.iter().map(|c| c.1).sum::<i128>(),
        }
    }

    pub fn charge(&mut self, tokens: i128) {
        let ((_, period, _), balance) = (self.terms(), self.balance());
        match &mut self.state {
            State::Smooth(level) => *level -= tokens * period,
            State::Stepped(level) => *level -= tokens,
            State::Sliding { current, .. } => *current += tokens,
            State::Log { calls, debt } => {
                let logged = tokens.min(balance.max(0));
                calls.extend((logged > 0).then_some((self.now + period, logged)));
                *debt += tokens - logged;
            }
        }
    }

    /// Debt is forgiven first, then the latest calls.
    pub fn refund(&mut self, mut tokens: i128) {
        let (_, period, burst) = self.terms();
        let mut forgive = |owed: &mut i128| {
            let part = tokens.min(*owed);
            *owed -= part;
            tokens -= part;
        };
        match &mut self.state {
            State::Smooth(level) => *level = (*level + tokens * period).min(burst * period),
            State::Stepped(level) => *level = (*level + tokens).min(burst),
            State::Sliding { previous, current } => {
                forgive(current);
                forgive(previous);
            }
            State::Log { calls, debt } => {
                forgive(debt);
                calls.iter_mut().rev().for_each(|call| forgive(&mut call.1));
                calls.retain(|call| call.1 > 0);
            }
        }
    }

    /// Charges it as far as it has tokens. A token bucket loses its fraction too.
    pub fn charge_down_to_empty(&mut self, tokens: i128) {
        let ((_, period, _), room) = (self.terms(), self.balance().max(0));
        match &mut self.state {
            State::Smooth(level) => *level = (*level - tokens * period).max((*level).min(0)),
            _ => self.charge(tokens.min(room)),
        }
    }

    /// What is missing from the burst, debt included. Only a token bucket has a fraction.
    pub fn missing(&self) -> Tokens {
        let (_, scale, burst) = self.terms();
        match self.state {
            State::Smooth(level) => Tokens {
                scaled: burst * scale - level,
                scale,
            },
            _ => Tokens::whole(burst - self.balance()),
        }
    }

    /// What is missing from the burst, debt left out.
    pub fn spent(&self) -> Tokens {
        self.missing().min(Tokens::whole(self.burst()))
    }

    pub fn debt(&self) -> Tokens {
        let Tokens { scaled, scale } = self.missing();
        let scaled = (scaled - self.burst() * scale).max(0);
        Tokens { scaled, scale }
    }

    pub fn forgive_debt(&mut self) {
        match &mut self.state {
            State::Smooth(level) => *level = (*level).max(0),
            State::Sliding { .. } => self.forget_beyond(self.burst()),
            _ => self.refund(self.debt().scaled),
        }
    }

    /// Has a sliding counter forget its oldest tokens, until no more than `spent` count.
    fn forget_beyond(&mut self, spent: i128) {
        let period = self.terms().1;
        let unexpired = period - into_window(&self.limit, self.now);
        if let State::Sliding { previous, current } = &mut self.state {
            *current = spent.min(*current);
            *previous = ((spent - *current) * period / unexpired).min(*previous);
        }
    }

    /// The time that it takes from empty to full.
    pub fn refill(&self) -> i128 {
        match self.terms() {
            (0, ..) => 0,
            (count, period, burst) => (burst * period + count - 1) / count,
        }
    }

    /// The time until it is full, found by halving.
    pub fn time_to_fill(&self) -> i128 {
        let is_full_after = |nanos| {
            let mut later = self.clone();
            later.advance(nanos);
            later.missing() == Tokens::NONE
        };
        let (mut low, mut high) = (0, 1);
        while !is_full_after(high) {
            high *= 2;
        }
        while low < high {
            let middle = (low + high) / 2;
            match is_full_after(middle) {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        low
    }

    /// The same state with a token bucket's rounding taken to this side's end.
    pub fn rounded(&self) -> Self {
        let (mut meter, (count, period, _)) = (self.clone(), self.terms());
        if let State::Smooth(level) = &mut meter.state {
            *level = match self.side {
                Side::Lower(grain) => {
                    *level - level.rem_euclid(period).min(count * i128::from(grain))
                }
                Side::Upper(_) if *level % period == 0 && count < period / 1_000 => *level,
                Side::Upper(_) => (self.ahead(*level) + 2).min(self.burst() * period),
            };
        }
        meter
    }

    /// Goes on from an unchanged limit.
    pub fn resume(&mut self, old: &Self) {
        self.state = old.state.clone();
    }

    /// Starts this full meter with what `source` has spent, up to the burst, and with `debt`.
    pub fn start(&mut self, source: Option<&Self>, is_like: bool, debt: Tokens) {
        let ((count, period, burst), now) = (self.terms(), self.now);
        let spent = source.map_or(Tokens::NONE, Self::spent);
        let scaled = spent.min(Tokens::whole(burst)).times(period) + debt.times(period);
        let whole = (scaled + period - 1) / period;
        match (&mut self.state, source.map(|it| (&it.state, it.terms().1))) {
            (State::Smooth(level), _) => *level -= scaled,
            (State::Log { calls, .. }, Some((State::Log { calls: old, .. }, old_period))) => {
                let mut room = count;
                for &(old_expiry, cost) in old.iter().rev() {
                    let expiry = old_expiry + period - old_period;
                    if room > 0 && expiry > now {
                        calls.push_front((expiry, cost.min(room)));
                    }
                    room -= cost;
                }
                self.charge(debt.times(1));
            }
            (_, Some((&State::Sliding { previous, current }, _))) if is_like => {
                self.state = State::Sliding { previous, current };
                self.forget_beyond(spent.times(1).min(burst));
                self.charge(whole - (burst - self.balance()));
            }
            _ => self.charge(whole),
        }
    }
}
