//! Real, cached and mock time, and limits that follow the wall clock.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use penstock::{Clock, ErrorKind, KeyedLimiter, Limiter, MockClock};

use crate::{KINDS, eventually, keyed, lone, ms, quota, secs};

const DAY: u64 = 86_400;

fn real_clocks() -> [Clock; 3] {
    [Clock::default(), Clock::system(), Clock::coarse(ms(1))]
}

fn on(clock: impl Into<Clock>, text: &str) -> Limiter {
    Limiter::builder(quota(text)).clock(clock).build().unwrap()
}

#[test]
fn a_new_limiter_is_full_whatever_its_clock_reads() {
    for clock in real_clocks() {
        let granted = on(clock, "1/90ms burst 2").try_acquire(1).unwrap();
        assert_eq!(granted.remaining(), 1);
    }
    let just_booted = MockClock::new();
    just_booted.advance(secs(5));
    let limiter = on(just_booted, "1/h burst 10");
    assert!((0..10).all(|_| limiter.try_acquire(1).is_ok()));
}

#[test]
fn real_clocks_keep_the_systems_time() {
    for clock in real_clocks() {
        let before = Instant::now();
        let limiter = on(clock, "1000000/s burst 1000000000");
        limiter.take_up_to(u64::MAX);
        let after = Instant::now();
        std::thread::sleep(ms(50));
        let least = after.elapsed().as_micros() as u64 * 99 / 100;
        let micros = limiter.available();
        let most = before.elapsed().as_micros() as u64 * 101 / 100;
        assert!((least..=most).contains(&micros), "{least} {micros} {most}");
    }
}

#[test]
fn a_stale_time_mints_nothing() {
    let (limiter, clock) = lone("1/s burst 5");
    clock.set(secs(10));
    limiter.try_acquire(5).unwrap();
    clock.set(secs(9));
    assert!(limiter.try_acquire(1).is_err());
    clock.set(secs(11));
    assert_eq!(limiter.available(), 1);
}

#[test]
fn a_clock_that_swings_back_and_forth_mints_nothing() {
    for kind in KINDS.into_iter().chain(["and 5/s"]) {
        let (limiter, clock) = lone(&format!("5/s {kind}"));
        let (clients, their_clock) = keyed::<u8>(&format!("5/s {kind}"));
        let mut totals = (0, 0);
        for time in [10_500, 9_000, 10_500, 0, 10_400, 10_500, 8_500, 10_500] {
            clock.set(ms(time));
            their_clock.set(ms(time));
            clients.sweep();
            totals.0 += (0..3).filter(|_| limiter.try_acquire(1).is_ok()).count();
            totals.1 += (0..3)
                .filter(|_| clients.try_acquire(&0, 1).is_ok())
                .count();
        }
        assert_eq!(totals, (5, 5), "{kind}");
    }
}

#[test]
fn a_stale_time_does_not_revive_an_evicted_key() {
    let (limiter, clock) = keyed::<u8>("1/s");
    limiter.try_acquire(&0, 1).unwrap();
    clock.set(secs(1));
    limiter.sweep();
    assert!(limiter.is_empty());
    clock.set(ms(500));
    let stalled = limiter.try_acquire(&0, 1);
    clock.set(ms(1_500));
    assert_ne!(stalled.is_ok(), limiter.try_acquire(&0, 1).is_ok());
}

#[test]
fn an_aligned_day_ends_at_midnight_after_months_of_uptime() {
    for kind in ["fixed", "stepped"] {
        let clock = MockClock::new();
        clock.set_unix_time(secs(20_000 * DAY + 15 * 3_600));
        let text = format!("1000/day {kind} aligned");
        let builder = KeyedLimiter::<u8>::builder(quota(&text));
        let (clients, limiter) = (
            builder.clock(clock.clone()).build().unwrap(),
            on(clock.clone(), &text),
        );
        for _ in 0..3 {
            assert_eq!(
                (limiter.take_up_to(2_000), clients.take_up_to(&0, 2_000)),
                (1_000, 1_000)
            );
            for denied in [limiter.try_acquire(1), clients.try_acquire(&0, 1)] {
                assert_eq!(denied.unwrap_err().retry_after(), Some(secs(9 * 3_600)));
            }
            clock.advance(secs(100 * DAY));
        }
    }
}

#[test]
fn an_aligned_limit_follows_a_wall_clock_that_is_corrected() {
    let clock = MockClock::new();
    clock.set_unix_time(secs(20_000 * DAY + 100));
    let limiter = on(clock.clone(), "10/day fixed aligned and 100/day");
    limiter.try_acquire(10).unwrap();
    clock.set_unix_time(secs(20_001 * DAY));
    assert_eq!(limiter.take_up_to(20), 10);
    for back_and_forth in [20_001 * DAY - 1, 19_000 * DAY, 20_001 * DAY + 1] {
        clock.set_unix_time(secs(back_and_forth));
        assert!(limiter.try_acquire(1).is_err());
    }
}

#[test]
fn an_aligned_window_ends_on_real_unix_time() {
    let unix = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let period = 3_650 * DAY;
    for clock in real_clocks() {
        let limiter = on(clock, "1/3650days fixed aligned");
        let before = unix();
        let reset = limiter.try_acquire(1).unwrap().reset_after();
        let boundary = secs((before.as_secs() / period + 1) * period);
        assert!((before + reset - secs(1)..unix() + reset + secs(1)).contains(&boundary));
    }
}

#[test]
fn a_coarse_clock_never_passes_the_bound() {
    let start = Instant::now();
    let limiter = on(Clock::coarse(ms(2)), "10000/s burst 50");
    let mut granted = 0;
    eventually(|| {
        granted += (0..200).filter(|_| limiter.try_acquire(1).is_ok()).count() as u128;
        assert!(granted <= 51 + start.elapsed().as_micros() * 101 / 10_000);
        granted > 1_000
    });
}

#[test]
fn a_coarse_clock_ticks_with_no_denial_to_prompt_it() {
    let limiter = on(Clock::coarse(ms(1)), "1000/s burst 1000000");
    limiter.try_acquire(500_000).unwrap();
    eventually(|| limiter.try_acquire(0).unwrap().remaining() > 500_010);
}

#[test]
fn a_coarse_clock_leaves_quantas_upkeep_to_others() {
    let limiter = on(Clock::coarse(ms(1)), "1/ms");
    drop(quanta::Upkeep::new(ms(1)).start().unwrap());
    for _ in 0..3 {
        eventually(|| limiter.try_acquire(1).is_ok());
    }
}

#[test]
fn a_resolution_out_of_range_is_refused() {
    for resolution in [Duration::ZERO, secs(2), Duration::MAX] {
        let builder = Limiter::builder(quota("1/s")).clock(Clock::coarse(resolution));
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfRange);
        assert!(error.to_string().contains("10µs to 1s"), "{error}");
    }
}

#[test]
fn the_end_of_a_mock_clock_does_not_wrap() {
    for kind in KINDS {
        for rate in ["5/s", "12500000000/s"] {
            let (limiter, clock) = lone(&format!("{rate} {kind}"));
            clock.advance(Duration::MAX - secs(1));
            clock.set(clock.elapsed() - secs(10));
            let burst = limiter.take_up_to(u64::MAX);
            assert!(limiter.try_acquire(1).is_err(), "{rate} {kind}");
            clock.advance(Duration::MAX);
            assert_eq!(limiter.available(), burst, "{rate} {kind}");
        }
    }
}
