//! A restored limiter answers as one that never stopped.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use penstock::{Denied, Granted, KeyedLimiter, Limiter, MockClock, Quota};

use crate::{UNIX_TIME, boot, keyed, quota, saved};

const QUOTAS: [&str; 12] = [
    "7/10s",
    "3/s leaky",
    "4/3s stepped burst 9",
    "9/7s fixed",
    "9/min fixed aligned",
    "8/5s sliding",
    "8/20s sliding aligned",
    "4/6s log",
    "30/9s log",
    "3/s and 20/13s fixed",
    "2/4s block 11s",
    "unlimited",
];

/// Each restore rounds what a token bucket has spent up, by under a nanosecond's refill.
#[track_caller]
fn assert_alike(a: Result<Granted, Denied>, b: Result<Granted, Denied>, context: &str) {
    let parts = |decision: Result<Granted, Denied>| match decision {
        Ok(granted) => (None, granted.remaining(), granted.reset_after()),
        Err(denied) => (
            Some(denied.reason()),
            denied.remaining(),
            denied.retry_after().unwrap_or_default(),
        ),
    };
    let (a, b) = (parts(a), parts(b));
    let is_alike = (a.0, a.1) == (b.0, b.1) && a.2.abs_diff(b.2) < Duration::from_nanos(200);
    assert!(is_alike, "{context}: {a:?} is not {b:?}");
}

fn pause(rng: &mut Rng) -> Duration {
    let most = [1, 1_000, 4_000_000_000][rng.usize(..3)];
    Duration::from_nanos(rng.u64(..most))
}

#[test]
fn every_key_answers_as_if_the_process_had_never_stopped() {
    for seed in 0..300 {
        let (rng, text) = (
            &mut Rng::with_seed(seed),
            QUOTAS[seed as usize % QUOTAS.len()],
        );
        let (steady_clock, mut clock) = (boot(UNIX_TIME), boot(UNIX_TIME));
        let (steady, mut restarted) = (keyed::<u8>(text, &steady_clock), keyed::<u8>(text, &clock));
        let plans: Vec<Quota> = (0..2)
            .map(|_| quota(QUOTAS[rng.usize(..QUOTAS.len())]))
            .collect();
        let mut unix_time = UNIX_TIME;
        for step in 0..120 {
            let (key, cost, plan) = (rng.u8(..3), rng.u64(..4), &plans[rng.usize(..2)]);
            let (both, context) = ([&steady, &restarted], &format!("seed {seed}, step {step}"));
            match rng.u8(..24) {
                0 => both
                    .iter()
                    .for_each(|limiter| limiter.charge(&key, 5 * cost).unwrap()),
                1 => both
                    .iter()
                    .for_each(|limiter| limiter.block(&key, Duration::from_secs(cost)).unwrap()),
                2 => both
                    .iter()
                    .for_each(|limiter| limiter.set_key_quota(&0, plan.clone()).unwrap()),
                8 => both
                    .iter()
                    .for_each(|limiter| _ = limiter.remove_key_quota(&0)),
                3..8 => assert_alike(
                    steady.try_acquire_with(&9, cost, &plans[0]),
                    restarted.try_acquire_with(&9, cost, &plans[0]),
                    context,
                ),
                _ => assert_alike(
                    steady.try_acquire(&key, cost),
                    restarted.try_acquire(&key, cost),
                    context,
                ),
            }
            let (snapshot, time) = (rng.u8(..8) == 0)
                .then(|| saved(|to| restarted.save(to)))
                .map_or((None, pause(rng)), |bytes| (Some(bytes), pause(rng)));
            unix_time += time;
            steady_clock.advance(time);
            clock.advance(time);
            if let Some(snapshot) = snapshot {
                clock = boot(unix_time);
                restarted = keyed(text, &clock);
                restarted.restore(&snapshot[..]).unwrap();
            }
        }
    }
}

#[test]
fn restoring_twice_is_the_same_as_once() {
    let before = keyed::<u8>("10/h", &boot(UNIX_TIME));
    before
        .try_acquire_with(&0, 7, &quota("10/h fixed"))
        .unwrap();
    before.try_acquire_with(&0, 0, &quota("4/h")).unwrap();
    before.try_acquire_with(&1, 1, &quota("5/min log")).unwrap();
    before.charge(&1, 7).unwrap();
    let snapshot = saved(|to| before.save(to));
    for times in [1, 2] {
        let clock = boot(UNIX_TIME);
        let after = keyed::<u8>("10/h", &clock);
        (0..times).for_each(|_| after.restore(&snapshot[..]).unwrap());
        clock.advance(Duration::from_secs(61));
        let back = after.standing_with(&0, &quota("10/h fixed")).unwrap();
        assert_eq!([back.remaining(), after.available(&1)], [3, 2], "{times}");
    }
}

