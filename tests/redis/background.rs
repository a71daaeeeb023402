//! Calls that leave a reserve.

use std::time::Duration;

use futures_util::future::join_all;
use penstock::Reason;
use tokio::time::{Instant, sleep, timeout};

use crate::injected::{advance, paused};
use crate::suite::{cases::KINDS, quota};
use crate::{decision, denial, passes, seconds};

#[tokio::test(start_paused = true)]
async fn it_passes_only_if_it_leaves_the_reserve_in_every_limit() {
    let (_server, redis) = paused();
    for kind in KINDS {
        let limiter = redis.limiter("1/s");
        let plan = quota(&format!("99/day and 10/min {kind} block 1h"));
        let (plain, view) = (
            limiter.with_quota(&plan),
            limiter.background(4).with_quota(&plan),
        );
        let denied = denial(view.acquire(kind, 7).await);
        assert_eq!(
            (denied.reason(), denied.limit_index()),
            (Reason::NeverFits, 1)
        );
        assert_eq!(view.take_up_to(kind, 1).await, Ok(1));
        assert_eq!(view.available(kind).await, Ok(5));
        let calls = join_all([2; 4].map(|cost| view.try_acquire(kind, cost))).await;
        assert_eq!(
            calls.iter().filter(|call| call.is_ok()).count(),
            2,
            "{kind}"
        );
        assert_eq!(view.take_up_to(kind, 9).await, Ok(1));

        // Its denial starts no block, and is not repeated to a plain call or to a smaller reserve.
        assert_eq!(
            denial(view.try_acquire(kind, 1).await).reason(),
            Reason::Exhausted
        );
        view.background(3).try_acquire(kind, 1).await.unwrap();
        plain.try_acquire(kind, 3).await.unwrap();

        let wait = denial(view.try_acquire(kind, 1).await)
            .retry_after()
            .unwrap();
        advance(wait.as_millis() as u64 - 1).await;
        denial(view.try_acquire(kind, 1).await);
        advance(1).await;
        view.try_acquire(kind, 1).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn floods_of_both_classes_are_denied_from_memory() {
    let (server, redis) = paused();
    let limiter = redis.limiter("5/h");
    limiter.try_acquire("a", 5).await.unwrap();
    let before = server.scripts();
    for _ in 0..50 {
        denial(limiter.try_acquire("a", 1).await);
        denial(limiter.background(2).try_acquire("a", 1).await);
    }
    assert_eq!(server.scripts() - before, 2);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_delay_no_plain_call() {
    let ((server, redis), start) = (paused(), Instant::now());
    let limiter = redis.limiter("1/s burst 5 queue 2");
    limiter.try_acquire("a", 5).await.unwrap();
    let before = server.scripts();
    let background = async |(order, cost): (u64, u64)| {
        sleep(Duration::from_millis(order)).await;
        limiter.background(2).acquire("a", cost).await.unwrap();
        start.elapsed().as_secs()
    };
    let urgent = async {
        sleep(Duration::from_millis(500)).await;
        limiter.acquire("a", 2).await.unwrap();
        start.elapsed().as_secs()
    };
    let costs = [3].into_iter().chain([1; 19]);
    let (times, urgent) = tokio::join!(join_all((0..).zip(costs).map(background)), urgent);
    assert_eq!((times, urgent), (Vec::from_iter(7..27), 2));
    // The twenty do not all ask each time that a token comes.
    assert!(server.scripts() - before < 200);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_its_limit_or_when_dropped_and_takes_nothing() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let limiter = redis.limiter("1/s burst 5");
    let view = limiter.background(3);
    limiter.try_acquire("a", 5).await.unwrap();
    let denied = denial(view.acquire_within("a", 1, seconds(3)).await);
    assert_eq!(
        (denied.reason(), start.elapsed()),
        (Reason::WaitTooLong, seconds(0))
    );
    let (first, second) = tokio::join!(
        timeout(seconds(2), view.acquire("a", 2)),
        view.acquire("a", 1)
    );
    assert!(first.is_err() && second.is_ok());
    assert_eq!(start.elapsed(), seconds(4));

    limiter.block("a", seconds(3_600)).await.unwrap();
    let lift = async {
        sleep(Duration::from_millis(9_500)).await;
        redis.limiter("1/s burst 5").unblock("a").await.unwrap();
    };
    tokio::join!(view.acquire("a", 1), lift).0.unwrap();
    assert_eq!(start.elapsed(), seconds(14));
}

#[tokio::test(start_paused = true)]
async fn a_lease_does_not_spend_the_reserve_on_it() {
    let (_server, redis) = paused();
    let (limiter, mut spent) = (redis.leased("1000/day fixed"), 0);
    for _ in 0..1_000 {
        spent += passes(&limiter, "a", usize::from(spent < 100)).await;
        let call = limiter.background(800).try_acquire("a", 1).await;
        spent += usize::from(decision(call).is_ok());
        advance(5).await;
    }
    assert_eq!(spent, 200);
    assert_eq!(passes(&limiter, "a", 900).await, 800);
}
