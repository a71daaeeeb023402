//! One caller's wait in several lines, which ends when it is first and due in all of them.
//!
//! It has the same position in each line, so of any two callers the same one is ahead wherever they
//! meet. The earliest is thus first in all its lines, and there is no deadlock.
//!
//! A caller who stayed at the head of one line while it waited in another would stall the first.
//! So it *stands aside* from a line, and later comes back to its position, unless its other claims
//! are due within the longest wait that it has had at the head of that line. It is not starved by
//! that: a line that makes it stand aside has set a new longest wait, so those only grow until it
//! stays in every line. Where it stays and is due, others may still take the tokens beyond its own.

use std::task::Waker;

use smallvec::SmallVec;

use super::waiting::{Place, Progress, Wait, is_final};
use crate::local::account::{Joining, Mode, OpenAccount, Position, Turn};
use crate::local::claim::{Claim, by_claim, take_all, take_each};
use crate::model::decision::{Denied, Granted};
use crate::model::standing::Standing;
use crate::model::time::Now;

pub(crate) struct JointWait<'a> {
    claims: &'a [&'a dyn Claim],
    /// Its position in every line, once the wait has begun.
    position: Option<Position>,
    /// One for each claim. A cost of 0 needs no place in line.
    places: SmallVec<[JointPlace; 2]>,
}

#[derive(Default)]
struct JointPlace {
    place: Place,
    /// The longest wait that it has had at the head of this line, in nanoseconds.
    longest_wait: u64,
    is_first: bool,
}

/// What the lines that have been looked at say, in nanoseconds.
struct Outlook {
    /// Until it is due in all of them, or `u64::MAX` if it is not first in one.
    wait: u64,
    /// For how long it has been due in all those that it stayed in.
    overdue: u64,
}

impl<'a> JointWait<'a> {
    pub(crate) fn new(claims: &'a [&'a dyn Claim]) -> Self {
        Self {
            claims,
            position: None,
            places: SmallVec::new(),
        }
    }

    /// Looks at the lines that it is in, and then joins those in which it should be.
    fn look(&mut self, how: Joining, waker: &Waker) -> Result<Outlook, Denied> {
        let (mut wait, mut overdue) = (0, u64::MAX);
        for joins in [false, true] {
            for (index, (claim, own)) in self.claims.iter().zip(&mut self.places).enumerate() {
                let (line, request) = (claim.line(), claim.request());
                let stays_aside = matches!(how, Joining::Again(_)) && own.longest_wait < wait;
                if request.cost == 0 || own.place.ticket.is_none() != joins || joins && stays_aside
                {
                    continue;
                }
                let turn = own.place.step(line, request, how, waker, |_| ());
                own.is_first = !matches!(turn, Turn::Behind(_));
                match turn {
                    Turn::Done(Err(denied)) => return Err(by_claim(index, denied)),
                    Turn::Done(Ok(_)) => unreachable!("a joint waiter serves itself"),
                    Turn::Behind(_) => wait = u64::MAX,
                    Turn::Early(_, nanos) => {
                        let nanos = nanos.clamp(1, u64::MAX - 1);
                        (wait, own.longest_wait) = (wait.max(nanos), own.longest_wait.max(nanos));
                    }
                    Turn::Due(..) if joins => {}
                    Turn::Due(_, nanos) => overdue = overdue.min(nanos),
                }
            }
        }
        Ok(Outlook { wait, overdue })
    }

    /// Leaves the lines that it would hold up during `wait`, and says when to look again.
    fn stand_aside(&mut self, wait: u64) -> Progress {
        for (claim, own) in self.claims.iter().zip(&mut self.places) {
            if own.is_first && own.longest_wait < wait {
                own.place.leave(claim.line());
            }
        }
        Progress::Pending(self.places.iter().filter_map(|own| own.place.timer).min())
    }

    /// Takes every claim, dated alike. `None` if a charge, a block or a new quota came in between.
    fn serve(&mut self, overdue: u64) -> Option<Granted> {
        let serve = |index: usize, claim: &dyn Claim| {
            let Some(ticket) = self.places[index].place.ticket else {
                return Ok(Now::default());
            };
            let mut date = Err(());
            claim.line().with_account(false, &mut |account| {
                if account.serve_joint(ticket, overdue) {
                    date = Ok(account.now.before(account.backdated));
                    claim.keep(&mut || {
                        let mut standing = Standing::default();
                        account.report(&mut standing);
                        standing
                    });
                }
            });
            date
        };
        take_each(self.claims, serve).ok()?;
        let mut all = Granted::UNLIMITED;
        for (claim, own) in self.claims.iter().zip(&mut self.places) {
            if let Some(ticket) = own.place.ticket.take() {
                let mut finish =
                    |account: &mut OpenAccount<'_>| all = all.and(account.finish(ticket));
                claim.line().with_account(false, &mut finish);
            }
        }
        Some(all)
    }
}

impl Wait for JointWait<'_> {
    fn step(&mut self, waker: &Waker) -> Progress {
        loop {
            let how = match self.position {
                Some(position) => Joining::Again(position),
                None => {
                    let decision = take_all(self.claims, Mode::InTurn);
                    if is_final(&decision) {
                        return Progress::Done(decision);
                    }
                    self.places
                        .resize_with(self.claims.len(), JointPlace::default);
                    let reserves = self.claims.iter().map(|claim| claim.request().reserve);
                    Joining::Jointly(
                        *self
                            .position
                            .insert(Position::last(reserves.max().flatten())),
                    )
                }
            };
            match self.look(how, waker) {
                Err(denied) => return Progress::Done(Err(denied)),
                Ok(Outlook { wait: 0, overdue }) => {
                    if let Some(granted) = self.serve(overdue) {
                        return Progress::Done(Ok(granted));
                    }
                }
                Ok(Outlook { wait, .. }) => return self.stand_aside(wait),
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
        for (claim, own) in self.claims.iter().zip(&mut self.places) {
            own.place.leave(claim.line());
        }
    }
}
