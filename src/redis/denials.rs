//! Recent denials, repeated without asking Redis, so that a flood stays on its own server.
//!
//! A denial is repeated for a second at most. It is kept until its retry time all the same, if
//! there is room, so that an outage does not give its key a fresh start.

use std::time::Duration;

use ahash::{AHashMap, RandomState};
use crossbeam_utils::CachePadded;
use tokio::time::Instant;

use super::plan::Plan;
use super::request::{TEN_YEARS, aged};
use crate::model::decision::{Denied, Reason, Span};
use crate::model::quota::Kind;
use crate::model::standing::{LimitStanding, Standing};
use crate::sync::{Arc, Mutex};

/// The longest that a denial is repeated, so that other servers' refunds show.
pub(super) const MAX_MEMORY: Duration = Duration::from_secs(1);
const SHARDS: usize = 16;
/// The bytes that a shard may hold. Past them, denials are not remembered.
const SHARD_BYTES: usize = 1 << 20;
/// A full shard is searched for stale entries no more often than this.
const SWEEP_PAUSE: Duration = Duration::from_millis(100);

/// A request for tokens.
#[derive(Clone, Copy)]
pub(super) struct Query<'a> {
    pub(super) key: &'a [u8],
    /// The plan that came with the call. Without one, the key's or the limiter's is looked up only
    /// after a miss: a change of those makes their denials be forgotten.
    pub(super) brought: Option<&'a Arc<Plan>>,
    pub(super) cost: u64,
    /// `None` if the caller does not wait.
    pub(super) max_wait: Option<Duration>,
    /// For a background call, the tokens that it must leave. It starts no block, and waits outside the line.
    pub(super) reserve: Option<u64>,
    /// Whether the caller needs to know how each limit stands.
    pub(super) levels: bool,
}

impl Query<'_> {
    /// The first limit of `plan` that the cost can never fit, with the reserve beside it.
    pub(super) fn never_fits(&self, plan: &Plan) -> Option<usize> {
        match self.reserve {
            Some(reserve @ 1..) if self.cost > 0 => {
                let needed = self.cost.saturating_add(reserve);
                plan.quota
                    .limits()
                    .iter()
                    .position(|limit| needed > limit.burst())
            }
            _ => plan.too_small_for(self.cost),
        }
    }

    /// Whether tokens that were drawn ahead may serve it. Only Redis knows what they would leave.
    #[inline]
    pub(super) fn may_use_lease(&self) -> bool {
        matches!(self.reserve, None | Some(0))
    }

    /// Which of a shard's maps has its denial.
    fn class(&self) -> usize {
        self.reserve.is_some().into()
    }

    /// Whether something that was made under `plan`, and has outlived no change, is for this query.
    #[inline]
    pub(super) fn goes_by(&self, plan: &Arc<Plan>) -> bool {
        self.brought.map_or(!plan.comes_with_calls(), |brought| {
            Arc::ptr_eq(brought, plan)
        })
    }
}

pub(super) struct Denials {
    memory: Duration,
    hasher: RandomState,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
}

#[derive(Default)]
struct Shard {
    /// Those of plain calls, and those of background calls, which must not push the first out.
    entries: [AHashMap<Box<[u8]>, Entry>; 2],
    bytes: usize,
    swept: Option<Instant>,
    /// Counts what made denials stale, so that one still on its way is not remembered.
    epoch: u64,
}

struct Entry {
    plan: Arc<Plan>,
    cost: u64,
    reserve: Option<u64>,
    denied: Denied,
    standing: Option<Box<Standing>>,
    /// The server decided before this, so a wait counted from it is never too short.
    received: Instant,
    /// The retry time, counted from before the call was sent, so that nothing due is denied.
    due: Instant,
    /// The time until which it is repeated while Redis answers.
    until: Instant,
}

/// A look that found nothing to repeat, with which the answer from Redis can be remembered.
pub(super) struct Miss {
    shard: usize,
    epoch: u64,
    asked: Instant,
    /// Whether there is an entry that a grant would prove wrong.
    has_stale: bool,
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

