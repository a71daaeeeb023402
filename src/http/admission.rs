//! What is left to do for a request that has been let through.

use std::fmt;

use http::response::Parts;
use http::{Extensions, HeaderMap};

use super::decide::Step;
use super::fields::Fields;
use super::grant::{Grant, Grants};
use super::in_flight::InFlight;
use super::settings::{RefundFn, Settings};
use crate::sync::Arc;

/// A request that [`Gate::check`](super::Gate::check) has let through.
///
/// Call [`finish`](Self::finish) when the response's head is ready, and keep this until its body has
/// been sent: the request counts as in flight until then.
#[derive(Default)]
#[must_use]
pub struct Admission {
    pub(super) fields: Fields,
    /// Boxed, so that a request with none of it moves fewer bytes.
    rest: Option<Box<Rest>>,
}

#[derive(Default)]
struct Rest {
    grants: Grants,
    refund_if: Option<Arc<RefundFn>>,
    in_flight: Option<InFlight>,
}

/// A request's extensions, in any framework's type.
pub(super) trait ExtensionSink {
    /// Inserts what `make` gives for the value that was there.
    fn replace<T: Clone + Send + Sync + 'static>(&mut self, make: impl FnOnce(Option<T>) -> T);
}

impl ExtensionSink for &mut Extensions {
    fn replace<T: Clone + Send + Sync + 'static>(&mut self, make: impl FnOnce(Option<T>) -> T) {
        let value = make(self.remove());
        self.insert(value);
    }
}

impl Admission {
    /// What the request has paid, if the gate was built with
    /// [`attach_grants`](super::Gate::attach_grants).
    pub fn grants(&self) -> Grants {
        self.rest
            .as_ref()
            .map(|rest| rest.grants.clone())
            .unwrap_or_default()
    }

    /// Applies [`refund_if`](super::Gate::refund_if), and gives the headers to append to the response.
    pub fn finish(&mut self, response: &Parts) -> HeaderMap {
        self.refund_if(|test| test(response));
        let mut headers = HeaderMap::new();
        self.fields.write(&mut headers);
        headers
    }

    pub(super) fn keep(&mut self, settings: &Settings, grant: Grant) {
        let rest = self.rest.get_or_insert_default();
        rest.refund_if.clone_from(&settings.refund_if);
        rest.grants.0.push(grant);
    }

    /// The holder of the request's permits.
    pub(super) fn in_flight(&mut self) -> &InFlight {
        let rest = self.rest.get_or_insert_default();
        rest.in_flight.get_or_insert_default()
    }

    #[inline]
    pub(super) fn take_in_flight(&mut self) -> Option<InFlight> {
        self.rest.as_mut()?.in_flight.take()
    }

    /// A refused request is no longer in flight.
    pub(super) fn end_if_refused(&mut self, step: &Step) {
        if let Step::Refuse(_) = step {
            self.take_in_flight().inspect(InFlight::release);
        }
    }

    /// Gives the handler the grants and the permits, with those of the gates in front.
    #[inline]
    pub(super) fn attach<S: ExtensionSink>(
        &self,
        settings: &Settings,
        extensions: impl FnOnce() -> S,
    ) {
        if settings.attaches_grants || self.rest.is_some() {
            self.attach_to(settings, extensions());
        }
    }

    #[inline(never)]
    fn attach_to(&self, settings: &Settings, mut extensions: impl ExtensionSink) {
        if settings.attaches_grants {
            extensions.replace(|earlier| self.grants().after(earlier));
        }
        if let Some(own) = self.rest.as_ref().and_then(|rest| rest.in_flight.as_ref()) {
            extensions.replace(|earlier: Option<InFlight>| {
                earlier.into_iter().for_each(|earlier| own.keep(earlier));
                own.clone()
            });
        }
    }

    /// `passes` shows the response to the gate's test, if there is one.
    #[inline]
    pub(super) fn refund_if(&self, passes: impl FnOnce(&RefundFn) -> bool) {
        if let Some(rest) = &self.rest
            && rest.refund_if.as_deref().is_some_and(passes)
        {
            // Only a cost above the grant's can fail.
            rest.grants.iter().for_each(|grant| drop(grant.settle(0)));
        }
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut admission = f.debug_struct("Admission");
        admission
            .field("grants", &self.grants())
            .finish_non_exhaustive()
    }
}
