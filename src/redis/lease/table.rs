//! A limiter's leases: finding a key's, drawing for it, and giving back what is not used.

use std::sync::Weak;
use std::thread::JoinHandle;
use std::time::Duration;

use ahash::{AHashMap, RandomState};
use crossbeam_utils::CachePadded;
use futures_util::future::join_all;
use tokio::runtime::Handle;

use super::demand::Demand;
use super::policy::{Delivery, MILLISECOND, Policy, leasable_burst};
use crate::clock::{Clock, Timeline};
use crate::local::stock::{BALANCE_SHARE, Stock};
use crate::model::decision::{Granted, Span};
use crate::model::error::Error;
use crate::model::standing::Standing;
use crate::redis::client::Client;
use crate::redis::decide::Outcome;
use crate::redis::denials::Query;
use crate::redis::plan::Plan;
use crate::redis::request::{Op, Request, receipt};
use crate::sync::{Arc, AtomicU64, Mutex, Relaxed, RwLock};

const SHARDS: usize = 16;
/// Past these bounds on memory, keys go to Redis call by call.
const SHARD_LEASES: usize = 1_024;
const MAX_KEY_BYTES: usize = 256;
const SWEEP_PAUSE: u64 = 100 * MILLISECOND;

/// Leases by the hash of their key. A key whose hash is taken is not leased.
type Shard = RwLock<AHashMap<u64, Arc<Lease>>>;

pub(crate) struct Leases {
    client: Arc<Client>,
    time: Timeline,
    hasher: RandomState,
    shards: [CachePadded<Shard>; SHARDS],
    demand: Demand,
    /// The number of the task that sweeps, and when it last did; `None` while there is none.
    sweeper: Mutex<(u64, Option<u64>)>,
}

struct Lease {
    key: Box<[u8]>,
    plan: Arc<Plan>,
    burst: u64,
    stock: Stock,
    /// Copies of [`Policy::outlook`], so that a grant takes no lock. They may be a step behind.
    beside_stock: AtomicU64,
    to_fill: AtomicU64,
    policy: Mutex<Policy>,
}

impl Lease {
    #[inline]
    fn granted(&self, cost: u64, left: u64) -> Granted {
        let remaining = self.beside_stock.load(Relaxed).saturating_add(left);
        Granted {
            remaining: remaining.min(self.burst.saturating_sub(cost)),
            reset: Span::from_nanos(self.to_fill.load(Relaxed)),
        }
    }

    /// Runs a step of the policy, and gives the requests that return what it no longer needs.
    fn step<T>(
        &self,
        client: &Client,
        step: impl FnOnce(&mut Policy, &Stock) -> T,
    ) -> (T, Vec<Request>) {
        let mut policy = self.policy.lock();
        let result = step(&mut policy, &self.stock);
        let (beside_stock, to_fill) = policy.outlook();
        self.beside_stock.store(beside_stock, Relaxed);
        self.to_fill.store(to_fill, Relaxed);
        let unused = policy.unused.drain(..).filter(|drawn| drawn.tokens > 0);
        let returns = unused.map(|drawn| {
            let op = Op::RefundGrant(drawn.tokens, receipt(drawn.cost, &drawn.standing, &[]));
            Request::new(client.names().name(&self.key), self.plan.clone(), op)
        });
        (result, returns.collect())
    }
}

