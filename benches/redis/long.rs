//! The server's time for calls on a key with a long log or a long line of waiters.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use penstock::RedisLimiter;
use redis::Value;
use tokio::runtime::Runtime;

use crate::harness::{row, table};
use crate::server::Server;

/// Runs `work`, and prints the server's time in scripts over its `calls`.
async fn timed(server: &Server, name: &str, calls: usize, work: impl Future<Output = ()>) {
    server.run("CONFIG RESETSTAT");
    server.run("SLOWLOG RESET");
    work.await;
    let stats: String = server.query("INFO commandstats");
    let line = stats
        .lines()
        .find(|line| line.starts_with("cmdstat_evalsha:"))
        .unwrap();
    let micros: f64 = line.split(['=', ',']).nth(3).unwrap().parse().unwrap();
    let slow: Vec<Vec<Value>> = server.query("SLOWLOG GET 100000");
    let longest = slow
        .iter()
        .filter(|entry| format!("{:?}", entry[3]).contains("EVALSHA"))
        .map(|entry| redis::from_redis_value_ref::<u64>(&entry[2]).unwrap());
    row(&[
        name.to_owned(),
        format!("{:.0}", micros / 1e3),
        format!("{:.0}", micros / calls as f64),
        longest.max().map_or("under 0.3".into(), |micros| {
            format!("{:.1}", micros as f64 / 1e3)
        }),
    ]);
}

fn limiter(server: &Server, quota: &str) -> RedisLimiter {
    server.run("FLUSHALL");
    let builder = RedisLimiter::builder("limit", quota.parse().unwrap());
    builder
        .timeout(Duration::from_secs(60))
        .remember_denials(Duration::ZERO)
        .url(&server.url())
        .unwrap()
}

async fn logs(server: &Server) {
    for entries in [1_000, 16_000, 98_000] {
        let limiter = limiter(server, "100000/day log");
        // Charges are not merged, so each makes an entry.
        for _ in 0..entries / 1_000 {
            join_all((0..1_000).map(|_| limiter.charge("a", 1))).await;
        }
        let calls = async {
            for _ in 0..2_000 {
                limiter.try_acquire("a", 1).await.unwrap();
            }
        };
        timed(
            server,
            &format!("2,000 grants on a log of {entries} entries"),
            2_000,
            calls,
        )
        .await;
        if entries == 98_000 {
            limiter.refund("a", 2_000).await.unwrap();
            turns(server, &limiter, "99999/day log", "a log of 98000 entries").await;
        }
    }
}

/// Calls that come in turn under the limiter's quota and an `other`, as they do during a deploy.
async fn turns(server: &Server, limiter: &RedisLimiter, other: &str, name: &str) {
    let quotas = [other.parse().unwrap(), limiter.quota()];
    let calls = async {
        for quota in quotas.iter().cycle().take(1_000) {
            _ = limiter.try_acquire_with("a", 1, quota).await;
        }
    };
    timed(
        server,
        &format!("two quotas take turns on {name}"),
        1_000,
        calls,
    )
    .await;
}

async fn lines(server: &Server) {
    for (length, work) in [5_000, 50_000]
        .into_iter()
        .flat_map(|n| [(n, 0), (n, 1)])
        .chain([(10_000, 2)])
    {
        let limiter = limiter(server, "100/s burst 100");
        // The debt keeps every waiter waiting while this runs.
        limiter.charge("a", 60_000).await.unwrap();
        let mut waiters: Vec<_> = (0..length)
            .map(|_| Box::pin(limiter.acquire("a", 1)))
            .collect();
        for some in waiters.chunks_mut(64) {
            for _ in 0..2 {
                assert!(
                    some.iter_mut()
                        .all(|waiter| tokio::task::unconstrained(waiter).now_or_never().is_none())
                );
                limiter.available("a").await.unwrap();
            }
        }
        let (name, calls) = match work {
            0 => (
                format!("{length} waiters leave at once, newest first"),
                length,
            ),
            1 => (
                format!("{length} waiters leave one by one, newest first"),
                length,
            ),
            _ => (format!("64 refunds behind {length} waiters"), 64),
        };
        let running = async {
            if work == 2 {
                return drop(join_all((0..64).map(|_| limiter.refund("a", 1))).await);
            }
            while let Some(waiter) = waiters.pop() {
                drop(waiter);
                if work == 1 {
                    limiter.refund("elsewhere", 0).await.unwrap();
                }
            }
            limiter.available("a").await.unwrap();
        };
        timed(server, &name, calls, running).await;
        if work == 2 {
            turns(
                server,
                &limiter,
                "99/s burst 100",
                "a line of 10000 waiters",
            )
            .await;
        }
        drop(waiters);
        limiter.available("a").await.unwrap();
    }
}

pub fn scripts(runtime: &Runtime, server: &Server) {
    table(
        "Long values",
        &["Work", "ms in scripts", "µs a call", "longest script, ms"],
    );
    server.run("CONFIG SET slowlog-log-slower-than 300 slowlog-max-len 100000");
    runtime.block_on(logs(server));
    runtime.block_on(lines(server));
    server.run("CONFIG SET slowlog-log-slower-than 10000");
}
