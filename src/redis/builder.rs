//! Settings, and the ways to connect.

use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{IntoConnectionInfo, RedisResult};

use super::RedisLimiter;
use super::batch::Batcher;
use super::denials::{Denials, MAX_MEMORY};
use super::link::{Connection, Dial, Link};
use super::plan::Plan;
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Quota;
use crate::sync::Arc;

const MAX_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Settings for a [`RedisLimiter`]. Finish with [`url`](Self::url),
/// [`connection`](Self::connection) or [`connector`](Self::connector).
#[derive(Clone, Debug)]
#[must_use]
pub struct RedisLimiterBuilder {
    prefix: String,
    quota: Quota,
    timeout: Duration,
    max_pending: usize,
    denial_memory: Duration,
}

impl RedisLimiterBuilder {
    pub(super) fn new(prefix: &str, quota: Quota) -> Self {
        Self {
            prefix: prefix.to_owned(),
            quota,
            timeout: Duration::from_millis(500),
            max_pending: 65_536,
            denial_memory: MAX_MEMORY,
        }
    }

    /// Sets how long a call may take, connecting included: 1 ms to 1 h, and 500 ms by default.
    /// Time spent waiting for tokens does not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how many calls may await Redis at once: at least 1, and 65,536 by default.
    /// Further calls fail at once with [`ErrorKind::Overloaded`].
    pub fn max_pending(mut self, calls: usize) -> Self {
        self.max_pending = calls;
        self
    }

    /// Sets the longest that a denial is repeated without asking Redis: at most 1 s, the default.
    /// With zero, every call asks.
    pub fn remember_denials(mut self, longest: Duration) -> Self {
        self.denial_memory = longest;
        self
    }

    /// Builds the limiter on a server, or on the cluster that the server is part of.
    ///
    /// It connects at the first call, and again whenever the connection fails. For `rediss://`,
    /// turn on a TLS feature of the `redis` crate.
    pub fn url(self, url: &str) -> Result<RedisLimiter, Error> {
        // The message leaves the URL out, since it may hold a password.
        let server = url.trim().into_connection_info().map_err(|error| {
            let message = format!("{error}; expected redis://[USER:PASSWORD@]HOST[:PORT][/DB]");
            Error::new(ErrorKind::Syntax, message)
        })?;
        self.build(super::url::dial(server))
    }

    /// Builds the limiter on a connection of yours. It recovers from failures only if the
    /// connection does, as a `ConnectionManager` or a `ClusterConnection` does.
    ///
    /// A `ClusterConnection` sends a call again if a node's connection breaks, so a cost can be
    /// taken twice and a refund given twice. A cluster reached by [`url`](Self::url) does not.
    pub fn connection<C>(self, connection: C) -> Result<RedisLimiter, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        self.connector(move || std::future::ready(Ok(connection.clone())))
    }

    /// Builds the limiter on connections that `connect` makes: one at the first call, and another
    /// after a broken connection, a time-out or a `READONLY` reply. This can follow Sentinel.
    pub fn connector<C, F>(
        self,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<RedisLimiter, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        self.build(Box::new(move || {
            let connecting = connect();
            Box::pin(async { Ok(Arc::new(connecting.await?) as Arc<dyn Connection>) })
        }))
    }

    fn build(self, dial: Dial) -> Result<RedisLimiter, Error> {
        if self.prefix.is_empty() || self.prefix.contains(['{', '}']) {
            let message = format!(
                "the prefix is {:?}, but it must not be empty or hold a brace, \
                 which would steer keys to one cluster slot",
                self.prefix
            );
            return Err(Error::new(ErrorKind::Syntax, message));
        }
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
        Ok(RedisLimiter::assemble(
            &self.prefix,
            Plan::new(self.quota)?,
            Batcher::new(Link::new(dial), self.timeout, self.max_pending),
            Denials::new(self.denial_memory),
        ))
    }
}
