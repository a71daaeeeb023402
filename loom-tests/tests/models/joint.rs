//! Waiting for several limiters at once.

use std::sync::Arc;

use loom::thread;
use penstock_loom::{Limiter, MockClock, polled};

use crate::waiter::Waiter;
use crate::{check_within, ms, race};

type Pair = [Limiter; 2];

/// Two empty buckets on one clock.
fn pair() -> (Arc<Pair>, MockClock) {
    let clock = MockClock::new();
    let builder = Limiter::builder("1/s".parse().unwrap()).initial_tokens(0);
    let pair = [(); 2].map(|()| builder.clone().clock(clock.clone()).build().unwrap());
    (Arc::new(pair), clock)
}

/// A wait for a token from each of these limiters, claimed in this order.
fn wait_for<const N: usize>(pair: &Arc<Pair>, order: [usize; N]) -> Waiter {
    let pair = pair.clone();
    Waiter::start(async move {
        let claims = order.map(|index| pair[index].claim(1));
        let claims = claims.each_ref().map(|claim| claim as _);
        polled::acquire_all(&claims).await.unwrap();
    })
}

fn left(pair: &Pair) -> [u64; 2] {
    pair.each_ref().map(Limiter::available)
}

/// Guard: a joint waiter has the same number in every line.
#[test]
fn claims_in_opposite_orders_do_not_deadlock() {
    check_within(1, || {
        let (pair, clock) = pair();
        let (forwards, backwards) = (|p: &_| wait_for(p, [0, 1]), |p: &_| wait_for(p, [1, 0]));
        let mut waiters: [_; 2] = race(&Arc::new(pair.clone()), forwards, backwards).into();
        for granted in 1..=2 {
            clock.advance(ms(1_000));
            let done = waiters.each_mut().map(Waiter::run);
            assert_eq!(done.into_iter().filter(|&done| done).count(), granted);
            assert_eq!(left(&pair), [0, 0]);
            // The one who is now first sets its timer.
            _ = waiters.each_mut().map(Waiter::run);
        }
    });
}

/// Guard: dropping a `JointWait` leaves every line.
#[test]
fn a_cancel_passes_each_token_on() {
    check_within(2, || {
        let (pair, clock) = pair();
        let (both, mut behind) = (wait_for(&pair, [0, 1]), wait_for(&pair, [1]));
        let cancel = thread::spawn(move || drop(both));
        clock.advance(ms(1_000));
        behind.run();
        cancel.join().unwrap();
        assert!(behind.run());
        assert_eq!(left(&pair), [1, 0]);
    });
}

/// Guards: `serve_joint` checks again, and `JointWait::serve` rolls back if that fails.
#[test]
fn a_block_racing_the_grant_takes_both_tokens_or_neither() {
    check_within(2, || {
        let (pair, clock) = pair();
        let mut both = wait_for(&pair, [0, 1]);
        clock.advance(ms(1_000));
        let block = |pair: &Pair| pair[1].block(ms(500)).unwrap();
        let ((), (at_once, mut both)) = race(&pair, block, move |_| (both.run(), both));
        clock.advance(ms(500));
        assert!(both.run());
        // Half a token has come since a grant at once, and none since a grant now.
        clock.advance(ms(500));
        assert_eq!(left(&pair), [at_once.into(); 2]);
    });
}

/// Guard: a joint waiter stands aside from a line while another is far from due.
#[test]
fn a_waiter_that_stands_aside_holds_nobody_up_and_comes_back() {
    check_within(2, || {
        let (pair, clock) = pair();
        pair[0].block(ms(5_000)).unwrap();
        let shared = Arc::new(pair.clone());
        let (mut both, mut one) = race(&shared, |p| wait_for(p, [1, 0]), |p| wait_for(p, [1]));
        clock.advance(ms(1_000));
        assert!(!both.run() && one.run());
        clock.advance(ms(4_000));
        assert!(both.run());
        assert_eq!(left(&pair), [0, 0]);
    });
}
