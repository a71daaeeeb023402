//! Freeing replaced shards. A model fails if any read of one is not ordered before its freeing.

use penstock_loom::Quota;

use crate::table::holding;
use crate::{Table, check_within, race, spawn, take_key};

/// Rebuilds every shard, and then frees what it can.
fn rebuild(table: &Table) {
    table.set_quota(Quota::per_second(2)).unwrap();
}

/// Guards: the fences in `pin_fenced` and `heavy_fence`; the release in `Guard::drop`; and
/// `free_unseen` keeps what was retired in an epoch that a reader is still in.
#[test]
fn a_shard_is_not_freed_under_a_reader() {
    check_within(3, || {
        let (table, _) = holding(1);
        assert_eq!(race(&table, rebuild, take_key(0)).1, 1);
    });
}

/// Guard: `announce` acquires the epoch, so a reader in a later one sees the new shard. And it
/// releases the epoch, for the reads under the guard before.
#[test]
fn a_reader_that_comes_back_holds_only_the_new_shard() {
    check_within(2, || {
        let (table, _) = holding(1);
        let twice = |table: &Table| [(); 2].map(|()| table.available(&0));
        assert_eq!(race(&table, rebuild, twice).1, [1, 1]);
    });
}

/// A batch holds one guard while its new key takes another, rebuilds the shard and collects. It
/// then goes on to the entries that it found before.
///
/// Guards: `announce` keeps the epoch of a thread's first guard; and `free_unseen` takes the list
/// before it looks at the readers, or it would free what the other thread retired after that look.
#[test]
fn an_inner_guard_does_not_end_the_outer_ones_hold() {
    check_within(2, || {
        let (table, _) = holding(1);
        let batch = |table: &Table| table.try_acquire_batch([(&1, 1), (&0, 1)]);
        assert!(race(&table, rebuild, batch).1.iter().all(Result::is_ok));
    });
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
