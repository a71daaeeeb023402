//! Model checks of the holder of drawn tokens, which stripes and leases on Redis share.
//!
//! No model has a cap on its duration, permutations or pre-emptions. Each one's comment names the
//! guard without which it fails.

use std::sync::Arc;

use loom::model::Builder;
use loom::thread;
use penstock_loom::TokenPool;

/// Runs `first` and `second` at once on a pool of `tokens` that expire at the time 10, and gives
/// `check` their results and the tokens that are left.
fn race(
    tokens: u64,
    first: fn(&TokenPool) -> u64,
    second: fn(&TokenPool) -> u64,
    check: fn([u64; 3]),
) {
    let mut builder = Builder::new();
    (builder.max_duration, builder.max_permutations) = (None, None);
    (builder.preemption_bound, builder.checkpoint_file) = (None, None);
    // Loom finds some orders only when a side starts on the model's own thread.
    for swapped in [false, true] {
        builder.check(move || {
            let pool = Arc::new(TokenPool::default());
            assert_eq!(pool.replace(tokens, 10), 0);
            let (here, there) = if swapped {
                (second, first)
            } else {
                (first, second)
            };
            let shared = pool.clone();
            let other = thread::spawn(move || there(&shared));
            let mut results = [here(&pool), other.join().unwrap(), pool.drain()];
            if swapped {
                results.swap(0, 1);
            }
            check(results);
        });
    }
}

fn taken(pool: &TokenPool, cost: u64, now: u64) -> u64 {
    pool.take(cost, now).map_or(0, |_| cost)
}

/// Guard: `take` commits by compare-and-swap.
#[test]
fn two_callers_share_no_token() {
    let take = |pool: &TokenPool| taken(pool, 2, 0);
    race(3, take, take, |[a, b, left]| {
        assert_eq!((a + b, left), (2, 1));
    });
}

/// Guard: `drain` is one swap.
#[test]
fn a_token_is_granted_or_given_back_and_never_both() {
    let take = |pool: &TokenPool| taken(pool, 1, 0) + taken(pool, 1, 0);
    race(3, take, TokenPool::drain, |[granted, back, left]| {
        assert_eq!((granted + back, left), (3, 0));
    });
}

/// Guard: `replace` drains before it moves the expiry.
#[test]
fn an_expired_token_does_not_live_on_under_the_next_expiry() {
    let (take, renew) = (
        |s: &TokenPool| taken(s, 1, 10),
        |s: &TokenPool| s.replace(2, 20),
    );
    race(2, take, renew, |[granted, back, left]| {
        assert_eq!((back, granted + left), (2, 2));
    });
}

/// Guard: `replace` publishes the expiry before the tokens.
#[test]
fn a_new_token_is_not_taken_under_an_older_and_later_expiry() {
    let (take, renew) = (
        |s: &TokenPool| taken(s, 1, 7),
        |s: &TokenPool| s.replace(2, 5),
    );
    race(0, take, renew, |results| assert_eq!(results, [0, 0, 2]));
}

/// Guard: `replace` adds its tokens, where a store would overwrite another's.
#[test]
fn two_draws_at_once_lose_no_token() {
    let renew = |pool: &TokenPool| pool.replace(2, 10);
    race(1, renew, renew, |[a, b, left]| assert_eq!(a + b + left, 5));
}
