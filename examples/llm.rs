//! Paces LLM calls by requests and by tokens a minute, and settles the real cost afterwards.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use penstock::Limiter;
use tokio::task::JoinSet;

/// What a reply is expected to add to the prompt's tokens.
const EXPECTED_REPLY: u64 = 500;

struct Budget {
    requests: Limiter,
    tokens: Limiter,
}

impl Budget {
    /// Makes one call within both limits, and gives the tokens that it really used.
    async fn call(&self, prompt_tokens: u64) -> Result<u64, Box<dyn Error + Send + Sync>> {
        let estimate = prompt_tokens + EXPECTED_REPLY;
        self.tokens.acquire(estimate).await?;
        self.requests.acquire(1).await?;

        let used = pretend_model(prompt_tokens).await;
        match used.checked_sub(estimate) {
            // The excess may become debt, which later callers wait out.
            Some(excess) => self.tokens.charge(excess)?,
            None => self.tokens.refund(estimate - used),
        }
        Ok(used)
    }
}

/// Stands in for the provider, whose reply reports the tokens used.
async fn pretend_model(prompt_tokens: u64) -> u64 {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(50..200))).await;
    prompt_tokens + fastrand::u64(50..1_200)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let budget = Arc::new(Budget {
        requests: Limiter::new("600/min burst 5".parse()?)?,
        tokens: Limiter::new("600_000/min burst 10_000".parse()?)?,
    });
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    for _ in 0..20 {
        let budget = budget.clone();
        calls.spawn(async move { budget.call(fastrand::u64(200..3_000)).await });
    }
    let mut total = 0;
    while let Some(used) = calls.join_next().await {
        let used = used??;
        total += used;
        println!(
            "{:5.2} s: {used:>4} tokens, {total} in all",
            start.elapsed().as_secs_f64()
        );
    }
    Ok(())
}
