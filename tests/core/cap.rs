//! The table at its cap: floods, floors and recovery.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use fastrand::Rng;
use penstock::{KeyedLimiter, Limiter, Reason};

use crate::{KINDS, capped, keyed, kinds_and_a_pair, ms, quota, secs};

/// The fewest tokens that any of a thousand keys which have never called would get.
fn poorest_newcomer(limiter: &KeyedLimiter<u64>) -> u64 {
    let strangers = (0..1_000).map(|key| limiter.available(&(u64::MAX - key)));
    strangers.min().unwrap()
}

#[test]
fn the_default_cap_is_four_million() {
    let stats = KeyedLimiter::<u8>::new(quota("1/s")).unwrap().stats();
    assert_eq!(
        (stats.max_keys, stats.keys, stats.overflow_calls),
        (4_000_000, 0, 0)
    );
}

/// The stated bound: a newcomer loses at most one call for each three quarters of the cap.
#[test]
fn a_flood_costs_newcomers_in_proportion_and_early_keys_nothing() {
    const CAP: u64 = 12_000;
    for kind in kinds_and_a_pair() {
        let (limiter, clock) = capped::<u64>(&format!("100/day {kind}"), CAP as usize);
        for key in 0..6 * CAP {
            let cost = match key {
                // Two keys that come late drain their buckets.
                5_000 | 11_000 => 100,
                _ => 1 + u64::from(key < CAP / 4) * (key % 3),
            };
            assert!(limiter.try_acquire(&key, cost).is_ok(), "{kind}: key {key}");
            assert!(limiter.len() as u64 <= CAP);
            if key % 9_000 == 0 {
                assert!(
                    poorest_newcomer(&limiter) >= 100 - key / (CAP * 3 / 4),
                    "{kind}: key {key}"
                );
            }
            clock.advance(Duration::from_micros(10));
        }
        assert!(
            (0..CAP / 4).all(|key| limiter.available(&key) == 99 - key % 3),
            "{kind}"
        );
        assert_eq!(
            [5_000, 11_000].map(|key| limiter.available(&key)),
            [0, 0],
            "{kind}"
        );
        assert!(
            (CAP / 4..6 * CAP).all(|key| limiter.available(&key) < 100),
            "{kind}"
        );
        let stats = limiter.stats();
        assert!(
            stats.displaced > 4 * CAP && stats.overflow_calls > 4 * CAP,
            "{stats:?}"
        );

        clock.advance(secs(2 * 86_400));
        limiter.sweep();
        assert_eq!(
            (poorest_newcomer(&limiter), limiter.len()),
            (100, 0),
            "{kind}"
        );
        assert!(limiter.stats().table_bytes < 2_000, "{:?}", limiter.stats());
    }
}

#[test]
fn a_flood_of_twice_the_cap_denies_no_first_login() {
    let (limiter, clock) = capped::<u64>("5/15min", 40_000);
    for key in 0..80_000 {
        assert!(limiter.try_acquire(&key, 1).is_ok());
        clock.advance(ms(1));
    }
    assert!(poorest_newcomer(&limiter) >= 3);
}

/// A hundredth of a day's trickle of new keys, around one flood of one and a half caps.
#[test]
fn the_table_recovers_from_a_flood_with_no_call_to_sweep() {
    let (limiter, clock) = capped::<u64>("100/day", 40_000);
    let mut keys = 0..;
    let mut trickle = |calls, pause| {
        for key in keys.by_ref().take(calls) {
            assert!(limiter.try_acquire(&key, 1).is_ok());
            clock.advance(pause);
        }
    };
    trickle(3_000, secs(1));
    trickle(60_000, ms(1));
    trickle(10_000, secs(1));
    // One token takes 864 s to come back.
    assert!(limiter.len() < 1_300, "{:?}", limiter.stats());
    assert_eq!(poorest_newcomer(&limiter), 100);
}

