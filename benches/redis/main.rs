//! `RedisLimiter` beside the usual token bucket script, on a server that this starts on loopback.
//!
//! `cargo bench -p penstock-bench-redis [-- SECTION...]`, where a section is `throughput`, `latency`,
//! `sizing`, `long`, `hot`, `fleet`, `zipf` or `simulation`. `PENSTOCK_REDIS_SERVER` names another
//! program than `redis-server`.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../tests/redis/injected.rs"]
mod injected;
mod leases;
mod load;
mod long;
#[path = "../../tests/redis/proxy.rs"]
mod proxy;
#[path = "../../tests/redis/server.rs"]
mod server;
#[path = "../../tests/redis/simulation.rs"]
mod simulation;

use std::time::Instant;

use tokio::runtime::Runtime;

use harness::{quantile, row, selected, table};
use load::{Contender, cpu_seconds, measure};
use server::Server;

/// Admits every call, and no key expires while the benchmark runs.
const AMPLE: &str = "1000/day burst 3000000";
const AMPLE_FOR_ONE: &str = "1000000/day burst 1000000000";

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
        ("long", long::scripts),
        ("hot", leases::hot_key),
        ("fleet", leases::fleet),
        ("zipf", leases::zipf),
        ("simulation", leases::simulation),
    ] {
        if selected(name) {
            section(&runtime, &server);
        }
    }
}
