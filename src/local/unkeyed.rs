//! A `Limiter`'s one bucket: its slot, and the stripes in front of it if it has any.

use super::access::{Access, Planned};
use super::account::Wakeups;
use super::driver::{Miss, Operation};
use super::operations::Take;
use super::single::Single;
#[cfg(feature = "std")]
use super::stripes::Stripes;
use crate::clock::Timeline;
use crate::model::decision::Decision;
use crate::model::error::Error;
use crate::model::quota::Quota;

pub(super) struct Unkeyed {
    pub(super) single: Single,
    #[cfg(feature = "std")]
    pub(super) stripes: Option<Box<Stripes>>,
}

impl Unkeyed {
    #[inline(never)]
    fn run_planned<O: Operation>(&self, plan: &Quota, mut operation: O) -> O::Output {
        #[cfg(feature = "std")]
        if let Some(stripes) = &self.stripes {
            return stripes.run(&self.single, Some(plan), operation);
        }
        let wakeups = &mut Wakeups::default();
        (self.single).run_under(Some(plan), &mut operation, Miss::NotTried, wakeups)
    }

    /// Sets the quota, and if `start` is given, the time from which its windows count.
    pub(super) fn set_quota(&self, quota: &Quota, start: Option<i64>) -> Result<(), Error> {
        #[cfg(feature = "std")]
        if let Some(stripes) = &self.stripes {
            return stripes.set_quota(&self.single, quota, start);
        }
        self.single.set_quota(quota, start, &mut Wakeups::default())
    }
}

impl Access for Unkeyed {
    fn timeline(&self) -> &Timeline {
        &self.single.time
    }

    #[inline(always)]
    fn run<O: Operation>(&self, operation: O) -> O::Output {
        #[cfg(feature = "std")]
        if let Some(stripes) = &self.stripes {
            return O::reload(stripes.run(&self.single, None, operation.copied()));
        }
        self.single.run(operation)
    }
}

/// A `Limiter`'s bucket, and the plan that a call on it names, if any.
#[derive(Clone, Copy)]
pub(crate) struct LimiterBucket<'a> {
    pub(super) bucket: &'a Unkeyed,
    pub(super) plan: Option<&'a Quota>,
}

impl Access for LimiterBucket<'_> {
    fn timeline(&self) -> &Timeline {
        self.bucket.timeline()
    }

    #[inline(always)]
    fn run<O: Operation>(&self, operation: O) -> O::Output {
        self.run_under(self.plan, operation)
    }
}

impl Planned for LimiterBucket<'_> {
    #[inline]
    fn plan(&self) -> Option<&Quota> {
        self.plan
    }

    #[inline(always)]
    fn run_under<O: Operation>(&self, plan: Option<&Quota>, operation: O) -> O::Output {
        match plan {
            None => self.bucket.run(operation),
            Some(plan) => O::reload(self.bucket.run_planned(plan, operation.copied())),
        }
    }

    #[inline(always)]
    fn try_take(&self, take: Take) -> Decision {
        #[cfg(feature = "std")]
        if let (Some(stripes), None) = (&self.bucket.stripes, self.plan) {
            return stripes.try_acquire(&self.bucket.single, take.0);
        }
        self.run(take)
    }
}
