//! Long logs and long lines, whose calls must not take time in proportion to their length.
//!
//! These tests count the bytes that scripts move. The benchmark has the times.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use penstock::{Limiter, MockClock, RedisLimiter};
use tokio::time::{Instant, sleep};

use crate::injected::{advance, paused};
use crate::suite::quota;
use crate::upgrade::{log_state, stored};
use crate::{decision, denial, passes, seconds};

#[tokio::test(start_paused = true)]
async fn a_call_on_the_longest_log_moves_a_few_pages() {
    for (text, head, logs) in [
        ("100000/h log", "l100000,3600000000,100000", 1),
        (
            "100000/h log and 100000/2h log",
            "l100000,3600000000,100000 l100000,7200000000,100000",
            2,
        ),
    ] {
        let (server, redis) = paused();
        let entries: Vec<_> = (1..=99_000).map(|number| (number * 36, 1)).collect();
        stored(
            &server,
            "a",
            head,
            &log_state(0, &entries).repeat(logs),
            &[],
        );
        let limiter = redis.limiter(text);
        assert_eq!(passes(&limiter, "a", 1).await, 1);

        let before = redis.bytes_moved();
        for _ in 0..500 {
            advance(36).await;
            let receipt = limiter.try_acquire_refundable("a", 2).await.unwrap();
            limiter.refund_grant("a", receipt, 1).await.unwrap();
        }
        assert_eq!(limiter.available("a").await, Ok(999));
        limiter.charge("a", 2_000).await.unwrap();
        assert_eq!(
            denial(limiter.try_acquire("a", 1).await).retry_after(),
            Some(Duration::from_millis(36_072))
        );
        let per_call = (redis.bytes_moved() - before) / 1_000;
        assert!(per_call < 10_000 * logs as u64, "{text}: {per_call}");
    }
}

#[tokio::test(start_paused = true)]
async fn quotas_that_take_turns_on_the_longest_log_leave_it_where_it_is() {
    for other in [
        "99999/h log",
        "100000/2h log",
        "100000/day",
        "100000/h sliding",
        "100000/h log and 500000/day",
        "99999/h log and 100000/2h log",
        "100000/day and 99999/h log and 100000/2h log",
    ] {
        let (server, redis) = paused();
        let entries: Vec<_> = (1..=99_000).map(|number| (1_000_000 + number, 1)).collect();
        stored(
            &server,
            "a",
            "l100000,3600000000,100000",
            &log_state(0, &entries),
            &[],
        );
        let (limiter, by_plan) = (redis.limiter("100000/h log"), quota(other));
        let other_server = redis.limiter(other);
        let take_turns = async |rounds| {
            for _ in 0..rounds {
                other_server.try_acquire("a", 1).await.unwrap();
                limiter.try_acquire("a", 1).await.unwrap();
                limiter.try_acquire_with("a", 1, &by_plan).await.unwrap();
                limiter.try_acquire("a", 1).await.unwrap();
            }
        };
        take_turns(2).await;
        let before = redis.bytes_moved();
        take_turns(50).await;
        // The log takes 1,584,000 bytes.
        let per_call = (redis.bytes_moved() - before) / 200;
        assert!(per_call < 150_000, "{other}: {per_call}");
        assert_eq!(limiter.available("a").await, Ok(1_000 - 208), "{other}");

        // Some of the padding is written as a block that has ended.
        limiter.block("a", seconds(60)).await.unwrap();
        for limiter in [&other_server, &limiter] {
            assert_eq!(limiter.available("a").await, Ok(0), "{other}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_log_answers_as_a_local_one_and_does_not_grow_for_ever() {
    for text in ["700/10s log", "90/s and 700/10s log and 1000/20s log"] {
        let ((server, redis), rng) = (paused(), &mut fastrand::Rng::with_seed(4));
        let limiter = crate::builder(text).remember_denials(Duration::ZERO);
        let (limiter, clock) = (limiter.connection(redis).unwrap(), MockClock::new());
        let local = Limiter::builder(quota(text))
            .clock(clock.clone())
            .build()
            .unwrap();
        let mut longest = 0;
        for step in 0..4_000 {
            let (tokens, millis) = (
                rng.u64(1..30),
                if step % 2_500 == 0 {
                    9_000
                } else {
                    rng.u64(..25)
                },
            );
            advance(millis).await;
            clock.advance(Duration::from_millis(millis));
            match rng.u32(..200) {
                0 => {
                    (
                        limiter.refund("a", tokens).await.unwrap(),
                        local.refund(tokens),
                    )
                        .0
                }
                1 => {
                    (
                        limiter.charge("a", tokens).await.unwrap(),
                        local.charge(tokens).unwrap(),
                    )
                        .0
                }
                _ => {
                    let [ours, theirs] = [
                        decision(limiter.try_acquire("a", 1).await),
                        local.try_acquire(1),
                    ]
                    .map(|it| {
                        it.map(|it| it.remaining())
                            .map_err(|it| it.retry_after().unwrap().as_millis())
                    });
                    assert_eq!(ours, theirs, "{text} at step {step}");
                }
            }
            if step % 100 == 0 {
                longest = longest.max(server.query::<u64>("STRLEN test{}a"));
            }
        }
        assert!((11_000..100_000).contains(&longest), "{text}: {longest}");
    }
}

type Waiter<'a> = std::pin::Pin<Box<dyn Future<Output = Duration> + 'a>>;

/// Books `count` places on a drained key. Each waiter gives the time at which it was served.
async fn line_up<'a>(limiter: &'a RedisLimiter, count: usize, start: Instant) -> Vec<Waiter<'a>> {
    let wait = move |_| -> Waiter<'a> {
        Box::pin(
            limiter
                .acquire("a", 1)
                .map(move |result| result.map(|_| start.elapsed()).unwrap()),
        )
    };
    let mut waiters: Vec<_> = (0..count).map(wait).collect();
    for some in waiters.chunks_mut(50) {
        for _ in 0..2 {
            assert!(
                some.iter_mut()
                    .all(|waiter| waiter.now_or_never().is_none())
            );
            limiter.available("a").await.unwrap();
        }
    }
    waiters
}

