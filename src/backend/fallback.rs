//! The wrapper that decides for a back end while that gives no decision.

use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Answer, Failure, FailureKind, Status};
use super::ask::Ask;
use super::contract::{Backend, Pending};
use super::health::{Advice, Health};
use super::key::ClientKey;
use super::permit::{BackendPermit, PermitAnswer};
use crate::sync::{Arc, OnceLock};
use crate::{KeyedLimiter, Quota, Standing};

/// What the gate does with a request for which its back end, such as Redis, gives no decision.
///
/// Each is reported through `tracing`, with the target `penstock::http`: a warning at most every
/// ten seconds, and an event at info level when the back end answers again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenDown {
    /// Decides it on a local limiter with the same quota, so each server admits up to the quota.
    #[default]
    Local,
    /// Admits it, without rate-limit headers.
    Allow,
    /// Refuses it with a 503, or status 14 in gRPC.
    Deny,
}

/// A back end's health and its local stand-in. Clones share both.
#[derive(Clone, Debug, Default)]
pub(crate) struct Standby(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    health: Health,
    local: OnceLock<KeyedLimiter<ClientKey>>,
}

#[derive(Clone, Debug)]
pub(super) struct Fallback {
    backend: Arc<dyn Backend>,
    standby: Standby,
    /// `None` follows the gate's own store.
    pub(super) when_down: Option<WhenDown>,
}

impl Fallback {
    pub(super) fn new(backend: Arc<dyn Backend>, standby: Standby) -> Self {
        Self {
            backend,
            standby,
            when_down: None,
        }
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.standby.0, &other.standby.0)
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The back end or its stand-in, whichever gave `answer`.
    pub(super) fn source_of(&self, answer: &Answer) -> &dyn Backend {
        match self.standby.0.local.get() {
            Some(local) if answer.is_fallback => local,
            _ => self.backend(),
        }
    }

    pub(super) fn health(&self) -> &Health {
        &self.standby.0.health
    }

    /// `usual` is the choice of the gate's own store.
    pub(super) async fn decide(&self, advice: Advice, ask: Ask<'_>, usual: WhenDown) -> Answer {
        let asked = Instant::now();
        let result = match advice {
            Advice::Skip => return self.instead(ask, usual).await,
            Advice::Ask => self.ask(ask).await,
            // A probe that waited in a queue would keep the outage going for as long.
            Advice::Probe => match self.ask(ask.within(Duration::ZERO)).await {
                Ok(answer) if answer.needs_longer_wait() => self.ask(ask).await,
                result => result,
            },
        };
        match result {
            Ok(answer) => answer,
            Err(failure) => self.recover(ask, &failure, asked, usual).await,
        }
    }

    async fn ask(&self, ask: Ask<'_>) -> Result<Answer, Failure> {
        let answer = self.backend.decide(ask).await?;
        // A request that waited was answered when it joined the queue, which may be long ago.
        if answer.waited.is_zero() {
            self.health().answered();
        }
        Ok(answer)
    }

    /// The answer after the failure of a call that was made at `asked`.
    pub(super) async fn recover(
        &self,
        ask: Ask<'_>,
        failure: &Failure,
        asked: Instant,
        usual: WhenDown,
    ) -> Answer {
        if failure.kind == FailureKind::Invalid {
            return invalid(failure);
        }
        self.report(failure, asked, usual);
        self.instead(ask, usual).await
    }

    /// Waits for the back end's answer about a permit, unless the back end is known to be silent.
    pub(super) async fn await_permit(
        self,
        asking: Pending<'static, Option<BackendPermit>>,
        usual: WhenDown,
    ) -> PermitAnswer {
        let asked = Instant::now();
        if !matches!(self.health().advice(asked), Advice::Skip) {
            match asking.await {
                Ok(permit) => {
                    self.health().answered();
                    return permit.map_or(PermitAnswer::AtCapacity, PermitAnswer::Granted);
                }
                Err(failure) if failure.kind == FailureKind::Invalid => {
                    invalid(&failure);
                    return PermitAnswer::Invalid;
                }
                Err(failure) => self.report(&failure, asked, usual),
            }
        }
        match self.when_down.unwrap_or(usual) {
            WhenDown::Local => PermitAnswer::CountLocally,
            WhenDown::Allow => PermitAnswer::Waived,
            WhenDown::Deny => PermitAnswer::Unavailable,
        }
    }

    fn report(&self, failure: &Failure, asked: Instant, usual: WhenDown) {
        let instead = match self.when_down.unwrap_or(usual) {
            WhenDown::Local => "falling back to a local limiter",
            WhenDown::Allow => "admitting requests",
            WhenDown::Deny => "refusing requests",
        };
        self.health().failed(failure, asked, instead);
    }

    async fn instead(&self, ask: Ask<'_>, usual: WhenDown) -> Answer {
        let when_down = self.when_down.unwrap_or(usual);
        if when_down != WhenDown::Allow
            && let Some(answer) = self.backend.decide_offline(ask)
        {
            return answer;
        }
        let mut answer = match when_down {
            WhenDown::Allow => Answer::new(Status::Waived, Standing::default()),
            WhenDown::Deny => Answer::new(Status::Unavailable, Standing::default()),
            WhenDown::Local => match self.decide_locally(ask).await {
                Ok(answer) => answer,
                Err(failure) => invalid(&failure),
            },
        };
        answer.is_fallback = true;
        answer
    }

    async fn decide_locally(&self, ask: Ask<'_>) -> Result<Answer, Failure> {
        let quota = self.backend.quota(&ask.key(), ask.quota);
        let local = self.stand_in(&quota)?;
        let quota = Some(&quota);
        local.decide(Ask { quota, ..ask }).await
    }

    /// It is built at the first outage. Each request brings its quota, so any will do to start with.
    fn stand_in(&self, quota: &Quota) -> Result<&dyn Backend, Failure> {
        let cell = &self.standby.0.local;
        if let Some(local) = cell.get() {
            return Ok(local);
        }
        let local = KeyedLimiter::new(quota.clone())?;
        Ok(cell.get_or_init(|| local))
    }
}

pub(super) fn invalid(failure: &Failure) -> Answer {
    let cause = failure.to_string();
    tracing::error!(target: "penstock::http", cause, "a request's charge cannot be decided");
    Answer::new(Status::Invalid, Standing::default())
}