impl Leases {
    pub(crate) fn new(client: Arc<Client>, clock: Clock) -> Result<Self, Error> {
        Ok(Self {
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

    /// Grants from the key's stock, if that has the tokens. `plan` is the one that came with the
    /// call, if any did.
    #[inline]
    pub(crate) fn take(&self, key: &[u8], cost: u64, plan: Option<&Arc<Plan>>) -> Option<Granted> {
        let (hash, shard) = self.locate(key);
        let leases = shard.read();
        let lease = leases.get(&hash).filter(|lease| *lease.key == *key)?;
        // A change of the limiter's or the key's quota ends the lease, so it needs no check here.
        if !plan.map_or(!lease.plan.comes_with_calls(), |plan| {
            Arc::ptr_eq(plan, &lease.plan)
        }) {
            return None;
        }
        Some(lease.granted(cost, lease.stock.take(cost, self.time.now())?))
    }

    /// Decides a query on the key's lease if that can be done, and starts a lease or a draw if one
    /// is due. Without `may_draw`, it only spends what is held.
    pub(crate) fn decide(self: &Arc<Self>, query: Query<'_>, may_draw: bool) -> Option<Outcome> {
        let (cost, now) = (query.cost, self.time.now());
        let lease = self.lease_for(query, now)?;
        let runtime = Handle::try_current().ok().filter(|_| may_draw);
        let timeout = self.client.batcher.exchange.timeout.as_nanos() as u64;
        let (decided, wanted) = self.step(&lease, |policy, stock| {
            let is_granted = policy.take(stock, cost, now);
            let wanted = runtime
                .as_ref()
                .and_then(|_| policy.start_draw(stock, now, timeout));
            let denied = if is_granted {
                None
            } else {
                policy.deny(stock, cost, now)
            };
            // A caller that will wait joins the line on Redis.
            let denied = denied.filter(|_| query.max_wait.is_none());
            let standing = || match query.levels {
                true => policy.standing(stock, cost, denied, now),
                false => Standing::default(),
            };
            (
                (is_granted || denied.is_some()).then(|| (denied, standing())),
                wanted,
            )
        });
        if let (Some(runtime), Some(wanted)) = (runtime, wanted) {
            self.keep_sweeping(&runtime, now);
            runtime.spawn(self.clone().draw(lease.clone(), wanted));
        }
        let (denied, standing) = decided?;
        let decision = denied.map_or_else(|| Ok(lease.granted(cost, lease.stock.held())), Err);
        Some(Outcome::at_once(decision, standing))
    }

    /// The key's lease under the query's quota. A key gets one once it is busy.
    fn lease_for(self: &Arc<Self>, query: Query<'_>, now: u64) -> Option<Arc<Lease>> {
        let Query {
            key, plan, cost, ..
        } = query;
        let burst = leasable_burst(plan).filter(|&burst| (1..=burst).contains(&cost))?;
        match self.find(key) {
            Some(lease) if Arc::ptr_eq(&lease.plan, plan) => return Some(lease),
            Some(_) => self.end(key),
            None if key.len() > MAX_KEY_BYTES => return None,
            None => {}
        }
        let (hash, shard) = self.locate(key);
        let (calls, elapsed) = self.demand.count(hash, now)?;
        let runtime = Handle::try_current().ok()?;
        let mut leases = shard.write();
        // Under the shard's lock, so that a change of quota either shows here or finds this lease.
        let own = self.client.plans.own(key);
        let in_force =
            own.or_else(|| (!plan.comes_with_calls()).then(|| self.client.plans.common()));
        let is_outdated = in_force.is_some_and(|in_force| !Arc::ptr_eq(&in_force, plan));
        if is_outdated || leases.len() >= SHARD_LEASES || leases.contains_key(&hash) {
            return None;
        }
        let lease = Arc::new(Lease {
            key: key.into(),
            plan: plan.clone(),
            burst,
            stock: Stock::default(),
            beside_stock: AtomicU64::new(0),
            to_fill: AtomicU64::new(0),
            policy: Mutex::new(Policy::new(plan, burst, (calls * cost, elapsed), now)),
        });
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
        self.step(&lease, |policy, stock| {
            policy.finish_draw(stock, delivery, now)
        });
    }

    /// Runs a step of a lease's policy, and has what it no longer needs sent back.
    fn step<T>(&self, lease: &Lease, step: impl FnOnce(&mut Policy, &Stock) -> T) -> T {
        let (result, returns) = lease.step(&self.client, step);
        for request in returns {
            self.client.batcher.post(request, None);
            self.client.denials.forget(&lease.key);
        }
        result
    }

    /// The tokens that are held here for a key.
    pub(crate) fn held(&self, key: &[u8]) -> u64 {
        let held = |lease: Arc<Lease>| lease.policy.lock().held(&lease.stock, self.time.now());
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
        if sweeper.1.is_none_or(|swept| now > swept + 5 * SWEEP_PAUSE) {
            *sweeper = (sweeper.0 + 1, Some(now));
            let (leases, number) = (Arc::downgrade(self), sweeper.0);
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
                if !self.step(&lease, |policy, stock| policy.sweep(stock, now)) {
                    self.end(&lease.key);
                }
            }
        }
        let mut sweeper = self.sweeper.lock();
        if sweeper.0 == number {
            let is_needed = self.shards.iter().any(|shard| !shard.read().is_empty());
            sweeper.1 = is_needed.then_some(now);
        }
        sweeper.0 == number && sweeper.1.is_some()
    }
}

/// Waits for a thread when dropped.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Drop for Leases {
    /// The last handle often goes just before its runtime does, so the tokens go back from a thread
    /// and a connection of their own. A runtime that shuts down waits for that, up to the time-out.
    fn drop(&mut self) {
        let (returns, client) = (self.end_all(), self.client.clone());
        if returns.is_empty() {
            return;
        }
        let (running, ended) = tokio::sync::oneshot::channel::<()>();
        let thread = std::thread::Builder::new()
            .name("penstock-leases".into())
            .spawn(move || {
                let _running = running;
                if let Ok(runtime) = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()
                {
                    runtime.block_on(join_all(
                        returns.into_iter().map(|request| client.call(request)),
                    ));
                }
            });
        let joined = Joined(thread.ok());
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let _joined = joined;
                let _ = ended.await;
            });
        }
    }
}
