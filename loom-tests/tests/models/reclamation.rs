//! Freeing replaced shards. A model fails if any read of one is not ordered before its freeing.

use penstock_loom::Quota;

use crate::table::holding;
use crate::{Table, check_with_pauses, check_within, race, spawn, take_key};

/// Rebuilds every shard, and then frees what it can.
fn rebuild(table: &Table) {
    table.set_quota(Quota::per_second(2)).unwrap();
}

/// Guards: the fences in `pin_by_search` and `heavy_fence`; the release in `Guard::drop`; and
/// `free_unseen` keeps what was retired in an epoch that a reader is still in.
#[test]
fn a_shard_is_not_freed_under_a_reader() {
    check_within(3, || {
        let (table, _) = holding(1);
        assert_eq!(race(&table, rebuild, take_key(0)).1, 1);
    });
}

/// Guard: `announce` stores its epoch with a release, for the reads under the guard before.
#[test]
fn a_reader_that_comes_back_holds_only_the_new_shard() {
    check_within(2, || {
        let (table, _) = holding(1);
        let twice = |table: &Table| [(); 2].map(|()| table.available(&0));
        assert_eq!(race(&table, rebuild, twice).1, [1, 1]);
    });
}

/// A batch holds one guard while its new keys take another, rebuild the shard and collect. It
/// then goes on to the entries that it found before.
fn a_rebuild_races_a_batch() {
    let (table, _) = holding(1);
    let batch = |table: &Table| table.try_acquire_batch([(&1, 1), (&2, 1), (&0, 1)]);
    assert!(race(&table, rebuild, batch).1.iter().all(Result::is_ok));
}

/// Guard: `pin_by_search` gives an inner guard a record of its own.
#[test]
fn an_inner_guard_does_not_end_the_outer_ones_hold() {
    check_within(1, a_rebuild_races_a_batch);
}

/// Guard: `free_unseen` takes the list before it looks at the readers.
#[test]
fn a_collector_does_not_free_what_was_retired_after_it_looked() {
    // The collector has to stop at one exact step, and the batch anywhere in a stretch of many.
    check_with_pauses(&[1, 12], a_rebuild_races_a_batch);
}

/// Guard: `free_unseen` puts back what a reader may still see.
#[test]
fn two_collectors_free_nothing_under_a_reader() {
    check_within(1, || {
        let (table, _) = holding(1);
        let reader = spawn(&table, |table| table.available(&0));
        race(&table, rebuild, rebuild);
        assert_eq!(reader.join().unwrap(), 1);
    });
}
