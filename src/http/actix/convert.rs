//! Between actix-web's requests and responses and those of the `http` crate, whose newer version
//! the gate uses. Both accept the same names and values.

use std::any::Any;
use std::cell::{OnceCell, RefMut};

use actix_web::http::header as actix;
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use http::response::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Uri};

use crate::backend::Address;
use crate::http::admission::ExtensionSink;
use crate::http::fields::{Field, HeaderSink, field_name};
use crate::http::head::Head;
use crate::http::text::PRINTABLE;

/// A request, with each part that has been asked for in the gate's types.
pub(super) struct ActixHead<'a> {
    request: &'a HttpRequest,
    converted: OnceCell<Box<Converted>>,
}

#[derive(Default)]
struct Converted {
    method: OnceCell<Method>,
    uri: OnceCell<Uri>,
    headers: OnceCell<HeaderMap>,
    extensions: Extensions,
}

impl<'a> ActixHead<'a> {
    #[inline]
    pub(super) fn new(request: &'a HttpRequest) -> Self {
        let converted = OnceCell::new();
        Self { request, converted }
    }

    fn converted(&self) -> &Converted {
        self.converted.get_or_init(Box::default)
    }
}

impl Head for ActixHead<'_> {
    #[inline]
    fn peer(&self) -> Option<Address> {
        self.request.head().peer_addr.as_ref().map(Address::from)
    }

    #[inline]
    fn each_line<'a>(&'a self, name: &HeaderName, visit: &mut dyn FnMut(&'a [u8]) -> bool) {
        // A look-up by text would allocate a name.
        let headers = self.request.headers();
        if let Some(name) = headers.keys().find(|it| it.as_str() == name.as_str()) {
            headers
                .get_all(name)
                .rev()
                .all(|line| visit(line.as_bytes()));
        }
    }

    #[inline]
    fn find_header(&self, test: fn(&str) -> bool) -> Option<&str> {
        let names = self.request.headers().keys();
        names.map(actix::HeaderName::as_str).find(|name| test(name))
    }

    fn header(&self, name: &str) -> Option<&[u8]> {
        Some(self.request.headers().get(name)?.as_bytes())
    }

    fn method(&self) -> &Method {
        let convert = || self.request.method().as_str().parse().unwrap_or_default();
        self.converted().method.get_or_init(convert)
    }

    fn uri(&self) -> &Uri {
        self.converted()
            .uri
            .get_or_init(|| routed_uri(self.request))
    }

    fn headers(&self) -> &HeaderMap {
        self.converted()
            .headers
            .get_or_init(|| headers(self.request.headers()))
    }

    fn extensions(&self) -> &Extensions {
        &self.converted().extensions
    }

    fn native(&self) -> Option<&dyn Any> {
        Some(self.request)
    }
}

/// The URI with the path that the router matches, which is percent-decoded but for `/`, `%` and `+`.
/// What a URI cannot hold is encoded again, so each such path has one spelling.
fn routed_uri(request: &HttpRequest) -> Uri {
    let mut target = String::new();
    for character in request.match_info().as_str().chars() {
        match character {
            '\0'..=' ' | '#' | '<' | '>' | '?' | '`' | '\x7f' => {
                target += &format!("%{:02X}", u32::from(character));
            }
            _ => target.push(character),
        }
    }
    let (uri, path_length) = (request.uri(), target.len());
    target.extend(uri.query().into_iter().flat_map(|query| ["?", query]));
    let whole = match (uri.scheme_str(), uri.authority()) {
        (Some(scheme), Some(authority)) => format!("{scheme}://{authority}{target}").parse(),
        _ => target.parse(),
    };
    (whole.or_else(|_| target[..path_length].parse())).unwrap_or_default()
}

fn headers(from: &actix::HeaderMap) -> HeaderMap {
    let convert = |(name, value): (&actix::HeaderName, &actix::HeaderValue)| {
        let name = HeaderName::from_bytes(name.as_ref()).ok()?;
        Some((name, HeaderValue::from_bytes(value.as_bytes()).ok()?))
    };
    from.iter().filter_map(convert).collect()
}

/// A response's status and headers, for the test of `refund_if`.
pub(super) fn parts<B>(response: &HttpResponse<B>) -> Parts {
    let (mut parts, ()) = Response::new(()).into_parts();
    parts.status = StatusCode::from_u16(response.status().as_u16()).unwrap_or_default();
    parts.headers = headers(response.headers());
    parts
}

/// One of the gate's own replies.
pub(super) fn response(reply: Response<Bytes>) -> HttpResponse<Bytes> {
    let (parts, body) = reply.into_parts();
    let status = actix_web::http::StatusCode::from_u16(parts.status.as_u16());
    let mut response = HttpResponse::with_body(status.expect("the same codes are valid"), body);
    for (name, value) in &parts.headers {
        let name = actix::HeaderName::from_bytes(name.as_ref());
        if let (Ok(name), Ok(value)) = (name, actix::HeaderValue::from_bytes(value.as_bytes())) {
            response.headers_mut().append(name, value);
        }
    }
    response
}

impl ExtensionSink for RefMut<'_, actix_web::dev::Extensions> {
    fn replace<T: Clone + Send + Sync + 'static>(&mut self, make: impl FnOnce(Option<T>) -> T) {
        let value = make(self.remove());
        self.insert(value);
    }
}

impl HeaderSink for actix::HeaderMap {
    #[inline]
    fn append(&mut self, field: Field, value: Bytes) {
        let value = actix::HeaderValue::from_maybe_shared(value).expect(PRINTABLE);
        self.append(field_name!(field, actix::HeaderName), value);
    }

    #[inline]
    fn replace(&mut self, field: Field, value: Bytes) -> Option<u64> {
        let value = actix::HeaderValue::from_maybe_shared(value).expect(PRINTABLE);
        let before = self
            .insert(field_name!(field, actix::HeaderName), value)
            .next()?;
        before.to_str().ok()?.parse().ok()
    }
}
