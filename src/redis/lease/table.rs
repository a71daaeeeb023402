//! A limiter's leases: finding a key's, drawing for it, and giving back what is not used.

use std::cell::RefCell;
use std::sync::Weak;
use std::time::Duration;

use ahash::{AHashMap, RandomState};
use crossbeam_utils::CachePadded;
use tokio::runtime::Handle;

use super::demand::Demand;
use super::entry::Lease;
use super::policy::{Delivery, MILLISECOND, Policy, leasable_burst};
use crate::clock::{Clock, Timeline};
use crate::local::pool::{BALANCE_SHARE, TokenPool};
use crate::model::decision::{Denied, Granted};
use crate::model::error::Error;
use crate::model::standing::Standing;
use crate::redis::client::Client;
use crate::redis::denials::Query;
use crate::redis::request::{Op, Request};
use crate::sync::{Arc, AtomicU64, Mutex, OnceLock, Relaxed, RwLock};

const SHARDS: usize = 16;
/// Past these bounds on memory, keys go to Redis call by call.
const SHARD_LEASES: usize = 1_024;
const MAX_KEY_BYTES: usize = 256;
const RECENT_LEASES: usize = 128;
const SWEEP_PAUSE: u64 = 100 * MILLISECOND;

/// Leases by the hash of their key. A key whose hash is taken is not leased.
type Shard = RwLock<AHashMap<u64, Arc<Lease>>>;

thread_local! {
    /// The leases that this thread last took from, by hash. Finding one here takes no lock, which
    /// would cost more than the rest of a grant. One that has ended has no tokens, so it is harmless.
    static RECENT: RefCell<[Option<Arc<Lease>>; RECENT_LEASES]> =
        const { RefCell::new([const { None }; RECENT_LEASES]) };
}

pub(crate) struct Leases {
    /// Tells this table's leases from those of every other.
    number: u64,
    client: Arc<Client>,
    time: Timeline,
    hasher: RandomState,
    shards: [CachePadded<Shard>; SHARDS],
    demand: Demand,
    sweeper: Mutex<Sweeper>,
}

#[derive(Default)]
struct Sweeper {
    /// The number of the task that sweeps. An earlier one stops when it sees another here.
    task: u64,
    /// When it last did; `None` while there is none.
    swept: Option<u64>,
}

impl Leases {
    pub(crate) fn new(client: Arc<Client>, clock: Clock) -> Result<Self, Error> {
        static TABLES: OnceLock<AtomicU64> = OnceLock::new();
        Ok(Self {
            number: TABLES
                .get_or_init(|| AtomicU64::new(0))
                .fetch_add(1, Relaxed),
            client,
            time: Timeline::start(clock)?,
            hasher: RandomState::new(),
            shards: std::array::from_fn(|_| RwLock::new(AHashMap::new()).into()),
            demand: Demand::new(),
            sweeper: Mutex::default(),
        })
    }

    #[inline]
    fn locate(&self, key: &[u8]) -> (u64, &Shard) {
        let hash = self.hasher.hash_one(key);
        (hash, &self.shards[(hash >> 32) as usize % SHARDS])
    }

    fn find(&self, key: &[u8]) -> Option<Arc<Lease>> {
        let (hash, shard) = self.locate(key);
        shard
            .read()
            .get(&hash)
            .filter(|lease| *lease.key == *key)
            .cloned()
    }

    /// Grants from the key's pool, if that has the tokens and the query needs no levels.
    #[inline]
    pub(crate) fn take(&self, query: &Query<'_>) -> Option<Granted> {
        let (Query { key, cost, .. }, now) = (*query, self.time.now());
        let (hash, shard) = self.locate(key);
        let take_from = |lease: &Lease| {
            let is_ours =
                lease.table == self.number && query.goes_by(&lease.plan) && *lease.key == *key;
            let left = (is_ours && !query.levels && query.may_use_lease())
                .then(|| lease.pool.take(cost, now))??;
            Some(lease.granted(cost, left))
        };
        let taken = RECENT.try_with(|recent| {
            let recent = &mut recent.try_borrow_mut().ok()?[hash as usize % RECENT_LEASES];
            if let Some(taken) = recent.as_deref().and_then(take_from) {
                return Some(taken);
            }
            let lease = shard.read().get(&hash)?.clone();
            take_from(recent.insert(lease))
        });
        taken.ok()?
    }

    /// Decides a query on the key's lease if that can be done, and starts a lease or a draw if one
    /// is due. Without `may_draw`, it only spends what is held.
    pub(crate) fn decide(
        self: &Arc<Self>,
        query: &Query<'_>,
        may_draw: bool,
        standing: &mut Standing,
    ) -> Option<Result<Granted, Denied>> {
        let (cost, now) = (query.cost, self.time.now());
        let lease = query
            .may_use_lease()
            .then(|| self.lease_for(query, now))??;
        let timeout = self.client.batcher.exchange.timeout.as_nanos() as u64;
        let (decided, wanted) = self.step(&lease, |policy, pool| {
            let is_granted = policy.take(pool, cost, now);
            let wanted = may_draw
                .then(|| policy.start_draw(pool, now, timeout))
                .flatten();
            let denied = if is_granted {
                None
            } else {
                policy.deny(pool, cost, now)
            };
            // A caller that will wait joins the line on Redis.
            let denied = denied.filter(|_| query.max_wait.is_none());
            let is_decided = is_granted || denied.is_some();
            if is_decided && query.levels {
                *standing = policy.standing(pool, cost, denied, now);
            }
            (is_decided.then_some(denied), wanted)
        });
        if let Some(wanted) = wanted
            && let Ok(runtime) = Handle::try_current()
        {
            self.keep_sweeping(&runtime, now);
            runtime.spawn(self.clone().draw(lease.clone(), wanted));
        }
        Some(decided?.map_or_else(|| Ok(lease.granted(cost, lease.pool.held())), Err))
    }

