//! A new key in the place of one whose bucket is full.

use std::sync::{Arc, Mutex};

use penstock_loom::{Key, KeyedLimiter, MockClock, Quota};

use crate::{Table, capped, check_with_pauses, check_within, explore, ms, race, take_key};

/// A table of three or four keys, which is large enough to reuse entries. Each has taken `cost`.
pub fn large<K: Key, const N: usize>(
    quota: &str,
    keys: [K; N],
    cost: u64,
) -> (Arc<KeyedLimiter<K>>, MockClock) {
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

/// The keys of a table in the order of its entries, once `keys` are idle and `new` has come.
fn held<K: Key + Copy, const N: usize>(keys: [K; N], new: Option<K>) -> Vec<K> {
    let found = Arc::new(Mutex::new(Vec::new()));
    let result = found.clone();
    loom::model(move || {
        let ((table, clock), mut held) = (large("2/s", keys, 1), Vec::new());
        clock.advance(ms(10_000));
        if let Some(new) = new {
            table.try_acquire(&new, 1).unwrap();
        }
        table.for_each(|&key, _| held.push(key));
        *found.lock().unwrap() = held;
    });
    result.lock().unwrap().clone()
}

/// Which of `keys` gives its place to `new`, if any does.
fn victim<K: Key + Copy>(keys: [K; 3], new: K) -> Option<K> {
    let held = held(keys, Some(new));
    keys.into_iter().find(|key| !held.contains(key))
}

/// One of the keys 0 to 2, and a new key that takes its place.
pub fn pair() -> (u8, u8) {
    let mut pairs = (3..).filter_map(|new| Some((victim([0, 1, 2], new)?, new)));
    pairs.next().unwrap()
}

/// The new keys whose home is the chunk of `old`, which is one of the keys 0 to 2.
pub fn successors(old: u8) -> impl Iterator<Item = u8> {
    (3..).filter(move |&new| victim([0, 1, 2], new) == Some(old))
}

/// Guards: `Sighting::of` loads the word before the key, and a reuse holds the slot before it writes
/// the key.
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

/// Four keys and a new one. The last of the four finds its home chunk full, and lies just behind the
/// first, whose place the new key takes. It has one word of each of those two.
fn behind_a_victim() -> ([u128; 4], u128) {
    // Keys that take the place of the same one of these have the same home chunk.
    let marks = [1u128, 2, 3];
    let is_at = |key, mark| victim(marks, key) == Some(mark);
    let highs = |mark| (1..99).map(|n| n << 64).filter(move |&k| is_at(k, mark));
    let keys_for = |(home, next)| {
        let mut fillers = highs(home);
        let (first, second) = (fillers.next()?, fillers.next()?);
        highs(next).take(8).find_map(|old| {
            let mut pairs = (1..99).map(|low| (old | low, 99 << 64 | low));
            let (last, new) = pairs.find(|&(last, new)| is_at(last, home) && is_at(new, next))?;
            let keys = [old, first, second, last];
            let is_behind = held(keys, None).windows(2).any(|it| it == [old, last]);
            is_behind.then_some((keys, new))
        })
    };
    let chunks = marks.into_iter().flat_map(|a| marks.map(|b| (a, b)));
    chunks.filter(|(a, b)| a != b).find_map(keys_for).unwrap()
}

/// Guard: `Sighting::of` asks whether a key of several words was read whole.
#[test]
fn half_of_each_of_two_keys_is_not_a_third() {
    let (keys @ [.., drained], new) = behind_a_victim();
    check_within(2, move || {
        let (table, clock) = large("2/s", keys, 1);
        clock.advance(ms(10_000));
        table.charge(&drained, 2).unwrap();
        let look = move |table: &KeyedLimiter<u128>| table.available(&drained);
        let seen = race(&table, look, move |table| table.charge(&new, 1).unwrap()).0;
        assert_eq!(seen, 0);
    });
}

/// Guard: `Locked::find` looks on after an entry that turns out to be another key's.
#[test]
fn a_key_behind_one_that_is_half_written_is_found() {
    let (keys @ [.., drained], new) = behind_a_victim();
    // The look has to stop anywhere on its way to the lock, and the reuse at one exact step.
    check_with_pauses(&[5, 1], move || {
        let (table, clock) = large("2/s", keys, 1);
        clock.advance(ms(10_000));
        table.charge(&drained, 2).unwrap();
        let look = move |table: &KeyedLimiter<u128>| {
            let plan = "2/h".parse().unwrap();
            table.with_quota(&plan).available(&drained)
        };
        let seen = race(&table, look, move |table| table.charge(&new, 1).unwrap()).0;
        assert_eq!(seen, 0);
    });
}

/// A table whose cap has dropped the key `dropped`. That has 3 of 9 tokens now, and the key 0 is full.
fn with_floor(dropped: u8) -> (Arc<Table>, MockClock) {
    let (table, clock) = capped::<u8>("9/s block 1ms", 4);
    for (key, cost) in [(0, 1), (dropped, 7), (1, 9), (2, 9)] {
        table.try_acquire(&key, cost).unwrap();
    }
    table.block(&99, ms(1)).unwrap();
    clock.advance(ms(200));
    assert_eq!(table.stats().displaced, 1);
    (table, clock)
}

/// Guard: `publish_reuse` allows no reuse under a floor, from which a new key has to start.
#[test]
fn a_key_that_was_dropped_at_the_cap_takes_no_full_keys_place() {
    for dropped in 3..20 {
        explore(Some(0), move || {
            let (table, _) = with_floor(dropped);
            assert_eq!(table.try_acquire(&dropped, 1).unwrap().remaining(), 2);
        });
    }
}

/// Guard: `Locked::settle_floor` allows no reuse at a time from before the floor ran out.
#[test]
fn a_key_that_stalls_until_the_floor_runs_out_gets_no_backdated_bucket() {
    // Some of these have their home in the chunk of the key 0, which is not that of the key 2.
    for dropped in [6, 7, 9, 10, 12] {
        check_with_pauses(&[1], move || {
            let (table, clock) = with_floor(dropped);
            let take = move |table: &Table| table.try_acquire(&dropped, 9).map_or(0, |_| 9);
            // A denial that may start a block looks at the floor.
            let end_floor = move |table: &Table| {
                clock.advance(ms(600));
                table.try_acquire(&2, 9).unwrap_err();
            };
            assert!(race(&table, take, end_floor).0 + table.available(&dropped) <= 9);
        });
    }
}

/// Guard: `Try::on_words` asks whether what it has read is current. Both logs start with the word 0.
#[test]
fn a_key_is_not_denied_for_the_log_that_took_its_place() {
    let (old, new) = pair();
    check_within(1, move || {
        let take = |key| move |table: &Table| table.try_acquire(&key, 2).is_ok();
        assert_eq!(race(&idle("3/s log"), take(old), take(new)), (true, true));
    });
}

/// Guard: `Try::on_words` asks again whether the entry is current, once it holds the slot. Two keys'
/// logs can have the same words.
#[test]
fn a_decision_does_not_land_on_a_log_that_took_its_place_and_was_refunded() {
    let (old, new) = pair();
    check_within(1, move || {
        let table = idle("2/s log");
        let undone = move |table: &Table| {
            assert_eq!(take_key(new)(table), 1);
            table.refund(&new, 1);
        };
        assert_eq!(race(&table, take_key(old), undone).0, 1);
        assert_eq!([old, new].map(|key| table.available(&key)), [1, 2]);
    });
}
