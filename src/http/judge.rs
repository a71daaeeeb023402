//! The way of a request through the gate: from its head to its charges, and from the limiters'
//! answers to a reply or an admission. Every adapter is a thin driver of [`judge`] and [`Hold`].

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use super::admission::Admission;
use super::charge::{Action, Charge};
use super::fault::Fault;
use super::grant::Grant;
use super::head::Head;
use super::reply::{self, Reply};
use super::report::{Refusal, Report};
use super::settings::Settings;
use super::shadow;
use crate::InFlightLimiter;
use crate::backend::{
    Answer, Ask, Bill, ClientKey, Group, KeyRef, OwnedBill, Progress, decide_now,
};
use crate::sync::{Arc, Mutex};

pub(super) enum Step {
    Pass,
    Refuse(Reply),
    Hold(Box<Hold>),
}

type Bills<'a> = SmallVec<[Bill<'a>; 3]>;

/// Decides a request as far as that takes no time, and fills in its `admission`.
#[inline(always)]
pub(super) fn judge(settings: &Arc<Settings>, head: &impl Head, admission: &mut Admission) -> Step {
    if !settings.per_request.is_empty() || settings.is_shadow {
        return judge_charges(settings, head, admission);
    }
    match bill(settings, head, const { &Charge::cost(1) }, 1) {
        Ok(bill) => decide(
            settings,
            head,
            (&[bill], &mut [Answer::open()]),
            &[],
            admission,
        ),
        Err(fault) => refuse(settings, head, settings.name.as_deref(), fault),
    }
}

/// Collects a request's charges, and sorts them into those enforced and those in shadow mode.
#[inline(never)]
fn judge_charges(settings: &Arc<Settings>, head: &impl Head, admission: &mut Admission) -> Step {
    let request = settings.request(head);
    let chosen = settings.per_request.iter().map(|choose| choose(&request));
    let mut charges: SmallVec<[_; 2]> = chosen.collect();
    if charges.is_empty() {
        charges.push(Charge::cost(1));
    }
    let (mut enforced, mut shadowed, mut shadow_fault) = (Bills::new(), Bills::new(), None);
    for charge in charges.iter().flat_map(Charge::each) {
        let made = match charge.action {
            Action::Take(cost) => bill(settings, head, charge, cost),
            Action::Refuse(status) => Err(Fault::Refused(status)),
            Action::Exempt => continue,
        };
        match (made, settings.is_shadow || charge.is_shadow) {
            (Ok(bill), false) => add(&mut enforced, bill),
            (Ok(bill), true) => add(&mut shadowed, bill),
            (Err(fault), false) => return refuse(settings, head, name(settings, charge), fault),
            (Err(fault), true) => _ = shadow_fault.get_or_insert((name(settings, charge), fault)),
        }
    }
    if let Some((name, fault)) = shadow_fault {
        report(settings, head, true).fault(name, fault);
        shadowed.clear();
    } else if enforced.is_empty() && shadowed.is_empty() {
        report(settings, head, settings.is_shadow).exempt(name(settings, &charges[0]));
    }
    // Giving a grant back takes its receipt.
    for bills in [&mut enforced, &mut shadowed]
        .into_iter()
        .filter(|bills| bills.len() > 1)
    {
        bills
            .iter_mut()
            .for_each(|bill| bill.ask.needs_standing = true);
    }
    let mut answers: SmallVec<[_; 3]> = enforced.iter().map(|_| Answer::open()).collect();
    decide(
        settings,
        head,
        (&enforced, &mut answers),
        &shadowed,
        admission,
    )
}

#[inline(always)]
fn bill<'a>(
    settings: &'a Settings,
    head: &'a impl Head,
    charge: &'a Charge,
    cost: u64,
) -> Result<Bill<'a>, Fault> {
    let mut key = match &charge.key {
        Some(key) => settings.keying.checked(key.borrowed())?,
        None => settings.keying.usual(head)?,
    };
    if let scope @ Some(_) = charge.scope.as_deref() {
        key = settings.keying.checked(KeyRef { scope, ..key })?;
    }
    Ok(Bill {
        store: charge.store.as_ref().unwrap_or(&settings.store),
        ask: Ask {
            key,
            cost,
            quota: charge.quota.as_deref(),
            max_wait: settings.max_wait,
            reserve: 0,
            checks_block: false,
            always_waits: false,
            needs_standing: settings.needs_standing(),
        },
        name: name(settings, charge),
        plan: charge.quota.as_ref(),
    })
}

#[inline(always)]
fn name<'a>(settings: &'a Settings, charge: &'a Charge) -> Option<&'a str> {
    charge.name.as_deref().or(settings.name.as_deref())
}

/// Two charges on one bucket become one, so that the wait is right for their sum.
fn add<'a>(bills: &mut Bills<'a>, bill: Bill<'a>) {
    let is_same = |it: &&mut Bill<'a>| it.ask.key == bill.ask.key && it.store.is(bill.store);
    let Some(same) = bills.iter_mut().find(is_same) else {
        return bills.push(bill);
    };
    // No quota but `unlimited` holds `u64::MAX`, so a sum that stops there never fits either.
    same.ask.cost = same.ask.cost.saturating_add(bill.ask.cost);
    if bill.plan.is_some() {
        (same.ask.quota, same.plan) = (bill.ask.quota, bill.plan);
    }
}

