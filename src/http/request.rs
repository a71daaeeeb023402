//! What a request is charged, and to whom.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use axum::extract::ConnectInfo;
use axum::extract::connect_info::MockConnectInfo;
use http::header::AsHeaderName;
use http::{Extensions, HeaderMap, HeaderName, Method, Request, Uri};
use tonic::transport::server::TcpConnectInfo;

use super::address::Address;
use super::key::{ClientKey, KeyRef};
use super::proxy::TrustedProxies;
use super::store::Store;
use crate::model::error::{Error, ErrorKind};

/// What one request costs, whose bucket pays, and in which limiter. The answer of a
/// [`per_request`](super::RateLimitLayer::per_request) closure.
#[derive(Clone, Debug)]
#[must_use]
pub struct Charge {
    /// `None` if the request is exempt.
    pub(super) cost: Option<u64>,
    pub(super) key: Option<ClientKey>,
    pub(super) store: Option<Store>,
}

impl Charge {
    /// This many tokens, from the layer's usual key and limiter.
    pub const fn cost(tokens: u64) -> Self {
        Self::new(Some(tokens))
    }

    /// Lets the request through uncounted, with no rate-limit headers.
    pub const fn exempt() -> Self {
        Self::new(None)
    }

    /// Charges this key in place of the layer's usual one.
    pub fn key(mut self, key: impl Into<ClientKey>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Charges this limiter in place of the layer's own: a tier's, say.
    pub fn limiter(mut self, limiter: impl Into<Store>) -> Self {
        self.store = Some(limiter.into());
        self
    }

    const fn new(cost: Option<u64>) -> Self {
        let (key, store) = (None, None);
        Self { cost, key, store }
    }
}

/// A request without its body.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
    keying: &'a Keying,
}

impl<'a> RequestHead<'a> {
    #[inline(always)]
    pub(super) fn new<B>(request: &'a Request<B>, keying: &'a Keying) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            keying,
        }
    }

    /// The method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The URI. For gRPC its path is `/package.Service/Method`.
    pub fn uri(&self) -> &'a Uri {
        self.uri
    }

    /// The headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// A header's first value, if it is ASCII text.
    pub fn header(&self, name: impl AsHeaderName) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// What the server and earlier layers have attached, such as an authenticated user.
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }

    /// The client's whole address, through any trusted proxies. `None` if the server gives none.
    pub fn client_address(&self) -> Option<IpAddr> {
        self.client().map(Address::to_ip)
    }

    #[inline(always)]
    fn client(&self) -> Option<Address> {
        let peer = match self.extensions.get::<ConnectInfo<SocketAddr>>() {
            Some(ConnectInfo(peer)) => Some(peer),
            None => other_peer(self.extensions),
        };
        let peer = peer.map(Address::from);
        match &self.keying.proxies {
            Some(proxies) => proxies.client(peer, self.headers),
            None => peer,
        }
    }

    /// The key to charge in `store`: the one `chosen` by a closure, or else the layer's usual one.
    #[inline(always)]
    pub(super) fn key(
        &self,
        chosen: Option<&'a ClientKey>,
        store: &Store,
    ) -> Result<KeyRef<'a>, Fault> {
        let key = match (chosen, &self.keying.source) {
            (Some(key), _) => Some(key.borrowed()),
            (None, KeySource::Address) => None,
            (None, KeySource::Global) => Some(KeyRef::Global),
            (None, KeySource::Header(name)) => sole_value(self.headers, name)?.map(KeyRef::Name),
        };
        let most = || self.keying.max_key_bytes.min(store.max_name_bytes());
        match key {
            Some(KeyRef::Name(name)) if name.len() > most() => Err(Fault::KeyTooLong(most())),
            Some(key) => Ok(key),
            None => {
                let address = self.client().ok_or(Fault::NoAddress)?;
                Ok(KeyRef::of_address(address, self.keying.ipv6_prefix))
            }
        }
    }
}

impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut head = f.debug_struct("RequestHead");
        head.field("method", self.method);
        head.field("path", &self.uri.path()).finish_non_exhaustive()
    }
}

/// How a layer finds a request's key.
#[derive(Clone, Debug)]
pub(super) struct Keying {
    pub(super) source: KeySource,
    pub(super) proxies: Option<TrustedProxies>,
    pub(super) ipv6_prefix: u8,
    pub(super) max_key_bytes: usize,
}

#[derive(Clone, Debug)]
pub(super) enum KeySource {
    Address,
    Header(HeaderName),
    Global,
}

/// Why a request has no key.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    NoAddress,
    /// Longer than this many bytes.
    KeyTooLong(usize),
    KeysDiffer,
    #[cfg(feature = "redis")]
    StoreDown,
}

/// The peer from tonic, from a hyper server that attaches it, or from a test of an axum router.
fn other_peer(extensions: &Extensions) -> Option<&SocketAddr> {
    let tonic = || extensions.get::<TcpConnectInfo>()?.remote_addr.as_ref();
    let mocked = || Some(&extensions.get::<MockConnectInfo<SocketAddr>>()?.0);
    tonic().or_else(|| extensions.get()).or_else(mocked)
}

/// A header's value, unless it is missing or empty. Of two that differ, the application might
/// honour the one that was not charged.
fn sole_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a [u8]>, Fault> {
    let values = headers.get_all(name).into_iter();
    let mut values = values.map(|value| value.as_bytes().trim_ascii());
    let first = values.next();
    if values.any(|value| Some(value) != first) {
        return Err(Fault::KeysDiffer);
    }
    Ok(first.filter(|value| !value.is_empty()))
}

pub(super) fn header_name(text: &str) -> Result<HeaderName, Error> {
    text.trim().parse().map_err(|_| {
        let message = format!("{text:?} is not a header name such as \"X-Api-Key\"");
        Error::new(ErrorKind::Syntax, message)
    })
}
