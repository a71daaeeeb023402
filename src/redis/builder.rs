//! Settings, and the ways to connect.

use std::time::Duration;

use redis::RedisResult;
use redis::aio::ConnectionLike;

use super::batch::Batcher;
use super::client::Client;
use super::denials::{Denials, MAX_MEMORY};
use super::exchange::Exchange;
use super::in_flight::Holder;
use super::lease::Leases;
use super::limiter::RedisLimiter;
use super::names::Names;
use super::net::Endpoint;
use super::plan::Plan;
use super::plans::Plans;
use crate::clock::Clock;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::sync::Arc;

const MAX_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Settings for a [`RedisLimiter`]. Finish with [`url`](Self::url), [`connector`](Self::connector),
/// [`connection`](Self::connection) or [`connection_of`](Self::connection_of).
#[derive(Clone, Debug)]
#[must_use]
pub struct RedisLimiterBuilder {
    prefix: String,
    quota: Quota,
    timeout: Duration,
    max_pending: usize,
    denial_memory: Duration,
    leased: bool,
    lease_clock: Option<Clock>,
    hash_tags: bool,
    permit_expiry: Duration,
}

impl RedisLimiter {
    /// A limiter on the server, cluster or proxy at `url`. It connects at the first call.
    ///
    /// `prefix` names the limit, and starts each of its Redis keys. Give each limit its own.
    pub fn new(url: &str, prefix: &str, quota: Quota) -> Result<Self, Error> {
        Self::builder(prefix, quota).url(url)
    }

    /// Starts to build a limiter with other settings, or on a connection of yours.
    pub fn builder(prefix: &str, quota: Quota) -> RedisLimiterBuilder {
        RedisLimiterBuilder {
            prefix: prefix.to_owned(),
            quota,
            timeout: Duration::from_millis(500),
            max_pending: 65_536,
            denial_memory: MAX_MEMORY,
            leased: false,
            lease_clock: None,
            hash_tags: false,
            permit_expiry: Duration::from_secs(20),
        }
    }
}

impl RedisLimiterBuilder {
    /// Sets how long a call may take, connecting included: 1 ms to 1 h, and 500 ms by default.
    /// Time spent waiting for tokens does not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how many calls on one runtime may await Redis at once: at least 1, and 65,536 by default.
    /// Further calls fail at once with [`ErrorKind::Overloaded`](crate::ErrorKind::Overloaded).
    pub fn max_pending(mut self, calls: usize) -> Self {
        self.max_pending = calls;
        self
    }

    /// Sets the longest that a denial is repeated without asking Redis: at most 1 s, the default.
    /// With zero, every call asks.
    ///
    /// A denial is repeated for the same cost or more, with the first one's `remaining`. For a larger
    /// cost, its `retry_after` is exact under a lone token bucket, and otherwise a lower bound.
    /// Remembered denials take at most about 16 MiB; past that, calls go to Redis.
    pub fn remember_denials(mut self, longest: Duration) -> Self {
        self.denial_memory = longest;
        self
    }

    /// Decides the keys that are busy on this server in memory, on tokens that it draws from Redis
    /// ahead of time. Quiet keys, logs and quotas with a burst under 64 still go call by call.
    ///
    /// Every token is paid for before it is granted, so the fleet's total never passes the quota's
    /// bound. A short interval can pass it by the tokens held: at most an eighth of the burst on
    /// each server, for under a second. A block or a reset from another server takes up to a second
    /// to show.
    ///
    /// When the fleet asks for more than the quota, a server that has run out denies by itself, with
    /// a `retry_after` of a few of the intervals at which it draws. That applies to token buckets and
    /// sliding counters that gain 20 tokens a second or more, and have no `block`. `docs/redis.md` has the rest.
    pub fn leased(mut self) -> Self {
        self.leased = true;
        self
    }

    /// Sets the clock on which [leased](Self::leased) tokens expire, for tests and simulations.
    /// Buckets always follow the clock of Redis.
    pub fn lease_clock(mut self, clock: impl Into<Clock>) -> Self {
        self.lease_clock = Some(clock.into());
        self
    }

    /// Ends each key's name in a hash tag made from the key, such as `{3fa9}`.
    ///
    /// A service that picks a key's shard by what its last braces hold, even if that is nothing,
    /// would otherwise put all keys on one shard. Redis Cloud's standard hashing policy is one. The
    /// names change, so all servers of a limit must agree on this, and its buckets start full.
    pub fn hash_tags(mut self) -> Self {
        self.hash_tags = true;
        self
    }

