//! What a request is charged, and to whom.

use std::borrow::Cow;

use http::StatusCode;

use crate::Quota;
use crate::backend::{ClientKey, Store};
use crate::sync::Arc;

/// What one request costs, whose bucket pays, and in which limiter. The answer of a
/// [`per_request`](super::Gate::per_request) closure.
///
/// ```
/// use std::sync::Arc;
///
/// use penstock::KeyedLimiter;
/// use penstock::http::{Charge, ClientKey, Gate};
///
/// let everyone = Arc::new(KeyedLimiter::new("5000/s".parse()?)?);
/// let gate = Gate::new("10/s".parse()?)?.per_request(move |_request| {
///     let global = Charge::cost(1).key(ClientKey::GLOBAL).limiter(everyone.clone());
///     Charge::cost(1).name("address").and(global.name("global"))
/// });
/// # Ok::<(), penstock::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Charge {
    pub(super) action: Action,
    pub(super) key: Option<ClientKey>,
    pub(super) scope: Option<Cow<'static, str>>,
    pub(super) store: Option<Store>,
    pub(super) quota: Option<Arc<Quota>>,
    pub(super) name: Option<Cow<'static, str>>,
    pub(super) reserve: u64,
    pub(super) max_in_flight: Option<u32>,
    pub(super) is_shadow: bool,
    /// The charges that come before this one. They have none before them.
    pub(super) earlier: Vec<Self>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Take(u64),
    Exempt,
    Refuse(StatusCode),
}

impl Charge {
    /// This many tokens, from the gate's usual key and limiter.
    pub const fn cost(tokens: u64) -> Self {
        Self::new(Action::Take(tokens))
    }

    /// No charge. A request with no other goes through uncounted, with no rate-limit headers.
    pub const fn exempt() -> Self {
        Self::new(Action::Exempt)
    }

    /// Refuses the request with this status, as for a block list. None of its charges is taken.
    pub const fn refuse(status: StatusCode) -> Self {
        Self::new(Action::Refuse(status))
    }

    /// Charges this key in place of the gate's usual one.
    pub fn key(mut self, key: impl Into<ClientKey>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Charges a separate bucket that the same client has for this scope, such as a route.
    ///
    /// Each scope gives every client another bucket, so take it from a fixed set and not from the
    /// text of the request. A block on the client, in the same limiter, covers all its scopes.
    pub fn scope(mut self, scope: impl Into<Cow<'static, str>>) -> Self {
        self.scope = Some(scope.into());
        self
    }

    /// Charges this limiter in place of the gate's own.
    pub fn limiter(mut self, limiter: impl Into<Store>) -> Self {
        self.store = Some(limiter.into());
        self
    }

    /// Applies a plan's quota in place of the limiter's. When a client's plan changes, what it has
    /// spent carries over. Pass an `Arc` to spare a copy for each request.
    ///
    /// A bucket has one quota at a time. To add a limit beside the client's usual one, give the
    /// charge a [`scope`](Self::scope) too. A request gets a 500 if its charges on one bucket do not
    /// all name the same quota, or if a quota is out of range.
    pub fn quota(mut self, quota: impl Into<Arc<Quota>>) -> Self {
        self.quota = Some(quota.into());
        self
    }

    /// Names the policy in replies and events, in place of the gate's name. In replies, a byte that
    /// is not printable ASCII is percent-encoded.
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Admits the request only if it leaves `reserve` tokens for others, so that as the bucket runs
    /// low, the requests with the largest reserve are refused first. In a queue, it waits behind
    /// every request with a smaller one. The cost and the reserve together must fit the burst.
    pub fn background(mut self, reserve: u64) -> Self {
        self.reserve = reserve;
        self
    }

    /// Limits the requests in progress for this charge's key and scope. Without a scope, that takes
    /// the place of [`Gate::max_in_flight`](super::Gate::max_in_flight) for this client.
    ///
    /// If the charge's limiter is on Redis, the count is the whole fleet's. 0 gets the request a 500.
    pub fn max_in_flight(mut self, requests: u32) -> Self {
        self.max_in_flight = Some(requests);
        self
    }

    /// Counts and reports this charge without enforcing it. See [`Gate::shadow`](super::Gate::shadow).
    ///
    /// It never draws on an enforced bucket: it is counted in the scope `~shadow`, or in
    /// `~shadow:export` if it has the scope `export`. A request that an enforced charge refuses does
    /// not pay it. One that this charge would refuse is served, and so pays the enforced ones.
    pub fn shadow(mut self) -> Self {
        self.is_shadow = true;
        self
    }

    /// Adds another charge. The request pays all of them, or is refused and pays none.
    ///
    /// The methods that modify a charge apply to the last one. Two charges on one bucket add up.
    ///
    /// Charges are taken in order, and given back if a later one is denied. For that moment other
    /// requests see the tokens as taken, so put the limit that most clients share last. A request
    /// that waits in one charge's queue pays the others when its turn comes, and if one of them is
    /// denied then, it gets the awaited tokens back. On Redis the charges take one round trip where
    /// their keys may share a script, and are otherwise sent at the same time.
    pub fn and(mut self, mut next: Self) -> Self {
        let mut earlier = std::mem::take(&mut self.earlier);
        earlier.push(self);
        earlier.append(&mut next.earlier);
        next.earlier = earlier;
        next
    }

    /// Each of the charges that were joined, in order.
    pub(super) fn each(&self) -> impl Iterator<Item = &Self> {
        self.earlier.iter().chain([self])
    }

    /// The scope in which this charge is counted, if it is in shadow mode by itself.
    pub(super) fn shadow_scope(&self) -> Option<Cow<'static, str>> {
        const SHADOW: &str = "~shadow";
        let scope = || (self.scope.as_deref()).or_else(|| self.key.as_ref()?.scope());
        self.is_shadow
            .then(|| scope().map_or(SHADOW.into(), |scope| format!("{SHADOW}:{scope}").into()))
    }

    const fn new(action: Action) -> Self {
        Self {
            action,
            key: None,
            scope: None,
            store: None,
            quota: None,
            name: None,
            reserve: 0,
            max_in_flight: None,
            is_shadow: false,
            earlier: Vec::new(),
        }
    }
}
