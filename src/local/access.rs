//! One bucket, wherever it lives: a `Limiter`'s only one, or a key's. What the two limiters have in
//! common is written on this.

use core::time::Duration;

use super::account::{Mode, OpenAccount};
use super::driver::Operation;
use super::operations::{GiveBack, OnHeap, Report, Reported, Take};
use crate::clock::Timeline;
use crate::model::decision::Denied;
use crate::model::error::Error;
use crate::model::limits::Refund;
use crate::model::standing::{Receipt, Standing};
use crate::model::time::block_nanos;

pub(crate) trait Access {
    fn timeline(&self) -> &Timeline;

    /// Applies `operation` atomically.
    fn run<O: Operation>(&self, operation: O) -> O::Output;

    fn standing(&self) -> Standing {
        let mut standing = Standing::default();
        self.run(Report(&mut standing));
        standing
    }

    fn take_refundable(&self, cost: u64) -> Result<Receipt, Denied> {
        let mut standing = Standing::default();
        self.run(Reported {
            take: Take(cost, Mode::Try),
            standing: &mut standing,
            on_grant: true,
        })?;
        Ok(Receipt::new(cost, standing))
    }

    fn refund_grant(&self, receipt: &Receipt, tokens: u64) {
        self.run(GiveBack(Refund::of(receipt, tokens)));
    }

    fn block(&self, duration: Duration) -> Result<(), Error> {
        let nanos = block_nanos(duration)?;
        self.run(OnHeap::<_, false>(|account: &mut OpenAccount<'_>| {
            account.block(nanos)
        }));
        Ok(())
    }
}

/// The part of [`Access`] that waiting needs, in a form that can be behind a `dyn`.
pub(crate) trait Line {
    fn time(&self) -> &Timeline;

    /// Runs `work` once, on the bucket's account. A caller who `joins` the line chooses its quota.
    fn with_account(&self, joins: bool, work: &mut dyn FnMut(&mut OpenAccount<'_>));
}

impl<A: Access> Line for A {
    fn time(&self) -> &Timeline {
        self.timeline()
    }

    fn with_account(&self, joins: bool, work: &mut dyn FnMut(&mut OpenAccount<'_>)) {
        match joins {
            true => self.run(OnHeap::<_, true>(work)),
            false => self.run(OnHeap::<_, false>(work)),
        }
    }
}
