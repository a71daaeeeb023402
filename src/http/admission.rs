//! What is left to do for a request that has been let through.

use std::fmt;

use http::HeaderMap;
use http::response::Parts;

use super::fields::Fields;
use super::grant::{Grant, Grants};
use super::settings::{RefundFn, Settings};
use crate::OwnedPermit;
use crate::backend::ClientKey;
use crate::sync::Arc;

/// A request's place under the in-flight limit, if there is one. It moves on to the response's body.
pub(super) type Permit = Option<Box<OwnedPermit<ClientKey>>>;

/// A request that [`Gate::check`](super::Gate::check) has let through.
///
/// Call [`finish`](Self::finish) when the response's head is ready, and keep this until its body has
/// been sent: the request counts as in flight until then.
#[derive(Default)]
#[must_use]
pub struct Admission {
    pub(super) fields: Fields,
    pub(super) permit: Permit,
    /// Boxed, so that a request with none of it moves fewer bytes.
    rest: Option<Box<Rest>>,
}

#[derive(Default)]
struct Rest {
    grants: Grants,
    refund_if: Option<Arc<RefundFn>>,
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

    /// `passes` shows the response to the gate's test, if there is one.
    #[inline(always)]
    pub(super) fn refund_if(&mut self, passes: impl FnOnce(&RefundFn) -> bool) {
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
