//! The line of callers who wait for one bucket.

use alloc::collections::BTreeMap;
use core::task::Waker;

use super::forecast::Forecast;
use super::wakeups::Wakeups;
use crate::model::request::{Request, Reserve};
use crate::model::standing::Receipt;
use crate::sync::{Relaxed, StaticU64};

/// More waiting tokens than this count as this many: over a century of refill at any rate.
const MAX_AHEAD: u128 = 1 << 60;

/// Where a waiter stands. Every line is in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    class: Reserve,
    /// From one process-wide count, which starts at 1.
    number: u64,
}

impl Position {
    const FIRST_BACKGROUND: Self = Self {
        class: Some(0),
        number: 0,
    };

    /// The position behind everyone who has come so far in this class.
    pub(crate) fn last(class: Reserve) -> Self {
        static DRAWN: StaticU64 = StaticU64::new(1);
        // The numbers need only be distinct, and to rise for calls that are ordered otherwise.
        let number = DRAWN.fetch_add(1, Relaxed);
        Self { class, number }
    }
}

#[derive(Debug)]
pub(super) struct Queue {
    waiters: BTreeMap<Position, Waiter>,
    /// Joint waiters whose tokens are here, and who wait in another line. Their tokens are kept for
    /// them, but those behind may take the rest.
    holders: BTreeMap<Position, Waiter>,
    /// What waiters and holders are in line for: the plain ones, and the others by their class.
    plain_tokens: u128,
    background_tokens: BTreeMap<u64, u128>,
    /// How many of the waiters are adapters.
    adapters: usize,
    /// Adapters that others took out of the line, with a receipt if their tokens were taken for them.
    dismissed: BTreeMap<Position, Option<Receipt>>,
    /// No grant is dated earlier than this: the time of the last grant or credit.
    pub(super) dated: u64,
    pub(super) forecast: Option<Forecast>,
    pub(super) calls_since_forecast: usize,
}

/// A waiter, as a forecast sees it.
pub(super) struct InLine {
    pub(super) number: u64,
    pub(super) cost: u64,
}

#[derive(Debug, Default)]
struct Waiter {
    /// The sum of its claims on this bucket.
    cost: u128,
    reserve: Reserve,
    is_adapter: bool,
    /// Whether the first of its claims has been taken, which showed that all of them fit.
    is_being_served: bool,
    /// Taken when it is woken.
    waker: Option<Waker>,
}

impl Waiter {
    fn request(&self) -> Request {
        let (cost, reserve) = (self.cost.try_into().unwrap_or(u64::MAX), self.reserve);
        Request { cost, reserve }
    }
}

impl Queue {
    pub(super) fn new(now: u64) -> Self {
        Self {
            waiters: BTreeMap::new(),
            holders: BTreeMap::new(),
            plain_tokens: 0,
            background_tokens: BTreeMap::new(),
            adapters: 0,
            dismissed: BTreeMap::new(),
            dated: now,
            forecast: None,
            calls_since_forecast: 0,
        }
    }

    /// The tokens that are in line ahead of a new call in this class.
    #[inline]
    pub(super) fn tokens(&self, class: Reserve) -> u64 {
        let through = |class| self.background_tokens.range(..=class).map(|(_, sum)| sum);
        let background: u128 = class.map_or(0, |class| through(class).sum());
        (self.plain_tokens + background).min(MAX_AHEAD) as u64
    }

