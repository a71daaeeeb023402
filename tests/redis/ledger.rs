//! Two gateway processes bill from one Redis, through restarts and pauses, and the test keeps its own
//! account of what they served.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use axum::{Extension, Router};
use penstock::http::{Charge, ClientKey, Gate, Grants, Store, WhenDown};

use crate::runtimes::runtime;
use crate::server::{Server, wait_until};
use crate::{PATIENCE, again, builder};

const TEST: &str = "ledger::two_gateways_bill_what_they_served";
const URL: &str = "PENSTOCK_LEDGER_URL";
/// Set for the gateway that times out, falls back and flushes. The other waits for Redis, and
/// leaves it to its runtime to finish the settlements.
const TIMES_OUT: &str = "PENSTOCK_LEDGER_TIMES_OUT";

const QUOTA: &str = "1000000000000/3650day fixed";
const COUNT: u64 = 1_000_000_000_000;
/// Spent on Redis from the start, which tells its grants from those of the fallback.
const OPENING: u64 = COUNT / 2;
const ESTIMATE: u64 = 5_000;
/// The cost of a reply that outlasts the test.
const ENDLESS: u64 = 1_000_000_000;
const CUSTOMERS: [&str; 3] = ["a", "b", "c"];

/// Streams a reply that settles `cost` at its end, and says whether Redis granted it.
async fn complete(Path(cost): Path<u64>, Extension(grants): Extension<Grants>) -> Body {
    let grant = grants.first().unwrap().clone();
    Body::from_stream(futures_util::stream::once(async move {
        tokio::time::sleep(Duration::from_millis(if cost == ENDLESS {
            cost
        } else {
            cost % 20
        }))
        .await;
        grant.settle(cost).unwrap();
        let is_redis = grant.standing().unwrap().remaining() < COUNT - OPENING;
        Ok::<_, Infallible>(if is_redis { "<redis>" } else { "<local>" })
    }))
}

/// The gateway's `main`. It serves until its input is closed.
fn serve(url: &str, times_out: bool) {
    let timeout = if times_out {
        Duration::from_millis(200)
    } else {
        PATIENCE
    };
    let limiter = builder(QUOTA).timeout(timeout).url(url).unwrap();
    let gate = Gate::with_limiter(Store::redis(limiter.clone(), WhenDown::Local))
        .key_by_header("customer")
        .unwrap()
        .per_request(|_| Charge::cost(ESTIMATE))
        .attach_grants();
    let app = Router::new().route("/{cost}", get(complete)).layer(gate);
    runtime().block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        println!("\nlistening on {}", listener.local_addr().unwrap());
        let stop = tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new()));
        let serving = axum::serve(listener, app).with_graceful_shutdown(async { drop(stop.await) });
        serving.await.unwrap();
        if times_out {
            limiter.flush().await.unwrap();
        }
    });
}

struct Gateway {
    child: Child,
    address: SocketAddr,
}

impl Gateway {
    fn start(server: &Server, times_out: bool) -> Self {
        let mut command = again(TEST);
        command
            .env(URL, server.url())
            .envs(times_out.then_some((TIMES_OUT, "1")));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let address =
            lines.find_map(|line| line.unwrap().strip_prefix("listening on ")?.parse().ok());
        let address = address.expect("the gateway ended");
        Self { child, address }
    }

    fn begin_to_stop(&mut self) {
        self.child.stdin = None;
    }

    fn stop(&mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What the clients have seen.
#[derive(Default)]
struct Ledger {
    owed: [AtomicU64; 3],
    from_redis: AtomicU64,
    from_fallback: AtomicU64,
    is_closed: AtomicBool,
}

impl Ledger {
    fn keep_calling(&self, seed: u64, address: &Mutex<SocketAddr>) {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Bounded, in case the test fails before it closes the ledger.
        for _ in (0..5_000).take_while(|_| !self.is_closed.load(Relaxed)) {
            let (customer, cost) = (rng.usize(..3), rng.u64(..2 * ESTIMATE));
            let address = *address.lock().unwrap();
            let reply = request(address, CUSTOMERS[customer], cost).unwrap_or_default();
            if reply.contains("<redis>") {
                self.owed[customer].fetch_add(cost, Relaxed);
                self.from_redis.fetch_add(1, Relaxed);
            } else if reply.contains("<local>") {
                self.from_fallback.fetch_add(1, Relaxed);
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn request(address: SocketAddr, customer: &str, cost: u64) -> std::io::Result<String> {
    let (mut stream, mut reply) = (TcpStream::connect(address)?, String::new());
    let head = format!(
        "GET /{cost} HTTP/1.1\r\nhost: x\r\ncustomer: {customer}\r\nconnection: close\r\n\r\n"
    );
    stream.write_all(head.as_bytes())?;
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

fn wait_for_more(what: &str, count: &AtomicU64) {
    let before = count.load(Relaxed);
    wait_until(what, || count.load(Relaxed) > before + 20);
}

#[test]
fn two_gateways_bill_what_they_served() {
    if let Ok(url) = env::var(URL) {
        return serve(&url, env::var(TIMES_OUT).is_ok());
    }
    let (server, runtime, ledger) = (Server::start(), runtime(), &Ledger::default());
    let accounts = builder(QUOTA).url(&server.url()).unwrap();
    let keys = CUSTOMERS.map(|name| ClientKey::from(name).redis_key());
    for key in &keys {
        runtime.block_on(accounts.charge(key, OPENING)).unwrap();
    }
    let addresses = &[(); 2].map(|()| Mutex::new(SocketAddr::from(([127, 0, 0, 1], 0))));

    thread::scope(|scope| {
        let start = |index: usize| {
            let gateway = Gateway::start(&server, index == 0);
            *addresses[index].lock().unwrap() = gateway.address;
            gateway
        };
        let mut gateways = [start(0), start(1)];
        for seed in 0..8 {
            scope.spawn(move || ledger.keep_calling(seed, &addresses[seed as usize % 2]));
        }
        for round in 0..8 {
            let (index, pauses) = (round % 2, round % 4 >= 2);
            wait_for_more("Redis decides", &ledger.from_redis);
            if pauses {
                server.signal("STOP");
                wait_for_more("the fallback serves", &ledger.from_fallback);
            }
            gateways[index].begin_to_stop();
            if pauses {
                thread::sleep(Duration::from_millis(400));
                server.signal("CONT");
            }
            gateways[index].stop();
            gateways[index] = start(index);
        }
        ledger.is_closed.store(true, Relaxed);
        gateways.iter_mut().for_each(Gateway::stop);
    });

    let left = keys.map(|key| runtime.block_on(accounts.available(key)).unwrap());
    let owed = ledger.owed.each_ref().map(|owed| owed.load(Relaxed));
    assert_eq!(left.map(|left| COUNT - OPENING - left), owed);
}

#[test]
fn a_killed_gateway_leaves_its_open_requests_at_their_estimates() {
    let (server, runtime) = (Server::start(), runtime());
    let accounts = builder(QUOTA).url(&server.url()).unwrap();
    let billed = || {
        COUNT
            - runtime
                .block_on(accounts.available(ClientKey::from("a")))
                .unwrap()
    };
    let gateway = Gateway::start(&server, false);
    let address = gateway.address;
    request(address, "a", 70).unwrap();
    let open = thread::spawn(move || request(address, "a", ENDLESS));
    wait_until("it is admitted", || billed() == 70 + ESTIMATE);
    drop(gateway);
    assert!(!open.join().unwrap().unwrap_or_default().contains('<'));
    assert_eq!(billed(), 70 + ESTIMATE);
}
