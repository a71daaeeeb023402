//! Waiting outside a key's line, as a background call does: it asks again when its tokens are due.
//!
//! Calls in one process that wait for the same thing take turns, in the order in which they were
//! denied. Only the first of them asks Redis.

use std::hash::Hash;
use std::time::Duration;

use ahash::{AHashMap, RandomState};
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout};

use super::request::TEN_YEARS;
use crate::model::decision::{Denied, Reason};
use crate::sync::{Arc, Mutex};

/// A waiter asks again after this long at most, so that it sees a refund or the end of a block.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Turns {
    hasher: RandomState,
    /// By the hash of what is waited for. An entry lasts as long as it has waiters.
    waiting: Mutex<AHashMap<u64, Arc<Turn<()>>>>,
}

pub(super) struct Waiter<'a> {
    turns: &'a Turns,
    hash: u64,
    deadline: Instant,
    /// What it shares with the others, once it has been denied.
    turn: Option<Arc<Turn<()>>>,
    is_first: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    pub(super) fn waiter(&self, wanted: impl Hash, max_wait: Duration) -> Waiter<'_> {
        Waiter {
            turns: self,
            hash: self.hasher.hash_one(wanted),
            deadline: Instant::now() + max_wait.min(TEN_YEARS),
            turn: None,
            is_first: None,
        }
    }
}

impl Waiter<'_> {
    /// Waits until it is time to ask again, or gives the denial with which the wait ends.
    pub(super) async fn after(&mut self, mut denied: Denied) -> Result<(), Denied> {
        let wait = denied.retry_after().ok_or(denied)?;
        if denied.reason != Reason::Blocked {
            denied.reason = Reason::WaitTooLong;
        }
        let left = self.deadline.saturating_duration_since(Instant::now());
        if wait > left {
            return Err(denied);
        }
        if self.is_first.is_some() {
            sleep(wait.min(LONGEST_SLEEP)).await;
            return Ok(());
        }
        let turn = self
            .turns
            .waiting
            .lock()
            .entry(self.hash)
            .or_default()
            .clone();
        let turn = self.turn.insert(turn).clone();
        self.is_first = Some(timeout(left, turn.lock_owned()).await.or(Err(denied))?);
        Ok(())
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.is_first = None;
        if let Some(turn) = self.turn.take() {
            // Under the lock, so that of two last waiters one sees that it is alone with the map.
            let mut waiting = self.turns.waiting.lock();
            if Arc::strong_count(&turn) == 2 {
                waiting.remove(&self.hash);
            }
            drop(turn);
        }
    }
}
