//! Going through a table's keys while it changes.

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
