//! The line of callers who wait for one bucket.

use alloc::collections::BTreeMap;
use core::task::Waker;

use super::forecast::Forecast;
use super::wakeups::Wakeups;
use crate::model::standing::Receipt;

/// More waiting tokens than this count as this many: over a century of refill at any rate.
const MAX_AHEAD: u128 = 1 << 60;

#[derive(Debug)]
pub(super) struct Queue {
    /// By the number that each drew on arrival.
    waiters: BTreeMap<u64, Waiter>,
    tokens: u128,
    /// How many of the waiters are adapters.
    adapters: usize,
    /// Adapters that others took out of the line, with a receipt if their tokens were taken for them.
    dismissed: BTreeMap<u64, Option<Receipt>>,
    /// No grant is dated earlier than this: the time of the last grant or credit.
    pub(super) dated: u64,
    pub(super) forecast: Option<Forecast>,
    pub(super) calls_since_forecast: usize,
}

#[derive(Debug)]
struct Waiter {
    cost: u64,
    is_adapter: bool,
    /// Taken when it is woken.
    waker: Option<Waker>,
}

impl Queue {
    pub(super) fn new(now: u64) -> Self {
        Self {
            waiters: BTreeMap::new(),
            tokens: 0,
            adapters: 0,
            dismissed: BTreeMap::new(),
            dated: now,
            forecast: None,
            calls_since_forecast: 0,
        }
    }

    /// The tokens that the waiters are in line for.
    #[inline]
    pub(super) fn tokens(&self) -> u64 {
        self.tokens.min(MAX_AHEAD) as u64
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The number and cost of each waiter who came after `id`. Numbers start at 1.
    pub(super) fn after(&self, id: u64) -> impl Iterator<Item = (u64, u64)> {
        let later = self.waiters.range(id + 1..);
        later.map(|(&id, waiter)| (id, waiter.cost))
    }

    /// What the waiter `id` is in line for, or 0.
    pub(super) fn cost_of(&self, id: u64) -> u64 {
        self.waiters.get(&id).map_or(0, |waiter| waiter.cost)
    }

    /// After a credit or a new quota: no grant is dated before it, and the forecast is out of date.
    pub(super) fn restart(&mut self, now: u64) {
        (self.dated, self.forecast) = (now, None);
    }

    pub(super) fn is_head(&self, id: u64) -> bool {
        self.waiters.keys().next() == Some(&id)
    }

    /// Whether no ticket refers to this queue.
    pub(super) fn is_vacant(&self) -> bool {
        self.waiters.is_empty() && self.dismissed.is_empty()
    }

    pub(super) fn has_adapters(&self) -> bool {
        self.adapters > 0
    }

    /// The first in line and its cost, if it is an adapter.
    pub(super) fn leading_adapter(&self) -> Option<(u64, u64)> {
        let (&id, head) = self.waiters.first_key_value()?;
        head.is_adapter.then_some((id, head.cost))
    }

    /// Takes the leading adapter out of the line, and wakes it.
    pub(super) fn dismiss(&mut self, id: u64, paid: Option<Receipt>, wakeups: &mut Wakeups) {
        self.wake_head(wakeups);
        self.remove(id, wakeups);
        self.dismissed.insert(id, paid);
    }

    /// If this adapter was dismissed, says once whether its tokens were taken.
    pub(super) fn collect(&mut self, id: u64) -> Option<Option<Receipt>> {
        self.dismissed.remove(&id)
    }

    /// Puts `id` in line, or adds to what it is already in line for.
    pub(super) fn push(&mut self, id: u64, cost: u64, is_adapter: bool) {
        self.forecast.take_if(|forecast| forecast.through >= id);
        self.tokens += u128::from(cost);
        self.adapters += usize::from(is_adapter);
        let new = Waiter {
            cost: 0,
            is_adapter,
            waker: None,
        };
        self.waiters.entry(id).or_insert(new).cost += cost;
    }

    pub(super) fn set_waker(&mut self, id: u64, waker: Option<Waker>, wakeups: &mut Wakeups) {
        wakeups.discard(match self.waiters.get_mut(&id) {
            Some(waiter) => core::mem::replace(&mut waiter.waker, waker),
            None => waker,
        });
    }

    /// Takes out a waiter who has not been served in its turn.
    pub(super) fn withdraw(&mut self, id: u64, wakeups: &mut Wakeups) {
        self.forecast = None;
        self.remove(id, wakeups);
    }

    /// Takes a waiter out, and wakes the next if it was first.
    pub(super) fn remove(&mut self, id: u64, wakeups: &mut Wakeups) {
        self.forecast.take_if(|forecast| forecast.through <= id);
        let was_head = self.is_head(id);
        if let Some(waiter) = self.waiters.remove(&id) {
            self.tokens -= u128::from(waiter.cost);
            self.adapters -= usize::from(waiter.is_adapter);
            wakeups.discard(waiter.waker);
        }
        if was_head {
            self.wake_head(wakeups);
        }
    }

    pub(super) fn wake_head(&mut self, wakeups: &mut Wakeups) {
        let head = self.waiters.values_mut().next();
        wakeups.wake(head.and_then(|waiter| waiter.waker.take()));
    }

    pub(super) fn wake_all(&mut self, wakeups: &mut Wakeups) {
        for waiter in self.waiters.values_mut() {
            wakeups.wake(waiter.waker.take());
        }
    }
}
