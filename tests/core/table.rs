//! Keys, batches, and memory that looks after itself.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use fastrand::Rng;
use penstock::{Key, KeyedLimiter, Limiter, Quota};

use crate::{KINDS, keyed, kinds_and_a_pair, ms, quota};

fn each_has_its_own_bucket<K: Key>(keys: impl Iterator<Item = K>) {
    let ((limiter, _), keys) = (keyed::<K>("2/s"), Vec::from_iter(keys));
    for passes in [true, true, false] {
        assert!(
            keys.iter()
                .all(|key| limiter.try_acquire(key, 1).is_ok() == passes)
        );
    }
    assert_eq!(limiter.len(), keys.len());
}

#[test]
fn every_type_of_key_keeps_its_buckets_through_growth() {
    each_has_its_own_bucket(0..50_000u64);
    each_has_its_own_bucket((0..2_000).map(|n| IpAddr::from(Ipv6Addr::from(n << 64))));
    each_has_its_own_bucket((0..2_000).map(|n| (n % 7, n.to_string())));
    each_has_its_own_bucket((0..300).map(|len| "\0".repeat(len)));
    each_has_its_own_bucket((0..300).map(|len| vec![0xFFu8; len]));
    each_has_its_own_bucket([()].into_iter());
}

#[test]
fn text_keys_that_differ_in_any_one_byte_are_apart() {
    let differing =
        |len, at, byte| Vec::from_iter((0..len).map(|n| if n == at { byte } else { 0u8 }));
    let of_length =
        |len| (0..len).flat_map(move |at| (1..=60).map(move |byte| differing(len, at, byte)));
    each_has_its_own_bucket(
        [1, 7, 8, 15, 16, 17, 32, 33, 39, 40, 41]
            .into_iter()
            .flat_map(of_length),
    );
}

#[test]
fn a_hash_is_never_an_identity() {
    #[derive(Clone, PartialEq, Eq)]
    struct Colliding(u32);
    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    each_has_its_own_bucket((0..500).map(Colliding));
}

#[test]
fn a_borrowed_key_finds_the_owned_one() {
    for name in ["", "alice", &"long".repeat(20)] {
        let (strings, _) = keyed::<String>("2/s");
        strings.try_acquire(&name.to_owned(), 1).unwrap();
        assert_eq!(strings.available(name), 1);
        let (bytes, _) = keyed::<Vec<u8>>("2/s");
        bytes.try_acquire(&name.as_bytes().to_vec(), 1).unwrap();
        assert_eq!(bytes.available(name.as_bytes()), 1);
        let (shared, _) = keyed::<Arc<str>>("2/s");
        shared.try_acquire(name, 1).unwrap();
        assert_eq!(shared.available(&Arc::<str>::from(name)), 1);
    }
}

#[test]
fn a_call_that_takes_nothing_adds_no_key() {
    let (limiter, _) = keyed::<u8>("2/s");
    assert_eq!(limiter.available(&0), 2);
    assert!(limiter.try_acquire(&1, 0).is_ok() && limiter.try_acquire(&2, 3).is_err());
    limiter.refund(&3, 1);
    limiter.reset(&4);
    assert!(limiter.is_empty());
}

#[test]
fn a_batch_gives_the_results_of_the_same_calls_in_order() {
    for kind in KINDS.into_iter().chain(["and 9/min"]) {
        let text = format!("5/s {kind}");
        let ((batched, clock), (single, its_clock)) = (keyed::<u32>(&text), keyed::<u32>(&text));
        let mut rng = Rng::with_seed(3);
        for size in [0, 1, 63, 64, 65, 128, 3_000, 500, 500, 500] {
            let mut call = |_| (rng.u32(..=size / 3), rng.u64(..7));
            let calls: Vec<_> = (0..size).map(&mut call).collect();
            let borrowed = calls.iter().map(|(key, cost)| (key, *cost));
            let expected: Vec<_> = borrowed
                .clone()
                .map(|(key, cost)| single.try_acquire(key, cost))
                .collect();
            assert_eq!(batched.try_acquire_batch(borrowed), expected, "{text}");
            let pause = ms(rng.u64(..2_500));
            clock.advance(pause);
            its_clock.advance(pause);
        }
    }
}

#[test]
fn eviction_changes_no_decision() {
    for kind in KINDS.into_iter().chain(["and 4/10s log"]) {
        let text = format!("3/s {kind}");
        let (table, clock) = keyed::<usize>(&text);
        let build = |_| {
            Limiter::builder(quota(&text))
                .clock(clock.clone())
                .build()
                .unwrap()
        };
        let (lone, mut rng): (Vec<_>, _) = ((0..300).map(build).collect(), Rng::with_seed(4));
        for _ in 0..10_000 {
            let (among, cost) = (rng.usize(1..300), rng.u64(..4));
            let key = rng.usize(..among) / rng.usize(1..20);
            assert_eq!(
                table.try_acquire(&key, cost),
                lone[key].try_acquire(cost),
                "{text}"
            );
            clock.advance(ms(rng.u64(..20)));
        }
        assert!(table.stats().evicted > 100, "{text}");
    }
}

