//! API-key tiers, route costs, and a quota that changes while serving.
//!
//! ```sh
//! cargo run --features tower --example tiers
//! curl -i -H 'x-api-key: pro-demo' http://127.0.0.1:3000/search
//! ```
//!
//! Type a quota such as `20/min` into the running server to give it to the free tier.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use clap::Parser;
use penstock::KeyedLimiter;
use penstock::http::{Charge, ClientKey, RateLimitLayer};
use tokio::net::TcpListener;

/// Serves /, /search (5 tokens) and /health (free) to the API keys free-demo and pro-demo.
/// Each line of input is a new quota for the free tier.
#[derive(Parser)]
#[command(name = "tiers")]
struct Options {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let free = Arc::new(KeyedLimiter::new("10/min".parse()?)?);
    let pro = Arc::new(KeyedLimiter::new("100/s and 100000/day".parse()?)?);

    let tiers = RateLimitLayer::with_limiter(free.clone()).per_request(move |request| {
        let charge = match request.uri().path() {
            "/health" => return Charge::exempt(),
            "/search" => Charge::cost(5),
            _ => Charge::cost(1),
        };
        // Only known keys get a bucket. Anyone else is counted by address, on the free tier.
        match request.header("x-api-key") {
            Some(key @ "pro-demo") => charge.key(key).limiter(pro.clone()),
            Some(key @ "free-demo") => charge.key(key),
            _ => charge,
        }
    });
    let app = Router::new()
        .route("/", get(|| async { "hello\n" }))
        .route("/search", get(|| async { "results\n" }))
        .route("/health", get(|| async { "up\n" }))
        .layer(tiers);

    let listener = TcpListener::bind(options.listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    std::thread::spawn(move || follow_input(&free));
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, app).await?)
}

fn follow_input(free: &KeyedLimiter<ClientKey>) {
    for line in std::io::stdin().lines().map_while(Result::ok) {
        match line.parse().and_then(|quota| free.set_quota(quota)) {
            Ok(()) => println!("the free tier is now {}", free.quota()),
            Err(error) => println!("the free tier stays {}: {error}", free.quota()),
        }
    }
}
