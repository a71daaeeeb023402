//! The middleware, which passes each request on, refuses it, or holds it.

use std::future::{Ready, ready};
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::Error;
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform};

use super::body::ResponseBody;
use super::convert::ActixHead;
use super::future::{ActixExchange, ResponseFuture};
use crate::http::admission::Admission;
use crate::http::decide::{Step, decide};
use crate::http::flow::{Exchange, Flow};
use crate::http::gate::Gate;
use crate::http::settings::Settings;
use crate::sync::Arc;

impl<S, B, L> Transform<S, ServiceRequest> for Gate<L>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
{
    type Response = ServiceResponse<ResponseBody<B>>;
    type Error = Error;
    type Transform = RateLimit<S>;
    type InitError = ();
    type Future = Ready<Result<RateLimit<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        let (inner, settings) = (Rc::new(inner), self.settings.clone());
        ready(Ok(RateLimit { inner, settings }))
    }
}

/// An actix-web service behind a [`Gate`]. A refusal is a response, not an error.
#[derive(Debug)]
pub struct RateLimit<S> {
    inner: Rc<S>,
    settings: Arc<Settings>,
}

impl<S, B> Service<ServiceRequest> for RateLimit<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
{
    type Response = ServiceResponse<ResponseBody<B>>;
    type Error = Error;
    type Future = ResponseFuture<S>;

    #[inline]
    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&self, request: ServiceRequest) -> Self::Future {
        let mut admission = Admission::default();
        let head = ActixHead::new(request.request());
        let step = decide(&self.settings, &head, &mut admission);
        let inner = self.inner.clone();
        let exchange = ActixExchange { inner, request };
        let flow = match step {
            Step::Pass => Flow::called(exchange.call(&self.settings, &admission), admission),
            step => Flow::stopped(&self.settings, step, exchange, admission),
        };
        ResponseFuture { flow }
    }
}
