//! A decision on a known key of one word never waits for another thread.
//!
//! The other thread is stopped before each of its steps in turn, and stays so until the decision
//! has ended. If the decision waits, loom reports a deadlock or a loop without end.
//!
//! Guards: `Slot::vacate` moves a state of one word without holding it, and a caller who meets a
//! moved mark follows it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use loom::thread;
use penstock_loom::{InFlightLimiter, Limiter, Quota};

use crate::table::holding;
use crate::{Table, explore, keyed, lone, ms, spawn, take, take_key};

/// Runs `decide` on a thread of its own at each step of `upkeep`, and `verify` after both.
fn at_each_step<T: 'static>(
    set_up: impl Fn() -> Arc<T> + Copy + Send + Sync + 'static,
    upkeep: impl Fn(&T) + Copy + Send + Sync + 'static,
    decide: impl Fn(&T) + Copy + Send + Sync + 'static,
    verify: impl Fn(&T) + Copy + Send + Sync + 'static,
) {
    thread_local!(static WAS_STOPPED: Cell<bool> = const { Cell::new(false) });
    for steps in 0.. {
        explore(Some(0), move || {
            let (shared, was_stopped) = (set_up(), Rc::new(Cell::new(false)));
            let (this_thread, flag) = (thread::current(), was_stopped.clone());
            let decider = spawn(&shared, move |shared| {
                // A thread's first call to any table registers it as a reader, under a lock.
                holding(1);
                this_thread.unpark();
                thread::park();
                flag.get().then(|| decide(shared));
            });
            thread::park();
            let (waiting, flag) = (decider.thread().clone(), was_stopped.clone());
            let meanwhile = move || {
                flag.set(true);
                decider.thread().unpark();
                decider.join().unwrap();
            };
            loom::stop_after(steps, || upkeep(&shared), meanwhile);
            if was_stopped.get() {
                verify(&shared);
                WAS_STOPPED.set(true);
            } else {
                waiting.unpark();
            }
        });
        if !WAS_STOPPED.take() {
            assert!(steps > 5, "the upkeep did next to nothing");
            return;
        }
    }
}

/// One of `keys` keys takes its second token during `upkeep`, and then has `left`.
fn on_a_table(keys: u8, upkeep: fn(&Table), left: u64) {
    for key in 0..keys.min(4) {
        at_each_step(
            move || holding(keys).0,
            upkeep,
            move |table| assert_eq!(take_key(key)(table), 1),
            move |table| assert_eq!(table.available(&key), left),
        );
    }
}

/// A state of two words is held while it moves, so a decision on it does wait. That ends the whole
/// process, since loom panics again as it unwinds, so this runs a second copy of the test.
#[test]
fn canary_a_decision_that_waits_is_found() {
    const NAME: &str = "lock_free::canary_a_decision_that_waits_is_found";
    if std::env::var_os(NAME).is_some() {
        let set_up = || {
            let (table, _) = keyed("2/s and 9/h");
            take_key(0)(&table);
            table
        };
        return at_each_step(
            set_up,
            |t| _ = take_key(1)(t),
            |t| _ = take_key(0)(t),
            |_| (),
        );
    }
    let mut copy = std::process::Command::new(std::env::current_exe().unwrap());
    let output = copy.args([NAME, "--nocapture"]).env(NAME, "1").output();
    let errors = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(errors.contains("maximum number of branches"), "{errors}");
}

#[test]
fn during_a_rebuild() {
    on_a_table(2, |table| _ = take_key(9)(table), 0);
}

#[test]
fn during_a_split() {
    on_a_table(4, |table| _ = take_key(9)(table), 0);
}

/// Guard: neither a lookup nor `Entry::fix` waits for a chunk's lock.
#[test]
fn while_a_new_key_takes_anothers_place() {
    let (old, new) = crate::reuse::pair();
    let neighbour = crate::reuse::successors(old).nth(1).unwrap();
    let set_up = move || {
        let (table, clock) = crate::reuse::large("2/s", [0, 1, 2, neighbour], 1);
        clock.advance(ms(10_000));
        take_key(neighbour)(&table);
        table
    };
    let decide = move |table: &Table| {
        table.refund(&neighbour, 1);
        assert_eq!(take_key(neighbour)(table), 1);
    };
    let verify = move |table: &Table| assert_eq!(table.available(&neighbour), 1);
    at_each_step(set_up, move |it| _ = take_key(new)(it), decide, verify);
}

