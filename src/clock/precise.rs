//! The real clocks: the CPU's counter, and the operating system's.

use std::num::NonZeroU64;
use std::time::Instant;

use super::nanos;
use crate::sync::OnceLock;

/// Fraction bits of the nanoseconds in a tick. Leaves room for a counter as slow as 1 MHz.
const SCALE_BITS: u32 = 48;

#[derive(Clone, Debug)]
pub(super) enum Precise {
    Counter(Counter),
    System(Instant),
}

#[derive(Clone, Debug)]
pub(super) struct Counter {
    clock: quanta::Clock,
    origin: u64,
    scale: u64,
}

impl Counter {
    fn now(&self) -> u64 {
        let ticks = self.clock.raw().saturating_sub(self.origin);
        ((u128::from(ticks) * u128::from(self.scale)) >> SCALE_BITS) as u64
    }
}

/// A [`Counter`] that is x86's, read in line. Calling quanta for it makes the caller spill its
/// registers, which costs a keyed decision a tenth of its time.
#[derive(Clone, Copy, Debug)]
pub(super) struct InlineCounter {
    origin: u64,
    /// Nanoseconds a tick, with 64 fraction bits.
    scale: NonZeroU64,
}

impl InlineCounter {
    #[inline(always)]
    fn ticks() -> Option<u64> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has `rdtsc`, and it touches no memory.
        return Some(unsafe { std::arch::x86_64::_rdtsc() });
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    #[inline(always)]
    pub(super) fn now(self) -> u64 {
        let ticks = Self::ticks().unwrap_or(0).saturating_sub(self.origin);
        ((u128::from(ticks) * u128::from(self.scale.get())) >> 64) as u64
    }
}

impl Precise {
    pub(super) fn system() -> Self {
        Self::System(Instant::now())
    }

    pub(super) fn fastest() -> Self {
        static CALIBRATED: OnceLock<Option<quanta::Clock>> = OnceLock::new();
        match CALIBRATED.get_or_init(|| counter_is_trusted().then(quanta::Clock::new)) {
            Some(clock) => Self::Counter(Counter {
                origin: clock.raw(),
                scale: clock.delta_as_nanos(0, 1 << SCALE_BITS),
                clock: clock.clone(),
            }),
            None => Self::system(),
        }
    }

    /// The same time by a shorter path, if quanta reads x86's counter and that ticks above 1 GHz.
    pub(super) fn inline(&self) -> Option<InlineCounter> {
        let Self::Counter(counter) = self else {
            return None;
        };
        let scale = counter.scale.checked_mul(1 << (64 - SCALE_BITS))?;
        InlineCounter::ticks().and(Some(InlineCounter {
            origin: counter.origin,
            scale: NonZeroU64::new(scale)?,
        }))
    }

    /// The same clock, counting from this moment.
    pub(super) fn restarted(&self) -> Self {
        match self {
            Self::Counter(_) => Self::fastest(),
            Self::System(_) => Self::system(),
        }
    }

    pub(super) fn now(&self) -> u64 {
        match self {
            Self::Counter(counter) => counter.now(),
            Self::System(origin) => nanos(origin.elapsed()),
        }
    }

    /// The time, read only after every earlier load has finished.
    ///
    /// The CPU is free to read its counter ahead of a load that misses the cache. The system's
    /// clock has this barrier built in.
    pub(super) fn now_ordered(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `lfence` is part of SSE2, which every x86-64 CPU has. It touches no memory.
        unsafe {
            std::arch::x86_64::_mm_lfence();
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: `isb` is an unprivileged barrier of every AArch64 CPU. It touches no memory.
        unsafe {
            std::arch::asm!("isb", options(nostack, preserves_flags));
        }
        self.now()
    }
}

fn counter_is_trusted() -> bool {
    if !cfg!(target_os = "linux") {
        return cfg!(target_arch = "aarch64");
    }
    let read = |name| {
        let path = format!("/sys/devices/system/clocksource/clocksource0/{name}_clocksource");
        std::fs::read_to_string(path).unwrap_or_default()
    };
    kernel_trusts_counter(&read("current"), &read("available"))
}

/// Linux stops offering a counter on which its cores disagree. A guest may prefer its hypervisor's
/// clock to a sound counter; any other choice is taken as a verdict against the counter.
fn kernel_trusts_counter(current: &str, available: &str) -> bool {
    let is_counter = |name: &str| matches!(name, "tsc" | "arch_sys_counter");
    match current.trim() {
        "kvm-clock" | "hyperv_clocksource_tsc_page" => available.split_whitespace().any(is_counter),
        current => is_counter(current),
    }
}

#[cfg(test)]
mod tests {
    use super::kernel_trusts_counter;

    #[test]
    fn the_counter_is_used_only_on_the_kernels_word() {
        for (current, available, trusted) in [
            ("tsc\n", "tsc hpet acpi_pm \n", true),
            ("arch_sys_counter\n", "arch_sys_counter \n", true),
            ("kvm-clock\n", "kvm-clock tsc acpi_pm \n", true),
            ("kvm-clock\n", "kvm-clock acpi_pm \n", false),
            ("hpet\n", "tsc hpet \n", false),
            ("xen\n", "xen tsc \n", false),
            ("", "", false),
        ] {
            let verdict = kernel_trusts_counter(current, available);
            assert_eq!(verdict, trusted, "{current:?} of {available:?}");
        }
    }
}
