//! Refunds that belong to a grant.

use futures_util::future::join_all;

use crate::injected::{advance, paused};
use crate::passes;
use crate::suite::quota;

#[tokio::test(start_paused = true)]
async fn a_refund_does_not_return_what_time_has_returned() {
    // Under `sliding`, the three grants still weigh on the next window, so the refund counts.
    for (kind, early, late) in [
        ("", 3, 0),
        ("stepped", 3, 0),
        ("fixed", 3, 0),
        ("log", 3, 0),
        ("sliding", 0, 3),
    ] {
        let (_server, redis) = paused();
        let limiter = redis.limiter(&format!("3/min {kind}"));
        let receipts = join_all([1; 3].map(|cost| limiter.try_acquire_refundable("a", cost))).await;
        advance(61_000).await;
        assert_eq!(passes(&limiter, "a", 5).await, early, "{kind}");
        advance(1_000).await;
        for receipt in receipts {
            limiter
                .refund_grant("a", receipt.unwrap(), 1)
                .await
                .unwrap();
        }
        advance(1_000).await;
        assert_eq!(passes(&limiter, "a", 5).await, late, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grant_is_worth_its_deficit_less_the_refill_since() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("10/s burst 100");
    limiter.available("connect").await.unwrap();
    // These travel as one run, and each receipt must still be its own.
    let mut receipts =
        join_all([10; 4].map(|cost| limiter.try_acquire_refundable("a", cost))).await;
    advance(1_550).await;
    limiter.try_acquire("a", 75).await.unwrap();
    for (worth, balance) in [(0.0, 0), (4.5, 5), (10.0, 15)] {
        limiter
            .refund_grant("a", receipts.remove(0).unwrap(), 999)
            .await
            .unwrap();
        assert_eq!(limiter.available("a").await, Ok(balance), "{worth}");
    }
    limiter
        .refund_grant("a", receipts.remove(0).unwrap(), 2)
        .await
        .unwrap();
    assert_eq!(limiter.available("a").await, Ok(17));
}

#[tokio::test(start_paused = true)]
async fn a_log_loses_the_grants_own_entry() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("2/min log");
    let first = limiter.try_acquire_refundable("a", 1).await.unwrap();
    advance(30_000).await;
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    limiter.refund_grant("a", first, 1).await.unwrap();
    assert_eq!(passes(&limiter, "a", 2).await, 1);
    advance(59_999).await;
    assert_eq!(limiter.available("a").await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn each_limit_gets_its_own_due_also_across_a_change_of_quota() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("10/s fixed and 100/day fixed");
    let receipt = limiter.try_acquire_refundable("a", 10).await.unwrap();
    advance(1_000).await;
    limiter.try_acquire("a", 7).await.unwrap();
    limiter
        .set_quota(quota("10/s fixed and 200/day fixed"))
        .unwrap();
    limiter.refund_grant("a", receipt, 10).await.unwrap();
    let standing = limiter.standing("a").await.unwrap();
    assert!(standing.iter().map(|it| it.remaining()).eq([3, 193]));
}
