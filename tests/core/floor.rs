//! Calls that meet the cap's floor while they do something else.

use penstock::{Reason, try_acquire_all};

use crate::{capped, lone, secs};

#[test]
fn a_claim_that_only_the_floor_denies_starts_no_block() {
    let ((table, clock), (global, _)) = (capped::<u32>("1/h block 2h", 8), lone("99/h"));
    (0..9).for_each(|key| _ = table.take_up_to(&key, 1));
    for key in 100..140 {
        let denied = try_acquire_all(&[&global.claim(1), &table.claim(&key, 1)]).unwrap_err();
        assert_eq!(denied.reason(), Reason::Exhausted);
        assert!(table.len() <= 8 && table.stats().overrides == 0);
    }
    clock.advance(secs(86_400));
    table.sweep();
    assert_eq!((table.len(), global.available()), (0, 99));
}

#[cfg(feature = "tokio")]
#[test]
fn new_keys_do_not_each_search_a_table_full_of_waiters() {
    let (table, clock) = capped::<u32>("1000/h", 1_000);
    let (keys, mut tasks) = (Vec::from_iter(0..999), crate::tasks::Tasks::new(&clock));
    for key in &keys {
        table.take_up_to(key, 1);
        tasks.spawn(table.acquire(key, 1_000));
    }
    let mut searches = 0;
    for key in 1_000..2_000 {
        let before = table.stats().displaced;
        table.charge(&key, 1).unwrap();
        searches += u32::from(table.stats().displaced > before);
        assert!(table.len() <= 1_200);
    }
    assert!((1..100).contains(&searches), "{searches}");
}

#[cfg(feature = "tokio")]
#[test]
fn a_cap_that_waiters_lifted_comes_down_again_during_a_flood() {
    let (table, clock) = capped::<u32>("1000/h", 40);
    let (keys, mut tasks) = (Vec::from_iter(0..80), crate::tasks::Tasks::new(&clock));
    for key in &keys {
        table.take_up_to(key, 1);
        tasks.spawn(table.acquire(key, 1_000));
    }
    assert_eq!(table.len(), 80);
    drop(tasks);
    (100..300).for_each(|key| table.charge(&key, 1).unwrap());
    for key in 300..500 {
        table.charge(&key, 1).unwrap();
        assert!(table.len() <= 40);
    }
}
