//! `RedisLimiter` beside the usual token bucket script, on a server that this starts on loopback.
//!
//! `cargo bench --features redis --bench redis [-- throughput|latency|sizing]`

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../tests/redis/server.rs"]
mod server;

use std::cell::RefCell;
use std::time::{Duration, Instant};

use penstock::{Quota, RedisLimiter, Refusal};
use redis::aio::MultiplexedConnection;
use redis::{IntoConnectionInfo, Script};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use harness::{Round, quantile, race, row, selected, table};
use server::Server;

const CALLERS: usize = 256;
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(300);
/// Admits every call, and no key expires while the benchmark runs.
const AMPLE: &str = "1000/day burst 3000000";
const AMPLE_FOR_ONE: &str = "1000000/day burst 1000000000";

const USUAL_SCRIPT: &str = "
local rate, burst, cost = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local state = redis.call('HMGET', KEYS[1], 'tokens', 'time')
local tokens = math.min(burst, (tonumber(state[1]) or burst) + (now - (tonumber(state[2]) or now)) * rate)
local allowed = 0
if tokens >= cost then tokens, allowed = tokens - cost, 1 end
redis.call('HMSET', KEYS[1], 'tokens', tokens, 'time', now)
redis.call('EXPIRE', KEYS[1], math.ceil(burst / rate))
return { allowed, tokens }
";

#[derive(Clone)]
enum Contender {
    Usual {
        connection: MultiplexedConnection,
        hash: String,
        rate: String,
        burst: u64,
    },
    Penstock(RedisLimiter),
}

impl Contender {
    fn usual(runtime: &Runtime, server: &Server, quota: &str) -> Self {
        let limit = quota.parse::<Quota>().unwrap().limits()[0];
        let info = server.url().into_connection_info().unwrap();
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let client = redis::Client::open(info.set_tcp_settings(tcp)).unwrap();
        Self::Usual {
            connection: runtime
                .block_on(client.get_multiplexed_async_connection())
                .unwrap(),
            hash: Script::new(USUAL_SCRIPT)
                .load(&mut server.connect())
                .unwrap(),
            rate: (limit.count() as f64 / limit.period().as_secs_f64()).to_string(),
            burst: limit.burst(),
        }
    }

    fn penstock(server: &Server, quota: &str) -> Self {
        Self::Penstock(RedisLimiter::new(&server.url(), "limit", quota.parse().unwrap()).unwrap())
    }

    async fn admits(&mut self, key: &str) -> bool {
        match self {
            Self::Usual {
                connection,
                hash,
                rate,
                burst,
            } => {
                let mut command = redis::cmd("EVALSHA");
                command
                    .arg(&*hash)
                    .arg(1)
                    .arg(key)
                    .arg(&*rate)
                    .arg(*burst)
                    .arg(1);
                command
                    .query_async::<(bool, u64)>(connection)
                    .await
                    .unwrap()
                    .0
            }
            Self::Penstock(limiter) => match limiter.try_acquire(key, 1).await {
                Err(Refusal::Failed(error)) => panic!("{error}"),
                decision => decision.is_ok(),
            },
        }
    }
}

struct Figures {
    per_second: f64,
    server_micros: f64,
    admitted: f64,
    scripts_per_call: f64,
}

fn cpu_seconds(server: &Server) -> f64 {
    server.info("used_cpu_user:") + server.info("used_cpu_sys:")
}

fn round(
    runtime: &Runtime,
    server: &Server,
    contender: &Contender,
    keys: &'static [String],
) -> Figures {
    let (cpu, scripts, start) = (cpu_seconds(server), server.scripts(), Instant::now());
    let counts = runtime.block_on(async {
        let callers = (0..CALLERS).map(|_| {
            let (mut contender, mut rng) = (contender.clone(), fastrand::Rng::new());
            async move {
                let (mut calls, mut admitted) = (0.0, 0.0);
                while start.elapsed() < ROUND {
                    calls += 1.0;
                    admitted += f64::from(contender.admits(&keys[rng.usize(..keys.len())]).await);
                }
                (calls, admitted)
            }
        });
        callers.collect::<JoinSet<_>>().join_all().await
    });
    let (seconds, calls) = (
        start.elapsed().as_secs_f64(),
        counts.iter().map(|c| c.0).sum::<f64>(),
    );
    Figures {
        per_second: calls / seconds,
        server_micros: (cpu_seconds(server) - cpu) * 1e6 / calls,
        admitted: counts.iter().map(|c| c.1).sum::<f64>() / calls,
        scripts_per_call: (server.scripts() - scripts) as f64 / calls,
    }
}

