//! Model checks of penstock's own source, built on loom's atomics and locks.
//!
//! This build has one shard, one key a chunk, one overflow bucket and no routine sweep. Time is a
//! [`MockClock`], whose reading is itself a loom atomic, so threads also see stale times.
//!
//! No model has a cap on its duration or permutations. [`check`] has no bound on pre-emptions
//! either; [`check_within`] has the one that it is given. Each model's comment
//! names the guard without which it fails.

mod bucket;
mod changes;
mod queue;
mod table;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use loom::model::Builder;
use loom::thread::{self, JoinHandle};
use penstock_loom::{KeyedLimiter, Limiter, MockClock};

thread_local! {
    /// Which side of a [`race`] gets the model's own thread, and so runs first. Loom looks for new
    /// orders only from the last access to each atomic, so each start finds some that the other misses.
    static SWAPPED: Cell<bool> = const { Cell::new(false) };
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    explore(None, model);
}

fn check_within(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    explore(Some(preemptions), model);
}

/// Overrides loom's environment variables, since a cap that is hit passes silently.
fn explore(preemption_bound: Option<usize>, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = Builder::new();
    builder.preemption_bound = preemption_bound;
    (builder.max_duration, builder.max_permutations) = (None, None);
    builder.checkpoint_file = None;
    // Reaching this one fails the model.
    builder.max_branches = 10_000;
    let model = Arc::new(model);
    for swapped in [false, true] {
        SWAPPED.set(swapped);
        let model = model.clone();
        builder.check(move || model());
    }
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn lone(quota: &str) -> (Arc<Limiter>, MockClock) {
    let clock = MockClock::new();
    let builder = Limiter::builder(quota.parse().unwrap()).clock(clock.clone());
    (Arc::new(builder.build().unwrap()), clock)
}

fn drained(quota: &str) -> (Arc<Limiter>, MockClock) {
    let (limiter, clock) = lone(quota);
    limiter.take_up_to(u64::MAX);
    (limiter, clock)
}

fn keyed(quota: &str, max_keys: usize) -> (Arc<KeyedLimiter<u8>>, MockClock) {
    let clock = MockClock::new();
    let builder = KeyedLimiter::builder(quota.parse().unwrap()).clock(clock.clone());
    (Arc::new(builder.max_keys(max_keys).build().unwrap()), clock)
}

/// Runs `work` on another thread.
fn spawn<T: 'static, R: 'static>(
    shared: &Arc<T>,
    work: impl FnOnce(&T) -> R + 'static,
) -> JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

/// Runs two calls at once, one of them on this thread.
fn race<T: 'static, A: 'static, B: 'static>(
    shared: &Arc<T>,
    first: impl FnOnce(&T) -> A + 'static,
    second: impl FnOnce(&T) -> B + 'static,
) -> (A, B) {
    if SWAPPED.get() {
        let second = spawn(shared, second);
        (first(shared), second.join().unwrap())
    } else {
        let (first, second) = (spawn(shared, first), second(shared));
        (first.join().unwrap(), second)
    }
}
