//! Several runtimes on one limiter, and a fair share of each.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::server::{Server, wait_until};
use crate::{builder, denial, passes, seconds};

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

#[test]
fn runtimes_that_take_turns_fail_no_call() {
    let server = Server::start();
    let limiter = builder("1000/day")
        .timeout(seconds(10))
        .url(&server.url())
        .unwrap();
    let runtimes = [runtime(), runtime()];
    for runtime in runtimes.iter().cycle().take(10) {
        let calls = runtime.block_on(async {
            join_all(["a", "b", "a"].map(|key| passes(&limiter, key, 2))).await
        });
        assert_eq!(calls, [2; 3]);
    }
    assert_eq!(runtimes[0].block_on(limiter.available("a")), Ok(960));

    drop(runtimes);
    wait_until("their connections are closed", || {
        server.info("connected_clients:") == 1.0
    });
}

#[test]
fn a_wait_cancelled_on_a_runtime_that_then_idles_is_given_back_by_another() {
    let server = Server::start();
    let limiter = builder("1/day")
        .timeout(seconds(10))
        .url(&server.url())
        .unwrap();
    let (idle, other) = (runtime(), runtime());
    let days_to_wait = async || {
        let denied = denial(limiter.acquire_within("a", 1, seconds(1)).await);
        denied.retry_after().unwrap().as_secs().div_ceil(86_400)
    };
    idle.block_on(async {
        assert_eq!(passes(&limiter, "a", 1).await, 1);
        let mut wait = Box::pin(limiter.acquire("a", 1));
        // The second call is behind the booking, so by its end the booking has been answered.
        for _ in 0..2 {
            assert!(timeout(Duration::from_millis(1), &mut wait).await.is_err());
            limiter.available("a").await.unwrap();
        }
        assert_eq!(days_to_wait().await, 2);
    });
    assert_eq!(other.block_on(days_to_wait()), 1);
}

#[tokio::test]
async fn a_loop_that_is_answered_from_memory_lets_other_tasks_run() {
    let server = Server::start();
    let denying = builder("1/day").url(&server.url()).unwrap();
    let granting = builder("1000000000/s").leased().url(&server.url()).unwrap();
    let too_long = "k".repeat(5_000);
    for (limiter, key) in [(&denying, "a"), (&granting, "b"), (&denying, &too_long)] {
        for _ in 0..5_000 {
            let _ = limiter.try_acquire(key, 1).await;
        }
        for _ in 0..20 {
            let other = tokio::spawn(async {});
            for _ in 0..300 {
                let _ = limiter.try_acquire(key, 1).await;
            }
            assert!(other.is_finished());
        }
    }
}

#[test]
fn a_call_is_a_small_future_that_can_move_between_threads() {
    fn bytes(future: impl Future + Send) -> usize {
        size_of_val(&future)
    }
    let limiter = builder("1/s").url("redis://127.0.0.1").unwrap();
    let call = bytes(limiter.try_acquire("a", 1));
    assert!(call <= 1_280, "{call}");
    assert!(bytes(limiter.for_each(|_, _| ())) + bytes(limiter.migrate_clear_names()) < 16_384);
}
