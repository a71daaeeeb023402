//! Taking from several limiters, all or nothing.

use smallvec::SmallVec;

use crate::account::{Manner, Receipt};
use crate::model::decision::{Decision, Denied, Granted};
use crate::store::{Intent, Place};

/// A cost at one limiter, for [`try_acquire_all`]. It is made by
/// [`Limiter::claim`](crate::Limiter::claim) or [`KeyedLimiter::claim`](crate::KeyedLimiter::claim).
#[allow(private_bounds)]
pub trait Claim: Steps {}

pub(crate) trait Steps {
    fn check(&self) -> Result<(), Denied>;
    fn take(&self) -> (Decision, Receipt);
    fn take_for_good(&self) -> Decision;
    fn undo(&self, receipt: &Receipt);
}

pub(crate) struct Cost<P>(pub(crate) P, pub(crate) u64);

impl<P: Place> Claim for Cost<P> {}

impl<P: Place> Steps for Cost<P> {
    fn check(&self) -> Result<(), Denied> {
        // A cost of 0 reads the balance by the fastest path.
        match self.0.decide(0, Manner::Try) {
            Ok(granted) if granted.remaining >= self.1 => Ok(()),
            _ => self.0.update(Intent::Look, |account| account.check(self.1)),
        }
    }

    fn take(&self) -> (Decision, Receipt) {
        self.0
            .update(Intent::Change, |account| account.take_with_receipt(self.1))
    }

    fn take_for_good(&self) -> Decision {
        self.0.decide(self.1, Manner::Try)
    }

    fn undo(&self, receipt: &Receipt) {
        self.0
            .update(Intent::Change, |account| account.undo(receipt));
    }
}

/// Takes every claim, or none: this user's limit and the global one, say.
///
/// A denial reports the longest wait, and [`Denied::claim_index`] says whose it is. A grant reports
/// the fewest tokens left.
///
/// All the claims are checked before any is taken. If another thread empties one in between, those
/// already taken are put back, except in a bucket that has changed again since: there, this call's
/// cost is lost. Nothing is ever over-granted. Put the most contended limiter last, since the last
/// claim is never put back. Several limits on one key are better joined by
/// [`Quota::and`](crate::Quota::and), which is exact.
///
/// ```
/// use penstock::{KeyedLimiter, Limiter, Quota, try_acquire_all};
///
/// let users = KeyedLimiter::<String>::new(Quota::per_hour(10))?;
/// let global = Limiter::new(Quota::per_hour(3))?;
///
/// let denied = try_acquire_all(&[&users.claim("alice", 5), &global.claim(5)]).unwrap_err();
/// assert_eq!(denied.claim_index(), 1);
/// assert_eq!(users.available("alice"), 10);
/// # Ok::<(), penstock::Error>(())
/// ```
pub fn try_acquire_all(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    let by = |index: usize, denied| Denied {
        claim: index as u32,
        ..denied
    };
    let denial = |index: usize| Some(by(index, claims[index].check().err()?));
    // Taking the first claim checks it, so it needs a look only to find the longest wait.
    if let Some(later) = (1..claims.len()).filter_map(denial).reduce(Denied::and) {
        return Err(denial(0).map_or(later, |first| first.and(later)));
    }
    let Some((last, others)) = claims.split_last() else {
        return Ok(Granted::UNLIMITED);
    };
    let (mut granted, mut receipts) = (Granted::UNLIMITED, SmallVec::<[_; 2]>::new());
    let taken = others.iter().try_for_each(|claim| {
        let (decision, receipt) = claim.take();
        granted = granted.and(decision?);
        receipts.push(receipt);
        Ok(())
    });
    match taken.and_then(|()| last.take_for_good()) {
        Ok(last) => Ok(granted.and(last)),
        Err(denied) => {
            let taken = claims.iter().zip(&receipts).rev();
            taken.for_each(|(claim, receipt)| claim.undo(receipt));
            Err(by(receipts.len(), denied))
        }
    }
}
