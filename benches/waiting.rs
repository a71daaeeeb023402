//! Waiting on the real clock: the rate delivered, and what many waiters cost.

mod harness;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use harness::heap::{Counting, live_bytes};
use harness::{race, row, selected, table};
use penstock::{Limiter, PacedIo, Quota};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::AsyncReadExt;
use tokio::runtime::Runtime;

#[global_allocator]
static HEAP: Counting = Counting;

fn main() {
    let sections: [(_, fn()); 4] = [
        ("rate", rate),
        ("copy", copy),
        ("cancel", cancel),
        ("cpu", cpu),
    ];
    sections
        .into_iter()
        .filter(|(name, _)| selected(name))
        .for_each(|(_, run)| run());
}

fn empty(quota: Quota) -> Limiter {
    Limiter::builder(quota).initial_tokens(0).build().unwrap()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Has `tasks` tasks call `wait` in a loop. Gives grants a second, and CPU nanoseconds a grant.
fn crowd<L, F>(tasks: usize, time: Duration, limiter: L, wait: fn(Arc<L>) -> F) -> (f64, f64)
where
    L: Send + Sync + 'static,
    F: Future + Send + 'static,
{
    let (runtime, limiter) = (Runtime::new().unwrap(), Arc::new(limiter));
    let grants = Arc::new(AtomicU64::new(0));
    for _ in 0..tasks {
        let (limiter, grants) = (limiter.clone(), grants.clone());
        runtime.spawn(async move {
            loop {
                wait(limiter.clone()).await;
                grants.fetch_add(1, Relaxed);
                tokio::task::coop::consume_budget().await;
            }
        });
    }
    std::thread::sleep(Duration::from_millis(200));
    let before = (Instant::now(), cpu_time(), grants.load(Relaxed));
    std::thread::sleep(time);
    let granted = (grants.load(Relaxed) - before.2) as f64;
    let cpu = (cpu_time() - before.1).as_nanos() as f64;
    (granted / before.0.elapsed().as_secs_f64(), cpu / granted)
}

async fn acquire(limiter: Arc<Limiter>) {
    limiter.acquire(1).await.unwrap();
}

fn rate() {
    table(
        "Delivered rate at burst 1, as a share of the quota",
        &["Quota", "100 tasks", "1 task"],
    );
    for rate in [100, 1_000, 10_000, 100_000] {
        let share = |tasks| {
            let limiter = empty(Quota::per_second(rate).burst(1));
            let delivered = crowd(tasks, Duration::from_secs(2), limiter, acquire).0;
            format!("{:.2}%", 100.0 * delivered / rate as f64)
        };
        row(&[format!("{rate}/s"), share(100), share(1)]);
    }
}

fn copy() {
    const RATE: u64 = 100_000_000;
    table(
        "A paced copy of 200 MB at 100 MB/s",
        &["Burst", "paced reader", "paced writer"],
    );
    let runtime = Runtime::new().unwrap();
    for burst in [4_096, 1_000_000] {
        let share = |reader: bool| {
            let limiter = empty(Quota::per_second(RATE).burst(burst));
            let (mut source, mut sink) = (tokio::io::repeat(0).take(2 * RATE), tokio::io::sink());
            let start = Instant::now();
            let copied = runtime.block_on(async {
                match reader {
                    true => tokio::io::copy(&mut PacedIo::new(source, &limiter), &mut sink).await,
                    false => tokio::io::copy(&mut source, &mut PacedIo::new(sink, &limiter)).await,
                }
            });
            let rate = copied.unwrap() as f64 / start.elapsed().as_secs_f64();
            format!("{:.2}%", 100.0 * rate / RATE as f64)
        };
        row(&[burst.to_string(), share(true), share(false)]);
    }
}

fn cancel() {
    let columns = [
        "Waiters",
        "bytes",
        "join",
        "cancel: first first",
        "last first",
        "at random",
    ];
    table(
        "Memory and nanoseconds for each waiter, its future included",
        &columns,
    );
    let runtime = Runtime::new().unwrap();
    let _timers = runtime.enter();
    for count in [1_000, 10_000, 100_000] {
        let each = |start: Instant| start.elapsed().as_nanos() as f64 / count as f64;
        let run = |order: usize| {
            let limiter = empty(Quota::per_hour(1));
            let (bytes, start) = (live_bytes(), Instant::now());
            let join = |_| {
                let mut future = Box::pin(limiter.acquire(1));
                assert!(
                    future
                        .as_mut()
                        .poll(&mut Context::from_waker(Waker::noop()))
                        .is_pending()
                );
                future
            };
            let mut waiters: Vec<_> = (0..count).map(join).collect();
            let joined = [(live_bytes() - bytes) as f64 / count as f64, each(start)];
            match order {
                0 => {}
                1 => waiters.reverse(),
                _ => fastrand::Rng::with_seed(1).shuffle(&mut waiters),
            }
            let start = Instant::now();
            drop(waiters);
            [joined[0], joined[1], each(start)]
        };
        let figure = |(order, index)| Box::new(move || run(order)[index]) as harness::Round<'_>;
        let figures = race(
            3,
            &mut [(0, 0usize), (0, 1), (0, 2), (1, 2), (2, 2)].map(figure),
        );
        let mut cells = vec![count.to_string()];
        cells.extend(figures.iter().map(|figure| format!("{figure:.0}")));
        row(&cells);
    }
}

/// Each gets 10,000 a second and a burst of 10, which `leaky-bucket` refills each millisecond.
fn cpu() {
    const TASKS: usize = 10_000;
    const TIME: Duration = Duration::from_secs(1);
    let nonzero = |value| NonZeroU32::new(value).unwrap();
    let ours = || {
        crowd(
            TASKS,
            TIME,
            empty(Quota::per_second(10_000).burst(10)),
            acquire,
        )
        .1
    };
    let governor = || {
        let quota = governor::Quota::per_second(nonzero(10_000)).allow_burst(nonzero(10));
        let limiter = governor::RateLimiter::direct(quota);
        crowd(TASKS, TIME, limiter, |limiter| async move {
            limiter.until_ready().await
        })
        .1
    };
    let leaky = || {
        let mut builder = leaky_bucket::RateLimiter::builder();
        let limiter = builder
            .max(10)
            .refill(10)
            .interval(Duration::from_millis(1))
            .build();
        crowd(TASKS, TIME, limiter, |limiter| limiter.acquire_owned(1)).1
    };
    let times = race(
        3,
        &mut [Box::new(ours), Box::new(governor), Box::new(leaky)],
    );
    table(
        "10,000 waiters at 10,000/s",
        &["Limiter", "CPU a grant, ns", "v. penstock"],
    );
    for (name, time) in ["penstock", "governor", "leaky-bucket"]
        .into_iter()
        .zip(&times)
    {
        row(&[
            name,
            &format!("{time:.0}"),
            &format!("{:.2}x", time / times[0]),
        ]);
    }
}
