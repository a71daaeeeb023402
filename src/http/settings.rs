//! What a gate has been told to do.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http::response::Parts;

use super::charge::Charge;
use super::denial::Denial;
use super::event::Event;
use super::fields::Headers;
use super::head::Head;
use super::in_flight::LocalPermits;
use super::keying::Keying;
use super::request::RequestHead;
use crate::backend::Store;
use crate::sync::Arc;

type ChargeFn = dyn Fn(&RequestHead<'_>) -> Charge + Send + Sync;
type EventFn = dyn Fn(&Event<'_>) + Send + Sync;
pub(super) type DenialFn<R> = dyn Fn(&Denial<'_>) -> R + Send + Sync;
pub(super) type RefundFn = dyn Fn(&Parts) -> bool + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) store: Store,
    pub(super) keying: Keying,
    pub(super) headers: Headers,
    pub(super) name: Option<Box<str>>,
    pub(super) max_wait: Duration,
    pub(super) max_in_flight: Option<u32>,
    pub(super) local_permits: LocalPermits,
    pub(super) is_shadow: bool,
    pub(super) attaches_grants: bool,
    pub(super) per_request: Vec<Arc<ChargeFn>>,
    pub(super) refund_if: Option<Arc<RefundFn>>,
    pub(super) on_decision: Vec<Arc<EventFn>>,
    pub(super) on_denied: Vec<Arc<DenialFn<()>>>,
    pub(super) denial_body: Option<(HeaderValue, Arc<DenialFn<Bytes>>)>,
}

impl Settings {
    pub(super) fn new(store: Store) -> Self {
        Self {
            store,
            keying: Keying::default(),
            headers: Headers::default(),
            name: None,
            max_wait: Duration::from_secs(30),
            max_in_flight: None,
            local_permits: LocalPermits::default(),
            is_shadow: false,
            attaches_grants: false,
            per_request: Vec::new(),
            refund_if: None,
            on_decision: Vec::new(),
            on_denied: Vec::new(),
            denial_body: None,
        }
    }

    /// Whether each request costs its usual key one token, and nothing else.
    #[inline]
    pub(super) fn has_one_plain_charge(&self) -> bool {
        self.per_request.is_empty() && !self.is_shadow && self.max_in_flight.is_none()
    }

    #[inline]
    pub(super) fn name_of<'a>(&'a self, charge: &'a Charge) -> Option<&'a str> {
        charge.name.as_deref().or(self.name.as_deref())
    }

    /// Whether a request's grants are needed after it is admitted.
    #[inline]
    pub(super) fn keeps_grants(&self) -> bool {
        self.attaches_grants || self.refund_if.is_some()
    }

    /// Whether anything reads the standing of a grant.
    #[inline]
    pub(super) fn needs_standing(&self) -> bool {
        self.headers != Headers::None || self.keeps_grants() || !self.on_decision.is_empty()
    }

    #[inline]
    pub(super) fn request<'a>(&'a self, head: &'a dyn Head) -> RequestHead<'a> {
        let keying = &self.keying;
        RequestHead { head, keying }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("store", &self.store)
            .field("keying", &self.keying)
            .field("headers", &self.headers)
            .field("name", &self.name)
            .field("max_wait", &self.max_wait)
            .field("max_in_flight", &self.max_in_flight)
            .field("is_shadow", &self.is_shadow)
            .finish_non_exhaustive()
    }
}
