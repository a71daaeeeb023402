//! Replaced arrays, until no reader can see them.

use super::reader;
use crate::sync::{AtomicPtr, AtomicUsize, Mutex, Relaxed};

pub(super) struct Retired<T> {
    list: Mutex<Vec<Entry<T>>>,
    /// A hint that guards no data, so it is always relaxed.
    bytes: AtomicUsize,
}

struct Entry<T> {
    /// Not a `Box`, which would claim to be the only way to the array while readers still have one.
    array: AtomicPtr<T>,
    epoch: u64,
    bytes: usize,
}

impl<T> Drop for Entry<T> {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`. An entry is dropped only once its epoch is over for
        // every reader, or with the table, which every reader borrows.
        drop(unsafe { Box::from_raw(self.array.load(Relaxed)) });
    }
}

impl<T> Retired<T> {
    pub(super) fn new() -> Self {
        Self {
            list: Mutex::default(),
            bytes: AtomicUsize::new(0),
        }
    }

    /// # Safety
    /// `array` came from `Box::into_raw`, and this thread has swapped it out of its table.
    pub(super) unsafe fn push(&self, array: *mut T, bytes: usize) {
        let (array, epoch) = (AtomicPtr::new(array), reader::end_epoch());
        self.bytes.fetch_add(bytes, Relaxed);
        self.list.lock().push(Entry {
            array,
            epoch,
            bytes,
        });
    }

    /// Frees what no reader can see, if more than `tolerated` bytes are waiting.
    pub(super) fn collect(&self, tolerated: usize) {
        if self.bytes.load(Relaxed) <= tolerated {
            return;
        }
        // Taken first, so that every one of their epochs ended before the readers are looked at.
        let mut entries = std::mem::take(&mut *self.list.lock());
        let oldest = reader::oldest_epoch();
        self.list
            .lock()
            .extend(entries.extract_if(.., |entry| entry.epoch >= oldest));
        self.bytes
            .fetch_sub(entries.iter().map(|entry| entry.bytes).sum(), Relaxed);
    }
}
