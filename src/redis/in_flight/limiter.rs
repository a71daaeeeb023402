//! The limiter of permits that a fleet shares.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use tokio::task::coop::consume_budget;

use super::holder::{Holder, RedisPermit};
use crate::model::error::Error;
use crate::redis::key::RedisKey;
use crate::redis::limiter::RedisLimiter;
use crate::sync::Arc;
use crate::{AtCapacity, Quota};

/// Limits the requests, connections or jobs that each key has in flight, across every process that
/// uses the same Redis and the same prefix. Clones are handles on one limiter.
///
/// A permit takes one round trip to get, and nobody waits while it is given back. A thread renews
/// it for as long as it lives. The permits of a process that is killed come back within 20 s: see
/// [`permit_expiry`](crate::RedisLimiterBuilder::permit_expiry).
///
/// If Redis loses its data, or a holder cannot reach it for half of that time, the holder's places
/// can be given to others as well. Its permits count again from their next renewal.
///
/// ```no_run
/// use penstock::{PermitRefusal, RedisInFlightLimiter};
///
/// # async fn run() -> Result<(), penstock::Error> {
/// let exports = RedisInFlightLimiter::new("redis://127.0.0.1", "limit:exports", 2)?;
/// match exports.try_acquire("alice").await {
///     Ok(_permit) => println!("exporting"),
///     Err(PermitRefusal::AtCapacity) => println!("two exports are running already"),
///     Err(PermitRefusal::Failed(error)) => println!("no decision: {error}"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisInFlightLimiter {
    holder: Arc<Holder>,
    max: u32,
}

/// Why a [`RedisInFlightLimiter`] gave no permit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PermitRefusal {
    /// The key has all the permits that it may.
    AtCapacity,
    /// No decision was had. Whether to go ahead is for the caller to choose.
    Failed(Error),
}

// No user's code runs while the limiter's own state is half changed.
impl UnwindSafe for RedisInFlightLimiter {}
impl RefUnwindSafe for RedisInFlightLimiter {}

impl RedisInFlightLimiter {
    /// A limiter that allows each key `max` permits at once, which is at least 1, on the server,
    /// cluster or proxy at `url`. It connects at the first call.
    ///
    /// `prefix` names the limit. A [`RedisLimiter`] may have the same one.
    pub fn new(url: &str, prefix: &str, max: u32) -> Result<Self, Error> {
        Self::beside(&RedisLimiter::new(url, prefix, Quota::unlimited())?, max)
    }

    /// A limiter with the connection, the prefix and the settings of `limiter`. It counts the same
    /// permits as an HTTP gate on `limiter` does.
    pub fn beside(limiter: &RedisLimiter, max: u32) -> Result<Self, Error> {
        if max == 0 {
            let valid = format!("1 to {}", u32::MAX);
            return Err(Error::out_of_range("the limit in flight", 0, valid));
        }
        let holder = limiter.permits.clone();
        Ok(Self { holder, max })
    }

    /// The permits that each key may have at once.
    pub fn max(&self) -> u32 {
        self.max
    }

    /// A permit for `key`, unless it has all that it may.
    ///
    /// # Cancel safety
    /// If the future is dropped or times out, a permit that Redis gives all the same goes back.
    pub async fn try_acquire<F>(
        &self,
        key: impl RedisKey<F>,
    ) -> Result<RedisPermit, PermitRefusal> {
        self.try_acquire_with(key, self.max).await
    }

    /// Like [`try_acquire`](Self::try_acquire), under a limit that comes with the call, such as that
    /// of a customer's plan. Permits that are out count against it, whatever limit they had.
    pub async fn try_acquire_with<F>(
        &self,
        key: impl RedisKey<F>,
        max: u32,
    ) -> Result<RedisPermit, PermitRefusal> {
        consume_budget().await;
        let permit = self.holder.clone().take(&key.key_bytes(), max).await?;
        permit.ok_or(PermitRefusal::AtCapacity)
    }

    /// The permits that `key` has out, on all servers.
    pub async fn in_flight<F>(&self, key: impl RedisKey<F>) -> Result<u32, Error> {
        consume_budget().await;
        self.holder.clone().count(&key.key_bytes()).await
    }

    /// Waits until Redis has back every permit that was dropped, as [`RedisLimiter::flush`] waits
    /// for settlements. A runtime that ends does so too.
    pub async fn flush(&self) -> Result<(), Error> {
        self.holder.batcher.backlog.flush().await
    }
}

impl fmt::Debug for RedisInFlightLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisInFlightLimiter")
            .field("prefix", &self.holder.batcher.exchange.names.prefix())
            .field("max", &self.max)
            .finish_non_exhaustive()
    }
}

impl From<Error> for PermitRefusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for PermitRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtCapacity => AtCapacity.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for PermitRefusal {}
