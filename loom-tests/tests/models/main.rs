//! Model checks of penstock's own source, built on loom's atomics and locks.
//!
//! This build has one shard, one key a chunk, one overflow bucket and no routine sweep. Time is a
//! [`MockClock`], whose reading is itself a loom atomic, so threads also see stale times.
//!
//! No model has a cap on its duration or permutations. [`check`] explores every interleaving, and
//! [`check_within`] every one with at most the pre-emptions that it is given. Each model's comment
//! names the guard without which it fails.

mod bucket;
mod changes;
mod queue;
mod table;

use std::sync::Arc;
use std::time::Duration;

use loom::model::Builder;
use loom::thread::{self, JoinHandle};
use penstock_loom::{KeyedLimiter, Limiter, MockClock};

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
    builder.check(model);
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

/// Runs `other` on another thread and `own` on this one.
fn race<T: 'static, A: 'static, B>(
    shared: &Arc<T>,
    other: impl FnOnce(&T) -> A + 'static,
    own: impl FnOnce(&T) -> B,
) -> (A, B) {
    let other = spawn(shared, other);
    let own = own(shared);
    (other.join().unwrap(), own)
}
