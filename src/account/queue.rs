//! The line of callers who wait for one key.

use std::collections::BTreeMap;
use std::task::Waker;

use smallvec::SmallVec;

use super::turn::Forecast;

#[derive(Debug)]
pub(super) struct Queue {
    /// By order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    arrivals: u64,
    tokens: u128,
    /// How many of the waiters are adapters.
    adapters: usize,
    /// Adapters that others took out of the line, and whether their tokens were taken for them.
    dismissed: BTreeMap<u64, bool>,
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
            arrivals: 0,
            tokens: 0,
            adapters: 0,
            dismissed: BTreeMap::new(),
            dated: now,
            forecast: None,
            calls_since_forecast: 0,
        }
    }

    #[inline]
    pub(super) fn tokens(&self) -> u128 {
        self.tokens
    }

    pub(super) fn costs(&self) -> impl ExactSizeIterator<Item = u64> {
        self.waiters.values().map(|waiter| waiter.cost)
    }

    /// The number and cost of each waiter who came after `id`. Numbers start at 1.
    pub(super) fn after(&self, id: u64) -> impl Iterator<Item = (u64, u64)> {
        self.waiters
            .range(id + 1..)
            .map(|(&id, waiter)| (id, waiter.cost))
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
    pub(super) fn dismiss(&mut self, id: u64, paid: bool, wakeups: &mut Wakeups) {
        self.wake_head(wakeups);
        self.remove(id, wakeups);
        self.dismissed.insert(id, paid);
    }

    /// If this adapter was dismissed, says once whether its tokens were taken.
    pub(super) fn collect(&mut self, id: u64) -> Option<bool> {
        self.dismissed.remove(&id)
    }

    pub(super) fn push(&mut self, cost: u64, is_adapter: bool, waker: &Waker) -> u64 {
        let waiter = Waiter {
            cost,
            is_adapter,
            waker: Some(waker.clone()),
        };
        self.arrivals += 1;
        self.tokens += u128::from(cost);
        self.adapters += usize::from(is_adapter);
        self.waiters.insert(self.arrivals, waiter);
        self.arrivals
    }

    pub(super) fn set_waker(&mut self, id: u64, waker: &Waker, wakeups: &mut Wakeups) {
        if let Some(waiter) = self.waiters.get_mut(&id)
            && !waiter.waker.as_ref().is_some_and(|w| w.will_wake(waker))
        {
            wakeups.push(waiter.waker.replace(waker.clone()), false);
        }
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
            wakeups.push(waiter.waker, false);
        }
        if was_head {
            self.wake_head(wakeups);
        }
    }

    pub(super) fn wake_head(&mut self, wakeups: &mut Wakeups) {
        let head = self.waiters.values_mut().next();
        wakeups.push(head.and_then(|waiter| waiter.waker.take()), true);
    }

    pub(super) fn wake_all(&mut self, wakeups: &mut Wakeups) {
        for waiter in self.waiters.values_mut() {
            wakeups.push(waiter.waker.take(), true);
        }
    }
}

/// Wakers to wake, or merely to drop, when this is dropped. Either can run a task's code, which
/// may call the limiter, so this has to outlive every lock.
#[derive(Default)]
pub(crate) struct Wakeups(Option<SmallVec<[(Waker, bool); 2]>>);

impl Wakeups {
    fn push(&mut self, waker: Option<Waker>, wake: bool) {
        if let Some(waker) = waker {
            self.0.get_or_insert_default().push((waker, wake));
        }
    }

    #[cold]
    fn fire(&mut self) {
        for (waker, wake) in self.0.take().unwrap_or_default() {
            if wake {
                waker.wake();
            }
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.fire();
        }
    }
}
