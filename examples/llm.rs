//! Calls an LLM provider within its limits on requests and on tokens a minute.
//!
//! Each call waits for both at once, on an estimate of its tokens, and settles the real cost
//! afterwards. If the provider refuses a call anyway, every worker pauses for its `Retry-After`.
//!
//! `cargo run --features tokio --example llm`

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use penstock::{Claim, Limiter, acquire_all};
use tokio::task::JoinSet;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// What a reply is expected to add to the prompt's tokens.
const EXPECTED_REPLY: u64 = 500;
const TRIES: u32 = 5;

struct Client {
    requests: Limiter,
    tokens: Limiter,
    provider: PretendProvider,
}

impl Client {
    /// Makes one call within both limits, and gives the tokens that it really used.
    async fn call(&self, prompt_tokens: u64) -> Result<u64, Error> {
        let estimate = prompt_tokens + EXPECTED_REPLY;
        for _ in 0..TRIES {
            let tokens = self.tokens.claim(estimate).refundable();
            acquire_all(&[&self.requests.claim(1), &tokens]).await?;
            let receipt = tokens.into_receipt().expect("the claim was granted");

            match self.provider.complete(prompt_tokens).await {
                Reply::Done { used } => {
                    match used.checked_sub(estimate) {
                        // The excess may become debt, which later callers wait out.
                        Some(excess) => self.tokens.charge(excess)?,
                        None => self.tokens.refund_grant(receipt, estimate - used),
                    }
                    return Ok(used);
                }
                Reply::TooManyRequests { retry_after } => {
                    println!("the provider asks for a pause of {retry_after:.2?}");
                    // Blocks do not add up, so each worker can pass on what it was told.
                    self.requests.block(retry_after)?;
                    self.tokens.refund_grant(receipt, estimate);
                }
            }
        }
        Err(format!("the provider refused the call {TRIES} times").into())
    }
}

enum Reply {
    Done { used: u64 },
    TooManyRequests { retry_after: Duration },
}

/// Stands in for the provider. It is overloaded when the eighth and ninth calls come.
#[derive(Default)]
struct PretendProvider {
    calls: AtomicU32,
}

impl PretendProvider {
    async fn complete(&self, prompt_tokens: u64) -> Reply {
        let number = self.calls.fetch_add(1, Relaxed) + 1;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(50..200))).await;
        match number {
            8 | 9 => Reply::TooManyRequests {
                retry_after: Duration::from_secs(1),
            },
            _ => Reply::Done {
                used: prompt_tokens + fastrand::u64(50..1_200),
            },
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let client = Arc::new(Client {
        requests: Limiter::new("600/min burst 5".parse()?)?,
        tokens: Limiter::new("600_000/min burst 10_000".parse()?)?,
        provider: PretendProvider::default(),
    });
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    for _ in 0..20 {
        let client = client.clone();
        calls.spawn(async move { client.call(fastrand::u64(200..3_000)).await });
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
