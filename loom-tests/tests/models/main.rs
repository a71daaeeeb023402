//! Model checks of penstock's own source, built on loom's atomics and locks.
//!
//! This build has two slots a chunk, two stripes and no routine sweep. A table's second, third and
//! fifth keys each rebuild its shard, and the fifth splits it. From three keys on, a new one can take
//! the place of a full one. Replaced shards are reclaimed as in
//! any other build, with readers running their own fence, and any later use of one fails the model.
//! Time is a [`MockClock`], whose reading is itself a loom atomic, so threads also see stale times.
//!
//! No model has a cap on its duration or permutations. [`check`] has no bound on pre-emptions
//! either; [`check_within`] has the one that it is given. Each model's comment names the guard
//! without which it fails. A failure often ends the process, since loom panics again while it
//! unwinds: pass `--nocapture` to see the first message.

mod bucket;
mod cap;
mod changes;
mod in_flight;
mod joint;
mod lock_free;
mod queue;
mod reclamation;
mod reuse;
mod stripes;
mod table;
mod waiter;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use loom::model::Builder;
use loom::thread::{self, JoinHandle};
use penstock_loom::{Key, KeyedLimiter, Limiter, MockClock};

thread_local! {
    /// Which side of a [`race`] gets the model's own thread, and so runs first. Loom looks for new
    /// orders only from the last access to each atomic, so each start finds some that the other misses.
    static SWAPPED: Cell<bool> = const { Cell::new(false) };
    /// The steps that a [`race`] runs for before each forced switch of threads.
    static PAUSES: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static PAUSES_REACHED: Cell<usize> = const { Cell::new(0) };
}

trait Model: Fn() + Copy + Send + Sync + 'static {}

impl<F: Fn() + Copy + Send + Sync + 'static> Model for F {}

fn check(model: impl Model) {
    explore(None, model);
    check_with_pauses(&[1], model);
}

fn check_within(preemptions: usize, model: impl Model) {
    explore(Some(preemptions), model);
    check_with_pauses(&[1], model);
}

/// Tries a [`race`] with a switch of threads for each of `strides`, at every multiple of that many
/// steps. loom's own search misses some of those orders.
fn check_with_pauses(strides: &[usize], model: impl Model) {
    let depth = PAUSES.with_borrow(Vec::len);
    for steps in (0..).step_by(strides[0]) {
        PAUSES.with_borrow_mut(|pauses| pauses.push(steps));
        PAUSES_REACHED.set(0);
        explore(Some(0), model);
        let was_reached = PAUSES_REACHED.get() > depth;
        if was_reached && strides.len() > 1 {
            check_with_pauses(&strides[1..], model);
        }
        PAUSES.with_borrow_mut(Vec::pop);
        if !was_reached {
            return;
        }
    }
}

/// Overrides loom's environment variables, since a cap that is hit passes silently.
fn explore(preemption_bound: Option<usize>, model: impl Model) {
    let mut builder = Builder::new();
    builder.preemption_bound = preemption_bound;
    (builder.max_duration, builder.max_permutations) = (None, None);
    builder.checkpoint_file = None;
    // Reaching this one fails the model.
    builder.max_branches = 10_000;
    for swapped in [false, true] {
        SWAPPED.set(swapped);
        builder.check(model);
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

type Table = KeyedLimiter<u8>;

fn keyed(quota: &str) -> (Arc<Table>, MockClock) {
    capped(quota, 99)
}

fn capped<K: Key>(quota: &str, max_keys: usize) -> (Arc<KeyedLimiter<K>>, MockClock) {
    let clock = MockClock::new();
    let builder = KeyedLimiter::builder(quota.parse().unwrap()).clock(clock.clone());
    (Arc::new(builder.max_keys(max_keys).build().unwrap()), clock)
}

/// Asks for one token, and gives the number granted.
fn take(limiter: &Limiter) -> u64 {
    limiter.try_acquire(1).is_ok().into()
}

/// [`take`], for one key of a table.
fn take_key(key: u8) -> impl Fn(&Table) -> u64 + Copy {
    move |table| table.try_acquire(&key, 1).is_ok().into()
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
        (paused(0, || first(shared)), second.join().unwrap())
    } else {
        let (first, second) = (spawn(shared, first), paused(0, || second(shared)));
        (first.join().unwrap(), second)
    }
}

/// Runs `work`, with a switch of threads at each of the [`PAUSES`] from number `from` on.
fn paused<R>(from: usize, work: impl FnOnce() -> R) -> R {
    let Some(steps) = PAUSES.with_borrow(|pauses| pauses.get(from).copied()) else {
        return work();
    };
    loom::stop_after(steps, work, move || {
        PAUSES_REACHED.set(PAUSES_REACHED.get().max(from + 1));
        paused(from + 1, thread::yield_now);
    })
}