#[test]
fn a_flood_of_one_family_of_addresses_spares_the_other() {
    let (limiter, _) = capped::<IpAddr>("10/h", 4_000);
    let (v4, v6) = (
        |n: u32| IpAddr::from(n.to_be_bytes()),
        |n| IpAddr::from(Ipv6Addr::from_bits(n)),
    );
    (0..1_000).for_each(|n| _ = limiter.try_acquire(&v6(n), 1));
    (0..500).for_each(|n| _ = limiter.try_acquire(&v4(n), 9));
    (1_000..10_000).for_each(|n| _ = limiter.try_acquire(&v6(n), 1).unwrap());
    assert_eq!(
        (limiter.available(&v4(0)), limiter.available(&v4(999))),
        (1, 10)
    );
}

#[test]
fn blocked_keys_keep_half_of_the_cap_and_the_longest_blocks_stay() {
    for (cap, blocked) in [(100, 10), (100, 400), (20_000, 40_000)] {
        let (limiter, clock) = capped::<u64>("9999/s", cap as usize);
        (0..blocked).for_each(|key| limiter.block(&key, secs(60 + key * 7 % blocked)).unwrap());
        (0..3 * cap).for_each(|key| _ = limiter.try_acquire(&(u64::MAX - key), 1).unwrap());
        let is_blocked = |key: &u64| limiter.standing(key).blocked_for().is_some();
        let mut longest = (0..blocked).filter(|key| key * 7 % blocked + cap * 4 / 10 >= blocked);
        assert!(longest.all(|key| is_blocked(&key)), "{blocked} of {cap}");
        assert!((0..blocked).filter(is_blocked).count() as u64 <= cap * 11 / 20);
        clock.advance(secs(60 + blocked));
        assert!(!(0..blocked).any(|key| is_blocked(&key)));
    }
}

#[test]
fn no_stranger_is_blocked_by_a_flood_that_trips_blocks() {
    let (limiter, clock) = capped::<u64>("5/15min block 1h", 4_000);
    for key in 0..6_000 {
        (0..6).for_each(|_| _ = limiter.try_acquire(&key, 1));
        if key % 600 == 0 {
            limiter.block(&(1 << 32 | key), secs(365 * 86_400)).unwrap();
        }
        clock.advance(ms(10));
    }
    for (pause, tokens) in [(0, 0), (86_400, 5)] {
        clock.advance(secs(pause));
        assert_eq!(poorest_newcomer(&limiter), tokens);
        for stranger in (0..1_000).map(|key| u64::MAX - key) {
            let denial = limiter.try_acquire(&stranger, 1).err();
            assert!(denial.is_none_or(|denied| denied.reason() == Reason::Exhausted));
        }
        let mut banned = (0..10).map(|key| limiter.try_acquire(&(1 << 32 | (600 * key)), 1));
        assert!(banned.all(|it| it.unwrap_err().reason() == Reason::Blocked));
    }
}

#[test]
fn a_key_that_started_from_the_floor_starts_no_block_until_that_has_refilled() {
    for kind in KINDS {
        let (limiter, clock) = capped::<u64>(&format!("5/15min {kind} block 1h"), 100);
        (0..200).for_each(|key| _ = limiter.try_acquire(&key, 1).unwrap());
        let reason = |key| {
            (0..6)
                .find_map(|_| limiter.try_acquire(&key, 1).err())
                .unwrap()
                .reason()
        };
        assert_eq!(
            [0, 999].map(reason),
            [Reason::Blocked, Reason::Exhausted],
            "{kind}"
        );
        clock.advance(secs(1_800));
        assert_eq!(reason(999), Reason::Blocked, "{kind}");
    }
}

#[test]
fn a_flood_that_drains_the_floor_leaves_no_block_behind() {
    let (limiter, clock) = capped::<u64>("5/15min log block 1h", 1_000);
    (0..10_000).for_each(|key| _ = limiter.try_acquire(&key, 1));
    clock.advance(secs(20 * 60));
    assert!((10_000..10_100).all(|key| limiter.try_acquire(&key, 1).is_ok()));
}

