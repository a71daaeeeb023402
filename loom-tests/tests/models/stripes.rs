//! A striped limiter. Under `32/s`, a call for one token draws two more into its thread's stripe.

use std::sync::Arc;

use penstock_loom::{Limiter, MockClock, Quota};

use crate::waiter::Waiter;
use crate::{check_within, ms, race, spawn, take};

fn striped() -> Arc<Limiter> {
    let builder = Limiter::builder(Quota::per_second(32)).clock(MockClock::new());
    Arc::new(builder.striped().build().unwrap())
}

fn take_many(cost: u64) -> impl Fn(&Limiter) -> u64 {
    move |limiter| limiter.try_acquire(cost).map_or(0, |_| cost)
}

/// Takes one token, which fills the stripe, and then one from the stripe.
fn take_twice(limiter: &Limiter) -> u64 {
    take(limiter) + take(limiter)
}

/// Guard: a token leaves a stripe once, by `TokenPool::take` or by `TokenPool::drain`.
#[test]
fn a_token_is_granted_from_a_stripe_or_gathered_but_never_both() {
    check_within(3, || {
        let limiter = striped();
        let (few, many) = race(&limiter, take_twice, take_many(31));
        assert!(matches!((few, many), (2, 0) | (1, 31)));
        assert_eq!(few + many + limiter.available(), 32);
    });
}

/// Guards: a denial stands only if the version was even before it and is the same after it; and
/// `draw` makes the version odd before it takes its tokens.
#[test]
fn no_call_is_denied_while_tokens_are_on_their_way_to_a_stripe() {
    check_within(3, || {
        assert_eq!(race(&striped(), take, take_many(31)), (1, 31));
    });
}

/// Guard: `gather` makes the version even only after the tokens are back.
#[test]
fn no_call_is_denied_while_an_ended_threads_tokens_are_on_their_way_back() {
    check_within(3, || {
        let limiter = striped();
        spawn(&limiter, take).join().unwrap();
        assert_eq!(race(&limiter, Limiter::available, take_many(31)).1, 31);
    });
}

/// Guard: `gather` keeps the lock while its work runs.
#[test]
fn no_stripe_keeps_tokens_through_a_block_or_a_cut() {
    let block: fn(&Limiter) = |limiter| limiter.block(ms(1_000)).unwrap();
    let cut: fn(&Limiter) = |limiter| limiter.set_quota("0/s".parse().unwrap()).unwrap();
    for stop in [block, cut] {
        check_within(2, move || {
            let limiter = striped();
            // In one of the two orders, it is this thread that has drawn.
            race(&limiter, stop, take);
            assert_eq!(take(&limiter), 0);
        });
    }
}

/// Guard: a wait gathers the stripes before it joins the line.
#[test]
fn nobody_waits_for_tokens_that_lie_in_a_stripe() {
    check_within(2, || {
        let limiter = striped();
        let same = limiter.clone();
        let wait = async move { _ = penstock_loom::polled::acquire(&same, 31).await.unwrap() };
        let (granted, mut waiter) = race(&limiter, take, |_| Waiter::start(wait));
        assert!(granted == 1 && waiter.run());
    });
}