    /// The key's lease under the query's quota. A key gets one once it is busy.
    fn lease_for(self: &Arc<Self>, query: &Query<'_>, now: u64) -> Option<Arc<Lease>> {
        let Query { key, cost, .. } = *query;
        match self.find(key) {
            _ if cost == 0 || key.len() > MAX_KEY_BYTES => return None,
            Some(lease) if query.goes_by(&lease.plan) => {
                return (cost <= lease.burst).then_some(lease);
            }
            Some(_) => self.end(key),
            None => {}
        }
        let (hash, shard) = self.locate(key);
        let asked = self.demand.count(hash, cost, now)?;
        let runtime = Handle::try_current().ok()?;
        let mut leases = shard.write();
        // Under the shard's lock, so that a change of quota either shows here or finds this lease.
        let plans = &self.client.plans;
        let brought = query
            .brought
            .filter(|plan| plan.comes_with_calls())
            .cloned();
        let plan = plans.own(key).or(brought).unwrap_or_else(|| plans.common());
        let burst = leasable_burst(&plan).filter(|&burst| cost <= burst)?;
        if !query.goes_by(&plan) || leases.len() >= SHARD_LEASES || leases.contains_key(&hash) {
            return None;
        }
        let policy = Policy::new(&plan, burst, asked, now);
        let lease = Arc::new(Lease::new(self.number, key, plan, burst, policy));
        leases.insert(hash, lease.clone());
        drop(leases);
        self.keep_sweeping(&runtime, now);
        Some(lease)
    }

    async fn draw(self: Arc<Self>, lease: Arc<Lease>, wanted: u64) {
        let (name, sent) = (self.client.names().name(&lease.key), self.time.now());
        let request = Request::new(name, lease.plan.clone(), Op::Draw(wanted, BALANCE_SHARE));
        let reply = self.client.call(request.with_levels(true)).await;
        let delivery = reply.ok().map(|mut reply| Delivery {
            sent,
            tokens: reply.answer.detail,
            window: Some(reply.answer.wait.as_nanos() as u64).filter(|&window| window > 0),
            standing: reply.answer.take_standing(),
        });
        let now = self.time.now();
        self.step(&lease, |policy, pool| {
            policy.finish_draw(pool, delivery, now)
        });
    }

    /// Runs a step of a lease's policy, and has what it no longer needs sent back.
    fn step<T>(&self, lease: &Lease, step: impl FnOnce(&mut Policy, &TokenPool) -> T) -> T {
        let (result, returns) = lease.step(&self.client, step);
        for request in returns {
            self.client.batcher.deliver(request);
            self.client.denials.forget(&lease.key);
        }
        result
    }

    /// The tokens that are held here for a key.
    pub(crate) fn held(&self, key: &[u8]) -> u64 {
        let held = |lease: Arc<Lease>| lease.policy.lock().held(&lease.pool, self.time.now());
        self.find(key).map_or(0, held)
    }

    /// Ends a key's lease. Its tokens go back ahead of this caller's next call.
    pub(crate) fn end(&self, key: &[u8]) {
        let (hash, shard) = self.locate(key);
        let removed = shard.write().remove(&hash);
        removed.inspect(|lease| self.step(lease, Policy::end));
    }

    /// Ends every lease, and gives the requests that return their tokens.
    pub(crate) fn end_all(&self) -> Vec<Request> {
        let leases = self
            .shards
            .iter()
            .flat_map(|shard| std::mem::take(&mut *shard.write()));
        leases
            .flat_map(|(_, lease)| lease.step(&self.client, Policy::end).1)
            .collect()
    }

    /// Starts a task that sweeps, unless one is doing so. Its runtime may have stopped running.
    fn keep_sweeping(self: &Arc<Self>, runtime: &Handle, now: u64) {
        let mut sweeper = self.sweeper.lock();
        if sweeper
            .swept
            .is_none_or(|swept| now > swept + 5 * SWEEP_PAUSE)
        {
            *sweeper = Sweeper {
                task: sweeper.task + 1,
                swept: Some(now),
            };
            let (leases, number) = (Arc::downgrade(self), sweeper.task);
            drop(sweeper);
            runtime.spawn(Self::sweep_while_needed(leases, number));
        }
    }

    async fn sweep_while_needed(leases: Weak<Self>, number: u64) {
        loop {
            tokio::time::sleep(Duration::from_nanos(SWEEP_PAUSE)).await;
            if !leases.upgrade().is_some_and(|leases| leases.sweep(number)) {
                return;
            }
        }
    }

    /// Gives back expired tokens and ends idle leases. Says whether the task `number` goes on.
    fn sweep(&self, number: u64) -> bool {
        let now = self.time.now();
        for shard in &self.shards {
            let leases: Vec<_> = shard.read().values().cloned().collect();
            for lease in leases {
                if !self.step(&lease, |policy, pool| policy.sweep(pool, now)) {
                    self.end(&lease.key);
                }
            }
        }
        let mut sweeper = self.sweeper.lock();
        if sweeper.task == number {
            let is_needed = self.shards.iter().any(|shard| !shard.read().is_empty());
            sweeper.swept = is_needed.then_some(now);
        }
        sweeper.task == number && sweeper.swept.is_some()
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        let (batcher, returns) = (&self.client.batcher, self.end_all());
        if !returns.is_empty() {
            returns
                .into_iter()
                .for_each(|request| batcher.deliver(request));
            batcher.backlog.wait_outside_runtime();
        }
    }
}
