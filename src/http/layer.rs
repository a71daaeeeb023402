//! The layer and its settings.

use std::fmt;
use std::net::IpAddr;

use bytes::Bytes;
use http::HeaderValue;
use http::response::Parts;
use tower_layer::Layer;

use super::fields::Headers;
use super::key::{ClientKey, KeyRef};
use super::proxy::TrustedProxies;
use super::reply::Denial;
use super::request::{Charge, KeySource, Keying, RequestHead, header_name};
use super::service::RateLimit;
use super::store::Store;
use crate::local::keyed::KeyedLimiter;
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::Quota;
use crate::store::Lookup;
use crate::sync::Arc;

const MAX_NAME_BYTES: usize = 64;

/// Puts a rate limit in front of a service. All its clones, and all the services that they wrap,
/// share one limiter.
///
/// By default each request costs its client's address one token, and a request over the limit gets
/// a 429, or status 8 in gRPC. Under a quota with a [`queue`](Quota::queue), it waits for its turn
/// instead until the queue is full.
///
/// ```
/// use penstock::http::{Charge, RateLimitLayer, TrustedProxies};
///
/// let layer = RateLimitLayer::new("10/s burst 100".parse()?)?
///     .trusted_proxies(TrustedProxies::ranges(["10.0.0.0/8"])?)
///     .per_request(|request| match request.uri().path() {
///         "/health" => Charge::exempt(),
///         "/search" => Charge::cost(5),
///         _ => Charge::cost(1),
///     })
///     .refund_if(|response| response.status.is_server_error());
///
/// let limiter = layer.limiter().clone();
/// limiter.set_quota("20/s burst 100".parse()?)?; // at any time
/// # Ok::<(), penstock::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimitLayer {
    settings: Arc<Settings>,
}

type ChargeFn = dyn Fn(&RequestHead<'_>) -> Charge + Send + Sync;
type DenialFn<R> = dyn Fn(&Denial<'_>) -> R + Send + Sync;
pub(super) type RefundFn = dyn Fn(&Parts) -> bool + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) store: Store,
    pub(super) keying: Keying,
    pub(super) headers: Headers,
    pub(super) name: Option<Box<str>>,
    pub(super) per_request: Option<Arc<ChargeFn>>,
    pub(super) refund_if: Option<Arc<RefundFn>>,
    pub(super) on_denied: Option<Arc<DenialFn<()>>>,
    pub(super) denial_body: Option<(HeaderValue, Arc<DenialFn<Bytes>>)>,
}

impl RateLimitLayer {
    /// A layer that gives each client `quota`, or an error if the quota is out of range.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        KeyedLimiter::new(quota).map(Self::with_limiter)
    }

    /// A layer on a limiter that you built, say with another clock or `max_keys`, or on a
    /// `RedisLimiter`.
    pub fn with_limiter(limiter: impl Into<Store>) -> Self {
        let settings = Arc::new(Settings {
            store: limiter.into(),
            keying: Keying {
                source: KeySource::Address,
                proxies: None,
                ipv6_prefix: 56,
                max_key_bytes: 256,
            },
            headers: Headers::default(),
            name: None,
            per_request: None,
            refund_if: None,
            on_denied: None,
            denial_body: None,
        });
        Self { settings }
    }

    /// The limiter, through which quotas can be changed while serving.
    ///
    /// On Redis this is only the fallback. Change quotas on the `RedisLimiter`, which it follows.
    pub fn limiter(&self) -> &Arc<KeyedLimiter<ClientKey>> {
        &self.settings.store.local
    }

    /// The key under which this layer counts an address, for use with its [limiter](Self::limiter).
    pub fn address_key(&self, address: IpAddr) -> ClientKey {
        KeyRef::of_address(address.into(), self.settings.keying.ipv6_prefix).to_key()
    }

    /// Takes these proxies' word for the client's address. By default no header is believed.
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        self.set(|settings| settings.keying.proxies = Some(proxies))
    }

    /// Sets how many leading bits of an IPv6 address make one client: 1 to 128, and 56 by default.
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, Error> {
        if !(1..=128).contains(&bits) {
            return Err(Error::out_of_range("the IPv6 prefix", bits, "1 to 128"));
        }
        Ok(self.set(|settings| settings.keying.ipv6_prefix = bits))
    }

    /// Counts requests by a header's value, such as an API key, and by address where it is missing
    /// or empty. A request with two different values gets a 400.
    ///
    /// Every made-up value gets a bucket too, so put a layer that counts addresses in front.
    pub fn key_by_header(self, name: impl AsRef<str>) -> Result<Self, Error> {
        let name = header_name(name.as_ref())?;
        Ok(self.set(|settings| settings.keying.source = KeySource::Header(name)))
    }

    /// Counts all requests in one bucket, [`ClientKey::GLOBAL`].
    pub fn global(self) -> Self {
        self.set(|settings| settings.keying.source = KeySource::Global)
    }

    /// Sets the longest key from a header or a closure: 256 bytes by default. A longer one gets a
    /// 400. Keys are stored whole, so this bounds the memory that a client can take. On Redis a
    /// key over 4,091 bytes gets a 400 too.
    pub fn max_key_bytes(self, bytes: usize) -> Result<Self, Error> {
        if bytes == 0 {
            return Err(Error::out_of_range("max_key_bytes", 0, "1 or more"));
        }
        Ok(self.set(|settings| settings.keying.max_key_bytes = bytes))
    }

    /// Has a closure exempt each request, or choose its cost, key and limiter.
    pub fn per_request(
        self,
        charge: impl Fn(&RequestHead<'_>) -> Charge + Send + Sync + 'static,
    ) -> Self {
        self.set(|settings| settings.per_request = Some(Arc::new(charge)))
    }

    /// Gives a request's cost back if its response passes a test, as
    /// [`KeyedLimiter::refund`] does. The reply's headers still show the cost as taken.
    ///
    /// A request that ends with no response, by an error or a disconnect, stays charged.
    pub fn refund_if(self, test: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.refund_if = Some(Arc::new(test)))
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

    /// Calls `hook` on each denial, for metrics. There is also a `tracing` event, at debug level
    /// with the target `penstock::http`.
    pub fn on_denied(self, hook: impl Fn(&Denial<'_>) + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.on_denied = Some(Arc::new(hook)))
    }

    /// Replaces the body of a 429. Its status and other headers stay, and so do gRPC's replies.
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

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        let settings = self.settings.clone();
        RateLimit { inner, settings }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("store", &self.store)
            .field("keying", &self.keying)
            .field("headers", &self.headers)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
