//! The real clocks: the CPU's counter, and the operating system's. Both count nanoseconds from
//! some moment that is the same for the whole process.

#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub(super) use std::time::{Instant, SystemTime};

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
pub(super) use web_time::{Instant, SystemTime};

use crate::model::time::nanos;
use crate::raw::cpu;
use crate::sync::{Acquire, OnceLock, Relaxed, Release, StaticU64};

/// Fraction bits of the nanoseconds in a tick. Leaves room for a counter as slow as 1 MHz. One that
/// is read in line is faster than 1 GHz and has 64, which saves a shift.
const SCALE_BITS: u32 = 48;
/// How far behind an earlier reading the counter may be, before it counts as having restarted.
const SKEW: u64 = 10_000_000;
/// How often the latest reading is noted.
const CHECK_EVERY: u64 = 100_000_000;
/// In place of the earliest believable time: no time is.
const DISTRUSTED: u64 = u64::MAX - SKEW - CHECK_EVERY;

static COUNTER: Counter = Counter::new();
static QUANTA: OnceLock<(Precise, Option<quanta::Clock>)> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precise {
    /// x86's counter, read in line. A call to quanta for it would make the caller spill its
    /// registers, which costs a keyed decision a tenth of its time.
    Inline,
    Quanta,
    System,
}

/// Turns ticks into nanoseconds, and watches for a counter that steps back, as one that restarts
/// after some sleep states does. The system's clock then takes over for good, from where the
/// counter had got to.
#[repr(align(64))]
struct Counter {
    /// Nanoseconds a tick, in fixed point. It is set before any limiter can read it.
    scale: StaticU64,
    /// Readings from here to `SKEW + CHECK_EVERY` later need no closer look.
    earliest: StaticU64,
    /// The time at which the system's clock took over, less that clock's reading then.
    lead: OnceLock<u64>,
}

impl Counter {
    const fn new() -> Self {
        Self {
            scale: StaticU64::new(0),
            earliest: StaticU64::new(0),
            lead: OnceLock::new(),
        }
    }

    #[inline]
    fn scaled<const BITS: u32>(&self, ticks: u64) -> u64 {
        ((u128::from(ticks) * u128::from(self.scale.load(Relaxed))) >> BITS) as u64
    }

    /// `BITS` are the fraction bits of the scale.
    #[inline(always)]
    fn now<const BITS: u32>(&self, ticks: impl Fn() -> u64) -> u64 {
        let now = self.scaled::<BITS>(ticks());
        self.believed(now)
            .unwrap_or_else(|| self.check::<BITS>(ticks))
    }

    /// `now`, unless it needs a closer look.
    #[inline(always)]
    fn believed(&self, now: u64) -> Option<u64> {
        // It is subtracted this way round so that `now` needs no copy.
        let ahead = self.earliest.load(Relaxed).wrapping_sub(now);
        (ahead > (SKEW + CHECK_EVERY).wrapping_neg()).then_some(now)
    }

    #[cold]
    #[inline(never)]
    fn check<const BITS: u32>(&self, ticks: impl Fn() -> u64) -> u64 {
        // Pairs with the updates below. The counter is read again after it, so a thread that was
        // merely pre-empted is not taken for a restart.
        let earliest = self.earliest.load(Acquire);
        if earliest != DISTRUSTED {
            cpu::finish_loads();
            let now = self.scaled::<BITS>(ticks());
            if now >= earliest {
                self.earliest.fetch_max(now.saturating_sub(SKEW), Release);
                return now;
            }
        }
        let lead = self.lead.get_or_init(|| {
            let latest = self.earliest.swap(DISTRUSTED, Release) + SKEW + CHECK_EVERY;
            latest.wrapping_sub(system_now())
        });
        system_now().wrapping_add(*lead)
    }
}

fn system_now() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    nanos(START.get_or_init(Instant::now).elapsed())
}

/// The time on [`Precise::Inline`], unless that needs a call to [`Precise::now`].
#[inline(always)]
pub(super) fn inline_now() -> Option<u64> {
    COUNTER.believed(COUNTER.scaled::<64>(cpu::ticks()?))
}

impl Precise {
    #[inline]
    pub(super) fn fastest() -> Self {
        let calibrate = || {
            let Some(clock) = counter_is_trusted().then(quanta::Clock::new) else {
                return (Self::System, None);
            };
            // Where quanta has fallen back to the system's clock, its tick is a whole nanosecond.
            let scale = clock.delta_as_nanos(0, 1 << SCALE_BITS);
            let inline = cpu::ticks().and(scale.checked_mul(1 << (64 - SCALE_BITS)));
            COUNTER.scale.store(inline.unwrap_or(scale), Relaxed);
            (inline.map_or(Self::Quanta, |_| Self::Inline), Some(clock))
        };
        QUANTA.get_or_init(calibrate).0
    }

    #[inline]
    pub(super) fn now(self) -> u64 {
        match (self, QUANTA.get()) {
            (Self::Inline, _) => COUNTER.now::<64>(|| cpu::ticks().unwrap_or(0)),
            (Self::Quanta, Some((_, Some(clock)))) => COUNTER.now::<SCALE_BITS>(|| clock.raw()),
            _ => system_now(),
        }
    }

    /// The time, read only after every earlier load has finished.
    pub(super) fn now_ordered(self) -> u64 {
        cpu::finish_loads();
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
    use std::cell::Cell;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn time_goes_on_after_the_counter_restarts() {
        let (counter, ticks) = (Counter::new(), Cell::new(3_600 * SECOND));
        counter.scale.store(1 << SCALE_BITS, Relaxed);
        let now = || counter.now::<SCALE_BITS>(|| ticks.get());
        assert_eq!(now(), 3_600 * SECOND);
        ticks.set(ticks.get() + CHECK_EVERY - 1);
        let before = now();
        assert_eq!(before, ticks.get());

        ticks.set(5);
        let after = now();
        assert!((before..before + 60 * SECOND).contains(&after));
        // The counter is not read again, whatever it says.
        ticks.set(7_200 * SECOND);
        let later = std::iter::repeat_with(now).find(|&later| later != after);
        assert!(later.is_some_and(|later| (after..after + 60 * SECOND).contains(&later)));
    }

    #[test]
    fn cores_that_differ_a_little_keep_the_counter() {
        let (counter, ticks) = (Counter::new(), Cell::new(10 * SECOND));
        counter.scale.store(1 << SCALE_BITS, Relaxed);
        for time in [10 * SECOND, 10 * SECOND - SKEW, 20 * SECOND] {
            ticks.set(time);
            assert_eq!(counter.now::<SCALE_BITS>(|| ticks.get()), time);
        }
    }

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
