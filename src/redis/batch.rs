//! Gathers concurrent calls into runs of the script.
//!
//! A call that finds nothing under way is sent by its own caller. The others join a *lane*, whose
//! task sends all that has gathered each time its last batch is answered; a batch that fills up
//! leaves at once. No call waits for a timer. One server has one lane. A cluster or a proxy has one
//! for each busy key, since a script's keys must be on one server; so a slow node delays only its
//! own keys. Each runtime has its own lanes.

use std::collections::VecDeque;
use std::mem::take;

use ahash::AHashMap;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::exchange::Exchange;
use super::net::{Endpoint, Link, PerRuntime};
use super::request::{Answer, Op, Request};
use super::script::{Batch, MAX_BATCH};
use crate::model::error::{Error, ErrorKind};
use crate::sync::{Arc, AtomicU64, Mutex, Relaxed};

type Lane = Box<[u8]>;

pub(super) struct Batcher {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) exchange: Exchange,
    max_pending: usize,
    ports: PerRuntime<Port>,
    /// Requests that nobody waits for. Whichever runtime calls next sends them, since the one that
    /// left them may never run again.
    outbox: Mutex<Vec<Request>>,
    /// Not 0 while the outbox has any. It is written under the outbox's lock.
    has_mail: AtomicU64,
}

/// One runtime's connection and lanes.
struct Port {
    link: Arc<Link>,
    traffic: Mutex<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// A lane is here for as long as its task runs.
    lanes: AHashMap<Lane, VecDeque<Call>>,
    /// The calls in lanes or in flight.
    pending: usize,
    /// Whether keys could not share a script, when a batch was last sent.
    is_split: bool,
}

impl Traffic {
    fn next_batch(&mut self, lane: &[u8]) -> Vec<Call> {
        let oldest =
            |calls: &mut VecDeque<Call>| calls.drain(..calls.len().min(MAX_BATCH)).collect();
        self.lanes.get_mut(lane).map(oldest).unwrap_or_default()
    }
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
pub(super) struct Place(Option<Box<(Arc<Batcher>, Request, Handle)>>);

impl Place {
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some((batcher, cancel, booked_on)) = self.0.take().map(|place| *place) {
            batcher.post(cancel, Some(booked_on));
        }
    }
}

/// Counts calls as pending until it is dropped.
struct InFlight(Arc<Port>, usize);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.traffic.lock().pending -= self.1;
    }
}

/// A task's hold on its lane. If its runtime shuts down, the lane's calls fail and it is free again.
struct LaneGuard(Arc<Port>, Option<Lane>);

impl LaneGuard {
    fn next_batch(&mut self) -> Option<Vec<Call>> {
        let mut traffic = self.0.traffic.lock();
        let calls = traffic.next_batch(self.1.as_ref()?);
        if calls.is_empty() {
            traffic.lanes.remove(&self.1.take()?);
            return None;
        }
        Some(calls)
    }
}

impl Drop for LaneGuard {
    fn drop(&mut self) {
        if let Some(lane) = &self.1 {
            let calls = self.0.traffic.lock().lanes.remove(lane).unwrap_or_default();
            drop(InFlight(self.0.clone(), calls.len()));
        }
    }
}

impl Batcher {
    pub(super) fn new(endpoint: Arc<Endpoint>, exchange: Exchange, max_pending: usize) -> Self {
        Self {
            endpoint,
            exchange,
            max_pending,
            ports: PerRuntime::new(),
            outbox: Mutex::default(),
            has_mail: AtomicU64::new(0),
        }
    }

