//! Decides and adjusts with `core` and `alloc` alone.
//!
//! It has a panic handler of its own, which clashes with `std`'s if anything links that. The C
//! library stands in for a board: it gives the entry point, a heap and somewhere to print.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::boxed::Box;
use alloc::format;
use alloc::string::ToString;
use core::alloc::{GlobalAlloc, Layout};
use core::error::Error;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use penstock::{Clock, Limiter, Quota, Reason, try_acquire_all};

#[link(name = "c")]
unsafe extern "C" {
    fn aligned_alloc(align: usize, size: usize) -> *mut u8;
    fn free(memory: *mut u8);
    fn write(file: i32, bytes: *const u8, len: usize) -> isize;
    safe fn exit(status: i32) -> !;
}

#[global_allocator]
static HEAP: Heap = Heap;

struct Heap;

// SAFETY: the C library gives memory of the size and alignment asked for, or null.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let align = layout.align().max(size_of::<usize>());
        // SAFETY: the alignment is a power of two, and the size is a multiple of it.
        unsafe { aligned_alloc(align, layout.size().next_multiple_of(align)) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: it came from `alloc`.
        unsafe { free(memory) }
    }
}

fn print(line: &str) {
    let line = format!("{line}\n");
    // SAFETY: the pointer and the length are one string's.
    unsafe { write(2, line.as_ptr(), line.len()) };
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    print(&info.to_string());
    exit(1)
}

// The host's `alloc` was built to unwind, and so names these two. Nothing here unwinds.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    exit(1)
}

static UPTIME_SECONDS: AtomicU64 = AtomicU64::new(0);

fn limiter(quota: &str) -> Result<Limiter, penstock::Error> {
    let clock = Clock::from_fn(|| UPTIME_SECONDS.load(Relaxed) * 1_000_000_000);
    Limiter::builder(quota.parse()?).clock(clock).build()
}

fn decide_and_adjust(kind: &str) -> Result<(), Box<dyn Error>> {
    let limiter = limiter(&format!("100/min {kind}"))?;
    assert_eq!(limiter.try_acquire(60)?.remaining(), 40);
    assert!(limiter.try_acquire(41).unwrap_err().retry_after().is_some());
    let receipt = limiter.try_acquire_refundable(30)?;
    limiter.refund_grant(receipt, 20);
    limiter.refund(5);
    limiter.charge(15)?;
    assert_eq!(limiter.standing().remaining(), 20);

    for (quota, left) in [("10/min", 0), ("100/min", 20), ("200/min", 120)] {
        limiter.set_quota(format!("{quota} {kind}").parse()?)?;
        assert_eq!(limiter.available(), left, "{quota} {kind}");
    }

    limiter.block(Duration::from_secs(30))?;
    assert_eq!(
        limiter.try_acquire(1).unwrap_err().reason(),
        Reason::Blocked
    );
    UPTIME_SECONDS.fetch_add(120, Relaxed);
    assert_eq!(limiter.take_up_to(u64::MAX), 200);
    limiter.reset();
    assert_eq!(limiter.available(), 200);
    Ok(())
}

fn check() -> Result<(), Box<dyn Error>> {
    for kind in ["", "stepped", "fixed", "sliding", "log", "and 9000/day"] {
        decide_and_adjust(kind)?;
    }

    let (radio, battery) = (limiter("10/s")?, limiter("3/s")?);
    assert!(try_acquire_all(&[&radio.claim(5), &battery.claim(5)]).is_err());
    assert_eq!(radio.take_up_to(u64::MAX), 10);

    // A source that steps back and returns mints nothing.
    UPTIME_SECONDS.fetch_sub(60, Relaxed);
    assert!(radio.try_acquire(1).is_err());
    UPTIME_SECONDS.fetch_add(60, Relaxed);
    assert!(radio.try_acquire(1).is_err());

    let no_clock = Limiter::builder(Quota::per_second(1)).build().unwrap_err();
    assert!(no_clock.to_string().contains("Clock::from_fn"));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    check().unwrap();
    print("penstock works without std");
    0
}
