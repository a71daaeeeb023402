//! A server with a rate limit for each client, to try out or to load.
//!
//! ```sh
//! cargo run --release -p penstock-servers --example gateway -- --quota '10/s burst 100'
//! curl -i http://127.0.0.1:3000/
//! ```

mod metrics;

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, ServiceExt};
use clap::{Parser, ValueEnum};
use penstock::http::{Headers, RateLimitLayer, Store, TrustedProxies};
use penstock::{KeyedLimiter, Quota};
use tokio::net::TcpListener;
use tower::ServiceBuilder;

/// Serves {"ok":true} at /, behind a rate limit for each client address.
#[derive(Parser)]
#[command(name = "gateway")]
struct Options {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:3000")]
    listen: String,

    /// Each client's quota; with a queue, as in '10/s leaky queue 20', requests are delayed
    #[arg(long, default_value = "10/s burst 100")]
    quota: Quota,

    /// A proxy, or range of them, whose X-Forwarded-For is believed; may be repeated
    #[arg(long, value_name = "CIDR")]
    trusted_proxy: Vec<String>,

    /// Which rate-limit headers to send
    #[arg(long, value_enum, ignore_case = true, default_value = "standard")]
    headers: HeaderStyle,

    /// Share the limit with other gateways through Redis, as in redis://127.0.0.1:6379
    #[arg(long, value_name = "URL", conflicts_with = "no_limit")]
    redis: Option<String>,

    /// Count and report as usual, but refuse and delay nothing, and send no rate-limit headers
    #[arg(long)]
    shadow: bool,

    /// Serve Prometheus metrics at /metrics on this address
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<String>,

    /// Serve without the layer, as a baseline for load tests
    #[arg(long, conflicts_with_all = ["quota", "trusted_proxy", "headers", "shadow", "metrics"])]
    no_limit: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum HeaderStyle {
    /// RateLimit and RateLimit-Policy
    Standard,
    /// X-RateLimit-Limit, -Remaining and -Reset
    Legacy,
    /// Only Retry-After
    #[value(alias = "off")]
    None,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn store(options: &Options) -> Result<Store, penstock::Error> {
    let quota = options.quota.clone();
    if let Some(url) = &options.redis {
        return penstock::RedisLimiter::new(url, "penstock:gateway", quota).map(Store::from);
    }
    KeyedLimiter::new(quota).map(Store::from)
}

async fn listen(address: &str) -> Result<TcpListener, String> {
    let listener = TcpListener::bind(address).await;
    listener.map_err(|error| format!("cannot listen on {address}: {error}"))
}

async fn serve(options: Options) -> Result<(), Box<dyn Error>> {
    let mut layer = RateLimitLayer::with_limiter(store(&options)?)
        .trusted_proxies(TrustedProxies::ranges(&options.trusted_proxy)?)
        .headers(match options.headers {
            HeaderStyle::Standard => Headers::Standard,
            HeaderStyle::Legacy => Headers::Legacy,
            HeaderStyle::None => Headers::None,
        });
    if options.shadow {
        layer = layer.shadow();
    }
    let ok = || async { ([(CONTENT_TYPE, "application/json")], r#"{"ok":true}"#) };
    let app = Router::new().route("/", get(ok)).with_state(());

    let listener = listen(&options.listen).await?;
    let mut addresses = format!("listening on http://{}", listener.local_addr()?);
    if let Some(address) = &options.metrics {
        let listener = listen(address).await?;
        addresses += &format!("\nmetrics on http://{}/metrics", listener.local_addr()?);
        metrics::serve(listener)?;
        layer = layer.on_decision(metrics::record);
    }
    println!("{addresses}");

    if options.no_limit {
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        return Ok(axum::serve(listener, app).await?);
    }
    // `app.layer(layer)` does the same. Around the router, it spares the boxes that axum puts
    // around each layer inside one.
    let app = ServiceBuilder::new()
        .map_response(IntoResponse::into_response)
        .layer(layer)
        .service(app);
    let app = ServiceExt::<Request>::into_make_service_with_connect_info::<SocketAddr>(app);
    Ok(axum::serve(listener, app).await?)
}
