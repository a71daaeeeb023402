//! The calls that are counted.
//!
//! A count must not depend on the machine. So both limiters read a mock clock, which moves at a
//! fixed pace and so fixes when each cleans up; governor's table has fixed seeds and shards; and
//! there are enough keys for penstock's random seeds to average out.

use std::hint::black_box;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use dashmap::DashMap;
use fastrand::Rng;
use governor::RateLimiter;
use governor::clock::FakeRelativeClock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::keyed::DashMapStateStore;
use penstock::{Key, KeyedLimiter, Limiter, MockClock, Quota};

use crate::callgrind::counted;

/// The calls that a row counts. As many come before them, to warm up.
pub const CALLS: usize = 1 << 15;
/// Known keys take turns, so each calls every 6 ms.
const KNOWN_KEYS: usize = 6_000;
const TIME_A_CALL: Duration = Duration::from_micros(1);
const CALLS_A_TICK: usize = 512;

pub struct Row {
    pub name: &'static str,
    pub run: fn(),
}

const DEFAULT_CLOCK: &str = "bucket-default-clock";

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    Row { name: "bucket-admit", run: || bucket(ADMIT) },
    Row { name: "bucket-deny", run: || bucket(DENY) },
    Row { name: DEFAULT_CLOCK, run: default_clock },
    Row { name: "known-u64-admit", run: || known(number, ADMIT) },
    Row { name: "known-u64-deny", run: || known(number, DENY) },
    Row { name: "known-address-admit", run: || known(address, ADMIT) },
    Row { name: "known-address-deny", run: || known(address, DENY) },
    Row { name: "known-text-admit", run: || known(text, ADMIT) },
    Row { name: "known-text-deny", run: || known(text, DENY) },
    Row { name: "growth", run: growth },
    Row { name: "new-u64", run: || new(number) },
    Row { name: "new-address", run: || new(address) },
    Row { name: "new-text", run: || new(text) },
    Row { name: "two-limits", run: two_limits },
    Row { name: "short-log", run: short_log },
    Row { name: "plan", run: plan },
    Row { name: "keyed-acquire", run: acquire },
    Row { name: "keyed-charge", run: charge },
    Row { name: "keyed-background", run: background },
    Row { name: "keyed-claims", run: claims },
    Row { name: "long-log", run: long_log },
];

impl Row {
    /// Where the kernel does not use the CPU's counter, the default clock may be the system's.
    pub fn is_steady(&self) -> bool {
        let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        self.name != DEFAULT_CLOCK || std::fs::read(source).is_ok_and(|name| name == b"tsc\n")
    }
}

/// A token bucket, and its answer to every counted call.
#[derive(Clone, Copy)]
struct Case {
    period: Duration,
    burst: u32,
    admits: bool,
    /// The calls that come first, and are not counted.
    warm_up: usize,
}

/// These two refill so slowly that no key can be forgotten.
const ADMIT: Case = Case {
    period: Duration::from_secs(200),
    burst: 1_000_000,
    admits: true,
    warm_up: CALLS,
};
const DENY: Case = Case {
    period: Duration::from_secs(3_600),
    burst: 1,
    admits: false,
    warm_up: CALLS,
};
/// A key is full again after 4,000 calls of others.
const COME_AND_GO: Case = Case {
    period: Duration::from_millis(4),
    burst: 100,
    admits: true,
    // Enough for the table to stop growing.
    warm_up: 8 * CALLS,
};

type Governor<K> = RateLimiter<
    K,
    DashMapStateStore<K, ahash::RandomState>,
    FakeRelativeClock,
    NoOpMiddleware<Nanos>,
>;

impl Case {
    fn quota(self) -> Quota {
        Quota::new(1, self.period).burst(self.burst.into())
    }

    fn governor_quota(self) -> governor::Quota {
        let quota = governor::Quota::with_period(self.period).unwrap();
        quota.allow_burst(NonZeroU32::new(self.burst).unwrap())
    }
}

/// One row's clocks, and the key of each of its calls.
struct Race<K> {
    ours: MockClock,
    theirs: FakeRelativeClock,
    calls: Vec<K>,
    case: Case,
}

impl<K: Key> Race<K> {
    fn new(case: Case, keys: usize, key: fn(u64) -> K) -> Self {
        let key = |call| key(Rng::with_seed((call % keys) as u64).u64(..));
        Self {
            ours: MockClock::new(),
            theirs: FakeRelativeClock::default(),
            calls: (0..case.warm_up + CALLS).map(key).collect(),
            case,
        }
    }

    fn penstock(&self, quota: Quota) -> KeyedLimiter<K> {
        let builder = KeyedLimiter::builder(quota).clock(self.ours.clone());
        builder.build().unwrap()
    }

    fn governor(&self) -> Governor<K> {
        let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
        let table = DashMap::with_hasher_and_shard_amount(hasher, 8);
        RateLimiter::new(self.case.governor_quota(), table, self.theirs.clone())
    }

    /// Counts `ours` beside one of governor's keyed checks.
    fn against_check(&self, ours: impl FnMut(&K) -> bool) {
        let theirs = self.governor();
        self.run(ours, |key| theirs.check_key(key).is_ok());
    }

    fn run(&self, ours: impl FnMut(&K) -> bool, theirs: impl FnMut(&K) -> bool) {
        self.count(|by| self.ours.advance(by), ours);
        self.count(|by| self.theirs.advance(by), theirs);
    }

