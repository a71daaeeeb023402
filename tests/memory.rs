//! The unsafe code's paths, small enough to run under valgrind: keys are dropped exactly once,
//! spilled states are freed, and a key's panic harms no other key.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use penstock::{Key, KeyedLimiter, Limiter, MockClock, Quota};

/// A packed word, a log, two words, and joined limits that no words hold.
const QUOTAS: [&str; 4] = [
    "3/h",
    "3/h log",
    "3/h and 9/day sliding",
    "3/h and 9/day log",
];
const TWO_DAYS: Duration = Duration::from_secs(2 * 86_400);

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn keyed<K: Key>(text: &str, max_keys: usize) -> (KeyedLimiter<K>, MockClock) {
    let clock = MockClock::new();
    let builder = KeyedLimiter::builder(quota(text)).clock(clock.clone());
    (builder.max_keys(max_keys).build().unwrap(), clock)
}

#[derive(Clone, Copy, Debug)]
enum Method {
    Hash,
    Eq,
    Clone,
    Drop,
}

/// Counts the keys of one test that are alive, and makes their methods panic.
#[derive(Default)]
struct Census {
    alive: AtomicI64,
    /// For each [`Method`], every call with this number or a multiple panics; none if it is 0.
    every: [AtomicI64; 4],
    calls: AtomicI64,
    panics: AtomicI64,
}

impl Census {
    fn key(self: &Arc<Self>, number: u32) -> Counted {
        self.alive.fetch_add(1, SeqCst);
        Counted(Box::new(number), self.clone())
    }

    fn enter(&self, method: Method) {
        let every = self.every[method as usize].load(SeqCst);
        if every > 0 && self.calls.fetch_add(1, SeqCst) % every == 0 && !thread::panicking() {
            self.panics.fetch_add(1, SeqCst);
            // Skips the panic hook, and so prints nothing.
            resume_unwind(Box::new(method));
        }
    }

    /// Retired arrays are freed once other threads, other tests' too, have moved on.
    #[track_caller]
    fn settles_at(&self, alive: usize, sweep: impl Fn()) {
        let start = Instant::now();
        while self.alive.load(SeqCst) > alive as i64 && start.elapsed().as_secs() < 120 {
            sweep();
            thread::yield_now();
        }
        assert_eq!(self.alive.load(SeqCst), alive as i64);
    }
}

/// Its number is on the heap, so that a use after its drop is a use after free.
struct Counted(Box<u32>, Arc<Census>);

impl Hash for Counted {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.1.enter(Method::Hash);
        // Few hashes, so that a few keys fill chunks, overflow them and force rebuilds.
        (*self.0 % 5).hash(hasher);
    }
}

impl PartialEq for Counted {
    fn eq(&self, other: &Self) -> bool {
        self.1.enter(Method::Eq);
        self.0 == other.0
    }
}

impl Eq for Counted {}

impl Clone for Counted {
    fn clone(&self) -> Self {
        self.1.enter(Method::Clone);
        self.1.key(*self.0)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.alive.fetch_sub(1, SeqCst);
        self.1.enter(Method::Drop);
    }
}

#[test]
fn every_key_is_dropped_exactly_once() {
    for text in QUOTAS {
        let (census, (limiter, clock)) = (Arc::<Census>::default(), keyed::<Counted>(text, 80));
        (0..100).for_each(|n| _ = limiter.take_up_to(&census.key(n), 1));
        limiter.set_key_quota(&census.key(0), quota(text)).unwrap();
        limiter
            .set_quota(quota(&text.replace("3/h", "4/h")))
            .unwrap();
        assert!(limiter.stats().displaced > 0);
        census.settles_at(limiter.len() + 1, || limiter.sweep());

        clock.advance(TWO_DAYS);
        limiter.sweep();
        census.settles_at(1, || limiter.sweep());
        (0..20).for_each(|n| _ = limiter.take_up_to(&census.key(n), 1));
        drop(limiter);
        assert_eq!(census.alive.load(SeqCst), 0);
    }
}

/// Runs `call`, and lets no panic through but a key's.
fn survives<R>(call: impl FnOnce() -> R) -> Option<R> {
    let only_a_keys = |panic: Box<dyn std::any::Any + Send>| assert!(panic.is::<Method>());
    catch_unwind(AssertUnwindSafe(call))
        .map_err(only_a_keys)
        .ok()
}

