//! The way of a request through the gate: from its head to its charges, and from the limiters'
//! answers to a reply or an admission. Every adapter drives [`decide`] and [`Waiting`].

use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use super::admission::Admission;
use super::attempt::{self, Attempt, Deciding};
use super::charge::{Action, Charge};
use super::demand::{self, Demand, OwnedDemand};
use super::fault::Fault;
use super::grant::Grant;
use super::head::Head;
use super::in_flight::PermitAsk;
use super::reply::{self, Reply};
use super::report::{IN_FLIGHT, Refusal, Report};
use super::settings::Settings;
use super::shadow;
use crate::backend::{Answer, Debit, KeyRef};
use crate::sync::{Arc, Mutex};

pub(super) enum Step {
    Pass,
    Refuse(Reply),
    Wait(Box<Waiting>),
}

/// Decides a request as far as that takes no time, and fills in its `admission`.
#[inline(always)]
pub(super) fn decide(
    settings: &Arc<Settings>,
    head: &impl Head,
    admission: &mut Admission,
) -> Step {
    if !settings.has_one_plain_charge() {
        return decide_charges(settings, head, admission);
    }
    let debits = match demand::resolve(settings, head, const { &Charge::cost(1) }, 1) {
        Ok(debit) => [debit],
        Err(fault) => return refuse(settings, head, settings.name.as_deref(), fault),
    };
    let mut answer = Answer::open();
    let answers = std::slice::from_mut(&mut answer);
    let attempt = attempt::tokens(settings, &debits, answers);
    conclude(settings, head, attempt, &debits, answers, admission)
}

/// Collects a request's charges, and sorts them into those enforced and those in shadow mode.
#[inline(never)]
fn decide_charges(settings: &Arc<Settings>, head: &impl Head, admission: &mut Admission) -> Step {
    let request = settings.request(head);
    let chosen = settings.per_request.iter().map(|choose| choose(&request));
    let mut charges: SmallVec<[_; 2]> = chosen.collect();
    if charges.is_empty() {
        charges.push(Charge::cost(1));
    }
    let each = || charges.iter().flat_map(Charge::each);
    let shadow_scopes: SmallVec<[_; 3]> = each().map(Charge::shadow_scope).collect();

    let (mut enforced, mut shadowed) = (Demand::default(), Demand::default());
    let mut shadow_fault = None;
    for (charge, shadow_scope) in each().zip(&shadow_scopes) {
        let is_shadow = settings.is_shadow || charge.is_shadow;
        let demand = if is_shadow {
            &mut shadowed
        } else {
            &mut enforced
        };
        let added = match charge.action {
            Action::Exempt => continue,
            Action::Refuse(status) => Err(Fault::Refused(status)),
            Action::Take(cost) => {
                demand::resolve(settings, head, charge, cost).and_then(|mut debit| {
                    debit.ask.key.scope = shadow_scope.as_deref().or(debit.ask.key.scope);
                    demand.add(debit, charge.max_in_flight)
                })
            }
        };
        match added {
            Ok(()) => {}
            Err(fault) if is_shadow => _ = shadow_fault.get_or_insert((charge, fault)),
            Err(fault) => return refuse(settings, head, settings.name_of(charge), fault),
        }
    }
    if let Some((charge, fault)) = shadow_fault {
        Report::shadowed(settings, head).fault(settings.name_of(charge), fault);
        shadowed = Demand::default();
    }
    let Some(first) = enforced.debits.first().or(shadowed.debits.first()) else {
        if shadow_fault.is_none() {
            Report::of_gate(settings, head).exempt(settings.name_of(&charges[0]));
        }
        return Step::Pass;
    };
    let key = KeyRef::from(first.ask.key.client);
    let own = if settings.is_shadow {
        &mut shadowed
    } else {
        &mut enforced
    };
    if let Some(max) = settings.max_in_flight {
        let store = &settings.store;
        own.add_usual_permit(PermitAsk { store, key, max });
    }
    own.add_block_checks();
    enforced.ask_for_receipts();
    shadowed.ask_for_receipts();
    enforce(settings, head, &enforced, &shadowed, admission)
}