/// Guard: what a change keeps lies beside the slot, so the bucket stays one word.
#[test]
fn after_a_cut_and_after_a_change_of_algorithm() {
    for quota in ["60/h", "100/h fixed"] {
        let lone_set_up = move || {
            let (limiter, _) = lone("100/h");
            limiter.try_acquire(70).unwrap();
            limiter.set_quota(quota.parse().unwrap()).unwrap();
            limiter.refund(2);
            limiter
        };
        at_each_step(
            lone_set_up,
            |it| _ = [(); 3].map(|()| it.available() + take(it)),
            |it| _ = take(it),
            |_| (),
        );
        let keyed_set_up = move || {
            let (table, _) = keyed("100/h");
            table.try_acquire(&0, 70).unwrap();
            table.set_quota(quota.parse().unwrap()).unwrap();
            table.refund(&0, 2);
            table
        };
        let decide = |table: &Table| assert_eq!(take_key(0)(table), 1);
        at_each_step(keyed_set_up, decide, decide, |_| ());
    }
}

#[test]
fn during_a_sweep() {
    let set_up = || {
        let (table, clock) = holding(5);
        clock.advance(ms(1_000));
        take_key(0)(&table);
        table
    };
    at_each_step(
        set_up,
        Table::sweep,
        |table| assert_eq!(take_key(0)(table), 1),
        |table| assert_eq!((table.available(&0), table.len()), (0, 1)),
    );
}

/// Guard: a look at a state of one word does not hold it either.
#[test]
fn during_a_visit() {
    on_a_table(2, |table| table.for_each(|_, _| ()), 0);
}

#[test]
fn during_a_tables_change_of_quota() {
    on_a_table(5, |t| t.set_quota(Quota::per_second(5)).unwrap(), 3);
}

#[test]
fn during_a_change_of_the_keys_own_quota() {
    for keys in [1, 3] {
        at_each_step(
            move || holding(keys).0,
            |table| table.set_key_quota(&0, Quota::per_second(5)).unwrap(),
            |table| assert_eq!(take_key(0)(table), 1),
            |table| assert_eq!(table.available(&0), 3),
        );
    }
}

#[test]
fn during_the_keys_return_to_the_common_quota() {
    let set_up = || {
        let (table, _) = holding(3);
        table.set_key_quota(&0, Quota::per_second(2)).unwrap();
        table
    };
    at_each_step(
        set_up,
        |table| assert!(table.remove_key_quota(&0).unwrap()),
        |table| assert_eq!(take_key(0)(table), 1),
        |table| assert_eq!(table.available(&0), 0),
    );
}

#[test]
fn during_a_limiters_changes_of_quota() {
    for quota in ["{}/s", "{}/s fixed", "{}/s sliding"] {
        let with = move |count: &str| quota.replace("{}", count);
        let change = move |limiter: &Limiter| {
            for count in ["3", "4", "5"] {
                limiter.set_quota(with(count).parse().unwrap()).unwrap();
            }
        };
        at_each_step(
            move || lone(&with("2")).0,
            change,
            |limiter| assert_eq!(take(limiter), 1),
            |limiter| assert_eq!(limiter.available(), 4),
        );
    }
}

#[test]
fn a_permit_during_a_rebuild_and_a_sweep() {
    let set_up = || {
        let limiter = InFlightLimiter::<u8>::new(2).unwrap();
        std::mem::forget(limiter.try_acquire(&0));
        Arc::new(limiter)
    };
    let upkeep = |limiter: &InFlightLimiter<u8>| {
        drop(limiter.try_acquire(&1));
        limiter.sweep();
    };
    at_each_step(
        set_up,
        upkeep,
        |limiter| drop(limiter.try_acquire(&0).unwrap()),
        |limiter| assert_eq!(limiter.in_flight(&0), 1),
    );
}
