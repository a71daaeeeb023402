//! A server with a rate limit for each client, to try out or to load.
//!
//! ```sh
//! cargo run --release -p penstock-servers --example gateway -- --quota '10/s burst 100'
//! curl -i http://127.0.0.1:3000/
//! ```

mod metrics;
mod state;

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, ServiceExt};
use clap::{Parser, ValueEnum};
use penstock::http::{Gate, Headers, Store, TrustedProxies};
use penstock::{KeyedLimiter, Quota, RedisLimiter};
use state::State;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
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

    /// The most requests that each client may have in progress
    #[arg(long, value_name = "COUNT")]
    max_in_flight: Option<u32>,

    /// A proxy, or range of them, whose X-Forwarded-For is believed; may be repeated
    #[arg(long, value_name = "CIDR")]
    trusted_proxy: Vec<String>,

    /// Which rate-limit headers to send
    #[arg(long, value_enum, ignore_case = true, default_value = "standard")]
    headers: HeaderStyle,

    /// Count and report as usual, but refuse and delay nothing, and send no rate-limit headers
    #[arg(long)]
    shadow: bool,

    /// Serve Prometheus metrics at /metrics on this address
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<String>,

    /// Restore the buckets from this file, and save them to it on a timer and on SIGTERM or Ctrl-C
    #[arg(long, value_name = "FILE", conflicts_with = "redis")]
    state: Option<PathBuf>,

    /// The time between saves
    #[arg(long, value_name = "SECONDS", default_value_t = 10, requires = "state")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    save_every: u32,

    /// Share the limit with other gateways through Redis, as in redis://127.0.0.1:6379
    #[arg(long, value_name = "URL")]
    redis: Option<String>,

    /// Draw busy clients' tokens from Redis in blocks, and decide their requests locally
    #[arg(long, requires = "redis")]
    leased: bool,

    /// Serve without the gate, as a baseline for load tests
    #[arg(long, conflicts_with_all = ["quota", "max_in_flight", "trusted_proxy", "headers"])]
    #[arg(conflicts_with_all = ["shadow", "metrics", "state", "redis"])]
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

fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let runtime = Runtime::new()?;
    if let Some(url) = &options.redis {
        let mut builder = RedisLimiter::builder("penstock:gateway", options.quota.clone());
        if options.leased {
            builder = builder.leased();
        }
        let limiter = builder.url(url)?;
        runtime.block_on(serve(options, limiter.clone().into()))?;
        return Ok(runtime.block_on(limiter.flush())?);
    }
    let limiter = Arc::new(KeyedLimiter::new(options.quota.clone())?);
    let open = |path| State::open(limiter.clone(), path);
    let state = options.state.clone().map(open).transpose()?;
    if let Some(state) = state.clone() {
        runtime.spawn(state.keep_saving(Duration::from_secs(options.save_every.into())));
    }
    runtime.block_on(serve(options, limiter.into()))?;
    // This ends every request and any save in progress, so the last save misses nothing.
    drop(runtime);
    Ok(state.map_or(Ok(()), |state| state.save())?)
}

fn gate(options: &Options, store: Store) -> Result<Gate<Store>, penstock::Error> {
    let mut gate = Gate::with_limiter(store)
        .trusted_proxies(TrustedProxies::ranges(&options.trusted_proxy)?)
        .headers(match options.headers {
            HeaderStyle::Standard => Headers::Standard,
            HeaderStyle::Legacy => Headers::Legacy,
            HeaderStyle::None => Headers::None,
        });
    if let Some(requests) = options.max_in_flight {
        gate = gate.max_in_flight(requests)?;
    }
    if options.metrics.is_some() {
        gate = gate.on_decision(metrics::record);
    }
    Ok(if options.shadow { gate.shadow() } else { gate })
}

/// Serves until it is told to stop.
async fn serve(options: &Options, store: Store) -> Result<(), Box<dyn Error>> {
    let (gate, stop) = (gate(options, store)?, stop_signal()?);
    let listener = listen(&options.listen).await?;
    let mut addresses = format!("listening on http://{}", listener.local_addr()?);
    if let Some(address) = &options.metrics {
        let listener = listen(address).await?;
        addresses += &format!("\nmetrics on http://{}/metrics", listener.local_addr()?);
        metrics::serve(listener)?;
    }
    println!("{addresses}");

    let ok = || async { ([(CONTENT_TYPE, "application/json")], r#"{"ok":true}"#) };
    let app = Router::new().route("/", get(ok)).with_state(());
    if options.no_limit {
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
    } else {
        // `app.layer(gate)` does the same. Around the router, it spares the boxes that axum puts
        // around each layer inside one.
        let app = ServiceBuilder::new()
            .map_response(IntoResponse::into_response)
            .layer(gate)
            .service(app);
        let app = ServiceExt::<Request>::into_make_service_with_connect_info::<SocketAddr>(app);
        tokio::spawn(axum::serve(listener, app).into_future());
    }
    stop.await;
    Ok(())
}

async fn listen(address: &str) -> Result<TcpListener, String> {
    let listener = TcpListener::bind(address).await;
    listener.map_err(|error| format!("cannot listen on {address}: {error}"))
}

/// Starts to listen for SIGTERM and Ctrl-C at once, and ends when one comes.
#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = Option<()>>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            received = terminate.recv() => received,
            received = interrupt.recv() => received,
        }
    })
}

#[cfg(windows)]
fn stop_signal() -> std::io::Result<impl Future<Output = Option<()>>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await })
}
