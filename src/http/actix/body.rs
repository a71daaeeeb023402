//! A response's body: the service's, or the gate's own.

use std::pin::Pin;
use std::task::{Context, Poll};

use actix_web::body::{BodySize, EitherBody, MessageBody};
use bytes::Bytes;
use pin_project_lite::pin_project;

pin_project! {
    /// The body of a response from [`RateLimit`](super::RateLimit): the inner service's `B`, or
    /// that of a refusal.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        source: EitherBody<B, Bytes>,
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B) -> Self {
        let source = EitherBody::left(body);
        Self { source }
    }

    pub(super) fn own(body: Bytes) -> Self {
        let source = EitherBody::right(body);
        Self { source }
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
        self.project().source.poll_next(context)
    }

    #[inline]
    fn try_into_bytes(self) -> Result<Bytes, Self> {
        self.source
            .try_into_bytes()
            .map_err(|source| Self { source })
    }
}
