//! The trait that a back end implements.

use std::any::Any;
use std::fmt::Debug;
use std::pin::Pin;

use super::answer::{Answer, Failure};
use super::ask::Ask;
use super::key::ClientKey;
use super::permit::BackendPermit;
use crate::{Quota, Receipt};

/// An answer that takes time.
pub type Pending<'a, T = Answer> = Pin<Box<dyn Future<Output = Result<T, Failure>> + Send + 'a>>;

/// A keeper of one bucket for each client.
///
/// For each charge the gate calls [`decide_now`](Self::decide_now), and then, if that gave no
/// answer, [`decide`](Self::decide). When a request has several charges and one is denied, the gate
/// undoes the others with [`refund`](Self::refund).
pub trait Backend: Any + Debug + Send + Sync {
    /// Decides without I/O and without waiting, if that can be done: from memory, from tokens that
    /// are held already, or from a recent denial. If it gives `None`, it must have taken nothing.
    fn decide_now(&self, _ask: Ask<'_>) -> Option<Answer> {
        None
    }

    /// Takes the tokens or denies them, after waiting up to [`Ask::max_wait`] if the quota has a
    /// queue. The future is dropped if the client leaves, and must then give up its place.
    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a>;

    /// Decides several charges in one step, all or nothing, if it can: in one round trip, say.
    ///
    /// Each charge comes with its back end, the first of which is `self`; cast the others to
    /// `&dyn Any` to see what they are. None of the charges may wait. The future gives an answer
    /// for each, in order. If any is a denial, it must have taken nothing at all, and the grants
    /// beside it are ignored. After `None`, the gate decides each charge by itself.
    fn decide_together<'a>(
        &'a self,
        _charges: &'a [(&'a dyn Backend, Ask<'a>)],
    ) -> Option<Pending<'a, Vec<Answer>>> {
        None
    }

    /// Decides from what is still known while the back end cannot be reached, such as a denial whose
    /// retry time has not come. After `None`, the fallback decides.
    fn decide_offline(&self, _ask: Ask<'_>) -> Option<Answer> {
        None
    }

    /// Gives back up to [`Ask::cost`] tokens of an earlier grant, but no more than the grant still
    /// costs. It must not block: start a task if it takes I/O.
    fn refund(&self, ask: Ask<'_>, receipt: Receipt);

    /// Takes [`Ask::cost`] tokens after the fact, into debt if need be. It must not block either.
    fn charge(&self, ask: Ask<'_>) -> Result<(), Failure>;

    /// Makes the grant that `receipt` is for cost [`Ask::cost`] after all, under the quota of the
    /// receipt. It must not block. By default it [refunds](Self::refund) or
    /// [charges](Self::charge) the difference.
    fn settle(&self, ask: Ask<'_>, receipt: Receipt) -> Result<(), Failure> {
        let difference = ask.with_cost(ask.cost.abs_diff(receipt.cost()));
        if ask.cost > receipt.cost() {
            return self.charge(difference);
        }
        self.refund(difference, receipt);
        Ok(())
    }

    /// Takes a permit for one request in flight, counted across all servers. The future gives
    /// `None` if the client has `max` permits out already, and must do nothing until it is polled.
    ///
    /// By default a back end keeps no permits and gives no future. The gate then counts the
    /// requests of its own process.
    fn try_acquire_permit(
        &self,
        _key: &ClientKey,
        _max: u32,
    ) -> Option<Pending<'static, Option<BackendPermit>>> {
        None
    }

    /// The quota for a request from this client, with or without a `plan`. The fallback applies it.
    fn quota(&self, key: &ClientKey, plan: Option<&Quota>) -> Quota;
}
