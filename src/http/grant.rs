//! What an admitted request has paid, for settling its real cost later.

use std::fmt;

use crate::Standing;
use crate::backend::{Answer, ClientKey, Debit, Failure, OwnedDebit};
use crate::sync::{Arc, Mutex};

/// The charges that a request has paid, in the order given. With
/// [`Gate::attach_grants`](super::Gate::attach_grants), handlers find it in the request's extensions.
///
/// It is empty for an exempt request. Behind several gates, it holds the grants of all.
#[derive(Clone, Debug, Default)]
pub struct Grants(pub(super) Vec<Grant>);

impl Grants {
    /// The grant of the first charge.
    pub fn first(&self) -> Option<&Grant> {
        self.0.first()
    }

    /// The grant of the charge, or the gate, that has this name.
    pub fn named(&self, name: &str) -> Option<&Grant> {
        self.iter().find(|grant| grant.name() == Some(name))
    }

    /// Each grant. Those in shadow mode come last.
    pub fn iter(&self) -> std::slice::Iter<'_, Grant> {
        self.0.iter()
    }

    /// These grants, after those of the gates in front.
    pub(super) fn after(mut self, earlier: Option<Self>) -> Self {
        self.0
            .splice(..0, earlier.into_iter().flat_map(|grants| grants.0));
        self
    }
}

impl<'a> IntoIterator for &'a Grants {
    type Item = &'a Grant;
    type IntoIter = std::slice::Iter<'a, Grant>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

/// One charge that a request, or a call to a provider, has paid. Its clones are the same grant, and may outlive the request.
#[derive(Clone)]
pub struct Grant(Arc<Paid>);

struct Paid {
    debit: OwnedDebit,
    settlement: Mutex<Settlement>,
}

/// The limiter is corrected when both are known. In shadow mode, the answer may come second.
#[derive(Default)]
struct Settlement {
    answer: Option<Answer>,
    real_cost: Option<u64>,
}

impl Grant {
    pub(super) fn new(debit: &Debit<'_>, answer: Option<Answer>) -> Self {
        let real_cost = None;
        Self(Arc::new(Paid {
            debit: debit.into(),
            settlement: Mutex::new(Settlement { answer, real_cost }),
        }))
    }

    /// The client that paid.
    pub fn key(&self) -> &ClientKey {
        &self.0.debit.key
    }

    /// The tokens that were asked for when the request came in.
    pub fn cost(&self) -> u64 {
        self.0.debit.cost
    }

    /// The charge's name, or else the gate's.
    pub fn name(&self) -> Option<&str> {
        self.0.debit.name.as_deref()
    }

    /// How the bucket stood just after the decision. In shadow mode the request does not wait for
    /// that, so it may be `None`.
    pub fn standing(&self) -> Option<Standing> {
        Some(self.0.settlement.lock().answer.as_ref()?.standing.clone())
    }

    /// Makes the request cost `real_cost` after all. If that is more, the rest is charged, into debt
    /// if need be. If it is less, the rest is refunded, as far as the grant still costs anything.
    ///
    /// It is right however late it comes, under the quota that the request was charged by.
    /// A grant is settled once: later calls, and [`refund_if`](super::Gate::refund_if), do nothing.
    /// It fails if the debt would be more than the limit can hold. On Redis the correction is made
    /// in the background, and `RedisLimiter::flush` waits for it.
    pub fn settle(&self, real_cost: u64) -> Result<(), Failure> {
        self.update(|it| {
            it.real_cost
                .is_none()
                .then(|| it.real_cost = Some(real_cost))
        })
    }

    /// Gives a grant in shadow mode the answer that the request did not wait for.
    pub(super) fn decided(&self, answer: Answer) {
        // The handler has gone on, so there is nobody to tell of a failure.
        let _ = self.update(|it| it.answer.is_none().then(|| it.answer = Some(answer)));
    }

    /// `change` gives `None` if it changed nothing.
    fn update(&self, change: impl FnOnce(&mut Settlement) -> Option<()>) -> Result<(), Failure> {
        let mut settlement = self.0.settlement.lock();
        let due = change(&mut settlement).and(settlement.real_cost);
        let Some((cost, answer)) = due.zip(settlement.answer.clone()) else {
            return Ok(());
        };
        drop(settlement);
        let Debit { store, ask, .. } = self.0.debit.borrowed();
        store.settle(ask, answer, cost)
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("key", self.key())
            .field("cost", &self.cost())
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}
