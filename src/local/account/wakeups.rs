//! Wake-ups that are put off until nothing is held.

use core::task::Waker;

use smallvec::SmallVec;

use crate::sync::contain_panic;

/// Wakers to wake, or merely to drop, when this is dropped. Either can run a task's code, which
/// may call the limiter, so this has to outlive every lock.
#[derive(Default)]
pub(crate) struct Wakeups(Option<SmallVec<[(Waker, bool); 2]>>);

impl Wakeups {
    pub(super) fn wake(&mut self, waker: Option<Waker>) {
        self.push(waker, true);
    }

    pub(super) fn discard(&mut self, waker: Option<Waker>) {
        self.push(waker, false);
    }

    fn push(&mut self, waker: Option<Waker>, wake: bool) {
        if let Some(waker) = waker {
            self.0.get_or_insert_default().push((waker, wake));
        }
    }

    #[cold]
    fn fire(&mut self) {
        for (waker, wake) in self.0.take().unwrap_or_default() {
            // One waker's panic must not keep the others asleep, nor cost this caller its grant.
            contain_panic(|| if wake { waker.wake() } else { drop(waker) });
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.fire();
        }
    }
}
