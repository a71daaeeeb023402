//! One bucket.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use penstock_loom::{Claim, Limiter, Standing, try_acquire_all};

use crate::{check, check_with_pauses, check_within, drained, lone, ms, race, spawn, take};

/// Loom switches threads only at its own operations. On any other atomics, this would see one
/// order of the two calls.
#[test]
fn canary_the_limiter_runs_on_looms_atomics() {
    static OUTCOMES: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());
    check(|| {
        let outcome = race(&lone("1/s").0, take, take);
        OUTCOMES.lock().unwrap().insert(outcome);
    });
    assert_eq!(*OUTCOMES.lock().unwrap(), [(0, 1), (1, 0)].into());
}

/// Loom finds a race between two calls that each hold alone.
#[test]
#[should_panic(expected = "both saw the token")]
fn canary_a_look_and_then_a_take_is_found_to_race() {
    check(|| {
        let look_then_take =
            |limiter: &Limiter| assert!(limiter.available() == take(limiter), "both saw the token");
        race(&lone("1/s").0, look_then_take, look_then_take);
    });
}

/// Guard: `Cell::replace` compares before it swaps.
#[test]
fn the_last_token_has_one_winner() {
    for quota in ["1/s", "1/s fixed", "1/s sliding", "1/s log", "1/s and 5/h"] {
        check(move || {
            let (first, second) = race(&lone(quota).0, take, take);
            assert_eq!(first + second, 1);
        });
    }
}

/// Guard: `Cell::replace` compares before it swaps.
#[test]
fn a_refill_is_credited_once() {
    check_within(4, || {
        let (limiter, clock) = drained("1/s burst 5");
        clock.advance(ms(1_000));
        let racers = [spawn(&limiter, take), spawn(&limiter, take)];
        clock.advance(ms(1_000));
        let granted: u64 = racers.map(|racer| racer.join().unwrap()).iter().sum();
        assert!(granted >= 1);
        assert_eq!(granted + limiter.available(), 2);
    });
}

/// Guard: `Cell::replace` compares before it swaps, so a word dated by an old time cannot replace
/// a newer one.
#[test]
fn a_stale_time_mints_nothing() {
    for quota in ["1/s", "1/s stepped", "1/s log"] {
        check(move || {
            let (limiter, clock) = lone(quota);
            let later = move |limiter: &Limiter| {
                clock.advance(ms(10_000));
                take(limiter)
            };
            let (stalled, later) = race(&limiter, take, later);
            // One token at the start, and one after the pause.
            let left = limiter.available();
            assert!((1..=2).contains(&(stalled + later + left)));
            assert_eq!(left, 0);
        });
    }
}

/// Guard: the driver doubts a denial that it made at the time of a race which it lost.
#[test]
fn a_pre_empted_thread_is_not_denied_what_is_due() {
    for quota in ["1/s burst 3", "9/s and 1/s burst 3"] {
        check(move || {
            let (limiter, clock) = lone(quota);
            let later = move |limiter: &Limiter| {
                clock.advance(ms(10_000));
                take(limiter)
            };
            assert_eq!(race(&limiter, take, later), (1, 1));
        });
    }
}

/// Guard: `Try::on_words` doubts a denial before it stores the words again to report them.
#[test]
fn a_pre_empted_call_for_a_receipt_is_not_denied_what_is_due() {
    check_within(2, || {
        let (limiter, clock) = lone("9/s and 1/s burst 3");
        let first = |limiter: &Limiter| limiter.try_acquire_refundable(1).is_ok();
        let later = move |limiter: &Limiter| {
            clock.advance(ms(10_000));
            take(limiter)
        };
        assert_eq!(race(&limiter, first, later), (true, 1));
    });
}

/// Guards: `Try::on_words` reads the further words again after the first, and with an acquire.
#[test]
fn a_look_never_mixes_the_words_of_two_states() {
    check(|| {
        let (limiter, _) = lone("9/s and 7/h and 5/day");
        let look =
            |limiter: &Limiter| Vec::from_iter(limiter.standing().iter().map(|l| l.remaining()));
        let (_, seen) = race(&limiter, take, look);
        assert!(seen == [9, 7, 5] || seen == [8, 6, 4], "{seen:?}");
    });
}

/// Guards: `Try::on_words` compares the further words once it holds the slot, and `Held` puts its word
/// back with a release. The refund here leaves the first word as it is.
#[test]
fn a_change_to_the_second_word_alone_is_not_overwritten() {
    check(|| {
        let (limiter, clock) = lone("5/s and 3/day fixed");
        limiter.try_acquire(2).unwrap();
        clock.advance(ms(10_000));
        limiter.refund(0);
        assert_eq!(race(&limiter, take, |limiter| limiter.refund(1)).0, 1);
        assert_eq!(limiter.available(), 1);
    });
}

/// Guard: `Lease::drop` refunds what is held.
#[test]
fn leases_neither_mint_nor_lose() {
    check(|| {
        let (limiter, _) = lone("3/s");
        let use_a_lease = |limiter: &Limiter| limiter.lease(2).try_acquire(1).is_ok();
        assert_eq!(race(&limiter, use_a_lease, use_a_lease), (true, true));
        assert_eq!(limiter.available(), 1);
    });
}

