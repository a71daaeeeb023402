//! The layer, and the service that passes each request on, refuses it, or holds it.

use std::task::{Context, Poll};

use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::body::ResponseBody;
use super::future::{ResponseFuture, TowerExchange};
use crate::KeyedLimiter;
use crate::backend::ClientKey;
use crate::http::admission::Admission;
use crate::http::decide::{Step, decide};
use crate::http::flow::Flow;
use crate::http::gate::Gate;
use crate::http::settings::Settings;
use crate::sync::Arc;

/// The [`Gate`], under the name that tower users expect. See there for its methods.
pub type RateLimitLayer<L = Arc<KeyedLimiter<ClientKey>>> = Gate<L>;

impl<S, L> Layer<S> for Gate<L> {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        let settings = self.settings.clone();
        RateLimit { inner, settings }
    }
}

/// A tower service behind a [`Gate`].
///
/// A refusal is a response, so the error type is the inner service's. That service must be `Clone`,
/// since a request that waits takes a clone along.
///
/// The response's body is a [`ResponseBody`], which `Router::layer`, hyper and tonic take as it is.
/// To wrap a whole router for `axum::serve`, map the response with `IntoResponse::into_response`.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    settings: Arc<Settings>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let mut admission = Admission::default();
        let step = decide(&self.settings, &request, &mut admission);
        let Step::Pass = step else {
            return self.stop(step, request, admission);
        };
        admission.attach(&self.settings, || request.extensions_mut());
        ResponseFuture {
            flow: Flow::called(self.inner.call(request), admission),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    /// The future of a request that is refused, or has to wait.
    #[inline(never)]
    fn stop<B>(
        &mut self,
        step: Step,
        request: Request<B>,
        admission: Admission,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        // The service is not called now, so what `poll_ready` reserved for this request, such as a
        // slot of a concurrency limit, is let go. A clone has no reservation.
        self.inner = self.inner.clone();
        let inner = self.inner.clone();
        let exchange = TowerExchange { inner, request };
        let flow = Flow::stopped(&self.settings, step, exchange, admission);
        ResponseFuture { flow }
    }
}
