//! Every verb under a plan, settling, and setting a key's state.

use std::net::IpAddr;

use penstock::{ClientKey, ErrorKind, Reason, RedisLimiter};

use crate::injected::{advance, paused};
use crate::suite::{cases::KINDS, quota};
use crate::{denial, passes, seconds};

const DAY: u64 = 86_400_000;

async fn left(limiter: &RedisLimiter) -> Vec<u64> {
    let standing = limiter.standing("a").await.unwrap();
    standing.iter().map(|limit| limit.remaining()).collect()
}

#[tokio::test(start_paused = true)]
async fn every_verb_can_name_the_plan() {
    let (_server, redis) = paused();
    let (limiter, plan) = (redis.limiter("5/s"), quota("1000000/day fixed"));
    let view = limiter.with_quota(&plan);
    view.charge("a", 500_000).await.unwrap();
    let receipt = view.try_acquire_refundable("a", 1_000).await.unwrap();
    assert_eq!(view.acquire("a", 100).await.unwrap().remaining(), 498_900);
    view.refund_grant("a", receipt, 400).await.unwrap();
    view.refund("a", 700).await.unwrap();
    assert_eq!(view.take_up_to("a", 10).await, Ok(10));
    assert_eq!(view.available("a").await, Ok(499_990));
    assert_eq!(limiter.standing("a").await.unwrap().quota(), plan);
}

