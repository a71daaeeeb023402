//! Pacing a reader or writer, at a token a byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::payer::{MAX_PORTION, Payer};
use super::source::Pace;

pin_project! {
    /// An [`AsyncRead`] or [`AsyncWrite`] that passes one byte for each token of a [`Limiter`](crate::Limiter).
    ///
    /// Buffers may be larger than the burst. Both directions draw on the one limiter, which is a
    /// `&Limiter`, an `Arc<Limiter>` or [a key](crate::PacedKey), and may be shared.
    /// The adapter waits in the limiter's queue,
    /// and is never dropped from it by a `queue` bound. A read or write that is cancelled holds
    /// nobody up. Under a count of 0 the adapter pauses until the quota changes.
    ///
    /// A read pays for the bytes that have arrived, before it hands them over. A write pays first,
    /// for at most a burst or 256 KiB; what the writer does not accept goes back at once, so a
    /// peer that stalls holds no tokens.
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
    pub struct PacedIo<T, L> where L: Pace {
        #[pin]
        io: T,
        // Bytes that were read and are not yet paid for are `buffer[unpaid]`.
        buffer: Vec<u8>,
        unpaid: std::ops::Range<usize>,
        reads: Payer<L>,
        writes: Payer<L>,
    }
}

impl<T, L: Pace> PacedIo<T, L> {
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

impl<T: AsyncRead, L: Pace> AsyncRead for PacedIo<T, L> {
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
            let payment = ready!(this.reads.poll_pay(context, wanted));
            let paid = payment.tokens().min(wanted);
            output.put_slice(&this.buffer[this.unpaid.start..][..paid]);
            this.unpaid.start += paid;
            payment.keep(paid);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite, L: Pace> AsyncWrite for PacedIo<T, L> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        if bytes.is_empty() {
            return this.io.poll_write(context, bytes);
        }
        let payment = ready!(this.writes.poll_pay(context, bytes.len()));
        let paid = payment.tokens().min(bytes.len());
        let written = ready!(this.io.poll_write(context, &bytes[..paid]))?;
        payment.keep(written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A pending write keeps its place: callers flush between polls of it, and need its wake-up.
        self.project().io.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        if this.writes.cancel() {
            // The wait that would have woken this task is gone.
            context.waker().wake_by_ref();
        }
        this.io.poll_shutdown(context)
    }
}

impl<T, L: Pace> fmt::Debug for PacedIo<T, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut paced = f.debug_struct("PacedIo");
        paced
            .field("limiter", self.reads.limiter())
            .finish_non_exhaustive()
    }
}
