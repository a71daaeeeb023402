//! Gathers concurrent calls into runs of the script.
//!
//! A call that finds nothing under way is sent by its own caller. The others wait in `lanes`, and
//! a batch that fills up leaves at once. No call waits for a timer.
//!
//! Every reply is read, even after its caller has timed out or gone, and a grant that reaches no
//! caller is given back.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::backlog::Backlog;
use super::exchange::{Exchange, TripError};
use super::lanes::{Answered, Call, Caller, Departure, InFlight, Joined, Lanes};
use super::net::{Endpoint, PerRuntime};
use super::request::{Answer, Op, Request, Verdict};
use super::script::{Batch, MAX_BATCH};
use super::undo::undo;
use crate::model::error::{Error, ErrorKind};
use crate::sync::Arc;

/// For what is given back or settled: there is no more of that than there were grants.
const NO_LIMIT: usize = usize::MAX;

pub(super) struct Batcher {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) exchange: Exchange,
    pub(super) backlog: Arc<Backlog>,
    max_pending: usize,
    lanes: PerRuntime<Lanes>,
}

pub(super) struct Reply {
    pub(super) answer: Answer,
    /// For a booking that is not due yet.
    pub(super) place: Option<Place>,
}

/// A booked place in line. Dropping it gives it back.
pub(super) struct Place(Option<Box<Booking>>);

struct Booking {
    batcher: Arc<Batcher>,
    cancel: Request,
}

impl Place {
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(booking) = self.0.take() {
            booking.batcher.deliver(booking.cancel);
        }
    }
}

/// A caller's end of a call in a lane. An answer that it never reads is undone.
struct Awaited<'a> {
    batcher: &'a Arc<Batcher>,
    reply: oneshot::Receiver<Result<Answered, TripError>>,
}

impl Future for Awaited<'_> {
    type Output = Result<Answered, TripError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let reply = ready!(Pin::new(&mut self.reply).poll(context));
        Poll::Ready(reply.unwrap_or_else(|_| {
            let message = "the task that was sending this call to Redis has ended";
            Err(Error::new(ErrorKind::Unavailable, message).into())
        }))
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.reply.close();
        if let Ok(Ok(Answered { request, answer })) = self.reply.try_recv() {
            self.batcher.give_back(&request, answer);
        }
    }
}

/// A batch, and what came of it.
struct Trip {
    batcher: Arc<Batcher>,
    lanes: Arc<Lanes>,
    requests: Vec<Request>,
    /// One for each request, or none if the batch is sent by its own caller.
    callers: Vec<Caller>,
    all_or_nothing: bool,
    result: Result<Option<Vec<Answer>>, TripError>,
}

