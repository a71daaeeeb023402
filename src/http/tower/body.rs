//! A response's body: the service's, or the gate's own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::http::in_flight::InFlight;

pin_project! {
    /// The body of a response from [`RateLimit`](super::RateLimit): the inner service's `B`, or
    /// that of a refusal.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        source: Source<B>,
        in_flight: Option<InFlight>,
    }
}

pin_project! {
    #[project = SourceProjection]
    #[derive(Debug)]
    enum Source<B> {
        Inner { #[pin] body: B },
        // Boxed, so that it takes no room in the responses that are admitted.
        Own { rest: Box<Bytes> },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, in_flight: Option<InFlight>) -> Self {
        let source = Source::Inner { body };
        Self { source, in_flight }
    }

    pub(super) fn own(rest: Bytes) -> Self {
        let (source, in_flight) = (Source::Own { rest: rest.into() }, None);
        Self { source, in_flight }
    }
}

/// An empty body, which outer layers such as CORS need for replies of their own.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        match this.source.project() {
            SourceProjection::Inner { mut body } => {
                let frame = ready!(body.as_mut().poll_frame(context));
                if this.in_flight.is_some()
                    && (!matches!(frame, Some(Ok(_))) || body.is_end_stream())
                {
                    *this.in_flight = None;
                }
                Poll::Ready(frame)
            }
            SourceProjection::Own { rest } => Poll::Ready(
                (!rest.is_empty()).then(|| Ok(Frame::data(std::mem::take(&mut **rest)))),
            ),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Inner { body } => body.is_end_stream(),
            Source::Own { rest } => rest.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Inner { body } => body.size_hint(),
            Source::Own { rest } => SizeHint::with_exact(rest.len() as u64),
        }
    }
}