#[test]
fn a_keys_panic_loses_no_debit_and_leaks_nothing() {
    for method in [Method::Hash, Method::Eq, Method::Clone, Method::Drop] {
        for text in &QUOTAS[..3] {
            let (census, (limiter, _)) = (Arc::<Census>::default(), keyed::<Counted>(text, 1_000));
            let keys: Vec<_> = (0..60).map(|n| census.key(n)).collect();
            let mut taken = [0; 60];
            census.every[method as usize].store(17, SeqCst);
            for call in 0..150 {
                let (index, key) = (call % 60, &keys[call % 60]);
                taken[index] += survives(|| limiter.take_up_to(key, 1)).unwrap_or(0);
                // A full bucket, which the next rebuild evicts or, on a panic, puts back.
                if call % 7 == 0 && survives(|| limiter.reset(key)).is_some() {
                    taken[index] = 0;
                }
                match call % 50 {
                    10 => survives(|| limiter.sweep()),
                    20 => survives(|| limiter.set_key_quota(key, quota(text)).unwrap()),
                    30 => survives(|| limiter.set_quota(quota(text)).unwrap()),
                    40 => survives(|| _ = limiter.try_acquire_batch(keys.iter().map(|k| (k, 0)))),
                    _ => None,
                };
            }
            // No key is dropped while another test's thread holds old arrays back.
            let start = Instant::now();
            while census.panics.load(SeqCst) == 0 && start.elapsed().as_secs() < 120 {
                survives(|| limiter.sweep());
                thread::yield_now();
            }
            census.every[method as usize].store(0, SeqCst);
            assert!(census.panics.load(SeqCst) > 0, "{method:?}");

            let left: Vec<_> = keys.iter().map(|key| limiter.available(key)).collect();
            assert_eq!(left, taken.map(|taken| 3 - taken), "{method:?} {text}");
            limiter.sweep();
            census.settles_at(
                keys.len() + limiter.len() + limiter.stats().overrides,
                || limiter.sweep(),
            );
            drop((limiter, keys));
            assert_eq!(census.alive.load(SeqCst), 0);
        }
    }
}

#[test]
fn readers_race_rebuilds_without_touching_freed_keys() {
    for text in QUOTAS {
        let (census, (limiter, _)) = (Arc::<Census>::default(), keyed::<Counted>(text, 1_000));
        let work = |thread: u32| {
            let mut granted = 0;
            for n in 0..60 {
                let (kept, passing) = (census.key(n), census.key(100 + thread));
                granted += limiter
                    .try_acquire_batch([(&kept, 1); 2])
                    .iter()
                    .flatten()
                    .count();
                limiter.try_acquire(&passing, 1).unwrap();
                limiter.refund(&passing, 1);
                if n % 20 == thread {
                    limiter.sweep();
                    limiter.set_quota(quota(text)).unwrap();
                }
                thread::yield_now();
            }
            granted
        };
        let granted: usize = thread::scope(|scope| {
            let threads = [0, 1, 2].map(|thread| scope.spawn(move || work(thread)));
            threads.map(|thread| thread.join().unwrap()).iter().sum()
        });
        assert_eq!(granted, 3 * 60, "{text}");
        drop(limiter);
        assert_eq!(census.alive.load(SeqCst), 0);
    }
}

