//! How an adapter waits for its tokens.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::source::{OwnedLine, Pace};
use crate::local::access::{Access, Planned};
use crate::local::operations::{Available, GiveBack, QuotaInForce};
use crate::local::wait::{Acquire, Waiting, within_budget};
use crate::model::limits::Refund;
use crate::model::quota::{Kind, Limit};
use crate::model::standing::Receipt;

/// The most bytes paid for at once, which is also the most that a reader buffers.
pub(super) const MAX_PORTION: usize = 256 * 1024;

/// How often an adapter under a count of 0 looks for a new quota.
const PAUSE: Duration = Duration::from_millis(100);

/// Pays for one direction of an adapter.
pub(super) struct Payer<L: Pace> {
    limiter: L,
    phase: Phase<L>,
}

enum Phase<L: Pace> {
    Idle,
    /// In line for this many tokens.
    Waiting(Acquire<Waiting<OwnedLine<L>>>, usize),
    /// The quota admits nothing.
    Paused(Pin<Box<dyn Future<Output = ()> + Send + Sync>>),
}

/// Tokens that were just taken. Those not kept go back when it is dropped.
pub(super) struct Payment<'a, L: Pace> {
    limiter: &'a L,
    unused: usize,
    receipt: Option<Receipt>,
}

impl<L: Pace> Payer<L> {
    pub(super) fn new(limiter: L) -> Self {
        let phase = Phase::Idle;
        Self { limiter, phase }
    }

    pub(super) fn limiter(&self) -> &dyn fmt::Debug {
        self.limiter.limiter()
    }

    /// Waits for at least one token. It asks for no more than `wanted`, but a wait that an earlier
    /// call began may bring more.
    pub(super) fn poll_pay(
        &mut self,
        context: &mut Context<'_>,
        wanted: usize,
    ) -> Poll<Payment<'_, L>> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Idle => {
                    let portion = portion(&self.limiter.bucket(), wanted);
                    let mut wait =
                        Waiting::for_adapter(OwnedLine(self.limiter.clone()), portion as u64);
                    wait.standing = Some(Box::default());
                    Phase::Waiting(Acquire::new(wait), portion)
                }
                Phase::Waiting(acquire, portion) => {
                    let limiter = &self.limiter;
                    if ready!(within_budget(context, |context| acquire.poll(context))).is_ok() {
                        let (unused, standing) = (*portion, acquire.wait.standing.take());
                        let receipt =
                            standing.map(|standing| Receipt::new(unused as u64, *standing));
                        self.phase = Phase::Idle;
                        return Poll::Ready(Payment {
                            limiter,
                            unused,
                            receipt,
                        });
                    }
                    // The portion no longer fits the quota, or its turn has passed.
                    match (limiter.bucket().run(QuotaInForce()))
                        .limits()
                        .iter()
                        .any(|limit| limit.count() == 0)
                    {
                        true => Phase::Paused(acquire.sleep(PAUSE)),
                        false => Phase::Idle,
                    }
                }
                Phase::Paused(timer) => {
                    ready!(timer.as_mut().poll(context));
                    Phase::Idle
                }
            };
        }
    }

    /// Gives up any place in line, and says whether there was a wait.
    #[cfg(feature = "tokio")]
    pub(super) fn cancel(&mut self) -> bool {
        !matches!(std::mem::replace(&mut self.phase, Phase::Idle), Phase::Idle)
    }
}

impl<L: Pace> Payment<'_, L> {
    pub(super) fn tokens(&self) -> usize {
        self.unused
    }

    pub(super) fn keep(mut self, used: usize) {
        self.unused = self.unused.saturating_sub(used);
    }
}

impl<L: Pace> Drop for Payment<'_, L> {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take().filter(|_| self.unused > 0) {
            let refund = GiveBack(Refund::of(&receipt, self.unused as u64));
            self.limiter.bucket().run_under(None, refund);
        }
    }
}

/// How much of `wanted` to ask for.
fn portion(bucket: &impl Planned, wanted: usize) -> usize {
    if wanted == 1 {
        return 1;
    }
    let most = |limit: &Limit| match limit.kind() {
        // A bucket keeps what a large portion leaves over.
        Kind::Bucket => limit.burst(),
        // A leaky bucket spaces portions by their size. Timers are no finer than a millisecond.
        Kind::Leaky => (u128::from(limit.count()) * 1_000_000 / limit.period().as_nanos()) as u64,
        // A window loses it, so this is what can be had at once, or else a slice of under 1%.
        _ => bucket.run(Available(None)).max(limit.burst().div_ceil(256)),
    };
    let wanted = wanted.min(MAX_PORTION) as u64;
    let portion = (bucket.run(QuotaInForce()))
        .limits()
        .iter()
        .map(most)
        .fold(wanted, u64::min);
    portion.max(1) as usize
}
