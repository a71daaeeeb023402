//! Between actix-web's requests and responses and those of the `http` crate, whose newer version
//! the gate uses. Both accept the same names and values.

use std::any::Any;
use std::cell::OnceCell;

use actix_web::http::header as actix;
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use http::response::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Uri};

use crate::backend::Address;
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
    #[inline(always)]
    pub(super) fn new(request: &'a HttpRequest) -> Self {
        let converted = OnceCell::new();
        Self { request, converted }
    }

    fn converted(&self) -> &Converted {
        self.converted.get_or_init(Box::default)
    }
}

impl Head for ActixHead<'_> {
    #[inline(always)]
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

    #[inline(always)]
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
        let (uri, path) = (self.request.uri(), self.request.path());
        let convert = || (uri.to_string().parse().or_else(|_| path.parse())).unwrap_or_default();
        self.converted().uri.get_or_init(convert)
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

impl HeaderSink for actix::HeaderMap {
    #[inline(always)]
    fn append(&mut self, field: Field, value: Bytes) {
        let value = actix::HeaderValue::from_maybe_shared(value).expect(PRINTABLE);
        self.append(field_name!(field, actix::HeaderName), value);
    }

    #[inline(always)]
    fn replace(&mut self, field: Field, value: Bytes) -> Option<u64> {
        let value = actix::HeaderValue::from_maybe_shared(value).expect(PRINTABLE);
        let before = self
            .insert(field_name!(field, actix::HeaderName), value)
            .next()?;
        before.to_str().ok()?.parse().ok()
    }
}
