//! Months and time zones, on the server's clock.

use crate::injected::{advance, paused};
use crate::suite::quota;
use crate::{denial, passes, seconds};

const HOUR: u64 = 3_600;
const DAY: u64 = 24 * HOUR;

#[tokio::test(start_paused = true)]
async fn windows_end_where_the_calendar_says() {
    // From 2 January 2027. Los Angeles moves its clocks forward on 14 March.
    let los_angeles = "100/day fixed aligned America/Los_Angeles";
    for (text, after, waits) in [
        ("100/month fixed aligned", 0, [30 * DAY, 28 * DAY, 31 * DAY]),
        (
            "100/month stepped aligned day 31",
            0,
            [29 * DAY, 28 * DAY, 31 * DAY],
        ),
        (los_angeles, 71 * DAY, [8 * HOUR, 23 * HOUR, DAY]),
        ("100/week fixed aligned", 0, [2 * DAY, 7 * DAY, 7 * DAY]),
        ("100/week fixed", 0, [5 * DAY, 7 * DAY, 7 * DAY]),
    ] {
        let (_server, redis) = paused();
        let limiter = redis.limiter(text);
        advance(1_000 * after).await;
        for wait in waits {
            assert_eq!(limiter.take_up_to("a", 999).await, Ok(100), "{text}");
            assert_eq!(
                denial(limiter.try_acquire("a", 1).await).retry_after(),
                Some(seconds(wait)),
                "{text}"
            );
            advance(1_000 * wait - 1).await;
            assert_eq!(limiter.available("a").await, Ok(0), "{text}");
            advance(1).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_debt_is_paid_month_by_month_whatever_the_clocks_differ_by() {
    let (_server, redis) = paused();
    // To 2 January 2031, which this process's clock knows nothing of.
    redis.step(1_000 * (1_461 * DAY) as i64);
    let limiter = redis.limiter("10/month fixed aligned");
    limiter.charge("a", 240).await.unwrap();
    let wait = denial(limiter.try_acquire("a", 1).await).retry_after();
    assert_eq!(wait, Some(seconds(730 * DAY)));
    advance(1_000 * 730 * DAY - 1).await;
    assert_eq!(limiter.available("a").await, Ok(0));
    advance(1).await;
    assert_eq!(passes(&limiter, "a", 11).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_server_without_the_calendar_keeps_its_state_to_the_right_day() {
    let (server, redis) = paused();
    let [monthly, other] = ["100/month fixed aligned", "50/day"].map(|text| redis.limiter(text));
    monthly.try_acquire("a", 80).await.unwrap();
    assert!(
        server
            .query::<Vec<u8>>("GET test{}a")
            .starts_with(b"pk2 f100,")
    );
    advance(1_000 * (30 * DAY - 1)).await;
    other.try_acquire("a", 15).await.unwrap();
    let look = async || {
        other
            .standing_with("a", &quota("100/month fixed aligned"))
            .await
            .unwrap()
            .remaining()
    };
    assert_eq!(look().await, 5);
    advance(1_000).await;
    other.try_acquire("a", 1).await.unwrap();
    assert_eq!(look().await, 99);
}