#[inline(always)]
fn decide(
    settings: &Arc<Settings>,
    head: &impl Head,
    (bills, answers): (&[Bill<'_>], &mut [Answer]),
    shadowed: &[Bill<'_>],
    admission: &mut Admission,
) -> Step {
    if let Some(limiter) = &settings.in_flight
        && let Some(first) = bills.first().or(shadowed.first())
        && let Some(step) = enter(settings, head, (limiter, first.ask.key), admission)
    {
        return step;
    }
    match decide_now(bills, answers) {
        Progress::Granted => {
            admit(settings, head, (bills, answers), shadowed, admission);
            Step::Pass
        }
        Progress::Refused => {
            refusal(settings, head, bills, answers).map_or(Step::Pass, Step::Refuse)
        }
        Progress::Open => Step::Hold(Hold::new(settings, bills, answers, shadowed)),
    }
}

/// Takes a permit of the in-flight limit, or says what becomes of a request that gets none.
#[inline(never)]
fn enter(
    settings: &Settings,
    head: &dyn Head,
    (limiter, key): (&Arc<InFlightLimiter<ClientKey>>, KeyRef<'_>),
    admission: &mut Admission,
) -> Option<Step> {
    const POLICY: Option<&str> = Some("in-flight");
    if let Ok(permit) = limiter.try_acquire_owned(&KeyRef::from(key.client)) {
        admission.permit = Some(Box::new(permit));
        return None;
    }
    if settings.is_shadow {
        report(settings, head, true).fault(POLICY, Fault::TooManyInFlight);
        return Some(Step::Pass);
    }
    Some(refuse(settings, head, POLICY, Fault::TooManyInFlight))
}

/// Charges in shadow mode are decided only now, since a request that is refused pays nothing.
#[inline(always)]
fn admit(
    settings: &Arc<Settings>,
    head: &dyn Head,
    (bills, answers): (&[Bill<'_>], &[Answer]),
    shadowed: &[Bill<'_>],
    admission: &mut Admission,
) {
    for (bill, answer) in bills.iter().zip(answers) {
        admission
            .fields
            .add(settings.headers, bill.name, &answer.standing, None);
        if settings.keeps_grants() {
            admission.keep(settings, Grant::new(bill, Some(answer.clone())));
        }
    }
    report(settings, head, false).admitted(bills, answers);
    if !shadowed.is_empty() {
        shadow::decide(settings, head, shadowed, admission);
    }
}

/// The reply, if any of the `answers` is a refusal.
#[inline(never)]
fn refusal(
    settings: &Settings,
    head: &dyn Head,
    bills: &[Bill<'_>],
    answers: &[Answer],
) -> Option<Reply> {
    Some(
        match report(settings, head, false).refused(bills, answers)? {
            Refusal::Denial(denial) => reply::to_denial(settings, &denial, bills, answers),
            Refusal::Fault(fault) => reply::to_fault(head, fault),
        },
    )
}

#[cold]
fn refuse(settings: &Settings, head: &dyn Head, name: Option<&str>, fault: Fault) -> Step {
    report(settings, head, false).fault(name, fault);
    Step::Refuse(reply::to_fault(head, fault))
}

#[inline(always)]
fn report<'a>(settings: &'a Settings, head: &'a dyn Head, is_shadow: bool) -> Report<'a> {
    Report {
        settings,
        request: settings.request(head),
        is_shadow,
    }
}

type Decided = (Vec<OwnedBill>, Vec<Answer>);

/// The wait of a request that could not be decided at once. Dropping it takes no tokens.
pub(super) struct Hold {
    pub(super) settings: Arc<Settings>,
    /// The mutex is never contended: it keeps the adapters' futures `Sync`.
    deciding: Mutex<Pin<Box<dyn Future<Output = Decided> + Send>>>,
    shadowed: Vec<OwnedBill>,
}

impl Hold {
    #[inline(never)]
    fn new(
        settings: &Arc<Settings>,
        bills: &[Bill<'_>],
        answers: &mut [Answer],
        shadowed: &[Bill<'_>],
    ) -> Box<Self> {
        let group = Group::new(bills, answers, settings.store.usual_when_down());
        Box::new(Self {
            settings: settings.clone(),
            deciding: Mutex::new(Box::pin(group.decide())),
            shadowed: shadowed.iter().map(OwnedBill::from).collect(),
        })
    }

    /// Gives the reply to a request that is refused, or else fills in its `admission`.
    pub(super) fn poll(
        &mut self,
        context: &mut Context<'_>,
        head: &dyn Head,
        admission: &mut Admission,
    ) -> Poll<Option<Reply>> {
        let (bills, answers) = ready!(self.deciding.lock().as_mut().poll(context));
        let bills: Bills<'_> = bills.iter().map(OwnedBill::borrowed).collect();
        let reply = refusal(&self.settings, head, &bills, &answers);
        if reply.is_some() {
            admission.permit = None;
        } else {
            let shadowed: Bills<'_> = self.shadowed.iter().map(OwnedBill::borrowed).collect();
            admit(
                &self.settings,
                head,
                (&bills, &answers),
                &shadowed,
                admission,
            );
        }
        Poll::Ready(reply)
    }
}
