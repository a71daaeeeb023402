//! From a request's charges to what it asks of the limiters: tokens, and permits in flight.

use smallvec::SmallVec;

use super::charge::Charge;
use super::fault::Fault;
use super::head::Head;
use super::in_flight::PermitAsk;
use super::settings::Settings;
use crate::Lookup;
use crate::backend::{Ask, ClientKey, Debit, KeyRef, OwnedDebit, Store};

/// What a request has to get, all or nothing.
#[derive(Default)]
pub(super) struct Demand<'a> {
    /// At most one for each bucket.
    pub(super) debits: SmallVec<[Debit<'a>; 3]>,
    /// At most one for each key.
    pub(super) permits: SmallVec<[PermitAsk<'a>; 1]>,
}

/// Fills in what `charge` leaves to the gate's settings.
#[inline(always)]
pub(super) fn resolve<'a>(
    settings: &'a Settings,
    head: &'a impl Head,
    charge: &'a Charge,
    cost: u64,
) -> Result<Debit<'a>, Fault> {
    let mut key = match &charge.key {
        Some(key) => settings.keying.checked(key.borrowed())?,
        None => settings.keying.usual(head)?,
    };
    if let scope @ Some(_) = charge.scope.as_deref() {
        key = settings.keying.checked(KeyRef { scope, ..key })?;
    }
    Ok(Debit {
        store: charge.store.as_ref().unwrap_or(&settings.store),
        ask: Ask {
            key,
            cost,
            quota: charge.quota.as_deref(),
            max_wait: settings.max_wait,
            reserve: charge.reserve,
            needs_standing: settings.needs_standing(),
            checks_block: false,
            always_waits: false,
        },
        name: settings.name_of(charge),
        plan: charge.quota.as_ref(),
    })
}

impl<'a> Demand<'a> {
    /// Two charges on one bucket become one, so that the wait is right for their sum.
    pub(super) fn add(
        &mut self,
        debit: Debit<'a>,
        max_in_flight: Option<u32>,
    ) -> Result<(), Fault> {
        let (store, key) = (debit.store, debit.ask.key);
        if let Some(max) = max_in_flight {
            match self.permits.iter_mut().find(|it| it.key == key) {
                _ if max == 0 => return Err(Fault::NoneInFlight),
                Some(same) => same.max = same.max.min(max),
                None => self.permits.push(PermitAsk { store, key, max }),
            }
        }
        match self.debits.iter_mut().find(|it| is_for(it, &debit, key)) {
            Some(same) if same.ask.quota != debit.ask.quota => return Err(Fault::QuotasDiffer),
            Some(Debit { ask, .. }) => {
                // Only `unlimited` holds `u64::MAX`, so a sum that stops there never fits either.
                ask.cost = ask.cost.saturating_add(debit.ask.cost);
                ask.reserve = ask.reserve.max(debit.ask.reserve);
            }
            None => self.debits.push(debit),
        }
        Ok(())
    }

    /// Applies the gate's own limit in flight, unless a charge has set one for the same key.
    pub(super) fn add_usual_permit(&mut self, usual: PermitAsk<'a>) {
        if self.permits.iter().all(|it| it.key != usual.key) {
            self.permits.push(usual);
        }
    }

    /// A block on a client covers its scopes. So where only a scope is charged, this puts a look
    /// at the client's plain key in front of the charges.
    pub(super) fn add_block_checks(&mut self) {
        loop {
            let plain = |debit: &Debit<'a>| KeyRef::from(debit.ask.key.client);
            let is_seen = |debit: &Debit<'a>| {
                (self.debits.iter()).any(|other| is_for(other, debit, plain(debit)))
            };
            let Some(&scoped) = self.debits.iter().find(|debit| !is_seen(debit)) else {
                return;
            };
            let ask = Ask {
                key: plain(&scoped),
                cost: 0,
                quota: None,
                reserve: 0,
                checks_block: true,
                ..scoped.ask
            };
            let check = Debit {
                ask,
                plan: None,
                ..scoped
            };
            self.debits.insert(0, check);
        }
    }

    /// Tokens are given back if another charge or a permit is refused, and that takes their receipt.
    pub(super) fn ask_for_receipts(&mut self) {
        if self.debits.len() + self.permits.len() > 1 {
            (self.debits.iter_mut()).for_each(|debit| debit.ask.needs_standing = true);
        }
    }
}

/// Whether `debit` is for `key` in the limiter of `other`.
fn is_for(debit: &Debit<'_>, other: &Debit<'_>, key: KeyRef<'_>) -> bool {
    debit.ask.key == key && debit.store.is(other.store)
}

/// A [`Demand`] that outlives its request's head.
pub(super) struct OwnedDemand {
    debits: Vec<OwnedDebit>,
    permits: Vec<OwnedPermitAsk>,
}

struct OwnedPermitAsk {
    store: Store,
    key: ClientKey,
    max: u32,
}

impl From<&Demand<'_>> for OwnedDemand {
    fn from(demand: &Demand<'_>) -> Self {
        let own = |ask: &PermitAsk<'_>| OwnedPermitAsk {
            store: ask.store.clone(),
            key: ask.key.to_key(),
            max: ask.max,
        };
        Self {
            debits: demand.debits.iter().map(OwnedDebit::from).collect(),
            permits: demand.permits.iter().map(own).collect(),
        }
    }
}

impl OwnedDemand {
    pub(super) fn borrowed(&self) -> Demand<'_> {
        let permits = self.permits.iter().map(|ask| PermitAsk {
            store: &ask.store,
            key: ask.key.borrowed(),
            max: ask.max,
        });
        Demand {
            debits: self.debits.iter().map(OwnedDebit::borrowed).collect(),
            permits: permits.collect(),
        }
    }
}
