//! The least that a keyed limiter can do, as a floor for the tables: one hash, one clock read, one
//! cache line and one compare-and-swap.
//!
//! It is no limiter to use. It takes a key's hash for the key, never grows, admits a key for which it
//! has no room, and lets racing keys share a place.

use std::hash::Hash;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A key is in its own line, or in one of the next two.
const REACH: usize = 3;

#[derive(Default)]
#[repr(align(64))]
struct Line {
    hashes: [AtomicU64; 4],
    /// When each bucket is full.
    full_at: [AtomicU64; 4],
}

pub struct Bare {
    lines: Vec<Line>,
    hasher: ahash::RandomState,
    clock: quanta::Clock,
    token: u64,
    burst: u64,
}

/// The first place in `lines` that `test` accepts, found with no branch for each.
#[inline(always)]
fn first(lines: &[Line], test: impl Fn(&Line, usize) -> bool) -> Option<(&Line, usize)> {
    let bit = |place: usize| u32::from(test(&lines[place / 4], place % 4)) << place;
    let place = (0..4 * lines.len()).map(bit).sum::<u32>().trailing_zeros() as usize;
    Some((lines.get(place / 4)?, place % 4))
}

impl Bare {
    /// A table for `keys` buckets that are not full, which gain a token in each `period`.
    pub fn new(keys: usize, period: Duration, burst: u32) -> Self {
        let token = period.as_nanos() as u64;
        Self {
            lines: (0..keys / 2 + REACH).map(|_| Line::default()).collect(),
            hasher: ahash::RandomState::new(),
            clock: quanta::Clock::new(),
            token,
            burst: token * u64::from(burst),
        }
    }

    #[inline(always)]
    pub fn try_acquire(&self, key: &impl Hash) -> bool {
        let hash = self.hasher.hash_one(key);
        let home = (((hash >> 32) * (self.lines.len() - REACH) as u64) >> 32) as usize;
        let lines = &self.lines[home..][..REACH];
        let has_key = |line: &Line, at: usize| line.hashes[at].load(Relaxed) == hash;
        let found = first(&lines[..1], has_key).or_else(|| first(lines, has_key));
        let now = self.clock.delta_as_nanos(0, self.clock.raw());
        let take_over = || {
            let (line, at) = first(lines, |line, at| line.full_at[at].load(Relaxed) <= now)?;
            line.hashes[at].store(hash, Relaxed);
            Some((line, at))
        };
        let Some((line, at)) = found.or_else(take_over) else {
            return true;
        };
        let take =
            |full_at: u64| Some(full_at.max(now) + self.token).filter(|it| it - now <= self.burst);
        line.full_at[at]
            .fetch_update(Relaxed, Relaxed, take)
            .is_ok()
    }
}
