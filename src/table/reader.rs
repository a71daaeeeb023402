//! Which readers may still see a replaced array.
//!
//! A reader announces the epoch in which it began, in a record of its own thread, and then loads
//! array pointers. A writer swaps a pointer and ends the epoch. The old array can be freed once no
//! record shows that epoch or an earlier one.
//!
//! The announcement must be visible before the pointer is loaded. A fence for that would be a third
//! of a decision's cost. So on Linux the rare side pays: `membarrier` runs a fence on every core
//! that is running one of this process's threads. Elsewhere, and where a sandbox refuses that call,
//! readers run the fence themselves.

use std::cell::Cell;
use std::marker::PhantomData;

use crossbeam_utils::CachePadded;

use crate::sync::{
    AcqRel, Acquire, AtomicU64, Mutex, OnceLock, Relaxed, Release, SeqCst, compiler_fence, fence,
};

/// In a record: its thread is not reading.
const IDLE: u64 = u64::MAX;
/// In a record: no thread owns it. Like `IDLE`, it is above every epoch.
const FREE: u64 = u64::MAX - 1;

type Record = CachePadded<AtomicU64>;

static EPOCH: Record = CachePadded::new(AtomicU64::new(0));
/// As many as there were ever threads at once. They are reused, and never freed.
static RECORDS: OnceLock<Mutex<Vec<&'static Record>>> = OnceLock::new();

thread_local! {
    /// The thread's record, if it has one and need not fence.
    static UNFENCED: Cell<Option<&'static Record>> = const { Cell::new(None) };
    static OWNER: Owner = Owner(claim_record());
}

/// While this lives, no array that its thread loads is freed. Guards of one thread are dropped in
/// the reverse order of their making.
pub(crate) struct Guard {
    record: &'static Record,
    /// What the record showed before.
    outer: u64,
    not_send: PhantomData<*const ()>,
}

#[inline(always)]
pub(crate) fn pin() -> Guard {
    match UNFENCED.get() {
        Some(record) => {
            let guard = announce(record);
            // With the `membarrier` in `oldest_epoch`, this acts as the fence in `pin_fenced`.
            compiler_fence(SeqCst);
            guard
        }
        None => pin_fenced(),
    }
}

#[inline(never)]
#[cfg_attr(target_os = "linux", cold)]
fn pin_fenced() -> Guard {
    let guard = match OWNER.try_with(|owner| owner.0) {
        Ok(record) => {
            UNFENCED.set(barrier::is_available().then_some(record));
            announce(record)
        }
        // The thread is ending. It borrows a record, which the guard frees.
        Err(_) => {
            let mut guard = announce(claim_record());
            guard.outer = FREE;
            guard
        }
    };
    // Pairs with the fence in `oldest_epoch`: that sees this record, or this sees the new array.
    fence(SeqCst);
    guard
}

#[inline(always)]
fn announce(record: &'static Record) -> Guard {
    // Only the record's owner writes it.
    let outer = record.load(Relaxed);
    // The acquire pairs with `end_epoch`: a reader in a later epoch sees the swap before it.
    // The release keeps this thread's earlier reads ahead of whoever sees this value.
    record.store(outer.min(EPOCH.load(Acquire)), Release);
    Guard {
        record,
        outer,
        not_send: PhantomData,
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the load in `oldest_epoch`: these reads happen before the array is freed.
        self.record.store(self.outer, Release);
    }
}

struct Owner(&'static Record);

impl Drop for Owner {
    fn drop(&mut self) {
        UNFENCED.set(None);
        // Pairs with the loads in `claim_record` and `oldest_epoch`.
        self.0.store(FREE, Release);
    }
}

fn claim_record() -> &'static Record {
    let mut records = RECORDS.get_or_init(Mutex::default).lock();
    // The lock keeps two threads from claiming one record.
    let free = records.iter().copied().find(|r| r.load(Acquire) == FREE);
    let record = free.unwrap_or_else(|| {
        let record: &Record = Box::leak(Box::default());
        records.push(record);
        record
    });
    record.store(IDLE, Release);
    record
}

/// Ends the epoch in which an array was swapped out, and gives its number.
pub(super) fn end_epoch() -> u64 {
    // Pairs with the load in `announce`.
    EPOCH.fetch_add(1, AcqRel)
}

/// No reader can see an array whose epoch ended before this call and is lower than the result.
pub(super) fn oldest_epoch() -> u64 {
    fence(SeqCst);
    if barrier::is_available() && !barrier::run() {
        return 0;
    }
    let records = RECORDS.get_or_init(Mutex::default).lock();
    let epochs = records.iter().map(|record| record.load(Acquire));
    epochs.min().unwrap_or(IDLE)
}

#[cfg(target_os = "linux")]
mod barrier {
    use rustix::thread::{MembarrierCommand, membarrier};

    use super::OnceLock;

    pub(super) fn is_available() -> bool {
        static REGISTERED: OnceLock<bool> = OnceLock::new();
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        *REGISTERED.get_or_init(|| register() && run())
    }

    pub(super) fn run() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}

#[cfg(not(target_os = "linux"))]
mod barrier {
    pub(super) fn is_available() -> bool {
        false
    }

    pub(super) fn run() -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_holds_its_epoch_through_inner_guards() {
        let outer = pin();
        let epoch = end_epoch();
        drop(pin());
        let inner = pin();
        assert!(oldest_epoch() <= epoch);
        drop(inner);
        assert!(oldest_epoch() <= epoch);
        let record = outer.record;
        drop(outer);
        assert_eq!(record.load(Acquire), IDLE);
    }

    #[test]
    fn ending_threads_can_read_and_leave_no_record_behind() {
        struct ReadsOnExit;
        impl Drop for ReadsOnExit {
            fn drop(&mut self) {
                let _guard = pin();
                let epoch = end_epoch();
                assert!(oldest_epoch() <= epoch);
            }
        }
        thread_local!(static LAST: ReadsOnExit = const { ReadsOnExit });
        for _ in 0..500 {
            let thread = std::thread::spawn(|| LAST.with(|_| drop(pin())));
            thread.join().unwrap();
        }
        assert!(RECORDS.get().unwrap().lock().len() < 250);
    }
}
