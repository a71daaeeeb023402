//! Opens an account for an operation.

use crate::account::{Account, Books, Wakeups};
use crate::algorithm::{Now, Rule};
use crate::clock::Timeline;

/// What an operation on an account needs besides the cell.
pub(crate) struct Visit<'a> {
    pub(crate) time: &'a Timeline,
    pub(crate) shared: bool,
    pub(crate) wakeups: Wakeups,
}

impl<'a> Visit<'a> {
    #[inline]
    pub(crate) fn new(time: &'a Timeline) -> Self {
        Self {
            time,
            shared: false,
            wakeups: Wakeups::default(),
        }
    }

    /// Runs `op`, and says whether it changed the books.
    #[inline(always)]
    pub(crate) fn run<R>(
        &mut self,
        rule: &Rule,
        books: &mut Books,
        now: Now,
        op: &mut impl FnMut(&mut Account<'_>) -> R,
    ) -> (R, bool) {
        let mut account = Account {
            rule,
            books,
            now,
            shared: self.shared,
            changed: false,
            wakeups: &mut self.wakeups,
        };
        (op(&mut account), account.changed)
    }
}
