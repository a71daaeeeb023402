//! Keys that are denied for a time, whatever tokens they have.

use std::time::Duration;

use futures_util::future::join_all;
use penstock::{ErrorKind, Reason};
use tokio::time::{Instant, sleep};

use crate::injected::{advance, paused};
use crate::{denial, passes, seconds};

#[tokio::test(start_paused = true)]
async fn blocks_reach_every_server_and_do_not_add_up() {
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        let (server, redis) = paused();
        let [limiter, other] = [(); 2].map(|()| redis.limiter(&format!("5/s {kind}")));
        limiter.try_acquire("a", 5).await.unwrap();
        for time in [30, 30, 30, 2] {
            limiter.block("a", seconds(time)).await.unwrap();
        }
        advance(10_000).await;
        let denied = denial(other.try_acquire("a", 1).await);
        let told = (denied.reason(), denied.retry_after(), denied.remaining());
        assert_eq!(told, (Reason::Blocked, Some(seconds(20)), 0), "{kind}");
        assert_eq!(
            denial(other.try_acquire("a", 6).await).reason(),
            Reason::NeverFits
        );
        assert!(other.try_acquire("a", 0).await.is_ok());
        assert_eq!(other.take_up_to("a", 1).await, Ok(0));
        other.refund("a", u64::MAX).await.unwrap();
        assert_eq!(
            other.standing("a").await.unwrap().blocked_for(),
            Some(seconds(20))
        );
        assert!(server.query::<Vec<u8>>("GET test{}a").starts_with(b"pk1 "));
        advance(20_000).await;
        assert_eq!(passes(&other, "a", 6).await, 5, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_denial_starts_a_block_which_only_a_reset_lifts() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("100/s block 1day and 5/15min block 1h");
    limiter.available("connect").await.unwrap();
    denial(limiter.try_acquire("a", 6).await);
    let mut calls = join_all([1; 7].map(|cost| limiter.try_acquire("a", cost))).await;
    for denied in calls.split_off(5).into_iter().map(denial) {
        assert_eq!(
            (denied.reason(), denied.retry_after()),
            (Reason::Blocked, Some(seconds(3_600)))
        );
    }
    assert!(calls.iter().all(Result::is_ok));
    advance(3_000_000).await;
    assert_eq!(
        denial(limiter.try_acquire("a", 1).await).retry_after(),
        Some(seconds(600))
    );
    limiter.reset("a").await.unwrap();
    assert_eq!(passes(&limiter, "a", 5).await, 5);

    // A caller that waits starts none.
    let start = Instant::now();
    limiter.acquire("a", 1).await.unwrap();
    assert_eq!(start.elapsed(), seconds(180));

    let refused = limiter.block("a", Duration::MAX).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfRange);
}

#[tokio::test(start_paused = true)]
async fn a_block_holds_booked_waiters_who_then_keep_the_pace_and_pay_once() {
    let ((_server, redis), start) = (paused(), Instant::now());
    let [limiter, other] = [(); 2].map(|()| redis.limiter("1/s queue 3 and 100/day fixed"));
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    let wait = async |after, patience| {
        sleep(Duration::from_millis(after)).await;
        let decision = crate::decision(limiter.acquire_within("a", 1, seconds(patience)).await);
        decision
            .map(|_| start.elapsed().as_millis())
            .map_err(|denied| denied.reason())
    };
    let block = async {
        sleep(Duration::from_millis(500)).await;
        other.block("a", seconds(30)).await.unwrap();
    };
    let waits = join_all([wait(0, 99), wait(1, 5), wait(2, 99), wait(10_000, 99)]);
    let ends = tokio::join!(waits, block).0;
    assert_eq!(
        ends,
        [Ok(30_500), Err(Reason::Blocked), Ok(31_500), Ok(32_500)]
    );
    let standing = other.standing("a").await.unwrap();
    assert_eq!(standing.iter().last().unwrap().remaining(), 96);
}
