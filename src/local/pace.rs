//! Adapters that pace a stream by items, and a reader or writer by bytes.

use std::borrow::Borrow;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::local::limiter::{Handle, Limiter};
use crate::local::wait::Acquire;
use crate::model::quota::Kind;
use crate::store::{Intent, Place};

/// The most bytes paid for at once, which is also the most that a reader buffers.
const MAX_PORTION: usize = 256 * 1024;

/// Pays for one direction of an adapter, and gives back on drop what was not used.
struct Payer<L: Borrow<Limiter> + Clone> {
    limiter: L,
    waiting: Option<(Acquire<Handle<L>>, usize)>,
    /// Tokens that are paid for and not yet used.
    credit: usize,
}

impl<L: Borrow<Limiter> + Clone> Payer<L> {
    fn new(limiter: L) -> Self {
        Self {
            limiter,
            waiting: None,
            credit: 0,
        }
    }

    /// Waits until some of `wanted` tokens are paid for, and says how many.
    fn poll_credit(&mut self, context: &mut Context<'_>, wanted: usize) -> Poll<usize> {
        while self.credit == 0 {
            let (acquire, portion) = match &mut self.waiting {
                Some(waiting) => waiting,
                None => {
                    let handle = Handle(self.limiter.clone());
                    let portion = portion(&handle, wanted);
                    self.waiting
                        .insert((Acquire::for_adapter(handle, portion as u64), portion))
                }
            };
            // The only denial is a portion that a new, smaller burst no longer fits.
            if ready!(acquire.poll(context, |_| ())).is_ok() {
                self.credit = *portion;
            }
            self.waiting = None;
        }
        Poll::Ready(self.credit.min(wanted))
    }
}

/// How much of `wanted` to ask for. A bucket keeps what a large portion leaves over, but a window
/// loses it; so there it is what can be had at once, or else a slice of under 1%.
fn portion(place: &impl Place, wanted: usize) -> usize {
    if wanted == 1 {
        return 1;
    }
    let most = place.update(Intent::Look, |account| {
        let available = account.available();
        let limits = account.rule.quota.limits().iter();
        let windows = limits.filter(|limit| limit.family() != Kind::Bucket);
        let slices = windows.map(|limit| available.max(limit.burst().div_ceil(256)));
        slices.fold(account.rule.burst, u64::min)
    });
    most.min(wanted.min(MAX_PORTION) as u64) as usize
}

impl<L: Borrow<Limiter> + Clone> Drop for Payer<L> {
    fn drop(&mut self) {
        if self.credit > 0 {
            self.limiter.borrow().refund(self.credit as u64);
        }
    }
}

pin_project! {
    /// A [`Stream`] that yields each item when a [`Limiter`] grants a token for it.
    ///
    /// The limiter is a `&Limiter` or an `Arc<Limiter>`, and may be shared. The adapter waits in
    /// the limiter's queue, and is never dropped from it by a `queue` bound. If it stops being
    /// polled, it holds nobody up: its token is set aside in its turn, and refunded on drop.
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
            this.payer.credit -= ready!(this.payer.poll_credit(context, 1));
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

pin_project! {
    /// An [`AsyncRead`] or [`AsyncWrite`] that passes one byte for each token of a [`Limiter`].
    ///
    /// Buffers may be larger than the burst. Both directions draw on the one limiter, which is a
    /// `&Limiter` or an `Arc<Limiter>` and may be shared. The adapter waits in the limiter's queue,
    /// and is never dropped from it by a `queue` bound. A read or write that is cancelled holds
    /// nobody up: its tokens are set aside in its turn, for the next one.
    ///
    /// A read pays for the bytes that have arrived, before it hands them over. A write pays first,
    /// for at most a burst or 256 KiB; what the writer does not accept is kept for the next write,
    /// and refunded on drop.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use penstock::{Limiter, PacedIo};
    ///
    /// let limiter = Limiter::new("1_000_000/s burst 4096".parse()?)?;
    /// let mut upload = PacedIo::new(Vec::new(), &limiter);
    /// tokio::io::copy(&mut &[0; 20_000][..], &mut upload).await?;
    /// assert_eq!(upload.get_ref().len(), 20_000);
    /// # Ok(()) }
    /// ```
    pub struct PacedIo<T, L> where L: Borrow<Limiter>, L: Clone {
        #[pin]
        io: T,
        // Bytes that were read and are not yet paid for are `buffer[unpaid]`.
        buffer: Vec<u8>,
        unpaid: std::ops::Range<usize>,
        reads: Payer<L>,
        writes: Payer<L>,
    }
}

impl<T, L: Borrow<Limiter> + Clone> PacedIo<T, L> {
    /// Paces `io` at one token a byte.
    pub fn new(io: T, limiter: L) -> Self {
        Self {
            io,
            buffer: Vec::new(),
            unpaid: 0..0,
            reads: Payer::new(limiter.clone()),
            writes: Payer::new(limiter),
        }
    }

    /// The reader or writer.
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// Gives back the reader or writer, and any bytes that were read from it but not handed over.
    pub fn into_parts(self) -> (T, Vec<u8>) {
        (self.io, self.buffer[self.unpaid].to_vec())
    }
}

impl<T: AsyncRead, L: Borrow<Limiter> + Clone> AsyncRead for PacedIo<T, L> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.project();
        if this.unpaid.start == this.unpaid.end && output.remaining() > 0 {
            let size = output.remaining().min(MAX_PORTION);
            this.buffer.resize(size.max(this.buffer.len()), 0);
            let mut input = ReadBuf::new(&mut this.buffer[..size]);
            ready!(this.io.poll_read(context, &mut input))?;
            *this.unpaid = 0..input.filled().len();
        }
        let wanted = this.unpaid.len().min(output.remaining());
        if wanted > 0 {
            let paid = ready!(this.reads.poll_credit(context, wanted));
            output.put_slice(&this.buffer[this.unpaid.start..][..paid]);
            this.unpaid.start += paid;
            this.reads.credit -= paid;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite, L: Borrow<Limiter> + Clone> AsyncWrite for PacedIo<T, L> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        let paid = match bytes.len() {
            0 => 0,
            wanted => ready!(this.writes.poll_credit(context, wanted)),
        };
        let written = ready!(this.io.poll_write(context, &bytes[..paid]))?;
        this.writes.credit -= written.min(paid);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        // A write that was abandoned while it waited must not keep its place in the queue.
        this.writes.waiting = None;
        this.io.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        this.writes.waiting = None;
        this.io.poll_shutdown(context)
    }
}
