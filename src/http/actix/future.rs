//! The response to come.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::dev::{Service, ServiceRequest, ServiceResponse};
use actix_web::{Error, HttpMessage};
use bytes::Bytes;
use http::Response;
use pin_project_lite::pin_project;

use super::body::ResponseBody;
use super::convert::{self, ActixHead};
use crate::http::admission::Admission;
use crate::http::flow::{Exchange, Flow};
use crate::http::head::Head;
use crate::http::settings::Settings;

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit). Dropping it while its request waits gives up
    /// the place in the queue, and takes no tokens.
    pub struct ResponseFuture<S> where S: Service<ServiceRequest> {
        #[pin]
        pub(super) flow: Flow<S::Future, ActixExchange<S>>,
    }
}

pub(super) struct ActixExchange<S> {
    pub(super) inner: Rc<S>,
    pub(super) request: ServiceRequest,
}

impl<S, B> Exchange for ActixExchange<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
{
    type Future = S::Future;
    type Inner = ServiceResponse<B>;
    type Outer = ServiceResponse<ResponseBody<B>>;
    type Error = Error;

    fn with_head<R>(&self, read: impl FnOnce(&dyn Head) -> R) -> R {
        read(&ActixHead::new(self.request.request()))
    }

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(self, settings: &Settings, admission: &Admission) -> S::Future {
        admission.attach(settings, || self.request.extensions_mut());
        self.inner.call(self.request)
    }

    fn refuse(self, reply: Response<Bytes>) -> Self::Outer {
        let response = convert::response(reply).map_body(|_, body| ResponseBody::own(body));
        self.request.into_response(response)
    }

    #[inline]
    fn finish(
        result: Result<Self::Inner, Error>,
        admission: &mut Admission,
    ) -> Result<Self::Outer, Error> {
        let in_flight = admission.take_in_flight();
        match result {
            Ok(mut response) => {
                admission.refund_if(|test| test(&convert::parts(response.response())));
                admission.fields.write(response.headers_mut());
                Ok(response.map_body(|_, body| ResponseBody::inner(body, in_flight)))
            }
            Err(error) => Err(finish_later(error, std::mem::take(admission))),
        }
    }
}

/// An error becomes a response further out. Some can do so only once, so it is not tried here.
#[cold]
fn finish_later(mut error: Error, admission: Admission) -> Error {
    error.add_response_mapper(move |mut response| {
        admission.refund_if(|test| test(&convert::parts(&response)));
        admission.fields.clone().write(response.headers_mut());
        response
    });
    error
}

impl<S, B> Future for ResponseFuture<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
{
    type Output = Result<ServiceResponse<ResponseBody<B>>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().flow.poll(context)
    }
}

impl<S: Service<ServiceRequest>> fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
