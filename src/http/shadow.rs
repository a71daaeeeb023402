//! Shadow mode: deciding and reporting charges without making the request depend on them.

use smallvec::SmallVec;
use tokio::runtime::Handle;

use super::admission::Admission;
use super::attempt::{self, Attempt};
use super::demand::Demand;
use super::fault::Fault;
use super::grant::Grant;
use super::head::{Head, WithPeer};
use super::in_flight::InFlight;
use super::report::{IN_FLIGHT, Report};
use super::settings::Settings;
use crate::backend::{Answer, Debit};
use crate::sync::Arc;

/// What the request has been given before its shadowed charges are decided.
struct Advance {
    /// One for each charge, if the gate keeps them.
    grants: Vec<Grant>,
    in_flight: Option<InFlight>,
}

/// Decides a demand all or nothing, as if it were enforced. A decision that takes time, in a queue
/// or on Redis, goes on in a task while the request is served.
pub(super) fn decide(
    settings: &Arc<Settings>,
    head: &dyn Head,
    Demand { debits, permits }: &Demand<'_>,
    admission: &mut Admission,
) {
    let is_kept = |debit: &&Debit<'_>| settings.keeps_grants() && !debit.ask.checks_block;
    let advance = Advance {
        grants: (debits
            .iter()
            .filter(is_kept)
            .map(|debit| Grant::new(debit, None)))
        .collect(),
        in_flight: (!permits.is_empty()).then(InFlight::default),
    };
    for grant in &advance.grants {
        admission.keep(settings, grant.clone());
    }
    let mut answers: SmallVec<[_; 2]> = debits.iter().map(|_| Answer::open()).collect();
    let attempt = match &advance.in_flight {
        None => attempt::tokens(settings, debits, &mut answers),
        Some(holder) => {
            admission.in_flight().keep(holder.clone());
            attempt::permits_and_tokens(settings, permits, holder, debits, &mut answers)
        }
    };
    let report = Report::shadowed(settings, head);
    let deciding = match attempt {
        Attempt::Granted | Attempt::Refused => return advance.conclude(report, debits, &answers),
        Attempt::NoPermit(fault) => return advance.refuse_permit(report, fault),
        Attempt::Later(deciding) => deciding,
    };
    let (settings, mut head) = (settings.clone(), WithPeer::copy(head));
    // The copy must not keep the request in flight for a gate in front.
    head.parts.extensions.remove::<InFlight>();
    let task = async move {
        let decided = deciding.await;
        let report = Report::shadowed(&settings, &head);
        match decided {
            Ok(decided) => advance.conclude(report, &decided.debits(), &decided.answers),
            Err(fault) => advance.refuse_permit(report, fault),
        }
    };
    match Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn(task)),
        Err(_) => tracing::error!(target: "penstock::http", "shadow mode needs a tokio runtime"),
    }
}

impl Advance {
    fn conclude(self, report: Report<'_>, debits: &[Debit<'_>], answers: &[Answer]) {
        let charged = (debits.iter().zip(answers)).filter(|(debit, _)| !debit.ask.checks_block);
        for (grant, (_, answer)) in self.grants.iter().zip(charged) {
            grant.decided(answer.clone());
        }
        match report.refused(debits, answers) {
            None => report.admitted(debits, answers),
            Some(_) => self.end(),
        }
    }

    fn refuse_permit(self, report: Report<'_>, fault: Fault) {
        report.fault(IN_FLIGHT, fault);
        self.end();
    }

    /// When enforcing, this request would be over by now.
    fn end(self) {
        self.in_flight.inspect(InFlight::release);
    }
}