    /// Sets how soon the [permits](crate::RedisInFlightLimiter) of a process that was killed come
    /// back: 100 ms to 1 h, and 20 s by default. A live process renews its own four times in that
    /// time, so they outlast an outage of half of it.
    pub fn permit_expiry(mut self, expiry: Duration) -> Self {
        self.permit_expiry = expiry;
        self
    }

    /// Builds the limiter on a server, on the cluster that the server is part of, or on a proxy.
    ///
    /// It connects at the first call, and again whenever the connection fails. Limiters that are
    /// built on the same URL share their connection. For `rediss://`, turn on the feature
    /// `redis-tls`.
    ///
    /// A call is sent again only if it did not run. The `redis` crate shows a connection that was
    /// closed already only by failing without any wait. So a call can count twice if its thread is
    /// suspended just after sending, until the script has run and the connection has broken.
    pub fn url(self, url: &str) -> Result<RedisLimiter, Error> {
        self.build(Endpoint::at(url)?)
    }

    /// Builds the limiter on a connection of yours. It recovers from failures only if the
    /// connection does, as a `ConnectionManager` or a `ClusterConnection` does, and works only
    /// while the runtime on which you made the connection runs. That runtime does not wait for
    /// settlements when it ends, so await [`flush`](RedisLimiter::flush) first.
    ///
    /// A `ClusterConnection` sends a call again if a node's connection breaks, so a cost can be
    /// taken twice and a refund given twice. A cluster reached by [`url`](Self::url) does not.
    pub fn connection<C>(self, connection: C) -> Result<RedisLimiter, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        self.build(Endpoint::on(connection))
    }

    /// Builds the limiter on connections that `connect` makes: one at each runtime's first call, and
    /// another after a broken connection, a time-out or a `READONLY` reply. This can follow Sentinel.
    ///
    /// Settlements go from a thread of the limiter's, which calls `connect` too. Turn the
    /// connection's own response time-out off: a grant whose reply is cut off cannot be given back.
    pub fn connector<C, F>(
        self,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<RedisLimiter, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        self.build(Endpoint::through(connect))
    }

    /// Builds the limiter on the connection of another, however that one connects. The HTTP gate
    /// can then charge both in one round trip.
    pub fn connection_of(self, other: &RedisLimiter) -> Result<RedisLimiter, Error> {
        self.build(other.client.batcher.endpoint.clone())
    }

    fn build(self, endpoint: Arc<Endpoint>) -> Result<RedisLimiter, Error> {
        let names = Names::new(&self.prefix, self.hash_tags)?;
        if !(Duration::from_millis(1)..=MAX_TIMEOUT).contains(&self.timeout) {
            let timeout = format!("{:?}", self.timeout);
            return Err(Error::out_of_range("the timeout", timeout, "1ms to 1h"));
        }
        if self.max_pending == 0 {
            let valid = format!("1 to {}", usize::MAX);
            return Err(Error::out_of_range("max_pending", 0, valid));
        }
        if self.denial_memory > MAX_MEMORY {
            let memory = format!("{:?}", self.denial_memory);
            return Err(Error::out_of_range("remember_denials", memory, "0s to 1s"));
        }
        if !(Duration::from_millis(100)..=MAX_TIMEOUT).contains(&self.permit_expiry) {
            let expiry = format!("{:?}", self.permit_expiry);
            return Err(Error::out_of_range("permit_expiry", expiry, "100ms to 1h"));
        }
        let permit_names = Names::new(&format!("{}:in-flight", self.prefix), self.hash_tags)?;
        let exchange = Exchange {
            names,
            timeout: self.timeout,
        };
        let client = Arc::new(Client {
            plans: Plans::new(Plan::new(self.quota)?),
            batcher: Arc::new(Batcher::new(endpoint, exchange, self.max_pending)?),
            turns: Default::default(),
            denials: Denials::new(self.denial_memory),
        });
        let permits = Holder::new(client.batcher.clone(), permit_names, self.permit_expiry);
        let leases = || Leases::new(client.clone(), self.lease_clock.unwrap_or_default());
        Ok(RedisLimiter {
            leases: self.leased.then(leases).transpose()?.map(Arc::new),
            client,
            permits: Arc::new(permits),
            #[cfg(feature = "http")]
            unblocked: Default::default(),
            #[cfg(feature = "http")]
            standby: Default::default(),
        })
    }
}
