//! Whether a back end has been answering, and the log lines that say so.

use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Failure, FailureKind};
use crate::sync::Mutex;

/// After a time-out, one request in this long asks the back end, so that the others need not wait.
const PROBE_PAUSE: Duration = Duration::from_secs(1);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Health(Mutex<Record>);

#[derive(Debug, Default)]
struct Record {
    answered: Option<Instant>,
    /// While the back end is silent: when the next request may ask it.
    next_probe: Option<Instant>,
    warned: Option<Instant>,
    /// Whether the last thing logged was a warning.
    reported_down: bool,
}

/// What a request should do about the back end.
#[derive(Clone, Copy)]
pub(super) enum Advice {
    Ask,
    /// Ask, to learn whether it is back.
    Probe,
    Skip,
}

impl Health {
    pub(super) fn is_silent(&self) -> bool {
        self.0.lock().next_probe.is_some()
    }

    pub(super) fn advice(&self, now: Instant) -> Advice {
        let mut record = self.0.lock();
        // Nobody has asked for a while, so what is known is too old to keep any request away.
        record.next_probe.take_if(|due| now >= *due + PROBE_PAUSE);
        match &mut record.next_probe {
            None => Advice::Ask,
            Some(next_probe) if now < *next_probe => Advice::Skip,
            Some(next_probe) => {
                *next_probe = now + PROBE_PAUSE;
                Advice::Probe
            }
        }
    }

    pub(super) fn answered(&self) {
        let mut record = self.0.lock();
        (record.answered, record.next_probe) = (Some(Instant::now()), None);
        if std::mem::take(&mut record.reported_down) {
            drop(record);
            tracing::info!(target: "penstock::http", "the back end decides requests again");
        }
    }

    /// Records the failure of a call made at `asked`, and logs what is done `instead`.
    pub(super) fn failed(&self, failure: &Failure, asked: Instant, instead: &str) {
        let (mut record, now) = (self.0.lock(), Instant::now());
        // If other calls were answered meanwhile, only one node of a cluster is silent.
        if failure.kind == FailureKind::Timeout && record.answered.is_none_or(|at| at < asked) {
            record.next_probe = Some(now + PROBE_PAUSE);
        }
        if record.warned.is_some_and(|at| now < at + WARNING_PAUSE) {
            return;
        }
        (record.warned, record.reported_down) = (Some(now), true);
        drop(record);
        let cause = failure.to_string();
        tracing::warn!(target: "penstock::http", cause, "no decision from the back end; {instead}");
    }
}
