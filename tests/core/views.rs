//! Every verb under a plan, settling, and setting a balance.

use penstock::{Claim, Denied, ErrorKind, Quota, Reason, Standing, acquire_all, try_acquire_all};

use crate::tasks::{Tasks, waiting_for};
use crate::{KINDS, drained, keyed, lone, ms, quota, secs, sum_over_threads};

fn used(standing: Standing) -> Vec<u64> {
    standing.iter().map(|limit| limit.used()).collect()
}

fn reason<T: std::fmt::Debug>(result: Result<T, Denied>) -> Reason {
    result.unwrap_err().reason()
}

/// Runs `$body` on a `Limiter`, a striped one and a key. `$call!(target.verb(..))` adds the key.
macro_rules! on_each_limiter {
    ($text:expr, |$limiter:ident, $clock:ident, $call:ident| $body:block) => {
        on_each_limiter!(@with ($), $text, $limiter, $clock, $call, $body)
    };
    (@with ($d:tt), $text:expr, $limiter:ident, $clock:ident, $call:ident, $body:block) => {{
        for is_striped in [false, true] {
            macro_rules! $call {
                ($d on:ident.$d verb:ident($d($d arg:expr),*)) => { $d on.$d verb($d($d arg),*) };
            }
            let $clock = penstock::MockClock::new();
            let builder = penstock::Limiter::builder(quota($text)).clock($clock.clone());
            let $limiter = if is_striped { builder.striped() } else { builder }.build().unwrap();
            $body
        }
        {
            macro_rules! $call {
                ($d on:ident.$d verb:ident($d($d arg:expr),*)) => { $d on.$d verb("key", $d($d arg),*) };
            }
            let ($limiter, $clock) = keyed::<String>($text);
            $body
        }
    }};
}
pub(crate) use on_each_limiter;

#[test]
fn every_verb_works_under_the_plan() {
    let plan = quota("1000/day fixed");
    on_each_limiter!("5/day fixed", |limiter, clock, call| {
        let view = limiter.with_quota(&plan);
        assert_eq!(call!(view.available()), 1_000);
        assert_eq!(call!(view.try_acquire(10)).unwrap().remaining(), 990);
        let receipt = call!(view.try_acquire_refundable(100)).unwrap();
        call!(view.refund_grant(receipt, 90)).unwrap();
        call!(view.acquire_blocking(10)).unwrap();
        call!(view.acquire_blocking_within(10, ms(0))).unwrap();
        try_acquire_all(&[&call!(view.claim(10))]).unwrap();
        assert_eq!(call!(view.take_up_to(10)), 10);
        call!(view.charge(60)).unwrap();
        call!(view.refund(20)).unwrap();
        assert_eq!(used(call!(view.standing()).unwrap()), [100]);

        let mut tasks = Tasks::new(&clock);
        tasks.spawn(call!(view.acquire(900)));
        tasks.spawn(call!(view.acquire(500)));
        clock.advance(secs(86_400));
        tasks.run();
        assert_eq!(tasks.grants(), [(0, 0), (1, 86_400_000)]);

        // A plain call moves it back, and the plan's count is kept.
        assert_eq!(limiter.quota(), quota("5/day fixed"));
        assert_eq!(reason(call!(limiter.try_acquire(1))), Reason::Exhausted);
        assert_eq!(call!(view.available()), 500);
        assert_eq!(call!(limiter.standing()).quota(), limiter.quota());
        call!(view.reset()).unwrap();
        assert_eq!(call!(view.available()), 1_000);
    });
}

#[test]
fn a_new_quota_waits_for_a_plain_call() {
    let plan = quota("100/h");
    on_each_limiter!("5/h", |limiter, _clock, call| {
        let view = limiter.with_quota(&plan);
        call!(view.try_acquire(10)).unwrap();
        limiter.set_quota(quota("20/h")).unwrap();
        assert_eq!(call!(limiter.available()), 90);
        assert_eq!(call!(limiter.try_acquire(1)).unwrap().remaining(), 9);
    });
}

