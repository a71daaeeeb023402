//! The permits that one limiter holds: taking them, renewing them and giving them back.
//!
//! Giving back and renewing may both be repeated without harm, and both go from the `background`
//! thread. So a holder that keeps its own thread busy still keeps its permit.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ahash::{AHashMap, AHashSet, RandomState};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::script::{Changes, count_in};
use crate::model::error::{Error, ErrorKind};
use crate::redis::batch::Batcher;
use crate::redis::exchange::{Run, TripError};
use crate::redis::names::Names;
use crate::sync::{Arc, Mutex};

/// How many times a permit is renewed within its expiry.
const RENEWALS: u32 = 4;
/// The most permits that one script renews.
const RENEWED_AT_ONCE: usize = 512;
/// The most permits that a request for one gives back on its way.
const RETURNED_AT_ONCE: usize = 16;

type Name = Arc<[u8]>;

pub(crate) struct Holder {
    pub(super) batcher: Arc<Batcher>,
    names: Names,
    expiry: Duration,
    /// Random, to keep this holder's permits apart from all others.
    id: u64,
    state: Mutex<Holdings>,
}

#[derive(Default)]
struct Holdings {
    next_number: u64,
    held: AHashMap<Name, AHashSet<u64>>,
    /// Permits that were dropped, and that Redis may not have back yet.
    returning: AHashMap<Name, BTreeSet<u64>>,
    is_renewing: bool,
}

/// One of a key's places in a [`RedisInFlightLimiter`](super::RedisInFlightLimiter). It is renewed
/// for as long as it lives. Dropping it frees the place, from any thread and without waiting.
#[must_use = "the place is free again as soon as the permit is dropped"]
pub struct RedisPermit {
    holder: Arc<Holder>,
    name: Name,
    number: u64,
}

impl Drop for RedisPermit {
    fn drop(&mut self) {
        self.holder.give_back(&self.name, self.number);
    }
}

// A key may be a secret, so a permit does not show it.
impl fmt::Debug for RedisPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisPermit").finish_non_exhaustive()
    }
}

impl Holder {
    pub(crate) fn new(batcher: Arc<Batcher>, names: Names, expiry: Duration) -> Self {
        Self {
            batcher,
            names,
            expiry,
            id: RandomState::new().hash_one(()),
            state: Mutex::default(),
        }
    }

    /// A permit, unless the key has `max` out.
    pub(crate) async fn take(
        self: Arc<Self>,
        key: &[u8],
        max: u32,
    ) -> Result<Option<RedisPermit>, Error> {
        let name = self.name(key)?;
        // A flood on one server stays there.
        if self
            .state
            .lock()
            .held
            .get(&name)
            .is_some_and(|held| held.len() >= max as usize)
        {
            return Ok(None);
        }
        let (number, returned) = self.state.lock().start_taking(&name);
        let changes = Changes {
            returned,
            wanted: Some(number),
            max,
            ..Changes::default()
        };
        let (holder, key_name) = (self.clone(), name.clone());
        let deadline = self.batcher.exchange.deadline();
        let taking = async move {
            match holder.run(&key_name, &changes, deadline).await {
                Ok(out) => Ok((out < max).then(|| holder.hold(key_name, number))),
                Err(failed) => {
                    if !failed.can_retry && failed.error.kind() != ErrorKind::ForeignData {
                        holder.give_back(&key_name, number);
                    }
                    Err(failed.error)
                }
            }
        };
        // A permit that comes too late is dropped, which gives it back.
        self.batcher.in_time(&name, deadline, taking).await?
    }

    /// The permits that a key has out, on all servers.
    pub(super) async fn count(self: Arc<Self>, key: &[u8]) -> Result<u32, Error> {
        let name = self.name(key)?;
        let returned = self
            .state
            .lock()
            .returning
            .get(&name)
            .into_iter()
            .flatten()
            .copied()
            .collect();
        let changes = Changes {
            returned,
            ..Changes::default()
        };
        self.run_within(name, changes, self.batcher.exchange.timeout)
            .await
    }

    fn name(&self, key: &[u8]) -> Result<Name, Error> {
        Names::check(key)?;
        Ok(self.names.name(key).into())
    }

    fn hold(self: Arc<Self>, name: Name, number: u64) -> RedisPermit {
        let mut state = self.state.lock();
        state.held.entry(name.clone()).or_default().insert(number);
        let was_renewing = std::mem::replace(&mut state.is_renewing, true);
        drop(state);
        if !was_renewing {
            self.batcher
                .backlog
                .background
                .spawn(self.clone().keep_renewing());
        }
        RedisPermit {
            holder: self,
            name,
            number,
        }
    }

