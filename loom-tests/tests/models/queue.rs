//! The line of waiters.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Context, Wake, Waker};

use loom::sync::atomic::AtomicBool;
use loom::thread;
use penstock_loom::{KeyedLimiter, Limiter, polled};

use crate::{check, check_within, drained, keyed, ms, race};

/// A wait for one token. It is polled only when it was woken, so a lost wake-up shows.
struct Waiter {
    /// `None` once granted.
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.swap(true, AcqRel);
    }
}

impl Waiter {
    fn start(future: impl Future<Output = ()> + 'static) -> Self {
        let mut waiter = Self {
            future: Some(Box::pin(future)),
            woken: Arc::new(Flag(AtomicBool::new(true))),
        };
        waiter.run();
        waiter
    }

    fn on(limiter: &Arc<Limiter>) -> Self {
        let limiter = limiter.clone();
        Self::start(async move { _ = polled::acquire(&limiter, 1).await.unwrap() })
    }

    fn on_key(table: &Arc<KeyedLimiter<u8>>) -> Self {
        let table = table.clone();
        Self::start(async move { _ = polled::acquire_key(&table, &0, 1).await.unwrap() })
    }

    /// Polls for as long as it is woken, and says whether it has its token.
    fn run(&mut self) -> bool {
        let waker = Waker::from(self.woken.clone());
        while let Some(future) = self
            .future
            .as_mut()
            .filter(|_| self.woken.0.swap(false, AcqRel))
        {
            if future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
            {
                self.future = None;
            }
        }
        self.future.is_none()
    }
}

/// Guard: `Queue::remove` wakes the next when the first goes.
#[test]
fn a_cancel_racing_a_grant_passes_the_token_on() {
    check(|| {
        let (limiter, clock) = drained("1/s");
        let (first, mut second) = (Waiter::on(&limiter), Waiter::on(&limiter));
        let cancel = thread::spawn(move || drop(first));
        clock.advance(ms(1_000));
        second.run();
        cancel.join().unwrap();
        assert!(second.run());
        assert_eq!(limiter.available(), 0);
    });
}

/// Guard: `Queue::remove` wakes the next when the first goes.
#[test]
fn a_cancel_behind_a_grant_strands_nobody() {
    check(|| {
        let (limiter, clock) = drained("1/s burst 2");
        let [mut first, second, mut third] = [0; 3].map(|_| Waiter::on(&limiter));
        clock.advance(ms(2_000));
        let cancel = thread::spawn(move || drop(second));
        assert!(first.run());
        cancel.join().unwrap();
        assert!(third.run());
        assert_eq!(limiter.available(), 0);
    });
}

/// Guard: a waiter that finds the line empty keeps the timer for its own tokens, in `enqueue`.
#[test]
fn a_hand_over_racing_a_new_waiter_keeps_the_order_and_strands_nobody() {
    check(|| {
        let (limiter, clock) = drained("1/s");
        let mut first = Waiter::on(&limiter);
        clock.advance(ms(1_000));
        let grant = thread::spawn(move || first.run());
        let mut second = Waiter::on(&limiter);
        assert!(grant.join().unwrap() && !second.run());
        clock.advance(ms(1_000));
        assert!(second.run());
        assert_eq!(limiter.available(), 0);
    });
}

/// Guard: `MockClock::alarm` wakes at once if its time has passed.
#[test]
fn time_that_passes_while_a_waiter_joins_is_not_missed() {
    check(|| {
        let (limiter, clock) = drained("1/s");
        let tick = thread::spawn(move || clock.advance(ms(1_000)));
        let mut waiter = Waiter::on(&limiter);
        tick.join().unwrap();
        assert!(waiter.run());
    });
}

/// Guards: `Account::adjusted` wakes the first in line, and `Books::carry` wakes all.
#[test]
fn a_refund_or_a_new_quota_racing_a_new_waiter_reaches_it() {
    let refund: fn(&Limiter) = |limiter| limiter.refund(1);
    let raise: fn(&Limiter) = |limiter| limiter.set_quota("2/s".parse().unwrap()).unwrap();
    for change in [refund, raise] {
        check_within(2, move || {
            let (limiter, _) = drained("1/s");
            let same = limiter.clone();
            let ((), mut waiter) = race(&limiter, change, move |_| Waiter::on(&same));
            assert!(waiter.run());
            assert_eq!(limiter.available(), 0);
        });
    }
}

/// Guard: `Books::is_idle` is false while there are waiters.
#[test]
fn a_key_with_a_waiter_survives_a_sweep() {
    check_within(4, || {
        let (table, clock) = keyed("1/s", 9);
        table.try_acquire(&0, 1).unwrap();
        let sweep = move |table: &KeyedLimiter<u8>| {
            clock.advance(ms(1_000));
            table.sweep();
        };
        let same = table.clone();
        let ((), mut waiter) = race(&table, sweep, move |_| Waiter::on_key(&same));
        assert!(table.try_acquire(&0, 1).is_err() && waiter.run());
        assert_eq!(table.available(&0), 0);
    });
}

/// Guard: `Waiting::step` moves a waiter from overflow to its key's slot.
#[test]
fn a_waiter_in_overflow_and_its_key_in_a_slot_never_both_get_the_token() {
    check_within(3, || {
        let (table, clock) = keyed("1/s", 1);
        table.try_acquire(&1, 1).unwrap();
        table.try_acquire(&0, 1).unwrap();
        let mut waiter = Waiter::on_key(&table);
        clock.advance(ms(9_000));
        let take = |table: &KeyedLimiter<u8>| table.try_acquire(&0, 1).is_ok();
        let (taken, granted) = race(&table, take, move |_| waiter.run());
        assert_ne!(taken, granted);
    });
}