/// Guard: `SetRemaining` is one operation, and not a read and then an adjustment.
#[test]
fn a_call_racing_set_remaining_is_counted_before_it_or_after() {
    for quota in ["5/s", "5/s and 9/h"] {
        check(move || {
            let (limiter, _) = lone(quota);
            let set = |limiter: &Limiter| limiter.set_remaining(0, 2).unwrap();
            let take = |limiter: &Limiter| limiter.try_acquire(1).unwrap().remaining();
            let ((), left) = race(&limiter, set, take);
            assert!(matches!((left, limiter.available()), (4, 2) | (1, 1)));
        });
    }
}

/// Guard: `Single::run_locked` decides before it lets another call change the quota back.
#[test]
fn a_call_under_a_plan_racing_a_plain_one_is_decided_under_its_own_quota() {
    check_within(2, || {
        let (limiter, _) = lone("3/s");
        let planned = |limiter: &Limiter| {
            let plan = "9/s".parse().unwrap();
            limiter
                .with_quota(&plan)
                .try_acquire(1)
                .unwrap()
                .remaining()
        };
        let plain = |limiter: &Limiter| limiter.try_acquire(1).unwrap().remaining();
        assert!(matches!(race(&limiter, planned, plain), (8, 1) | (7, 2)));
    });
}

fn is_of_one_moment(standing: fn(&Limiter) -> Standing) {
    check_within(3, move || {
        let (limiter, _) = lone("9/s fixed and 7/h fixed");
        let look = move |limiter: &Limiter| {
            Vec::from_iter(standing(limiter).iter().map(|l| l.remaining()))
        };
        // Each word comes back to what it was, the first by the refund and the second by the take.
        let (seen, _) = race(&limiter, look, |limiter| {
            take(limiter);
            limiter.refund(1);
            take(limiter)
        });
        assert!(seen == [9, 7] || seen == [8, 6], "{seen:?}");
    });
}

/// Guard: `Try::on_words` stores the words again before it reports them.
#[test]
fn a_standing_of_joined_limits_is_of_one_moment() {
    is_of_one_moment(Limiter::standing);
}

/// Guard: a `Step` reports if it keeps a receipt.
#[test]
fn the_receipt_for_a_claim_of_nothing_is_of_one_moment() {
    is_of_one_moment(|limiter| {
        let claim = limiter.claim(0).refundable();
        try_acquire_all(&[&claim]).unwrap();
        claim.into_receipt().unwrap().standing().clone()
    });
}

/// A take stalls on a new log. Another caller takes the token, and a period later leaves the log `emptied`.
fn is_not_backdated(emptied: fn(&Limiter)) {
    check_with_pauses(&[1], move || {
        let (limiter, clock) = lone("1/s log");
        // loom does not see this one, so it orders nothing.
        let is_empty = Arc::new(AtomicBool::new(false));
        let seen = is_empty.clone();
        let stalled = move |limiter: &Limiter| take(limiter) == 1 && seen.load(Relaxed);
        let (is_last, was_drained) = race(&limiter, stalled, move |limiter| {
            let was_drained = take(limiter) == 1;
            clock.advance(ms(1_001));
            if was_drained {
                emptied(limiter);
            }
            is_empty.store(true, Relaxed);
            was_drained
        });
        assert!(!(is_last && was_drained) || limiter.available() == 0);
    });
}

/// Guard: `ShortLog::remove` dates the tokens that it frees.
#[test]
fn a_take_that_stalls_while_a_log_is_refunded_whole_is_not_backdated() {
    is_not_backdated(|limiter| limiter.refund(take(limiter)));
}

fn visit_the_heap(limiter: &Limiter) {
    limiter.block(ms(1)).unwrap();
    // On the heap, a look drops the entries that have expired.
    let _ = limiter.standing();
    limiter.unblock();
}

/// Guard: `Log::pack` dates the tokens of an empty log.
#[test]
fn a_take_that_stalls_while_a_log_visits_the_heap_is_not_backdated() {
    is_not_backdated(visit_the_heap);
}

/// Guard: `Log::pack` dates every free token. Otherwise the words are again those that the stalled
/// take read, since the last grant expires at the same moment as the first.
#[test]
fn a_take_that_stalls_for_exactly_a_logs_period_is_not_backdated() {
    for takes_and_refunds in [false, true] {
        check_with_pauses(&[1], move || {
            let (limiter, clock) = lone("2/s log");
            take(&limiter);
            // loom does not see this one, so it orders nothing.
            let is_empty = Arc::new(AtomicBool::new(false));
            let seen = is_empty.clone();
            let stalled = move |limiter: &Limiter| take(limiter) == 1 && seen.load(Relaxed);
            let (is_last, was_drained) = race(&limiter, stalled, move |limiter| {
                let was_drained = take(limiter) == 1;
                clock.advance(ms(1_000));
                let taken = if takes_and_refunds { take(limiter) } else { 0 };
                visit_the_heap(limiter);
                limiter.refund(taken);
                is_empty.store(true, Relaxed);
                was_drained
            });
            assert!(!(is_last && was_drained) || limiter.available() == 1);
        });
    }
}
