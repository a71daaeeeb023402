//! The gate, and the methods that set it up.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http::response::Parts;

use super::charge::Charge;
use super::denial::Denial;
use super::event::Event;
use super::fields::Headers;
use super::head::header_name;
use super::in_flight::LocalPermits;
use super::keying::KeySource;
use super::proxy::TrustedProxies;
use super::request::RequestHead;
use super::settings::{DenialFn, Settings};
use crate::backend::{ClientKey, IntoStore, Store};
use crate::client_key::Ipv6Prefix;
use crate::sync::Arc;
use crate::{Error, ErrorKind, KeyedLimiter, Lookup, Quota};

const MAX_NAME_BYTES: usize = 64;

/// A rate limit in front of a service. All its clones, and all the services that they wrap, share
/// one limiter.
///
/// It is a tower layer, for axum, hyper and tonic, and with the feature `actix` a middleware for
/// actix-web. Any other server calls [`check`](Self::check).
///
/// By default each request costs its client's address one token, and a request over the limit gets
/// a 429, or status 8 in gRPC. Under a quota with a [`queue`](Quota::queue), it waits for its turn
/// instead, until the queue is full. `L` is the type of the [`limiter`](Self::limiter).
///
/// ```
/// use penstock::http::{Charge, Gate, TrustedProxies};
///
/// let gate = Gate::new("10/s burst 100".parse()?)?
///     .trusted_proxies(TrustedProxies::ranges(["10.0.0.0/8"])?)
///     .per_request(|request| match request.uri().path() {
///         "/health" => Charge::exempt(),
///         "/search" => Charge::cost(5),
///         _ => Charge::cost(1),
///     })
///     .refund_if(|response| response.status.is_server_error());
///
/// let limiter = gate.limiter().clone();
/// limiter.set_quota("20/s burst 100".parse()?)?; // at any time
/// # Ok::<(), penstock::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Gate<L = Arc<KeyedLimiter<ClientKey>>> {
    pub(super) settings: Arc<Settings>,
    limiter: L,
}

impl Gate {
    /// A gate that gives each client `quota`, or an error if the quota is out of range.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        KeyedLimiter::new(quota).map(Self::with_limiter)
    }

    /// A gate on a `KeyedLimiter` that you built, say with another clock or `max_keys`, on a
    /// `RedisLimiter`, or on a [`Store`].
    pub fn with_limiter<S: IntoStore>(limiter: S) -> Gate<S::Handle> {
        let limiter = limiter.into_handle();
        let settings = Arc::new(Settings::new(limiter.clone().into()));
        Gate { settings, limiter }
    }
}

impl<L> Gate<L> {
    /// The limiter that the gate was built on, through which quotas can be changed while serving.
    pub fn limiter(&self) -> &L {
        &self.limiter
    }

    /// The same gate, in a type that does not depend on its limiter's.
    pub fn erase(self) -> Gate<Store> {
        let (limiter, settings) = (self.settings.store.clone(), self.settings);
        Gate { settings, limiter }
    }

    /// The key under which this gate counts an address, for use with its [limiter](Self::limiter).
    pub fn address_key(&self, address: IpAddr) -> ClientKey {
        self.settings.keying.of_address(address.into()).to_key()
    }

