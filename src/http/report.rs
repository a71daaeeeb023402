//! Telling the operator of each decision, through the hooks and `tracing`.

use http::StatusCode;

use super::denial::Denial;
use super::event::Event;
use super::fault::Fault;
use super::request::RequestHead;
use super::settings::Settings;
use crate::Denied;
use crate::backend::{Answer, Bill, State};

/// One request's reports, for its enforced charges or for those in shadow mode.
#[derive(Clone, Copy)]
pub(super) struct Report<'a> {
    pub(super) settings: &'a Settings,
    pub(super) request: RequestHead<'a>,
    pub(super) is_shadow: bool,
}

/// Why a request's charges were refused.
pub(super) enum Refusal<'a> {
    Denial(Denial<'a>),
    Fault(Fault),
}

impl<'a> Report<'a> {
    /// Reports each charge of a request that was admitted.
    #[inline(always)]
    pub(super) fn admitted(self, bills: &[Bill<'_>], answers: &[Answer]) {
        if !self.settings.on_decision.is_empty() {
            for (bill, answer) in bills.iter().zip(answers) {
                self.tell(bill.name, Some((bill, answer)), None);
            }
        }
    }

    pub(super) fn exempt(self, name: Option<&str>) {
        self.tell(name, None, None);
    }

    /// Reports a refusal for which no limiter was asked.
    #[cold]
    pub(super) fn fault(self, name: Option<&str>, fault: Fault) {
        if let Fault::NoAddress = fault {
            tracing::error!(target: "penstock::http", "{}", fault.detail());
        }
        self.tell(name, None, Some(fault.status()));
    }

    /// Reports each charge that was refused, and gives the one to tell the client of: the denial
    /// with the longest wait, or else a fault. `None` if none was refused.
    #[inline]
    pub(super) fn refused(self, bills: &'a [Bill<'a>], answers: &[Answer]) -> Option<Refusal<'a>> {
        let (mut longest, mut fault) = (None::<Denial<'a>>, None);
        for (bill, answer) in bills.iter().zip(answers) {
            let status = match answer.state {
                State::Open | State::Granted | State::Waived => continue,
                State::Unavailable => fault.insert(Fault::BackendDown).status(),
                State::Invalid => fault.insert(Fault::InvalidCharge).status(),
                State::Denied(denied) => {
                    let length =
                        |it: Denied| it.retry_after().map_or(u128::MAX, |wait| wait.as_nanos());
                    if longest
                        .as_ref()
                        .is_none_or(|it| length(denied) > length(it.denied))
                    {
                        longest = Some(Denial {
                            request: self.request,
                            bill,
                            denied,
                            is_shadow: self.is_shadow,
                        });
                    }
                    StatusCode::TOO_MANY_REQUESTS
                }
            };
            self.tell(bill.name, Some((bill, answer)), Some(status));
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
    fn tell(
        self,
        name: Option<&str>,
        decision: Option<(&Bill<'_>, &Answer)>,
        status: Option<StatusCode>,
    ) {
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
        layer = denial.bill.name,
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
