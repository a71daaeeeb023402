//! What a limiter still owes Redis, though no caller waits for it.
//!
//! A *delivery* is a call that must arrive, such as a settlement. It goes from the `background`
//! thread, and is tried again for as long as it has certainly not run. A *straggler* is a call on a
//! caller's runtime whose caller has timed out or gone; it may end in a delivery.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::Duration;

use ahash::AHashMap;
use tokio::runtime::{Handle, Id};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::background;
use super::exchange::TripError;
use super::net::PerRuntime;
use super::tally::{Tally, Ticket};
use crate::model::error::{Error, ErrorKind};
use crate::sync::{Arc, AtomicBool, Mutex, Relaxed};

/// How long a delivery is tried, and a late reply is waited for.
const PERSISTENCE: Duration = Duration::from_secs(600);
/// How long `flush` and a runtime that ends wait.
const GRACE: Duration = Duration::from_secs(10);
/// Past this many, a late reply is not waited for.
const MAX_STRAGGLERS: usize = 65_536;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Backlog {
    pub(super) background: Handle,
    /// Whether the connection is the user's. It ends with the user's runtime, so deliveries gain
    /// nothing from another thread, and that runtime must not wait for them.
    stays_on_runtime: bool,
    /// The runtime on which the limiter was built, if it stays on one.
    home: Option<Handle>,
    timeout: Duration,
    deliveries: Arc<Tally>,
    stragglers: Tally,
    /// The newest delivery for each key's name.
    newest: Mutex<AHashMap<Box<[u8]>, Newest>>,
    /// Whether `newest` has any. It is written under that lock, and a thread sees its own write.
    has_newest: AtomicBool,
    /// Why a delivery was given up, since the last flush.
    lost: Mutex<Option<Error>>,
    exits: PerRuntime<ExitWait>,
}

#[derive(Clone)]
struct Newest {
    /// Closed when the delivery ends.
    ended: watch::Receiver<()>,
    started: Instant,
}

/// The outcome of a delivery. If this is dropped, a failure is logged and kept for `flush`.
pub(super) type Delivery = oneshot::Receiver<Result<(), Error>>;

/// A delivery's entries in its backlog.
struct Entry {
    name: Option<Box<[u8]>>,
    running: watch::Sender<()>,
    /// Before `backlog`, whose `exits` wait for every ticket when they are dropped.
    _ticket: Ticket,
    backlog: Arc<Backlog>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(name) = &self.name else { return };
        let (mut newest, own) = (self.backlog.newest.lock(), self.running.subscribe());
        if newest
            .get(name)
            .is_some_and(|it| it.ended.same_channel(&own))
        {
            newest.remove(name);
            self.backlog.has_newest.store(!newest.is_empty(), Relaxed);
        }
    }
}

impl Backlog {
    pub(super) fn new(timeout: Duration, stays_on_runtime: bool) -> Result<Self, Error> {
        Ok(Self {
            background: background::runtime()?,
            stays_on_runtime,
            home: Handle::try_current().ok().filter(|_| stays_on_runtime),
            timeout,
            deliveries: Arc::default(),
            stragglers: Tally::default(),
            newest: Mutex::default(),
            has_newest: AtomicBool::new(false),
            lost: Mutex::default(),
            exits: PerRuntime::new(),
        })
    }

    /// The runtime for work that no caller waits for.
    fn runtime(&self) -> Handle {
        let current = Handle::try_current().ok().filter(|_| self.stays_on_runtime);
        current.unwrap_or_else(|| self.home.as_ref().unwrap_or(&self.background).clone())
    }

    /// Makes `attempt` until it succeeds or may have run. Later calls on the key called `name`
    /// wait for that, in [`catch_up`](Self::catch_up).
    pub(super) fn deliver<F>(
        self: &Arc<Self>,
        name: Option<Box<[u8]>>,
        attempt: impl Fn() -> F + Send + 'static,
    ) -> Delivery
    where
        F: Future<Output = Result<(), TripError>> + Send,
    {
        let (running, ended) = watch::channel(());
        if let Some(name) = &name {
            let (mut newest, started) = (self.newest.lock(), Instant::now());
            newest.insert(name.clone(), Newest { ended, started });
            self.has_newest.store(true, Relaxed);
        }
        let entry = Entry {
            name,
            running,
            _ticket: self.deliveries.ticket(),
            backlog: self.clone(),
        };
        let (outcome, delivery) = oneshot::channel();
        self.runtime().spawn(async move {
            let entry = entry;
            let result = timeout(PERSISTENCE, persist(attempt)).await;
            let result = result.unwrap_or_else(|_| Err(unanswered(PERSISTENCE)));
            if let Err(Err(error)) = outcome.send(result) {
                entry.backlog.lose(error);
            }
        });
        self.hold_exit();
        delivery
    }

    /// Reports a correction that Redis may never get.
    fn lose(&self, error: Error) {
        let cause = error.to_string();
        tracing::warn!(target: "penstock::redis", cause, "a settlement or a refund may be lost");
        *self.lost.lock() = Some(error);
    }

