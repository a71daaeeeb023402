//! Permits for what is in flight.

use std::sync::Arc;

use penstock_loom::{InFlightLimiter, OwnedPermit};

use crate::{check_within, race};

type Shared = Arc<InFlightLimiter<u8>>;

fn limiter(max: u32) -> Arc<Shared> {
    Arc::new(Arc::new(InFlightLimiter::new(max).unwrap()))
}

fn enter(key: u8) -> impl Fn(&Shared) -> Option<OwnedPermit<u8>> {
    move |limiter| limiter.try_acquire_owned(&key).ok()
}

/// Guards: `insert` looks for the key again under the lock, and `update` compares before it swaps.
#[test]
fn the_last_permit_has_one_winner() {
    // Among these numbers of other keys are some that leave the shard room for two more.
    for (others, is_known) in [(0, true), (0, false), (5, false), (6, false), (9, false)] {
        check_within(1, move || {
            let limiter = limiter(1);
            let _others = Vec::from_iter((1..=others).map(|key| enter(key)(&limiter)));
            if is_known {
                enter(0)(&limiter);
            }
            let (first, second) = race(&limiter, enter(0), enter(0));
            assert_ne!(first.is_some(), second.is_some());
            drop((first, second));
            assert_eq!(limiter.in_flight(&0), 0);
        });
    }
}

/// Guard: `update` follows a key that has moved.
#[test]
fn a_permit_that_is_returned_during_a_rebuild_is_not_lost() {
    check_within(3, || {
        let limiter = limiter(1);
        let permit = enter(0)(&limiter);
        race(&limiter, enter(1), |_| drop(permit));
        assert_eq!(limiter.in_flight(&0), 0);
    });
}

/// Guard: `Slot::vacate` leaves its mark only on the word that it has moved.
#[test]
fn a_permit_that_is_taken_during_a_rebuild_counts() {
    check_within(2, || {
        let limiter = limiter(2);
        let _first = enter(0)(&limiter);
        let (_other, second) = race(&limiter, enter(1), enter(0));
        assert!(second.is_some() && enter(0)(&limiter).is_none());
    });
}

/// Guards: a key with a permit out is not idle, and `Slot::vacate` marks a word only if it is still
/// the one that was found idle.
#[test]
fn a_permit_that_is_taken_during_a_sweep_counts() {
    check_within(2, || {
        let limiter = limiter(1);
        enter(0)(&limiter);
        let ((), permit) = race(&limiter, |limiter| limiter.sweep(), enter(0));
        assert!(permit.is_some() && enter(0)(&limiter).is_none());
        drop(permit);
        limiter.sweep();
        assert!(limiter.is_empty());
    });
}
