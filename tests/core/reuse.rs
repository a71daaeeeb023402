//! Large tables, in which a new key takes the place of one whose bucket is full.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use penstock::{Key, KeyedLimiter, MockClock};

use crate::{keyed, ms, quota, secs};

/// More keys than make a table large.
const MANY: u64 = 80_000;

/// Each of `keys` calls once, a microsecond apart.
fn flood(limiter: &KeyedLimiter<u64>, clock: &MockClock, keys: std::ops::Range<u64>) {
    for key in keys {
        limiter.try_acquire(&key, 1).unwrap();
        clock.advance(Duration::from_micros(1));
    }
}

/// Each key calls twice. In between come 500 others, too soon for its token to be back.
fn keys_come_and_go<K: Key>(text: &str, key: impl Fn(u64) -> K) {
    let (limiter, clock) = keyed::<K>(text);
    for number in 0..2 * MANY {
        assert_eq!(
            limiter.try_acquire(&key(number), 1).unwrap().remaining(),
            1,
            "{text}"
        );
        if number % 10_000 >= 500 && number % 8 == 0 {
            assert_eq!(
                limiter
                    .try_acquire(&key(number - 500), 1)
                    .unwrap()
                    .remaining(),
                0,
                "{text}"
            );
        }
        clock.advance(ms(30 * u64::from(number % 10_000 == 9_999)));
    }
    let (stats, mut visited) = (limiter.stats(), 0);
    assert_eq!(stats.keys as u64 + stats.evicted, 2 * MANY, "{text}");
    assert!(stats.evicted > MANY / 2, "{text}: {stats:?}");
    limiter.for_each(|_, _| visited += 1);
    assert_eq!(visited, stats.keys);
}

#[test]
fn a_flood_of_any_key_stops_growing_and_changes_no_answer() {
    keys_come_and_go("2/10ms", |number| {
        IpAddr::from(Ipv6Addr::from_bits(number.into()))
    });
    keys_come_and_go("2/10ms", |number| format!("{number:32}"));
    keys_come_and_go("2/10ms", |number| (number, true));
}

#[test]
fn a_flood_under_any_algorithm_stops_growing_and_changes_no_answer() {
    for kind in ["fixed", "sliding", "log", "and 9/20ms fixed"] {
        keys_come_and_go(&format!("2/10ms {kind}"), |number| number);
    }
}

#[test]
fn no_new_key_takes_the_place_of_one_that_keeps_anything() {
    let (limiter, clock) = keyed::<u64>("2/10ms");
    flood(&limiter, &clock, 0..MANY);
    let (plan, kept) = (quota("9/day fixed"), |key: u64| u64::MAX - key);
    for key in (0..3_000).step_by(3).map(kept) {
        limiter.set_key_quota(&key, quota("5/10ms")).unwrap();
        limiter.block(&(key - 1), secs(60)).unwrap();
        limiter.try_acquire_with(&(key - 2), 7, &plan).unwrap();
        limiter.try_acquire(&(key - 2), 1).unwrap();
    }
    flood(&limiter, &clock, MANY..3 * MANY);
    for key in (0..3_000).step_by(3).map(kept) {
        assert_eq!([key, key - 1].map(|key| limiter.available(&key)), [5, 0]);
        assert_eq!(
            limiter
                .standing_with(&(key - 2), &plan)
                .unwrap()
                .remaining(),
            2
        );
    }
}

#[test]
fn threads_that_take_each_others_places_get_one_burst_a_key() {
    let (limiter, clock) = keyed::<u128>("3/s");
    for round in 0..3 {
        let granted = AtomicU64::new(0);
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let (limiter, granted) = (&limiter, &granted);
                // Half of the keys were there in the last round.
                scope.spawn(move || {
                    for key in
                        (0..MANY).map(|key| u128::from(key + round * MANY / 2) * (1 << 64 | 1))
                    {
                        if thread == 0 && key % 16 == 0 {
                            limiter.refund(&key, 0);
                        }
                        granted.fetch_add(limiter.try_acquire(&key, 1).is_ok().into(), Relaxed);
                    }
                });
            }
        });
        assert_eq!(granted.into_inner(), 3 * MANY);
        clock.advance(ms(1_100));
    }
}

#[test]
fn a_clock_that_steps_back_does_not_refill_a_key_that_has_lost_its_place() {
    let (limiter, clock) = keyed::<u64>("1/10ms");
    flood(&limiter, &clock, 0..2 * MANY);
    let (drained, watched) = (clock.elapsed(), u64::MAX - 1_000..u64::MAX);
    watched
        .clone()
        .for_each(|key| _ = limiter.try_acquire(&key, 1).unwrap());
    flood(&limiter, &clock, 2 * MANY..3 * MANY);
    // Each gets one token in all at the two times: the second is when its first call is dated.
    let (mut granted, later) = (0, clock.elapsed());
    for time in [drained + ms(5), later] {
        clock.set(time);
        granted += watched
            .clone()
            .filter(|key| limiter.try_acquire(key, 1).is_ok())
            .count();
    }
    assert_eq!(granted, 1_000);
}

#[test]
fn regular_clients_who_stay_under_their_limit_keep_their_places() {
    let (limiter, clock) = keyed::<u64>("1000000/s");
    for key in (0..2 * MANY).chain(0..2 * MANY) {
        limiter.try_acquire(&key, 1).unwrap();
        clock.advance(Duration::from_nanos(100));
    }
    let stats = limiter.stats();
    assert_eq!((stats.keys as u64, stats.evicted), (2 * MANY, 0));
}

#[test]
fn regular_clients_whose_entries_cannot_be_reused_get_their_places_back() {
    let (limiter, clock) = keyed::<(u64, u8)>("1000000/s");
    let round = || {
        let before = limiter.stats().evicted;
        for key in 0..2 * MANY {
            limiter.try_acquire(&(key, 0), 1).unwrap();
            clock.advance(Duration::from_micros(1));
        }
        limiter.stats().evicted - before
    };
    let dropped = [(); 5].map(|()| round());
    assert!(dropped[0] > 0 && dropped[4] == 0, "{dropped:?}");
}
