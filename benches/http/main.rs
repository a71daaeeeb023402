//! The HTTP layer beside tower_governor, the gateway under wrk, and a client of the gateway.
//!
//! ```sh
//! cargo bench -p penstock-bench-http -- [layer] [router] [wrk] [flood] [provider]
//! ```

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../tests/http/process.rs"]
mod process;
mod provider;

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderName, HeaderValue, Request, Response};
use harness::{Round, quantile, race, row, selected, table};
use penstock::http::{Headers, RateLimitLayer, TrustedProxies};
use penstock::{Limiter, Quota};
use process::{Process, example};
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::SmartIpKeyExtractor;

const CLIENTS: u32 = 1_000;
/// Requests are built outside the timing, few enough at a time to stay in the cache.
const BATCH: u32 = 50;

#[derive(Clone, Copy)]
struct Case {
    admitted: bool,
    headers: Headers,
    proxied: bool,
    routed: bool,
}

fn main() {
    if selected("layer") {
        compare("Nanoseconds added to a service", false);
    }
    if selected("router") {
        compare("Nanoseconds added to an axum router", true);
    }
    if selected("wrk") {
        throughput();
    }
    if selected("flood") {
        flood();
    }
    if selected("provider") {
        provider::compare();
    }
}

fn compare(title: &str, routed: bool) {
    table(
        title,
        &[
            "Request",
            "penstock",
            "tower_governor",
            "Floor",
            "Share above the floor",
        ],
    );
    for admitted in [true, false] {
        let rows = [
            ("no headers", Headers::None, false),
            ("no headers, through a proxy", Headers::None, true),
            ("X-RateLimit headers", Headers::Legacy, false),
            ("RateLimit headers", Headers::Standard, false),
        ];
        for (name, headers, proxied) in rows {
            let case = Case {
                admitted,
                headers,
                proxied,
                routed,
            };
            // Where a table lands in memory moves the figure, so each race has new ones.
            // tower_governor's denials are slow, so those races are short.
            let (races, rounds) = if admitted { (9, 15) } else { (3, 5) };
            let race = |_| {
                race(
                    rounds,
                    &mut [bare(case), floor(case), ours(case), theirs(case)],
                )
            };
            let races: Vec<_> = (0..races).map(race).collect();
            let added = |n: usize| quantile(races.iter().map(|t| t[n] - t[0]).collect(), 0.5);
            let [floor, ours, theirs] = [1, 2, 3].map(added);
            let if_admitted = |text| if admitted { text } else { String::new() };
            row(&[
                format!("{}, {name}", if admitted { "admitted" } else { "denied" }),
                format!("{ours:.0}"),
                format!("{theirs:.0}"),
                if_admitted(format!("{floor:.0}")),
                if_admitted(format!("{:.2}", (ours - floor) / (theirs - floor))),
            ]);
        }
    }
}

impl Case {
    /// The time to gain a token, and the burst.
    fn quota(self) -> (Duration, u32) {
        match self.admitted {
            true => (Duration::from_secs(1), 1_000_000),
            false => (Duration::from_secs(60), 1),
        }
    }

    fn request(self, client: u32) -> Request<Body> {
        let client = address(client);
        let mut request = Request::builder().header("host", "localhost");
        let mut peer = client;
        if self.proxied {
            request = request.header("x-forwarded-for", client.to_string());
            peer = Ipv4Addr::new(10, 0, 0, 1);
        }
        let peer = ConnectInfo(SocketAddr::from((peer, 50_000)));
        request.extension(peer).body(Body::empty()).unwrap()
    }
}

fn address(client: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0xc612_0000 + client * 97)
}

fn ok(_: Request<Body>) -> std::future::Ready<Result<Response<Body>, Infallible>> {
    let mut response = Response::new(Body::from(r#"{"ok":true}"#));
    let json = const { HeaderValue::from_static("application/json") };
    response.headers_mut().insert(CONTENT_TYPE, json);
    ready(Ok(black_box(response)))
}

fn router() -> Router {
    Router::new().route_service("/", service_fn(ok))
}

/// A contender that serves through `$layer`, whose type differs with its settings.
macro_rules! behind {
    ($case:expr, $layer:expr) => {
        match $case.routed {
            true => contender($case, router().layer($layer)),
            false => contender($case, Layer::layer(&$layer, service_fn(ok))),
        }
    };
}

fn bare(mut case: Case) -> Round<'static> {
    case.admitted = true;
    match case.routed {
        true => contender(case, router()),
        false => contender(case, service_fn(ok)),
    }
}

/// The least that any such layer does to admit: it finds the peer and the proxy's header, takes a
/// token from one lone bucket, and adds as many headers, all constant. It has no table of clients.
fn floor(mut case: Case) -> Round<'static> {
    static NAMES: [HeaderName; 5] = [
        HeaderName::from_static("ratelimit"),
        HeaderName::from_static("ratelimit-policy"),
        HeaderName::from_static("x-ratelimit-limit"),
        HeaderName::from_static("x-ratelimit-remaining"),
        HeaderName::from_static("x-ratelimit-reset"),
    ];
    case.admitted = true;
    let bucket = Arc::new(Limiter::new(Quota::per_second(1).burst(100_000_000)).unwrap());
    let proxy_header = HeaderName::from_static("x-forwarded-for");
    let names = match case.headers {
        Headers::Standard => &NAMES[..2],
        Headers::Legacy => &NAMES[2..],
        _ => &[],
    };
    let admit = move |request: Request<Body>| {
        black_box(request.extensions().get::<ConnectInfo<SocketAddr>>());
        black_box(case.proxied.then(|| request.headers().get(&proxy_header)));
        assert!(bucket.try_acquire(1).is_ok());
        request
    };
    let tell = move |mut response: Response<Body>| {
        for name in names {
            let value = const { HeaderValue::from_static("1") };
            response.headers_mut().insert(name, value);
        }
        response
    };
    behind!(
        case,
        ServiceBuilder::new().map_request(admit).map_response(tell)
    )
}

