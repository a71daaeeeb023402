//! Calls that leave a reserve, and their place in line.

use futures_util::{FutureExt, StreamExt, stream};
use penstock::{Claim, PacedStream, Reason, acquire_all, try_acquire_all};

use crate::tasks::Tasks;
use crate::views::on_each_limiter;
use crate::{KINDS, drained, keyed, lone, ms, quota, sum_over_threads};

#[test]
fn it_passes_only_if_it_leaves_the_reserve_in_every_limit() {
    for kind in KINDS {
        let plan = quota(&format!("99/day and 10/min {kind} block 1h"));
        on_each_limiter!("1/s", |limiter, clock, call| {
            let (plain, view) = (
                limiter.with_quota(&plan),
                limiter.background(4).with_quota(&plan),
            );
            let denied = call!(view.acquire_blocking(7)).unwrap_err();
            assert_eq!(
                (denied.reason(), denied.limit_index()),
                (Reason::NeverFits, 1)
            );
            assert_eq!((call!(view.take_up_to(1)), call!(view.available())), (1, 5));
            call!(view.try_acquire_refundable(2)).unwrap();
            try_acquire_all(&[&call!(view.claim(2))]).unwrap();
            assert!(try_acquire_all(&[&call!(view.claim(2))]).is_err());
            assert_eq!(call!(view.take_up_to(9)), 1);

            // Its denial starts no block.
            assert_eq!(
                call!(view.try_acquire(1)).unwrap_err().reason(),
                Reason::Exhausted
            );
            call!(plain.try_acquire(4)).unwrap();
            call!(view.try_acquire(0)).unwrap();

            let wait = call!(view.try_acquire(1))
                .unwrap_err()
                .retry_after()
                .unwrap();
            clock.advance(wait - ms(1));
            assert!(call!(view.try_acquire(1)).is_err(), "{kind}");
            clock.advance(ms(1));
            assert!(
                call!(view.try_acquire(1)).unwrap().remaining() >= 4,
                "{kind}"
            );
        });
    }
}

#[test]
fn no_reserve_is_too_large_to_refuse_and_a_leaky_bucket_lends_none() {
    for (text, reserve, passes) in [
        ("10/s", u64::MAX, false),
        ("unlimited", u64::MAX, true),
        ("10/s leaky", 1, false),
        ("10/s leaky", 0, true),
    ] {
        let (limiter, _) = lone(text);
        let reason = limiter.background(reserve).acquire_blocking(2).map(drop);
        let expected = if passes {
            Ok(())
        } else {
            Err(Reason::NeverFits)
        };
        assert_eq!(reason.map_err(|denied| denied.reason()), expected, "{text}");
    }
}

#[test]
fn racing_calls_never_reach_into_the_reserve() {
    for kind in KINDS {
        let (limiter, _) = keyed::<u8>(&format!("1000/h {kind}"));
        let call = |_: &u32| limiter.background(300).try_acquire(&0, 1).is_ok();
        assert_eq!(
            sum_over_threads(3, |_| (0..400).filter(call).count() as u64),
            700
        );
    }
}

#[test]
fn waiters_are_served_by_their_reserve_and_then_as_they_came() {
    let (limiter, clock) = drained("10/s burst 5");
    let mut tasks = Tasks::new(&clock);
    for (reserve, cost) in [(2, 2), (2, 1), (1, 1), (0, 1)] {
        tasks.spawn(limiter.background(reserve).acquire(cost));
    }
    tasks.run_until(50);
    tasks.spawn(limiter.acquire(1));
    tasks.run_until(1_000);
    assert_eq!(
        tasks.grants(),
        [(4, 100), (3, 200), (2, 400), (0, 700), (1, 800)]
    );
}

#[test]
fn a_plain_call_is_neither_delayed_nor_crowded_out() {
    for kind in KINDS {
        let (limiter, clock) = lone(&format!("10/s {kind} queue 6"));
        limiter.try_acquire(3).unwrap();
        let mut tasks = Tasks::new(&clock);
        let waiting = tasks.spawn(limiter.background(4).acquire(6));
        let no_room = tasks.spawn(limiter.background(4).acquire(1));
        assert_eq!(tasks.denial(no_room).1.reason(), Reason::QueueFull);
        assert_eq!(limiter.available(), 7);
        limiter.try_acquire(4).unwrap();
        let urgent = [3, 6].map(|cost| tasks.spawn(limiter.acquire_within(cost, ms(1_600))));
        tasks.run_until(3_000);
        let order: Vec<_> = tasks.grants().iter().map(|grant| grant.0).collect();
        assert_eq!(order, [urgent[0], urgent[1], waiting], "{kind}");
    }
}

#[test]
fn a_wait_that_is_dropped_or_passed_for_too_long_takes_nothing() {
    let (limiter, clock) = drained("10/s burst 5");
    let (view, mut tasks) = (limiter.background(2), Tasks::new(&clock));
    let dropped = tasks.spawn(view.acquire(3));
    let bounded = tasks.spawn(view.acquire_within(1, ms(600)));
    let patient = tasks.spawn(view.acquire(1));
    let urgent = tasks.spawn(limiter.acquire(5));
    tasks.cancel(dropped);
    tasks.run_until(1_000);
    assert_eq!(tasks.denial(bounded).1.reason(), Reason::WaitTooLong);
    assert_eq!(tasks.grants(), [(urgent, 500), (patient, 800)]);
}

#[test]
fn a_cut_that_leaves_no_room_for_the_reserve_ends_the_wait() {
    let (limiter, clock) = drained("10/s");
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(limiter.acquire(4));
    tasks.spawn(limiter.background(5).acquire(1));
    limiter.set_quota(quota("5/s")).unwrap();
    tasks.run();
    assert_eq!(tasks.denial(1).1.reason(), Reason::NeverFits);
}

#[test]
fn a_wait_for_several_claims_leaves_each_its_own_reserve() {
    let (users, clock) = keyed::<u8>("10/s burst 5");
    users.charge(&0, 5).unwrap();
    users.charge(&1, 5).unwrap();
    let claims: [&dyn Claim; 2] = [&users.background(3).claim(&0, 1), &users.claim(&1, 4)];
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(acquire_all(&claims));
    tasks.spawn(users.acquire(&0, 1));
    tasks.run_until(500);
    assert_eq!(tasks.grants(), [(1, 100), (0, 500)]);
    assert_eq!([0, 1].map(|key| users.available(&key)), [3, 1]);
}

#[test]
fn an_adapter_that_passes_it_and_is_polled_no_more_holds_it_up_for_one_turn() {
    for cancels in [false, true] {
        let (limiter, clock) = drained("10/s");
        let mut tasks = Tasks::new(&clock);
        let first = tasks.spawn(limiter.background(0).acquire(1));
        let second = tasks.spawn(limiter.background(0).acquire(1));
        let urgent = tasks.spawn(limiter.acquire(1));
        tasks.run_until(100);
        let late = tasks.spawn(limiter.acquire(1));
        tasks.run_until(199);
        let mut stalled = PacedStream::new(stream::iter(0..1), &limiter);
        assert!(stalled.next().now_or_never().is_none());
        tasks.run();
        cancels.then(|| tasks.cancel(first));
        tasks.run_until(600);
        let grants = tasks.grants();
        assert_eq!(grants[..2], [(urgent, 100), (late, 200)]);
        assert_eq!(
            grants.last(),
            Some(&(second, if cancels { 400 } else { 500 }))
        );
    }
}
