//! A table at its cap, where new keys displace others and start from the floor.

use crate::{Table, capped, check_within, ms, race, take_key};

/// Guard: `Counts::reserve` claims a place only below the cap.
#[test]
fn racing_newcomers_keep_the_cap() {
    check_within(2, || {
        let (table, _) = capped("2/s", 1);
        assert_eq!(race(&table, take_key(0), take_key(1)), (1, 1));
        assert_eq!((table.len(), table.stats().overflow_calls), (1, 1));
    });
}

/// Guards: `displace` lowers the floor to each key that it drops, and `Slot::vacate` looks again if
/// a decision has come in between.
#[test]
fn a_key_that_is_displaced_as_it_decides_keeps_its_debit() {
    for quota in ["3/s", "3/s log and 900/h log", "9/s and 3/s fixed"] {
        check_within(1, move || {
            let (table, _) = capped(quota, 1);
            take_key(0)(&table);
            assert_eq!(race(&table, take_key(0), take_key(1)), (1, 1));
            assert!(table.available(&0) <= 1 && table.len() == 1);
        });
    }
}

/// Guard: a rebuild carries the floor over to the new shard.
#[test]
fn the_floor_outlasts_a_change_of_quota() {
    check_within(1, || {
        let (table, _) = capped("3/s", 1);
        table.try_acquire(&0, 2).unwrap();
        let raise = |table: &Table| table.set_quota("4/s".parse().unwrap()).unwrap();
        assert_eq!(race(&table, raise, take_key(1)).1, 1);
        assert_eq!(table.available(&0), 2);
    });
}

/// Guard: `displace_some` lifts the cap only if the table is still at it, after finding no key.
#[test]
fn a_sweep_racing_a_newcomer_does_not_lift_the_cap() {
    check_within(1, || {
        // Three keys leave room for a fourth, so the cap is met before any rebuild drops them.
        let (table, clock) = capped("2/s", 3);
        (0..3).for_each(|key| _ = take_key(key)(&table));
        clock.advance(ms(1_000));
        assert_eq!(race(&table, Table::sweep, take_key(3)).1, 1);
        (4..7).for_each(|key| _ = take_key(key)(&table));
        assert!(table.len() <= 3);
    });
}
