//! One bucket, wherever it lives: a `Limiter`'s only one, or a key's.

use super::account::OpenAccount;
use super::driver::Operation;
use super::operations::{OnHeap, Take};
use crate::clock::Timeline;
use crate::model::decision::Decision;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};

/// Whether an operation that names `plan` can run on a bucket under `rule`.
#[inline(always)]
pub(crate) fn suits<O: Operation>(rule: &Rule, plan: Option<&Quota>) -> bool {
    match plan {
        None => !O::DECIDES || rule.scope != Scope::Call,
        Some(_) if O::SETTLES && !rule.meters().is_empty() => true,
        Some(quota) => rule.is_for(quota) || rule.scope == Scope::Key,
    }
}

pub(crate) trait Access {
    fn timeline(&self) -> &Timeline;

    /// Applies `operation` atomically, under the plan that the caller names, if any.
    fn run<O: Operation>(&self, operation: O) -> O::Output;
}

/// A bucket, and the plan that a caller names for it.
pub(crate) trait Planned: Access {
    fn plan(&self) -> Option<&Quota>;

    /// Applies `operation` under another plan, or with `None` under none.
    fn run_under<O: Operation>(&self, plan: Option<&Quota>, operation: O) -> O::Output;

    /// Decides a plain `try_acquire`, which a `Limiter`'s stripes may answer.
    #[inline(always)]
    fn try_take(&self, take: Take) -> Decision {
        self.run(take)
    }
}

/// What waiting needs of a bucket, in a form that can be behind a `dyn`.
pub(crate) trait Line {
    fn time(&self) -> &Timeline;

    /// Runs `work` once, on the bucket's account. Only a caller who `joins` the line chooses its
    /// quota, or waiters with different plans would take turns to change it.
    fn with_account(&self, joins: bool, work: &mut dyn FnMut(&mut OpenAccount<'_>));
}

impl<B: Planned> Line for B {
    fn time(&self) -> &Timeline {
        self.timeline()
    }

    fn with_account(&self, joins: bool, work: &mut dyn FnMut(&mut OpenAccount<'_>)) {
        match joins {
            true => self.run(OnHeap::<_, true>(work)),
            false => self.run_under(None, OnHeap::<_, false>(work)),
        }
    }
}
