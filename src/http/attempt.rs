//! Asking the limiters for a demand: first the permits, then the tokens.

use std::pin::Pin;

use super::fault::Fault;
use super::in_flight::{InFlight, PermitAsk, RemotePermit};
use super::settings::Settings;
use crate::Lookup;
use crate::backend::{Answer, Bill, Group, OwnedBill, Progress, decide_now};

pub(super) enum Attempt {
    Granted,
    /// No tokens are taken, and the answers say why.
    Refused,
    /// A permit was refused, so no tokens were asked for.
    NoPermit(Fault),
    /// It takes time, in a queue or on a back end. Dropping the future takes no tokens.
    Later(Deciding),
}

/// Fails if a permit is refused.
pub(super) type Deciding = Pin<Box<dyn Future<Output = Result<Decided, Fault>> + Send>>;

/// An answer for each bill. If any is a refusal, no tokens are taken.
pub(super) struct Decided {
    bills: Vec<OwnedBill>,
    pub(super) answers: Vec<Answer>,
}

impl Decided {
    pub(super) fn bills(&self) -> Vec<Bill<'_>> {
        self.bills.iter().map(OwnedBill::borrowed).collect()
    }
}

/// Asks for the tokens of `bills`, and fills in their `answers` unless that takes time.
#[inline(always)]
pub(super) fn tokens(settings: &Settings, bills: &[Bill<'_>], answers: &mut [Answer]) -> Attempt {
    match decide_now(bills, answers) {
        Progress::Granted => Attempt::Granted,
        Progress::Refused => Attempt::Refused,
        Progress::Open => Attempt::Later(go_on(settings, bills, answers)),
    }
}

#[inline(never)]
fn go_on(settings: &Settings, bills: &[Bill<'_>], answers: &mut [Answer]) -> Deciding {
    let group = Group::new(bills, answers, settings.store.usual_when_down());
    Box::pin(async {
        let (bills, answers) = group.decide().await;
        Ok(Decided { bills, answers })
    })
}

/// Like [`tokens`], after taking `permits` into `holder`.
pub(super) fn permits_and_tokens(
    settings: &Settings,
    permits: &[PermitAsk<'_>],
    holder: &InFlight,
    bills: &[Bill<'_>],
    answers: &mut [Answer],
) -> Attempt {
    let (mut remote, when_down) = (Vec::new(), settings.store.usual_when_down());
    for &PermitAsk { store, key, max } in permits {
        let owned = key.to_key();
        if let Some(answer) = store.try_acquire_permit(&owned, max, when_down) {
            let key = owned;
            remote.push(RemotePermit { answer, key, max });
        } else if let Err(fault) = settings.local_permits.take(key, max, holder) {
            return Attempt::NoPermit(fault);
        }
    }
    if remote.is_empty() {
        return tokens(settings, bills, answers);
    }
    let (local, holder) = (settings.local_permits.clone(), holder.clone());
    let bills: Vec<_> = bills.iter().map(OwnedBill::from).collect();
    Attempt::Later(Box::pin(async move {
        for permit in remote {
            permit.take(&local, &holder).await?;
        }
        let answers = vec![Answer::open(); bills.len()];
        let mut decided = Decided { bills, answers };
        let borrowed: Vec<_> = decided.bills.iter().map(OwnedBill::borrowed).collect();
        if decide_now(&borrowed, &mut decided.answers) == Progress::Open {
            let group = Group::new(&borrowed, &mut decided.answers, when_down);
            (_, decided.answers) = group.decide().await;
        }
        Ok(decided)
    }))
}