#[test]
fn a_key_that_would_not_come_back_is_not_saved() {
    #[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
    #[serde(untagged)]
    enum Client {
        Number(u32),
    }
    let limiter = keyed::<Client>("10/h", &boot(UNIX_TIME));
    limiter.try_acquire(&Client::Number(7), 1).unwrap();
    let error = limiter.save(Vec::new()).unwrap_err();
    assert!(error.to_string().contains("`untagged`"), "{error}");
}

#[test]
fn no_stranger_is_blocked_after_a_restore_at_the_cap() {
    let build = || {
        let builder = KeyedLimiter::<u32>::builder(quota("5/15min block 1h")).max_keys(100);
        builder.clock(boot(UNIX_TIME)).build().unwrap()
    };
    let (before, after) = (build(), build());
    (0..300).for_each(|key| (0..6).for_each(|_| _ = before.try_acquire(&key, 1)));
    after.restore(&saved(|to| before.save(to))[..]).unwrap();
    let denied = after.try_acquire(&999, 1).unwrap_err();
    assert_eq!(denied.reason(), penstock::Reason::Exhausted);
}

#[test]
fn a_key_that_is_in_use_keeps_its_plan() {
    // The saved key has spent something, or has been full since the last boundary.
    for passed in [0, 86_400] {
        let before = keyed::<u8>("10/day fixed", &boot(UNIX_TIME));
        before.try_acquire(&1, 5).unwrap();
        let clock = boot(UNIX_TIME + Duration::from_secs(passed));
        let (after, plan) = (keyed::<u8>("10/day fixed", &clock), quota("20/s"));
        after.try_acquire_with(&1, 20, &plan).unwrap();
        after.restore(&saved(|to| before.save(to))[..]).unwrap();
        assert_eq!(after.key_quota(&1), plan);
    }
}

#[test]
fn a_limiter_answers_as_if_the_process_had_never_stopped() {
    let build = |text, clock: &MockClock, is_striped| {
        let builder = Limiter::builder(quota(text)).clock(clock.clone());
        if is_striped {
            builder.striped()
        } else {
            builder
        }
        .build()
        .unwrap()
    };
    for (seed, text) in QUOTAS.into_iter().enumerate() {
        let (rng, steady_clock) = (&mut Rng::with_seed(seed as u64), boot(UNIX_TIME));
        let (steady, mut restarted) = (
            build(text, &steady_clock, false),
            build(text, &boot(UNIX_TIME), false),
        );
        let mut unix_time = UNIX_TIME;
        for step in 0..200 {
            let cost = rng.u64(..4);
            assert_alike(
                steady.try_acquire(cost),
                restarted.try_acquire(cost),
                &format!("{text}, step {step}"),
            );
            let (snapshot, time) = (saved(|to| restarted.save(to)), pause(rng));
            unix_time += time;
            steady_clock.advance(time);
            restarted = build(text, &boot(unix_time), rng.bool());
            restarted.restore(&snapshot[..]).unwrap();
        }
    }
}

#[test]
fn a_wall_clock_that_stepped_back_mints_nothing() {
    for text in [
        "5/h",
        "5/h fixed",
        "5/h fixed aligned",
        "5/h sliding aligned",
        "5/h log",
    ] {
        let before = keyed::<u8>(text, &boot(UNIX_TIME));
        before.try_acquire(&0, 5).unwrap();
        let wait = before
            .try_acquire(&0, 1)
            .unwrap_err()
            .retry_after()
            .unwrap();

        let clock = boot(UNIX_TIME - Duration::from_secs(86_400));
        let after = keyed::<u8>(text, &clock);
        after.restore(&saved(|to| before.save(to))[..]).unwrap();
        // An aligned limit waits for the wall clock to catch up.
        let lag = Duration::from_secs(if text.contains("aligned") { 86_400 } else { 0 });
        clock.advance(lag + wait - Duration::from_micros(1));
        assert_eq!(after.available(&0), 0, "{text}");
        clock.advance(Duration::from_micros(2));
        assert!(after.available(&0) > 0, "{text}");
    }
}

#[test]
fn another_quota_carries_over_as_a_change_would() {
    let before = keyed::<u8>("1000/day", &boot(UNIX_TIME));
    before.try_acquire(&0, 900).unwrap();
    let snapshot = saved(|to| before.save(to));
    for (text, left) in [
        ("2000/day fixed", 1_100),
        ("10/s and 905/h log", 5),
        ("10/day", 0),
    ] {
        let after = keyed::<u8>(text, &boot(UNIX_TIME));
        after.restore(&snapshot[..]).unwrap();
        assert_eq!((after.available(&0), after.quota()), (left, quota(text)));
        after.set_quota(quota("1000/day")).unwrap();
        assert_eq!(after.available(&0), 100, "{text}");
    }
}