thread_local! {
    /// Runs in the middle of this thread's next comparison.
    static STALL: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

#[derive(Clone)]
struct Stalling(Counted);

impl Hash for Stalling {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl PartialEq for Stalling {
    fn eq(&self, other: &Self) -> bool {
        STALL.take().into_iter().for_each(|stall| stall());
        self.0 == other.0
    }
}

impl Eq for Stalling {}

#[test]
fn a_stalled_reader_keeps_the_key_that_it_compares() {
    type Call = fn(&KeyedLimiter<Stalling>, &Stalling) -> bool;
    let calls: [Call; 3] = [
        |limiter, key| limiter.try_acquire(key, 3).is_ok(),
        |limiter, key| limiter.try_acquire_batch([(key, 3)])[0].is_ok(),
        |limiter, key| limiter.take_up_to(key, 3) == 3,
    ];
    for (text, call) in QUOTAS
        .into_iter()
        .flat_map(|text| calls.map(|call| (text, call)))
    {
        let (census, (limiter, clock)) = (Arc::<Census>::default(), keyed::<Stalling>(text, 9));
        let (limiter, key) = (Arc::new(limiter), Stalling(census.key(0)));
        assert!(call(&limiter, &key));
        let (table, its_census) = (limiter.clone(), census.clone());
        STALL.set(Some(Box::new(move || {
            // A call from inside the comparison must not end the outer call's protection.
            table.available(&Stalling(its_census.key(1)));
            clock.advance(TWO_DAYS);
            thread::scope(|scope| _ = scope.spawn(|| (0..3).for_each(|_| table.sweep())));
            assert_eq!((table.len(), its_census.alive.load(SeqCst)), (0, 2));
        })));
        assert!(call(&limiter, &key) && !call(&limiter, &key), "{text}");
        census.settles_at(2, || limiter.sweep());
    }
}

#[test]
fn text_keys_of_every_length_are_stored_and_freed() {
    let (limiter, clock) = keyed::<String>("3/h", 1_000);
    let keys: Vec<_> = (0..90).map(|len| "k".repeat(len)).collect();
    keys.iter().for_each(|key| limiter.charge(key, 2).unwrap());
    limiter.set_quota(quota("5/h")).unwrap();
    assert!(keys.iter().all(|key| limiter.available(key.as_str()) == 3));
    clock.advance(TWO_DAYS);
    limiter.charge(&keys[89], 1).unwrap();
    limiter.sweep();
    assert_eq!(limiter.len(), 1);
}

#[test]
fn a_state_leaves_its_word_and_comes_back_while_threads_race() {
    for text in ["10/s", "10/s fixed", "10/s sliding"] {
        let builder = Limiter::builder(quota(text)).clock(MockClock::new());
        let limiter = builder.build().unwrap();
        // A debt too deep for the word.
        let spill_and_return = || {
            for _ in 0..40 {
                limiter.charge(1_000_000).unwrap();
                limiter.set_quota(quota(text)).unwrap();
                thread::yield_now();
                limiter.refund(1_000_000);
            }
        };
        limiter.try_acquire(4).unwrap();
        thread::scope(|scope| _ = [0; 3].map(|_| scope.spawn(spill_and_return)));
        assert_eq!(limiter.available(), 6, "{text}");
        limiter.charge(1_000_000).unwrap();
    }
}

#[test]
fn queues_are_freed_with_their_waiters() {
    let limiter = KeyedLimiter::<u32>::builder(quota("1/2ms")).max_keys(1);
    let limiter = limiter.build().unwrap();
    let wait = |key| (0..5).all(|_| limiter.acquire_blocking(&key, 1).is_ok());
    thread::scope(|scope| {
        let threads = [0, 0, 1, 1].map(|key| scope.spawn(move || wait(key)));
        assert!(threads.into_iter().all(|thread| thread.join().unwrap()));
    });
}

/// Calls that are suspended in their user's code, on stacks of their own but on one thread.
#[cfg(all(unix, not(miri)))]
mod coroutines {
    use std::rc::Rc;

    use corosensei::{Coroutine, CoroutineResult, Yielder};

    use super::*;

    type Table = KeyedLimiter<Stalling>;
    type Call = fn(&Table, &Stalling, &Yielder<(), ()>) -> bool;

    fn in_the_iterator(table: &Table, key: &Stalling, yielder: &Yielder<(), ()>) -> bool {
        // Past the first group of keys, so that the batch is well under way.
        let requests = (0..70).map(|index| {
            if index == 66 {
                yielder.suspend(());
            }
            (key, u64::from(index == 69))
        });
        table.try_acquire_batch(requests).iter().all(Result::is_ok)
    }

    fn in_a_comparison(table: &Table, key: &Stalling, yielder: &Yielder<(), ()>) -> bool {
        let yielder = std::ptr::from_ref(yielder);
        // SAFETY: the call below compares a known key, and so runs this, while `yielder` lives.
        STALL.set(Some(Box::new(move || unsafe { &*yielder }.suspend(()))));
        table.try_acquire(key, 1).is_ok()
    }

    #[test]
    fn suspended_calls_can_end_or_be_dropped_in_any_order() {
        let calls: [Call; 2] = [in_the_iterator, in_a_comparison];
        for case in 0..32 {
            let [call_a, call_b, swaps, drops_a, drops_b] = [0, 1, 2, 3, 4].map(|b| case >> b & 1);
            let (census, (table, clock)) = (Arc::<Census>::default(), keyed("3/h", 9));
            let (table, key) = (Rc::new(table), Rc::new(Stalling(census.key(0))));
            table.try_acquire(&*key, 1).unwrap();
            let mut suspended = [(call_a, drops_a), (call_b, drops_b)].map(|(call, drops)| {
                let (table, key) = (table.clone(), key.clone());
                let mut task =
                    Coroutine::new(move |yielder, ()| calls[call](&table, &key, yielder));
                assert_eq!(task.resume(()), CoroutineResult::Yield(()));
                (task, drops == 1)
            });
            suspended.rotate_left(swaps);
            for (mut task, is_dropped) in suspended {
                // This replaces the array that the suspended calls are reading, and frees what it may.
                clock.advance(TWO_DAYS);
                (0..3).for_each(|_| table.sweep());
                if !is_dropped {
                    assert_eq!(task.resume(()), CoroutineResult::Return(true));
                    assert_eq!(table.available(&*key), 2);
                }
            }
            census.settles_at(1 + table.len(), || table.sweep());
        }
    }
}

#[test]
fn a_batch_that_waits_for_its_iterator_keeps_no_memory_from_being_freed() {
    let (other, (requests, received)) = (keyed::<u32>("3/h", 9).0, mpsc::sync_channel(0));
    thread::scope(|scope| {
        let batch = scope.spawn(|| other.try_acquire_batch(received));
        (0..70).for_each(|_| requests.send((&7, 1)).unwrap());

        let (census, (limiter, _)) = (Arc::<Census>::default(), keyed::<Counted>("3/h", 20));
        (0..300).for_each(|n| _ = limiter.take_up_to(&census.key(n), 1));
        // Each replaced array has copies of keys, so none is left if only the keys held are alive.
        census.settles_at(limiter.len(), || limiter.sweep());

        drop(requests);
        assert_eq!(batch.join().unwrap().iter().flatten().count(), 3);
    });
}

/// A table whose every sweep finds most of its keys gone, and panics as it clones one of the rest.
fn with_a_sweep_that_panics() -> (Arc<Census>, KeyedLimiter<Counted>, MockClock) {
    let (census, (limiter, clock)) = (Arc::<Census>::default(), keyed("3/h", 1_000));
    (1..20).for_each(|n| limiter.charge(&census.key(n), 1).unwrap());
    limiter.charge(&census.key(2), 100).unwrap();
    (3..20).for_each(|n| limiter.reset(&census.key(n)));
    census.every[Method::Clone as usize].store(1, SeqCst);
    clock.advance(Duration::from_secs(10));
    (census, limiter, clock)
}

#[test]
fn a_panic_in_the_sweep_does_not_reach_the_call_that_ran_it() {
    let (census, limiter, _) = with_a_sweep_that_panics();
    let granted = limiter.try_acquire(&census.key(1), 1).unwrap();
    assert_eq!((granted.remaining(), census.panics.load(SeqCst)), (1, 1));
    assert_eq!((limiter.available(&census.key(1)), limiter.len()), (1, 2));
}

#[test]
fn a_panic_in_a_later_claims_key_leaves_no_claim_taken() {
    let (census, (users, _)) = (Arc::<Census>::default(), keyed::<Counted>("3/h", 10));
    let (global, key) = (Limiter::new(quota("9/day fixed")).unwrap(), census.key(1));
    census.every[Method::Clone as usize].store(1, SeqCst);
    let take = || penstock::try_acquire_all(&[&global.claim(2), &users.claim(&key, 2)]);
    assert!(survives(take).is_none());
    assert_eq!((global.available(), users.available(&key)), (9, 3));
}

#[cfg(any(feature = "tokio", feature = "async"))]
#[test]
fn a_panic_in_the_sweep_does_not_stop_a_line() {
    use futures_util::FutureExt;

    let (census, limiter, clock) = with_a_sweep_that_panics();
    let key = census.key(1);
    let mut line = [3, 1].map(|cost| Box::pin(limiter.acquire(&key, cost)));
    assert!(line.iter_mut().all(|wait| wait.now_or_never().is_none()));
    for wait in line {
        clock.advance(Duration::from_secs(1_200));
        let before = census.panics.load(SeqCst);
        assert!(wait.now_or_never().unwrap().is_ok());
        assert!(census.panics.load(SeqCst) > before);
    }
    assert_eq!(limiter.available(&key), 0);
}

#[test]
fn a_keys_drop_may_call_its_limiter() {
    static LIMITER: OnceLock<KeyedLimiter<Calling>> = OnceLock::new();
    static CALLS: AtomicI64 = AtomicI64::new(0);
    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Calling(u32);
    impl Drop for Calling {
        fn drop(&mut self) {
            if let Some(limiter) = LIMITER.get().filter(|_| self.0 > 0) {
                assert!(limiter.stats().keys <= 20);
                // A key that is not there is looked for under its shard's lock.
                limiter.available(&Calling(0));
                CALLS.fetch_add(1, SeqCst);
            }
        }
    }

    let (limiter, clock) = keyed("3/h", 20);
    let limiter = LIMITER.get_or_init(|| limiter);
    for key in (1..=60).map(Calling) {
        limiter.take_up_to(&key, 1);
        limiter.try_acquire(&key, 4).unwrap_err();
    }
    limiter.set_key_quota(&Calling(1), quota("5/h")).unwrap();
    limiter.remove_key_quota(&Calling(1)).unwrap();
    limiter.set_quota(quota("4/h")).unwrap();
    limiter.for_each(|_, _| ());
    clock.advance(TWO_DAYS);
    limiter.sweep();
    assert!(limiter.is_empty() && CALLS.load(SeqCst) > 62);
}
