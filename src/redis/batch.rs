//! Gathers concurrent calls into runs of the script.
//!
//! A call that finds nothing under way is sent by its own caller. The others join a *lane*, whose
//! task sends all that has gathered each time its last batch is answered; a batch that fills up
//! leaves at once. No call waits for a timer. One server has one lane. A cluster has one for each
//! busy key, since a script's keys must share a slot; so a slow node delays only its own keys.

use std::mem::take;
use std::time::Duration;

use ahash::AHashMap;
use redis::{RedisError, ServerErrorKind};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::link::Link;
use super::script::{self, Answer, By, MAX_BATCH, Op, Request};
use crate::model::error::{Error, ErrorKind};
use crate::sync::{Arc, Mutex};

type Lane = Box<[u8]>;

pub(super) struct Batcher {
    link: Link,
    timeout: Duration,
    max_pending: usize,
    traffic: Mutex<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// A lane is here for as long as its task runs.
    lanes: AHashMap<Lane, Vec<Call>>,
    /// The calls in lanes or in flight.
    pending: usize,
    /// Whether the server has refused keys of different slots in one script.
    clustered: bool,
}

struct Call {
    request: Request,
    /// `None` if nobody waits for it.
    caller: Option<oneshot::Sender<Result<Reply, Error>>>,
}

pub(super) struct Reply {
    pub(super) answer: Answer,
    /// For a booking that is not due yet.
    pub(super) place: Option<Place>,
}

/// A booked place in line. Dropping it gives it back.
pub(super) struct Place(Option<(Arc<Batcher>, Request, Handle)>);

impl Place {
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some((batcher, request, runtime)) = self.0.take() {
            let caller = None;
            let give_back = move || batcher.enqueue(Call { request, caller });
            // At once if it can be, so that it is ahead of this caller's next call.
            match Handle::try_current() {
                Ok(_) => give_back(),
                Err(_) => drop(runtime.spawn(async { give_back() })),
            }
        }
    }
}

/// Counts calls as pending until it is dropped.
struct InFlight(Arc<Batcher>, usize);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.traffic.lock().pending -= self.1;
    }
}

/// A task's hold on its lane. If its runtime shuts down, the lane's calls fail and it is free again.
struct Tenancy(Arc<Batcher>, Option<Lane>);

impl Tenancy {
    fn next_batch(&mut self) -> Option<Vec<Call>> {
        let mut traffic = self.0.traffic.lock();
        let calls = take(traffic.lanes.get_mut(self.1.as_ref()?)?);
        if calls.is_empty() {
            traffic.lanes.remove(&self.1.take()?);
            return None;
        }
        Some(calls)
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        if let Some(lane) = &self.1 {
            let calls = self.0.traffic.lock().lanes.remove(lane).unwrap_or_default();
            drop(InFlight(self.0.clone(), calls.len()));
        }
    }
}

enum Failure {
    CrossSlot,
    Other(Error),
}

impl Batcher {
    pub(super) fn new(link: Link, timeout: Duration, max_pending: usize) -> Self {
        Self {
            link,
            timeout,
            max_pending,
            traffic: Mutex::default(),
        }
    }

