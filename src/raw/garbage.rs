//! What has been replaced, until no reader can see it.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::epoch;
use crate::sync::{AtomicUsize, Mutex, Relaxed};

/// Dropping it frees all that it holds, so it must outlive the readers of what is retired to it.
#[derive(Default)]
pub(crate) struct Garbage {
    list: Mutex<Vec<Retired>>,
    /// A hint that guards no data, so it is always relaxed.
    bytes: AtomicUsize,
}

struct Retired {
    /// Frees it when dropped.
    _owner: Box<dyn Send>,
    /// The epoch that was ended after it was retired, once one has been.
    epoch: Option<u64>,
    bytes: usize,
}

impl Garbage {
    /// Drops `owner` once every guard that is alive now has gone.
    pub(crate) fn retire(&self, owner: impl Send + 'static, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.list.lock().push(Retired {
            _owner: Box::new(owner),
            epoch: None,
            bytes,
        });
    }

    /// Frees what no reader can see, if more than `tolerated` bytes are waiting. It drops users'
    /// keys, so call it with no lock held, and with no guard if it is to free anything.
    #[inline]
    pub(crate) fn collect(&self, tolerated: usize) {
        if self.bytes.load(Relaxed) > tolerated {
            self.free_unseen();
        }
    }

    fn free_unseen(&self) {
        // Taken first, so that all of it was out of reach before the readers are looked at.
        let mut list = core::mem::take(&mut *self.list.lock());
        let ended = epoch::end_epoch();
        let oldest = epoch::oldest_epoch();
        let is_seen = |retired: &mut Retired| *retired.epoch.get_or_insert(ended) >= oldest;
        self.list.lock().extend(list.extract_if(.., is_seen));
        let freed = list.iter().map(|retired| retired.bytes).sum();
        self.bytes.fetch_sub(freed, Relaxed);
    }
}
