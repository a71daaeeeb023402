//! The work that every contender is given: the same keys, in the same order, with the same verdict.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::DefaultClock;
use governor::state::keyed::DashMapStateStore;
use governor::{DefaultKeyedRateLimiter, RateLimiter};
use penstock::{Key, KeyedLimiter, Quota};

use crate::harness::{Round, race, row, time_threads};

pub const ROUNDS: usize = 7;
pub const CALLS: usize = 200_000;

pub type Governor<K, S> = RateLimiter<K, DashMapStateStore<K, S>, DefaultClock>;
pub type WithAhash<K> = Governor<K, ahash::RandomState>;

/// A keyed governor limiter with any hasher. With std's, it is the one that `keyed` builds.
pub fn governor<K, S>(quota: governor::Quota) -> Governor<K, S>
where
    K: Hash + Eq + Clone,
    S: BuildHasher + Clone + Default,
{
    RateLimiter::dashmap_with_hasher(quota, S::default())
}

/// Evaluates an expression twice: with the type `S` as ahash, and as governor's default hasher.
macro_rules! each_hasher {
    ($hasher:ident => $body:expr) => {
        [
            {
                type $hasher = ahash::RandomState;
                $body
            },
            {
                type $hasher = std::hash::RandomState;
                $body
            },
        ]
    };
}
pub(crate) use each_hasher;

/// The head of a table of [`print_row`]s.
pub const COLUMNS: [&str; 6] = [
    "Work",
    "penstock",
    "governor with ahash",
    "governor's defaults",
    "v. ahash",
    "v. defaults",
];

/// Prints the times of penstock, governor with ahash and governor's defaults, and gives the ratios.
pub fn print_row(label: String, times: &[f64]) -> [f64; 2] {
    let ratios = [times[1] / times[0], times[2] / times[0]];
    let mut cells = vec![label];
    cells.extend(times.iter().copied().map(nanos));
    cells.extend(ratios.map(ratio));
    row(&cells);
    ratios
}

/// Races penstock against governor with each hasher, and prints the row.
pub fn versus<'a>(
    label: impl Into<String>,
    ours: Round<'a>,
    [tuned, plain]: [Round<'a>; 2],
) -> [f64; 2] {
    print_row(label.into(), &race(ROUNDS, &mut [ours, tuned, plain]))
}

pub fn keyed<K: Key>(quota: &str) -> KeyedLimiter<K> {
    KeyedLimiter::new(quota.parse().unwrap()).unwrap()
}

/// What every timed call is to be answered. Each round checks that it was.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Admit,
    Deny,
}

impl Verdict {
    pub const BOTH: [Self; 2] = [Self::Admit, Self::Deny];

    pub fn name(self) -> &'static str {
        if self == Self::Admit { "admit" } else { "deny" }
    }

    /// Time a token, and burst. Refill is so slow that no contender can forget a key.
    pub fn keyed_limit(self) -> (Duration, u32) {
        match self {
            Self::Admit => (Duration::from_secs(200), 1_000_000),
            Self::Deny => (Duration::from_secs(3_600), 1),
        }
    }

    pub fn governor_quota(self) -> governor::Quota {
        let (period, burst) = self.keyed_limit();
        governor::Quota::with_period(period)
            .unwrap()
            .allow_burst(nonzero(burst))
    }

    pub fn penstock<K: Key>(self) -> KeyedLimiter<K> {
        let (period, burst) = self.keyed_limit();
        let quota = Quota::new(1, period).burst(burst.into());
        KeyedLimiter::builder(quota)
            .max_keys(20_000_000)
            .build()
            .unwrap()
    }

    pub fn governor<K: Hash + Eq + Clone>(self) -> DefaultKeyedRateLimiter<K> {
        RateLimiter::keyed(self.governor_quota())
    }

    pub fn governor_with_ahash<K: Hash + Eq + Clone>(self) -> WithAhash<K> {
        RateLimiter::dashmap_with_hasher(self.governor_quota(), ahash::RandomState::new())
    }

    pub fn check(self, admitted: usize, calls: usize) {
        assert_eq!(admitted, if self == Self::Admit { calls } else { 0 });
    }
}

pub fn nonzero(value: u32) -> NonZeroU32 {
    NonZeroU32::new(value).unwrap()
}

/// Distinct keys, and a long series of requests for them. Each request owns its key, as one that
/// has just been parsed does.
pub struct Traffic<K> {
    pub keys: Vec<K>,
    pub requests: Vec<K>,
}

impl<K: Clone + Sync> Traffic<K> {
    /// Random keys, each as likely as any other.
    pub fn uniform(count: usize, key: impl Fn(u64) -> K) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let keys = (0..count).map(|_| key(random.u64(..))).collect();
        Self::new(keys, |random| random.usize(..count))
    }

    pub fn new(keys: Vec<K>, mut pick: impl FnMut(&mut fastrand::Rng) -> usize) -> Self {
        let mut random = fastrand::Rng::with_seed(2);
        let requests = (0..8 * CALLS)
            .map(|_| keys[pick(&mut random)].clone())
            .collect();
        Self { keys, requests }
    }

    /// A contender that has seen every key once. `decide` says whether it admitted the call.
    pub fn contender<'a>(
        &'a self,
        (threads, verdict): (usize, Verdict),
        decide: impl Fn(&K) -> bool + Sync + 'a,
    ) -> Round<'a> {
        self.keys.iter().for_each(|key| _ = decide(key));
        self.rounds(threads, move |requests| {
            let admitted = requests.iter().filter(|&key| decide(black_box(key)));
            verdict.check(admitted.count(), requests.len());
        })
    }

    /// Each round, each thread passes `run` two stretches of requests. The first is not timed: it
    /// brings back into cache what the other contenders' rounds pushed out.
    pub fn rounds<'a>(&'a self, threads: usize, run: impl Fn(&[K]) + Sync + 'a) -> Round<'a> {
        let mut pass = 0;
        let mut next = move || {
            pass += 1;
            time_threads(threads, |thread| {
                let stretch = (pass * threads + thread) % 8;
                run(&self.requests[stretch * CALLS..][..CALLS]);
                CALLS
            })
        };
        Box::new(move || [next(), next()][1])
    }
}

/// Four in five are IPv4.
pub fn address(seed: u64) -> IpAddr {
    match seed % 5 {
        0 => ipv6(seed),
        _ => ipv4(seed),
    }
}

pub fn ipv4(seed: u64) -> IpAddr {
    IpAddr::from(((seed >> 32) as u32).to_be_bytes())
}

pub fn ipv6(seed: u64) -> IpAddr {
    IpAddr::from((0x2001_0db8 << 96 | u128::from(seed) << 24).to_be_bytes())
}

/// A rank below `count`, log-uniform, which is Zipf's law with an exponent of 1.
pub fn zipf(random: &mut fastrand::Rng, count: usize) -> usize {
    (count as f64).powf(random.f64()) as usize - 1
}

pub fn text(seed: u64, len: usize) -> String {
    format!("{seed:016x}").chars().cycle().take(len).collect()
}

pub fn nanos(figure: f64) -> String {
    format!("{figure:.1}")
}

pub fn ratio(figure: f64) -> String {
    format!("{figure:.2}x")
}

/// With commas between the thousands.
pub fn grouped(count: usize) -> String {
    match count {
        ..1_000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1_000), count % 1_000),
    }
}
