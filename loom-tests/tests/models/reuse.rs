//! A new key in the place of one whose bucket is full.

use std::sync::{Arc, Mutex};

use penstock_loom::{Key, KeyedLimiter, MockClock, Quota};

use crate::{Table, capped, check_within, explore, ms, race, take_key};

/// A table of three keys, which is large enough to reuse entries. Each has taken `cost`.
fn large<K: Key>(quota: &str, keys: [K; 3], cost: u64) -> (Arc<KeyedLimiter<K>>, MockClock) {
    let (table, clock) = capped(quota, 99);
    keys.iter().for_each(|key| table.charge(key, cost).unwrap());
    (table, clock)
}

/// A table of the keys 0 to 2, whose buckets have long been full.
pub fn idle(quota: &str) -> Arc<Table> {
    let (table, clock) = large(quota, [0, 1, 2], 1);
    clock.advance(ms(10_000));
    table
}

/// Which of `keys` gives its place to `new`, if any does.
fn victim<K: Key + Copy>(keys: [K; 3], new: K) -> Option<K> {
    let found = Arc::new(Mutex::new(None));
    let result = found.clone();
    loom::model(move || {
        let ((table, clock), mut gone) = (large("2/s", keys, 1), keys.to_vec());
        clock.advance(ms(10_000));
        table.try_acquire(&new, 1).unwrap();
        table.for_each(|key, _| gone.retain(|other| other != key));
        *found.lock().unwrap() = gone.pop();
    });
    *result.lock().unwrap()
}

/// One of the keys 0 to 2, and a new key that takes its place.
pub fn pair() -> (u8, u8) {
    let mut pairs = (3..).filter_map(|new| Some((victim([0, 1, 2], new)?, new)));
    pairs.next().unwrap()
}

/// Guards: `Sighting::of` loads the word before the key; `try_words` asks whether what it has read
/// is current; and a reuse holds the slot before it writes the key.
#[test]
fn a_decision_does_not_land_on_the_key_that_took_its_place() {
    let (old, new) = pair();
    for quota in ["2/s", "2/s sliding", "2/s log", "9/s and 2/s fixed"] {
        check_within(2, move || {
            let table = idle(quota);
            assert_eq!(race(&table, take_key(old), take_key(new)), (1, 1));
            assert_eq!([old, new].map(|key| table.available(&key)), [1, 1]);
        });
    }
}

/// Guards: `Stamp::try_lock` fails if the chunk has changed since the lookup, and a writer locks
/// the home chunk before it looks.
#[test]
fn racing_first_calls_take_one_place() {
    let (_, new) = pair();
    // A block goes under the shard's lock.
    for blocks in [false, true] {
        check_within(2, move || {
            let table = idle("2/s");
            let other = move |table: &Table| match blocks {
                true => table.block(&new, ms(1)).map(|()| 0).unwrap(),
                false => take_key(new)(table),
            };
            let (first, second) = race(&table, take_key(new), other);
            let mut held = Vec::new();
            table.for_each(|&key, standing| held.extend((key == new).then(|| standing.clone())));
            assert_eq!(held.len(), 1);
            assert_eq!(
                held[0].iter().next().unwrap().remaining(),
                2 - first - second
            );
        });
    }
}

/// Guard: `Entry::fix_if_it_has` compares the key again, once a reuse that has begun has ended.
#[test]
fn a_block_does_not_land_on_the_key_that_took_its_place() {
    let (old, new) = pair();
    check_within(2, move || {
        let table = idle("2/s");
        let block = move |table: &Table| table.block(&old, ms(1)).unwrap();
        assert_eq!(race(&table, block, take_key(new)).1, 1);
        assert_eq!([old, new].map(|key| table.available(&key)), [0, 1]);
    });
}

/// Guard: an operation that can raise a balance fixes its entry. The new key's word would otherwise
/// be the one that the old key had before its refund.
#[test]
fn a_refunded_key_keeps_its_place() {
    let (old, new) = pair();
    check_within(1, move || {
        let (table, clock) = large("2/s fixed", [0, 1, 2], 3);
        let (stalled, ()) = race(&table, take_key(old), move |table| {
            table.refund(&old, 3);
            clock.advance(ms(1_001));
            assert_eq!(take_key(new)(table), 1);
        });
        assert!(table.available(&new) == 1 && table.available(&old) >= 2 - stalled);
    });
}

/// Guard: `TokenBucket::is_past` wants more than a bucket that is just full. The new key's word after
/// its refund would otherwise be the old key's last.
#[test]
fn a_bucket_that_is_just_full_keeps_its_place() {
    let (old, new) = pair();
    check_within(1, move || {
        let (table, clock) = large("2/s fixed", [0, 1, 2], 2);
        race(&table, take_key(old), move |table| {
            clock.advance(ms(1_001));
            assert_eq!(take_key(new)(table), 1);
            table.refund(&new, 1);
        });
        assert_eq!(table.available(&new), 2);
    });
}

/// Guard: `Writer::entries` locks every chunk, so that no key changes while a rebuild copies it.
#[test]
fn a_rebuild_racing_a_reuse_loses_no_key() {
    let (old, new) = pair();
    check_within(2, move || {
        let table = idle("2/s");
        // An own quota needs a wider entry, and a small table that grows keeps its full buckets.
        let rebuild = |table: &Table| table.set_key_quota(&99, Quota::per_second(5)).unwrap();
        assert_eq!(race(&table, rebuild, take_key(new)).1, 1);
        assert_eq!([old, new].map(|key| table.available(&key)), [2, 1]);
    });
}

/// Guard: `Sighting::of` asks whether a key of several words was read whole.
#[test]
fn half_of_each_of_two_keys_is_not_a_third() {
    // The key that is drained has the low word of the new key, and the high word of the old one.
    let keys = |number: u128| ([1 << 64, 1 << 64 | number, 7 << 64], 2 << 64 | number);
    let shares_a_chunk = |&number: &u128| {
        let ([old, drained, other], new) = keys(number);
        [drained, new]
            .into_iter()
            .all(|key| victim([old, 8 << 64, other], key) == Some(old))
    };
    for number in (1..).filter(shares_a_chunk).take(4) {
        let (held, new) = keys(number);
        explore(Some(2), move || {
            let (table, clock) = large("2/s", held, 1);
            clock.advance(ms(10_000));
            table.try_acquire(&held[1], 2).unwrap();
            let look = move |table: &KeyedLimiter<u128>| table.available(&held[1]);
            assert_eq!(
                race(&table, look, move |table| table
                    .try_acquire(&new, 1)
                    .is_ok()),
                (0, true)
            );
        });
    }
}

/// Guard: `publish_reuse` allows no reuse under a floor, from which a new key has to start.
#[test]
fn a_key_that_was_dropped_at_the_cap_takes_no_full_keys_place() {
    for dropped in 3..20 {
        loom::model(move || {
            let (table, clock) = capped::<u8>("9/s", 4);
            for (key, cost) in [(0, 1), (dropped, 7), (1, 9), (2, 9)] {
                table.try_acquire(&key, cost).unwrap();
            }
            table.block(&99, ms(1)).unwrap();
            clock.advance(ms(200));
            assert_eq!(table.stats().displaced, 1);
            assert_eq!(table.try_acquire(&dropped, 1).unwrap().remaining(), 2);
        });
    }
}
