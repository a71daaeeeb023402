//! Calling a provider that limits both requests and tokens, as `examples/llm.rs` does.

use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use penstock::{Claim, Clock, Limiter, acquire_all};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::{quota, secs};

struct Budget {
    requests: Limiter,
    tokens: Limiter,
}

fn budget() -> Arc<Budget> {
    let limiter = |text| Limiter::builder(quota(text)).clock(Clock::tokio());
    Arc::new(Budget {
        requests: limiter("600/min burst 5").build().unwrap(),
        tokens: limiter("600_000/min burst 10_000").build().unwrap(),
    })
}

/// Starts 1,200 calls of 700 tokens and then 400 of 3,500. Gives the time and cost of each, in order.
async fn send_all<F>(wait: impl Fn(Arc<Budget>, u64) -> F) -> Vec<(Duration, u64)>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (budget, start, mut calls) = (budget(), Instant::now(), JoinSet::new());
    for cost in repeat_n(700, 1_200).chain(repeat_n(3_500, 400)) {
        let wait = wait(budget.clone(), cost);
        calls.spawn(async move {
            wait.await;
            (start.elapsed(), cost)
        });
    }
    let mut sent = calls.join_all().await;
    sent.sort();
    sent
}

fn most_in_a_minute(sent: &[(Duration, u64)]) -> u64 {
    let from = |first: usize| {
        let is_within = |(time, _): &&(Duration, u64)| *time <= sent[first].0 + secs(60);
        let calls = sent[first..].iter().take_while(is_within);
        calls.map(|(_, cost)| cost).sum()
    };
    (0..sent.len()).map(from).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn waiting_for_both_at_once_keeps_every_minute_within_the_bound() {
    let sent = send_all(|budget, cost| async move {
        let tokens = budget.tokens.claim(cost).refundable();
        let request = budget.requests.claim(1);
        acquire_all(&[&request, &tokens]).await.unwrap();
        assert_eq!(tokens.into_receipt().unwrap().cost(), cost);
    });
    let sent = sent.await;
    let most = most_in_a_minute(&sent);
    assert!((600_000..=610_000).contains(&most), "{most}");
    // The small calls take two minutes of requests, and the large ones 140 s of tokens.
    assert!(sent[1_599].0 <= secs(260), "{:?}", sent[1_599]);
}

/// Shows that this traffic is one that can pass the bound.
#[tokio::test(start_paused = true)]
async fn waiting_for_one_and_then_the_other_bunches_calls_up() {
    let sent = send_all(|budget, cost| async move {
        budget.tokens.acquire(cost).await.unwrap();
        budget.requests.acquire(1).await.unwrap();
    });
    assert!(most_in_a_minute(&sent.await) > 900_000);
}

#[tokio::test(start_paused = true)]
async fn five_workers_that_are_each_told_to_retry_pause_once() {
    let (budget, start, mut workers) = (budget(), Instant::now(), JoinSet::new());
    for _ in 0..5 {
        let budget = budget.clone();
        workers.spawn(async move {
            let claims = (budget.requests.claim(1), budget.tokens.claim(700));
            acquire_all(&[&claims.0, &claims.1]).await.unwrap();
            sleep(secs(1)).await;
            budget.requests.block(secs(30)).unwrap();
            acquire_all(&[&claims.0, &claims.1]).await.unwrap();
            start.elapsed()
        });
    }
    assert_eq!(workers.join_all().await, [secs(31); 5]);
}