    /// Waits for the newest delivery to the key called `name`, so that a call sees what was settled
    /// before it. One that is stuck holds calls back for half the time-out, from its start.
    pub(super) fn catch_up(
        &self,
        name: &[u8],
    ) -> Option<Pin<Box<impl Future<Output = ()> + use<>>>> {
        if !self.has_newest.load(Relaxed) {
            return None;
        }
        let Newest { mut ended, started } = self.newest.lock().get(name)?.clone();
        let until = started + self.timeout / 2;
        Some(Box::pin(async move {
            _ = timeout_at(until, ended.changed()).await
        }))
    }

    /// Runs `trip`. If the future that this gives is dropped first, the trip goes on as a
    /// straggler, and `late` gets its result.
    pub(super) fn finish_anyway<F>(&self, trip: F, late: fn(F::Output)) -> FinishAnyway<'_, F>
    where
        F: Future + Send + 'static,
    {
        FinishAnyway {
            backlog: self,
            trip: Some(Box::pin(trip)),
            late,
        }
    }

    /// Waits for all that is owed now. It fails if something was given up since the last time.
    pub(super) async fn flush(&self) -> Result<(), Error> {
        let finishing = async {
            self.stragglers.finished().await;
            self.deliveries.finished().await;
        };
        timeout(GRACE, finishing)
            .await
            .map_err(|_| unanswered(GRACE))?;
        self.lost.lock().take().map_or(Ok(()), Err)
    }

    /// Has the current runtime, if there is one, wait for the deliveries when it ends.
    pub(super) fn hold_exit(&self) {
        if let Ok(runtime) = Handle::try_current()
            && !self.stays_on_runtime
        {
            self.exits.get(|| self.exit_wait(Some(runtime.id())));
        }
    }

    /// Blocks until the deliveries have ended, unless a runtime is there to wait for them.
    pub(super) fn wait_outside_runtime(&self) {
        if Handle::try_current().is_err() {
            drop(self.exit_wait(None));
        }
    }

    fn exit_wait(&self, runtime: Option<Id>) -> ExitWait {
        ExitWait {
            deliveries: self.deliveries.clone(),
            background: self.background.clone(),
            runtime,
        }
    }
}

async fn persist<F>(attempt: impl Fn() -> F) -> Result<(), Error>
where
    F: Future<Output = Result<(), TripError>>,
{
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt().await {
            Err(failed) if failed.can_retry => sleep(pause).await,
            result => return result.map_err(|failed| failed.error),
        }
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

fn unanswered(time: Duration) -> Error {
    let message = format!("Redis did not confirm a settlement or a refund within {time:?}");
    Error::new(ErrorKind::Timeout, message)
}

/// See [`Backlog::finish_anyway`].
pub(super) struct FinishAnyway<'a, F: Future + Send + 'static> {
    backlog: &'a Backlog,
    /// `None` once it has ended or panicked.
    trip: Option<Pin<Box<F>>>,
    late: fn(F::Output),
}

impl<F: Future + Send + 'static> Future for FinishAnyway<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let mut trip = self.trip.take().expect("polled after its end");
        let poll = trip.as_mut().poll(context);
        self.trip = poll.is_pending().then_some(trip);
        poll
    }
}

impl<F: Future + Send + 'static> Drop for FinishAnyway<'_, F> {
    fn drop(&mut self) {
        let (backlog, late) = (self.backlog, self.late);
        if let Some(trip) = self.trip.take()
            && backlog.stragglers.len() < MAX_STRAGGLERS
        {
            let ticket = backlog.stragglers.ticket();
            let runtime = Handle::try_current().unwrap_or_else(|_| backlog.background.clone());
            runtime.spawn(async move {
                let _ticket = ticket;
                _ = timeout(PERSISTENCE, trip).await.map(late);
            });
        }
    }
}

/// Blocks, when it is dropped, until the deliveries have ended. A runtime drops it as it shuts down.
struct ExitWait {
    deliveries: Arc<Tally>,
    background: Handle,
    runtime: Option<Id>,
}

impl Drop for ExitWait {
    fn drop(&mut self) {
        thread_local! {
            /// The runtime that last ended on this thread, and when it began to wait. Every task
            /// that it drops may start a delivery, and they all share one grace period.
            static ENDING: Cell<Option<(Id, std::time::Instant)>> = const { Cell::new(None) };
        }
        if self.deliveries.len() == 0 {
            return;
        }
        let earlier = ENDING.get().filter(|ending| Some(ending.0) == self.runtime);
        let since = earlier.map_or_else(std::time::Instant::now, |ending| ending.1);
        ENDING.set(self.runtime.map(|runtime| (runtime, since)));

        let (finishing, (done, wait)) = (self.deliveries.finished(), mpsc::channel());
        self.background.spawn(async move {
            finishing.await;
            done.send(())
        });
        if wait
            .recv_timeout(GRACE.saturating_sub(since.elapsed()))
            .is_err()
        {
            let left = self.deliveries.len();
            tracing::warn!(target: "penstock::redis", left, "Redis has not confirmed every settlement");
        }
    }
}
