//! Changes of quota, and servers that disagree about it.

use penstock::Reason;

use crate::injected::{advance, paused};
use crate::suite::quota;
use crate::{denial, passes};

#[tokio::test(start_paused = true)]
async fn a_new_quota_counts_from_the_change_not_from_the_next_call() {
    let (_server, redis) = paused();
    for (from, before, to, after, tokens) in [
        ("10/s", 0, "20/s burst 10", 100, 2),
        ("1/s burst 1000", 10_000, "100/s burst 1000", 0, 10),
        ("10/s burst 20", 0, "5/s burst 10", 200, 1),
        ("10/s", 0, "10/s burst 100", 0, 90),
        ("10/s log", 500, "20/min log", 5_000, 10),
    ] {
        let limiter = redis.limiter(from);
        limiter.reset("a").await.unwrap();
        limiter.take_up_to("a", u64::MAX).await.unwrap();
        advance(before).await;
        limiter.set_quota(quota(to)).unwrap();
        advance(after.min(400)).await;
        assert_eq!(limiter.available("a").await, Ok(tokens), "{from} to {to}");
        assert_eq!(limiter.quota(), quota(to));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_own_quota_until_it_is_removed() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("2/h");
    assert_eq!(passes(&limiter, "vip", 3).await, 2);
    limiter.set_key_quota("vip", quota("10/h")).await.unwrap();
    limiter.set_quota(quota("3/h")).unwrap();
    assert_eq!(limiter.key_quota("vip"), quota("10/h"));
    assert_eq!(passes(&limiter, "vip", 10).await, 8);
    assert_eq!(passes(&limiter, "other", 10).await, 3);

    // A server that starts, with another quota for this key, hands out nothing afresh.
    let restarted = redis.limiter("3/h");
    restarted.set_key_quota("vip", quota("11/h")).await.unwrap();
    assert_eq!(restarted.available("vip").await, Ok(1));

    assert_eq!(limiter.remove_key_quota("vip").await, Ok(true));
    assert_eq!(limiter.remove_key_quota("vip").await, Ok(false));
    assert_eq!(limiter.available("vip").await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_small_quota_does_not_refill_a_large_one() {
    let (_server, redis) = paused();
    let (old, new) = (
        redis.limiter("1/s burst 100"),
        redis.limiter("1/s burst 10"),
    );
    let mut passed = passes(&old, "a", 101).await;
    for _ in 0..700 {
        advance(1_000).await;
        passed += passes(&new, "a", 3).await + passes(&old, "a", 3).await;
    }
    assert_eq!(passed, 100 + 700);
}

#[tokio::test(start_paused = true)]
async fn any_two_quotas_see_what_the_other_took() {
    let quotas = [
        "10/h",
        "10/2h",
        "10/h stepped",
        "10/h fixed",
        "10/h sliding",
        "10/h log",
        "10/min and 10/h log",
    ];
    let (_server, redis) = paused();
    for (first, second) in quotas.iter().flat_map(|a| quotas.map(|b| (a, b))) {
        let (key, servers) = (
            format!("{first}{second}"),
            [first, second].map(|q| redis.limiter(q)),
        );
        for left in (0..10).rev() {
            let granted = servers[left % 2].try_acquire(&key, 1).await.unwrap();
            assert_eq!(granted.remaining(), left as u64, "{first} beside {second}");
        }
        for server in &servers {
            assert_eq!(passes(server, &key, 1).await, 0, "{first} beside {second}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_is_gone_leaves_no_trace_and_no_debt() {
    let (server, redis) = paused();
    let (old, new) = (redis.limiter("100/s"), redis.limiter("1/s"));
    for _ in 0..100 {
        passes(&old, "a", 10).await;
        passes(&new, "a", 1).await;
        advance(100).await;
    }
    advance(1_000).await;
    assert_eq!(passes(&new, "a", 2).await, 1);
    let value: Vec<u8> = server.query("GET test{}a");
    assert!(
        value.starts_with(b"pk1 b1,1000000,1\n"),
        "{}",
        value.escape_ascii()
    );
}

#[tokio::test(start_paused = true)]
async fn a_debt_stays_whole_under_any_new_quota() {
    const DEBT: u64 = 100_000_000_000_000;
    let (_server, redis) = paused();
    let old = redis.limiter("1000000/s burst 5");
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        old.charge(kind, 5 + DEBT).await.unwrap();
        let new = redis.limiter(&format!("5/day {kind}"));
        // The first call moves the state, and the second meets it in its new form.
        for cost in [2, 1] {
            let wait = denial(new.try_acquire(kind, cost).await).retry_after();
            assert!(wait.unwrap().as_secs() > 100 * 365 * 86_400, "{kind}");
        }
        let denied = denial(new.acquire(kind, 1).await);
        assert_eq!(denied.reason(), Reason::WaitTooLong, "{kind}");
        new.refund(kind, DEBT).await.unwrap();
        assert_eq!(new.available(kind).await, Ok(0), "{kind}");
        new.refund(kind, 2).await.unwrap();
        assert_eq!(new.available(kind).await, Ok(2), "{kind}");
    }
}

#[tokio::test]
async fn a_debt_of_ages_is_stored_for_a_century() {
    let server = crate::server::Server::start();
    let limiter = crate::builder("1000000/s").url(&server.url()).unwrap();
    limiter.charge("a", 100_000_000_000_000).await.unwrap();
    limiter.set_quota(quota("1/day")).unwrap();
    for _ in 0..2 {
        assert_eq!(limiter.available("a").await, Ok(0));
    }
    assert_eq!(server.query::<u64>("TTL test{}a") / (365 * 86_400), 100);
}

#[tokio::test(start_paused = true)]
async fn a_short_window_is_remembered_while_a_long_one_counts_its_tokens() {
    let (_server, redis) = paused();
    let (short, long) = (
        redis.limiter("5/min fixed"),
        redis.limiter("9000/day fixed"),
    );
    assert_eq!(passes(&short, "a", 5).await, 5);
    long.try_acquire("a", 0).await.unwrap();
    advance(3_600_000).await;
    long.charge("a", 0).await.unwrap();
    assert_eq!(passes(&short, "a", 6).await, 5);
}