#[test]
fn a_mix_of_plans_denies_no_first_call_that_each_alone_admits() {
    let mut mixes = vec![vec![quota("20/min fixed"), quota("1000/day")]];
    mixes.push(vec![
        quota("20/min sliding"),
        quota("20/min fixed"),
        quota("20/min log"),
    ]);
    mixes.push(vec![quota("40/h"), quota("2000/h"), quota("50/h burst 45")]);
    if cfg!(feature = "calendar") {
        let plan = |day| quota(&format!("10/s and 1000/month fixed aligned day {day}"));
        mixes.push((1..=31).map(plan).collect());
    }
    for plans in mixes {
        let (limiter, clock) = capped::<usize>("1/s", 1_000);
        for (key, plan) in (0..20_000).zip(plans.iter().cycle()) {
            assert!(
                limiter.try_acquire_with(&key, 1, plan).is_ok(),
                "{plan}: key {key}"
            );
            clock.advance(ms(10));
        }
        assert!(limiter.stats().displaced > 5_000);
    }
}

#[test]
fn long_text_counts_towards_the_cap_once_for_each_256_bytes() {
    for (bytes, most) in [(256, 640), (257, 320), (8_192, 20)] {
        let (limiter, clock) = capped::<String>("999/day", 640);
        let mut lens = (0..1_000).map(|key| {
            limiter.try_acquire(&format!("{key:bytes$}"), 1).unwrap();
            limiter.len()
        });
        assert_eq!(lens.by_ref().max(), Some(most));
        clock.advance(secs(86_400));
        limiter.sweep();
        (0..640).for_each(|key| _ = limiter.try_acquire(&key.to_string(), 1));
        assert_eq!(limiter.len(), 640);
    }
}

#[test]
fn a_dropped_key_stays_drained_but_its_debt_is_forgiven() {
    for kind in kinds_and_a_pair() {
        let (limiter, clock) = capped::<u8>(&format!("3/h {kind}"), 1);
        limiter.charge(&0, 70).unwrap();
        limiter.reset(&1);
        assert_eq!(
            (limiter.available(&1), limiter.stats().displaced),
            (3, 1),
            "{kind}"
        );
        assert_eq!(limiter.available(&0), 0, "{kind}");
        clock.advance(secs(2 * 3_600));
        assert_eq!(limiter.available(&0), 3, "{kind}");
    }
}

#[test]
fn at_the_cap_a_full_bucket_makes_way() {
    let (limiter, clock) = capped::<u32>("10/s", 50);
    for key in 0..1_000 {
        limiter.try_acquire(&key, 1).unwrap();
        clock.advance(ms(10));
    }
    assert_eq!(
        (limiter.stats().overflow_calls, limiter.stats().displaced),
        (0, 0)
    );
}

#[test]
fn no_key_passes_its_bound_in_and_out_of_the_table() {
    for kind in [
        "burst 3",
        "stepped burst 3",
        "fixed",
        "sliding",
        "log",
        "and 9/10s log",
    ] {
        let ((limiter, clock), mut rng) = (
            capped::<usize>(&format!("2/s {kind}"), 20),
            Rng::with_seed(5),
        );
        let build = |_| {
            Limiter::builder(limiter.quota())
                .clock(clock.clone())
                .build()
                .unwrap()
        };
        let referees: Vec<_> = (0..200).map(build).collect();
        for _ in 0..20_000 {
            let (key, cost) = (rng.usize(..200), rng.u64(1..3));
            if limiter.try_acquire(&key, cost).is_ok() {
                assert!(referees[key].try_acquire(cost).is_ok(), "{kind}");
            }
            assert!(limiter.len() <= 20);
            clock.advance(if rng.u16(..2_000) == 0 {
                secs(9)
            } else {
                ms(1)
            });
        }
        assert!(
            limiter.stats().displaced > 100,
            "{kind}: {:?}",
            limiter.stats()
        );
    }
}

#[test]
fn limits_of_one_kind_and_period_share_a_floor_and_no_others_do() {
    let (limiter, _) = capped::<u8>("10/h", 1);
    limiter.try_acquire_with(&0, 7, &quota("100/h")).unwrap();
    limiter.try_acquire(&1, 1).unwrap();
    assert_eq!((limiter.available(&0), limiter.stats().displaced), (3, 1));
    for (plan, left) in [
        ("50/h burst 20", 13),
        ("200/day", 200),
        ("200/h fixed", 200),
    ] {
        assert_eq!(
            limiter.standing_with(&0, &quota(plan)).unwrap().remaining(),
            left
        );
    }
}

