//! The keyed table: first calls, rebuilds, splits, joins and sweeps.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use penstock_loom::MockClock;

use crate::{Table, check, check_with_pauses, check_within, keyed, ms, race, take_key};

/// One word, a state on the heap, and two words of which the second binds.
const QUOTAS: [&str; 3] = ["2/s", "2/s log and 900/h log", "9/s and 2/s fixed"];

/// A table under `2/s` whose keys `0..count` have each taken a token.
pub fn holding(count: u8) -> (Arc<Table>, MockClock) {
    let (table, clock) = keyed("2/s");
    (0..count).for_each(|key| assert_eq!(take_key(key)(&table), 1));
    (table, clock)
}

/// Guard: `run_unknown` looks for the key again under the lock.
#[test]
fn racing_first_calls_share_one_bucket() {
    for quota in QUOTAS {
        check_within(2, move || {
            let (table, _) = keyed(quota);
            assert_eq!(race(&table, take_key(0), take_key(0)), (1, 1));
            assert_eq!((table.available(&0), table.len()), (0, 1));
        });
    }
}

/// Guard: `Writer::place` publishes a tag last, and with a release.
#[test]
fn a_reader_sees_a_new_entry_whole() {
    check_within(3, || {
        // Three keys leave room for a fourth, which is then added with no rebuild.
        let (table, _) = holding(3);
        let (granted, seen) = race(&table, take_key(3), |table| table.available(&3));
        assert!(granted == 1 && (1..=2).contains(&seen));
    });
}

/// Guard: `Slot::vacate` leaves its mark only on the word that it has moved.
#[test]
fn a_rebuild_racing_a_decision_loses_no_debit() {
    for quota in QUOTAS {
        for batched in [false, true] {
            check_within(2, move || {
                let (table, _) = keyed(quota);
                take_key(0)(&table);
                let decide = move |table: &Table| match batched {
                    true => table.try_acquire_batch([(&0, 1)])[0].is_ok().into(),
                    false => take_key(0)(table),
                };
                assert_eq!(race(&table, take_key(1), decide), (1, 1));
                assert_eq!((table.available(&0), table.available(&1)), (0, 1));
            });
        }
    }
}

/// Guard: `Table::current` refuses a shard that was replaced while its lock was waited for.
#[test]
fn a_new_key_racing_a_split_is_not_left_in_the_old_shard() {
    check_within(2, || {
        let (table, _) = holding(4);
        assert_eq!(race(&table, take_key(4), take_key(5)), (1, 1));
        assert!((0..6).all(|key| table.available(&key) == 1) && table.len() == 6);
    });
}

/// Guard: a moved mark names the half that its key went to.
#[test]
fn a_split_racing_a_decision_loses_no_debit() {
    for key in 0..4 {
        check_within(2, move || {
            let (table, _) = holding(4);
            assert_eq!(race(&table, take_key(4), take_key(key)), (1, 1));
            assert!((0..5).all(|other| table.available(&other) == u64::from(other != key)));
        });
    }
}

/// Guard: `Table::current` refuses a shard that was replaced, and a join links both of its halves.
#[test]
fn a_new_key_racing_a_join_is_kept() {
    for key in 0..4 {
        check_within(2, move || {
            let (table, clock) = holding(5);
            clock.advance(ms(1_000));
            assert_eq!(race(&table, Table::sweep, take_key(key)).1, 1);
            assert_eq!((table.available(&key), table.len()), (1, 1));
        });
    }
}

/// Guard: `Slot::vacate` marks a word only if it is still the one that was found idle.
#[test]
fn an_eviction_racing_a_decision_loses_no_debit() {
    for quota in QUOTAS {
        check_within(2, move || {
            let (table, clock) = keyed(quota);
            take_key(0)(&table);
            clock.advance(ms(3_600_000));
            assert_eq!(race(&table, Table::sweep, take_key(0)).1, 1);
            assert_eq!((table.available(&0), table.len()), (1, 1));
        });
    }
}

/// Guard: `run_new` creates no key before its shard's last eviction. Reading the clock under the
/// lock does as much, unless the clock steps back.
#[test]
fn a_stalled_thread_cannot_revive_an_evicted_key_with_a_backdated_bucket() {
    for steps_back in [false, true] {
        check_within(2, move || {
            let (table, clock) = keyed("1/s");
            take_key(0)(&table);
            clock.set(ms(500));
            let its_clock = clock.clone();
            let (stalled, ()) = race(&table, take_key(0), move |table| {
                its_clock.set(ms(1_000));
                table.sweep();
                if steps_back {
                    its_clock.set(ms(500));
                }
            });
            clock.set(ms(1_500));
            assert_eq!(stalled + take_key(0)(&table), 1);
        });
    }
}

