//! The line of waiters.

use loom::thread;
use penstock_loom::{Limiter, Quota};

use crate::waiter::Waiter;
use crate::{Table, check, check_within, drained, keyed, ms, race, take_key};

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

/// Guard: a waiter that finds the line empty keeps the timer for its own tokens, in `join`.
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

/// Guards: `OpenAccount::adjusted` wakes the first in line, and `Account::convert` wakes all.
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

/// Guard: `IsIdle` is false while there are waiters.
#[test]
fn a_key_with_a_waiter_survives_a_sweep() {
    check_within(2, || {
        let (table, clock) = keyed("1/s");
        table.try_acquire(&0, 1).unwrap();
        let sweep = move |table: &Table| {
            clock.advance(ms(1_000));
            table.sweep();
        };
        let same = table.clone();
        let ((), mut waiter) = race(&table, sweep, move |_| Waiter::on_key(&same));
        assert!(table.try_acquire(&0, 1).is_err() && waiter.run());
        assert_eq!(table.available(&0), 0);
    });
}

/// Guard: `resume` leaves a new waker, since the last is used up once it has been woken.
#[test]
fn a_waiter_that_was_woken_out_of_turn_is_woken_again() {
    check_within(2, || {
        let (limiter, clock) = drained("1/s");
        let (first, mut second) = (Waiter::on(&limiter), Waiter::on(&limiter));
        limiter.set_quota(Quota::per_second(1)).unwrap();
        let cancel = thread::spawn(move || drop(first));
        assert!(!second.run());
        cancel.join().unwrap();
        clock.advance(ms(1_000));
        assert!(second.run());
    });
}

/// Guard: a rebuild holds a state that is on the heap while it moves it.
#[test]
fn a_line_moves_with_its_key() {
    check_within(2, || {
        let (table, clock) = keyed("1/s");
        take_key(0)(&table);
        let (first, mut second) = (Waiter::on_key(&table), Waiter::on_key(&table));
        assert_eq!(race(&table, take_key(1), |_| drop(first)).0, 1);
        clock.advance(ms(1_000));
        assert!(second.run());
        assert_eq!(table.available(&0), 0);
    });
}

/// Guard: a `Position` is ordered by its class before its number.
#[test]
fn a_plain_waiter_passes_a_background_one_that_joins_at_the_same_time() {
    check_within(2, || {
        let (limiter, clock) = drained("1/s");
        let (one, other) = (limiter.clone(), limiter.clone());
        let (mut background, mut plain) = race(
            &limiter,
            move |_| Waiter::in_background(&one, 0),
            move |_| Waiter::on(&other),
        );
        clock.advance(ms(1_000));
        assert!(!background.run() && plain.run() && !background.run());
        clock.advance(ms(1_000));
        assert!(background.run());
    });
}

/// Guard: `Queue::remove` wakes the next when the first goes, whatever their classes.
#[test]
fn a_background_waiter_that_was_passed_is_woken_when_the_other_cancels() {
    check(|| {
        let (limiter, clock) = drained("1/s burst 2");
        let (mut background, plain) = (Waiter::in_background(&limiter, 1), Waiter::on(&limiter));
        clock.advance(ms(2_000));
        let cancel = thread::spawn(move || drop(plain));
        background.run();
        cancel.join().unwrap();
        assert!(background.run());
        assert_eq!(limiter.available(), 1);
    });
}

/// Guard: a waiter's turn checks `Request::needs`, and not only its cost.
#[test]
fn a_background_waiter_racing_a_plain_call_leaves_its_reserve() {
    check(|| {
        let (limiter, clock) = drained("1/s burst 2");
        let mut background = Waiter::in_background(&limiter, 1);
        clock.advance(ms(2_000));
        let plain = |limiter: &Limiter| limiter.try_acquire(1).unwrap().remaining();
        let (left, (was_granted, _waiter)) =
            race(&limiter, plain, move |_| (background.run(), background));
        assert_eq!(left, u64::from(!was_granted));
    });
}