    pub(super) async fn call(self: &Arc<Self>, request: Request) -> Result<Reply, Error> {
        // A booking needs a task, which can give it back if the caller has gone.
        if !matches!(request.op, Op::Book(..))
            && let Some(_alone) = self.alone()
        {
            // Boxed, to keep every other call's future small.
            let answer = match Box::pin(self.exchange(&[request])).await {
                Ok(mut answers) => answers.swap_remove(0)?,
                Err(failure) => return Err(failure.into()),
            };
            let place = None;
            return Ok(Reply { answer, place });
        }
        let (caller, reply) = oneshot::channel();
        let caller = Some(caller);
        self.enqueue(Call { request, caller });
        match timeout(self.timeout, reply).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(_)) => {
                let message = "the runtime that was sending this call to Redis shut down";
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            Err(_) => Err(self.late()),
        }
    }

    fn alone(self: &Arc<Self>) -> Option<InFlight> {
        let mut traffic = self.traffic.lock();
        (traffic.pending == 0).then(|| {
            traffic.pending = 1;
            InFlight(self.clone(), 1)
        })
    }

    fn enqueue(self: &Arc<Self>, call: Call) {
        let mut traffic = self.traffic.lock();
        // Places are always given back: there are no more of those than there were waiters.
        if traffic.pending >= self.max_pending && call.caller.is_some() {
            drop(traffic);
            let message = format!("{} calls to Redis are pending already", self.max_pending);
            return call.fail(Error::new(ErrorKind::Overloaded, message));
        }
        traffic.pending += 1;
        let lane = if traffic.clustered {
            &*call.request.key
        } else {
            &[]
        };
        // Tasks are spawned outside the lock, since a runtime that is shutting down drops them.
        if let Some(calls) = traffic.lanes.get_mut(lane) {
            calls.push(call);
            if calls.len() == MAX_BATCH {
                let calls = std::mem::replace(calls, Vec::with_capacity(MAX_BATCH));
                drop(traffic);
                tokio::spawn(Self::send(InFlight(self.clone(), MAX_BATCH), calls));
            }
        } else {
            let lane = Lane::from(lane);
            traffic.lanes.insert(lane.clone(), vec![call]);
            drop(traffic);
            let mut tenancy = Tenancy(self.clone(), Some(lane));
            tokio::spawn(async move {
                while let Some(calls) = tenancy.next_batch() {
                    Self::send(InFlight(tenancy.0.clone(), calls.len()), calls).await;
                }
            });
        }
    }

    async fn send(in_flight: InFlight, mut calls: Vec<Call>) {
        calls.retain(|call| !call.caller.as_ref().is_some_and(|c| c.is_closed()));
        if calls.is_empty() {
            return;
        }
        // Stable, so that each key's calls keep their order.
        calls.sort_by(|a, b| a.request.key.cmp(&b.request.key));
        let (requests, callers): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|c| (c.request, c.caller)).unzip();
        let batcher = in_flight.0.clone();
        let result = batcher.exchange(&requests).await;
        drop(in_flight);

        let calls = requests.into_iter().zip(callers);
        let calls = calls.map(|(request, caller)| Call { request, caller });
        match result {
            Ok(answers) => calls.zip(answers).for_each(|(c, a)| c.answer(&batcher, a)),
            Err(Failure::CrossSlot) => {
                batcher.traffic.lock().clustered = true;
                calls.for_each(|call| batcher.enqueue(call));
            }
            Err(Failure::Other(error)) => calls.for_each(|call| call.fail(error.clone())),
        }
    }

    async fn exchange(&self, requests: &[Request]) -> Result<Vec<Result<Answer, Error>>, Failure> {
        let is = |error: &RedisError, kind: ServerErrorKind| error.kind() == kind.into();
        let sending = async {
            match self.link.send(&script::command(requests, By::Hash)).await {
                // Nothing ran. The text goes to the one node that lacks it.
                Err(error) if is(&error, ServerErrorKind::NoScript) => {
                    self.link.send(&script::command(requests, By::Text)).await
                }
                result => result,
            }
        };
        let several_keys = || requests.iter().any(|r| r.key != requests[0].key);
        match timeout(self.timeout, sending).await {
            Ok(Ok(reply)) => script::answers(requests, &reply).ok_or_else(|| {
                let message = "Redis gave a reply that is not the script's";
                Failure::Other(Error::new(ErrorKind::Unavailable, message))
            }),
            Ok(Err(error)) if is(&error, ServerErrorKind::CrossSlot) && several_keys() => {
                Err(Failure::CrossSlot)
            }
            Ok(Err(error)) => {
                let kind = match error.is_timeout() {
                    true => ErrorKind::Timeout,
                    false => ErrorKind::Unavailable,
                };
                let message = format!("the call to Redis failed: {error}");
                Err(Failure::Other(Error::new(kind, message)))
            }
            Err(_) => {
                // A server that has vanished closes nothing, and a failover goes unannounced.
                self.link.redial();
                Err(Failure::Other(self.late()))
            }
        }
    }

    fn late(&self) -> Error {
        let message = format!("Redis did not answer within {:?}", self.timeout);
        Error::new(ErrorKind::Timeout, message)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Other(error) => error,
            Failure::CrossSlot => unreachable!("one key is in one slot"),
        }
    }
}

impl Call {
    fn fail(self, error: Error) {
        if let Some(caller) = self.caller {
            let _ = caller.send(Err(error));
        }
    }

    fn answer(self, batcher: &Arc<Batcher>, answer: Result<Answer, Error>) {
        let Self { request, caller } = self;
        let reply = answer.map(|answer| {
            let place = match request.op {
                Op::Book(cost, _) if answer.is_booking() => {
                    let op = Op::Cancel(cost, answer.detail);
                    let cancel = Request { op, ..request };
                    Some(Place(Some((batcher.clone(), cancel, Handle::current()))))
                }
                _ => None,
            };
            Reply { answer, place }
        });
        if let Some(caller) = caller {
            let _ = caller.send(reply);
        }
    }
}
