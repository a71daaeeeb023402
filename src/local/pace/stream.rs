//! Pacing a stream, at a token an item or by the items' weights.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use pin_project_lite::pin_project;

use super::payer::Payer;
use super::source::Pace;

pin_project! {
    /// A [`Stream`] that yields each item when a [`Limiter`](crate::Limiter) grants a token for it.
    ///
    /// The limiter is a `&Limiter`, an `Arc<Limiter>` or [a key](crate::PacedKey), and may be shared.
    /// The adapter waits in the limiter's queue, and is never dropped from it by a `queue` bound. If it stops being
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
    pub struct PacedStream<S, L, W = fn(&<S as Stream>::Item) -> usize> where S: Stream, L: Pace {
        #[pin]
        stream: S,
        next: Option<S::Item>,
        // What is still to be paid for `next`.
        unpaid: usize,
        weigh: W,
        payer: Payer<L>,
    }
}

impl<S: Stream, L: Pace> PacedStream<S, L> {
    /// Paces `stream` at one token an item.
    pub fn new(stream: S, limiter: L) -> Self {
        Self::weighed(stream, limiter, |_| 1)
    }
}

impl<S: Stream, L: Pace, W: FnMut(&S::Item) -> usize> PacedStream<S, L, W> {
    /// Paces `stream` at as many tokens an item as `weigh` says, such as a chunk's bytes.
    ///
    /// An item may weigh more than the burst. It is then paid for in parts, and yielded after the
    /// last. The parts stay spent if the stream is dropped before that.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), penstock::Error> {
    /// # use futures_util::{StreamExt, stream};
    /// # use penstock::{Limiter, PacedStream};
    /// let bytes = Limiter::new("1000/day".parse()?)?;
    /// let chunks = stream::iter(["hello, ", "world"]);
    /// assert_eq!(PacedStream::weighed(chunks, &bytes, |chunk| chunk.len()).count().await, 2);
    /// assert_eq!(bytes.available(), 988);
    /// # Ok(()) }
    /// ```
    pub fn weighed(stream: S, limiter: L, weigh: W) -> Self {
        Self {
            stream,
            next: None,
            unpaid: 0,
            weigh,
            payer: Payer::new(limiter),
        }
    }
}

impl<S: Stream, L: Pace, W: FnMut(&S::Item) -> usize> Stream for PacedStream<S, L, W> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        // The item comes first, so that an idle or ended stream holds no token.
        if this.next.is_none() {
            let item = ready!(this.stream.poll_next(context));
            *this.unpaid = item.as_ref().map_or(0, this.weigh);
            *this.next = item;
        }
        while *this.unpaid > 0 {
            let payment = ready!(this.payer.poll_pay(context, *this.unpaid));
            let paid = payment.tokens().min(*this.unpaid);
            *this.unpaid -= paid;
            payment.keep(paid);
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

impl<S: Stream, L: Pace, W> fmt::Debug for PacedStream<S, L, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut paced = f.debug_struct("PacedStream");
        paced
            .field("limiter", self.payer.limiter())
            .finish_non_exhaustive()
    }
}
