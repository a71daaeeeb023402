//! How each limit stands after a decision, for those who tell their clients.

use smallvec::SmallVec;

use super::Account;
use crate::algorithm::{Algorithm, Part};
use crate::model::quota::Limit;

/// One [`Standing`] for each limit of the quota in force, in its order.
pub(crate) type Report = SmallVec<[Standing; 1]>;

pub(crate) use crate::model::standing::LimitStanding as Standing;

impl Standing {
    #[inline(always)]
    pub(crate) fn of<A: Algorithm>(
        limit: Limit,
        (algorithm, state, now): Part<'_, A>,
        queued: u128,
    ) -> Self {
        let standing = algorithm.standing(state, now);
        let remaining = u128::from(standing.remaining).saturating_sub(queued) as u64;
        let next = (remaining + 1).min(limit.burst());
        Self {
            limit,
            remaining,
            next: algorithm.wait(state, now, queued + u128::from(next)),
            full: standing.reset,
        }
    }
}

impl Account<'_> {
    /// Replaces the contents of `report`, so that an operation which runs again leaves only its last.
    #[inline(always)]
    pub(crate) fn report(&mut self, report: &mut Report) {
        report.clear();
        let queued = self.books.queued();
        let meters = self.rule.meters(self.now).zip(&mut self.books.states);
        for (((meter, now), state), &limit) in meters.zip(self.rule.quota.limits()) {
            report.push(Standing::of(limit, (meter, state, now), queued));
        }
    }
}
