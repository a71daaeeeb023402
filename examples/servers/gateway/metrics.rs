//! The gate's decisions as Prometheus metrics.

use std::error::Error;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use metrics::{Unit, counter, describe_counter, describe_histogram, histogram};
use metrics_exporter_prometheus::PrometheusBuilder;
use penstock::http::Event;
use tokio::net::TcpListener;

const DECISIONS: &str = "penstock_decisions_total";
const DELAYS: &str = "penstock_delay_seconds";

/// Serves `/metrics` in the background.
pub fn serve(listener: TcpListener) -> Result<(), Box<dyn Error>> {
    let builder = PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0, 30.0])?;
    let recorder = builder.install_recorder()?;
    describe_counter!(DECISIONS, "Decisions, by policy and outcome");
    describe_histogram!(
        DELAYS,
        Unit::Seconds,
        "The time that requests waited in a queue"
    );

    // The recorder keeps each delay until it is told to add them up.
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let app = Router::new().route("/metrics", get(async move || recorder.render()));
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(())
}

/// The gate's hook. No label comes from the request, so clients cannot add series.
pub fn record(event: &Event<'_>) {
    let (policy, outcome) = (event.policy().into_owned(), event.outcome().as_str());
    if event.status().is_none() && !event.wait().is_zero() {
        histogram!(DELAYS, "policy" => policy.clone()).record(event.wait());
    }
    counter!(DECISIONS, "policy" => policy, "outcome" => outcome).increment(1);
}
