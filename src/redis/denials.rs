//! Recent denials, repeated without asking Redis, so that a flood stays on its own server.

use std::time::Duration;

use ahash::{AHashMap, RandomState};
use crossbeam_utils::CachePadded;
use tokio::time::Instant;

use super::plan::Plan;
use super::script::Level;
use crate::model::decision::{Denied, Reason, Span};
use crate::model::quota::Kind;
use crate::sync::{Arc, Mutex};

/// The longest that a denial is repeated, so that other servers' refunds show.
pub(super) const MAX_MEMORY: Duration = Duration::from_secs(1);
const SHARDS: usize = 16;
/// The bytes that a shard may hold. Past them, denials are not remembered.
const SHARD_BYTES: usize = 1 << 20;
/// A full shard is searched for stale entries no more often than this.
const SWEEP_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Denials {
    memory: Duration,
    hasher: RandomState,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
}

#[derive(Default)]
struct Shard {
    entries: AHashMap<Box<[u8]>, Entry>,
    bytes: usize,
    swept: Option<Instant>,
    /// Counts what made denials stale, so that one still on its way is not remembered.
    epoch: u64,
}

struct Entry {
    plan: Arc<Plan>,
    cost: u64,
    denied: Denied,
    levels: Box<[Level]>,
    /// The server decided before this, so a wait counted from it is never too short.
    received: Instant,
    /// Counted from before the call was sent, so that nothing due is denied.
    until: Instant,
}

/// A look that found nothing, with which the answer from Redis can be remembered.
pub(super) struct Miss {
    shard: usize,
    epoch: u64,
    asked: Instant,
}

impl Denials {
    pub(super) fn new(memory: Duration) -> Self {
        Self {
            memory,
            hasher: RandomState::new(),
            shards: Default::default(),
        }
    }

    fn shard_of(&self, key: &[u8]) -> usize {
        self.hasher.hash_one(key) as usize % SHARDS
    }

    /// Repeats a denial for `reason`, if there was one for this cost or less.
    /// With `levels`, it has to be one that has them, and they are filled in.
    pub(super) fn check(
        &self,
        key: &[u8],
        cost: u64,
        reason: Reason,
        levels: Option<&mut Vec<Level>>,
    ) -> Result<Miss, Denied> {
        let (index, now) = (self.shard_of(key), Instant::now());
        let shard = self.shards[index].lock();
        let entry = shard.entries.get(key);
        let live = entry.filter(|entry| now < entry.until && cost >= entry.cost);
        match live.and_then(|entry| entry.repeat(cost, reason, now, levels)) {
            Some(denied) => Err(denied),
            None => Ok(Miss {
                shard: index,
                epoch: shard.epoch,
                asked: now,
            }),
        }
    }

    pub(super) fn remember(
        &self,
        miss: Miss,
        key: &[u8],
        plan: Arc<Plan>,
        (cost, denied): (u64, Denied),
        levels: &[Level],
    ) {
        let received = Instant::now();
        let until = miss.asked
            + denied
                .retry_after()
                .map_or(self.memory, |w| w.min(self.memory));
        let mut shard = self.shards[miss.shard].lock();
        if until <= received || shard.epoch != miss.epoch || denied.reason == Reason::WaitTooLong {
            return;
        }
        let entry = Entry {
            plan,
            cost,
            denied,
            levels: levels.into(),
            received,
            until,
        };
        shard.remove(key);
        if shard.make_room(entry.bytes(key), received) {
            shard.entries.insert(key.into(), entry);
        }
    }

    pub(super) fn forget(&self, key: &[u8]) {
        let mut shard = self.shards[self.shard_of(key)].lock();
        shard.epoch += 1;
        shard.remove(key);
    }

    pub(super) fn forget_all(&self) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            *shard = Shard {
                epoch: shard.epoch + 1,
                ..Shard::default()
            };
        }
    }
}

