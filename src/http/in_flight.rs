//! Limits on the requests that a client has in progress.

use std::any::Any;
use std::fmt;

use smallvec::SmallVec;

use super::fault::Fault;
use crate::InFlightLimiter;
use crate::backend::{BackendPermit, ClientKey, KeyRef, PermitAnswer, Store};
use crate::sync::{Arc, Mutex, OnceLock};

/// Keeps a request counted as in flight, until the last clone is dropped.
///
/// The gate holds one until the response's body ends. A WebSocket or a background job goes on after
/// that, out of any layer's sight, so each request under [`max_in_flight`](super::Gate::max_in_flight)
/// also has a clone in its extensions. Move it into the task that does the work. An exempt request
/// has none.
///
/// ```
/// use axum::Extension;
/// use penstock::http::InFlight;
///
/// async fn start_job(Extension(in_flight): Extension<InFlight>) -> &'static str {
///     tokio::spawn(async move {
///         // ... the work ...
///         drop(in_flight);
///     });
///     "started"
/// }
/// ```
#[derive(Clone, Default)]
pub struct InFlight(Arc<Mutex<SmallVec<[BackendPermit; 1]>>>);

impl InFlight {
    /// Keeps `permit` for as long as the request is in flight.
    pub(super) fn keep(&self, permit: impl Any + Send + Sync) {
        self.0.lock().push(Box::new(permit));
    }

    /// Gives back every permit now, whatever clones there are.
    pub(super) fn release(&self) {
        let permits = std::mem::take(&mut *self.0.lock());
        drop(permits);
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").finish_non_exhaustive()
    }
}

/// A request for one of a key's `max` permits.
#[derive(Clone, Copy)]
pub(super) struct PermitAsk<'a> {
    /// It counts the permits if it can. Otherwise this process does.
    pub(super) store: &'a Store,
    pub(super) key: KeyRef<'a>,
    pub(super) max: u32,
}

/// This process's count of permits, built at its first use. Clones share it.
#[derive(Clone, Debug, Default)]
pub(super) struct LocalPermits(Arc<OnceLock<Arc<InFlightLimiter<ClientKey>>>>);

impl LocalPermits {
    pub(super) fn take(&self, key: KeyRef<'_>, max: u32, holder: &InFlight) -> Result<(), Fault> {
        let build = || InFlightLimiter::new(u32::MAX).expect("that limit is in range");
        let limiter = self.0.get_or_init(|| Arc::new(build()));
        let permit = limiter.try_acquire_up_to(&key, max);
        holder.keep(permit.map_err(|_| Fault::TooManyInFlight)?);
        Ok(())
    }
}

/// A permit that a back end has been asked for.
pub(super) struct RemotePermit<F> {
    pub(super) answer: F,
    pub(super) key: ClientKey,
    pub(super) max: u32,
}

impl<F: Future<Output = PermitAnswer>> RemotePermit<F> {
    /// `local` counts in the back end's place, if that is down.
    pub(super) async fn take(self, local: &LocalPermits, holder: &InFlight) -> Result<(), Fault> {
        match self.answer.await {
            PermitAnswer::Granted(permit) => holder.keep(permit),
            PermitAnswer::CountLocally => local.take(self.key.borrowed(), self.max, holder)?,
            PermitAnswer::Waived => {}
            PermitAnswer::AtCapacity => return Err(Fault::TooManyInFlight),
            PermitAnswer::Unavailable => return Err(Fault::BackendDown),
            PermitAnswer::Invalid => return Err(Fault::InvalidCharge),
        }
        Ok(())
    }
}
