//! Leased limiters: on one hot key, as a fleet, and over many keys.

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use penstock::{RedisLimiter, RedisLimiterBuilder, Refusal};
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, unconstrained};
use trypema::hybrid::HybridRateLimiterProvider;
use trypema::redis::RedisKey;
use trypema::{RateLimit, RateLimitDecision, RateLimiterBuilder};

use crate::harness::{Round, quantile, race, row, table};
use crate::load::cpu_seconds;
use crate::proxy::delayed;
use crate::server::Server;
use crate::simulation::Fleet;

fn builder(prefix: &str, quota: &str) -> RedisLimiterBuilder {
    RedisLimiter::builder(prefix, quota.parse().unwrap()).timeout(Duration::from_secs(10))
}

fn percent(share: f64) -> String {
    format!("{:.3}%", 100.0 * share)
}

/// A round of `calls` that are all admitted, which gives nanoseconds a call.
fn admitted<'a>(
    runtime: &'a Runtime,
    calls: u32,
    admits: impl AsyncFn() -> bool + 'a,
) -> Round<'a> {
    Box::new(move || {
        runtime.block_on(async {
            let start = Instant::now();
            for _ in 0..calls {
                assert!(admits().await);
            }
            start.elapsed().as_nanos() as f64 / f64::from(calls)
        })
    })
}

pub fn hot_key(_: &Runtime, server: &Server) {
    const CALLS: u32 = 5_000_000;
    // Both sides work in the background, so that gets a thread beside the caller's.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    let runtime = &runtime.unwrap();
    let leased = builder("leased", "1000000000/s")
        .leased()
        .url(&server.url())
        .unwrap();
    let plain = builder("plain", "1000000000/s").url(&server.url()).unwrap();
    let mut names = vec!["penstock, leased", "penstock, a round trip"];
    let mut rounds = vec![
        admitted(runtime, CALLS, async || {
            leased.try_acquire(black_box("client:1"), 1).await.is_ok()
        }),
        admitted(runtime, 2_000, async || {
            plain.try_acquire(black_box("client:1"), 1).await.is_ok()
        }),
    ];

    let info: String = server.query("INFO server");
    if ["6.", "7.0"]
        .iter()
        .any(|old| info.contains(&format!("redis_version:{old}")))
    {
        eprintln!("trypema is left out: it needs Redis 7.2");
    } else {
        let provider = runtime.block_on(async {
            let client = redis::Client::open(server.url()).unwrap();
            HybridRateLimiterProvider::builder(client.get_connection_manager().await.unwrap())
                .build()
                .unwrap()
        });
        for (name, tries_first) in [
            ("trypema hybrid, inc", false),
            ("trypema hybrid, try_inc and then inc", true),
        ] {
            let (provider, key) = (provider.clone(), RedisKey::try_from("client_1").unwrap());
            let rate = RateLimit::per_second(1e9).unwrap();
            names.push(name);
            rounds.push(admitted(runtime, CALLS, async move || {
                let (limiter, key) = (provider.absolute(), black_box(&key));
                let tried = tries_first.then(|| limiter.try_inc(key.as_key_ref(), 1).unwrap());
                let decision = match tried.flatten() {
                    Some(decision) => decision,
                    None => limiter.inc(key, &rate, 1).await.unwrap(),
                };
                matches!(decision, RateLimitDecision::Allowed)
            }));
        }
    }

    table(
        "One hot key, one caller, all admitted",
        &["Contender", "ns a decision", "times leased"],
    );
    let nanos = race(7, &mut rounds);
    for (name, figure) in names.iter().zip(&nanos) {
        row(&[
            name.to_string(),
            format!("{figure:.1}"),
            format!("{:.2}", figure / nanos[0]),
        ]);
    }
}

/// Eight limiters in this process, each with a connection of its own. Counted from a cold start.
pub fn fleet(runtime: &Runtime, _: &Server) {
    const RATE: u64 = 100_000;
    const LENGTH: Duration = Duration::from_secs(8);
    let columns = [
        "Demand",
        "of the quota's bound",
        "calls denied",
        "denied on the 7 quiet",
        "waited for Redis",
        "after the first second",
    ];
    table(
        "8 servers, one key under 100000/s, 90% of calls on one, 1 ms to Redis",
        &columns,
    );
    for demand in [2 * RATE, RATE / 2] {
        let server = Server::start();
        let url = delayed(&server, Duration::from_millis(1));
        let connect = |number| {
            builder("limit", "100000/s")
                .leased()
                .url(&format!("{url}/?server={number}"))
        };
        let limiters: Vec<_> = (0..8).map(|number| connect(number).unwrap()).collect();
        // Calls and denials, on the busy server and on the others.
        let counts = Arc::new([(); 2].map(|()| [(); 2].map(|()| AtomicU64::new(0))));
        let (waited, seconds) = runtime.block_on(async {
            for limiter in &limiters {
                limiter.available("key").await.unwrap();
            }
            let (mut waiting, mut rng, start) =
                (JoinSet::new(), fastrand::Rng::with_seed(1), Instant::now());
            let (mut made, mut waited) = (0, [0, 0]);
            while start.elapsed() < LENGTH {
                while made < start.elapsed().as_micros() as u64 * demand / 1_000_000 {
                    let index = if rng.f64() < 0.9 { 0 } else { rng.usize(1..8) };
                    let (limiter, counts) = (limiters[index].clone(), counts.clone());
                    let mut call = Box::pin(unconstrained(async move {
                        let result = limiter.try_acquire("key", 1).await;
                        assert!(!matches!(result, Err(Refusal::Failed(_))));
                        counts[index.min(1)][0].fetch_add(1, Relaxed);
                        counts[index.min(1)][1].fetch_add(result.is_err().into(), Relaxed);
                    }));
                    if (&mut call).now_or_never().is_none() {
                        waited[usize::from(made >= demand)] += 1;
                        waiting.spawn(call);
                    }
                    made += 1;
                }
                tokio::time::sleep(Duration::from_micros(1)).await;
            }
            waiting.join_all().await;
            (waited, start.elapsed().as_secs_f64())
        });
        let [busy, quiet] = counts
            .each_ref()
            .map(|pair| pair.each_ref().map(|n| n.load(Relaxed) as f64));
        let (calls, denied) = (busy[0] + quiet[0], busy[1] + quiet[1]);
        let delivered = (calls - denied) / (RATE as f64 * (1.0 + seconds));
        assert!(delivered <= 1.0);
        let shares = [
            delivered,
            denied / calls,
            quiet[1] / quiet[0],
            f64::from(waited[0] + waited[1]) / calls,
            f64::from(waited[1]) / (calls - demand as f64),
        ];
        row(&[&[format!("{demand}/s")], &shares.map(percent)[..]].concat());
    }
}