    /// Repeats a recent denial, if there was one for this cost or less. If the query needs levels,
    /// it fills in `standing`.
    #[inline]
    pub(super) fn check(&self, query: &Query<'_>, standing: &mut Standing) -> Result<Miss, Denied> {
        let (index, now) = (self.shard_of(query.key), Instant::now());
        let shard = self.shards[index].lock();
        let entry = shard.entries[query.class()]
            .get(query.key)
            .filter(|entry| query.cost >= entry.cost);
        match entry.filter(|entry| now < entry.until && entry.answers(query, now)) {
            Some(entry) => Err(entry.repeat(query, now, standing)),
            None => Ok(Miss {
                shard: index,
                epoch: shard.epoch,
                asked: now,
                has_stale: entry.is_some(),
            }),
        }
    }

    /// Repeats a denial of any age whose retry time has not come, for when Redis cannot be asked.
    #[cfg(feature = "http")]
    pub(super) fn check_offline(
        &self,
        query: &Query<'_>,
        standing: &mut Standing,
    ) -> Option<Denied> {
        let (shard, now) = (self.shards[self.shard_of(query.key)].lock(), Instant::now());
        let entry = shard.entries[query.class()].get(query.key)?;
        let holds = query.cost >= entry.cost && now < entry.due && entry.answers(query, now);
        holds.then(|| entry.repeat(query, now, standing))
    }

    /// Takes note of what Redis decided after a miss. `plan` was looked up after that.
    pub(super) fn note(
        &self,
        query: &Query<'_>,
        plan: &Arc<Plan>,
        miss: Miss,
        denied: Option<Denied>,
        standing: &Standing,
    ) {
        if denied.is_none() && !miss.has_stale {
            return;
        }
        let mut shard = self.shards[miss.shard].lock();
        shard.remove(query.key, query.class());
        let Some(denied) = denied.filter(|_| shard.epoch == miss.epoch) else {
            return;
        };
        let wait = denied.retry_after().unwrap_or(self.memory).min(TEN_YEARS);
        let entry = Entry {
            plan: plan.clone(),
            cost: query.cost,
            reserve: query.reserve,
            denied,
            standing: query.levels.then(|| Box::new(standing.clone())),
            received: Instant::now(),
            due: miss.asked + wait,
            until: miss.asked + wait.min(self.memory),
        };
        if entry.received < entry.due && shard.make_room(entry.bytes(query.key), entry.received) {
            shard.entries[query.class()].insert(query.key.into(), entry);
        }
    }

    pub(super) fn forget(&self, key: &[u8]) {
        let mut shard = self.shards[self.shard_of(key)].lock();
        shard.epoch += 1;
        (0..2).for_each(|class| shard.remove(key, class));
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
    fn remove(&mut self, key: &[u8], class: usize) {
        self.bytes -= self.entries[class]
            .remove(key)
            .map_or(0, |entry| entry.bytes(key));
    }

    fn make_room(&mut self, bytes: usize, now: Instant) -> bool {
        if self.bytes + bytes > SHARD_BYTES && self.swept.is_none_or(|at| now >= at + SWEEP_PAUSE) {
            // Those kept only for an outage may have half of the room.
            let (mut spare, mut kept) = (SHARD_BYTES / 2, 0);
            for entries in &mut self.entries {
                entries.retain(|key, entry| {
                    let bytes = entry.bytes(key);
                    let is_spared = entry.until <= now && now < entry.due && bytes <= spare;
                    spare -= if is_spared { bytes } else { 0 };
                    let stays = is_spared || now < entry.until;
                    kept += if stays { bytes } else { 0 };
                    stays
                });
            }
            (self.bytes, self.swept) = (kept, Some(now));
        }
        let fits = self.bytes + bytes <= SHARD_BYTES;
        self.bytes += if fits { bytes } else { 0 };
        fits
    }
}

impl Entry {
    /// The memory that it takes, with the map's spare room.
    fn bytes(&self, key: &[u8]) -> usize {
        let levels = |it: &Standing| {
            size_of_val(it) + (it.iter().len().max(1) - 1) * 2 * size_of::<LimitStanding>()
        };
        2 * size_of::<(Box<[u8]>, Self)>() + key.len() + self.standing.as_deref().map_or(0, levels)
    }

