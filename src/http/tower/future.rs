//! The response to come.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::response::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use crate::http::admission::Admission;
use crate::http::judge::Hold;
use crate::http::reply::{self, Reply};
use crate::http::settings::{RefundFn, Settings};

const FINISHED: &str = "a future is not polled after it has finished";

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit). Dropping it while its request waits gives up
    /// the place in the queue, and takes no tokens.
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        #[pin]
        stage: StageOf<S, B>,
        admission: Admission,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, H> {
        Called { #[pin] future: F },
        Refused { reply: Option<Reply> },
        Held { held: H },
    }
}

type StageOf<S, B> = Stage<<S as Service<Request<B>>>::Future, Box<Held<S, B>>>;

/// A request that waits: first for its tokens, then for the service to be ready.
struct Held<S, B> {
    hold: Option<Box<Hold>>,
    inner: S,
    request: Option<Request<B>>,
}

#[inline(always)]
pub(super) fn attach_grants<B>(
    settings: &Settings,
    admission: &Admission,
    request: &mut Request<B>,
) {
    if settings.attaches_grants {
        let grants = admission.grants().after(request.extensions_mut().remove());
        request.extensions_mut().insert(grants);
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    #[inline(always)]
    pub(super) fn called(future: S::Future, admission: Admission) -> Self {
        let stage = Stage::Called { future };
        Self { stage, admission }
    }

    #[inline]
    pub(super) fn refused(reply: Reply) -> Self {
        let (stage, admission) = (Stage::Refused { reply: Some(reply) }, Admission::default());
        Self { stage, admission }
    }

    pub(super) fn held(
        hold: Box<Hold>,
        inner: S,
        request: Request<B>,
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

impl<S: Service<Request<B>>, B> Held<S, B> {
    /// Gives the stage that follows.
    #[inline(never)]
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        admission: &mut Admission,
    ) -> Poll<Result<StageOf<S, B>, S::Error>> {
        if let Some(hold) = &mut self.hold {
            let request = self.request.as_mut().expect(FINISHED);
            let reply = ready!(hold.poll(context, request, admission));
            if reply.is_some() {
                return Poll::Ready(Ok(Stage::Refused { reply }));
            }
            attach_grants(&hold.settings, admission, request);
            self.hold = None;
        }
        ready!(self.inner.poll_ready(context))?;
        let future = self.inner.call(self.request.take().expect(FINISHED));
        Poll::Ready(Ok(Stage::Called { future }))
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            match this.stage.as_mut().project() {
                StageProjection::Called { future } => {
                    let mut result = ready!(future.poll(context));
                    let permit = this.admission.permit.take();
                    if let Ok(response) = &mut result {
                        this.admission.refund_if(|test| passes(test, response));
                        this.admission.fields.write(response.headers_mut());
                    }
                    let wrap = |body| ResponseBody::inner(body, permit);
                    return Poll::Ready(result.map(|response| response.map(wrap)));
                }
                StageProjection::Refused { reply } => {
                    return reply::poll(reply, context)
                        .map(|reply| Ok(reply.map(ResponseBody::own)));
                }
                StageProjection::Held { held } => {
                    let next = ready!(held.poll(context, this.admission))?;
                    this.stage.set(next);
                }
            }
        }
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

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