    /// The tokens that are kept for the holders ahead of `position`.
    pub(super) fn held_before(&self, position: Position) -> u64 {
        let held = self.holders.range(..position).map(|(_, held)| held.cost);
        held.sum::<u128>().min(MAX_AHEAD) as u64
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// Whether a new call in this class has plain waiters ahead of it, and nobody else. Only such a
    /// line moves at times that can be foretold.
    pub(super) fn is_plain_for(&self, class: Reserve) -> bool {
        class.is_none() && self.plain_tokens > 0 && self.holders.is_empty()
    }

    /// Each plain waiter who came after the one with this number.
    pub(super) fn plain_after(&self, number: u64) -> impl Iterator<Item = InLine> {
        let (class, number) = (None, number + 1);
        let later = (self.waiters).range(Position { class, number }..Position::FIRST_BACKGROUND);
        later.map(|(position, waiter)| InLine {
            number: position.number,
            cost: waiter.request().cost,
        })
    }

    fn get_mut(&mut self, position: Position) -> Option<&mut Waiter> {
        (self.waiters.get_mut(&position)).or_else(|| self.holders.get_mut(&position))
    }

    /// All that the waiter at `position` is in line for.
    pub(super) fn request_of(&mut self, position: Position) -> Request {
        (self.get_mut(position)).map_or(Request::plain(0), |waiter| waiter.request())
    }

    /// Notes whether a waiter's claims are being taken, and says whether they were.
    pub(super) fn set_being_served(&mut self, position: Position, is: bool) -> bool {
        (self.get_mut(position))
            .is_some_and(|waiter| core::mem::replace(&mut waiter.is_being_served, is))
    }

    /// After a credit or a new quota: no grant is dated before it, and the forecast is out of date.
    pub(super) fn restart(&mut self, now: u64) {
        (self.dated, self.forecast) = (now, None);
    }

    /// Whether only holders are ahead of `position`.
    pub(super) fn is_first(&self, position: Position) -> bool {
        (self.waiters.keys().next()).is_none_or(|&first| position <= first)
    }

    /// Whether a new call in this class has more than holders ahead of it.
    pub(super) fn has_waiter_before(&self, class: Reserve) -> bool {
        let number = u64::MAX;
        !self.is_first(Position { class, number })
    }

    /// Whether no ticket refers to this queue.
    pub(super) fn is_vacant(&self) -> bool {
        self.waiters.is_empty() && self.holders.is_empty() && self.dismissed.is_empty()
    }

    pub(super) fn has_adapters(&self) -> bool {
        self.adapters > 0
    }

    /// The first in line and what it asks for, if it is an adapter.
    pub(super) fn leading_adapter(&self) -> Option<(Position, Request)> {
        let (&position, head) = self.waiters.first_key_value()?;
        head.is_adapter.then(|| (position, head.request()))
    }

    /// Takes the leading adapter out of the line, and wakes it.
    pub(super) fn dismiss(&mut self, at: Position, paid: Option<Receipt>, wakeups: &mut Wakeups) {
        self.wake_head(wakeups);
        let cost = self.request_of(at).cost;
        self.remove(at, cost, wakeups);
        self.dismissed.insert(at, paid);
    }

    /// If this adapter was dismissed, says once whether its tokens were taken.
    pub(super) fn collect(&mut self, position: Position) -> Option<Option<Receipt>> {
        self.dismissed.remove(&position)
    }

    /// Puts a waiter in line, or adds to what it is already in line for.
    pub(super) fn push(&mut self, position: Position, request: Request) {
        (self.forecast).take_if(|forecast| forecast.through >= position.number);
        *match position.class {
            Some(class) => self.background_tokens.entry(class).or_default(),
            None => &mut self.plain_tokens,
        } += u128::from(request.cost);
        let old = self.holders.remove(&position).unwrap_or_default();
        let waiter = self.waiters.entry(position).or_insert(old);
        waiter.cost += u128::from(request.cost);
        waiter.reserve = waiter.reserve.max(request.reserve);
    }

    #[cfg(any(feature = "tokio", feature = "async"))]
    pub(super) fn mark_adapter(&mut self, position: Position, wakeups: &mut Wakeups) {
        if let Some(waiter) = self.waiters.get_mut(&position) {
            waiter.is_adapter = true;
            self.adapters += 1;
            self.wake_for_adapters(wakeups);
        }
    }

    /// An adapter may never come back, so one of the background waiters that it has passed has to
    /// keep a timer. The first of them sets one when it is woken.
    fn wake_for_adapters(&mut self, wakeups: &mut Wakeups) {
        if self.has_adapters() {
            let first = self.waiters.range_mut(Position::FIRST_BACKGROUND..).next();
            wakeups.wake(first.and_then(|(_, waiter)| waiter.waker.take()));
        }
    }

    /// Makes a joint waiter a holder, which lets the next waiter look, or a waiter again.
    pub(super) fn set_holding(&mut self, position: Position, holds: bool, wakeups: &mut Wakeups) {
        let (from, to) = match holds {
            true => (&mut self.waiters, &mut self.holders),
            false => (&mut self.holders, &mut self.waiters),
        };
        if let Some(waiter) = from.remove(&position) {
            to.insert(position, waiter);
            self.forecast = None;
            if holds {
                self.wake_head(wakeups);
            }
        }
    }

    pub(super) fn set_waker(&mut self, at: Position, waker: Option<Waker>, wakeups: &mut Wakeups) {
        wakeups.discard(match self.get_mut(at) {
            Some(waiter) => core::mem::replace(&mut waiter.waker, waker),
            None => waker,
        });
    }

    /// As [`Queue::remove`], for a waiter who has not been served in its turn.
    pub(super) fn withdraw(&mut self, position: Position, cost: u64, wakeups: &mut Wakeups) {
        self.forecast = None;
        self.remove(position, cost, wakeups);
    }

    /// Takes a cost out of the line, and its waiter too if that was all. Wakes whoever gains by it.
    pub(super) fn remove(&mut self, position: Position, cost: u64, wakeups: &mut Wakeups) {
        (self.forecast).take_if(|forecast| forecast.through <= position.number);
        let (cost, was_first) = (u128::from(cost), self.is_first(position));
        let Some(waiter) = self.get_mut(position) else {
            return;
        };
        waiter.cost -= cost;
        if waiter.cost == 0 {
            wakeups.discard(waiter.waker.take());
            self.adapters -= usize::from(waiter.is_adapter);
            self.waiters.remove(&position);
            self.holders.remove(&position);
        }
        match position.class {
            None => self.plain_tokens -= cost,
            Some(class) => {
                let left = self.background_tokens.remove(&class).unwrap_or(cost) - cost;
                (self.background_tokens).extend((left > 0).then_some((class, left)));
                self.wake_for_adapters(wakeups);
            }
        }
        if was_first {
            self.wake_head(wakeups);
        }
    }

    pub(super) fn wake_head(&mut self, wakeups: &mut Wakeups) {
        let head = self.waiters.values_mut().next();
        wakeups.wake(head.and_then(|waiter| waiter.waker.take()));
    }

    pub(super) fn wake_all(&mut self, wakeups: &mut Wakeups) {
        for waiter in self.holders.values_mut().chain(self.waiters.values_mut()) {
            wakeups.wake(waiter.waker.take());
        }
    }
}
