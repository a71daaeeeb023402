//! A connection to Redis, made when first needed and replaced when it fails.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use redis::aio::ConnectionLike;
use redis::{Cmd, RedisError, RedisFuture, RedisResult, ServerErrorKind, Value};
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, timeout};

use crate::sync::{Arc, AtomicU64, Relaxed};

/// The least time from one attempt to connect to the next.
pub(super) const REDIAL_PAUSE: Duration = Duration::from_millis(100);
pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const PANICKED: &str = "connecting panicked, as rustls does without a crypto provider; \
                        for TLS, turn on the feature `redis-tls` of penstock";

/// A command, and the key by which a cluster routes it.
#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    pub(super) cmd: &'a Cmd,
    pub(super) key: &'a [u8],
    /// Whether it follows an `ASK` redirection.
    pub(super) asking: bool,
}

impl<'a> Command<'a> {
    pub(crate) fn new(cmd: &'a Cmd, key: &'a [u8]) -> Self {
        let asking = false;
        Self { cmd, key, asking }
    }
}

/// Any of the `redis` crate's async connections, or a cluster of them.
pub(super) trait Connection: Send + Sync {
    fn send<'a>(&'a self, command: Command<'a>) -> RedisFuture<'a, Value>;

    /// Whether it replaces its own broken parts, as a cluster does.
    fn reconnects_itself(&self) -> bool {
        false
    }

    /// Tells one that reconnects itself that a command for `key` got no answer.
    fn report_timeout(&self, _key: &[u8]) {}

    /// The connection to the node that has the slot of `key`, if this sends straight to nodes.
    fn node_of(&self, _key: &[u8]) -> Option<Arc<Link>> {
        None
    }

    /// Tells one that reconnects itself what `CLUSTER SLOTS` has answered through it, for an empty key.
    fn learn(&self, _slots: &Value) {}
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn send<'a>(&'a self, command: Command<'a>) -> RedisFuture<'a, Value> {
        let mut connection = self.clone();
        Box::pin(async move {
            if !command.asking {
                let reply = connection.req_packed_command(command.cmd).await?;
                return reply.extract_error();
            }
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(command.cmd.clone());
            let replies = both.ignore_errors().query_async(&mut connection);
            let (allowed, reply): (Value, Value) = replies.await?;
            // A refused `ASKING` shows only if the command then did not run.
            reply
                .extract_error()
                .or_else(|error| allowed.extract_error().and(Err(error)))
        })
    }
}

/// A connection, and what is known of the servers behind it.
pub(crate) struct Dialled {
    pub(super) connection: Box<dyn Connection>,
    /// Not 0 once its keys are known to lie on more than one server, or behind a proxy.
    split: AtomicU64,
    /// What `survey` found.
    pub(super) shards: OnceCell<Option<Vec<Box<[u8]>>>>,
}

impl Dialled {
    pub(super) fn new(connection: impl Connection + 'static) -> Self {
        Self {
            connection: Box::new(connection),
            split: AtomicU64::new(0),
            shards: OnceCell::new(),
        }
    }

    pub(super) fn is_split(&self) -> bool {
        self.split.load(Relaxed) != 0
    }

    pub(crate) fn set_split(&self) {
        self.split.store(1, Relaxed);
    }
}

pub(super) type Dial = Arc<dyn Fn() -> RedisFuture<'static, Dialled> + Send + Sync>;

pub(crate) struct Link {
    dial: Dial,
    state: watch::Sender<LinkStatus>,
}

#[derive(Default)]
struct LinkStatus {
    current: Option<Arc<Dialled>>,
    dialling: bool,
    /// When the last attempt ended, and its error if it failed.
    dialled: Option<Instant>,
    failure: Option<RedisError>,
}