impl Batcher {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        exchange: Exchange,
        max_pending: usize,
    ) -> Result<Self, Error> {
        let backlog = Backlog::new(exchange.timeout, endpoint.is_borrowed)?;
        Ok(Self {
            endpoint,
            exchange,
            backlog: Arc::new(backlog),
            max_pending,
            lanes: PerRuntime::new(),
        })
    }

    /// It is no `async fn`, whose future would hold the request twice.
    pub(super) fn call(
        self: &Arc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Error>> {
        let settling = self.backlog.catch_up(&request.name);
        // Bookings all go through a lane, which keeps them in order while a connection is made.
        let may_go_alone = request.op.booked_cost().is_none();
        async move {
            let deadline = self.exchange.deadline();
            if let Some(settling) = settling {
                settling.await;
            }
            let lanes = self.lanes();
            let answered = match lanes.admit(may_go_alone.into()) {
                // Boxed, to keep every other call's future small.
                Some(alone) => Box::pin(self.call_alone(alone, request, deadline)).await?,
                None => timeout_at(
                    deadline,
                    self.enqueue_awaited(&lanes, request, self.max_pending),
                )
                .await
                .map_err(|_| self.exchange.late())??,
            };
            Ok(self.reply(answered))
        }
    }

    async fn call_alone(
        self: &Arc<Self>,
        alone: InFlight,
        request: Request,
        deadline: Instant,
    ) -> Result<Answered, Error> {
        let trip = self.trip(&alone, vec![request]);
        let mut trip = self.run(trip, deadline).await?;
        let answer = trip.result?.and_then(|mut answers| answers.pop());
        let both = trip.requests.pop().zip(answer);
        let (request, answer) = both.expect("one key always has a script to itself");
        Ok(Answered { request, answer })
    }

    /// Decides `requests` all or nothing, in a script of their own. `None` if they may not share one.
    /// `owners` has the batcher of each request's limiter.
    pub(super) async fn call_together(
        self: &Arc<Self>,
        requests: &[Request],
        owners: &[&Self],
    ) -> Result<Option<Vec<Answer>>, Error> {
        let deadline = self.exchange.deadline();
        for (request, owner) in requests.iter().zip(owners) {
            if let Some(settling) = owner.backlog.catch_up(&request.name) {
                settling.await;
            }
        }
        let pending = self.admit()?;
        let trip = Trip {
            all_or_nothing: true,
            ..self.trip(&pending, requests.to_vec())
        };
        Ok(self.run(trip, deadline).await?.result?)
    }

    /// Makes a call for a delivery: with no deadline for its reply, and however many are pending.
    pub(super) async fn call_patiently(
        self: Arc<Self>,
        request: Request,
    ) -> Result<Answer, TripError> {
        let awaited = self.enqueue_awaited(&self.lanes(), request, NO_LIMIT);
        Ok(awaited.await?.answer)
    }

    /// Runs a trip of another script, for the key called `name`, as one pending call. After
    /// `deadline`, or if this is dropped, it goes on and its result is dropped.
    pub(super) async fn in_time<T: 'static>(
        self: &Arc<Self>,
        name: &[u8],
        deadline: Instant,
        trip: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Error> {
        let pending = self.admit()?;
        let running = self.backlog.finish_anyway(trip, drop);
        self.exchange
            .until(deadline, &pending.lanes.link, name, running)
            .await
    }

    /// Has a request sent that must arrive, whatever becomes of this runtime. The key's next
    /// calls come after it.
    pub(super) fn deliver(self: &Arc<Self>, request: Request) {
        let (batcher, name) = (self.clone(), request.name.clone());
        drop(self.backlog.deliver(Some(name), move || {
            let calling = batcher.clone().call_patiently(request.clone());
            async { calling.await.map(drop) }
        }));
    }

    /// The current runtime's lanes.
    fn lanes(&self) -> Arc<Lanes> {
        self.lanes.get(|| {
            self.backlog.hold_exit();
            Lanes::new(self.endpoint.link())
        })
    }

    /// How many calls a long job makes at once, which leaves room for decisions.
    pub(super) fn background_calls(&self) -> usize {
        (self.max_pending / 2).clamp(1, 2 * MAX_BATCH)
    }

    fn admit(self: &Arc<Self>) -> Result<InFlight, Error> {
        self.lanes()
            .admit(self.max_pending)
            .ok_or_else(|| self.overloaded())
    }

    fn overloaded(&self) -> Error {
        let message = format!("{} calls to Redis are pending already", self.max_pending);
        Error::new(ErrorKind::Overloaded, message)
    }

    fn reply(self: &Arc<Self>, Answered { request, answer }: Answered) -> Reply {
        let booked = request.op.booked_cost().filter(|_| answer.is_booking());
        let place = booked.map(|cost| {
            Place(Some(Box::new(Booking {
                batcher: self.clone(),
                cancel: Request::new(request.name, request.plan, Op::Cancel(cost, answer.detail)),
            })))
        });
        Reply { answer, place }
    }

    fn give_back(self: &Arc<Self>, request: &Request, answer: Answer) {
        if let Some(undoing) = undo(request, answer) {
            self.deliver(undoing);
        }
    }

    fn enqueue_awaited(
        self: &Arc<Self>,
        lanes: &Arc<Lanes>,
        request: Request,
        most: usize,
    ) -> Awaited<'_> {
        let (caller, reply) = oneshot::channel();
        self.enqueue(lanes, Call { request, caller }, most);
        Awaited {
            batcher: self,
            reply,
        }
    }

    fn enqueue(self: &Arc<Self>, lanes: &Arc<Lanes>, call: Call, most: usize) {
        match lanes.join(call, most) {
            Joined::Waits => {}
            Joined::Refused(call) => _ = call.caller.send(Err(self.overloaded().into())),
            Joined::Filled(lane) => {
                let (batcher, lanes) = (self.clone(), lanes.clone());
                // It takes the oldest calls when it runs, so that no task sends later ones first.
                tokio::spawn(async move { batcher.send(lanes.next_batch(&lane)).await });
            }
            Joined::Opened(mut guard) => {
                let batcher = self.clone();
                tokio::spawn(async move {
                    while let Some(departure) = guard.next_batch() {
                        batcher.send(departure).await;
                    }
                });
            }
        }
    }

    async fn send(
        self: &Arc<Self>,
        Departure {
            mut calls,
            in_flight,
        }: Departure,
    ) {
        calls.retain(|call| !call.caller.is_closed());
        if calls.is_empty() {
            return;
        }
        // Stable, so that each key's calls keep their order.
        calls.sort_by(|a, b| a.request.name.cmp(&b.request.name));
        let (requests, callers) = calls.into_iter().map(|it| (it.request, it.caller)).unzip();
        let trip = Trip {
            callers,
            ..self.trip(&in_flight, requests)
        };
        let ended = self.run(trip, self.exchange.deadline()).await;
        // First, so that a caller's next call can find nothing under way.
        drop(in_flight);
        if let Ok(trip) = ended {
            trip.hand_out();
        }
    }

    fn trip(self: &Arc<Self>, in_flight: &InFlight, requests: Vec<Request>) -> Trip {
        Trip {
            batcher: self.clone(),
            lanes: in_flight.lanes.clone(),
            requests,
            callers: Vec::new(),
            all_or_nothing: false,
            result: Ok(None),
        }
    }

    /// Fills in a trip's result. After `deadline`, or if this is dropped, it is handed out late.
    async fn run(&self, mut trip: Trip, deadline: Instant) -> Result<Trip, Error> {
        let (link, name) = (trip.lanes.link.clone(), trip.requests[0].name.clone());
        let running = async move {
            let batch = Batch {
                requests: &trip.requests,
                all_or_nothing: trip.all_or_nothing,
            };
            trip.result = trip
                .batcher
                .exchange
                .run(&trip.lanes.link, batch, deadline)
                .await;
            trip
        };
        let running = self.backlog.finish_anyway(running, Trip::hand_out);
        self.exchange.until(deadline, &link, &name, running).await
    }
}

impl Trip {
    /// Gives each caller its answer, and undoes the grants whose callers have gone.
    fn hand_out(self) {
        let Self {
            batcher,
            lanes,
            requests,
            callers,
            result,
            ..
        } = self;
        lanes.set_split(matches!(result, Ok(None)) || lanes.link.is_split());
        let (requests, mut callers) = (requests.into_iter(), callers.into_iter());
        let Ok(Some(answers)) = result else {
            for (request, caller) in requests.zip(callers) {
                match &result {
                    Err(failed) => _ = caller.send(Err(failed.clone())),
                    Ok(_) => batcher.enqueue(&lanes, Call { request, caller }, NO_LIMIT),
                }
            }
            return;
        };
        if self.all_or_nothing && answers.iter().any(|it| it.verdict != Verdict::Granted) {
            return;
        }
        for (request, answer) in requests.zip(answers) {
            let answered = Ok(Answered { request, answer });
            let unread = match callers.next() {
                Some(caller) => caller.send(answered).err(),
                None => Some(answered),
            };
            if let Some(Ok(Answered { request, answer })) = unread {
                batcher.give_back(&request, answer);
            }
        }
    }
}