#[test]
fn a_plan_that_is_out_of_range_is_refused_by_every_verb_and_changes_nothing() {
    let (bad, (empty, _)) = (Quota::per_second(5).burst(0), drained("1/h"));
    on_each_limiter!("10/h", |limiter, clock, call| {
        let receipt = || call!(limiter.try_acquire_refundable(1)).unwrap();
        for view in [
            limiter.with_quota(&bad),
            limiter.background(1).with_quota(&bad),
        ] {
            let claim = call!(view.claim(1));
            let claims: [&dyn Claim; 2] = [&claim, &empty.claim(1)];
            let mut tasks = Tasks::new(&clock);
            tasks.spawn(call!(view.acquire(1)));
            tasks.spawn(acquire_all(&claims));
            let reasons = [
                reason(call!(view.try_acquire(1))),
                reason(call!(view.try_acquire_refundable(0))),
                reason(call!(view.acquire_blocking(1))),
                reason(try_acquire_all(&claims)),
                tasks.denial(0).1.reason(),
                tasks.denial(1).1.reason(),
            ];
            assert_eq!(reasons, [Reason::InvalidQuota; 6]);
            assert_eq!((call!(view.available()), call!(view.take_up_to(1))), (0, 0));
            let results = [
                call!(view.standing()).map(drop),
                call!(view.refund(1)),
                call!(view.refund_grant(receipt(), 1)),
                call!(view.settle(receipt(), 0)),
                call!(view.charge(1)),
                call!(view.set_remaining(0, 0)),
                call!(view.block(secs(1))),
                call!(view.unblock()),
                call!(view.reset()),
            ];
            assert!(results.iter().all(|result| *result == bad.validate()));
        }
        assert_eq!(call!(limiter.available()), 6);
    });
}

#[test]
fn waiters_under_two_plans_do_not_take_turns_to_change_the_quota() {
    let (slow, fast) = (quota("1/s"), quota("10/s burst 1"));
    on_each_limiter!("1/h", |limiter, clock, call| {
        let (slow, fast) = (limiter.with_quota(&slow), limiter.with_quota(&fast));
        call!(slow.try_acquire(1)).unwrap();
        let mut tasks = Tasks::new(&clock);
        tasks.spawn(call!(slow.acquire(1)));
        tasks.spawn(call!(fast.acquire(1)));
        tasks.run_until(200);
        assert_eq!(tasks.grants(), [(0, 100), (1, 200)]);
    });
}

#[test]
fn a_late_settlement_reaches_a_key_that_was_dropped() {
    let plan = quota("1000000/day");
    for default in ["unlimited", "10/s"] {
        let (limiter, clock) = keyed::<String>(default);
        let view = limiter.with_quota(&plan);
        let receipt = view.try_acquire_refundable("a", 1).unwrap();
        clock.advance(secs(30));
        limiter.sweep();
        assert!(limiter.is_empty());
        limiter.settle("a", receipt, 500_001).unwrap();
        view.charge("b", 500_000).unwrap();
        assert_eq!(["a", "b"].map(|key| view.available(key)), [500_000; 2]);
    }
}

#[test]
fn a_settlement_moves_no_key_back_to_an_old_quota() {
    let (free, pro) = (quota("100/day fixed"), quota("1000/day fixed"));
    on_each_limiter!("1/s", |limiter, _clock, call| {
        let (old, new) = (limiter.with_quota(&free), limiter.with_quota(&pro));
        let [over, under] = [20; 2].map(|cost| call!(old.try_acquire_refundable(cost)).unwrap());
        call!(new.try_acquire(1)).unwrap();
        call!(old.settle(over, 300)).unwrap();
        call!(limiter.settle(under, 5)).unwrap();
        let standing = call!(limiter.standing());
        assert_eq!((standing.quota(), used(standing)), (pro.clone(), vec![306]));
    });

    let (limiter, clock) = keyed::<u8>("10/s");
    let receipt = limiter.try_acquire_refundable(&0, 1).unwrap();
    clock.advance(secs(30));
    limiter.sweep();
    limiter.set_quota(pro).unwrap();
    limiter.settle(&0, receipt, 101).unwrap();
    assert_eq!(limiter.available(&0), 900);
}

