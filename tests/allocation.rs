//! What allocates, and how much, as a counting allocator sees it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use penstock::{Key, KeyedLimiter, Limiter, MockClock, Quota, try_acquire_all};

const QUOTAS: [&str; 7] = [
    "100/s and 1000/h",
    "100/s",
    "100/s stepped",
    "100/s fixed aligned",
    "100/s sliding",
    "100/s log",
    "100/s and 1000/h and 5000/day sliding",
];

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(BYTES.get()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A reader in any table delays the freeing of every table's old arrays, so the tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allocations(work: impl FnOnce()) -> usize {
    let before = CALLS.get();
    work();
    CALLS.get() - before
}

/// Says how many bytes more than now this thread holds.
fn gauge() -> impl Fn() -> isize {
    let before = BYTES.get();
    move || BYTES.get() - before
}

fn lone(text: &str) -> (Limiter, MockClock) {
    let clock = MockClock::new();
    let builder = Limiter::builder(text.parse().unwrap()).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

fn keyed<K: Key>(text: &str) -> (KeyedLimiter<K>, MockClock) {
    let clock = MockClock::new();
    let builder = KeyedLimiter::builder(text.parse().unwrap()).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

#[test]
fn a_decision_for_a_known_key_allocates_nothing() {
    let (_turn, long) = (alone(), "k".repeat(200));
    for text in QUOTAS {
        let (limiter, numbers, names) =
            (lone(text).0, keyed::<u64>(text).0, keyed::<String>(text).0);
        let decide = || {
            let decisions = [
                limiter.try_acquire(1),
                numbers.try_acquire(&7, 1),
                names.try_acquire("alice", 1),
                names.try_acquire(long.as_str(), 1),
            ];
            decisions.iter().flatten().count()
        };
        assert_eq!(decide(), 4);
        let admit_then_deny = || assert_eq!((0..300).map(|_| decide()).sum::<usize>(), 4 * 99);
        assert_eq!(allocations(admit_then_deny), 0, "{text}");
    }
}

#[test]
fn adjustments_claims_and_leases_allocate_nothing() {
    let _turn = alone();
    let ((limiter, _), (names, _)) = (lone("100/s"), keyed::<String>("100/s"));
    names.try_acquire("alice", 1).unwrap();
    let work = || {
        try_acquire_all(&[&names.claim("alice", 1), &limiter.claim(1)]).unwrap();
        limiter.lease(10).try_acquire(1).unwrap();
        assert_eq!(names.take_up_to("alice", 8), 8);
        names.charge("alice", 500).unwrap();
        names.refund("alice", 500);
        assert_eq!(
            (names.available("alice"), names.available("bob")),
            (90, 100)
        );
    };
    assert_eq!(allocations(work), 0);
}

#[test]
fn waiting_allocates_nothing_when_the_tokens_are_there() {
    let _turn = alone();
    for text in QUOTAS {
        let ((limiter, _), (names, _)) = (lone(text), keyed::<String>(text));
        let acquire = || {
            limiter.acquire_blocking(1).unwrap();
            names.acquire_blocking("alice", 1).unwrap();
            #[cfg(feature = "tokio")]
            {
                use futures_util::FutureExt;
                limiter.acquire(1).now_or_never().unwrap().unwrap();
                names.acquire("alice", 1).now_or_never().unwrap().unwrap();
            }
        };
        acquire();
        assert_eq!(allocations(acquire), 0, "{text}");
    }
}

#[test]
fn an_empty_table_takes_under_100_kb() {
    let _turn = alone();
    for text in QUOTAS {
        let (held, _limiter) = (gauge(), keyed::<String>(text));
        assert!((1..100_000).contains(&held()), "{text}: {}", held());
    }
}

#[test]
fn a_flood_of_keys_is_given_back() {
    let _turn = alone();
    for text in ["1/s", "1/s log"] {
        let (held, (limiter, clock)) = (gauge(), keyed::<u64>(text));
        (1..100_000).for_each(|key| limiter.charge(&key, 1).unwrap());
        assert!(held() > 1_600_000);
        // A second to refill, two of grace, one until the next step, and one to tidy every shard.
        for _ in 0..5_000 {
            clock.advance(Duration::from_millis(1));
            _ = limiter.try_acquire(&0, 1);
        }
        assert!(held() < 150_000, "{text}: {}", held());
    }
}

#[test]
fn a_change_of_quota_at_most_triples_a_table_until_its_counts_expire() {
    let _turn = alone();
    for text in ["1000/day fixed aligned", "2/day"] {
        let (held, (limiter, clock)) = (gauge(), keyed::<u64>("1000/day"));
        (0..30_000).for_each(|key| limiter.charge(&key, 5).unwrap());
        let before = held();
        limiter.set_quota(text.parse().unwrap()).unwrap();
        let (after, reported) = (held(), limiter.stats().table_bytes as isize);
        assert!(after <= 3 * before, "{text}: {before} to {after}");
        assert!(
            after - reported < after / 5,
            "{text}: {reported} of {after}"
        );
        clock.advance(Duration::from_secs(86_400));
        for _ in 0..200 {
            clock.advance(Duration::from_secs(1));
            _ = limiter.try_acquire(&0, 1);
        }
        assert!(held() < 150_000, "{text}: {}", held());
    }
}

#[test]
fn a_key_that_takes_turns_among_plans_holds_about_a_kilobyte() {
    let _turn = alone();
    for (count, most) in [(4, 1_000), (40, 1_250)] {
        let kind = |at: usize| ["", "fixed", "sliding", "log", "stepped"][at % 5];
        let plan = |at| format!("1000/{}min {}", at + 1, kind(at)).parse().unwrap();
        let plans: Vec<Quota> = (0..count).map(plan).collect();
        let (held, (limiter, _)) = (gauge(), keyed::<u64>("1/s"));
        for plan in plans.iter().cycle().take(50) {
            (0..500).for_each(|key| _ = limiter.try_acquire_with(&key, 1, plan).unwrap());
        }
        assert!(held() < 500 * most, "{count} plans: {}", held() / 500);
    }
}

#[test]
fn plans_are_freed_with_their_last_key() {
    let _turn = alone();
    let (held, (limiter, clock)) = (gauge(), keyed::<u64>("1/s"));
    for key in 2..10_000 {
        let plan = Quota::per_second(key);
        limiter.try_acquire_with(&key, 1, &plan).unwrap();
    }
    assert!(held() > 1_000_000);
    clock.advance(Duration::from_secs(1));
    limiter.sweep();
    assert!(held() < 150_000, "{}", held());
}

#[cfg(feature = "snapshot")]
#[test]
fn a_restore_holds_the_file_and_twice_the_table_and_allocates_for_no_key() {
    let _turn = alone();
    let [before, after] = [(); 2].map(|()| keyed::<u64>("1000/day").0);
    (0..30_000).for_each(|key| before.charge(&key, 5).unwrap());
    let mut file = Vec::new();
    before.save(&mut file).unwrap();
    PEAK.set(BYTES.get());
    let start = PEAK.get();
    let calls = allocations(|| after.restore(&file[..]).unwrap());
    let peak = (PEAK.get() - start) as usize;
    assert_eq!(after.len(), 30_000);
    assert!(calls < 3_000, "{calls}");
    assert!(peak <= file.len() + 2 * after.stats().table_bytes, "{peak}");
}

#[test]
fn setting_overrides_leaves_no_old_arrays_behind() {
    let _turn = alone();
    let (held, (limiter, _)) = (gauge(), keyed::<[u64; 32]>("1/s"));
    for key in 0..20_000 {
        limiter
            .set_key_quota(&[key; 32], Quota::per_second(5))
            .unwrap();
    }
    let before = held();
    limiter.sweep();
    assert!(before - held() < 400_000, "{}", before - held());
}

#[test]
fn a_logs_memory_follows_the_calls_admitted() {
    let _turn = alone();
    let (limiter, clock) = lone("1000000000/h log");
    let (held, tick) = (gauge(), || clock.advance(Duration::from_micros(1)));
    for _ in 0..1_000 {
        tick();
        limiter.try_acquire(1_000_000).unwrap();
    }
    let admitted = held();
    assert!((1..40_000).contains(&admitted), "{admitted}");
    for _ in 0..10_000 {
        tick();
        limiter.try_acquire(1).unwrap_err();
    }
    assert_eq!(held(), admitted);
    clock.advance(Duration::from_secs(3_600));
    limiter.try_acquire(1).unwrap();
    assert!(held() < 500, "{}", held());
}

#[cfg(feature = "tokio")]
#[test]
fn waiters_take_memory_in_proportion_and_leave_none() {
    use futures_util::FutureExt;

    let _turn = alone();
    let ((limiter, _), mut rng) = (lone("1/s"), fastrand::Rng::with_seed(1));
    limiter.try_acquire(1).unwrap();
    let held = gauge();
    let mut waiters: Vec<_> = (0..100_000).map(|_| Box::pin(limiter.acquire(1))).collect();
    assert!(
        waiters
            .iter_mut()
            .all(|waiter| waiter.now_or_never().is_none())
    );
    assert!(held() < 100_000 * 500, "{}", held());
    rng.shuffle(&mut waiters);
    drop(waiters);
    assert!(held() < 1_000, "{}", held());
}