#[tokio::test(start_paused = true)]
async fn a_settlement_finds_its_plan_when_the_key_is_gone() {
    let plan = quota("1000000/day");
    for (usual, is_blocked) in [("unlimited", false), ("unlimited", true), ("5/s", true)] {
        let (_server, redis) = paused();
        let (limiter, other) = (redis.limiter(usual), redis.limiter(usual));
        let view = limiter.with_quota(&plan);
        let receipt = view.try_acquire_refundable("a", 1).await.unwrap();
        advance(30_000).await;
        if is_blocked {
            limiter.block("a", seconds(9)).await.unwrap();
        }
        other.settle("a", receipt, 500_001).await.unwrap();
        assert_eq!(left(&limiter).await, [500_000], "{usual}");
        let blocked = limiter.standing("a").await.unwrap().blocked_for();
        assert_eq!(blocked.is_some(), is_blocked);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_settlement_leaves_the_key_under_its_new_quota() {
    let (free, pro) = (quota("100/day fixed"), quota("1000/day fixed"));
    for (real_cost, spent) in [(0, 5), (4, 9), (10, 15), (300, 305)] {
        for is_plan in [true, false] {
            let (_server, redis) = paused();
            let limiter = redis.limiter("1000/day fixed");
            let granted = limiter.with_quota(&free).try_acquire_refundable("a", 10);
            let receipt = granted.await.unwrap();
            match is_plan {
                true => limiter.try_acquire_with("a", 5, &pro).await.unwrap(),
                false => limiter.try_acquire("a", 5).await.unwrap(),
            };
            limiter.settle("a", receipt, real_cost).await.unwrap();
            assert_eq!(limiter.standing("a").await.unwrap().quota(), pro);
            assert_eq!(left(&limiter).await, [1_000 - spent]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_settlement_returns_nothing_that_time_has_and_stops_at_the_debt_limit() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("100/day fixed");
    let first = limiter.try_acquire_refundable("a", 50).await.unwrap();
    advance(DAY).await;
    let second = limiter.try_acquire_refundable("a", 30).await.unwrap();
    limiter.settle("a", first, 0).await.unwrap();
    let refused = limiter.settle("a", second, u64::MAX).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::DebtLimit);
    assert_eq!(left(&limiter).await, [70]);
}

#[tokio::test(start_paused = true)]
async fn unblock_keeps_the_count() {
    let (server, redis) = paused();
    let limiter = redis.limiter("1000000/month fixed aligned");
    limiter.unblock("a").await.unwrap();
    assert_eq!(server.query::<u64>("EXISTS test{}a"), 0);
    limiter.try_acquire("a", 900_000).await.unwrap();
    limiter.block("a", seconds(3_600)).await.unwrap();
    let denied = denial(limiter.try_acquire("a", 1).await);
    assert_eq!(denied.reason(), Reason::Blocked);
    limiter.unblock("a").await.unwrap();
    let granted = limiter.try_acquire("a", 1).await.unwrap();
    assert_eq!(granted.remaining(), 99_999);
}

#[tokio::test(start_paused = true)]
async fn set_remaining_sets_one_limit_exactly() {
    let (_server, redis) = paused();
    for kind in KINDS {
        let limiter = redis.limiter(&format!("900/day fixed and 100/min {kind}"));
        limiter.reset("a").await.unwrap();
        limiter.try_acquire("a", 100).await.unwrap();
        // Most of a sliding counter's tokens are now in the window before.
        advance(70_000).await;
        for tokens in [40, 7, 63, 0, 100] {
            limiter.set_remaining("a", 1, tokens).await.unwrap();
            assert_eq!(left(&limiter).await, [800, tokens], "{kind}");
        }
        limiter.charge("a", 150).await.unwrap();
        assert_eq!(passes(&limiter, "a", 1).await, 0);
        limiter.set_remaining("a", 1, 2).await.unwrap();
        assert_eq!(passes(&limiter, "a", 3).await, 2, "{kind}");

        for (index, tokens, cause) in [(2, 1, "index is 2"), (1, 101, "0 to 100")] {
            let error = limiter.set_remaining("a", index, tokens).await.unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert_eq!(left(&limiter).await, [648, 0], "{kind}");
        advance(50_000).await;
    }

    // The numbers are those of the key's plan, in which a limit that allows nothing has a place.
    let (limiter, plan) = (redis.limiter("5/day"), quota("0/s and 500/day"));
    limiter
        .with_quota(&plan)
        .set_remaining("b", 1, 9)
        .await
        .unwrap();
    limiter.set_remaining("b", 1, 300).await.unwrap();
    let standing = limiter.standing("b").await.unwrap();
    assert!(standing.iter().map(|it| it.remaining()).eq([0, 300]));
}

#[tokio::test(start_paused = true)]
#[allow(clippy::needless_borrows_for_generic_args)]
async fn numbers_addresses_and_clients_are_keys() {
    let (server, redis) = paused();
    let (limiter, address) = (redis.limiter("9/day"), IpAddr::from([192, 0, 2, 1]));
    limiter.try_acquire(7_u64, 1).await.unwrap();
    limiter.try_acquire(&7_u32, 1).await.unwrap();
    limiter.try_acquire(7, 1).await.unwrap();
    assert_eq!(limiter.available(String::from("7")).await, Ok(6));
    limiter.try_acquire(address, 1).await.unwrap();
    limiter
        .try_acquire(&ClientKey::from(address), 1)
        .await
        .unwrap();
    let mut names: Vec<String> = server.query("KEYS test*");
    names.sort();
    assert_eq!(names, ["test{}192.0.2.1", "test{}7", "test{}ip:192.0.2.1"]);
}

#[tokio::test(start_paused = true)]
async fn a_grant_under_the_limiters_quota_is_settled_under_the_one_in_force() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("100/s");
    let receipt = limiter.try_acquire_refundable("a", 1).await.unwrap();
    advance(5_000).await;
    limiter.set_quota(quota("900/day")).unwrap();
    limiter.settle("a", receipt, 501).await.unwrap();
    assert_eq!(left(&limiter).await, [400]);
}

#[tokio::test(start_paused = true)]
async fn used_counts_a_debt_and_neither_waiters_nor_what_is_held_here() {
    let used = async |limiter: &RedisLimiter, key| {
        let standing = limiter.standing(key).await.unwrap();
        standing.iter().next().unwrap().used()
    };
    let (_server, redis) = paused();
    for kind in KINDS {
        let limiter = redis.limiter(&format!("1000/day {kind}"));
        limiter.charge(kind, 1_300).await.unwrap();
        let mut waiter = Box::pin(limiter.acquire(kind, 50));
        assert!(tokio::time::timeout(seconds(1), &mut waiter).await.is_err());
        assert_eq!(used(&limiter, kind).await, 1_300, "{kind}");
    }
    let leased = redis.leased("100000/day fixed");
    assert_eq!(passes(&leased, "a", 500).await, 500);
    tokio::time::sleep(seconds(1) / 100).await;
    assert_eq!(used(&leased, "a").await, 500);
    assert!(used(&redis.limiter("100000/day fixed"), "a").await > 500);
}
