//! A response's body: the service's, or the gate's own.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actix_web::body::{BodySize, EitherBody, MessageBody};
use bytes::Bytes;
use pin_project_lite::pin_project;

use crate::http::in_flight::InFlight;

pin_project! {
    /// The body of a response from [`RateLimit`](super::RateLimit): the inner service's `B`, or
    /// that of a refusal.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        source: EitherBody<B, Bytes>,
        in_flight: Option<InFlight>,
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, in_flight: Option<InFlight>) -> Self {
        let source = EitherBody::left(body);
        Self { source, in_flight }
    }

    pub(super) fn own(body: Bytes) -> Self {
        let (source, in_flight) = (EitherBody::right(body), None);
        Self { source, in_flight }
    }
}

impl<B: MessageBody + 'static> MessageBody for ResponseBody<B> {
    type Error = <EitherBody<B, Bytes> as MessageBody>::Error;

    #[inline]
    fn size(&self) -> BodySize {
        self.source.size()
    }

    #[inline]
    fn poll_next(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let this = self.project();
        let chunk = ready!(this.source.poll_next(context));
        if !matches!(chunk, Some(Ok(_))) {
            *this.in_flight = None;
        }
        Poll::Ready(chunk)
    }

    #[inline]
    fn try_into_bytes(self) -> Result<Bytes, Self> {
        self.source
            .try_into_bytes()
            .map_err(|source| Self { source, ..self })
    }
}
