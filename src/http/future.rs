//! The response to come.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use super::layer::Settings;
use super::reply::Reply;
use super::service::{Epilogue, Hold};
use crate::sync::Arc;

const FINISHED: &str = "a future is not polled after it has finished";

pin_project! {
    /// The future of [`RateLimit`](super::RateLimit). Dropping it while its request waits gives up
    /// the place in the queue, and takes no tokens.
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        #[pin]
        stage: StageOf<S, B>,
        epilogue: Epilogue,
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
    settings: Arc<Settings>,
    inner: S,
    request: Option<Request<B>>,
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    #[inline(always)]
    pub(super) fn called(future: S::Future, epilogue: Epilogue) -> Self {
        let stage = Stage::Called { future };
        Self { stage, epilogue }
    }

    pub(super) fn refused(reply: Reply) -> Self {
        let (stage, epilogue) = (Stage::Refused { reply: Some(reply) }, Epilogue::default());
        Self { stage, epilogue }
    }

    pub(super) fn held(
        hold: Box<Hold>,
        settings: Arc<Settings>,
        inner: S,
        request: Request<B>,
    ) -> Self {
        let held = Box::new(Held {
            hold: Some(hold),
            settings,
            inner,
            request: Some(request),
        });
        let (stage, epilogue) = (Stage::Held { held }, Epilogue::default());
        Self { stage, epilogue }
    }
}

impl<S: Service<Request<B>>, B> Held<S, B> {
    /// Gives the stage that follows.
    #[inline(never)]
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        epilogue: &mut Epilogue,
    ) -> Poll<Result<StageOf<S, B>, S::Error>> {
        if let Some(hold) = &mut self.hold {
            let request = self.request.as_ref().expect(FINISHED);
            let reply = ready!(hold.poll(context, (&self.settings, request), epilogue));
            self.hold = None;
            if reply.is_some() {
                return Poll::Ready(Ok(Stage::Refused { reply }));
            }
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
                StageProjection::Called { future } if this.epilogue.is_empty() => {
                    return (future.poll(context)).map_ok(|reply| reply.map(ResponseBody::inner));
                }
                StageProjection::Called { future } => {
                    let (mut parts, body) = ready!(future.poll(context))?.into_parts();
                    this.epilogue.run(&mut parts);
                    return Poll::Ready(Ok(Response::from_parts(parts, ResponseBody::inner(body))));
                }
                StageProjection::Refused { reply } => {
                    return Poll::Ready(Ok(reply.take().expect(FINISHED).map(ResponseBody::own)));
                }
                StageProjection::Held { held } => {
                    let next = ready!(held.poll(context, this.epilogue))?;
                    this.stage.set(next);
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
