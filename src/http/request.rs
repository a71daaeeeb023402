//! A request as users' closures see it.

use std::any::Any;
use std::fmt;
use std::net::IpAddr;

use http::{Extensions, HeaderMap, Method, Uri};

use super::head::Head;
use super::keying::Keying;
use crate::Lookup;
use crate::backend::{Address, ClientKey};

/// A request without its body.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    pub(super) head: &'a dyn Head,
    pub(super) keying: &'a Keying,
}

impl<'a> RequestHead<'a> {
    /// The method.
    pub fn method(&self) -> &'a Method {
        self.head.method()
    }

    /// The URI, with the path that the framework's router matches. For gRPC that is
    /// `/package.Service/Method`.
    ///
    /// axum matches the path as it was sent. actix-web decodes it first, so there `/l%6Fgin` is
    /// `/login`. Only `/`, `%`, `+` and what a URI cannot hold, such as a space, stay encoded.
    pub fn uri(&self) -> &'a Uri {
        self.head.uri()
    }

    /// The headers. Under actix-web they are copied, so prefer [`header`](Self::header).
    pub fn headers(&self) -> &'a HeaderMap {
        self.head.headers()
    }

    /// A header's first value, if it is ASCII text.
    pub fn header(&self, name: impl AsRef<str>) -> Option<&'a str> {
        let value = self.head.header(name.as_ref())?;
        str::from_utf8(value).ok().filter(|text| text.is_ascii())
    }

    /// What the server and earlier layers have attached, such as an authenticated user. actix-web
    /// keeps those in a map of another type, which only [`extension`](Self::extension) reads.
    pub fn extensions(&self) -> &'a Extensions {
        self.head.extensions()
    }

    /// A copy of one thing that the server or an earlier layer has attached, in any framework.
    pub fn extension<T: Clone + Send + Sync + 'static>(&self) -> Option<T> {
        #[cfg(feature = "actix")]
        if let Some(request) = self.native::<actix_web::HttpRequest>() {
            return actix_web::HttpMessage::extensions(request).get().cloned();
        }
        self.extensions().get().cloned()
    }

    /// The framework's own request, if it is a `T`: under actix-web, the `HttpRequest`.
    pub fn native<T: Any>(&self) -> Option<&'a T> {
        self.head.native()?.downcast_ref()
    }

    /// The client's whole address, through any trusted proxies. `None` if the server gives none.
    ///
    /// Do not make a key of it, since one client can use any address of its IPv6 prefix.
    /// [`Charge::scope`](super::Charge::scope) and [`address_key`](Self::address_key) count the prefix.
    pub fn client_address(&self) -> Option<IpAddr> {
        self.keying.address(self.head).map(Address::to_ip)
    }

    /// The key of the client's address, even if the gate usually counts by something else.
    pub fn address_key(&self) -> Option<ClientKey> {
        let address = self.keying.address(self.head)?;
        Some(self.keying.of_address(address).to_key())
    }
}

impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut head = f.debug_struct("RequestHead");
        head.field("method", self.method());
        head.field("path", &self.uri().path())
            .finish_non_exhaustive()
    }
}
