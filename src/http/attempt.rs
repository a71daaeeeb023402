//! Asking the limiters for a demand: first the permits, then the tokens.

use std::pin::Pin;

use super::fault::Fault;
use super::in_flight::{InFlight, PermitAsk, RemotePermit};
use super::settings::Settings;
use crate::Lookup;
use crate::backend::{Answer, Debit, Decided, Group, Progress, decide_now};

pub(super) enum Attempt {
    Granted,
    /// No tokens are taken, and the answers say why.
    Refused,
    /// A permit was refused, so no tokens are taken.
    NoPermit(Fault),
    /// It takes time, in a queue or on a back end. Dropping the future takes no tokens.
    Later(Deciding),
}

/// Fails, and takes no tokens, if a permit is refused.
pub(super) type Deciding = Pin<Box<dyn Future<Output = Result<Decided, Fault>> + Send>>;

/// Asks for the tokens of `debits`, and fills in their `answers` unless that takes time.
#[inline(always)]
pub(super) fn tokens(settings: &Settings, debits: &[Debit<'_>], answers: &mut [Answer]) -> Attempt {
    match decide_now(debits, answers) {
        Progress::Granted => Attempt::Granted,
        Progress::Refused => Attempt::Refused,
        Progress::Open => Attempt::Later(go_on(settings, debits, answers)),
    }
}

#[inline(never)]
fn go_on(settings: &Settings, debits: &[Debit<'_>], answers: &mut [Answer]) -> Deciding {
    let group = Group::new(debits, answers, settings.store.usual_when_down());
    Box::pin(async { Ok(group.decide().await) })
}

/// Like [`tokens`], after taking `permits` into `holder`.
pub(super) fn permits_and_tokens(
    settings: &Settings,
    permits: &[PermitAsk<'_>],
    holder: &InFlight,
    debits: &[Debit<'_>],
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
        return tokens(settings, debits, answers);
    }
    // A client that is known to have no tokens must not cost the back end a call for a permit.
    if decide_now(debits, answers) == Progress::Refused {
        return Attempt::Refused;
    }
    let (local, holder) = (settings.local_permits.clone(), holder.clone());
    let group = Group::new(debits, answers, when_down);
    Attempt::Later(Box::pin(async move {
        for permit in remote {
            permit.take(&local, &holder).await?;
        }
        Ok(group.decide().await)
    }))
}
