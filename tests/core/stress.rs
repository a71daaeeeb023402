//! Real threads. With time stopped the totals are exact; on the real clock they are bounded.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use fastrand::Rng;
use penstock::{Clock, KeyedLimiter, Limiter};

use crate::{
    KINDS, capped, drained, keyed, kinds_and_a_pair, lone, ms, quota, secs, sum_over_threads,
};

fn count(calls: u64, mut passes: impl FnMut(u64) -> bool) -> u64 {
    (0..calls).filter(|&call| passes(call)).count() as u64
}

/// The most that `rate` a second allows since `start`. The limiter's clock may drift a little.
fn bound(burst: u64, rate: u64, start: Instant) -> u64 {
    burst + (start.elapsed().as_secs_f64() * 1.001 * rate as f64).ceil() as u64
}

#[test]
fn the_last_token_has_one_winner() {
    let (limiter, clock) = drained("1/s");
    for _ in 0..100 {
        clock.advance(secs(1));
        assert_eq!(
            sum_over_threads(2, |_| limiter.try_acquire(1).is_ok().into()),
            1
        );
    }
}

#[test]
fn racing_threads_get_exactly_the_burst() {
    for kind in KINDS.into_iter().chain(["and 50000/day log"]) {
        let (limiter, _) = lone(&format!("30000/h {kind}"));
        let granted = sum_over_threads(4, |_| count(10_000, |_| limiter.try_acquire(1).is_ok()));
        assert_eq!(granted, 30_000, "{kind}");
    }
}

#[test]
fn a_pre_empted_thread_is_not_wrongly_denied() {
    let limiter = Limiter::new(quota("1000000001/s")).unwrap();
    let granted = sum_over_threads(2, |_| count(1_000_000, |_| limiter.try_acquire(1).is_ok()));
    assert_eq!(granted, 2_000_000);

    // A bucket that holds a microsecond of refill shows any older time as a denial.
    let tight = quota("1000000000/s burst 1000");
    let (limiter, keys) = (
        Limiter::new(tight.clone()).unwrap(),
        KeyedLimiter::<u8>::new(tight).unwrap(),
    );
    let all_pass = |_| {
        let batch = keys.try_acquire_batch([(&0, 1), (&0, 1)]);
        limiter.try_acquire(1).is_ok()
            && keys.try_acquire(&0, 1).is_ok()
            && batch.iter().all(Result::is_ok)
    };
    assert_eq!(sum_over_threads(8, |_| count(20_000, all_pass)), 160_000);
}

#[test]
fn the_bound_holds_on_every_real_clock() {
    for clock in [Clock::default(), Clock::system(), Clock::coarse(ms(1))] {
        for kind in kinds_and_a_pair() {
            let start = Instant::now();
            let builder = Limiter::builder(quota(&format!("100/10ms {kind}")));
            let limiter = builder.clock(clock.clone()).build().unwrap();
            let granted = sum_over_threads(4, |thread| {
                let (mut lease, mut granted) = (limiter.lease(4), 0);
                while granted < 100 {
                    let decision = if thread == 0 {
                        lease.try_acquire(1)
                    } else {
                        limiter.try_acquire(1)
                    };
                    granted += u64::from(decision.is_ok());
                }
                granted
            });
            assert!(granted <= bound(100, 10_000, start), "{kind}");
        }
    }
}

#[test]
fn growth_sweeps_and_changes_of_quota_lose_no_debit() {
    const KEYS: u64 = 3_000;
    for kind in kinds_and_a_pair() {
        let quotas = ["", "queue 9"].map(|queue| quota(&format!("5/s {kind} {queue}")));
        let (limiter, _) = keyed::<String>(&quotas[0].to_string());
        let granted = sum_over_threads(4, |thread| {
            count(2 * KEYS, |call| {
                let key = format!("{:0>1$}", call / 2, 30 + call as usize / 2 % 20);
                match (thread, call % 1_000) {
                    (0, 0) => limiter
                        .set_quota(quotas[call as usize / 1_000 % 2].clone())
                        .unwrap(),
                    (1, 0) => limiter.sweep(),
                    (2, ..50) => limiter.set_key_quota(&key, quotas[1].clone()).unwrap(),
                    (3, ..25) => drop(limiter.remove_key_quota(&key).unwrap()),
                    _ => {}
                }
                match thread {
                    0 => limiter.try_acquire_batch([(&key, 1)])[0].is_ok(),
                    _ => limiter.try_acquire(&key, 1).is_ok(),
                }
            })
        });
        assert_eq!(granted, 5 * KEYS, "{kind}");
        assert_eq!((limiter.len() + limiter.stats().overrides) as u64, KEYS);
    }
}

#[test]
fn changes_of_a_lone_quota_lose_no_debit() {
    for kind in kinds_and_a_pair() {
        let quotas = ["", "queue 9"].map(|queue| quota(&format!("20000/s {kind} {queue}")));
        let (limiter, _) = lone(&quotas[0].to_string());
        let granted = sum_over_threads(4, |thread| {
            count(8_000, |call| {
                if thread < 2 {
                    limiter
                        .set_quota(quotas[call as usize % 2].clone())
                        .unwrap();
                }
                limiter.try_acquire(1).is_ok()
            })
        });
        assert_eq!(granted, 20_000, "{kind}");
    }
}

#[test]
fn evictions_racing_refunds_mint_nothing() {
    for kind in kinds_and_a_pair() {
        let (limiter, _) = keyed::<u64>(&format!("1/h {kind}"));
        let holders = [const { AtomicU64::new(0) }; 8];
        let granted = sum_over_threads(4, |thread| {
            count(if thread == 0 { 200 } else { 20_000 }, |call| {
                if thread == 0 {
                    limiter.sweep();
                }
                let (key, holders) = (call % 8, &holders[call as usize % 8]);
                let granted = limiter.try_acquire(&key, 1).is_ok();
                if granted {
                    assert_eq!(holders.fetch_add(1, Relaxed), 0, "{kind}");
                    assert_eq!(limiter.available(&key), 0, "{kind}");
                    holders.fetch_sub(1, Relaxed);
                    limiter.refund(&key, 1);
                }
                granted
            })
        });
        limiter.sweep();
        assert!(granted > 0 && limiter.is_empty(), "{kind}");
    }
}

#[test]
fn every_key_keeps_its_bound_while_keys_churn_past_the_cap() {
    let (limiter, clock) = capped::<usize>("1/s burst 2", 64);
    let totals: Vec<_> = (0..256).map(|_| AtomicU64::new(0)).collect();
    sum_over_threads(4, |thread| {
        let mut rng = Rng::with_seed(thread);
        count(20_000, |call| {
            let key = rng.usize(..256);
            if call % 1_000 == 0 {
                clock.advance(ms(rng.u64(..3_000)));
            }
            let granted = limiter.try_acquire(&key, 1).is_ok();
            let total = totals[key].fetch_add(granted.into(), Relaxed) + u64::from(granted);
            assert!(total <= 2 + clock.elapsed().as_secs() && limiter.len() <= 64);
            granted
        })
    });
    let stats = limiter.stats();
    assert!(stats.overflow_calls > 0 && stats.evicted > 0, "{stats:?}");
    clock.advance(secs(2));
    limiter.sweep();
    assert!(limiter.is_empty());
}
