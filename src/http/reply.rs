//! The replies that the gate gives in place of the service's, in HTTP and in gRPC.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::denial::Denial;
use super::fault::Fault;
use super::fields::{Fields, Retry};
use super::head::Head;
use super::policy::Policy;
use super::settings::Settings;
use super::text::{Text, number, printable};
use crate::Reason;
use crate::backend::{Answer, Debit};

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Boxed, so that the futures of admitted requests need no room for one.
pub(super) type Reply = Box<Response<Bytes>>;

/// The headers and the body list each of the `debits` whose answer is a denial.
pub(super) fn to_denial(
    settings: &Settings,
    denial: &Denial<'_>,
    debits: &[Debit<'_>],
    answers: &[Answer],
) -> Reply {
    let (grpc_type, seconds) = (grpc_type(denial.request.head), denial.retry_after_secs());
    let denied = debits
        .iter()
        .zip(answers)
        .filter(|(_, answer)| answer.denial().is_some());
    let status = StatusCode::TOO_MANY_REQUESTS;
    let detail = match denial.denied.reason() {
        Reason::NeverFits => "This request costs more than the quota can ever hold.",
        Reason::QueueFull => "Too many requests are waiting.",
        _ => "The rate limit was reached.",
    };
    let mut reply = if let Some(content_type) = grpc_type {
        let mut reply = grpc(content_type, status, detail);
        // A negative pushback tells the client not to retry.
        let pushback = denial.retry_in(1_000_000).map_or("-1".into(), number);
        reply
            .headers_mut()
            .insert(GRPC_PUSHBACK, printable(pushback));
        reply
    } else if let Some((content_type, body)) = &settings.denial_body {
        plain(status, content_type.clone(), body(denial))
    } else {
        plain(
            status,
            PROBLEM_JSON,
            problem(detail, denied.clone(), seconds),
        )
    };
    if let Some(seconds) = seconds {
        reply
            .headers_mut()
            .insert(RETRY_AFTER, printable(number(seconds)));
    }
    let mut fields = Fields::None;
    for (debit, answer) in denied {
        let cost = needed(debit);
        let retry = seconds.map(|seconds| Retry { cost, seconds });
        fields.add(settings.headers, debit.name, &answer.standing, retry);
    }
    fields.write(reply.headers_mut());
    Box::new(reply)
}

/// The tokens that each limit must hold for a charge to pass.
fn needed(debit: &Debit<'_>) -> u64 {
    debit.ask.cost.saturating_add(debit.ask.reserve)
}

fn problem<'a>(
    detail: &str,
    denied: impl Iterator<Item = (&'a Debit<'a>, &'a Answer)>,
    seconds: Option<u64>,
) -> Bytes {
    let mut json = Text(Vec::with_capacity(256));
    json.push(r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#);
    json.push(r#""title":"Too Many Requests","status":429,"detail":""#);
    json.push(detail).push(r#"","violated-policies":["#);
    let mut separator = "";
    for (debit, answer) in denied {
        let longest = answer.denial().map(|denied| denied.limit_index());
        Policy::with(debit.name, &answer.standing, |policy| {
            for (index, (name, limit)) in policy.names.iter().zip(&answer.standing).enumerate() {
                if limit.remaining() < needed(debit) || Some(index) == longest {
                    json.push(separator).push(name);
                    separator = ",";
                }
            }
        });
    }
    json.push("]");
    if let Some(seconds) = seconds {
        json.push(r#","retry_after":"#).push_number(seconds);
    }
    json.push("}");
    json.0.into()
}

#[cold]
pub(super) fn to_fault(head: &dyn Head, fault: Fault) -> Reply {
    let (status, detail) = (fault.status(), fault.detail());
    let mut reply = if let Some(content_type) = grpc_type(head) {
        grpc(content_type, status, &detail)
    } else if status.as_u16() < 400 {
        // Some of these statuses allow no body.
        plain(status, PROBLEM_JSON, Bytes::new())
    } else {
        let (title, code) = (status.canonical_reason().unwrap_or(""), status.as_u16());
        let json = format!(r#"{{"title":"{title}","status":{code},"detail":"{detail}"}}"#);
        plain(status, PROBLEM_JSON, json.into())
    };
    if let Fault::TooManyInFlight = fault {
        reply
            .headers_mut()
            .insert(RETRY_AFTER, printable(number(1)));
    }
    Box::new(reply)
}

/// The request's content type, if it is one of gRPC's or gRPC-Web's.
fn grpc_type(head: &dyn Head) -> Option<HeaderValue> {
    const GRPC: &[u8] = b"application/grpc";
    let mut content_type: &[u8] = &[];
    head.each_line(&CONTENT_TYPE, &mut |line| {
        content_type = line;
        true
    });
    let (start, rest) = content_type.split_at_checked(GRPC.len())?;
    let is_grpc = start.eq_ignore_ascii_case(GRPC) && matches!(rest, [] | [b'+' | b';' | b'-', ..]);
    is_grpc.then(|| HeaderValue::from_bytes(content_type).ok())?
}

/// A trailers-only reply. gRPC clients would read an HTTP error as a fault of the transport.
fn grpc(content_type: HeaderValue, status: StatusCode, message: &str) -> Response<Bytes> {
    let code = match status.as_u16() {
        400 => 3,    // INVALID_ARGUMENT
        401 => 16,   // UNAUTHENTICATED
        404 => 5,    // NOT_FOUND
        429 => 8,    // RESOURCE_EXHAUSTED
        503 => 14,   // UNAVAILABLE
        500.. => 13, // INTERNAL
        _ => 7,      // PERMISSION_DENIED
    };
    let mut reply = plain(StatusCode::OK, content_type, Bytes::new());
    let headers = reply.headers_mut();
    headers.insert(GRPC_STATUS, printable(number(code)));
    headers.insert(GRPC_MESSAGE, printable(message.to_owned().into()));
    reply
}

fn plain(status: StatusCode, content_type: HeaderValue, body: Bytes) -> Response<Bytes> {
    let mut headers = HeaderMap::with_capacity(6);
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(CACHE_CONTROL, NO_STORE);
    let mut reply = Response::new(body);
    (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
    reply
}
