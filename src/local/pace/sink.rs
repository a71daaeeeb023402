//! Pacing a sink, at a token an item.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_sink::Sink;
use pin_project_lite::pin_project;

use super::payer::Payer;
use super::source::Pace;

pin_project! {
    /// A [`Sink`] that passes each item on when a [`Limiter`](crate::Limiter) grants a token for it.
    ///
    /// The limiter is a `&Limiter`, an `Arc<Limiter>` or [a key](crate::PacedKey), and may be shared.
    /// The adapter waits in the limiter's queue, and is never dropped from it by a `queue` bound. Under a count of 0 it
    /// pauses until the quota changes.
    ///
    /// It buffers one item, and pays for it only when the inner sink is ready for it. As with any
    /// sink, flush or close it to be sure that the last item has gone; `send` flushes.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use futures_util::SinkExt;
    /// use penstock::{Limiter, PacedSink};
    ///
    /// let limiter = Limiter::new("1000/s burst 1".parse()?)?;
    /// let mut outbox = PacedSink::new(Vec::new(), &limiter);
    /// outbox.send("hello").await?;
    /// outbox.send("again").await?;
    /// assert_eq!(outbox.get_ref(), &["hello", "again"]);
    /// # Ok(()) }
    /// ```
    pub struct PacedSink<S, Item, L> where L: Pace {
        #[pin]
        sink: S,
        unpaid: Option<Item>,
        payer: Payer<L>,
    }
}

impl<S: Sink<Item>, Item, L: Pace> PacedSink<S, Item, L> {
    /// Paces `sink` at one token an item.
    pub fn new(sink: S, limiter: L) -> Self {
        Self {
            sink,
            unpaid: None,
            payer: Payer::new(limiter),
        }
    }

    /// The inner sink.
    pub fn get_ref(&self) -> &S {
        &self.sink
    }

    /// Gives back the inner sink, and any item that was not yet passed on to it.
    pub fn into_parts(self) -> (S, Option<Item>) {
        (self.sink, self.unpaid)
    }
}

impl<S: Sink<Item>, Item, L: Pace> Sink<Item> for PacedSink<S, Item, L> {
    type Error = S::Error;

    fn poll_ready(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let mut this = self.project();
        if this.unpaid.is_none() {
            return Poll::Ready(Ok(()));
        }
        ready!(this.sink.as_mut().poll_ready(context))?;
        let Poll::Ready(payment) = this.payer.poll_pay(context, 1) else {
            // Items that the inner sink has buffered would otherwise leave together, much later.
            ready!(this.sink.poll_flush(context))?;
            return Poll::Pending;
        };
        if let Some(item) = this.unpaid.take() {
            this.sink.start_send(item)?;
            payment.keep(1);
        }
        Poll::Ready(Ok(()))
    }

    fn start_send(self: Pin<&mut Self>, item: Item) -> Result<(), S::Error> {
        let unpaid = self.project().unpaid;
        assert!(
            unpaid.is_none(),
            "`start_send` was called before `poll_ready` succeeded"
        );
        *unpaid = Some(item);
        Ok(())
    }

    fn poll_flush(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        self.project().sink.poll_flush(context)
    }

    fn poll_close(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        self.project().sink.poll_close(context)
    }
}

impl<S, Item, L: Pace> fmt::Debug for PacedSink<S, Item, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut paced = f.debug_struct("PacedSink");
        paced
            .field("limiter", self.payer.limiter())
            .finish_non_exhaustive()
    }
}
