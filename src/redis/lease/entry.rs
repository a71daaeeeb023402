//! One key's lease: the pool that grants take from without a lock, and the policy behind one.

use super::policy::Policy;
use crate::local::pool::TokenPool;
use crate::model::decision::{Granted, Span};
use crate::redis::client::Client;
use crate::redis::plan::Plan;
use crate::redis::request::{Op, OtherQuota, Request, receipt};
use crate::sync::{Arc, AtomicU64, Mutex, Relaxed};

pub(super) struct Lease {
    /// The number of the table that it is in.
    pub(super) table: u64,
    pub(super) key: Box<[u8]>,
    pub(super) plan: Arc<Plan>,
    pub(super) burst: u64,
    pub(super) pool: TokenPool,
    /// Copies of [`Policy::outlook`], so that a grant takes no lock. They may be a step behind.
    beside_pool: AtomicU64,
    to_fill: AtomicU64,
    pub(super) policy: Mutex<Policy>,
}

impl Lease {
    pub(super) fn new(table: u64, key: &[u8], plan: Arc<Plan>, burst: u64, policy: Policy) -> Self {
        Self {
            table,
            key: key.into(),
            plan,
            burst,
            pool: TokenPool::default(),
            beside_pool: AtomicU64::new(0),
            to_fill: AtomicU64::new(0),
            policy: Mutex::new(policy),
        }
    }

    /// What a grant reports that `left` so many tokens in the pool.
    #[inline]
    pub(super) fn granted(&self, cost: u64, left: u64) -> Granted {
        let remaining = self.beside_pool.load(Relaxed).saturating_add(left);
        Granted {
            remaining: remaining.min(self.burst.saturating_sub(cost)),
            reset: Span::from_nanos(self.to_fill.load(Relaxed)),
        }
    }

    /// Runs a step of the policy, and gives the requests that return what it no longer needs.
    pub(super) fn step<T>(
        &self,
        client: &Client,
        step: impl FnOnce(&mut Policy, &TokenPool) -> T,
    ) -> (T, Vec<Request>) {
        let mut policy = self.policy.lock();
        let result = step(&mut policy, &self.pool);
        let outlook = policy.outlook();
        self.beside_pool.store(outlook.remaining, Relaxed);
        self.to_fill.store(outlook.reset.nanos(), Relaxed);
        let unused = policy.unused.drain(..).filter(|drawn| drawn.tokens > 0);
        let returns = unused.map(|drawn| {
            let op = Op::RefundGrant(drawn.tokens, receipt(drawn.cost, &drawn.standing));
            // They go back to the limits that they came from, or they would refill a smaller quota.
            Request {
                other_quota: OtherQuota::Replace,
                ..Request::new(client.names().name(&self.key), self.plan.clone(), op)
            }
        });
        (result, returns.collect())
    }
}