/// Marks the end of an attempt, even if its task panics or its runtime shuts down.
struct Attempt(watch::Sender<LinkStatus>);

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

    /// Whether different keys are known not to share a script here.
    pub(crate) fn is_split(&self) -> bool {
        let state = self.state.borrow();
        state.current.as_ref().is_some_and(|it| it.is_split())
    }

    /// Sends a command, and never sends it again if it may have reached the server.
    pub(crate) async fn send(&self, command: Command<'_>) -> RedisResult<Value> {
        match self.send_on(&self.current().await?, command).await {
            Ok(result) => result,
            Err(_) => self.send_on(&self.current().await?, command).await?,
        }
    }

    /// Sends a command on one connection. The outer error says that this was closed already and so
    /// took nothing, which shows as a failure without any waiting.
    pub(crate) async fn send_on(
        &self,
        dialled: &Arc<Dialled>,
        command: Command<'_>,
    ) -> RedisResult<RedisResult<Value>> {
        let mut sending = dialled.connection.send(command);
        if dialled.connection.reconnects_itself() {
            return Ok(sending.await);
        }
        let result = match poll_fn(|context| Poll::Ready(sending.as_mut().poll(context))).await {
            Poll::Ready(Err(error)) if error.is_connection_dropped() => {
                self.discard(dialled);
                return Err(error);
            }
            Poll::Ready(result) => result,
            Poll::Pending => sending.await,
        };
        if result.as_ref().is_err_and(calls_for_another_server) {
            self.redial();
        }
        Ok(result)
    }

    pub(crate) async fn current(&self) -> RedisResult<Arc<Dialled>> {
        if let Some(dialled) = &self.state.borrow().current {
            return Ok(dialled.clone());
        }
        self.redial();
        let _ = self.state.subscribe().wait_for(|s| !s.dialling).await;
        let state = self.state.borrow();
        let lost = || std::io::Error::from(std::io::ErrorKind::NotConnected).into();
        let failure = || state.failure.clone().unwrap_or_else(lost);
        state.current.clone().ok_or_else(failure)
    }

    /// Reacts to a command for `key` that got no answer. A server that has vanished closes nothing,
    /// and a failover goes unannounced.
    pub(crate) fn report_timeout(&self, key: &[u8]) {
        let current = self.state.borrow().current.clone();
        match current.filter(|dialled| dialled.connection.reconnects_itself()) {
            Some(dialled) => dialled.connection.report_timeout(key),
            None => self.redial(),
        }
    }

    fn discard(&self, dead: &Arc<Dialled>) {
        self.state.send_modify(|state| {
            if state.current.take_if(|c| Arc::ptr_eq(c, dead)).is_some() {
                state.dialled.take_if(|_| state.failure.is_none());
            }
        });
    }

    /// Starts to make a new connection. The old one serves until then.
    fn redial(&self) {
        let due = self.state.send_if_modified(|state| {
            let rested = state.dialled.is_none_or(|at| at.elapsed() >= REDIAL_PAUSE);
            rested && !std::mem::replace(&mut state.dialling, true)
        });
        if due {
            let attempt = Attempt(self.state.clone());
            let dialling = timeout(DIAL_TIMEOUT, AssertUnwindSafe((self.dial)()).catch_unwind());
            tokio::spawn(async move {
                let result = match dialling.await {
                    Ok(Ok(result)) => result,
                    Ok(Err(_)) => Err(std::io::Error::other(PANICKED).into()),
                    Err(late) => Err(std::io::Error::from(late).into()),
                };
                attempt.0.send_modify(|state| match result {
                    Ok(dialled) => (state.current, state.failure) = (Some(dialled.into()), None),
                    Err(error) => state.failure = Some(error),
                });
                drop(attempt);
            });
        }
    }
}

/// Whether the connection is broken, or leads to a server that no longer takes writes.
pub(super) fn calls_for_another_server(error: &RedisError) -> bool {
    is_demotion(error) || error.is_io_error() || error.is_unrecoverable_error()
}

/// Whether the server has become a replica.
pub(crate) fn is_demotion(error: &RedisError) -> bool {
    // Before Redis 7, an error inside a script comes wrapped in a general one.
    let wrapped = error
        .detail()
        .is_some_and(|text| text.contains("-READONLY"));
    wrapped || error.kind() == ServerErrorKind::ReadOnly.into()
}

/// Whether the server refused a script because its keys are in different slots.
pub(crate) fn is_cross_slot(error: &RedisError) -> bool {
    // Some services put a general `ERR` in front.
    let wrapped = error
        .detail()
        .is_some_and(|text| text.starts_with("CROSSSLOT"));
    wrapped || error.kind() == ServerErrorKind::CrossSlot.into()
}
