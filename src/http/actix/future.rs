//! The response to come.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use actix_web::dev::{Service, ServiceRequest, ServiceResponse};
use actix_web::{HttpMessage, HttpRequest};
use pin_project_lite::pin_project;

use super::body::ResponseBody;
use super::convert::{self, ActixHead};
use crate::http::admission::Admission;
use crate::http::judge::Hold;
use crate::http::reply::{self, Reply};
use crate::http::settings::Settings;

const FINISHED: &str = "a future is not polled after it has finished";

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit). Dropping it while its request waits gives up
    /// the place in the queue, and takes no tokens.
    pub struct ResponseFuture<S> where S: Service<ServiceRequest> {
        #[pin]
        stage: StageOf<S>,
        admission: Admission,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, H> {
        Called { #[pin] future: F },
        Refused { reply: Option<Reply>, request: HttpRequest },
        Held { held: H },
    }
}

type StageOf<S> = Stage<<S as Service<ServiceRequest>>::Future, Box<Held<S>>>;

/// A request that waits: first for its tokens, then for the service to be ready.
struct Held<S> {
    hold: Option<Box<Hold>>,
    inner: Rc<S>,
    request: Option<ServiceRequest>,
}

#[inline(always)]
pub(super) fn attach_grants(settings: &Settings, admission: &Admission, request: &ServiceRequest) {
    if settings.attaches_grants {
        let mut extensions = request.extensions_mut();
        let grants = admission.grants().after(extensions.remove());
        extensions.insert(grants);
    }
}

impl<S: Service<ServiceRequest>> ResponseFuture<S> {
    #[inline(always)]
    pub(super) fn called(future: S::Future, admission: Admission) -> Self {
        let stage = Stage::Called { future };
        Self { stage, admission }
    }

    pub(super) fn refused(reply: Reply, request: ServiceRequest) -> Self {
        let (reply, request) = (Some(reply), request.into_parts().0);
        let (stage, admission) = (Stage::Refused { reply, request }, Admission::default());
        Self { stage, admission }
    }

    pub(super) fn held(
        hold: Box<Hold>,
        inner: Rc<S>,
        request: ServiceRequest,
        admission: Admission,
    ) -> Self {
        let held = Box::new(Held {
            hold: Some(hold),
            inner,
            request: Some(request),
        });
        let stage = Stage::Held { held };
        Self { stage, admission }
    }
}

impl<S: Service<ServiceRequest>> Held<S> {
    /// Gives the stage that follows.
    #[inline(never)]
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        admission: &mut Admission,
    ) -> Poll<Result<StageOf<S>, S::Error>> {
        if let Some(hold) = &mut self.hold {
            let request = self.request.as_ref().expect(FINISHED);
            let reply = ready!(hold.poll(context, &ActixHead::new(request.request()), admission));
            if reply.is_some() {
                let request = request.request().clone();
                return Poll::Ready(Ok(Stage::Refused { reply, request }));
            }
            attach_grants(&hold.settings, admission, request);
            self.hold = None;
        }
        ready!(self.inner.poll_ready(context))?;
        let future = self.inner.call(self.request.take().expect(FINISHED));
        Poll::Ready(Ok(Stage::Called { future }))
    }
}

impl<S, B> Future for ResponseFuture<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    type Output = Result<ServiceResponse<ResponseBody<B>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            match this.stage.as_mut().project() {
                StageProjection::Called { future } => {
                    let mut result = ready!(future.poll(context));
                    let permit = this.admission.permit.take();
                    if let Ok(response) = &mut result {
                        this.admission
                            .refund_if(|test| test(&convert::parts(response.response())));
                        this.admission.fields.write(response.headers_mut());
                    }
                    let wrap = |_: &mut _, body| ResponseBody::inner(body, permit);
                    return Poll::Ready(result.map(|response| response.map_body(wrap)));
                }
                StageProjection::Refused { reply, request } => {
                    let response = convert::response(*ready!(reply::poll(reply, context)));
                    let response = response.map_body(|_, body| ResponseBody::own(body));
                    return Poll::Ready(Ok(ServiceResponse::new(request.clone(), response)));
                }
                StageProjection::Held { held } => {
                    let next = ready!(held.poll(context, this.admission))?;
                    this.stage.set(next);
                }
            }
        }
    }
}

impl<S: Service<ServiceRequest>> fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