    /// Whether Redis would deny `query`, whose cost is no less, for the same reason.
    fn answers(&self, query: &Query<'_>, now: Instant) -> bool {
        if !query.goes_by(&self.plan)
            || query.reserve != self.reserve
            || query.levels && self.standing.is_none()
        {
            return false;
        }
        match (self.denied.reason, query.max_wait) {
            _ if query.never_fits(&self.plan).is_some() => true,
            // A larger cost may be denied by another limit, which starts a block.
            (Reason::Exhausted, None) => query.cost == self.cost || !self.plan.blocks(),
            (Reason::Blocked, None) | (Reason::QueueFull, Some(_)) => true,
            (Reason::Blocked | Reason::WaitTooLong, Some(max_wait)) => self.due - now > max_wait,
            _ => false,
        }
    }

    #[inline]
    fn repeat(&self, query: &Query<'_>, now: Instant, standing: &mut Standing) -> Denied {
        let waited = now.saturating_duration_since(self.received).as_nanos() as u64;
        if let Some(stored) = self.standing.as_deref().filter(|_| query.levels) {
            *standing = aged(stored, waited);
        }
        if let Some(limit) = query.never_fits(&self.plan) {
            return never_fits(limit, self.denied.remaining);
        }
        let mut wait = u128::from(self.denied.wait.nanos().saturating_sub(waited));
        // For a larger cost, only a token bucket's wait can be worked out from here.
        if query.cost > self.cost && self.denied.reason == Reason::Exhausted {
            let limit = &self.plan.quota.limits()[self.denied.limit_index()];
            if limit.kind() == Kind::Bucket {
                let more = u128::from(query.cost - self.cost) * limit.period().as_micros();
                wait += 1_000 * more.div_ceil(limit.count().into());
            }
        }
        let mut denied = self.denied;
        denied.wait = Span::from_nanos(wait);
        denied
    }
}

pub(super) fn never_fits(limit: usize, remaining: u64) -> Denied {
    let mut denied = Denied::new(None, remaining);
    denied.limit = limit as u8;
    denied
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;

    /// Whether a denial is repeated, after `meanwhile` ran while it was on its way.
    fn remembers(denials: &Denials, key: &[u8], meanwhile: impl FnOnce()) -> bool {
        let plan = &Arc::new(Plan::new(Quota::per_hour(1)).unwrap());
        let query = &Query {
            key,
            brought: None,
            cost: 1,
            max_wait: None,
            reserve: None,
            levels: false,
        };
        let miss = denials.check(query, &mut Standing::default()).unwrap();
        meanwhile();
        let denied = Denied::new(Some(Span::from_nanos(u64::MAX)), 0);
        denials.note(query, plan, miss, Some(denied), &Standing::default());
        denials.check(query, &mut Standing::default()).is_err()
    }

    #[tokio::test(start_paused = true)]
    async fn a_denial_that_a_refund_overtook_is_not_remembered() {
        let denials = Denials::new(MAX_MEMORY);
        assert!(!remembers(&denials, b"a", || denials.forget(b"a")));
        assert!(remembers(&denials, b"a", || ()));
    }

    #[tokio::test(start_paused = true)]
    async fn memory_is_bounded_and_reused() {
        let denials = Denials::new(MAX_MEMORY);
        let remembers =
            |number: u32| remembers(&denials, &number.to_le_bytes().repeat(1_000), || ());
        let held = (0..8_000).filter(|&number| remembers(number)).count();
        assert!(
            (3_000..=SHARDS * SHARD_BYTES / 4_000).contains(&held),
            "{held}"
        );
        tokio::time::advance(MAX_MEMORY).await;
        assert!((8_000..9_000).all(remembers));
    }
}