/// Both sides get the same calls at the same pace, since how many are denied depends on the pace.
pub fn zipf(runtime: &Runtime, server: &Server) {
    const KEYS: usize = 100_000;
    let keys: &[String] = Vec::from_iter((0..KEYS).map(|key| format!("client:{key}"))).leak();
    let sums = (1..=KEYS).scan(0.0, |sum, rank| {
        *sum += 1.0 / rank as f64;
        Some(*sum)
    });
    let (sums, mut rng) = (Vec::from_iter(sums), fastrand::Rng::with_seed(1));
    let pick = |_| {
        let point = rng.f64() * sums[KEYS - 1];
        &*keys[sums.partition_point(|&sum| sum < point)]
    };
    let calls: Vec<&'static str> = (0..1 << 20).map(pick).collect();

    let columns = [
        "Calls/s",
        "unleased server µs",
        "leased",
        "ratio",
        "admitted, unleased and leased",
    ];
    table("Zipf over 100,000 keys, 1000/s burst 5000", &columns);
    for pace in [50_000, 200_000] {
        let quota = "1000/s burst 5000";
        let sides = [builder("plain", quota), builder("leased", quota).leased()];
        let sides = sides.map(|side| (side.url(&server.url()).unwrap(), RefCell::new(Vec::new())));
        let rounds = sides.iter().map(|(limiter, shares)| -> Round<'_> {
            let calls = &calls;
            Box::new(move || {
                let (micros, share) = runtime.block_on(at_a_pace(server, limiter, calls, pace));
                shares.borrow_mut().push(share);
                micros
            })
        });
        let micros = race(3, &mut rounds.collect::<Vec<_>>());
        let [plain, leased] = sides.map(|side| 100.0 * quantile(side.1.into_inner(), 0.5));
        row(&[
            pace.to_string(),
            format!("{:.2}", micros[0]),
            format!("{:.2}", micros[1]),
            format!("{:.2}", micros[1] / micros[0]),
            format!("{plain:.1}% and {leased:.1}%"),
        ]);
    }
}

/// The server's microseconds a decision and the share admitted, over a second that follows another.
async fn at_a_pace(
    server: &Server,
    limiter: &RedisLimiter,
    calls: &[&'static str],
    pace: usize,
) -> (f64, f64) {
    server.run("FLUSHALL");
    let mut figures = (0.0, 0.0);
    for calls in calls.chunks(pace).take(2) {
        let (cpu, start, mut tasks) = (cpu_seconds(server), Instant::now(), JoinSet::new());
        let mut admitted = 0;
        for (index, &key) in calls.iter().enumerate() {
            if index % 16 == 0 && index > start.elapsed().as_micros() as usize * pace / 1_000_000 {
                tokio::time::sleep(Duration::from_micros(1)).await;
            }
            let limiter = limiter.clone();
            tasks.spawn(async move { limiter.try_acquire(key, 1).await.is_ok() });
            while let Some(result) = tasks.try_join_next() {
                admitted += usize::from(result.unwrap());
            }
        }
        admitted += tasks.join_all().await.into_iter().filter(|&it| it).count();
        figures = (
            (cpu_seconds(server) - cpu) * 1e6 / pace as f64,
            admitted as f64 / pace as f64,
        );
    }
    limiter.return_leases().await.unwrap();
    figures
}

pub fn simulation(_: &Runtime, server: &Server) {
    let columns = [
        "Servers",
        "Demand",
        "On one",
        "of the bound",
        "calls granted",
        "on the others",
        "waited",
        "scripts/s",
    ];
    table(
        "Simulated: one key under 100000/s, 1 ms to Redis, 3 s after a warm-up of 2 s",
        &columns,
    );
    let cases = [
        (8, 200_000, 0.9),
        (100, 200_000, 0.0),
        (1_000, 50_000, 0.0),
        (1_000, 200_000, 0.0),
        (1_000, 200_000, 0.9),
    ];
    for (servers, demand, skew) in cases {
        let fleet = Fleet {
            servers,
            quota: "100000/s",
            demand,
            skew,
            warm_up: 2_000,
            length: 3_000,
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        let it = runtime.unwrap().block_on(fleet.simulate(server));
        assert!(it.share_of_bound <= 1.0);
        let shares = [
            it.share_of_bound,
            it.share_granted,
            it.share_granted_to_the_rest,
            it.share_that_waited,
        ];
        let load = [
            servers.to_string(),
            format!("{demand}/s"),
            format!("{:.0}%", 100.0 * skew),
        ];
        row(&[
            &load[..],
            &shares.map(percent),
            &[format!("{:.0}", it.scripts_per_second)],
        ]
        .concat());
    }
}
