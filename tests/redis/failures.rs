//! A server that dies, stalls, fills up or forgets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use penstock::{ErrorKind, RedisLimiter, Refusal};
use tokio::task::JoinSet;

use crate::server::{Server, cluster};
use crate::{PATIENCE, builder, eventually, failure, passes};

const DEADLINE: Duration = Duration::from_millis(250);

/// Callers in the background, each on a key of its own.
pub struct Load {
    /// Each caller's grants and failures.
    counts: Vec<Arc<[AtomicU64; 2]>>,
    tasks: JoinSet<()>,
}

impl Load {
    pub fn start(url: &str) -> (Self, RedisLimiter) {
        let limiter = builder("1/day burst 3000")
            .timeout(DEADLINE)
            .url(url)
            .unwrap();
        let (counts, mut tasks) = (Vec::from([(); 24].map(|()| Arc::default())), JoinSet::new());
        for (key, counts) in counts.iter().enumerate() {
            let (limiter, counts): (_, Arc<[AtomicU64; 2]>) = (limiter.clone(), Arc::clone(counts));
            tasks.spawn(async move {
                loop {
                    let result = limiter.try_acquire(key.to_string(), 1).await;
                    assert!(!matches!(result, Err(Refusal::Denied(_))));
                    counts[usize::from(result.is_err())].fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(30)).await;
                }
            });
        }
        (Self { counts, tasks }, limiter)
    }

    fn column(&self, index: usize) -> Vec<u64> {
        self.counts
            .iter()
            .map(|counts| counts[index].load(Relaxed))
            .collect()
    }

    async fn all_advance(&mut self, what: &str, index: usize) {
        let before = self.column(index);
        let advanced = || {
            self.column(index)
                .iter()
                .zip(&before)
                .all(|(now, then)| *now > then + 1)
        };
        eventually(what, async || advanced()).await;
        assert!(self.tasks.try_join_next().is_none(), "a caller panicked");
    }

    pub async fn all_succeed(&mut self) {
        self.all_advance("every caller is served", 0).await;
    }

    async fn all_fail(&mut self) {
        self.all_advance("every caller gets errors", 1).await;
    }

    /// Stops, and checks that Redis counted every grant, and besides those only calls that failed
    /// or were cut off.
    pub async fn audit(mut self, limiter: &RedisLimiter) {
        self.tasks.shutdown().await;
        for (key, (granted, failed)) in self.column(0).into_iter().zip(self.column(1)).enumerate() {
            let mut spent = 0;
            eventually("it answers", async || {
                let left = limiter.available(key.to_string()).await;
                left.map(|left| spent = 3_000 - left).is_ok()
            })
            .await;
            assert!(
                (granted..=granted + failed + 1).contains(&spent),
                "{spent} {granted} {failed}"
            );
        }
    }
}

#[tokio::test]
async fn it_recovers_from_a_server_that_is_down_or_restarts() {
    let mut server = Server::start();
    server.kill();
    let (mut load, limiter) = Load::start(&server.url());
    for _ in 0..2 {
        load.all_fail().await;
        assert!(limiter.available("a").await.is_err());
        server.restart();
        load.all_succeed().await;
        server.kill();
    }
}

#[tokio::test]
async fn a_paused_server_times_out_and_counts_no_call_twice() {
    let server = Server::start();
    let (mut load, limiter) = Load::start(&server.url());
    load.all_succeed().await;
    server.signal("STOP");
    assert_eq!(
        failure(limiter.try_acquire("a", 1).await),
        ErrorKind::Timeout
    );
    load.all_fail().await;
    server.signal("CONT");
    load.all_succeed().await;
    load.audit(&limiter).await;
}

#[tokio::test]
async fn a_full_server_fails_calls_and_forgets_nothing() {
    let server = Server::with("--maxmemory 8mb --maxmemory-policy noeviction");
    let (mut load, limiter) = Load::start(&server.url());
    load.all_succeed().await;
    server.run("SETRANGE filler 16000000 x");
    load.all_fail().await;
    let says_why = async || {
        limiter
            .charge("a", 1)
            .await
            .unwrap_err()
            .to_string()
            .contains("maxmemory")
    };
    eventually("the error names the cause", says_why).await;
    server.run("DEL filler");
    load.all_succeed().await;
    load.audit(&limiter).await;
}

#[tokio::test]
async fn a_flushed_script_or_an_idle_connection_closed_fails_no_call() {
    for server in [Server::start(), cluster(1, 0).remove(0)] {
        let limiter = builder("100/day").url(&server.url()).unwrap();
        for mishap in ["SCRIPT FLUSH", "CLIENT KILL TYPE normal"].repeat(2) {
            assert_eq!(passes(&limiter, "a", 10).await, 10);
            server.run(mishap);
            // The runtime has to see the socket close.
            tokio::time::sleep(Duration::from_millis(20)).await;
            tokio::task::yield_now().await;
        }
        assert_eq!(limiter.available("a").await, Ok(60));
    }
}

#[tokio::test]
async fn a_connector_is_asked_again_when_its_server_is_demoted() {
    let (old, new) = (Server::start(), Server::start());
    let (urls, asked) = ([old.url(), new.url()], AtomicU64::new(0));
    let connect = move || {
        let client = redis::Client::open(&*urls[asked.fetch_add(1, Relaxed).min(1) as usize]);
        async move { client?.get_multiplexed_async_connection().await }
    };
    let limiter = builder("100/day").connector(connect).unwrap();
    assert_eq!(passes(&limiter, "a", 1).await, 1);
    old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    eventually("it moves", async || {
        limiter.try_acquire("a", 1).await.is_ok()
    })
    .await;
    assert_eq!(new.query::<u64>("DBSIZE"), 1);
}

#[tokio::test]
async fn pending_calls_are_bounded() {
    let server = Server::start();
    let limiter = builder("1000/day")
        .max_pending(100)
        .url(&server.url())
        .unwrap();
    limiter.available("a").await.unwrap();
    server.signal("STOP");
    let calls = (0..150).map(|_| limiter.try_acquire("a", 1));
    let mut calls: futures_util::stream::FuturesUnordered<_> = calls.collect();
    use futures_util::StreamExt;
    for _ in 0..50 {
        assert_eq!(failure(calls.next().await.unwrap()), ErrorKind::Overloaded);
    }
    server.signal("CONT");
    assert!(calls.all(async |call| call.is_ok()).await);
    assert_eq!(limiter.available("a").await, Ok(900));
}

#[test]
fn a_limiter_outlives_a_runtime_that_had_calls_under_way() {
    let server = Server::start();
    let limiter = builder("1000/day")
        .max_pending(10)
        .url(&server.url())
        .unwrap();
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let ten = || join_all((0..10).map(|_| limiter.try_acquire("a", 1)));
    runtime().block_on(async {
        limiter.available("a").await.unwrap();
        server.signal("STOP");
        assert!(
            tokio::time::timeout(Duration::from_millis(20), ten())
                .await
                .is_err()
        );
    });
    server.signal("CONT");
    let results = runtime().block_on(async { tokio::time::timeout(PATIENCE, ten()).await });
    assert!(results.unwrap().iter().all(Result::is_ok));
}