async fn wait_for_a_newcomer(limiter: &RedisLimiter) -> Duration {
    denial(limiter.acquire_within("a", 1, Duration::ZERO).await)
        .retry_after()
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn waiters_leave_a_long_line_without_its_being_copied() {
    for text in ["100/s", "1000/10s fixed", "1000/10s log"] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let limiter = redis.limiter(text);
        limiter.take_up_to("a", 9_999).await.unwrap();
        let first_wait = wait_for_a_newcomer(&redis.limiter(text)).await;
        let mut waiters = line_up(&limiter, 5_000, start).await;

        let before = redis.bytes_moved();
        for _ in 0..500 {
            drop(waiters.pop());
            limiter.refund("a", 0).await.unwrap();
        }
        // The line takes 85,000 bytes.
        let per_call = (redis.bytes_moved() - before) / 1_000;
        assert!(per_call < 16_000, "{text}: {per_call}");
        while waiters.pop().is_some() {}
        assert_eq!(wait_for_a_newcomer(&limiter).await, first_wait, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_line_keeps_the_quota_and_reuses_the_places_at_its_end() {
    for text in [
        "100/s burst 1",
        "400/4s log",
        "100/s burst 1 and 300/2s log",
    ] {
        let ((_server, redis), start) = (paused(), Instant::now());
        let limiter = redis.limiter(text);
        let taken = limiter.take_up_to("a", 9_999).await.unwrap();
        let mut waiters = line_up(&limiter, 1_200, start).await;
        waiters.truncate(600);
        let latecomers = async {
            sleep(Duration::from_millis(1_005)).await;
            join_all(line_up(&limiter, 1_000, start).await).await
        };
        let (mut ends, later) = tokio::join!(join_all(waiters), latecomers);
        ends.extend(later);
        ends.sort();
        assert_eq!(ends[1_599], seconds(16), "{text}");

        let clock = MockClock::new();
        let judge = Limiter::builder(quota(text))
            .clock(clock.clone())
            .build()
            .unwrap();
        judge.try_acquire(taken).unwrap();
        for end in ends {
            clock.set(end);
            assert!(judge.try_acquire(1).is_ok(), "{text} at {end:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_value_that_expires_while_it_is_written_leaves_nothing_behind() {
    let (server, redis) = paused();
    let limiter = redis.limiter("1000/150ms log");
    for _ in 0..400 {
        limiter.charge("a", 1).await.unwrap();
    }
    advance(100).await;
    limiter.refund("a", 1).await.unwrap();
    assert_eq!(server.query::<u64>("EXISTS test{}a"), 0);
}

#[tokio::test(start_paused = true)]
async fn calls_under_several_quotas_can_meet_a_long_value_in_one_script() {
    let (_server, redis) = paused();
    let (limiter, other) = (redis.limiter("1000/day log"), quota("2000/day log"));
    assert_eq!(passes(&limiter, "a", 400).await, 400);
    let looks = async || {
        limiter
            .standing_with("a", &other)
            .await
            .unwrap()
            .remaining()
    };
    let takes = async || limiter.try_acquire("a", 1).await.unwrap().remaining();
    let answers = tokio::join!(takes(), looks(), takes(), looks(), takes());
    assert_eq!(answers, (599, 1_599, 598, 1_598, 597));
}

#[tokio::test]
async fn no_value_is_lost_to_a_rewrite_while_its_slot_migrates() {
    let nodes = crate::server::cluster(2, 0);
    let limiter = crate::builder("300/h log").url(&nodes[0].url()).unwrap();
    assert_eq!(passes(&limiter, "a", 256).await, 256);

    let slot: usize = nodes[0].query("CLUSTER KEYSLOT test{}a");
    let (from, to) = (&nodes[slot / 8_192], &nodes[1 - slot / 8_192]);
    for (node, state, other) in [(to, "IMPORTING", from), (from, "MIGRATING", to)] {
        let id: String = other.query("CLUSTER MYID");
        node.run(&format!("CLUSTER SETSLOT {slot} {state} {id}"));
    }
    // This entry makes the log a long one, which is written afresh.
    limiter.try_acquire("a", 1).await.unwrap();
    assert_eq!(limiter.available("a").await, Ok(43));

    // One script empties the key, and then writes it under another quota.
    let plan = quota("9/h");
    let (_, reset, granted) = tokio::join!(
        limiter.available("a"),
        limiter.reset("a"),
        limiter.try_acquire_with("a", 2, &plan)
    );
    assert_eq!((reset, granted.unwrap().remaining()), (Ok(()), 7));
}
