//! Waiting for several limiters at once, and waiting through a block.

use penstock::{
    Denied, Granted, KeyedLimiter, Limiter, MockClock, Reason, acquire_all, acquire_all_blocking,
};

use crate::tasks::{Tasks, waiting_for};
use crate::{KINDS, drained, eventually, keyed, ms, quota, secs};

/// Empty buckets on one clock.
fn empty<const N: usize>(texts: [&str; N]) -> ([Limiter; N], MockClock) {
    let clock = MockClock::new();
    let builder = |text| Limiter::builder(quota(text)).clock(clock.clone());
    let limiters = texts.map(|text| builder(text).initial_tokens(0).build().unwrap());
    (limiters, clock)
}

async fn all<const N: usize>(costs: [(&Limiter, u64); N]) -> Result<Granted, Denied> {
    let claims = costs.map(|(limiter, cost)| limiter.claim(cost));
    acquire_all(&claims.each_ref().map(|claim| claim as _)).await
}

#[test]
fn every_claim_is_taken_when_the_last_is_due() {
    let ([fast, slow], clock) = empty(["1/100ms", "1/s"]);
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(all([(&fast, 1), (&slow, 1)]));
    tasks.spawn(fast.acquire(1));
    tasks.run_until(1_000);
    assert_eq!(tasks.grants(), [(1, 100), (0, 1_000)]);
    // Had the fast token been taken before 1 s, another would be there then.
    assert_eq!(fast.available(), 0);
}

async fn as_user(users: &KeyedLimiter<u8>, user: u8, global: &Limiter) -> Result<Granted, Denied> {
    acquire_all(&[&users.claim(&user, 1), &global.claim(1)]).await
}

#[test]
fn a_user_who_is_blocked_or_drained_holds_up_nobody_at_the_global_limit() {
    for (kind, is_blocked) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, false), (kind, true)])
    {
        let (users, clock) = keyed::<u8>("10/s");
        let global = Limiter::builder(quota(&format!("1000/s {kind}"))).clock(clock.clone());
        let global = global.build().unwrap();
        match is_blocked {
            true => users.block(&1, secs(1)).unwrap(),
            false => users.charge(&1, 19).unwrap(),
        }
        let mut tasks = Tasks::new(&clock);
        // More calls than the global limit has tokens.
        (0..1_001).for_each(|_| _ = tasks.spawn(as_user(&users, 1, &global)));
        let others = [
            tasks.spawn(as_user(&users, 2, &global)),
            tasks.spawn(global.acquire(999)),
        ];
        tasks.run_until(1_001);
        assert_eq!(tasks.grants()[..2], others.map(|task| (task, 0)), "{kind}");
        assert_eq!(tasks.grants()[2].0, 0, "{kind}");
    }
}

#[test]
fn a_user_who_stood_aside_comes_back_ahead_of_those_who_came_later() {
    let (users, clock) = keyed::<u8>("1/s");
    let global = Limiter::builder(quota("1/150ms"))
        .clock(clock.clone())
        .build()
        .unwrap();
    users.charge(&1, 1).unwrap();
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(as_user(&users, 1, &global));
    (0..20).for_each(|_| _ = tasks.spawn(global.acquire(1)));
    tasks.run_until(1_200);
    assert_eq!(tasks.grants()[6..], [(7, 900), (0, 1_050), (8, 1_200)]);
}

#[test]
fn tokens_that_are_kept_for_a_caller_leave_the_rest_to_those_behind() {
    let ([window, slow], clock) = empty(["100/s fixed", "1/1500ms"]);
    slow.refund(1);
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(all([(&window, 1), (&slow, 1)]));
    tasks.spawn(window.acquire(99));
    tasks.spawn(window.acquire(1));
    tasks.run_until(900);
    slow.block(ms(400)).unwrap();
    tasks.run_until(2_000);
    assert_eq!(tasks.grants(), [(1, 1_000), (0, 1_300), (2, 2_000)]);
}

#[test]
fn greedy_callers_of_unlike_limiters_cannot_starve_it_in_turns() {
    let texts = [
        "1/100ms",
        "7/s leaky",
        "5/300ms fixed",
        "3/700ms fixed",
        "4/450ms log",
        "9/s sliding",
    ];
    for (first, second) in texts.into_iter().flat_map(|a| texts.map(|b| (a, b))) {
        let ([a, b, c], clock) = empty([first, second, "2/130ms stepped"]);
        let mut tasks = Tasks::new(&clock);
        tasks.spawn(all([(&a, 1), (&b, 1), (&c, 1)]));
        while tasks.ended.is_empty() {
            assert!(tasks.now() <= 3_000, "{first} and {second}");
            _ = [&a, &b, &c]
                .map(|limiter| limiter.try_acquire(3).is_ok() || limiter.take_up_to(9) > 0);
            tasks.run_until(tasks.now() + 1);
        }
        assert_eq!(tasks.grants().len(), 1);
    }
}

#[test]
fn callers_are_served_as_they_came_whatever_the_order_of_their_claims() {
    let ([a, b, c], clock) = empty(["1/100ms"; 3]);
    let mut tasks = Tasks::new(&clock);
    for (first, second) in [(&a, &b), (&b, &a), (&c, &a), (&b, &c), (&c, &b)] {
        tasks.spawn(all([(first, 1), (second, 1)]));
    }
    tasks.run_until(600);
    let expected = [(0, 100), (1, 200), (2, 300), (3, 400), (4, 500)];
    assert_eq!(tasks.grants(), expected);
}

