//! The few instructions that have no portable name.

/// Starts to fetch a cache line, so that misses overlap.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, valid for any address; SSE is part of x86-64.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, valid for any address.
    unsafe {
        core::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    let _ = address;
}

/// Like [`prefetch`], for a line that is about to be written. Other cores lose their copies.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch is a hint, valid for any address. A CPU that lacks this one passes over it.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, valid for any address.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    let _ = address;
}

/// One bit for each byte of `word` that equals the low byte of `byte`.
#[inline(always)]
pub(crate) fn equal_bytes(word: u64, byte: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these are part of SSE2, which every x86-64 CPU has. They touch no memory.
    return unsafe {
        use core::arch::x86_64::*;
        let bytes = _mm_cvtsi32_si128(byte as i32);
        let bytes = _mm_shufflelo_epi16::<0>(_mm_unpacklo_epi8(bytes, bytes));
        _mm_movemask_epi8(_mm_cmpeq_epi8(_mm_cvtsi64_si128(word as i64), bytes)) as u32 & 0xFF
    };
    #[cfg(not(target_arch = "x86_64"))]
    {
        const ONES: u64 = u64::MAX / 0xFF;
        let differences = word ^ (u64::from(byte as u8) * ONES);
        let zeros = !(((differences & (0x7F * ONES)) + 0x7F * ONES) | differences) & (ONES << 7);
        // The product gathers the top bit of each byte in its own top byte.
        ((zeros >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u32
    }
}

/// x86's time-stamp counter. `None` on any other CPU.
#[inline(always)]
pub(crate) fn ticks() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has `rdtsc`, and it touches no memory.
    return Some(unsafe { core::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// Waits for every earlier load. A CPU is otherwise free to read its counter ahead of one.
#[inline(always)]
pub(crate) fn finish_loads() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: `lfence` is part of SSE2, which every x86-64 CPU has. It touches no memory.
    unsafe {
        core::arch::x86_64::_mm_lfence();
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: `isb` is an unprivileged barrier of every AArch64 CPU. It touches no memory.
    unsafe {
        core::arch::asm!("isb", options(nostack, preserves_flags));
    }
}