/// Each contender's median figures, under `CALLERS` concurrent callers.
fn measure(
    runtime: &Runtime,
    server: &Server,
    contenders: &[Contender],
    keys: usize,
) -> Vec<Figures> {
    server.run("FLUSHALL");
    let keys = &*Vec::from_iter((0..keys).map(|key| format!("client:{key}"))).leak();
    let seen: Vec<_> = contenders
        .iter()
        .map(|_| RefCell::new(Vec::new()))
        .collect();
    let rounds = contenders
        .iter()
        .zip(&seen)
        .map(|(contender, seen)| -> Round<'_> {
            Box::new(move || {
                let figures = round(runtime, server, contender, keys);
                let per_second = figures.per_second;
                seen.borrow_mut().push(figures);
                per_second
            })
        });
    let rates = race(ROUNDS, &mut rounds.collect::<Vec<_>>());
    let medians = rates.into_iter().zip(&seen).map(|(per_second, seen)| {
        let median =
            |of: fn(&Figures) -> f64| quantile(seen.borrow()[1..].iter().map(of).collect(), 0.5);
        Figures {
            per_second,
            server_micros: median(|f| f.server_micros),
            admitted: median(|f| f.admitted),
            scripts_per_call: median(|f| f.scripts_per_call),
        }
    });
    medians.collect()
}

fn throughput(runtime: &Runtime, server: &Server) {
    let columns = [
        "Work",
        "usual /s",
        "penstock /s",
        "ratio",
        "usual server µs",
        "penstock server µs",
        "admitted",
        "scripts a call",
    ];
    table("Decisions, 256 callers", &columns);
    for (work, quota, keys) in [
        ("10,000 keys, admitted", AMPLE, 10_000),
        ("one hot key, admitted", AMPLE_FOR_ONE, 1),
        ("a denied flood", "10/s", 1),
    ] {
        let contenders = [
            Contender::usual(runtime, server, quota),
            Contender::penstock(server, quota),
        ];
        let [usual, ours] = &measure(runtime, server, &contenders, keys)[..] else {
            unreachable!()
        };
        row(&[
            work.to_owned(),
            format!("{:.0}", usual.per_second),
            format!("{:.0}", ours.per_second),
            format!("{:.2}x", ours.per_second / usual.per_second),
            format!("{:.2}", usual.server_micros),
            format!("{:.3}", ours.server_micros),
            format!(
                "{:.2}% and {:.2}%",
                100.0 * usual.admitted,
                100.0 * ours.admitted
            ),
            format!("{:.5}", ours.scripts_per_call),
        ]);
        if ours.admitted < 0.5 {
            // A script carries at most 64 calls.
            eprintln!(
                "at most {:.3}% of the flood reached Redis",
                6_400.0 * ours.scripts_per_call
            );
        }
    }
}

fn latency(runtime: &Runtime, server: &Server) {
    table(
        "One caller, µs",
        &["Contender", "median", "99th percentile", "server CPU"],
    );
    let mut contenders = [
        Contender::usual(runtime, server, AMPLE),
        Contender::penstock(server, AMPLE),
    ];
    let (mut times, mut cpu) = ([Vec::new(), Vec::new()], [0.0; 2]);
    for turn in 0..120 {
        let (index, before) = (turn % 2, cpu_seconds(server));
        runtime.block_on(async {
            for _ in 0..500 {
                let start = Instant::now();
                assert!(contenders[index].admits("lone").await);
                times[index].push(start.elapsed().as_secs_f64() * 1e6);
            }
        });
        cpu[index] += cpu_seconds(server) - before;
    }
    for ((name, times), cpu) in ["usual script", "penstock"].into_iter().zip(times).zip(cpu) {
        let figures = [
            quantile(times.clone(), 0.5),
            quantile(times.clone(), 0.99),
            cpu * 1e6 / times.len() as f64,
        ];
        let [median, tail, cpu] = figures.map(|figure| format!("{figure:.1}"));
        row(&[name, &median, &tail, &cpu]);
    }
}

fn sizing(runtime: &Runtime, server: &Server) {
    table(
        "Server CPU, 10,000 keys, admitted",
        &[
            "Server",
            "Quota",
            "decisions /s",
            "server µs",
            "bytes a key",
        ],
    );
    let node = server::cluster(1, 0).remove(0);
    for (name, server, quota) in [
        ("standalone", server, AMPLE),
        ("standalone", server, "100000/day fixed"),
        ("standalone", server, "100000/day sliding"),
        ("standalone", server, "100000/day log"),
        ("standalone", server, "10000/day and 100000/30days"),
        ("cluster node", &node, AMPLE),
    ] {
        let figures = &measure(
            runtime,
            server,
            &[Contender::penstock(server, quota)],
            10_000,
        )[0];
        let (rate, cpu) = (
            format!("{:.0}", figures.per_second),
            format!("{:.2}", figures.server_micros),
        );
        let (keys, memory) = (server.query::<f64>("DBSIZE"), server.info("used_memory:"));
        server.run("FLUSHALL");
        let bytes = format!("{:.0}", (memory - server.info("used_memory:")) / keys);
        row(&[name, quota, &rate, &cpu, &bytes]);
    }
}

fn main() {
    // One thread, which leaves a core of a small machine to the server.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let server = Server::start();
    for (name, section) in [
        ("throughput", throughput as fn(&_, &_)),
        ("latency", latency),
        ("sizing", sizing),
    ] {
        if selected(name) {
            section(&runtime, &server);
        }
    }
}
