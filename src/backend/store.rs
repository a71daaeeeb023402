//! The gate's handle on a back end.

use tokio::time::Instant;

use super::answer::{Answer, Failure, Status};
use super::ask::Ask;
use super::contract::Backend;
use super::fallback::{Fallback, Standby, WhenDown, invalid};
use super::health::Advice;
use super::key::ClientKey;
use super::{PermitAnswer, local};
use crate::sync::Arc;
use crate::{KeyedLimiter, Receipt};

/// A shared handle on a limiter that the gate can charge.
///
/// It is made with [`From`] of a `KeyedLimiter<ClientKey>`, an `Arc` of one or a `RedisLimiter`,
/// and with [`new`](Self::new) of any other [`Backend`].
#[derive(Clone, Debug)]
pub struct Store(Kind);

#[derive(Clone, Debug)]
enum Kind {
    /// Called without dynamic dispatch, and never down.
    Local(Arc<KeyedLimiter<ClientKey>>),
    Other(Fallback),
}

impl Store {
    /// A store on a back end of your own. Its clones share one local fallback.
    pub fn new(backend: impl Backend) -> Self {
        Self::with_standby(Arc::new(backend), Standby::default())
    }

    /// Chooses what happens while the back end gives no decision. A local limiter always gives one.
    ///
    /// Without this, a store that a [`Charge`](crate::http::Charge) names follows the gate's own
    /// store, and that one takes [`WhenDown::Local`].
    #[must_use]
    pub fn when_down(mut self, when_down: WhenDown) -> Self {
        if let Kind::Other(fallback) = &mut self.0 {
            fallback.when_down = Some(when_down);
        }
        self
    }

    /// For a back end that keeps its own `standby`, so that all stores made of it share one.
    pub(crate) fn with_standby(backend: Arc<dyn Backend>, standby: Standby) -> Self {
        Self(Kind::Other(Fallback::new(backend, standby)))
    }

    /// The choice that other stores follow, if this is the gate's own.
    pub(crate) fn usual_when_down(&self) -> WhenDown {
        let chosen = self.fallback().and_then(|fallback| fallback.when_down);
        chosen.unwrap_or_default()
    }

    /// Whether both are handles on one limiter.
    pub(crate) fn is(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kind::Local(a), Kind::Local(b)) => Arc::ptr_eq(a, b),
            (Kind::Other(a), Kind::Other(b)) => a.is(b),
            _ => false,
        }
    }

    pub(super) fn fallback(&self) -> Option<&Fallback> {
        match &self.0 {
            Kind::Local(_) => None,
            Kind::Other(fallback) => Some(fallback),
        }
    }

    /// Fills in an open `answer`, or leaves it open if that would take time.
    #[inline(always)]
    pub(crate) fn decide_now(&self, ask: &Ask<'_>, answer: &mut Answer) {
        match &self.0 {
            Kind::Local(limiter) => local::decide_now(limiter, ask, answer),
            Kind::Other(fallback) => {
                if let Some(given) = fallback.backend().decide_now(*ask) {
                    *answer = given;
                }
            }
        }
    }

    /// Whether a request that comes now should ask the back end.
    pub(super) fn advice(&self) -> Advice {
        self.fallback()
            .map_or(Advice::Ask, |it| it.health().advice(Instant::now()))
    }

    pub(crate) async fn decide(&self, ask: Ask<'_>, usual: WhenDown) -> Answer {
        self.decide_as(self.advice(), ask, usual).await
    }

    pub(super) async fn decide_as(&self, advice: Advice, ask: Ask<'_>, usual: WhenDown) -> Answer {
        match &self.0 {
            Kind::Local(limiter) => {
                (Backend::decide(&**limiter, ask).await).unwrap_or_else(|failure| invalid(&failure))
            }
            Kind::Other(fallback) => fallback.decide(advice, ask, usual).await,
        }
    }

    /// Makes the grant that `answer` gave to `ask` cost `cost` after all.
    pub(crate) fn settle(&self, ask: Ask<'_>, answer: Answer, cost: u64) -> Result<(), Failure> {
        if answer.state != Status::Granted || cost == ask.cost {
            return Ok(());
        }
        let source: &dyn Backend = match &self.0 {
            Kind::Local(limiter) => &**limiter,
            Kind::Other(fallback) => fallback.source_of(&answer),
        };
        source.settle(ask.with_cost(cost), Receipt::new(ask.cost, answer.standing))
    }

    /// The back end, if it is a `B`.
    #[cfg(all(feature = "provider", feature = "redis"))]
    pub(crate) fn backend<B: Backend>(&self) -> Option<&B> {
        (self.fallback()?.backend() as &dyn std::any::Any).downcast_ref()
    }

    /// Asks for one of the `max` permits of `key`. `None` if this store keeps no permits.
    pub(crate) fn try_acquire_permit(
        &self,
        key: &ClientKey,
        max: u32,
        usual: WhenDown,
    ) -> Option<impl Future<Output = PermitAnswer> + Send + use<>> {
        let fallback = self.fallback()?;
        let asking = fallback.backend().try_acquire_permit(key, max)?;
        Some(fallback.clone().await_permit(asking, usual))
    }
}

impl From<Arc<KeyedLimiter<ClientKey>>> for Store {
    fn from(limiter: Arc<KeyedLimiter<ClientKey>>) -> Self {
        Self(Kind::Local(limiter))
    }
}

impl From<KeyedLimiter<ClientKey>> for Store {
    fn from(limiter: KeyedLimiter<ClientKey>) -> Self {
        Arc::new(limiter).into()
    }
}

/// A limiter on which a gate can be built, by [`Gate::with_limiter`](crate::http::Gate::with_limiter).
pub trait IntoStore {
    /// What [`Gate::limiter`](crate::http::Gate::limiter) gives back.
    type Handle: Clone + Into<Store>;

    /// Makes the handle.
    fn into_handle(self) -> Self::Handle;
}

impl IntoStore for KeyedLimiter<ClientKey> {
    type Handle = Arc<Self>;

    fn into_handle(self) -> Arc<Self> {
        Arc::new(self)
    }
}

impl<H: Clone + Into<Store>> IntoStore for H {
    type Handle = Self;

    fn into_handle(self) -> Self {
        self
    }
}
