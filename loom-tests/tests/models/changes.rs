//! Adjustments, changes of quota and rollbacks, each racing a decision.

use std::sync::Arc;

use penstock_loom::{KeyedLimiter, Limiter, try_acquire_all};

use crate::{check, check_within, drained, keyed, lone, ms, race};

fn take(limiter: &Limiter) -> u64 {
    limiter.try_acquire(1).is_ok().into()
}

/// Guard: `Cell::commit` goes through `Cell::replace`, which compares before it swaps.
#[test]
fn a_refund_racing_a_decision_is_credited_once() {
    for quota in ["3/s", "3/s sliding", "3/s log"] {
        check(move || {
            let (limiter, _) = lone(quota);
            limiter.try_acquire(2).unwrap();
            assert_eq!(race(&limiter, |limiter| limiter.refund(1), take).1, 1);
            assert_eq!(limiter.available(), 1);
        });
    }
}

/// Guard: `Cell::commit` goes through `Cell::replace`, which compares before it swaps.
#[test]
fn a_debt_that_spills_out_of_the_word_loses_no_debit() {
    check(|| {
        let (limiter, _) = lone("2/s");
        let spill_and_return = |limiter: &Limiter| {
            limiter.charge(1_000_000).unwrap();
            limiter.refund(1_000_000);
        };
        let ((), granted) = race(&limiter, spill_and_return, take);
        assert_eq!(granted + limiter.available(), 2);
    });
}

/// Guards: `Lone::read` loads the word again after the parameters, and fences before it does;
/// `write_parameters` fences first.
#[test]
fn a_decision_never_mixes_two_quotas() {
    for (old, new) in [("2/s", "3/day"), ("2/day sliding", "3/s sliding")] {
        check_within(2, move || {
            let (limiter, _) = lone(old);
            let change = move |limiter: &Limiter| limiter.set_quota(new.parse().unwrap()).unwrap();
            assert_eq!(race(&limiter, change, take).1, 1);
            assert_eq!(limiter.available(), 2);
        });
    }
}

/// Guard: each generation of a rule has its own salt. Both quotas here would otherwise encode
/// their states as one word, which a stalled decision would take for unchanged.
#[test]
fn a_stalled_decision_does_not_cross_a_change_of_quota() {
    check_within(2, || {
        let (limiter, _) = lone("4/s");
        let change = |limiter: &Limiter| limiter.set_quota("8/s".parse().unwrap()).unwrap();
        assert_eq!(race(&limiter, change, take).1, 1);
        assert_eq!(limiter.available(), 7);
    });
}

/// Guard: a rebuild takes each word with `Cell::take`, which leaves the moved mark.
#[test]
fn a_tables_change_of_quota_loses_no_debit() {
    for own in [false, true] {
        check(move || {
            let (limiter, _) = keyed("2/s", 9);
            limiter.try_acquire(&0, 1).unwrap();
            let change = move |limiter: &KeyedLimiter<u8>| match own {
                true => limiter.set_key_quota(&0, "5/day".parse().unwrap()),
                false => limiter.set_quota("5/day".parse().unwrap()),
            };
            let (changed, decision) = race(&limiter, change, |limiter| limiter.try_acquire(&0, 1));
            assert!(changed.is_ok() && decision.is_ok());
            assert_eq!(limiter.available(&0), 3);
        });
    }
}

/// Guard: a charge into debt runs under `with_quota_fixed`.
#[test]
fn a_debt_cannot_slip_past_the_check_of_a_new_quota() {
    check(|| {
        let (limiter, _) = keyed("10/s", 9);
        limiter.try_acquire(&0, 1).unwrap();
        let change = |limiter: &KeyedLimiter<u8>| limiter.set_quota("1/day".parse().unwrap());
        let (changed, charged) = race(&limiter, change, |limiter| limiter.charge(&0, 1_000_000));
        assert_ne!(changed.is_ok(), charged.is_ok());
    });
}

type Pair = (Arc<Limiter>, Arc<Limiter>);

fn take_both((user, global): &Pair) -> u64 {
    try_acquire_all(&[&user.claim(1), &global.claim(1)])
        .is_ok()
        .into()
}

/// Guard: `try_acquire_all` undoes the claims that it has taken.
#[test]
fn a_lost_race_across_limiters_is_rolled_back() {
    check(|| {
        let pair = Arc::new((lone("1/s").0, lone("1/s").0));
        let (both, other) = race(&pair, take_both, |(_, global)| take(global));
        assert_eq!((both + other, both + pair.0.available()), (1, 1));
    });
}

/// Guard: `Account::undo` compares its receipt with the books.
#[test]
fn a_rollback_does_not_mint_what_refill_has_replaced() {
    for quota in ["1/s", "1/s fixed", "1/s log"] {
        check_within(3, move || {
            let (user, clock) = drained(quota);
            clock.advance(ms(1_000));
            let pair = Arc::new((user, lone("1/s").0));
            let (_, later) = race(&pair, take_both, move |(user, global)| {
                take(global);
                clock.advance(ms(1_000));
                take(user)
            });
            assert!(later + pair.0.available() <= 1);
        });
    }
}