fn ours(case: Case) -> Round<'static> {
    let (period, burst) = case.quota();
    let layer = RateLimitLayer::new(Quota::new(1, period).burst(burst.into())).unwrap();
    let mut layer = layer.headers(case.headers);
    if case.proxied {
        layer = layer.trusted_proxies(TrustedProxies::ranges(["10.0.0.0/8"]).unwrap());
    }
    behind!(case, layer)
}

fn theirs(case: Case) -> Round<'static> {
    let (period, burst) = case.quota();
    let mut config = GovernorConfigBuilder::default();
    config.period(period).burst_size(burst);
    if case.proxied {
        let config = config.key_extractor(SmartIpKeyExtractor).finish();
        behind!(case, GovernorLayer::new(config.unwrap()))
    } else if case.headers == Headers::None {
        behind!(case, GovernorLayer::new(config.finish().unwrap()))
    } else {
        let config = config.use_headers().finish();
        behind!(case, GovernorLayer::new(config.unwrap()))
    }
}

/// Each round sends every client's request twice, and gives the nanoseconds that one takes.
fn contender<S, B>(case: Case, mut service: S) -> Round<'static>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    let mut pass = move || {
        let (mut time, mut admitted) = (Duration::ZERO, 0);
        for first in (0..CLIENTS).step_by(BATCH as usize) {
            let requests: Vec<_> = (first..first + BATCH).map(|n| case.request(n)).collect();
            let start = Instant::now();
            admitted += serve(&mut service, requests);
            time += start.elapsed();
        }
        (time, admitted)
    };
    assert_eq!(pass().1, CLIENTS);
    Box::new(move || {
        let passes = [pass(), pass()];
        let expected = if case.admitted { CLIENTS } else { 0 };
        assert!(passes.iter().all(|pass| pass.1 == expected));
        (passes[0].0 + passes[1].0).as_nanos() as f64 / f64::from(2 * CLIENTS)
    })
}

/// Gives the number admitted. It is a function of its own for callgrind's `--toggle-collect`.
#[inline(never)]
fn serve<S, B>(service: &mut S, requests: Vec<Request<Body>>) -> u32
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
{
    let (mut context, mut admitted) = (Context::from_waker(Waker::noop()), 0);
    for request in requests {
        assert!(service.poll_ready(&mut context).is_ready());
        let Poll::Ready(Ok(response)) = pin!(service.call(request)).poll(&mut context) else {
            panic!("nothing here waits");
        };
        admitted += u32::from(black_box(&response).status().is_success());
    }
    admitted
}

/// The gateway on one thread, which leaves a core to wrk.
fn gateway(arguments: &[&str]) -> (Process, SocketAddr) {
    let mut command = example("gateway");
    Process::start(command.args(arguments).env("TOKIO_WORKER_THREADS", "1"))
}

struct Load {
    per_second: f64,
    requests: f64,
    denied: f64,
}

fn wrk(address: SocketAddr, seconds: u32) -> Load {
    let mut command = Command::new("wrk");
    command.args(["-t1", "-c64", &format!("-d{seconds}s")]);
    let output = command.arg(format!("http://{address}/")).output();
    let text = String::from_utf8(output.expect("wrk must be installed").stdout).unwrap();
    assert!(!text.contains("Socket errors"), "{text}");
    let number_beside = |label| {
        let line = text.lines().find(|line| line.contains(label))?;
        line.split_whitespace().find_map(|word| word.parse().ok())
    };
    Load {
        per_second: number_beside("Requests/sec").expect(&text),
        requests: number_beside("requests in").expect(&text),
        denied: number_beside("Non-2xx").unwrap_or(0.0),
    }
}

fn throughput() {
    let servers = [
        gateway(&["--no-limit"]),
        gateway(&["--quota", "1000000/s", "--headers", "none"]),
        gateway(&["--quota", "1000000/s"]),
    ];
    let mut rounds = servers.each_ref().map(|&(_, address)| -> Round<'_> {
        Box::new(move || {
            let load = wrk(address, 1);
            assert_eq!(load.denied, 0.0);
            load.per_second
        })
    });
    let rates = race(9, &mut rounds);
    table("The gateway under wrk", &["Layer", "Requests/s", "Kept"]);
    for (name, rate) in ["none", "headers off", "headers on"].iter().zip(&rates) {
        let kept = format!("{:.1}%", 100.0 * rate / rates[0]);
        row(&[name.to_string(), format!("{rate:.0}"), kept]);
    }
}

fn flood() {
    table(
        "The gateway flooded by wrk",
        &["Quota", "Seconds", "Requests", "Admitted", "Allowed"],
    );
    for (rate, burst) in [(10, 100), (10_000, 1_000)] {
        let quota = format!("{rate}/s burst {burst}");
        let (_process, address) = gateway(&["--quota", &quota]);
        let load = wrk(address, 3);
        let seconds = load.requests / load.per_second;
        let allowed = f64::from(burst) + f64::from(rate) * seconds;
        let counts = [load.requests, load.requests - load.denied, allowed.floor()];
        let mut cells = vec![quota, format!("{seconds:.3}")];
        cells.extend(counts.map(|count| count.to_string()));
        row(&cells);
    }
}
