//! The replies that the layer gives in place of the service's, in HTTP and in gRPC.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use tonic::Code;

use super::fields::{Fields, Retry};
use super::key::{ClientKey, KeyRef};
use super::layer::Settings;
use super::policy::{Policy, SECOND};
use super::request::{Fault, RequestHead};
use super::text::{Text, number, printable};
use crate::account::Standing;
use crate::model::decision::{Denied, Reason};
use crate::store::Lookup;

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

const NO_ADDRESS: &str = "The rate limiter was given no peer address. With axum, serve \
    app.into_make_service_with_connect_info::<SocketAddr>(). With hyper, insert the peer's \
    SocketAddr into each request's extensions. Behind a proxy on a Unix socket, use \
    TrustedProxies::hops and have the proxy send X-Forwarded-For.";

/// Boxed, so that the futures of admitted requests need no room for one.
pub(super) type Reply = Box<Response<Bytes>>;

/// A request that was denied, as hooks see it.
pub struct Denial<'a> {
    pub(super) request: RequestHead<'a>,
    pub(super) key: KeyRef<'a>,
    pub(super) cost: u64,
    pub(super) denied: Denied,
    pub(super) report: &'a [Standing],
}

impl<'a> Denial<'a> {
    /// The request.
    pub fn request(&self) -> &RequestHead<'a> {
        &self.request
    }

    /// The client.
    pub fn key(&self) -> ClientKey {
        self.key.to_key()
    }

    /// The tokens that the request would have taken.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// The limiter's answer: the reason, the exact wait, and which limit it was.
    pub fn denied(&self) -> Denied {
        self.denied
    }

    /// The value of `Retry-After`: rounded up, and at least 1. `None` if the cost can never fit.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_in(SECOND)
    }

    fn retry_in(&self, unit_nanos: u64) -> Option<u64> {
        let units = |wait: Duration| (wait.as_nanos() as u64).div_ceil(unit_nanos).max(1);
        self.denied.retry_after().map(units)
    }

    /// Tells the hook and `tracing`, and makes the reply.
    pub(super) fn reply(&self, settings: &Settings) -> Reply {
        let (layer, seconds) = (settings.name.as_deref(), self.retry_after_secs());
        let millis = self.retry_in(1_000_000);
        tracing::debug!(
            target: "penstock::http",
            layer,
            client = %self.key(),
            method = %self.request.method(),
            path = ?self.request.uri().path(),
            cost = self.cost,
            reason = ?self.denied.reason(),
            retry_after_ms = millis,
            "request denied",
        );
        if let Some(hook) = &settings.on_denied {
            hook(self);
        }

        let status = StatusCode::TOO_MANY_REQUESTS;
        let mut reply = if let Some(content_type) = grpc_type(&self.request) {
            let mut reply = grpc(content_type, Code::ResourceExhausted, self.detail());
            // A negative pushback tells the client not to retry.
            let pushback = millis.map_or(HeaderValue::from_static("-1"), number);
            reply.headers_mut().insert(GRPC_PUSHBACK, pushback);
            reply
        } else if let Some((content_type, body)) = &settings.denial_body {
            plain(status, content_type.clone(), body(self))
        } else {
            plain(status, PROBLEM_JSON, self.problem(layer, seconds))
        };
        if let Some(seconds) = seconds {
            reply.headers_mut().insert(RETRY_AFTER, number(seconds));
        }
        let cost = self.cost;
        let retry = seconds.map(|seconds| Retry { cost, seconds });
        let mut fields = Fields::None;
        fields.fill(settings.headers, layer, self.report, retry);
        fields.write(reply.headers_mut());
        reply
    }

    fn detail(&self) -> &'static str {
        match self.denied.reason() {
            Reason::NeverFits => "This request costs more than the quota can ever hold.",
            Reason::QueueFull => "Too many requests are waiting.",
            Reason::Exhausted | Reason::WaitTooLong => "The rate limit was reached.",
        }
    }

    fn problem(&self, layer: Option<&str>, seconds: Option<u64>) -> Bytes {
        let mut json = Text(Vec::with_capacity(256));
        json.push(r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#);
        json.push(r#""title":"Too Many Requests","status":429,"detail":""#);
        json.push(self.detail()).push(r#"","violated-policies":["#);
        Policy::with(layer, self.report, |policy| {
            let mut separator = "";
            for (index, (name, standing)) in policy.names.iter().zip(self.report).enumerate() {
                if standing.remaining < self.cost || index == self.denied.limit_index() {
                    json.push(separator).push(name);
                    separator = ",";
                }
            }
        });
        json.push("]");
        if let Some(seconds) = seconds {
            json.push(r#","retry_after":"#).push_number(seconds);
        }
        json.push("}");
        json.0.into()
    }
}

impl fmt::Debug for Denial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denial")
            .field("request", &self.request)
            .field("key", &self.key())
            .field("cost", &self.cost)
            .field("denied", &self.denied)
            .finish()
    }
}

impl Fault {
    /// No detail holds text from the request, or a character that JSON or gRPC would escape.
    #[cold]
    pub(super) fn reply(self, request: &RequestHead<'_>) -> Reply {
        let bad = |detail| (StatusCode::BAD_REQUEST, Code::InvalidArgument, detail);
        let (status, code, detail) = match self {
            Self::NoAddress => {
                tracing::error!(target: "penstock::http", "{NO_ADDRESS}");
                let status = StatusCode::INTERNAL_SERVER_ERROR;
                (status, Code::Internal, NO_ADDRESS.to_owned())
            }
            Self::KeyTooLong(most) => bad(format!("The client's key is over {most} bytes long.")),
            Self::KeysDiffer => bad("The header with the client's key has several values.".into()),
            #[cfg(feature = "redis")]
            Self::StoreDown => {
                let detail = "The rate limit cannot be checked at present.".into();
                (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, detail)
            }
        };
        if let Some(content_type) = grpc_type(request) {
            return grpc(content_type, code, &detail);
        }
        let (title, code) = (status.canonical_reason().unwrap_or(""), status.as_u16());
        let json = format!(r#"{{"title":"{title}","status":{code},"detail":"{detail}"}}"#);
        plain(status, PROBLEM_JSON, json.into())
    }
}

/// The request's content type, if it is one of gRPC's or gRPC-Web's.
fn grpc_type(request: &RequestHead<'_>) -> Option<HeaderValue> {
    const GRPC: &[u8] = b"application/grpc";
    let content_type = request.headers().get(CONTENT_TYPE)?;
    let (start, rest) = content_type.as_bytes().split_at_checked(GRPC.len())?;
    let is_grpc = start.eq_ignore_ascii_case(GRPC) && matches!(rest, [] | [b'+' | b';' | b'-', ..]);
    is_grpc.then(|| content_type.clone())
}

/// A trailers-only reply. gRPC clients would read an HTTP error as a fault of the transport.
fn grpc(content_type: HeaderValue, code: Code, message: &str) -> Reply {
    let mut reply = plain(StatusCode::OK, content_type, Bytes::new());
    let headers = reply.headers_mut();
    headers.insert(GRPC_STATUS, number(code as u64));
    headers.insert(GRPC_MESSAGE, printable(message.as_bytes()));
    reply
}

fn plain(status: StatusCode, content_type: HeaderValue, body: Bytes) -> Reply {
    let mut headers = HeaderMap::with_capacity(6);
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(CACHE_CONTROL, NO_STORE);
    let mut reply = Box::new(Response::new(body));
    (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
    reply
}
