//! Adjustments, changes of quota and rollbacks, each racing a decision.

use std::sync::Arc;

use penstock_loom::{Limiter, Quota, try_acquire_all};

use crate::{Table, check, check_within, drained, keyed, lone, ms, race, take, take_key};

/// Guard: `Cell::replace` compares before it swaps.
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

/// Guard: `Cell::hold` takes a state out only if it is still the one that was seen.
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

/// Guard: `Slot::vacate` leaves its mark only on the word that it has moved. A limiter's first
/// change of quota leaves its own slot, and a later one replaces a shard.
#[test]
fn a_limiters_change_of_quota_loses_no_debit() {
    let changes = [("2/s", "3/day"), ("2/s", "3/s log"), ("2/s and 9/h", "3/s")];
    for ((old, new), is_first) in changes.into_iter().flat_map(|c| [(c, true), (c, false)]) {
        check_within(3, move || {
            let (limiter, _) = lone(old);
            if !is_first {
                limiter.set_quota(old.parse().unwrap()).unwrap();
            }
            let change = move |limiter: &Limiter| limiter.set_quota(new.parse().unwrap()).unwrap();
            assert_eq!(race(&limiter, change, take).1, 1);
            assert_eq!(limiter.available(), 2);
        });
    }
}

/// Guard: `Single::set_quota` makes one change at a time.
#[test]
fn of_two_racing_quotas_one_ends_in_force() {
    check_within(2, || {
        let (limiter, _) = drained("2/s");
        let change = |count| move |limiter: &Limiter| limiter.set_quota(Quota::per_second(count));
        change(3)(&limiter).unwrap();
        let (first, second) = race(&limiter, change(4), change(5));
        assert!(first.is_ok() && second.is_ok());
        assert_eq!(limiter.available() + 2, limiter.quota().limits()[0].burst());
    });
}

/// Guard: `Slot::vacate` leaves its mark only on the word that it has moved.
#[test]
fn a_tables_change_of_quota_loses_no_debit() {
    let changes: [fn(&Table, Quota); 2] = [
        |table, quota| table.set_quota(quota).unwrap(),
        |table, quota| table.set_key_quota(&0, quota).unwrap(),
    ];
    for (change, new) in changes
        .into_iter()
        .flat_map(|c| [(c, "5/day"), (c, "5/s and 9/h")])
    {
        check_within(2, move || {
            let (table, _) = keyed("2/s");
            take_key(0)(&table);
            let change = move |table: &Table| change(table, new.parse().unwrap());
            assert_eq!(race(&table, change, take_key(0)).1, 1);
            assert_eq!(table.available(&0), 3);
        });
    }
}

/// Guard: `Table::start` holds the rule's lock until the first shard can be found.
#[test]
fn a_first_key_does_not_miss_a_change_of_quota() {
    check_within(2, || {
        let (table, _) = keyed("2/s");
        let change = |table: &Table| table.set_quota(Quota::per_second(5)).unwrap();
        assert_eq!(race(&table, change, take_key(0)).1, 1);
        assert_eq!(table.available(&0), 4);
    });
}

/// Guard: `run_known` follows a key that has moved only if the new rule suits the call.
#[test]
fn each_of_two_racing_plans_decides_its_own_call() {
    check_within(1, || {
        let (table, _) = keyed("10/s");
        take_key(0)(&table);
        let plain = |table: &Table| table.try_acquire(&0, 1).unwrap().remaining();
        let plan = |table: &Table| table.try_acquire_with(&0, 1, &Quota::per_second(20));
        let (plain, plan) = race(&table, plain, plan);
        assert!(matches!(
            (plain, plan.unwrap().remaining()),
            (8, 17) | (7, 18)
        ));
        assert_eq!(table.try_acquire(&0, 1).unwrap().remaining(), 6);
    });
}

/// Guard: `Cell::hold` takes a state out only if it is still the one that was seen.
#[test]
fn a_block_racing_a_decision_loses_neither() {
    check(|| {
        let (limiter, clock) = lone("2/day");
        let block = |limiter: &Limiter| limiter.block(ms(1_000)).unwrap();
        let ((), granted) = race(&limiter, block, take);
        assert_eq!(take(&limiter), 0);
        clock.advance(ms(1_000));
        assert_eq!(granted + limiter.available(), 2);
    });
}

/// Guard: a blocked bucket is not idle.
#[test]
fn a_block_racing_a_sweep_holds() {
    check_within(2, || {
        let (table, clock) = keyed("1/s");
        take_key(0)(&table);
        clock.advance(ms(1_000));
        race(&table, Table::sweep, |table| {
            table.block(&0, ms(1)).unwrap()
        });
        assert_eq!(take_key(0)(&table), 0);
    });
}

type Pair = (Arc<Limiter>, Arc<Limiter>);

fn take_both((user, global): &Pair) -> u64 {
    try_acquire_all(&[&user.claim(1), &global.claim(1)])
        .is_ok()
        .into()
}

/// Guard: `try_acquire_all` rolls back the claims that it has taken.
#[test]
fn a_lost_race_across_limiters_is_rolled_back() {
    check(|| {
        let pair = Arc::new((lone("1/s").0, lone("1/s").0));
        let (both, other) = race(&pair, take_both, |(_, global)| take(global));
        assert_eq!((both + other, both + pair.0.available()), (1, 1));
    });
}

/// Guard: a rollback gives back only what its grant still costs.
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