    pub(super) async fn call(self: &Arc<Self>, request: Request) -> Result<Reply, Error> {
        let port = self.port();
        // A booking needs a task, which can give it back if the caller has gone.
        if request.op.booked_cost().is_none()
            && let Some(_alone) = port.admit(1)
        {
            let (requests, all_or_nothing) = (&[request], false);
            let batch = Batch {
                requests,
                all_or_nothing,
            };
            // Boxed, to keep every other call's future small.
            let answers = Box::pin(self.exchange.run(&port.link, batch)).await?;
            let answer = answers.and_then(|mut answers| answers.pop());
            let answer = answer.expect("one key always has a script to itself");
            return Ok(Reply {
                answer,
                place: None,
            });
        }
        let (caller, reply) = oneshot::channel();
        let caller = Some(caller);
        self.enqueue(&port, Call { request, caller });
        match timeout(self.exchange.timeout, reply).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(_)) => {
                let message = "the runtime that was sending this call to Redis shut down";
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            Err(_) => Err(self.exchange.late()),
        }
    }

    /// Decides `requests` all or nothing, in a script of their own. `None` if they may not share one.
    pub(super) async fn call_together(
        self: &Arc<Self>,
        requests: &[Request],
    ) -> Result<Option<Vec<Answer>>, Error> {
        let (port, all_or_nothing) = (self.port(), true);
        let _pending = port
            .admit(self.max_pending)
            .ok_or_else(|| self.overloaded())?;
        self.exchange
            .run(
                &port.link,
                Batch {
                    requests,
                    all_or_nothing,
                },
            )
            .await
    }

    /// Has a request sent that nobody waits for, ahead of this caller's next call. Outside any
    /// runtime, `otherwise` is the one to send it from.
    pub(super) fn post(self: &Arc<Self>, request: Request, otherwise: Option<Handle>) {
        let mut outbox = self.outbox.lock();
        outbox.push(request);
        self.has_mail.store(1, Relaxed);
        drop(outbox);
        if let Some(runtime) = Handle::try_current().ok().or(otherwise) {
            let batcher = self.clone();
            runtime.spawn(async move { drop(batcher.port()) });
        }
    }

    /// The current runtime's port, with whatever was in the outbox put in its lanes.
    fn port(self: &Arc<Self>) -> Arc<Port> {
        let port = self.ports.get(|| Port {
            link: self.endpoint.link(),
            traffic: Mutex::default(),
        });
        if self.has_mail.load(Relaxed) != 0 {
            // Held throughout, so that no later call gets ahead of these.
            let mut outbox = self.outbox.lock();
            for request in take(&mut *outbox) {
                self.enqueue(
                    &port,
                    Call {
                        request,
                        caller: None,
                    },
                );
            }
            self.has_mail.store(0, Relaxed);
        }
        port
    }

    /// How many calls a long job makes at once, which leaves room for decisions.
    pub(super) fn background_calls(&self) -> usize {
        (self.max_pending / 2).clamp(1, 2 * MAX_BATCH)
    }

    fn overloaded(&self) -> Error {
        let message = format!("{} calls to Redis are pending already", self.max_pending);
        Error::new(ErrorKind::Overloaded, message)
    }

    fn enqueue(self: &Arc<Self>, port: &Arc<Port>, call: Call) {
        let mut traffic = port.traffic.lock();
        // What is given back always goes: there is no more of that than there were grants.
        if traffic.pending >= self.max_pending && call.caller.is_some() {
            drop(traffic);
            return call.fail(self.overloaded());
        }
        traffic.pending += 1;
        let lane = if traffic.is_split {
            &*call.request.name
        } else {
            &[]
        };
        // Tasks are spawned outside the lock, since a runtime that is shutting down drops them.
        if let Some(calls) = traffic.lanes.get_mut(lane) {
            let filled = (calls.len() % MAX_BATCH == MAX_BATCH - 1).then(|| Lane::from(lane));
            calls.push_back(call);
            drop(traffic);
            if let Some(lane) = filled {
                let (batcher, port) = (self.clone(), port.clone());
                // It takes the oldest calls when it runs, so that no task sends later ones first.
                tokio::spawn(async move {
                    let calls = port.traffic.lock().next_batch(&lane);
                    batcher.send(InFlight(port, calls.len()), calls).await;
                });
            }
        } else {
            let lane = Lane::from(lane);
            traffic.lanes.insert(lane.clone(), [call].into());
            drop(traffic);
            let (batcher, mut guard) = (self.clone(), LaneGuard(port.clone(), Some(lane)));
            tokio::spawn(async move {
                while let Some(calls) = guard.next_batch() {
                    let in_flight = InFlight(guard.0.clone(), calls.len());
                    batcher.clone().send(in_flight, calls).await;
                }
            });
        }
    }

    async fn send(self: Arc<Self>, in_flight: InFlight, mut calls: Vec<Call>) {
        calls.retain(|call| !call.caller.as_ref().is_some_and(|c| c.is_closed()));
        if calls.is_empty() {
            return;
        }
        // Stable, so that each key's calls keep their order.
        calls.sort_by(|a, b| a.request.name.cmp(&b.request.name));
        let (requests, callers): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|c| (c.request, c.caller)).unzip();
        let port = in_flight.0.clone();
        let batch = Batch {
            requests: &requests,
            all_or_nothing: false,
        };
        let result = self.exchange.run(&port.link, batch).await;
        drop(in_flight);
        let is_split = matches!(result, Ok(None)) || port.link.is_split();
        port.traffic.lock().is_split = is_split;

        let calls = requests.into_iter().zip(callers);
        let calls = calls.map(|(request, caller)| Call { request, caller });
        match result {
            Ok(Some(answers)) => calls.zip(answers).for_each(|(c, a)| c.answer(&self, a)),
            Ok(None) => calls.for_each(|call| self.enqueue(&port, call)),
            Err(error) => calls.for_each(|call| call.fail(error.clone())),
        }
    }
}

impl Port {
    /// Counts one more call as pending, unless that would make more than `most`.
    fn admit(self: &Arc<Self>, most: usize) -> Option<InFlight> {
        let mut traffic = self.traffic.lock();
        (traffic.pending < most).then(|| {
            traffic.pending += 1;
            InFlight(self.clone(), 1)
        })
    }
}

impl Call {
    fn fail(self, error: Error) {
        if let Some(caller) = self.caller {
            let _ = caller.send(Err(error));
        }
    }

    fn answer(self, batcher: &Arc<Batcher>, answer: Answer) {
        let Self { request, caller } = self;
        let booked = request.op.booked_cost().filter(|_| answer.is_booking());
        let place = booked.map(|cost| {
            let cancel = Request::new(request.name, request.plan, Op::Cancel(cost, answer.detail));
            Place(Some(Box::new((batcher.clone(), cancel, Handle::current()))))
        });
        if let Some(caller) = caller {
            let _ = caller.send(Ok(Reply { answer, place }));
        }
    }
}