#[test]
fn a_settlement_gives_back_nothing_that_time_has_and_refuses_too_deep_a_debt() {
    for kind in KINDS {
        let (limiter, clock) = lone(&format!("10/s {kind}"));
        let [late, huge] = [4; 2].map(|cost| limiter.try_acquire_refundable(cost).unwrap());
        clock.advance(secs(2));
        limiter.try_acquire(7).unwrap();
        limiter.settle(late, 0).unwrap();
        let error = limiter.settle(huge, u64::MAX).unwrap_err();
        assert_eq!(
            (error.kind(), limiter.available()),
            (ErrorKind::DebtLimit, 3),
            "{kind}"
        );
    }
}

#[test]
fn unblock_keeps_the_count_and_lets_the_waiters_go() {
    on_each_limiter!("1000000/30days fixed", |limiter, clock, call| {
        call!(limiter.charge(900_000)).unwrap();
        call!(limiter.block(secs(3_600))).unwrap();
        let mut tasks = Tasks::new(&clock);
        tasks.spawn(call!(limiter.acquire(1)));
        tasks.run_until(10);
        call!(limiter.unblock());
        tasks.run();
        assert_eq!(tasks.grants(), [(0, 10)]);
        assert_eq!(call!(limiter.available()), 99_999);
    });
    let (table, _) = keyed::<u8>("1/s");
    table.unblock(&0);
    assert!(table.is_empty());
}

#[test]
fn used_has_the_debt_and_not_the_waiters() {
    for kind in KINDS {
        let (limiter, clock) = lone(&format!("1000/day {kind} and 5000/week"));
        limiter.charge(600).unwrap();
        let _tasks = waiting_for(&limiter, &clock, &[500]);
        assert_eq!(used(limiter.standing()), [600; 2], "{kind}");
        limiter.charge(700).unwrap();
        assert_eq!(used(limiter.standing()), [1_300; 2], "{kind}");
    }
}

#[test]
fn set_remaining_sets_one_limit_exactly_from_any_balance() {
    for kind in KINDS {
        for (spent, later) in [
            (0, 0),
            (7, 0),
            (35, 0),
            (10, 1_001),
            (10, 1_999),
            (35, 1_500),
        ] {
            for tokens in [0, 1, 5, 9, 10] {
                let (limiter, clock) = lone(&format!("100/day fixed and 10/s {kind}"));
                limiter.charge(spent).unwrap();
                clock.advance(ms(later));
                limiter.set_remaining(1, tokens).unwrap();
                assert_eq!(used(limiter.standing()), [spent, 10 - tokens], "{kind}");
            }
        }
    }
}

#[test]
fn set_remaining_names_what_is_out_of_range_and_wakes_a_waiter() {
    on_each_limiter!("10/h", |limiter, clock, call| {
        call!(limiter.set_remaining(0, 0)).unwrap();
        let mut tasks = Tasks::new(&clock);
        tasks.spawn(call!(limiter.acquire(3)));
        let refusal = |index, tokens| {
            call!(limiter.set_remaining(index, tokens))
                .unwrap_err()
                .to_string()
        };
        assert!(refusal(1, 5).ends_with("index is 1, but the valid range is 0 to 0"));
        assert!(refusal(0, 11).ends_with("tokens is 11, but the valid range is 0 to 10"));
        call!(limiter.set_remaining(0, 4)).unwrap();
        tasks.run();
        assert_eq!((tasks.grants().len(), call!(limiter.available())), (1, 1));
    });
    assert!(lone("unlimited").0.set_remaining(0, 0).is_err());
}

#[test]
fn set_remaining_loses_no_call_that_races_it() {
    let (limiter, _) = lone("50/h and 1000000/day");
    let granted = sum_over_threads(3, |thread| {
        let call = |_: &u32| match thread {
            0 => limiter.set_remaining(0, 50).is_err(),
            _ => limiter.try_acquire(1).is_ok(),
        };
        (0..3_000).filter(call).count() as u64
    });
    assert_eq!(used(limiter.standing())[1], granted);
}
