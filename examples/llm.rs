//! Calls an LLM provider within its limits on requests and on tokens a minute.
//!
//! Each call waits on an estimate of its tokens, and settles the real cost afterwards. The
//! provider's headers hold calls back further, and if it refuses one anyway, every worker pauses.
//!
//! `cargo run --features provider --example llm`

use std::time::{Duration, Instant};

use http::Response;
use penstock::http::Provider;
use tokio::task::JoinSet;

type Error = Box<dyn std::error::Error + Send + Sync>;

const HOST: &str = "llm.example";
/// What a reply is expected to add to the prompt's tokens.
const EXPECTED_REPLY: u64 = 500;
const TRIES: u32 = 5;

/// Makes one call, and gives the tokens that it really used.
async fn call(provider: Provider, prompt_tokens: u64) -> Result<u64, Error> {
    for _ in 0..TRIES {
        let grant = provider
            .acquire(HOST, prompt_tokens + EXPECTED_REPLY)
            .await?;
        let reply = complete(prompt_tokens).await?;
        provider.observe(HOST, reply.status(), reply.headers());
        grant.settle(*reply.body())?;
        if reply.status().is_success() {
            return Ok(*reply.body());
        }
        println!("the provider asks for a pause");
    }
    Err(format!("the provider refused the call {TRIES} times").into())
}

/// Stands in for the provider, which refuses one call in ten. The body is the tokens used.
async fn complete(prompt_tokens: u64) -> http::Result<Response<u64>> {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(50..200))).await;
    let reply = Response::builder();
    match fastrand::u8(..10) {
        0 => reply.status(429).header("retry-after", "1").body(0),
        _ => reply.body(prompt_tokens + fastrand::u64(50..1_200)),
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let provider = Provider::new("600_000/min burst 10_000".parse()?)?;
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    for _ in 0..20 {
        calls.spawn(call(provider.clone(), fastrand::u64(200..3_000)));
    }
    while let Some(used) = calls.join_next().await {
        println!("{:5.2} s: {} tokens", start.elapsed().as_secs_f64(), used??);
    }
    Ok(())
}