    fn give_back(self: &Arc<Self>, name: &Name, number: u64) {
        let mut state = self.state.lock();
        if state
            .held
            .get_mut(name)
            .is_some_and(|held| held.remove(&number) && held.is_empty())
        {
            state.held.remove(name);
        }
        state
            .returning
            .entry(name.clone())
            .or_default()
            .insert(number);
        drop(state);
        let (holder, name) = (self.clone(), name.clone());
        let expires = Instant::now() + self.expiry;
        drop(self.batcher.backlog.deliver(None, move || {
            holder
                .clone()
                .try_giving_back(name.clone(), number, expires)
        }));
    }

    /// One attempt, which asks for another until the permit `expires` by itself.
    async fn try_giving_back(
        self: Arc<Self>,
        name: Name,
        number: u64,
        expires: Instant,
    ) -> Result<(), TripError> {
        let changes = Changes {
            returned: vec![number],
            ..Changes::default()
        };
        match self
            .run_within(name.clone(), changes, self.batcher.exchange.timeout)
            .await
        {
            Err(error) if Instant::now() < expires && error.kind() != ErrorKind::ForeignData => {
                return Err(TripError {
                    error,
                    can_retry: true,
                });
            }
            _ => self.state.lock().forget(&name, number),
        }
        Ok(())
    }

    async fn keep_renewing(self: Arc<Self>) {
        let pause = self.expiry / RENEWALS;
        let mut rest = sleep(pause);
        loop {
            rest.await;
            rest = sleep(pause);
            let renewals = self.state.lock().renewals();
            if renewals.is_empty() {
                return;
            }
            let renew = |(name, changes)| self.run_within(name, changes, pause);
            let results = join_all(renewals.into_iter().map(renew)).await;
            if let Some(error) = results.into_iter().find_map(Result::err) {
                let cause = error.to_string();
                tracing::warn!(target: "penstock::redis", cause, "a permit in flight was not renewed");
            }
        }
    }

    async fn run_within(&self, name: Name, changes: Changes, time: Duration) -> Result<u32, Error> {
        let (link, deadline) = (self.batcher.endpoint.link(), Instant::now() + time);
        let running = self.run(&name, &changes, deadline);
        Ok(self
            .batcher
            .exchange
            .until(deadline, &link, &name, running)
            .await??)
    }

    /// Runs the script, and gives the permits that were out.
    async fn run(
        &self,
        name: &[u8],
        changes: &Changes,
        send_by: Instant,
    ) -> Result<u32, TripError> {
        let run = Run {
            name,
            has_several_keys: false,
            command: |by| changes.command(by, name, self.id, self.expiry),
            send_by,
        };
        let link = self.batcher.endpoint.link();
        let reply = self.batcher.exchange.run_script(&link, run).await?;
        reply.as_ref().and_then(count_in).ok_or_else(|| {
            // The key is left out, since it may be a secret.
            let message = format!(
                "under the prefix {:?}, this call's key holds something other than permits, and was \
                 left alone; delete it or use another prefix",
                self.names.prefix()
            );
            Error::new(ErrorKind::ForeignData, message).into()
        })
    }
}

impl Holdings {
    /// A new permit's number, and the dropped permits to give back ahead of it. One of those is
    /// left out for later callers, so that each frees another place.
    fn start_taking(&mut self, name: &Name) -> (u64, Vec<u64>) {
        let newest = |numbers: &BTreeSet<u64>| {
            numbers
                .iter()
                .rev()
                .take(RETURNED_AT_ONCE)
                .copied()
                .collect()
        };
        let returned: Vec<u64> = self.returning.get(name).map(newest).unwrap_or_default();
        if let Some(&number) = returned.first() {
            self.forget(name, number);
        }
        self.next_number += 1;
        (self.next_number, returned)
    }

    fn forget(&mut self, name: &Name, number: u64) {
        if let Some(numbers) = self.returning.get_mut(name) {
            numbers.remove(&number);
            if numbers.is_empty() {
                self.returning.remove(name);
            }
        }
    }

    /// The scripts that renew every permit. If there are none, the task that renews has to end.
    fn renewals(&mut self) -> Vec<(Name, Changes)> {
        let mut renewals = Vec::new();
        for (name, held) in &self.held {
            for numbers in Vec::from_iter(held.iter().copied()).chunks(RENEWED_AT_ONCE) {
                let renewed = numbers.to_vec();
                renewals.push((
                    name.clone(),
                    Changes {
                        renewed,
                        ..Changes::default()
                    },
                ));
            }
        }
        self.is_renewing = !renewals.is_empty();
        self.held.shrink_to_fit();
        self.returning.shrink_to_fit();
        renewals
    }
}
