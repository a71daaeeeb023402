//! From a request's charges to what it asks of the limiters: tokens, and permits in flight.

use smallvec::SmallVec;

use super::charge::Charge;
use super::fault::Fault;
use super::head::Head;
use super::in_flight::PermitAsk;
use super::settings::Settings;
use crate::Lookup;
use crate::backend::{Ask, Bill, ClientKey, KeyRef, OwnedBill, Store};

/// What a request has to get, all or nothing.
#[derive(Default)]
pub(super) struct Demand<'a> {
    /// At most one for each bucket.
    pub(super) bills: SmallVec<[Bill<'a>; 3]>,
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
    pub(super) fn add(&mut self, bill: Bill<'a>, max_in_flight: Option<u32>) -> Result<(), Fault> {
        let (store, key) = (bill.store, bill.ask.key);
        if let Some(max) = max_in_flight {
            match self.permits.iter_mut().find(|it| it.key == key) {
                _ if max == 0 => return Err(Fault::NoneInFlight),
                Some(same) => same.max = same.max.min(max),
                None => self.permits.push(PermitAsk { store, key, max }),
            }
        }
        match self.bills.iter_mut().find(|it| is_for(it, &bill, key)) {
            Some(same) if same.ask.quota != bill.ask.quota => return Err(Fault::QuotasDiffer),
            Some(Bill { ask, .. }) => {
                // Only `unlimited` holds `u64::MAX`, so a sum that stops there never fits either.
                ask.cost = ask.cost.saturating_add(bill.ask.cost);
                ask.reserve = ask.reserve.max(bill.ask.reserve);
            }
            None => self.bills.push(bill),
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
            let plain = |bill: &Bill<'a>| KeyRef::from(bill.ask.key.client);
            let is_seen =
                |bill: &Bill<'a>| (self.bills.iter()).any(|other| is_for(other, bill, plain(bill)));
            let Some(&scoped) = self.bills.iter().find(|bill| !is_seen(bill)) else {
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
            let check = Bill {
                ask,
                plan: None,
                ..scoped
            };
            self.bills.insert(0, check);
        }
    }

    /// If one of several is denied, the others are given back, and that takes their receipts.
    pub(super) fn ask_for_receipts(&mut self) {
        if self.bills.len() > 1 {
            (self.bills.iter_mut()).for_each(|bill| bill.ask.needs_standing = true);
        }
    }
}

/// Whether `bill` is for `key` in the limiter of `other`.
fn is_for(bill: &Bill<'_>, other: &Bill<'_>, key: KeyRef<'_>) -> bool {
    bill.ask.key == key && bill.store.is(other.store)
}

/// A [`Demand`] that outlives its request's head.
pub(super) struct OwnedDemand {
    bills: Vec<OwnedBill>,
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
            bills: demand.bills.iter().map(OwnedBill::from).collect(),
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
            bills: self.bills.iter().map(OwnedBill::borrowed).collect(),
            permits: permits.collect(),
        }
    }
}