    /// Takes these proxies' word for the client's address. By default no header is believed.
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        self.set(|settings| settings.keying.proxies = Some(proxies).filter(|it| !it.is_empty()))
    }

    /// Sets how many leading bits of an IPv6 address make one client: 1 to 128, and 56 by default.
    ///
    /// Some IPv6 addresses stand for an IPv4 client:
    ///
    /// | Address | Counted as | Matches a trusted IPv4 range |
    /// |---|---|---|
    /// | IPv4-mapped, `::ffff:192.0.2.1` | that IPv4 address | yes |
    /// | NAT64 (`64:ff9b::/96`), 6to4, Teredo, `::192.0.2.1`, `::ffff:0:192.0.2.1` | the IPv4 address inside | no |
    /// | a site's own NAT64 (`64:ff9b:1::/48`) | the whole address | no |
    ///
    /// A translator on a prefix of your own network cannot be recognised. Behind one, use 128.
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, Error> {
        let prefix = Ipv6Prefix::new(bits)?;
        Ok(self.set(|settings| settings.keying.ipv6_prefix = prefix))
    }

    /// Counts requests by a header's value, such as an API key, and by address where it is missing
    /// or empty. A request with two different values gets a 400.
    ///
    /// Every made-up value gets a bucket too, so limit addresses as well.
    pub fn key_by_header(self, name: impl AsRef<str>) -> Result<Self, Error> {
        let name = header_name(name.as_ref())?;
        Ok(self.set(|settings| settings.keying.source = KeySource::Header(name)))
    }

    /// Counts all requests in one bucket, [`ClientKey::GLOBAL`].
    pub fn global(self) -> Self {
        self.set(|settings| settings.keying.source = KeySource::Global)
    }

    /// Sets the longest key from a header or a closure, and the longest scope: 256 bytes by
    /// default. A longer one gets a 400. Keys are stored whole, so this bounds the memory that a
    /// client can take.
    pub fn max_key_bytes(self, bytes: usize) -> Result<Self, Error> {
        if bytes == 0 {
            return Err(Error::out_of_range("max_key_bytes", 0, "1 or more"));
        }
        Ok(self.set(|settings| settings.keying.max_key_bytes = bytes))
    }

    /// Has a closure exempt each request, refuse it, or choose its cost, key and limiter.
    ///
    /// If this is called again, the charges of both closures apply, as after [`Charge::and`].
    pub fn per_request(
        self,
        charge: impl Fn(&RequestHead<'_>) -> Charge + Send + Sync + 'static,
    ) -> Self {
        self.set(|settings| settings.per_request.push(Arc::new(charge)))
    }

    /// Sets the longest that a request waits under a quota with a queue: 30 seconds by default.
    /// One whose turn would come later gets a 429 at once.
    ///
    /// A waiting request has taken no token, and holds nothing of the inner service's, such as a
    /// slot of a concurrency limit. Its place is free as soon as the server drops it. Over HTTP/1.1,
    /// hyper notices that a client has left only after the request's body, and actix-web only with
    /// `HttpServer::h1_allow_half_closed(false)`.
    pub fn max_wait(self, longest: Duration) -> Self {
        self.set(|settings| settings.max_wait = longest)
    }

    /// Limits the requests that each client has in progress, from their arrival until their
    /// response's body ends or is dropped. One more gets a 429, and pays no tokens.
    ///
    /// The client is the key of the request's first charge, whatever its scope. If the gate's
    /// limiter is on Redis, the count is the whole fleet's. [`Charge::max_in_flight`] gives a plan
    /// its own number, and [`InFlight`](super::InFlight) keeps a WebSocket counted.
    pub fn max_in_flight(self, requests: u32) -> Result<Self, Error> {
        if requests == 0 {
            return Err(Error::out_of_range("max_in_flight", 0, "1 or more"));
        }
        Ok(self.set(|settings| {
            settings.max_in_flight = Some(requests);
            settings.local_permits = LocalPermits::default();
        }))
    }

    /// Turns on shadow mode, for trying a limit before enforcing it.
    ///
    /// Each request is counted and reported to the hooks as it would be when enforcing, but none
    /// is refused or delayed, and no header is added. A request that would wait keeps its place in
    /// the queue through a task, and is reported when its turn comes. A limit in flight counts
    /// requests for as long as they are really served, without the delays that enforcing would add.
    ///
    /// The gate charges its limiter's real buckets, so do not share those with one that enforces.
    /// To try a limit beside others, use [`Charge::shadow`].
    pub fn shadow(self) -> Self {
        self.set(|settings| settings.is_shadow = true)
    }

    /// Puts [`Grants`](super::Grants) in the extensions of each admitted request, so that its handler
    /// can read the client's key and standing, and settle the real cost.
    pub fn attach_grants(self) -> Self {
        self.set(|settings| settings.attaches_grants = true)
    }

    /// Refunds a request's charges if its response passes this test, or one given earlier. Each
    /// limit gets back only what the request still costs it: nothing, once its window has passed.
    ///
    /// The reply's headers still show the cost as taken. A request that ends with no response, by
    /// a disconnect or a tower service's error, stays charged. An error under actix-web is tested
    /// as the response that it becomes. In gRPC the HTTP status is always 200: test the header
    /// `grpc-status`, which a call has if it failed before its first message.
    pub fn refund_if(self, test: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.settings.refund_if.clone();
        let either =
            move |parts: &Parts| earlier.as_ref().is_some_and(|it| it(parts)) || test(parts);
        self.set(|settings| settings.refund_if = Some(Arc::new(either)))
    }

    /// Chooses the rate-limit headers, in place of [`Headers::Standard`].
    pub fn headers(self, headers: Headers) -> Self {
        self.set(|settings| settings.headers = headers)
    }

    /// Names the policy in replies, in place of its quota text: 1 to 64 printable ASCII characters.
    /// Under several limits, each one's text follows the name.
    pub fn name(self, name: &str) -> Result<Self, Error> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let (what, valid) = ("a policy name's length", format!("1 to {MAX_NAME_BYTES}"));
            return Err(Error::out_of_range(what, name.len(), valid));
        }
        if let Some(bad) = name.chars().find(|c| !(' '..='~').contains(c)) {
            let message = format!("the policy name {name:?} has {bad:?}: use printable ASCII");
            return Err(Error::new(ErrorKind::Syntax, message));
        }
        Ok(self.set(|settings| settings.name = Some(name.into())))
    }

    /// Adds a hook that sees every decision, for metrics.
    ///
    /// It is called once for each charge of an admitted request, once for each charge that refuses
    /// a request, and once for an exempt request. A refusal by a limit in flight has the policy
    /// `in-flight`. The hook runs on the request's task, so keep it short.
    pub fn on_decision(self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.on_decision.push(Arc::new(hook)))
    }

    /// Adds a hook that sees each request that is denied for lack of tokens. There is also a
    /// `tracing` event, at debug level with the target `penstock::http`.
    pub fn on_denied(self, hook: impl Fn(&Denial<'_>) + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.on_denied.push(Arc::new(hook)))
    }

    /// Replaces the body of a denial. Its status and other headers stay, and so do gRPC's replies.
    pub fn denial_body<B: Into<Bytes>>(
        self,
        content_type: HeaderValue,
        body: impl Fn(&Denial<'_>) -> B + Send + Sync + 'static,
    ) -> Self {
        let body: Arc<DenialFn<Bytes>> = Arc::new(move |denial| body(denial).into());
        self.set(|settings| settings.denial_body = Some((content_type, body)))
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }
}

impl<L> fmt::Debug for Gate<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gate").field(&self.settings).finish()
    }
}
