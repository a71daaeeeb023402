//! Where the layer's buckets are kept. The rest of the layer reaches a limiter only through here.

use std::task::{Context, Poll};

use super::key::{ClientKey, KeyRef};
#[cfg(feature = "redis")]
use super::shared::{Asking, Shared, WhenDown};
use crate::account::{Account, Manner, Report};
use crate::clock::Timeline;
use crate::local::keyed::KeyedLimiter;
use crate::local::wait::Acquire;
use crate::model::decision::{Decision, Denied, Reason};
use crate::store::{Intent, Place};
use crate::sync::Arc;

/// A shared handle on a limiter that the layer can charge.
///
/// It is made, with [`From`], of a `KeyedLimiter<ClientKey>` or an `Arc` of one, or with the
/// feature `redis` of a `RedisLimiter`.
#[derive(Clone, Debug)]
pub struct Store {
    /// Beside a shared store, this is the fallback.
    pub(super) local: Arc<KeyedLimiter<ClientKey>>,
    #[cfg(feature = "redis")]
    pub(super) shared: Option<Shared>,
}

impl From<Arc<KeyedLimiter<ClientKey>>> for Store {
    fn from(local: Arc<KeyedLimiter<ClientKey>>) -> Self {
        Self {
            local,
            #[cfg(feature = "redis")]
            shared: None,
        }
    }
}

impl From<KeyedLimiter<ClientKey>> for Store {
    fn from(local: KeyedLimiter<ClientKey>) -> Self {
        Arc::new(local).into()
    }
}

impl Store {
    #[inline(always)]
    fn is_local(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.shared.is_none();
        #[cfg(not(feature = "redis"))]
        true
    }

    /// The longest name that it can hold.
    #[inline(always)]
    pub(super) fn max_name_bytes(&self) -> usize {
        #[cfg(feature = "redis")]
        if !self.is_local() {
            return Shared::MAX_NAME_BYTES;
        }
        usize::MAX
    }

    /// Takes `cost` by the fastest path, which reports nothing. If not, [`Store::decide`] says why.
    #[inline(always)]
    pub(super) fn admits(&self, key: KeyRef<'_>, cost: u64) -> bool {
        self.is_local() && self.local.try_acquire(&key, cost).is_ok()
    }

    /// Decides and fills in `outcome`, in one atomic step. Says no if the request has to
    /// [`Store::wait`] instead.
    #[inline]
    pub(super) fn decide(&self, key: KeyRef<'_>, cost: u64, outcome: &mut Outcome) -> bool {
        self.is_local()
            && (self.local.grant_reporting(&key, cost, &mut outcome.report)
                || self.decide_in_full(key, cost, outcome))
    }

    #[inline(never)]
    fn decide_in_full(&self, key: KeyRef<'_>, cost: u64, outcome: &mut Outcome) -> bool {
        self.local.place(&key).update(Intent::Change, |account| {
            outcome.denied = account.take(cost, Manner::Try).err();
            account.report(&mut outcome.report);
            let is_early = |denied: &Denied| denied.reason == Reason::Exhausted;
            !outcome.denied.as_ref().is_some_and(is_early)
                || account.rule.quota.queue_size().is_none()
        })
    }

    pub(super) fn wait(&self, key: ClientKey, cost: u64) -> Wait {
        #[cfg(feature = "redis")]
        if let Some(shared) = self.shared.clone() {
            return Wait::Shared(shared.ask(key, cost));
        }
        let limiter = self.local.clone();
        Wait::Local(Acquire::new(OwnedPlace { limiter, key }, cost, None))
    }

    pub(super) fn refund(&self, key: &ClientKey, cost: u64) {
        #[cfg(feature = "redis")]
        if let Some(shared) = self.shared.clone() {
            return shared.refund(key, cost);
        }
        self.local.refund(key, cost);
    }
}

/// A decision, and how each limit stands after it.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) denied: Option<Denied>,
    pub(super) report: Report,
}

/// A decision that takes time. Dropping it gives up its place in the queue.
#[allow(clippy::large_enum_variant)] // It lives in a box.
pub(super) enum Wait {
    Local(Acquire<OwnedPlace>),
    #[cfg(feature = "redis")]
    Shared(Asking),
}

/// What to do instead, when a store gives no decision. A local one always does.
#[cfg(not(feature = "redis"))]
pub(super) enum WhenDown {}

impl Wait {
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, WhenDown>> {
        match self {
            Self::Local(acquire) => {
                let mut report = Report::new();
                let decision = acquire.poll(context, |account| account.report(&mut report));
                decision.map(|decision| {
                    let denied = decision.err();
                    Ok(Outcome { denied, report })
                })
            }
            #[cfg(feature = "redis")]
            Self::Shared(asking) => asking.lock().as_mut().poll(context),
        }
    }
}

pub(super) struct OwnedPlace {
    limiter: Arc<KeyedLimiter<ClientKey>>,
    key: ClientKey,
}

impl Place for OwnedPlace {
    fn time(&self) -> &Timeline {
        self.limiter.time()
    }

    fn decide(&self, cost: u64, manner: Manner) -> Decision {
        self.limiter.place(&self.key).decide(cost, manner)
    }

    fn update<R>(&self, intent: Intent, op: impl FnMut(&mut Account<'_>) -> R) -> R {
        self.limiter.place(&self.key).update(intent, op)
    }

    fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R {
        self.limiter.place(&self.key).with_quota_fixed(body)
    }
}