#[test]
fn keys_that_come_once_do_not_pile_up() {
    let (limiter, clock) = keyed::<u32>("1/s");
    for key in 0..100_000 {
        limiter.try_acquire(&key, 1).unwrap();
        assert!(limiter.len() <= 10_000);
        clock.advance(ms(10));
    }
}

#[test]
fn the_table_shrinks_under_ordinary_traffic_after_a_flood() {
    for kind in kinds_and_a_pair() {
        let (limiter, clock) = keyed::<u32>(&format!("100/s {kind}"));
        let empty = limiter.stats().table_bytes;
        (0..20_000).for_each(|key| limiter.charge(&key, 1).unwrap());
        assert!(limiter.stats().table_bytes > 20_000 * 12);
        for _ in 0..100 {
            clock.advance(ms(100));
            limiter.try_acquire(&0, 1).unwrap();
        }
        assert_eq!(limiter.len(), 1, "{kind}");
        assert!(limiter.stats().table_bytes < empty + 1_000, "{kind}");
    }
}

#[test]
fn a_sweep_drops_the_full_buckets_and_no_others() {
    let (limiter, clock) = keyed::<u64>("10/10s");
    (0..1_000).for_each(|key| limiter.charge(&key, 1 + key % 2 * 20).unwrap());
    clock.advance(ms(999));
    limiter.sweep();
    assert_eq!(limiter.len(), 1_000);
    clock.advance(ms(1));
    limiter.sweep();
    assert_eq!((limiter.len(), limiter.stats().evicted), (500, 500));
    assert!((0..1_000).all(|key| limiter.available(&key) == 10 - key % 2 * 10));
}

#[test]
fn large_shards_keep_every_balance() {
    let (limiter, _) = keyed::<u64>("9/s");
    let keys: Vec<_> = (0..700_000).collect();
    let results = limiter.try_acquire_batch(keys.iter().map(|key| (key, 1 + key % 9)));
    assert!(results.iter().all(Result::is_ok) && limiter.len() == keys.len());
    let remaining = |key| limiter.try_acquire(key, 0).unwrap().remaining();
    assert!(keys.iter().all(|key| remaining(key) == 8 - key % 9));
}

#[test]
fn a_fast_flood_evicts_only_full_buckets() {
    // Each key is full again when 25,000 more have come.
    let (limiter, clock) = keyed::<u64>("2/200ms");
    for key in 0..200_000 {
        assert_eq!(limiter.try_acquire(&key, 1).unwrap().remaining(), 1);
        if let Some(nearly_full) = key.checked_sub(24_999) {
            assert_eq!(limiter.available(&nearly_full), 1);
        }
        clock.advance(std::time::Duration::from_micros(4));
    }
    assert!(limiter.stats().evicted > 50_000);
}

#[test]
fn regular_clients_who_are_full_at_each_call_stay_in_a_table_that_is_not_large() {
    const CLIENTS: u64 = 50_000;
    let (limiter, clock) = keyed::<u64>("1_000_000_000/s");
    for key in (0..CLIENTS).chain(0..CLIENTS) {
        clock.advance(std::time::Duration::from_micros(1));
        limiter.try_acquire(&key, 1).unwrap();
    }
    assert_eq!(
        (limiter.len() as u64, limiter.stats().evicted),
        (CLIENTS, 0)
    );
}

#[test]
fn setting_the_quota_again_and_again_keeps_no_full_key() {
    for kind in KINDS {
        let text = format!("5/s {kind}");
        let (limiter, clock) = keyed::<u8>("5/h log");
        limiter.set_quota(quota(&text)).unwrap();
        (0..100).for_each(|key| limiter.charge(&key, 1).unwrap());
        for _ in 0..100 {
            clock.advance(ms(100));
            limiter.set_quota(quota(&text)).unwrap();
            limiter.available(&0);
        }
        assert_eq!(limiter.len(), 0, "{kind}");
    }
}

#[test]
fn a_change_does_not_depend_on_whether_a_full_key_has_been_dropped_yet() {
    for sweeps in [false, true] {
        let (limiter, clock) = keyed::<u8>("10/2s fixed");
        limiter.try_acquire(&0, 10).unwrap();
        clock.advance(ms(4_000));
        if sweeps {
            limiter.sweep();
        }
        let plan = quota("10/4100ms fixed");
        limiter.try_acquire_with(&0, 10, &plan).unwrap();
        clock.advance(ms(100));
        assert_eq!(limiter.available(&0), 10);
    }
}

#[test]
fn keys_under_no_limit_are_not_held() {
    let (open, unlimited) = (
        KeyedLimiter::<u64>::new(Quota::unlimited()).unwrap(),
        Quota::unlimited(),
    );
    let limited = KeyedLimiter::<u64>::new(Quota::per_second(1)).unwrap();
    for key in 0..1_000 {
        open.try_acquire(&key, 1).unwrap();
        open.charge(&key, 1).unwrap();
        limited.try_acquire_with(&key, 1, &unlimited).unwrap();
    }
    assert_eq!([open.len(), limited.len()], [0, 0]);
}
