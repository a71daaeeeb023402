//! A fleet of real leased limiters and the real script, on one paused clock. It is deterministic.

// The benchmark reads more of the results.
#![allow(dead_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use penstock::Quota;
use tokio::task::{JoinSet, coop::unconstrained};

use crate::injected::Injected;
use crate::server::Server;

/// Of the calls after the warm-up, unless a field says otherwise.
#[derive(Debug)]
pub struct Results {
    /// Since the start, as a share of the most that the quota allows.
    pub share_of_bound: f64,
    pub share_granted: f64,
    /// Of the calls on all servers but the first.
    pub share_granted_to_the_rest: f64,
    pub share_that_waited: f64,
    pub scripts_per_second: f64,
}

pub struct Fleet {
    pub servers: usize,
    pub quota: &'static str,
    /// Calls a second on one key, over all servers.
    pub demand: u64,
    /// The share of them that the first server gets, beyond its even one.
    pub skew: f64,
    /// Milliseconds.
    pub warm_up: u64,
    pub length: u64,
}

impl Fleet {
    /// Needs a paused runtime. Redis is a millisecond away.
    pub async fn simulate(&self, server: &Server) -> Results {
        server.run("FLUSHALL");
        let (redis, mut rng) = (Injected::new(server), fastrand::Rng::with_seed(5));
        redis.delay(1);
        let limiters: Vec<_> = (0..self.servers)
            .map(|_| redis.leased(self.quota))
            .collect();
        // Grants and calls: during the warm-up, on the first server, and on the rest.
        let counts = Arc::new([(); 3].map(|()| [(); 2].map(|()| AtomicU64::new(0))));
        let (mut waiting, mut waited, mut scripts) = (JoinSet::new(), 0, 0);
        for millis in 0..self.warm_up + self.length {
            let is_warm = millis >= self.warm_up;
            if millis == self.warm_up {
                scripts = server.scripts();
            }
            for _ in millis * self.demand / 1_000..(millis + 1) * self.demand / 1_000 {
                let index = if rng.f64() < self.skew {
                    0
                } else {
                    rng.usize(..self.servers)
                };
                let (limiter, counts) = (limiters[index].clone(), counts.clone());
                let mut call = Box::pin(unconstrained(async move {
                    let result = limiter.try_acquire("key", 1).await;
                    let [granted, calls] = &counts[usize::from(is_warm) * (1 + index.min(1))];
                    granted.fetch_add(result.is_ok().into(), Relaxed);
                    calls.fetch_add(1, Relaxed);
                }));
                if (&mut call).now_or_never().is_none() {
                    waited += u64::from(is_warm);
                    waiting.spawn(call);
                }
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
            while waiting.try_join_next().is_some() {}
        }
        let (start_of_the_end, scripts) = (tokio::time::Instant::now(), server.scripts() - scripts);
        waiting.join_all().await;
        let seconds =
            (self.warm_up + self.length) as f64 / 1e3 + start_of_the_end.elapsed().as_secs_f64();
        for limiter in &limiters {
            limiter.return_leases().await.unwrap();
        }

        let limit = self.quota.parse::<Quota>().unwrap().limits()[0];
        let bound =
            limit.burst() as f64 + limit.count() as f64 * seconds / limit.period().as_secs_f64();
        let [early, first, rest] = counts
            .each_ref()
            .map(|pair| pair.each_ref().map(|n| n.load(Relaxed) as f64));
        Results {
            share_of_bound: (early[0] + first[0] + rest[0]) / bound,
            share_granted: (first[0] + rest[0]) / (first[1] + rest[1]),
            share_granted_to_the_rest: rest[0] / rest[1],
            share_that_waited: waited as f64 / (first[1] + rest[1]),
            scripts_per_second: scripts as f64 * 1e3 / self.length as f64,
        }
    }
}
