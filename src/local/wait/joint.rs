//! One caller's wait in several lines, which ends when it is first and due in all of them.
//!
//! It has the same number in each line, so of any two callers the same one is ahead wherever they
//! meet. The one with the lowest number is thus first in all its lines: there is no deadlock, and
//! everyone's turn comes. While it is first, no other caller can take the tokens that it waits for.

use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::waiting::{Place, Progress, Wait, is_final};
use crate::local::account::{Mode, Patience, Ticket, Turn};
use crate::local::claim::{Claim, Rollback, by_claim, take_all};
use crate::model::decision::{Decision, Granted};
use crate::model::standing::Standing;
use crate::model::time::Now;

pub(crate) struct JointWait<'a> {
    claims: &'a [&'a dyn Claim],
    /// One for each claim, once the wait has begun. A cost of 0 needs no place in line.
    places: SmallVec<[Place; 2]>,
}

impl<'a> JointWait<'a> {
    pub(crate) fn new(claims: &'a [&'a dyn Claim]) -> Self {
        let places = SmallVec::new();
        Self { claims, places }
    }

    /// Joins each line or looks again. Gives the nanoseconds for which every claim has been due.
    fn look(&mut self, number: u64, waker: &Waker) -> Result<u64, Progress> {
        let (mut overdue, mut timer) = (Some(u64::MAX), None::<u64>);
        for (index, (claim, place)) in self.claims.iter().zip(&mut self.places).enumerate() {
            if claim.cost() == 0 {
                continue;
            }
            match place.step(
                (claim.line(), claim.cost(), Patience::Joint(number)),
                waker,
                |_| (),
            ) {
                Turn::Done(decision) => {
                    return Err(Progress::Done(
                        decision.map_err(|denied| by_claim(index, denied)),
                    ));
                }
                Turn::Wait(_, time) => {
                    (overdue, timer) = (None, timer.into_iter().chain(time).min())
                }
                Turn::Due(_, nanos) => overdue = overdue.min(Some(nanos)),
            }
        }
        overdue.ok_or(Progress::Pending(timer.map(Duration::from_nanos)))
    }

    /// Takes every claim, dated alike. `None` if a charge, a block or a new quota came in between.
    fn serve(&mut self, overdue: u64) -> Option<Decision> {
        let mut dates = SmallVec::<[Now; 2]>::new();
        for (claim, place) in self.claims.iter().zip(&self.places) {
            let rollback = Rollback(self.claims, &dates);
            let mut date = place.ticket.is_none().then(Now::default);
            if let Some(ticket) = place.ticket {
                claim.line().with_account(false, &mut |account| {
                    if account.serve_joint(ticket, overdue) {
                        date = Some(account.now.before(account.backdated));
                        claim.keep(&mut || {
                            let mut standing = Standing::default();
                            account.report(&mut standing);
                            standing
                        });
                    }
                });
            }
            let date = date?;
            rollback.cancel();
            dates.push(date);
        }
        let mut all = Granted::UNLIMITED;
        for (claim, place) in self.claims.iter().zip(&mut self.places) {
            if let Some(ticket) = place.ticket.take() {
                claim
                    .line()
                    .with_account(false, &mut |account| all = all.and(account.finish(ticket)));
            }
        }
        Some(Ok(all))
    }
}

impl Wait for JointWait<'_> {
    fn step(&mut self, waker: &Waker) -> Progress {
        if self.places.is_empty() {
            if let Some(decision) = Some(take_all(self.claims, Mode::InTurn)).filter(is_final) {
                return Progress::Done(decision);
            }
            self.places.resize_with(self.claims.len(), Place::default);
            if let Err(done @ Progress::Done(_)) = self.look(Ticket::draw_number(), waker) {
                return done;
            }
        }
        loop {
            // Every place has its number by now.
            match self.look(0, waker).map(|overdue| self.serve(overdue)) {
                Ok(Some(decision)) => return Progress::Done(decision),
                Ok(None) => {}
                Err(progress) => return progress,
            }
        }
    }

    #[cfg(all(feature = "tokio", feature = "async"))]
    fn follows_tokio(&self) -> bool {
        self.claims
            .iter()
            .any(|claim| claim.line().time().is_tokio())
    }
}

impl Drop for JointWait<'_> {
    fn drop(&mut self) {
        for (claim, place) in self.claims.iter().zip(&mut self.places) {
            place.leave(claim.line());
        }
    }
}