impl Shard {
    fn remove(&mut self, key: &[u8]) {
        self.bytes -= self.entries.remove(key).map_or(0, |entry| entry.bytes(key));
    }

    fn make_room(&mut self, bytes: usize, now: Instant) -> bool {
        if self.bytes + bytes > SHARD_BYTES && self.swept.is_none_or(|at| now >= at + SWEEP_PAUSE) {
            self.entries.retain(|_, entry| now < entry.until);
            self.bytes = self
                .entries
                .iter()
                .map(|(key, entry)| entry.bytes(key))
                .sum();
            self.swept = Some(now);
        }
        let fits = self.bytes + bytes <= SHARD_BYTES;
        self.bytes += if fits { bytes } else { 0 };
        fits
    }
}

impl Entry {
    /// The memory that it takes, with the map's spare room.
    fn bytes(&self, key: &[u8]) -> usize {
        2 * size_of::<(Box<[u8]>, Self)>() + key.len() + size_of_val(&*self.levels)
    }

    fn repeat(
        &self,
        cost: u64,
        reason: Reason,
        now: Instant,
        levels: Option<&mut Vec<Level>>,
    ) -> Option<Denied> {
        let too_small = self.plan.too_small_for(cost);
        if too_small.is_none() && self.denied.reason != reason
            || levels.is_some() && self.levels.is_empty()
        {
            return None;
        }
        let waited = now.saturating_duration_since(self.received);
        if let Some(levels) = levels {
            levels.extend(self.levels.iter().map(|&level| Level {
                next: level.next.saturating_sub(waited),
                full: level.full.saturating_sub(waited),
                ..level
            }));
        }
        if let Some(limit) = too_small {
            return Some(never_fits(limit, self.denied.remaining));
        }
        let mut wait = self
            .denied
            .wait
            .duration()
            .saturating_sub(waited)
            .as_nanos();
        // For a larger cost, only a token bucket's wait can be worked out from here.
        let limit = &self.plan.quota.limits()[self.denied.limit_index()];
        if cost > self.cost && reason == Reason::Exhausted && limit.family() == Kind::Bucket {
            let more = u128::from(cost - self.cost) * limit.period().as_micros();
            wait += 1_000 * more.div_ceil(limit.count().into());
        }
        let wait = Span::from_nanos(wait);
        Some(Denied {
            wait,
            ..self.denied
        })
    }
}

pub(super) fn never_fits(limit: usize, remaining: u64) -> Denied {
    Denied {
        limit: limit as u8,
        ..Denied::new(None, remaining)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;

    fn deny(denials: &Denials, miss: Miss, key: &[u8]) {
        let plan = Arc::new(Plan::new(Quota::per_hour(1)).unwrap());
        let denied = Denied::new(Some(Span::from_nanos(u64::MAX)), 0);
        denials.remember(miss, key, plan, (1, denied), &[]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_denial_that_a_refund_overtook_is_not_remembered() {
        let denials = Denials::new(MAX_MEMORY);
        let miss = denials.check(b"a", 1, Reason::Exhausted, None).unwrap();
        denials.forget(b"a");
        deny(&denials, miss, b"a");
        assert!(denials.check(b"a", 1, Reason::Exhausted, None).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn memory_is_bounded_and_reused() {
        let denials = Denials::new(MAX_MEMORY);
        let remembers = |number: u32| {
            let key = number.to_le_bytes().repeat(1_000);
            let check = || denials.check(&key, 1, Reason::Exhausted, None);
            deny(&denials, check().unwrap(), &key);
            check().is_err()
        };
        let held = (0..8_000).filter(|&number| remembers(number)).count();
        assert!(
            (3_000..=SHARDS * SHARD_BYTES / 4_000).contains(&held),
            "{held}"
        );
        tokio::time::advance(MAX_MEMORY).await;
        assert!((8_000..9_000).all(remembers));
    }
}
