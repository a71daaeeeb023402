//! The connection to Redis, made when first needed and replaced when it fails.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{Cmd, RedisError, RedisFuture, RedisResult, ServerErrorKind, Value};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::sync::Arc;

/// The least time from one attempt to connect to the next.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Any of the `redis` crate's async connections.
pub(super) trait Connection: Send + Sync {
    fn send<'a>(&self, command: &'a Cmd) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn send<'a>(&self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let mut connection = self.clone();
        Box::pin(async move {
            connection
                .req_packed_command(command)
                .await?
                .extract_error()
        })
    }
}

/// The result of `sending`, or an error if the connection was closed already and so took nothing.
/// That shows as a failure without any waiting.
pub(super) async fn unless_closed(
    mut sending: RedisFuture<'_, Value>,
) -> RedisResult<RedisResult<Value>> {
    match poll_fn(|context| Poll::Ready(sending.as_mut().poll(context))).await {
        Poll::Ready(Err(error)) if error.is_connection_dropped() => Err(error),
        Poll::Ready(result) => Ok(result),
        Poll::Pending => Ok(sending.await),
    }
}

pub(super) type Dial = Box<dyn Fn() -> RedisFuture<'static, Arc<dyn Connection>> + Send + Sync>;

pub(super) struct Link {
    dial: Dial,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<dyn Connection>>,
    dialling: bool,
    /// When the last attempt ended, and its error if it failed.
    dialled: Option<Instant>,
    failure: Option<RedisError>,
}

/// Marks the end of an attempt, even if its task panics or its runtime shuts down.
struct Attempt(watch::Sender<State>);

impl Drop for Attempt {
    fn drop(&mut self) {
        self.0.send_modify(|state| {
            (state.dialling, state.dialled) = (false, Some(Instant::now()));
        });
    }
}

impl Link {
    pub(super) fn new(dial: Dial) -> Self {
        let state = watch::Sender::default();
        Self { dial, state }
    }

    /// Sends a command, and never sends it again if it may have reached the server.
    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        let connection = self.connection().await?;
        let result = match unless_closed(connection.send(command)).await {
            Ok(result) => result,
            Err(_) => {
                self.discard(&connection);
                self.connection().await?.send(command).await
            }
        };
        let demoted = Some(ServerErrorKind::ReadOnly.into());
        if let Err(error) = &result
            && (error.is_io_error()
                || error.is_unrecoverable_error()
                || Some(error.kind()) == demoted)
        {
            self.redial();
        }
        result
    }

    async fn connection(&self) -> RedisResult<Arc<dyn Connection>> {
        if let Some(connection) = &self.state.borrow().connection {
            return Ok(connection.clone());
        }
        self.redial();
        let _ = self.state.subscribe().wait_for(|s| !s.dialling).await;
        let state = self.state.borrow();
        let lost = || std::io::Error::from(std::io::ErrorKind::NotConnected).into();
        let failure = || state.failure.clone().unwrap_or_else(lost);
        state.connection.clone().ok_or_else(failure)
    }

    fn discard(&self, dead: &Arc<dyn Connection>) {
        self.state.send_modify(|state| {
            if state.connection.take_if(|c| Arc::ptr_eq(c, dead)).is_some() {
                state.dialled.take_if(|_| state.failure.is_none());
            }
        });
    }

    /// Starts to make a new connection. The old one serves until then: in a cluster, most of its
    /// nodes may be well.
    pub(super) fn redial(&self) {
        let due = self.state.send_if_modified(|state| {
            let rested = state.dialled.is_none_or(|at| at.elapsed() >= REDIAL_PAUSE);
            rested && !std::mem::replace(&mut state.dialling, true)
        });
        if due {
            let attempt = Attempt(self.state.clone());
            let dialling = timeout(DIAL_TIMEOUT, (self.dial)());
            tokio::spawn(async move {
                let result = dialling.await;
                let result = result.unwrap_or_else(|late| Err(std::io::Error::from(late).into()));
                attempt.0.send_modify(|state| match result {
                    Ok(connection) => (state.connection, state.failure) = (Some(connection), None),
                    Err(error) => state.failure = Some(error),
                });
                drop(attempt);
            });
        }
    }
}
