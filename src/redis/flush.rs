//! Making sure that Redis has all that a limiter owes it.

use super::limiter::RedisLimiter;
use crate::model::error::Error;

impl RedisLimiter {
    /// Waits until Redis has every settlement and refund that was made so far, and has back all
    /// [leased](crate::RedisLimiterBuilder::leased) tokens. Await it last in a graceful shutdown.
    ///
    /// A runtime that ends waits for the same, but cannot read replies any more. So only this also
    /// gives back the grants of calls that timed out, and only this works before an exit that drops
    /// nothing, such as [`std::process::exit`], or on a
    /// [`connection`](crate::RedisLimiterBuilder::connection) of yours.
    ///
    /// It fails with [`Timeout`](crate::ErrorKind::Timeout) after 10 s; the work goes on, so you can
    /// call it again. It also fails, once, if something may have been lost since the last flush.
    ///
    /// ```no_run
    /// # async fn run(limiter: penstock::RedisLimiter) -> Result<(), penstock::Error> {
    /// // The server has stopped, and its last request has ended.
    /// limiter.flush().await?;
    /// # Ok(()) }
    /// ```
    pub async fn flush(&self) -> Result<(), Error> {
        let batcher = &self.client.batcher;
        for request in self.leases.iter().flat_map(|leases| leases.end_all()) {
            batcher.deliver(request);
        }
        let flushed = batcher.backlog.flush().await;
        self.client.denials.forget_all();
        flushed
    }

    /// The same as [`flush`](Self::flush).
    pub async fn return_leases(&self) -> Result<(), Error> {
        self.flush().await
    }
}
