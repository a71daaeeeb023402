//! The response to come.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::response::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use crate::http::admission::Admission;
use crate::http::flow::{Exchange, Flow};
use crate::http::head::Head;
use crate::http::settings::{RefundFn, Settings};

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit). Dropping it while its request waits gives up
    /// the place in the queue, and takes no tokens.
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        #[pin]
        pub(super) flow: Flow<S::Future, TowerExchange<S, B>>,
    }
}

pub(super) struct TowerExchange<S, B> {
    pub(super) inner: S,
    pub(super) request: Request<B>,
}

impl<S, In, Out> Exchange for TowerExchange<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Future = S::Future;
    type Inner = Response<Out>;
    type Outer = Response<ResponseBody<Out>>;
    type Error = S::Error;

    fn with_head<R>(&self, read: impl FnOnce(&dyn Head) -> R) -> R {
        read(&self.request)
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(mut self, settings: &Settings, admission: &Admission) -> S::Future {
        admission.attach(settings, || self.request.extensions_mut());
        self.inner.call(self.request)
    }

    fn refuse(self, reply: Response<Bytes>) -> Self::Outer {
        reply.map(ResponseBody::own)
    }

    #[inline]
    fn finish(
        mut result: Result<Self::Inner, S::Error>,
        admission: &mut Admission,
    ) -> Result<Self::Outer, S::Error> {
        let in_flight = admission.take_in_flight();
        if let Ok(response) = &mut result {
            admission.refund_if(|test| passes(test, response));
            admission.fields.write(response.headers_mut());
        }
        result.map(|response| response.map(|body| ResponseBody::inner(body, in_flight)))
    }
}

/// Lends the response's head to the test of `refund_if`.
#[inline(never)]
fn passes<B>(test: &RefundFn, response: &mut Response<B>) -> bool {
    let (mut parts, ()) = Response::new(()).into_parts();
    (parts.status, parts.version) = (response.status(), response.version());
    let mut swap = |parts: &mut Parts| {
        std::mem::swap(&mut parts.headers, response.headers_mut());
        std::mem::swap(&mut parts.extensions, response.extensions_mut());
    };
    swap(&mut parts);
    let passes = test(&parts);
    swap(&mut parts);
    passes
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().flow.poll(context)
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
