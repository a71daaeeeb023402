//! Where cells live: alone, or in the table.

mod admit;
mod batch;
mod decide;
mod ghosts;
mod key;
mod keyed;
mod lone;
mod policy;
mod rebuild;
#[cfg(feature = "http")]
mod report;
mod sweep;

pub(crate) use key::{Borrowed, Text, TextProbe};
pub use key::{Key, Lookup};
pub use keyed::Stats;
pub(crate) use keyed::Store;
pub(crate) use lone::Lone;

use crate::account::{Account, Manner};
use crate::clock::Timeline;
use crate::model::decision::Decision;
use crate::model::error::Error;

/// What an operation means to do, which matters for a key that has no slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    /// It changes nothing, so the key needs none.
    Look,
    /// The key gets one, if the operation changes its books and the table has room.
    Change,
    /// It is for the key's overflow bucket, whether or not the key has a slot by now.
    Overflow,
}

/// One bucket: a limiter's only one, or a key's. What is common to both faces is written on this.
pub(crate) trait Place {
    fn time(&self) -> &Timeline;

    /// [`Account::take`], by the fastest path.
    fn decide(&self, cost: u64, manner: Manner) -> Decision;

    /// Applies `op` atomically. It may run more than once; the last run counts.
    fn update<R>(&self, intent: Intent, op: impl FnMut(&mut Account<'_>) -> R) -> R;

    /// Runs `body` while the quota cannot change.
    fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R;

    fn available(&self) -> u64 {
        self.update(Intent::Look, |account| account.available())
    }

    fn take_up_to(&self, tokens: u64) -> u64 {
        match self.decide(tokens, Manner::Try) {
            Ok(_) => tokens,
            Err(_) => self.update(Intent::Change, |account| account.take_up_to(tokens)),
        }
    }

    fn refund(&self, tokens: u64) {
        self.update(Intent::Change, |account| account.refund(tokens));
    }

    fn reset(&self) {
        self.update(Intent::Change, |account| account.reset());
    }

    fn charge(&self, tokens: u64) -> Result<(), Error> {
        if self.decide(tokens, Manner::Try).is_ok() {
            return Ok(());
        }
        // A change of quota first sees that every debt fits, so no debt may grow meanwhile.
        self.with_quota_fixed(|| self.update(Intent::Change, |account| account.charge(tokens)))
    }
}
