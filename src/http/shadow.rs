//! Shadow mode: deciding and reporting charges without making the request depend on them.

use smallvec::SmallVec;
use tokio::runtime::Handle;

use super::admission::Admission;
use super::grant::Grant;
use super::head::{Head, WithPeer};
use super::report::Report;
use super::settings::Settings;
use crate::backend::{Answer, Bill, Group, OwnedBill, Progress, decide_now};
use crate::sync::Arc;

/// Decides `bills` all or nothing, as if they were enforced. A decision that takes time, in a queue
/// or on Redis, goes on in a task while the request is served.
pub(super) fn decide(
    settings: &Arc<Settings>,
    head: &dyn Head,
    bills: &[Bill<'_>],
    admission: &mut Admission,
) {
    let mut answers: SmallVec<[_; 2]> = bills.iter().map(|_| Answer::open()).collect();
    let progress = decide_now(bills, &mut answers);
    let kept = bills.iter().filter(|_| settings.keeps_grants());
    let grants: Vec<_> = kept.map(|bill| Grant::new(bill, None)).collect();
    grants
        .iter()
        .for_each(|grant| admission.keep(settings, grant.clone()));
    if progress == Progress::Refused && settings.is_shadow {
        // When enforcing, this request would be over by now.
        admission.permit = None;
    }
    if progress != Progress::Open {
        return conclude(settings, head, (bills, &answers), &grants);
    }
    let group = Group::new(bills, &mut answers, settings.store.usual_when_down());
    let (settings, head) = (settings.clone(), WithPeer::copy(head));
    let task = async move {
        let (bills, answers) = group.decide().await;
        let bills: Vec<_> = bills.iter().map(OwnedBill::borrowed).collect();
        conclude(&settings, &head, (&bills, &answers), &grants);
    };
    match Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn(task)),
        Err(_) => tracing::error!(target: "penstock::http", "shadow mode needs a tokio runtime"),
    }
}

fn conclude(
    settings: &Settings,
    head: &dyn Head,
    (bills, answers): (&[Bill<'_>], &[Answer]),
    grants: &[Grant],
) {
    for (grant, answer) in grants.iter().zip(answers) {
        grant.decided(answer.clone());
    }
    let report = Report {
        settings,
        request: settings.request(head),
        is_shadow: true,
    };
    if report.refused(bills, answers).is_none() {
        report.admitted(bills, answers);
    }
}
