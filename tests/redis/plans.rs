//! Reading a key, and giving it quotas of any shape.

use std::time::Duration;

use penstock::{ErrorKind, Reason, RedisLimiter, Standing};

use crate::injected::{advance, paused};
use crate::suite::quota;
use crate::{denial, failure, seconds};

fn remaining(standing: &Standing) -> Vec<u64> {
    standing.iter().map(|limit| limit.remaining()).collect()
}

async fn left(limiter: &RedisLimiter, key: &str) -> Vec<u64> {
    remaining(&limiter.standing(key).await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_standing_has_each_limit_and_creates_nothing() {
    let (server, redis) = paused();
    let limiter = redis.limiter("100/s and 1000/day fixed");
    assert_eq!(left(&limiter, "a").await, [100, 1_000]);
    assert_eq!(server.query::<u64>("EXISTS test{}a"), 0);

    limiter.try_acquire("a", 60).await.unwrap();
    advance(100).await;
    let standing = limiter.standing("a").await.unwrap();
    let resets: Vec<_> = standing
        .iter()
        .map(|it| it.reset_after().as_millis())
        .collect();
    assert_eq!(
        (remaining(&standing), resets),
        (vec![50, 940], vec![500, 86_399_900])
    );

    let before: Vec<u8> = server.query("GET test{}a");
    let other = limiter
        .standing_with("a", &quota("2000/day fixed"))
        .await
        .unwrap();
    assert_eq!(remaining(&other), [1_940]);
    assert_eq!(server.query::<Vec<u8>>("GET test{}a"), before);
}

#[tokio::test(start_paused = true)]
async fn for_each_lists_every_key_once_with_its_quota() {
    let (server, redis) = paused();
    let limiter = redis.limiter("2/day");
    for number in 0..1_500 {
        limiter.try_acquire(number.to_string(), 1).await.unwrap();
    }
    limiter.try_acquire("drained", 2).await.unwrap();
    limiter.block("blocked", seconds(9)).await.unwrap();
    limiter
        .set_key_quota("own", quota("7/h log"))
        .await
        .unwrap();
    let plan = quota("5/s leaky queue 2 and 9/day");
    redis
        .limiter("1/s")
        .try_acquire_with("plan", 1, &plan)
        .await
        .unwrap();
    server.run("MSET test{}foreign text tests{}other text");

    let (mut plain, mut others) = (0, Vec::new());
    let listing = limiter.for_each(|key, it| match key[0] {
        b'0'..=b'9' => plain += it.remaining(),
        _ => others.push(format!(
            "{} {} {} {}",
            key.escape_ascii(),
            it.quota(),
            it.is_limited(),
            it.has_own_quota()
        )),
    });
    listing.await.unwrap();
    others.sort();
    let expected = [
        "blocked 2/day true false",
        "drained 2/day true false",
        "own 7/h log false true",
        "plan 5/s leaky queue 2 and 9/day true false",
    ];
    assert_eq!((plain, others), (1_500, expected.map(String::from).into()));
}

#[tokio::test]
async fn a_prefix_is_no_pattern() {
    let server = crate::server::Server::start();
    for prefix in ["a*", "ab", "a[b]", "a\\"] {
        let limiter = RedisLimiter::builder(prefix, quota("2/day")).timeout(seconds(60));
        let (limiter, mut keys) = (limiter.url(&server.url()).unwrap(), Vec::new());
        limiter.try_acquire(prefix, 1).await.unwrap();
        limiter
            .for_each(|key, _| keys.push(key.to_vec()))
            .await
            .unwrap();
        assert_eq!(keys, [prefix.as_bytes()]);
    }
}

#[tokio::test(start_paused = true)]
async fn every_server_adjusts_a_key_under_the_plan_of_its_last_call() {
    let (_server, redis) = paused();
    let (one, other) = (redis.limiter("3/day"), redis.limiter("3/day"));
    let (free, pro) = (quota("10/day"), quota("50/s and 1000/day"));
    one.try_acquire_with("a", 10, &free).await.unwrap();
    denial(one.try_acquire_with("a", 1, &free).await);
    // The remembered denial was another plan's.
    assert_eq!(
        one.try_acquire_with("a", 1, &pro)
            .await
            .unwrap()
            .remaining(),
        49
    );
    other.charge("a", 9).await.unwrap();
    other.refund("a", 5).await.unwrap();
    assert_eq!(other.take_up_to("a", 5).await, Ok(5));
    assert_eq!(left(&other, "a").await, [40, 980]);

    denial(other.try_acquire("a", 1).await);
    assert_eq!(one.standing("a").await.unwrap().quota(), quota("3/day"));
    one.set_key_quota("a", quota("2000/day")).await.unwrap();
    assert_eq!(
        one.try_acquire_with("a", 1_000, &free).await.map(drop),
        Ok(())
    );
    let invalid = one.try_acquire_with("b", 1, &quota("1/1500ns")).await;
    assert_eq!(failure(invalid), ErrorKind::OutOfRange);
}

#[tokio::test(start_paused = true)]
async fn a_plan_lasts_until_the_next_call() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("100/s");
    limiter
        .try_acquire_with("a", 60, &quota("60/day"))
        .await
        .unwrap();
    advance(60_000).await;
    assert_eq!(limiter.try_acquire("a", 1).await.unwrap().remaining(), 39);
}

#[tokio::test(start_paused = true)]
async fn nothing_and_everything() {
    let (_server, redis) = paused();
    for text in ["0/s", "5/s and 0/s"] {
        let closed = redis.limiter(text);
        let denied = denial(closed.acquire("a", 1).await);
        let last = closed.quota().limits().len() - 1;
        assert_eq!(
            (denied.reason(), denied.limit_index()),
            (Reason::NeverFits, last)
        );
        assert_eq!(closed.try_acquire("a", 0).await.unwrap().remaining(), 0);
        assert_eq!(closed.take_up_to("a", 3).await, Ok(0));
        assert_eq!(
            closed.charge("a", 1).await.unwrap_err().kind(),
            ErrorKind::DebtLimit
        );
        assert_eq!(left(&closed, "a").await[..], [5, 0][1 - last..]);
    }
    let open = redis.limiter("unlimited");
    for _ in 0..3 {
        assert_eq!(
            open.try_acquire("a", u64::MAX).await.unwrap().remaining(),
            u64::MAX
        );
        assert_eq!(open.take_up_to("a", u64::MAX).await, Ok(u64::MAX));
    }
    open.block("a", seconds(5)).await.unwrap();
    assert_eq!(
        denial(open.try_acquire("a", 1).await).retry_after(),
        Some(seconds(5))
    );
}

#[tokio::test(start_paused = true)]
async fn no_detour_through_other_quotas_refills_a_key() {
    let many: Vec<_> = (1..40).map(|count| format!("{count}/day")).collect();
    let (_server, redis) = paused();
    for kind in ["", "stepped", "fixed", "sliding", "log"] {
        for (detour, last, tokens) in [
            (vec!["10/day"], 1_000, 100),
            (vec!["1/day"], 999, 99),
            (vec!["0/s"], 2_000, 1_100),
            (vec!["10/day", "500/day"], 2_000, 1_100),
            (many.iter().map(String::as_str).collect(), 1_000, 100),
        ] {
            let limiter = redis.limiter(&format!("1000/day {kind}"));
            limiter.reset("a").await.unwrap();
            limiter.try_acquire("a", 900).await.unwrap();
            for text in &detour {
                limiter.set_key_quota("a", quota(text)).await.unwrap();
            }
            limiter
                .set_quota(quota(&format!("{last}/day {kind}")))
                .unwrap();
            limiter.remove_key_quota("a").await.unwrap();
            assert_eq!(
                limiter.available("a").await,
                Ok(tokens),
                "{kind} {detour:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_unchanged_limit_keeps_its_state() {
    let (_server, redis) = paused();
    let limiter = redis.limiter("2000/s and 1000/day");
    limiter.try_acquire("a", 1_000).await.unwrap();
    advance(1_000).await;
    limiter.set_quota(quota("1000/day and 5000/week")).unwrap();
    assert_eq!(left(&limiter, "a").await, [0, 5_000]);
}

#[tokio::test(start_paused = true)]
async fn quotas_that_alternate_give_between_the_stricter_and_the_laxer() {
    const HOURS: u64 = 3;
    let (_server, redis) = paused();
    for kind in ["", "fixed", "sliding", "log"] {
        let quotas = ["100/min", "100/2min"].map(|rate| format!("{rate} {kind}"));
        let limiters = [0, 1, 0].map(|index| redis.limiter(&quotas[index]));
        let mut totals = [0; 3];
        for step in 0..HOURS * 360 {
            if step % 3 == 0 {
                limiters[2]
                    .set_quota(quota(&quotas[(step / 3 % 2) as usize]))
                    .unwrap();
            }
            for (index, limiter) in limiters.iter().enumerate() {
                totals[index] += limiter
                    .take_up_to(format!("{kind}{index}"), 999)
                    .await
                    .unwrap();
            }
            advance(10_000).await;
        }
        let [lax, strict, both] = totals;
        assert!((strict..=lax).contains(&both), "{kind}: {totals:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_heavy_call_takes_its_weight_of_a_leaky_line() {
    let ((_server, redis), start) = (paused(), tokio::time::Instant::now());
    let limiter = redis.limiter("200/s leaky queue 100");
    let ends = [4, 4, 1, 1].map(async |cost| {
        limiter.acquire("a", cost).await.unwrap();
        start.elapsed()
    });
    let ends = futures_util::future::join_all(ends).await;
    assert_eq!(ends, [0, 20, 40, 45].map(Duration::from_millis));
}
