//! A client that is paced by a provider's replies, on tokio's paused clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use penstock::http::{ClientKey, Gate, Headers, Provider, Verdict};
use penstock::{Clock, ErrorKind, KeyedLimiter};
use tokio::time::{Instant, sleep, timeout};

const HOST: &str = "api.example";

fn limiter(quota: &str) -> KeyedLimiter<ClientKey> {
    let builder = KeyedLimiter::builder(quota.parse().unwrap());
    builder.clock(Clock::tokio()).build().unwrap()
}

fn provider(quota: &str) -> Provider {
    Provider::with_limiter(limiter(quota))
}

/// Shows the provider a reply, whose headers are lines of `name: value`.
fn reply(provider: &Provider, status: u16, lines: &str) {
    let header = |line: &str| {
        let (name, value) = line.split_once(": ").unwrap();
        (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
    };
    let headers: HeaderMap = lines.lines().map(header).collect();
    provider.observe(HOST, StatusCode::from_u16(status).unwrap(), &headers);
}

fn count(remaining: u64, reset: u64) -> String {
    format!("x-ratelimit-remaining: {remaining}\nx-ratelimit-reset: {reset}")
}

/// The milliseconds from now at which each of these calls may go.
async fn times<const N: usize>(provider: &Provider, costs: [u64; N]) -> [u128; N] {
    let start = Instant::now();
    let call = async |cost| {
        provider.acquire(HOST, cost).await.unwrap();
        start.elapsed().as_millis()
    };
    join_all(costs.map(call)).await.try_into().unwrap()
}

/// The calls that go in the next second, with no replies.
async fn sent_in_a_second(provider: &Provider) -> usize {
    let call = |_| timeout(Duration::from_millis(999), provider.acquire(HOST, 1));
    join_all((0..100).map(call)).await.iter().flatten().count()
}

async fn serve(gate: &Gate) -> Response<()> {
    match gate.check(&Request::new(()).into_parts().0, None).await {
        Verdict::Refuse(reply) => reply.map(drop),
        Verdict::Admit(mut admission) => {
            let (mut head, ()) = Response::new(()).into_parts();
            head.headers = admission.finish(&head);
            Response::from_parts(head, ())
        }
    }
}

#[derive(Debug, Default)]
struct Tally {
    served: u64,
    refused: u64,
    has_reply: bool,
}

/// 50 callers for 20 seconds. Each way takes up to `latency` ms, and one reply in `loss` is lost.
async fn run(gate: &Gate, provider: &Provider, latency: u64, loss: u32) -> Tally {
    let tally = Arc::new(Mutex::new(Tally::default()));
    let caller = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            provider.acquire(HOST, 1).await.unwrap();
            let is_informed = tally.lock().unwrap().has_reply;
            sleep(Duration::from_millis(random.u64(1..=latency))).await;
            let response = serve(gate).await;
            sleep(Duration::from_millis(random.u64(1..=latency))).await;
            if random.u32(..loss) > 0 {
                provider.observe(HOST, response.status(), response.headers());
            }
            let mut tally = tally.lock().unwrap();
            tally.has_reply = true;
            tally.served += u64::from(response.status() == 200);
            tally.refused += u64::from(response.status() != 200 && is_informed);
        }
    };
    let _ = timeout(Duration::from_secs(20), join_all((0..50).map(caller))).await;
    std::mem::take(&mut tally.lock().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_quota_ten_times_too_high_is_seldom_refused_and_wastes_little() {
    // The server's quota, ours, and what the server allows in the run.
    for (theirs, ours, allowed) in [
        ("50/s", "500/s", 1_050),
        ("50/s burst 10", "500/s burst 10", 1_010),
        ("50/s fixed", "500/s", 1_000),
        ("50/s log", "500/s", 1_000),
        ("600/min burst 60", "100/s", 260),
        ("100/5s fixed", "200/s", 400),
        ("100/5s log", "200/s", 400),
        ("100/s and 300/10s fixed", "1000/s", 600),
    ] {
        for headers in [Headers::Standard, Headers::Legacy] {
            let gate = Gate::with_limiter(limiter(theirs)).global();
            let tally = run(&gate.headers(headers), &provider(ours), 5, u32::MAX).await;
            let is_good = tally.refused * 100 < tally.served && tally.served * 100 > allowed * 95;
            assert!(is_good, "{theirs}, {headers:?}: {tally:?} of {allowed}");
        }
    }
}

/// The first calls empty the bucket, and no reply is late enough to show that it refills.
#[tokio::test(start_paused = true)]
async fn a_bucket_that_fills_in_under_a_second_is_not_used_only_once_a_second() {
    for headers in [Headers::Standard, Headers::Legacy] {
        let gate = Gate::with_limiter(limiter("100/s burst 50")).global();
        let tally = run(&gate.headers(headers), &provider("1000/s"), 1, u32::MAX).await;
        let is_good = tally.refused == 0 && tally.served * 100 > 2_050 * 95;
        assert!(is_good, "{headers:?}: {tally:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_and_lost_replies_cost_some_speed_and_few_refusals() {
    for theirs in ["50/s", "50/s fixed", "50/s log"] {
        for (latency, loss) in [(100, u32::MAX), (5, 100)] {
            let gate = Gate::with_limiter(limiter(theirs)).global();
            let tally = run(&gate, &provider("500/s"), latency, loss).await;
            let is_good = tally.refused * 100 < tally.served && tally.served > 600;
            assert!(is_good, "{theirs}, {latency} ms: {tally:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_not_full_after_its_window_misleads_only_once() {
    let gate = Gate::with_limiter(limiter("50/s sliding")).global();
    let provider = provider("500/s");
    assert!(run(&gate, &provider, 5, u32::MAX).await.refused < 50);
    let later = run(&gate, &provider, 5, u32::MAX).await;
    // Of 1,000 it gets about 700 or 900, by where in the window its pauses fall.
    assert!(later.refused == 0 && later.served > 690, "{later:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_in_flight_are_taken_off_a_count() {
    let provider = provider("1000/s");
    times(&provider, [1; 11]).await;
    reply(&provider, 200, &count(30, 60));
    assert_eq!(sent_in_a_second(&provider).await, 20);
}

#[tokio::test(start_paused = true)]
async fn a_late_reply_does_not_raise_a_count_and_a_new_one_does() {
    let provider = provider("1000/s");
    times(&provider, [1; 10]).await;
    (1..=10).for_each(|remaining| reply(&provider, 200, &count(remaining, 60)));
    assert_eq!(sent_in_a_second(&provider).await, 1);
    reply(&provider, 200, &count(40, 60));
    assert_eq!(sent_in_a_second(&provider).await, 40);
}

#[tokio::test(start_paused = true)]
async fn requests_and_tokens_each_hold_calls_back() {
    let provider = provider("1000000/s");
    let openai = |requests, tokens| {
        format!(
            "x-ratelimit-remaining-requests: {requests}\nx-ratelimit-reset-requests: 20s\n\
             x-ratelimit-remaining-tokens: {tokens}\nx-ratelimit-reset-tokens: 6s"
        )
    };
    reply(&provider, 200, &openai(50, 900));
    assert_eq!(times(&provider, [10, 1_000]).await, [0, 6_000]);
    reply(&provider, 200, &openai(0, 900_000));
    reply(&provider, 200, &openai(0, 900_000));
    assert_eq!(times(&provider, [1]).await, [14_000]);

    for (provider, time) in [
        (self::provider("9000/s"), 60_000),
        (self::provider("9000/s").headers_count_calls(), 0),
    ] {
        reply(&provider, 200, &count(20, 60));
        assert_eq!(times(&provider, [3_000]).await, [time]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_header_lifts_the_callers_own_quota() {
    let provider = provider("2/s");
    reply(&provider, 200, &count(u64::MAX, 0));
    assert_eq!(times(&provider, [1; 4]).await, [0, 0, 500, 1_000]);
    let error = provider.acquire(HOST, 3).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.to_string().contains("burst, 2"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn calls_resume_at_the_quotas_pace_after_a_pause() {
    for quota in ["10/s burst 50", "10/s fixed", "1000/day and 10/s log"] {
        for (status, lines) in [
            (429, "retry-after: 5"),
            (503, "retry-after: 5"),
            (403, &count(0, 5)),
        ] {
            let provider = provider(quota);
            reply(&provider, status, lines);
            // A shorter pause does not end a longer one, and other hosts go on.
            reply(&provider, 429, "retry-after: 1");
            assert!(provider.acquire("other", 1).now_or_never().is_some());
            assert_eq!(times(&provider, [1]).await, [5_000]);
            reply(&provider, 200, "");
            assert_eq!(
                times(&provider, [1, 2, 1]).await,
                [100, 200, 400],
                "{quota}"
            );
        }
    }
    let provider = provider("10/s");
    for status in [200, 301, 500] {
        reply(&provider, status, "retry-after: 5");
    }
    reply(&provider, 403, "");
    reply(&provider, 503, "retry-after: soon");
    assert_eq!(times(&provider, [1, 1]).await, [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_a_call_that_was_waiting_for_the_quota() {
    let provider = provider("1/s and 5/day fixed");
    times(&provider, [1]).await;
    let refuse = async {
        sleep(Duration::from_millis(500)).await;
        reply(&provider, 429, "retry-after: 5");
    };
    assert_eq!(tokio::join!(times(&provider, [1]), refuse).0, [5_500]);
    let standing = provider.limiter().standing(&ClientKey::from(HOST));
    assert_eq!(standing.iter().nth(1).unwrap().remaining(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_with_no_advice_backs_off_with_jitter_and_recovers() {
    let (provider, mut shares) = (provider("1000/s"), Vec::new());
    for _ in 0..2 {
        for longest in [1, 2, 4, 8, 16, 32, 60, 60].map(|seconds| seconds * 1_000) {
            // The refusals of calls that were in flight together count once.
            (0..3).for_each(|_| reply(&provider, 429, ""));
            let [pause] = times(&provider, [1]).await;
            assert!((longest / 2..=longest).contains(&pause), "{pause} ms");
            shares.push(100 * pause / longest);
        }
        reply(&provider, 200, "");
    }
    assert!(shares.iter().any(|&share| share != shares[0]));
}

#[tokio::test(start_paused = true)]
async fn no_reply_holds_calls_for_longer_than_the_maximum() {
    let far = "ratelimit: a;r=0;t=999999999999999\nratelimit-policy: a;q=1;w=999999999999999";
    for (status, lines) in [
        (429, "retry-after: 999999999"),
        (200, &count(0, u64::MAX)),
        (200, far),
    ] {
        let (usual, short) = (provider("9/s"), provider("9/s"));
        let short = short.max_pause(Duration::from_secs(7)).unwrap();
        for (provider, time) in [(usual, 3_600_000), (short, 7_000)] {
            reply(&provider, status, lines);
            assert_eq!(times(&provider, [1]).await, [time], "{lines}");
        }
    }
    for bad in [Duration::ZERO, Duration::MAX] {
        assert!(provider("9/s").max_pause(bad).is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_reply_stops_counting() {
    for is_reported in [true, false] {
        let provider = provider("1000/s");
        times(&provider, [1; 10]).await;
        match is_reported {
            true => (0..10).for_each(|_| provider.observe_failure(HOST)),
            false => sleep(Duration::from_secs(30)).await,
        }
        times(&provider, [1]).await;
        reply(&provider, 200, &count(20, 60));
        assert_eq!(sent_in_a_second(&provider).await, 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_brings_no_count_is_soon_followed_by_another() {
    let provider = provider("1000/s");
    reply(&provider, 200, "ratelimit: a;r=0;t=600");
    assert_eq!(times(&provider, [1]).await, [600_000]);
    reply(&provider, 502, "");
    assert_eq!(times(&provider, [1]).await, [1_000]);
    // The provider no longer sends that count.
    reply(&provider, 200, "");
    assert_eq!(sent_in_a_second(&provider).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_grant_is_settled_and_a_cancelled_wait_takes_nothing() {
    let provider = provider("1000/day fixed");
    let left = || provider.limiter().available(&ClientKey::from(HOST));
    let grant = provider.acquire(HOST, 600).await.unwrap();
    let waiting = timeout(Duration::from_secs(1), provider.acquire(HOST, 500));
    waiting.await.unwrap_err();
    assert_eq!(left(), 400);
    grant.settle(100).unwrap();
    assert_eq!((times(&provider, [500]).await, left()), ([0], 400));
}

#[tokio::test(start_paused = true)]
async fn background_calls_leave_their_reserve_and_obey_the_host() {
    let provider = provider("5/s");
    let background = provider.background(3);
    assert_eq!(times(&background, [1, 1, 1]).await, [0, 0, 200]);
    assert_eq!(times(&provider, [3]).await, [0]);
    assert!(background.acquire(HOST, 3).await.is_err());

    // After the pause, the plain calls go first although they came later.
    reply(&provider, 429, "retry-after: 2");
    let ([late], plain) = tokio::join!(times(&background, [1]), times(&provider, [1, 1]));
    assert!(
        plain == [2_000, 2_200] && (2_400..2_500).contains(&late),
        "{plain:?}, {late}"
    );
}