#[cfg(feature = "calendar")]
#[test]
fn a_dropped_key_stays_spent_until_its_own_billing_day() {
    let (limiter, clock) = capped::<u8>("1/s", 1);
    clock.set_unix_time(secs(86_400));
    let plan = |day| quota(&format!("100/month fixed aligned day {day}"));
    for (key, cost, day) in [(0, 5, 10), (1, 50, 20), (2, 1, 10)] {
        limiter.try_acquire_with(&key, cost, &plan(day)).unwrap();
    }
    let left = |day| limiter.standing_with(&1, &plan(day)).unwrap().remaining();
    clock.advance(secs(12 * 86_400));
    assert_eq!([left(10), left(20)], [100, 45]);
    clock.advance(secs(7 * 86_400));
    assert_eq!(left(20), 100);
}

#[test]
fn floors_stay_few_and_safe_under_any_number_of_periods() {
    let (limiter, clock) = capped::<u64>("1/s", 10);
    let plan = |key| quota(&format!("100/{}h fixed", 1 + key));
    (0..200).for_each(|key| _ = limiter.try_acquire_with(&key, 1, &plan(key)).unwrap());
    let left = |key| limiter.standing_with(&key, &plan(key)).unwrap().remaining();
    assert!((0..200).all(|key| (70..100).contains(&left(key))));
    clock.advance(secs(200 * 3_600));
    assert!((0..200).all(|key| left(key) == 100));
}

#[test]
fn a_dropped_key_stands_under_its_plan_as_it_would_be_decided() {
    let ((limiter, clock), plan) = (capped::<u8>("1000/s", 1), quota("100/day"));
    limiter.try_acquire_with(&0, 7, &plan).unwrap();
    limiter.try_acquire(&1, 1).unwrap();
    clock.advance(ms(100));
    assert_eq!(limiter.standing_with(&0, &plan).unwrap().remaining(), 93);
}

#[test]
fn no_number_of_plans_lets_a_dropped_key_gain() {
    for kind in kinds_and_a_pair() {
        let (limiter, clock) = capped::<u64>("1000/s", 50);
        let plan = |key| quota(&format!("{}/day {kind}", 100 + key));
        let tokens = |key| limiter.standing_with(&key, &plan(key)).unwrap().remaining();
        for key in 0..500 {
            limiter.try_acquire_with(&key, 1, &plan(key)).unwrap();
        }
        clock.advance(secs(60));
        limiter.sweep();
        // The table has turned over thirteen times.
        assert!(
            (0..500).all(|key| (86 + key..100 + key).contains(&tokens(key))),
            "{kind}"
        );
        clock.advance(secs(2 * 86_400));
        assert!((0..500).all(|key| tokens(key) == 100 + key), "{kind}");
    }
}

#[test]
fn a_slow_plans_floor_keeps_no_newcomer_waiting_longer_than_it_is_told() {
    let (limiter, clock) = capped::<u64>("10/s", 8);
    let plan = |key| quota(&format!("{}/min", 1_000 + key));
    for key in 0..40 {
        limiter.try_acquire_with(&key, 1, &plan(key)).unwrap();
    }
    (40..60).for_each(|key| _ = limiter.try_acquire_with(&key, 10, &quota("100/year")));
    for (key, plan) in (100..).zip((1..30).map(|n| quota(&format!("10/{n}s")))) {
        if let Err(denied) = limiter.try_acquire_with(&key, 1, &plan) {
            clock.advance(denied.retry_after().unwrap());
            assert!(limiter.try_acquire_with(&key, 1, &plan).is_ok(), "{plan}");
        }
    }
    for _ in 0..3 {
        limiter.available(&999);
        clock.advance(secs(60));
        limiter.sweep();
    }
    assert_eq!(limiter.available(&999), 10);
}