#[test]
fn two_claims_on_one_limiter_add_up() {
    let ([limiter], clock) = empty(["1/100ms burst 5"]);
    let mut tasks = Tasks::new(&clock);
    let too_much = tasks.spawn(all([(&limiter, 3), (&limiter, 3)]));
    tasks.spawn(all([(&limiter, 2), (&limiter, 0), (&limiter, 3)]));
    tasks.spawn(limiter.acquire(1));
    tasks.run_until(600);
    let (time, denied) = tasks.denial(too_much);
    assert_eq!((time, denied.retry_after()), (0, None));
    assert_eq!(tasks.grants(), [(1, 500), (2, 600)]);
}

#[test]
fn a_cancel_takes_nothing_and_frees_every_place() {
    let ([fast, slow], clock) = empty(["1/s", "1/s"]);
    let mut tasks = Tasks::new(&clock);
    let both = tasks.spawn(all([(&fast, 1), (&slow, 1)]));
    tasks.spawn(fast.acquire(1));
    tasks.spawn(slow.acquire(1));
    tasks.run_until(500);
    tasks.cancel(both);
    tasks.run_until(1_000);
    assert_eq!(tasks.grants(), [(2, 1_000), (1, 1_000)]);
}

#[test]
fn callers_of_one_limiter_cannot_starve_a_caller_of_two() {
    for kind in KINDS {
        let text = format!("5/500ms {kind}");
        let ([a, b], clock) = empty([&text, &text]);
        let mut tasks = Tasks::new(&clock);
        tasks.spawn(all([(&a, 5), (&b, 5)]));
        while tasks.ended.is_empty() {
            assert!(tasks.now() <= 1_000, "{kind}");
            assert!(a.try_acquire(1).is_err() && b.try_acquire(1).is_err());
            tasks.run_until(tasks.now() + 1);
        }
        assert_eq!(tasks.grants().len(), 1, "{kind}");
    }
}

#[test]
fn a_full_queue_or_a_cost_that_never_fits_names_its_claim_and_holds_up_no_line() {
    let ([open, bounded], clock) = empty(["1/100ms", "1/s queue 1"]);
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(bounded.acquire(1));
    let no_room = tasks.spawn(all([(&open, 1), (&bounded, 1)]));
    let never = tasks.spawn(all([(&open, 1), (&bounded, 2)]));
    tasks.spawn(open.acquire(1));
    tasks.run_until(100);
    let [no_room, never] = [no_room, never].map(|task| tasks.denial(task).1);
    assert_eq!(no_room.reason(), Reason::QueueFull);
    assert_eq!(never.retry_after(), None);
    assert_eq!((no_room.claim_index(), never.claim_index()), (1, 1));
    assert_eq!(tasks.grants(), [(3, 100)]);
}

#[test]
fn a_cut_that_a_claim_no_longer_fits_ends_the_wait() {
    let ([a, b], clock) = empty(["5/s", "5/s"]);
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(all([(&a, 5), (&b, 5)]));
    tasks.run_until(400);
    b.set_quota(quota("4/s")).unwrap();
    tasks.run();
    assert_eq!((tasks.denial(0).1.claim_index(), a.available()), (1, 2));
}

#[test]
fn threads_that_claim_in_opposite_orders_all_end() {
    let ([a, b], clock) = empty(["1/s burst 1000"; 2]);
    let work = |first: &Limiter, second: &Limiter| {
        (0..25).all(|_| acquire_all_blocking(&[&first.claim(1), &second.claim(1)]).is_ok())
    };
    std::thread::scope(|scope| {
        let orders = [(&a, &b), (&b, &a), (&a, &b), (&b, &a)];
        let threads = orders.map(|(first, second)| scope.spawn(move || work(first, second)));
        for _ in 0..100 {
            clock.advance(ms(1_000));
            std::thread::yield_now();
        }
        eventually(|| threads.iter().all(|thread| thread.is_finished()));
        assert!(threads.into_iter().all(|thread| thread.join().unwrap()));
    });
    assert_eq!((a.available(), b.available()), (0, 0));
}

#[test]
fn a_block_holds_the_line_in_its_order_until_it_ends_or_is_lifted() {
    for (lifted_at, end) in [(None, 1_050), (Some(300), 300)] {
        let (limiter, clock) = drained("2/200ms");
        let mut tasks = waiting_for(&limiter, &clock, &[1, 1, 1]);
        tasks.run_until(50);
        limiter.block(ms(1_000)).unwrap();
        if let Some(time) = lifted_at {
            tasks.run_until(time);
            limiter.reset();
        }
        tasks.run_until(2_000);
        assert_eq!(tasks.grants(), [(0, end), (1, end), (2, end + 100)]);
    }
}

#[test]
fn a_block_ends_the_waits_that_it_makes_too_long() {
    let (limiter, clock) = drained("1/100ms");
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(limiter.acquire_within(1, ms(500)));
    tasks.spawn(limiter.acquire(1));
    limiter.block(ms(1_000)).unwrap();
    tasks.run_until(1_000);
    let (time, denied) = tasks.denial(0);
    assert_eq!((time, denied.reason()), (0, Reason::WaitTooLong));
    assert_eq!(tasks.grants(), [(1, 1_000)]);
}

#[test]
fn a_block_on_one_limiter_holds_a_wait_for_two() {
    let ([a, b], clock) = empty(["1/100ms"; 2]);
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(all([(&a, 1), (&b, 1)]));
    b.block(ms(700)).unwrap();
    tasks.run_until(700);
    assert_eq!(tasks.grants(), [(0, 700)]);
}
