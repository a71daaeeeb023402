//! Pacing a stream, at a token an item.

use std::borrow::Borrow;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use pin_project_lite::pin_project;

use super::payer::Payer;
use crate::local::limiter::Limiter;

pin_project! {
    /// A [`Stream`] that yields each item when a [`Limiter`] grants a token for it.
    ///
    /// The limiter is a `&Limiter` or an `Arc<Limiter>`, and may be shared. The adapter waits in
    /// the limiter's queue, and is never dropped from it by a `queue` bound. If it stops being
    /// polled, it holds nobody up. Under a count of 0 it pauses until the quota changes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), penstock::Error> {
    /// use futures_util::{StreamExt, stream};
    /// use penstock::{Limiter, PacedStream};
    ///
    /// let limiter = Limiter::new("1000/s burst 1".parse()?)?;
    /// let jobs = PacedStream::new(stream::iter(0..10), &limiter);
    /// assert_eq!(jobs.count().await, 10);
    /// # Ok(()) }
    /// ```
    pub struct PacedStream<S, L> where S: Stream, L: Borrow<Limiter>, L: Clone {
        #[pin]
        stream: S,
        next: Option<S::Item>,
        payer: Payer<L>,
    }
}

impl<S: Stream, L: Borrow<Limiter> + Clone> PacedStream<S, L> {
    /// Paces `stream` at one token an item.
    pub fn new(stream: S, limiter: L) -> Self {
        Self {
            stream,
            next: None,
            payer: Payer::new(limiter),
        }
    }
}

impl<S: Stream, L: Borrow<Limiter> + Clone> Stream for PacedStream<S, L> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        // The item comes first, so that an idle or ended stream holds no token.
        if this.next.is_none() {
            *this.next = ready!(this.stream.poll_next(context));
        }
        if this.next.is_some() {
            ready!(this.payer.poll_pay(context, 1)).keep(1);
        }
        Poll::Ready(this.next.take())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let (held, (low, high)) = (usize::from(self.next.is_some()), self.stream.size_hint());
        (
            low.saturating_add(held),
            high.and_then(|high| high.checked_add(held)),
        )
    }
}

impl<S: Stream, L: Borrow<Limiter> + Clone> fmt::Debug for PacedStream<S, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut paced = f.debug_struct("PacedStream");
        paced
            .field("limiter", self.payer.limiter())
            .finish_non_exhaustive()
    }
}