#[test]
fn a_key_that_has_spent_here_keeps_the_lower_balance() {
    let (before, after) = (
        keyed::<u8>("10/h", &boot(UNIX_TIME)),
        keyed::<u8>("10/h", &boot(UNIX_TIME)),
    );
    for (key, saved, live) in [(0, 7, 2), (1, 2, 7), (2, 0, 3)] {
        before.charge(&key, saved).unwrap();
        after.charge(&key, live).unwrap();
    }
    let snapshot = saved(|to| before.save(to));
    for _ in 0..2 {
        after.restore(&snapshot[..]).unwrap();
        assert_eq!([0, 1, 2].map(|key| after.available(&key)), [3, 3, 7]);
    }
}

#[test]
fn the_floor_comes_back_and_early_keys_stay_safe_from_it() {
    let build = || {
        let builder = KeyedLimiter::<String>::builder(quota("100/day")).max_keys(1_000);
        builder.clock(boot(UNIX_TIME)).build().unwrap()
    };
    let (before, after) = (build(), build());
    let flood = |limiter: &KeyedLimiter<String>, keys: std::ops::Range<u32>| {
        keys.for_each(|key| _ = limiter.try_acquire(&key.to_string(), 1).unwrap());
    };
    flood(&before, 0..3_000);
    after.restore(&saved(|to| before.save(to))[..]).unwrap();
    assert!(before.available("new") < 100);
    for key in (0..3_000).map(|key| key.to_string()).chain(["new".into()]) {
        assert_eq!(after.available(&key), before.available(&key));
    }
    flood(&after, 3_000..6_000);
    assert!((0..250).all(|key| after.available(&key.to_string()) == 99));
}

#[test]
fn the_floor_of_many_plans_comes_back_and_ends_on_time() {
    let build = |clock: &MockClock| {
        let builder = KeyedLimiter::<u64>::builder(quota("1000/s")).max_keys(1);
        builder.clock(clock.clone()).build().unwrap()
    };
    let (before, hourly) = (build(&boot(UNIX_TIME)), quota("100/h fixed"));
    for key in 0..20 {
        let plan = quota(&format!("{}/s", 500 + key));
        before.try_acquire_with(&key, 1, &plan).unwrap();
    }
    before.try_acquire_with(&20, 60, &hourly).unwrap();
    before.try_acquire(&21, 1).unwrap();

    let clock = boot(UNIX_TIME + Duration::from_secs(3_599));
    let after = build(&clock);
    after.restore(&saved(|to| before.save(to))[..]).unwrap();
    let tokens = || after.standing_with(&20, &hourly).unwrap().remaining();
    assert_eq!(tokens(), 40);
    clock.advance(Duration::from_secs(1));
    assert_eq!(tokens(), 100);
}

#[test]
fn a_floor_does_not_grow_with_the_plans_that_its_keys_have_left() {
    let builder = KeyedLimiter::<u64>::builder(quota("1000000/day")).max_keys(8);
    let limiter = builder.clock(boot(UNIX_TIME)).build().unwrap();
    for key in 0..500 {
        let plan = quota(&format!("{}/day fixed", 2_000_000 + key));
        limiter.try_acquire_with(&key, 1, &plan).unwrap();
        limiter.try_acquire(&key, 1).unwrap();
    }
    assert!(saved(|to| limiter.save(to)).len() < 8_000);
}

#[test]
fn saving_misses_no_key_while_the_table_grows_and_shrinks() {
    let (limiter, done) = (
        keyed::<u32>("10/day", &boot(UNIX_TIME)),
        AtomicBool::new(false),
    );
    (0..3_000).for_each(|key| limiter.charge(&key, 4).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                (3_000..15_000).for_each(|key| limiter.charge(&key, 1).unwrap());
                (3_000..15_000).for_each(|key| limiter.reset(&key));
                limiter.sweep();
            }
        });
        let snapshots: Vec<_> = (0..10).map(|_| saved(|to| limiter.save(to))).collect();
        done.store(true, Relaxed);
        for snapshot in snapshots {
            let after = keyed::<u32>("10/day", &boot(UNIX_TIME));
            after.restore(&snapshot[..]).unwrap();
            assert!((0..3_000).all(|key| after.available(&key) == 6));
        }
    });
}