/// Charges in shadow mode come last, since a request that is refused pays nothing.
fn enforce(
    settings: &Arc<Settings>,
    head: &dyn Head,
    Demand { debits, permits }: &Demand<'_>,
    shadowed: &Demand<'_>,
    admission: &mut Admission,
) -> Step {
    let mut answers: SmallVec<[_; 3]> = debits.iter().map(|_| Answer::open()).collect();
    let attempt = match &permits[..] {
        [] => attempt::tokens(settings, debits, &mut answers),
        _ => {
            let holder = admission.in_flight();
            attempt::permits_and_tokens(settings, permits, holder, debits, &mut answers)
        }
    };
    let mut step = conclude(settings, head, attempt, debits, &answers, admission);
    match &mut step {
        _ if shadowed.debits.is_empty() => {}
        Step::Pass => shadow::decide(settings, head, shadowed, admission),
        Step::Wait(waiting) => waiting.shadowed = Some(shadowed.into()),
        Step::Refuse(_) => {}
    }
    step
}

#[inline(always)]
fn conclude(
    settings: &Settings,
    head: &dyn Head,
    attempt: Attempt,
    debits: &[Debit<'_>],
    answers: &[Answer],
    admission: &mut Admission,
) -> Step {
    match attempt {
        Attempt::Granted => {
            if settings.needs_standing() {
                admit(settings, head, debits, answers, admission);
            }
            Step::Pass
        }
        Attempt::Refused => {
            refusal(settings, head, debits, answers).map_or(Step::Pass, Step::Refuse)
        }
        Attempt::NoPermit(fault) => refuse(settings, head, IN_FLIGHT, fault),
        Attempt::Later(deciding) => Step::Wait(Waiting::new(deciding)),
    }
}

/// Hands the grants to the headers, the handler and the hooks.
#[inline]
fn admit(
    settings: &Settings,
    head: &dyn Head,
    debits: &[Debit<'_>],
    answers: &[Answer],
    admission: &mut Admission,
) {
    for (debit, answer) in debits.iter().zip(answers) {
        if debit.ask.checks_block {
            continue;
        }
        (admission.fields).add(settings.headers, debit.name, &answer.standing, None);
        if settings.keeps_grants() {
            admission.keep(settings, Grant::new(debit, Some(answer.clone())));
        }
    }
    Report::of_gate(settings, head).admitted(debits, answers);
}

/// The reply, if any of the `answers` is a refusal.
#[inline(never)]
fn refusal(
    settings: &Settings,
    head: &dyn Head,
    debits: &[Debit<'_>],
    answers: &[Answer],
) -> Option<Reply> {
    Some(
        match Report::of_gate(settings, head).refused(debits, answers)? {
            Refusal::Denial(denial) => reply::to_denial(settings, &denial, debits, answers),
            Refusal::Fault(fault) => reply::to_fault(head, fault),
        },
    )
}

#[cold]
fn refuse(settings: &Settings, head: &dyn Head, name: Option<&str>, fault: Fault) -> Step {
    Report::of_gate(settings, head).fault(name, fault);
    Step::Refuse(reply::to_fault(head, fault))
}

/// A request that could not be decided at once. Dropping it takes no tokens.
pub(super) struct Waiting {
    /// The mutex is never contended: it keeps the adapters' futures `Sync`.
    deciding: Mutex<Deciding>,
    shadowed: Option<OwnedDemand>,
}

impl Waiting {
    #[inline(never)]
    fn new(deciding: Deciding) -> Box<Self> {
        Box::new(Self {
            deciding: Mutex::new(deciding),
            shadowed: None,
        })
    }

    /// Gives [`Step::Pass`], with `admission` filled in, or [`Step::Refuse`].
    pub(super) fn poll(
        &mut self,
        settings: &Arc<Settings>,
        context: &mut Context<'_>,
        head: &dyn Head,
        admission: &mut Admission,
    ) -> Poll<Step> {
        let decided = match ready!(self.deciding.lock().as_mut().poll(context)) {
            Ok(decided) => decided,
            Err(fault) => return Poll::Ready(refuse(settings, head, IN_FLIGHT, fault)),
        };
        let debits = decided.debits();
        if let Some(reply) = refusal(settings, head, &debits, &decided.answers) {
            return Poll::Ready(Step::Refuse(reply));
        }
        admit(settings, head, &debits, &decided.answers, admission);
        if let Some(shadowed) = &self.shadowed {
            shadow::decide(settings, head, &shadowed.borrowed(), admission);
        }
        Poll::Ready(Step::Pass)
    }
}
