//! Going through a table's keys while it changes.

use std::cell::Cell;
use std::sync::OnceLock;

use penstock::KeyedLimiter;

use crate::keyed;

const KEPT: u64 = 500;

fn with_kept_keys() -> KeyedLimiter<u64> {
    let (limiter, _) = keyed("5/h");
    (0..KEPT).for_each(|key| limiter.charge(&key, 2).unwrap());
    limiter
}

/// Enough keys to split the table several times.
fn grow(limiter: &KeyedLimiter<u64>) {
    (KEPT..12_000).for_each(|key| limiter.charge(&key, 1).unwrap());
}

fn shrink(limiter: &KeyedLimiter<u64>) {
    (KEPT..12_000).for_each(|key| limiter.reset(&key));
    limiter.sweep();
}

/// Calls `meanwhile` with the number of each visit.
#[track_caller]
fn meets_each_kept_key_once(limiter: &KeyedLimiter<u64>, mut meanwhile: impl FnMut(u64)) {
    let (mut met, mut visits) = (Vec::new(), 0);
    limiter.for_each(|&key, standing| {
        meanwhile(visits);
        visits += 1;
        if key < KEPT {
            assert!(standing.iter().all(|limit| limit.remaining() == 3));
            met.push(key);
        }
    });
    met.sort_unstable();
    assert!(met.into_iter().eq(0..KEPT));
}

#[test]
fn shards_may_be_joined_and_split_between_any_two_visits() {
    for at in [0, 4_000, 9_000] {
        for grows_again in [false, true] {
            let limiter = with_kept_keys();
            grow(&limiter);
            meets_each_kept_key_once(&limiter, |visit| {
                if visit == at {
                    // Two halves are joined only when few keys are left in them.
                    shrink(&limiter);
                    grows_again.then(|| grow(&limiter));
                }
            });
        }
    }
}

#[test]
fn another_thread_may_grow_and_shrink_the_table() {
    let limiter = with_kept_keys();
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            for _ in 0..4 {
                grow(&limiter);
                shrink(&limiter);
            }
        });
        while !churn.is_finished() {
            meets_each_kept_key_once(&limiter, |_| ());
        }
    });
}

#[test]
fn a_panic_in_a_keys_clone_passes_through_although_its_drop_calls_the_limiter() {
    #[derive(PartialEq, Eq, Hash)]
    struct Touchy(u8);

    static LIMITER: OnceLock<KeyedLimiter<Touchy>> = OnceLock::new();
    thread_local! {
        /// The clones that succeed before one panics.
        static CLONES: Cell<u32> = const { Cell::new(u32::MAX) };
        static CALLS: Cell<u32> = const { Cell::new(0) };
    }

    impl Clone for Touchy {
        fn clone(&self) -> Self {
            assert!(CLONES.replace(CLONES.get().wrapping_sub(1)) > 0);
            Self(self.0)
        }
    }

    impl Drop for Touchy {
        fn drop(&mut self) {
            if std::thread::panicking() && self.0 < 9 {
                // A key that is not held takes its shard's lock.
                LIMITER
                    .get()
                    .unwrap()
                    .try_acquire(&Touchy(9 + self.0), 1)
                    .unwrap();
                CALLS.set(CALLS.get() + 1);
            }
        }
    }

    let limiter = LIMITER.get_or_init(|| keyed("5/h").0);
    (0..3).for_each(|key| limiter.charge(&Touchy(key), 1).unwrap());
    let visit = std::thread::spawn(move || {
        CLONES.set(2);
        let outcome = std::panic::catch_unwind(|| limiter.for_each(|_, _| ()));
        (outcome.is_err(), CALLS.get())
    });
    crate::eventually(|| visit.is_finished());
    assert_eq!(visit.join().unwrap(), (true, 2));
}
