//! What waiting owes to the executor that runs it, and what it survives from one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use penstock::acquire_all;

use crate::tasks::{Tasks, on_tokio};
use crate::{drained, lone, ms, quota, secs};

#[test]
fn a_waker_that_panics_keeps_no_other_asleep() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            // Skips the panic hook, and so prints nothing.
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let (limiter, clock) = drained("5/h");
    let (mut first, waker) = (Box::pin(limiter.acquire(1)), Waker::from(Arc::new(Panics)));
    let poll = first.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
    let mut tasks = Tasks::new(&clock);
    tasks.spawn(limiter.acquire(5));
    tasks.spawn(limiter.acquire(1));

    // A cut wakes the whole line, and the second waiter's cost no longer fits.
    limiter.set_quota(quota("2/s")).unwrap();
    tasks.run();
    assert_eq!(tasks.denial(0).1.retry_after(), None);
    // The clock wakes the first too.
    clock.advance(secs(3_600));
    drop(first);
    tasks.run();
    assert_eq!(tasks.grants(), [(1, 3_600_000)]);
}

/// The tasks never sleep, so paused time would not move by itself.
#[tokio::test(start_paused = true)]
async fn tasks_that_retry_at_once_leave_the_runtime_to_those_in_line() {
    let (limiter, grants) = (on_tokio("100/s leaky queue 3"), Arc::new(AtomicU64::new(0)));
    for _ in 0..8 {
        let (limiter, grants) = (limiter.clone(), grants.clone());
        tokio::spawn(async move {
            // Bounded, so that a task which never yields fails the test and does not hang it.
            for _ in 0..1_000_000 {
                grants.fetch_add(limiter.acquire(1).await.is_ok().into(), SeqCst);
            }
        });
    }
    for _ in 0..300 {
        tokio::time::advance(ms(2)).await;
    }
    let grants = grants.load(SeqCst);
    assert!((59..=61).contains(&grants), "{grants}");
}

#[tokio::test]
async fn a_time_out_ends_a_loop_of_grants() {
    let (limiter, _) = lone("10000000/h");
    let alone = async { while limiter.acquire_within(1, ms(0)).await.is_ok() {} };
    assert!(tokio::time::timeout(ms(10), alone).await.is_err());

    let jointly = async {
        while limiter.available() > 0 {
            acquire_all(&[&limiter.claim(1)]).await.unwrap();
        }
    };
    assert!(tokio::time::timeout(ms(10), jointly).await.is_err());
}

#[cfg(feature = "async")]
#[test]
fn waits_need_no_runtime() {
    use std::task::Poll;
    use std::thread::{self, Thread};

    use penstock::{KeyedLimiter, Limiter};

    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    fn block_on<F: Future>(future: F) -> F::Output {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut future = std::pin::pin!(future);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    }

    let start = std::time::Instant::now();
    let limiter = Limiter::new(quota("1/10ms")).unwrap();
    let table = KeyedLimiter::<u8>::new(quota("1/10ms")).unwrap();
    let granted = crate::sum_over_threads(3, |_| {
        block_on(async {
            limiter.acquire(1).await?;
            table.acquire_within(&0, 1, secs(60)).await?;
            acquire_all(&[&limiter.claim(1), &table.claim(&0, 1)]).await
        })
        .is_ok()
        .into()
    });
    assert!(granted == 3 && start.elapsed() >= ms(49));
}