#[test]
fn a_brief_debt_under_one_plan_is_brief_for_anothers_newcomers() {
    let (limiter, clock) = capped::<u64>("10/min", 8);
    (0..9).for_each(|key| _ = limiter.try_acquire_with(&key, 100_000, &quota("1000000/s leaky")));
    (100..200).for_each(|key| _ = limiter.try_acquire(&key, 1));
    clock.advance(secs(70));
    assert_eq!(poorest_newcomer(&limiter), 10);
}

#[test]
fn under_plans_of_any_kinds_a_flood_over_grants_nothing_and_makes_no_debt() {
    for seed in 0..20 {
        let (rng, (limiter, clock)) = (&mut Rng::with_seed(seed), capped::<usize>("50/s", 40));
        let mut plan = |_| {
            let (count, seconds, kind) = (rng.u8(20..60), rng.u8(1..=10), rng.usize(..KINDS.len()));
            quota(&format!("{count}/{seconds}s {}", KINDS[kind]))
        };
        let plans = Vec::from_iter((0..[4, 40][seed as usize % 2]).map(&mut plan));
        let plan_of = |key: usize| &plans[key % plans.len()];
        let alone = |key| Limiter::builder(plan_of(key).clone()).clock(clock.clone());
        let judges = Vec::from_iter((0..200).map(|key| alone(key).build().unwrap()));
        for _ in 0..3_000 {
            let (key, cost) = (rng.usize(..200), rng.u64(1..8));
            if limiter.try_acquire_with(&key, cost, plan_of(key)).is_ok() {
                assert!(judges[key].try_acquire(cost).is_ok(), "seed {seed}");
            }
            clock.advance(ms(rng.u64(..8)));
        }
        // A sliding counter takes two windows to fill.
        clock.advance(secs(20));
        limiter.sweep();
        assert_eq!(limiter.len(), 0, "seed {seed}");
    }
}

#[test]
fn the_floor_of_two_sliding_counters_is_no_more_than_empty() {
    let (limiter, clock) = capped::<u8>("10/s sliding", 2);
    limiter.try_acquire(&0, 10).unwrap();
    clock.advance(ms(1_300));
    for (key, cost) in [(0, 3), (1, 5), (2, 20), (3, 20)] {
        limiter.charge(&key, cost).unwrap();
    }
    assert_eq!(limiter.stats().displaced, 2);
    let newcomer = limiter.standing_with(&4, &quota("100/s sliding")).unwrap();
    assert_eq!(newcomer.remaining(), 90);
}

#[test]
fn a_new_quota_reaches_held_keys_and_the_floor() {
    for kind in kinds_and_a_pair() {
        let (limiter, _) = capped::<u64>(&format!("10/h {kind}"), 1_000);
        (0..1_000).for_each(|key| limiter.charge(&key, key % 2 + 1).unwrap());
        limiter.try_acquire(&1_000, 1).unwrap();
        limiter.set_quota(quota(&format!("30/day {kind}"))).unwrap();
        (0..1_000).for_each(|key| assert_eq!(limiter.available(&key), 29 - key % 2, "{kind}"));
        assert_eq!(
            (limiter.available(&1_000), limiter.available(&2_000)),
            (28, 29),
            "{kind}"
        );
    }
}

#[test]
fn a_cut_at_the_cap_and_a_raise_mint_nothing() {
    let (limiter, _) = capped::<u8>("1000/day", 1);
    limiter.try_acquire(&0, 900).unwrap();
    limiter.set_quota(quota("10/day")).unwrap();
    limiter.reset(&1);
    limiter.set_quota(quota("1000/day")).unwrap();
    assert_eq!((limiter.available(&0), limiter.stats().displaced), (100, 1));
}

#[test]
fn one_keys_debt_does_not_stop_a_new_quota() {
    let (limiter, _) = keyed::<u32>("10/s");
    limiter.charge(&0, 1).unwrap();
    limiter.charge(&1, 10_000).unwrap();
    limiter.set_quota(quota("2/day")).unwrap();
    assert_eq!((limiter.available(&0), limiter.available(&1)), (1, 0));
}
