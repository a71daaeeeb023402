//! Each decision, as the operator's hook sees it.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use http::StatusCode;

use super::request::RequestHead;
use crate::Standing;
use crate::backend::{Answer, ClientKey, Debit, Status};

/// What became of a charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// Its tokens were taken at once.
    Admitted,
    /// Its tokens were taken after a wait in the quota's queue.
    Delayed,
    /// The request was refused. [`Event::status`] says how.
    Denied,
    /// The request would have been refused, but went through in shadow mode.
    Shadowed,
    /// The request had no charge.
    Exempt,
    /// The back end gave no decision, so [`WhenDown`](super::WhenDown) did. [`Event::status`] says
    /// whether that was a refusal.
    Fallback,
}

impl Outcome {
    /// The name in lower case, for a metric's label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admitted => "admitted",
            Self::Delayed => "delayed",
            Self::Denied => "denied",
            Self::Shadowed => "shadowed",
            Self::Exempt => "exempt",
            Self::Fallback => "fallback",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One decision, for the hook of [`Gate::on_decision`](super::Gate::on_decision).
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub(super) request: RequestHead<'a>,
    pub(super) name: Option<&'a str>,
    /// `None` if no limiter was asked.
    pub(super) decision: Option<Decision<'a>>,
    pub(super) status: Option<StatusCode>,
    pub(super) is_shadow: bool,
}

/// A charge, and its limiter's answer.
#[derive(Clone, Copy)]
pub(super) struct Decision<'a> {
    pub(super) debit: &'a Debit<'a>,
    pub(super) answer: &'a Answer,
}

impl<'a> Event<'a> {
    /// What became of the charge.
    pub fn outcome(&self) -> Outcome {
        match (self.answer(), self.status) {
            (Some(answer), _) if answer.is_fallback => Outcome::Fallback,
            (_, Some(_)) if self.is_shadow => Outcome::Shadowed,
            (_, Some(_)) => Outcome::Denied,
            (None, None) => Outcome::Exempt,
            (Some(answer), None) if answer.waited.is_zero() => Outcome::Admitted,
            (Some(_), None) => Outcome::Delayed,
        }
    }

    /// The policy's name: the charge's, or else the gate's, or else the quota's text. It is empty
    /// if there is no name and no limiter was asked.
    pub fn policy(&self) -> Cow<'a, str> {
        match (self.name, self.decision) {
            (Some(name), _) => name.into(),
            (None, None) => "".into(),
            (None, Some(Decision { debit, answer })) => debit.quota(answer).to_string().into(),
        }
    }

    /// How long the request was delayed or, after a denial, how long it must wait before a retry.
    /// It is zero if there is no such time.
    pub fn wait(&self) -> Duration {
        match self.answer().map(|answer| (answer.state, answer.waited)) {
            Some((Status::Denied(denied), _)) => denied.retry_after().unwrap_or_default(),
            Some((_, waited)) => waited,
            None => Duration::ZERO,
        }
    }

    /// The status of the refusal, which in shadow mode is not sent. `None` if there is no refusal.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// Whether the charge is in shadow mode, so that any delay or refusal was only worked out.
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }

    /// The request.
    pub fn request(&self) -> &RequestHead<'a> {
        &self.request
    }

    /// The client, if a limiter was asked.
    pub fn key(&self) -> Option<ClientKey> {
        self.decision.map(|it| it.debit.ask.key())
    }

    /// The tokens that were asked for.
    pub fn cost(&self) -> u64 {
        self.decision.map_or(0, |it| it.debit.ask.cost)
    }

    /// How the client's bucket stands after the decision, if a limiter was asked.
    pub fn standing(&self) -> Option<&'a Standing> {
        self.answer().map(Answer::standing)
    }

    fn answer(&self) -> Option<&'a Answer> {
        self.decision.map(|it| it.answer)
    }
}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("outcome", &self.outcome())
            .field("policy", &self.policy())
            .field("wait", &self.wait())
            .field("status", &self.status)
            .field("is_shadow", &self.is_shadow)
            .finish_non_exhaustive()
    }
}
