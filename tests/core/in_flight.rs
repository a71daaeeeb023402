//! Permits for what is in flight.

use std::panic::{catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use penstock::{ErrorKind, InFlightLimiter};

use crate::{eventually, sum_over_threads};

#[test]
fn a_limit_of_zero_is_refused() {
    let error = InFlightLimiter::<u8>::new(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
}

#[test]
fn each_key_has_its_own_places_and_a_refusal_takes_none() {
    let limiter = InFlightLimiter::<String>::new(2).unwrap();
    let keys: Vec<_> = (0..100).map(|len| "k".repeat(len)).collect();
    let enter = |key: &String| limiter.try_acquire(key.as_str()).ok();
    let mut permits: Vec<_> = (0..3).flat_map(|_| &keys).filter_map(enter).collect();
    assert_eq!(permits.len(), 200);
    permits.truncate(100);
    assert!(keys.iter().all(|key| limiter.in_flight(key) == 1));
    permits.truncate(10);
    limiter.sweep();
    assert_eq!(limiter.len(), 10);
}

#[test]
fn a_permit_is_freed_by_a_panic_and_can_outlive_its_thread_and_its_handle() {
    let limiter = Arc::new(InFlightLimiter::<u8>::new(1).unwrap());
    let panicked = catch_unwind(|| {
        let _permit = limiter.try_acquire(&0).unwrap();
        resume_unwind(Box::new(()));
    });
    assert!(panicked.is_err() && limiter.in_flight(&0) == 0);

    let same = limiter.clone();
    let permit = std::thread::spawn(move || same.try_acquire_owned(&0)).join();
    assert!(limiter.try_acquire(&0).is_err());
    drop(limiter);
    drop(permit.unwrap().unwrap());
}

#[test]
fn no_permit_is_lost_or_minted_while_the_table_grows_and_shrinks() {
    let limiter = InFlightLimiter::<u64>::new(2).unwrap();
    let inside = [0; 4].map(AtomicU32::new);
    let granted = sum_over_threads(4, |thread| {
        let (mut granted, mut crowd) = (0, Vec::new());
        for call in 0..12_000 {
            let key = call % 4;
            if let Ok(_permit) = limiter.try_acquire(&key) {
                assert!(inside[key as usize].fetch_add(1, SeqCst) < 2);
                crowd.push(limiter.try_acquire(&((thread + 1) << 32 | call)).unwrap());
                inside[key as usize].fetch_sub(1, SeqCst);
                granted += 1;
            }
            if call % 3_000 == 0 {
                crowd.clear();
                limiter.sweep();
            }
        }
        granted
    });
    limiter.sweep();
    assert!(granted > 0 && limiter.is_empty());
}

/// It takes a few seconds, since this limiter has no mock clock.
#[test]
fn limiters_that_are_called_in_turn_both_drop_their_idle_keys() {
    let limiters = [(); 2].map(|()| InFlightLimiter::<u32>::new(1).unwrap());
    let call = |key| limiters.iter().for_each(|one| drop(one.try_acquire(&key)));
    (0..100).for_each(call);
    eventually(|| {
        (0..16).for_each(|_| call(0));
        limiters.iter().all(|limiter| limiter.len() <= 1)
    });
}
