//! Which readers may still see memory that has been replaced.
//!
//! A reader announces the epoch in which it began, in a record of its own thread, and then loads
//! shared pointers. A writer replaces a pointer and later ends the epoch. What it replaced can be
//! freed once no record shows that epoch or an earlier one.
//!
//! The announcement must be visible before a pointer is loaded. A fence for that would be a third
//! of a decision's cost. So on Linux the rare side pays: `membarrier` runs a fence on every core
//! that is running one of this process's threads. Elsewhere, and where a sandbox refuses that call,
//! readers run the fence themselves. loom checks that second form.

#[cfg(not(penstock_loom))]
use std::cell::Cell;
use std::cell::RefCell;
use std::marker::PhantomData;

use crossbeam_utils::CachePadded;

use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicU64, LOOM, Mutex, Relaxed, Release, SeqCst, compiler_fence,
    fence, lazy_static,
};

/// What one guard at a time announces. Only the thread that has claimed it writes `epoch`.
#[derive(Default)]
struct Record {
    /// The epoch in which its guard began, or 0 if it has none.
    epoch: AtomicU64,
    is_claimed: AtomicBool,
    number: usize,
}

#[cfg(not(penstock_loom))]
static EPOCH: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(1));
#[cfg(penstock_loom)]
loom::lazy_static! {
    static ref EPOCH: AtomicU64 = AtomicU64::new(1);
}

lazy_static! {
    /// As many as there were ever guards at once, with one for each thread. They are reused, and never freed.
    static RECORDS: Mutex<Vec<&'static Record>> = Mutex::default();
}

#[cfg(not(penstock_loom))]
thread_local! {
    /// The thread's first record, if it need not fence.
    static UNFENCED: Cell<Option<&'static Record>> = const { Cell::new(None) };
    /// One for each guard that the thread has had at once, so that they can be dropped in any order.
    static CLAIMS: RefCell<Vec<Claim>> = const { RefCell::new(Vec::new()) };
}
#[cfg(penstock_loom)]
loom::thread_local!(static CLAIMS: RefCell<Vec<Claim>> = RefCell::default());

/// While this lives, nothing that its thread loads from a directory is freed.
pub(crate) struct Guard {
    record: &'static Record,
    not_send: PhantomData<*const ()>,
}

#[inline(always)]
pub(crate) fn pin() -> Guard {
    #[cfg(not(penstock_loom))]
    if let Some(record) = UNFENCED.get().filter(|record| record.is_free()) {
        return announce(record);
    }
    pin_by_search()
}

#[inline(never)]
#[cfg_attr(target_os = "linux", cold)]
fn pin_by_search() -> Guard {
    let find = |claims: &RefCell<Vec<Claim>>| {
        let mut claims = claims.borrow_mut();
        let free = claims.iter().map(|claim| claim.0).find(|it| it.is_free());
        free.unwrap_or_else(|| {
            let claim = Claim::new();
            #[cfg(not(penstock_loom))]
            if claims.is_empty() && membarrier::is_available() {
                UNFENCED.set(Some(claim.0));
            }
            let record = claim.0;
            claims.push(claim);
            record
        })
    };
    let guard = match CLAIMS.try_with(find) {
        Ok(record) => announce(record),
        // The thread is ending. It borrows a record, which nobody claims while the guard lives.
        Err(_) => announce(Claim::new().0),
    };
    if !membarrier::is_available() {
        // Pairs with `heavy_fence`: its caller sees this record, or this thread sees the new pointers.
        fence(SeqCst);
    }
    guard
}

impl Record {
    /// For the thread that has claimed it.
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.epoch.load(Relaxed) == 0
    }
}

#[inline(always)]
fn announce(record: &'static Record) -> Guard {
    // The acquire pairs with `end_epoch`: a reader in a later epoch sees what was replaced before it.
    // The release pairs with `oldest_epoch`, for the reads of earlier guards.
    record.epoch.store(EPOCH.load(Acquire), Release);
    // With the `membarrier` in `heavy_fence`, this acts as the fence in `pin_by_search`.
    compiler_fence(SeqCst);
    let not_send = PhantomData;
    Guard { record, not_send }
}

impl Guard {
    /// A small number that no other guard has while this lives.
    #[inline]
    pub(crate) fn number(&self) -> usize {
        self.record.number
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        // Pairs with `oldest_epoch` and `Claim::new`: this thread's reads come before any freeing.
        self.record.epoch.store(0, Release);
    }
}

