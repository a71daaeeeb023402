//! The future of a request behind a gate, in any framework: it is refused, or it waits, or it is
//! passed to the service, whose response is then finished.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use pin_project_lite::pin_project;

use super::admission::Admission;
use super::decide::Step;
use super::head::Head;
use super::settings::Settings;
use crate::sync::Arc;

const FINISHED: &str = "a future is not polled after it has finished";

/// A request in a framework's own types, with the service that is to serve it.
pub(super) trait Exchange {
    type Future: Future<Output = Result<Self::Inner, Self::Error>>;
    /// The service's response.
    type Inner;
    /// The gate's response.
    type Outer;
    type Error;

    fn with_head<R>(&self, read: impl FnOnce(&dyn Head) -> R) -> R;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>>;

    /// Passes the request on, with what its admission has for the handler.
    fn call(self, settings: &Settings, admission: &Admission) -> Self::Future;

    fn refuse(self, reply: Response<Bytes>) -> Self::Outer;

    /// Makes any refund, adds the headers, and moves the permits to the body.
    fn finish(
        result: Result<Self::Inner, Self::Error>,
        admission: &mut Admission,
    ) -> Result<Self::Outer, Self::Error>;
}

pin_project! {
    /// `F` is the future of the exchange `E`.
    pub(super) struct Flow<F, E> {
        #[pin]
        stage: Stage<F, E>,
        admission: Admission,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, E> {
        Called { #[pin] future: F },
        // Boxed, so that it takes no room in the futures of requests that pass at once.
        Stopped { stopped: Box<Stopped<E>> },
    }
}

/// A request that did not pass at once.
struct Stopped<E> {
    settings: Arc<Settings>,
    step: Step,
    exchange: Option<E>,
}

impl<F, E> Flow<F, E> {
    #[inline]
    pub(super) fn called(future: F, admission: Admission) -> Self {
        let stage = Stage::Called { future };
        Self { stage, admission }
    }

    pub(super) fn stopped(
        settings: &Arc<Settings>,
        step: Step,
        exchange: E,
        mut admission: Admission,
    ) -> Self {
        admission.end_if_refused(&step);
        let (settings, exchange) = (settings.clone(), Some(exchange));
        let stopped = Box::new(Stopped {
            settings,
            step,
            exchange,
        });
        let stage = Stage::Stopped { stopped };
        Self { stage, admission }
    }
}

enum Next<E: Exchange> {
    Called(E::Future),
    Done(Result<E::Outer, E::Error>),
}

impl<E: Exchange> Stopped<E> {
    #[inline(never)]
    fn poll(&mut self, context: &mut Context<'_>, admission: &mut Admission) -> Poll<Next<E>> {
        let settings = &self.settings;
        let exchange = self.exchange.as_mut().expect(FINISHED);
        if let Step::Wait(waiting) = &mut self.step {
            self.step =
                ready!(exchange.with_head(|head| waiting.poll(settings, context, head, admission)));
            admission.end_if_refused(&self.step);
        }
        if let Step::Refuse(reply) = &mut self.step {
            // Within tokio's budget, so that a caller who retries in a loop lets other tasks run.
            ready!(tokio::task::coop::poll_proceed(context)).made_progress();
            let exchange = self.exchange.take().expect(FINISHED);
            return Poll::Ready(Next::Done(Ok(exchange.refuse(std::mem::take(reply)))));
        }
        Poll::Ready(match ready!(exchange.poll_ready(context)) {
            Ok(()) => Next::Called(
                self.exchange
                    .take()
                    .expect(FINISHED)
                    .call(settings, admission),
            ),
            Err(error) => Next::Done(E::finish(Err(error), admission)),
        })
    }
}

impl<E: Exchange> Future for Flow<E::Future, E> {
    type Output = Result<E::Outer, E::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            match this.stage.as_mut().project() {
                StageProjection::Called { future } => {
                    return (future.poll(context)).map(|result| E::finish(result, this.admission));
                }
                StageProjection::Stopped { stopped } => {
                    match ready!(stopped.poll(context, this.admission)) {
                        Next::Called(future) => this.stage.set(Stage::Called { future }),
                        Next::Done(result) => return Poll::Ready(result),
                    }
                }
            }
        }
    }
}
