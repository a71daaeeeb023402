//! A reqwest client whose quota is ten times too high, against the gateway on loopback.

use std::cell::Cell;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::future::join_all;
use governor::{DefaultDirectRateLimiter, RateLimiter};
use penstock::Quota;
use penstock::http::Provider;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, Response, StatusCode};
use tokio::time::{sleep, timeout};

use crate::gateway;
use crate::harness::{row, table};

const CALLERS: usize = 50;
const HOST: &str = "gateway";
/// The server's rate is a tenth of this.
const CLIENT_RATE: u32 = 1_000;
/// It ends in the middle of a window, so that the number of windows is certain.
const RUN: Duration = Duration::from_millis(10_500);
/// Each server's quota, and the most that it allows in a run.
const SERVERS: [(&str, u32); 4] = [
    ("100/s", 1_150),
    ("100/s burst 50", 1_100),
    ("100/s fixed", 1_100),
    ("100/s log", 1_100),
];

enum Pacer {
    Penstock(Provider),
    /// Each caller sleeps for the `Retry-After` that it is given.
    Governor(DefaultDirectRateLimiter),
}

impl Pacer {
    async fn before(&self) {
        match self {
            Self::Penstock(provider) => drop(provider.acquire(HOST, 1).await.unwrap()),
            Self::Governor(limiter) => limiter.until_ready().await,
        }
    }

    async fn after(&self, reply: Response) {
        if let Self::Penstock(provider) = self {
            provider.observe(HOST, reply.status(), reply.headers());
        }
        let retry_after = reply.headers().get(RETRY_AFTER).cloned();
        reply.bytes().await.unwrap();
        if let (Self::Governor(_), Some(seconds)) = (self, retry_after) {
            let seconds = seconds.to_str().unwrap().parse().unwrap();
            sleep(Duration::from_secs(seconds)).await;
        }
    }
}

#[derive(Default)]
struct Tally {
    served: Cell<u32>,
    /// The answered calls that were sent after the first reply, and how many of those were refused.
    informed: Cell<u32>,
    refused: Cell<u32>,
}

async fn run(pacer: &Pacer, server: SocketAddr) -> Tally {
    let client = Client::builder().no_proxy().build().unwrap();
    let (url, tally) = (format!("http://{server}/"), Tally::default());
    let add = |count: &Cell<u32>, holds: bool| count.set(count.get() + u32::from(holds));
    let caller = async |_| {
        loop {
            pacer.before().await;
            let is_informed = tally.served.get() > 0;
            let reply = client.get(&url).send().await.unwrap();
            let is_refused = reply.status() == StatusCode::TOO_MANY_REQUESTS;
            add(&tally.served, !is_refused);
            add(&tally.informed, is_informed);
            add(&tally.refused, is_informed && is_refused);
            pacer.after(reply).await;
        }
    };
    let _ = timeout(RUN, join_all((0..CALLERS).map(caller))).await;
    tally
}

pub fn compare() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.unwrap();
    table(
        "A client with ten times the server's quota, and 50 calls at once",
        &[
            "Server",
            "Headers",
            "penstock: refused",
            "used",
            "governor: refused",
            "used",
        ],
    );
    for (quota, allowed) in SERVERS {
        for headers in ["standard", "legacy"] {
            let ours = Provider::new(Quota::per_second(CLIENT_RATE.into())).unwrap();
            let theirs = governor::Quota::per_second(NonZeroU32::new(CLIENT_RATE).unwrap());
            let mut cells = vec![format!("`{quota}`"), headers.to_owned()];
            for pacer in [
                Pacer::Penstock(ours),
                Pacer::Governor(RateLimiter::direct(theirs)),
            ] {
                let (_process, server) = gateway(&["--quota", quota, "--headers", headers]);
                let tally = runtime.block_on(run(&pacer, server));
                cells.push(percent(tally.refused.get(), tally.informed.get()));
                cells.push(percent(tally.served.get(), allowed));
            }
            row(&cells);
        }
    }
}

fn percent(part: u32, whole: u32) -> String {
    format!("{:.1}%", 100.0 * f64::from(part) / f64::from(whole))
}
