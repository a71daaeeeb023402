//! The keyed table: first calls, rebuilds, eviction and overflow.

use penstock_loom::KeyedLimiter;

use crate::{check, check_within, keyed, ms, race, spawn};

type Table = KeyedLimiter<u8>;

/// A packed word, a spilled state, and two words of which the second binds.
const QUOTAS: [&str; 3] = ["2/s", "2/s log", "9/s and 2/s fixed"];

fn take(table: &Table) -> u64 {
    table.try_acquire(&0, 1).is_ok().into()
}

fn take_another(table: &Table) -> u64 {
    table.try_acquire(&1, 1).is_ok().into()
}

/// Guard: `update_locked` looks for the key again under the lock.
#[test]
fn racing_first_calls_share_one_bucket() {
    for quota in QUOTAS {
        check(move || {
            let (table, _) = keyed(quota, 9);
            assert_eq!(race(&table, take, take), (1, 1));
            assert_eq!((table.available(&0), table.len()), (0, 1));
        });
    }
}

/// Guard: `insert_shared` publishes a slot's tag with a release.
#[test]
fn a_reader_sees_a_new_slot_whole() {
    check(|| {
        let (table, _) = keyed("2/s", 9);
        // Three keys leave room for a fourth, which is then added with no rebuild.
        (1..=3).for_each(|key| table.charge(&key, 1).unwrap());
        let (granted, seen) = race(&table, take, |table| table.available(&0));
        assert!(granted == 1 && (1..=2).contains(&seen));
    });
}

/// Guard: a rebuild takes each word with `Cell::take`, which leaves the moved mark.
#[test]
fn a_rebuild_racing_a_decision_loses_no_debit() {
    for quota in QUOTAS {
        for batched in [false, true] {
            check(move || {
                let (table, _) = keyed(quota, 9);
                take(&table);
                let decide = move |table: &Table| match batched {
                    true => table.try_acquire_batch([(&0, 1)])[0].is_ok().into(),
                    false => take(table),
                };
                assert_eq!(race(&table, take_another, decide), (1, 1));
                assert_eq!((table.available(&0), table.available(&1)), (0, 1));
            });
        }
    }
}

/// Guard: `Cell::take_idle` marks a word only if it is still the one found full.
#[test]
fn an_eviction_racing_a_decision_loses_no_debit() {
    for quota in QUOTAS {
        check_within(4, move || {
            let (table, clock) = keyed(quota, 9);
            take(&table);
            clock.advance(ms(1_000));
            assert_eq!(race(&table, Table::sweep, take).1, 1);
            assert_eq!((table.available(&0), table.len()), (1, 1));
        });
    }
}

/// Guard: `creation_time` is never before the last eviction. Reading the clock under the lock
/// does as much, unless the clock steps back.
#[test]
fn a_stalled_thread_cannot_revive_an_evicted_key_with_a_backdated_bucket() {
    for steps_back in [false, true] {
        check(move || {
            let (table, clock) = keyed("1/s", 9);
            take(&table);
            clock.set(ms(500));
            let its_clock = clock.clone();
            let (stalled, ()) = race(&table, take, move |table| {
                its_clock.set(ms(1_000));
                table.sweep();
                if steps_back {
                    its_clock.set(ms(500));
                }
            });
            clock.set(ms(1_500));
            assert_eq!(stalled + take(&table), 1);
        });
    }
}

/// Guard: `first_books` starts a key from a copy of its overflow bucket.
#[test]
fn the_move_from_overflow_to_a_slot_loses_no_debit() {
    check_within(3, || {
        let (table, _) = keyed("2/s", 1);
        take_another(&table);
        take(&table);
        let racers = [spawn(&table, take), spawn(&table, take)];
        table.reset(&1);
        table.sweep();
        let granted: u64 = racers.map(|racer| racer.join().unwrap()).iter().sum();
        assert_eq!((granted, table.available(&0)), (1, 0));
    });
}

/// Guard: `seat` claims a place only below the cap.
#[test]
fn racing_newcomers_keep_the_cap() {
    check(|| {
        let (table, _) = keyed("2/s", 1);
        assert_eq!(race(&table, take, take_another), (1, 1));
        assert_eq!((table.len(), table.stats().overflow_calls), (1, 1));
    });
}

/// Guard: `Word::is_idle` records its time in the spill, since looking expires a log's entries.
#[test]
fn a_sweep_does_not_let_a_stalled_call_into_a_log_with_its_old_date() {
    check_within(3, || {
        let (table, clock) = keyed("2/s log", 9);
        take(&table);
        clock.set(ms(900));
        take(&table);
        let its_clock = clock.clone();
        let (stalled, ()) = race(&table, take, move |table| {
            its_clock.set(ms(1_000));
            table.sweep();
        });
        // A grant to the stalled call cannot be older than 1 s, so it still counts.
        clock.set(ms(1_950));
        assert_eq!(stalled + table.available(&0), 2);
    });
}

/// Guard: `take_pair` grants only if the words that it read still stand.
#[test]
fn the_last_token_of_two_words_has_one_winner() {
    for quota in ["2/s and 9/h", "9/s and 2/h"] {
        check(move || {
            let (table, _) = keyed(quota, 9);
            take(&table);
            let (first, second) = race(&table, take, take);
            assert_eq!((first + second, table.available(&0)), (1, 0));
        });
    }
}

/// Guard: `take_pair` compares the second word too. The refund here leaves the first as it is.
#[test]
fn a_change_to_the_second_word_alone_is_not_overwritten() {
    check(|| {
        let (table, clock) = keyed("5/s and 3/day fixed", 9);
        table.try_acquire(&0, 2).unwrap();
        clock.advance(ms(10_000));
        table.refund(&0, 0);
        assert_eq!(race(&table, take, |table| table.refund(&0, 1)).0, 1);
        assert_eq!(table.available(&0), 1);
    });
}

/// Guard: `Cell::put` releases the second word, so the clock read after it is no older.
#[test]
fn two_words_read_apart_deny_nothing_that_is_due() {
    check(|| {
        let (table, clock) = keyed("9/s and 1/s burst 3", 9);
        take(&table);
        let later = move |table: &Table| {
            clock.advance(ms(10_000));
            take(table)
        };
        assert_eq!(race(&table, take, later), (1, 1));
    });
}
