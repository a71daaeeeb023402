//! What the gate reads of a request, whichever framework received it.

use std::any::Any;
use std::borrow::Borrow;

use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, Method, Request, Uri};

use super::peer;
use crate::backend::Address;
use crate::{Error, ErrorKind};

/// A request without its body. The gate itself needs only the first four methods, so a framework
/// with types of its own converts the rest only if a user's closure asks.
pub(super) trait Head {
    fn peer(&self) -> Option<Address>;

    /// Visits the lines of a header, last first, until `visit` says no.
    #[inline]
    fn each_line<'a>(&'a self, name: &HeaderName, visit: &mut dyn FnMut(&'a [u8]) -> bool) {
        let mut lines = self.headers().get_all(name).into_iter().rev();
        lines.all(|line| visit(line.as_bytes()));
    }

    /// The name of a header that passes `test`.
    #[inline]
    fn find_header(&self, test: fn(&str) -> bool) -> Option<&str> {
        self.headers()
            .keys()
            .map(HeaderName::as_str)
            .find(|name| test(name))
    }

    /// A header's first line.
    fn header(&self, name: &str) -> Option<&[u8]> {
        Some(self.headers().get(name)?.as_bytes())
    }

    fn method(&self) -> &Method;
    fn uri(&self) -> &Uri;
    fn headers(&self) -> &HeaderMap;
    fn extensions(&self) -> &Extensions;

    /// The framework's own request, if that is not one of the `http` crate's.
    fn native(&self) -> Option<&dyn Any> {
        None
    }
}

impl<B> Head for Request<B> {
    #[inline]
    fn peer(&self) -> Option<Address> {
        peer::of(self.extensions()).map(Address::from)
    }

    fn method(&self) -> &Method {
        self.method()
    }

    fn uri(&self) -> &Uri {
        self.uri()
    }

    #[inline]
    fn headers(&self) -> &HeaderMap {
        self.headers()
    }

    fn extensions(&self) -> &Extensions {
        self.extensions()
    }
}

/// A request's parts, owned or borrowed, and its peer.
pub(super) struct WithPeer<P> {
    pub(super) parts: P,
    pub(super) peer: Option<Address>,
}

impl WithPeer<Parts> {
    /// A copy that outlives the request.
    pub(super) fn copy(head: &dyn Head) -> Self {
        let (mut parts, ()) = Request::new(()).into_parts();
        (parts.method, parts.uri) = (head.method().clone(), head.uri().clone());
        (parts.headers, parts.extensions) = (head.headers().clone(), head.extensions().clone());
        let peer = head.peer();
        Self { parts, peer }
    }
}

impl<P: Borrow<Parts>> Head for WithPeer<P> {
    fn peer(&self) -> Option<Address> {
        self.peer
    }

    fn method(&self) -> &Method {
        &self.parts.borrow().method
    }

    fn uri(&self) -> &Uri {
        &self.parts.borrow().uri
    }

    fn headers(&self) -> &HeaderMap {
        &self.parts.borrow().headers
    }

    fn extensions(&self) -> &Extensions {
        &self.parts.borrow().extensions
    }
}

pub(super) fn header_name(text: &str) -> Result<HeaderName, Error> {
    text.trim().parse().map_err(|_| {
        let message = format!("{text:?} is not a header name such as \"X-Api-Key\"");
        Error::new(ErrorKind::Syntax, message)
    })
}