/// Guard: `Account::advance` keeps the latest time, since looking expires a log's entries. Reading
/// the clock with the slot held does as much, unless the clock steps back.
#[test]
fn a_sweep_does_not_let_a_stalled_call_into_a_log_with_its_old_date() {
    check_within(2, || {
        let (table, clock) = keyed("2/s log and 900/h log");
        take_key(0)(&table);
        clock.set(ms(900));
        take_key(0)(&table);
        let its_clock = clock.clone();
        let (stalled, ()) = race(&table, take_key(0), move |table| {
            its_clock.set(ms(1_000));
            table.sweep();
            its_clock.set(ms(900));
        });
        // A grant to the stalled call cannot be older than 1 s, so it still counts.
        clock.set(ms(1_950));
        assert_eq!(stalled + table.available(&0), 2);
    });
}

/// Guard: a batch doubts a denial if the word has changed since it read the clock.
#[test]
fn a_batch_is_not_denied_what_is_due() {
    check(|| {
        let (table, clock) = keyed("1/s burst 3");
        take_key(0)(&table);
        let batch = |table: &Table| table.try_acquire_batch([(&0, 1)])[0].is_ok();
        let later = move |table: &Table| {
            clock.advance(ms(10_000));
            take_key(0)(table)
        };
        assert_eq!(race(&table, batch, later), (true, 1));
    });
}

/// Guard: `each_shard` goes by hashes, and never by shards, which a split replaces.
#[test]
fn a_visit_racing_a_split_meets_each_key_once() {
    check_within(2, || {
        let (table, _) = holding(4);
        let visit = |table: &Table| {
            let mut keys = Vec::new();
            table.for_each(|&key, _| keys.extend((key < 4).then_some(key)));
            keys.sort_unstable();
            keys
        };
        assert_eq!(race(&table, visit, take_key(4)), (vec![0, 1, 2, 3], 1));
    });
}

/// Guard: `Table::convert` says that a key keeps a count before it leaves the moved mark.
#[test]
fn a_reset_racing_a_cut_leaves_no_count_behind() {
    for is_own in [false, true] {
        check_within(1, move || {
            let set = move |table: &Table, quota: &str| match is_own {
                true => table.set_key_quota(&0, quota.parse().unwrap()).unwrap(),
                false => table.set_quota(quota.parse().unwrap()).unwrap(),
            };
            let (table, _) = keyed("100/h");
            table.try_acquire(&0, 70).unwrap();
            race(&table, |it| it.reset(&0), move |it| set(it, "60/h"));
            set(&table, "100/h");
            assert_eq!(table.available(&0), 100);
        });
    }
}

/// `take` stalls while another caller drains its key's log, which a period later forgets that.
fn is_not_backdated(take: fn(&Table, u8) -> bool) {
    check_with_pauses(&[1], move || {
        let (table, clock) = keyed("2/s log");
        take_key(0)(&table);
        clock.advance(ms(10_000));
        // loom does not see this one, so it orders nothing.
        let has_forgotten = Arc::new(AtomicBool::new(false));
        let seen = has_forgotten.clone();
        let stalled = move |table: &Table| take(table, 0) && seen.load(Relaxed);
        let (is_last, was_drained) = race(&table, stalled, move |table| {
            let was_drained = table.try_acquire(&0, 2).is_ok();
            clock.advance(ms(1_001));
            table.block(&0, ms(1)).unwrap();
            // On the heap, a look drops the entries that have expired.
            let _ = table.standing(&0);
            table.unblock(&0);
            has_forgotten.store(true, Relaxed);
            was_drained
        });
        assert!(!(is_last && was_drained) || table.available(&0) == 1);
    });
}

/// Guard: `Try::on_words` does not use the time of a lost try again.
#[test]
fn a_take_that_stalls_for_a_whole_period_is_not_backdated() {
    is_not_backdated(|table, key| table.try_acquire(&key, 1).is_ok());
}

/// Guard: nor does it use a time that calls share.
#[test]
fn a_batch_that_stalls_for_a_whole_period_is_not_backdated() {
    is_not_backdated(|table, key| table.try_acquire_batch([(&key, 1)])[0].is_ok());
}
