//! Drives a limiter from every core, and sets what it admitted beside the exact bound.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use penstock::{Error, KeyedLimiter, Limiter, Quota};

const RUN: Duration = Duration::from_secs(2);
const KEYS: u64 = 10_000;

fn main() -> Result<(), Error> {
    let quota = Quota::per_second(1_000_000).burst(100_000);
    let start = Instant::now();
    let limiter = Limiter::new(quota.clone())?;
    drive("one bucket", &quota, 1, start, |_| {
        limiter.try_acquire(1).is_ok()
    });

    let quota = Quota::per_second(100).burst(20);
    let start = Instant::now();
    let limiter = KeyedLimiter::<u64>::new(quota.clone())?;
    drive("10,000 keys", &quota, KEYS, start, |key| {
        limiter.try_acquire(&key, 1).is_ok()
    });
    Ok(())
}

fn drive(
    name: &str,
    quota: &Quota,
    keys: u64,
    start: Instant,
    decide: impl Fn(u64) -> bool + Sync,
) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let stop = AtomicBool::new(false);
    let work = || {
        let (mut random, mut calls, mut admitted) = (fastrand::Rng::new(), 0u64, 0u64);
        while !stop.load(Relaxed) {
            admitted += u64::from(decide(random.u64(..keys)));
            calls += 1;
        }
        (calls, admitted)
    };
    let (calls, admitted) = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        std::thread::sleep(RUN);
        stop.store(true, Relaxed);
        let counts = workers.into_iter().map(|worker| worker.join().unwrap());
        counts.fold((0, 0), |sum, next| (sum.0 + next.0, sum.1 + next.1))
    });
    let (elapsed, limit) = (start.elapsed(), quota.limits()[0]);
    let refill = elapsed.as_nanos() * u128::from(limit.count()) / limit.period().as_nanos();
    let bound = keys * (limit.burst() + refill as u64);
    let rate = calls as f64 / elapsed.as_secs_f64() / 1e6;
    println!("{name}, {quota}, {threads} threads, {elapsed:.2?}");
    println!("  {rate:.1} million decisions a second");
    let share = 100.0 * admitted as f64 / bound as f64;
    println!("  admitted {admitted} of an exact bound of {bound} ({share:.2}%)");
}