    fn count(&self, advance: impl Fn(Duration), mut admits: impl FnMut(&K) -> bool) {
        let mut play = |calls: &[K]| {
            let tick = |keys: &[K]| {
                advance(TIME_A_CALL * CALLS_A_TICK as u32);
                keys.iter().filter(|key| admits(black_box(key))).count()
            };
            calls.chunks(CALLS_A_TICK).map(tick).sum()
        };
        let play: &mut dyn FnMut(&[K]) -> usize = black_box(&mut play);
        play(&self.calls[..self.case.warm_up]);
        let admitted = counted(&mut || play(&self.calls[self.case.warm_up..]));
        assert_eq!(admitted, if self.case.admits { CALLS } else { 0 });
    }
}

fn number(random: u64) -> u64 {
    random
}

/// Three in four are IPv4.
fn address(random: u64) -> IpAddr {
    match random % 4 {
        0 => IpAddr::V6((u128::from(random) << 64 | 1).into()),
        _ => IpAddr::V4(((random >> 32) as u32).into()),
    }
}

fn text(random: u64) -> String {
    format!("{random:016x}{:016x}", !random)
}

fn bucket(case: Case) {
    let race = Race::new(case, 1, number);
    let ours = Limiter::builder(case.quota()).clock(race.ours.clone());
    let ours = ours.build().unwrap();
    let theirs = RateLimiter::direct_with_clock(case.governor_quota(), race.theirs.clone());
    race.run(|_| ours.try_acquire(1).is_ok(), |_| theirs.check().is_ok());
}

fn default_clock() {
    let ours = Limiter::new(ADMIT.quota()).unwrap();
    let theirs = RateLimiter::direct(ADMIT.governor_quota());
    Race::new(ADMIT, 1, number).run(|_| ours.try_acquire(1).is_ok(), |_| theirs.check().is_ok());
}

fn known<K: Key>(key: fn(u64) -> K, case: Case) {
    let race = Race::new(case, KNOWN_KEYS, key);
    let ours = race.penstock(case.quota());
    race.against_check(|key| ours.try_acquire(key, 1).is_ok());
}

fn new<K: Key>(key: fn(u64) -> K) {
    const CALLS_A_SWEEP: usize = 8_192;
    let race = Race::new(COME_AND_GO, usize::MAX, key);
    let (ours, theirs, mut calls) = (race.penstock(COME_AND_GO.quota()), race.governor(), 0);
    race.run(
        |key| ours.try_acquire(key, 1).is_ok(),
        |key| {
            calls += 1;
            if calls % CALLS_A_SWEEP == 0 {
                theirs.retain_recent();
            }
            theirs.check_key(key).is_ok()
        },
    );
}

/// Every key is new, and none is forgotten. A table's seed decides when it is rebuilt, so there are
/// several, and they start empty.
fn growth() {
    const TABLES: usize = 5;
    let race = Race::new(
        Case {
            warm_up: 0,
            ..ADMIT
        },
        usize::MAX,
        number,
    );
    let ours = [(); TABLES].map(|()| race.penstock(ADMIT.quota()));
    let theirs = [(); TABLES].map(|()| race.governor());
    race.run(
        |key| ours[*key as usize % TABLES].try_acquire(key, 1).is_ok(),
        |key| theirs[*key as usize % TABLES].check_key(key).is_ok(),
    );
}

/// governor needs a limiter for each.
fn two_limits() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock("100/s and 1000/day".parse().unwrap());
    let (one, another) = (race.governor(), race.governor());
    race.run(
        |key| ours.try_acquire(key, 1).is_ok(),
        |key| one.check_key(key).is_ok() && another.check_key(key).is_ok(),
    );
}

/// Each call finds about four entries in its log.
fn short_log() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock("5/27ms log".parse().unwrap());
    race.against_check(|key| ours.try_acquire(key, 1).is_ok());
}

/// Each key keeps to one of four plans, and none is the limiter's quota.
fn plan() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock(ADMIT.quota());
    let plans = [100, 200, 300, 400].map(|burst| Quota::new(1, ADMIT.period).burst(burst));
    race.against_check(|key| {
        let plan = &plans[*key as usize % plans.len()];
        ours.try_acquire_with(key, 1, plan).is_ok()
    });
}

/// A count above 10 keeps the log on the heap.
fn long_log() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock("50/27ms log".parse().unwrap());
    race.against_check(|key| ours.try_acquire(key, 1).is_ok());
}

fn background() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock(ADMIT.quota());
    race.against_check(|key| ours.background(10).try_acquire(key, 1).is_ok());
}

/// A claim on each of two limiters, against two checks.
fn claims() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let (first, second) = (race.penstock(ADMIT.quota()), race.penstock(ADMIT.quota()));
    let (one, another) = (race.governor(), race.governor());
    race.run(
        |key| penstock::try_acquire_all(&[&first.claim(key, 1), &second.claim(key, 1)]).is_ok(),
        |key| one.check_key(key).is_ok() && another.check_key(key).is_ok(),
    );
}

/// The tokens are there, so the first poll has them.
fn acquire() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock(ADMIT.quota());
    let mut context = Context::from_waker(Waker::noop());
    race.against_check(|key| {
        let poll = pin!(ours.acquire(key, 1)).poll(&mut context);
        matches!(poll, Poll::Ready(Ok(_)))
    });
}

fn charge() {
    let race = Race::new(ADMIT, KNOWN_KEYS, number);
    let ours = race.penstock(ADMIT.quota());
    race.against_check(|key| ours.charge(key, 1).is_ok());
}
