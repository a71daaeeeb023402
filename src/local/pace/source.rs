//! What an adapter draws its tokens from: a limiter, or one key of one.

use std::borrow::Borrow;
use std::fmt;

use crate::clock::Timeline;
use crate::local::access::{Line, Planned};
use crate::local::account::OpenAccount;
use crate::local::keyed::{KeyedLimiter, KeyedView};
use crate::local::limiter::Limiter;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::table::Key;

/// What a paced adapter can draw on: a `&Limiter`, an `Arc<Limiter>`, or a [`PacedKey`].
#[allow(private_bounds)]
pub trait Pace: Source + Clone {}

impl<S: Source + Clone> Pace for S {}

pub(super) trait Source {
    fn bucket(&self) -> impl Planned;

    fn time(&self) -> &Timeline;

    fn limiter(&self) -> &dyn fmt::Debug;
}

impl<L: Borrow<Limiter>> Source for L {
    fn bucket(&self) -> impl Planned {
        self.borrow().view().verbs().bucket
    }

    fn time(&self) -> &Timeline {
        &self.borrow().bucket.single.time
    }

    fn limiter(&self) -> &dyn fmt::Debug {
        self.borrow() as &Limiter
    }
}

/// One key of a [`KeyedLimiter`], for a paced adapter to draw on. All the adapters on a key share
/// its bucket, as a user's connections share the user's bandwidth.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), penstock::Error> {
/// use futures_util::{StreamExt, stream};
/// use penstock::{KeyedLimiter, PacedKey, PacedStream};
///
/// let users = KeyedLimiter::<String>::new("1000/day".parse()?)?;
/// let alice = PacedKey::new(&users, "alice".to_owned());
/// assert_eq!(PacedStream::new(stream::iter(0..10), alice).count().await, 10);
/// assert_eq!(users.available("alice"), 990);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PacedKey<L, K> {
    limiter: L,
    key: K,
    plan: Option<Quota>,
}

impl<L: Borrow<KeyedLimiter<K>> + Clone, K: Key> PacedKey<L, K> {
    /// The limiter is a `&KeyedLimiter` or an `Arc<KeyedLimiter>`.
    pub fn new(limiter: L, key: K) -> Self {
        let plan = None;
        Self { limiter, key, plan }
    }

    /// Draws under `plan`, as [`KeyedLimiter::with_quota`] does. It fails if the plan is out of range.
    pub fn with_quota(self, plan: Quota) -> Result<Self, Error> {
        plan.validate()?;
        let plan = Some(plan);
        Ok(Self { plan, ..self })
    }
}

impl<L: Borrow<KeyedLimiter<K>>, K: Key> Source for PacedKey<L, K> {
    fn bucket(&self) -> impl Planned {
        let view = KeyedView::new(self.limiter.borrow(), self.plan.as_ref(), None);
        view.verbs(&self.key).bucket
    }

    fn time(&self) -> &Timeline {
        self.limiter.borrow().keys.time()
    }

    fn limiter(&self) -> &dyn fmt::Debug {
        self.limiter.borrow()
    }
}

// The key is left out, since it may be a secret.
impl<L: Borrow<KeyedLimiter<K>>, K: Key> fmt::Debug for PacedKey<L, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacedKey")
            .field("limiter", self.limiter())
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}

/// A source's line, which a wait can own.
pub(super) struct OwnedLine<S>(pub(super) S);

impl<S: Source> Line for OwnedLine<S> {
    fn time(&self) -> &Timeline {
        self.0.time()
    }

    fn with_account(&self, joins: bool, work: &mut dyn FnMut(&mut OpenAccount<'_>)) {
        self.0.bucket().with_account(joins, work);
    }
}
