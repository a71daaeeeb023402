//! A `Limiter`'s one bucket: its slot, and the stripes in front of it if it has any.

use super::access::Access;
use super::account::{Mode, Wakeups};
use super::driver::Operation;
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
    #[inline(always)]
    pub(super) fn try_acquire(&self, cost: u64) -> Decision {
        #[cfg(feature = "std")]
        if let Some(stripes) = &self.stripes {
            return stripes.try_acquire(&self.single, cost);
        }
        self.single.run(Take(cost, Mode::Try))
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
            return O::reload(stripes.run(&self.single, operation));
        }
        self.single.run(operation)
    }
}
