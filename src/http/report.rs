//! Telling the operator of each decision, through the hooks and `tracing`.

use http::StatusCode;

use super::denial::Denial;
use super::event::{Decision, Event};
use super::fault::Fault;
use super::head::Head;
use super::request::RequestHead;
use super::settings::Settings;
use crate::Denied;
use crate::backend::{Answer, Debit, Status};

/// The policy under which a refused permit is reported.
pub(super) const IN_FLIGHT: Option<&str> = Some("in-flight");

/// One request's reports, for its enforced charges or for those in shadow mode.
#[derive(Clone, Copy)]
pub(super) struct Report<'a> {
    settings: &'a Settings,
    request: RequestHead<'a>,
    is_shadow: bool,
}

/// Why a request's charges were refused.
pub(super) enum Refusal<'a> {
    Denial(Denial<'a>),
    Fault(Fault),
}

impl<'a> Report<'a> {
    /// For charges that are in shadow mode only if the whole gate is.
    #[inline]
    pub(super) fn of_gate(settings: &'a Settings, head: &'a dyn Head) -> Self {
        Self {
            settings,
            request: settings.request(head),
            is_shadow: settings.is_shadow,
        }
    }

    pub(super) fn shadowed(settings: &'a Settings, head: &'a dyn Head) -> Self {
        Self {
            is_shadow: true,
            ..Self::of_gate(settings, head)
        }
    }

    /// Reports each charge of a request that was admitted.
    #[inline]
    pub(super) fn admitted(self, debits: &[Debit<'_>], answers: &[Answer]) {
        if !self.settings.on_decision.is_empty() {
            for (debit, answer) in debits.iter().zip(answers) {
                if !debit.ask.checks_block {
                    self.tell(debit.name, Some(Decision { debit, answer }), None);
                }
            }
        }
    }

    pub(super) fn exempt(self, name: Option<&str>) {
        self.tell(name, None, None);
    }

    /// Reports a refusal for which no limiter was asked.
    #[cold]
    pub(super) fn fault(self, name: Option<&str>, fault: Fault) {
        if let Fault::NoAddress | Fault::QuotasDiffer | Fault::NoneInFlight = fault {
            tracing::error!(target: "penstock::http", "{}", fault.detail());
        }
        self.tell(name, None, Some(fault.status()));
    }

    /// Reports each charge that was refused, and gives the one to tell the client of: the denial
    /// with the longest wait, or else a fault. `None` if none was refused.
    #[inline]
    pub(super) fn refused(
        self,
        debits: &'a [Debit<'a>],
        answers: &[Answer],
    ) -> Option<Refusal<'a>> {
        let (mut longest, mut fault) = (None::<Denial<'a>>, None);
        for (debit, answer) in debits.iter().zip(answers) {
            let status = match answer.state {
                Status::Open | Status::Granted | Status::Waived => continue,
                Status::Unavailable => fault.insert(Fault::BackendDown).status(),
                Status::Invalid => fault.insert(Fault::InvalidCharge).status(),
                Status::Denied(denied) => {
                    let length =
                        |it: Denied| it.retry_after().map_or(u128::MAX, |wait| wait.as_nanos());
                    if longest
                        .as_ref()
                        .is_none_or(|it| length(denied) > length(it.denied))
                    {
                        longest = Some(Denial {
                            request: self.request,
                            debit,
                            denied,
                            is_shadow: self.is_shadow,
                        });
                    }
                    StatusCode::TOO_MANY_REQUESTS
                }
            };
            self.tell(debit.name, Some(Decision { debit, answer }), Some(status));
        }
        let Some(denial) = longest else {
            return fault.map(Refusal::Fault);
        };
        log(&denial);
        self.settings
            .on_denied
            .iter()
            .for_each(|hook| hook(&denial));
        Some(Refusal::Denial(denial))
    }

    #[inline]
    fn tell(self, name: Option<&str>, decision: Option<Decision<'_>>, status: Option<StatusCode>) {
        for hook in &self.settings.on_decision {
            hook(&Event {
                request: self.request,
                name,
                decision,
                status,
                is_shadow: self.is_shadow,
            });
        }
    }
}

#[inline]
fn log(denial: &Denial<'_>) {
    tracing::debug!(
        target: "penstock::http",
        layer = denial.debit.name,
        client = %denial.key(),
        method = %denial.request.method(),
        path = ?denial.request.uri().path(),
        cost = denial.cost(),
        reason = ?denial.denied.reason(),
        retry_after_ms = denial.retry_in(1_000_000),
        shadow = denial.is_shadow,
        "request denied",
    );
}