/// A thread's hold on a record.
struct Claim(&'static Record);

impl Claim {
    fn new() -> Self {
        let mut records = RECORDS.lock();
        // Pairs with the drops of a claim and of a guard. A guard can outlive its thread's claim.
        let is_free = |r: &&Record| !r.is_claimed.load(Acquire) && r.epoch.load(Acquire) == 0;
        let record = records.iter().copied().find(is_free).unwrap_or_else(|| {
            let record = Record {
                number: records.len(),
                ..Record::default()
            };
            let record: &CachePadded<Record> = Box::leak(Box::new(record.into()));
            records.push(record);
            record
        });
        // The lock orders it.
        record.is_claimed.store(true, Relaxed);
        Self(record)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        #[cfg(not(penstock_loom))]
        UNFENCED.set(None);
        // Pairs with the load in `Claim::new`.
        self.0.is_claimed.store(false, Release);
    }
}

/// Ends the epoch, and gives its number.
pub(super) fn end_epoch() -> u64 {
    // Pairs with the load in `announce`.
    EPOCH.fetch_add(1, AcqRel)
}

/// No reader can see what was replaced in an epoch that has ended and is lower than the result.
pub(super) fn oldest_epoch() -> u64 {
    if !heavy_fence() {
        return 0;
    }
    let records = RECORDS.lock();
    let epochs = records.iter().map(|record| record.epoch.load(Acquire));
    epochs.filter(|&epoch| epoch > 0).fold(u64::MAX, u64::min)
}

/// Pairs with the fence in `pin_by_search`, and with the compiler's in `announce`. False if it failed.
fn heavy_fence() -> bool {
    fence(SeqCst);
    !membarrier::is_available() || membarrier::run()
}

#[cfg(all(target_os = "linux", not(any(penstock_loom, miri))))]
mod membarrier {
    use rustix::thread::{MembarrierCommand, membarrier};

    use crate::sync::OnceLock;

    #[cfg(test)]
    thread_local!(static RUNS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });

    /// No model can show that the call is made, since under loom readers run their own fence.
    #[test]
    fn readers_that_skip_their_fence_are_made_to_run_one() {
        let _guard = super::pin();
        let before = RUNS.get();
        super::oldest_epoch();
        assert_eq!(RUNS.get() > before, is_available());
    }

    pub(super) fn is_available() -> bool {
        static REGISTERED: OnceLock<bool> = OnceLock::new();
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        *REGISTERED.get_or_init(|| register() && run())
    }

    pub(super) fn run() -> bool {
        let result = membarrier(MembarrierCommand::PrivateExpedited);
        #[cfg(test)]
        RUNS.set(RUNS.get() + u32::from(result.is_ok()));
        result.is_ok()
    }
}

#[cfg(not(all(target_os = "linux", not(any(penstock_loom, miri)))))]
mod membarrier {
    pub(super) fn is_available() -> bool {
        false
    }

    pub(super) fn run() -> bool {
        false
    }
}

/// The process's first guard registers with the kernel, which takes milliseconds. This does it now.
pub(crate) fn prepare() {
    if !LOOM {
        drop(pin());
    }
}

#[cfg(all(test, not(penstock_loom)))]
mod tests {
    use super::*;

    #[test]
    fn guards_hold_their_epoch_in_whatever_order_they_are_dropped() {
        for outer_goes_first in [false, true] {
            let outer = pin();
            let inner = pin();
            let epoch = end_epoch();
            let (first, last) = match outer_goes_first {
                true => (outer, inner),
                false => (inner, outer),
            };
            drop(first);
            drop(pin());
            assert!(oldest_epoch() <= epoch);
            let record = last.record;
            drop(last);
            assert_eq!(record.epoch.load(Acquire), 0);
        }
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
        assert!(RECORDS.lock().len() < 250);
    }

    #[test]
    fn a_guard_that_outlives_its_thread_keeps_its_record() {
        let leak = || std::mem::ManuallyDrop::new(pin()).record;
        let record = std::thread::spawn(leak).join().unwrap();
        let records = RECORDS.lock().len();
        let claims = Vec::from_iter((0..records).map(|_| Claim::new()));
        assert!(!claims.iter().any(|claim| std::ptr::eq(claim.0, record)));
        record.epoch.store(0, Release);
    }
}
