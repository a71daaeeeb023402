//! The calls that wait to be sent on one runtime.
//!
//! They wait in a *lane*, whose task sends all that has gathered each time its last batch is
//! answered. One server has one lane. A cluster or a proxy has one for each busy key, since a
//! script's keys must be on one server; so a slow node delays only its own keys.

use std::collections::VecDeque;

use ahash::AHashMap;
use tokio::sync::oneshot;

use super::exchange::TripError;
use super::net::Link;
use super::request::{Answer, Request};
use super::script::MAX_BATCH;
use crate::sync::{Arc, Mutex};

/// A key's name, or nothing for the lane that all keys share.
type Lane = Box<[u8]>;

pub(super) struct Call {
    pub(super) request: Request,
    pub(super) caller: Caller,
}

pub(super) type Caller = oneshot::Sender<Result<Answered, TripError>>;

pub(super) struct Answered {
    pub(super) request: Request,
    pub(super) answer: Answer,
}

/// One runtime's connection and lanes.
pub(super) struct Lanes {
    pub(super) link: Arc<Link>,
    traffic: Mutex<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// A lane is here for as long as its task runs.
    queues: AHashMap<Lane, VecDeque<Call>>,
    /// The calls in lanes or in flight.
    pending: usize,
    /// Whether keys could not share a script, when a batch was last sent.
    is_split: bool,
}

/// What is left to do for a call that has come to the lanes.
pub(super) enum Joined {
    /// Nothing: its lane's task will send it.
    Waits,
    /// It has filled a batch, which is to leave at once.
    Filled(Lane),
    /// Its lane is new, and needs a task.
    Opened(LaneGuard),
    /// Too many are pending.
    Refused(Call),
}

/// Counts calls as pending until it is dropped.
pub(super) struct InFlight {
    pub(super) lanes: Arc<Lanes>,
    calls: usize,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.lanes.traffic.lock().pending -= self.calls;
    }
}

/// Calls that have left their lane together.
pub(super) struct Departure {
    pub(super) calls: Vec<Call>,
    pub(super) in_flight: InFlight,
}

/// A task's hold on its lane. If its runtime shuts down, the lane's calls fail and it is free again.
pub(super) struct LaneGuard {
    lanes: Arc<Lanes>,
    lane: Option<Lane>,
}

impl LaneGuard {
    /// The oldest calls, or `None` when the lane is empty and has been closed.
    pub(super) fn next_batch(&mut self) -> Option<Departure> {
        let mut traffic = self.lanes.traffic.lock();
        let calls = traffic.oldest(self.lane.as_ref()?);
        if calls.is_empty() {
            traffic.queues.remove(&self.lane.take()?);
            return None;
        }
        Some(self.lanes.depart(calls))
    }
}

impl Drop for LaneGuard {
    fn drop(&mut self) {
        if let Some(lane) = &self.lane {
            let calls = self.lanes.traffic.lock().queues.remove(lane);
            drop(self.lanes.depart(calls.unwrap_or_default().into()));
        }
    }
}

impl Traffic {
    fn oldest(&mut self, lane: &[u8]) -> Vec<Call> {
        let oldest =
            |calls: &mut VecDeque<Call>| calls.drain(..calls.len().min(MAX_BATCH)).collect();
        self.queues.get_mut(lane).map(oldest).unwrap_or_default()
    }
}

impl Lanes {
    pub(super) fn new(link: Arc<Link>) -> Self {
        let traffic = Mutex::default();
        Self { link, traffic }
    }

    /// Counts one more call as pending, unless that would make more than `most`.
    pub(super) fn admit(self: &Arc<Self>, most: usize) -> Option<InFlight> {
        let mut traffic = self.traffic.lock();
        (traffic.pending < most).then(|| {
            traffic.pending += 1;
            InFlight {
                lanes: self.clone(),
                calls: 1,
            }
        })
    }

    /// Puts a call in its lane, unless `most` are pending. The caller starts any task, outside the
    /// lock, since a runtime that is shutting down drops a task at once.
    pub(super) fn join(self: &Arc<Self>, call: Call, most: usize) -> Joined {
        let mut traffic = self.traffic.lock();
        if traffic.pending >= most {
            return Joined::Refused(call);
        }
        traffic.pending += 1;
        let lane = if traffic.is_split {
            &*call.request.name
        } else {
            &[]
        };
        if let Some(calls) = traffic.queues.get_mut(lane) {
            let filled = (calls.len() % MAX_BATCH == MAX_BATCH - 1).then(|| Lane::from(lane));
            calls.push_back(call);
            return filled.map_or(Joined::Waits, Joined::Filled);
        }
        let lane = Lane::from(lane);
        traffic.queues.insert(lane.clone(), [call].into());
        Joined::Opened(LaneGuard {
            lanes: self.clone(),
            lane: Some(lane),
        })
    }

    /// The oldest calls of a lane, for another task than its own.
    pub(super) fn next_batch(self: &Arc<Self>, lane: &[u8]) -> Departure {
        let calls = self.traffic.lock().oldest(lane);
        self.depart(calls)
    }

    /// Records whether keys need a lane each.
    pub(super) fn set_split(&self, is_split: bool) {
        self.traffic.lock().is_split = is_split;
    }

    fn depart(self: &Arc<Self>, calls: Vec<Call>) -> Departure {
        let in_flight = InFlight {
            lanes: self.clone(),
            calls: calls.len(),
        };
        Departure { calls, in_flight }
    }
}
