//! Saving and restoring: what comes back, and what a bad file does.
#![cfg(feature = "snapshot")]

mod files;
mod restoring;

use std::time::Duration;

use penstock::{Key, KeyedLimiter, MockClock, Quota};

/// A Tuesday in 2027, at a time that is on no boundary.
const UNIX_TIME: Duration = Duration::new(1_799_143_217, 123_456_789);

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// The clock of a process that starts at `unix_time`, on a machine that has been up for a while.
fn boot(unix_time: Duration) -> MockClock {
    let clock = MockClock::new();
    clock.advance(Duration::from_nanos(
        unix_time.as_nanos() as u64 % 77_777_777_777,
    ));
    clock.set_unix_time(unix_time);
    clock
}

fn keyed<K: Key>(text: &str, clock: &MockClock) -> KeyedLimiter<K> {
    KeyedLimiter::builder(quota(text))
        .clock(clock.clone())
        .build()
        .unwrap()
}

fn saved(save: impl FnOnce(&mut Vec<u8>) -> Result<(), penstock::Error>) -> Vec<u8> {
    let mut bytes = Vec::new();
    save(&mut bytes).unwrap();
    bytes
}

/// A limiter with a key in each kind of state.
fn one_of_each(clock: &MockClock) -> KeyedLimiter<String> {
    let limiter = keyed("10/min and 100/day fixed aligned", clock);
    clock.advance(Duration::from_millis(7_500));
    limiter.try_acquire("plain", 4).unwrap();
    limiter.charge("in debt", 25).unwrap();
    limiter
        .block("blocked", Duration::from_secs(3_600))
        .unwrap();
    limiter.set_key_quota("own", quota("3/h log")).unwrap();
    limiter.try_acquire("own", 1).unwrap();
    limiter
        .try_acquire_with("plan", 30, &quota("50/h sliding"))
        .unwrap();
    limiter
        .try_acquire_with("cut", 900, &quota("1000/day fixed"))
        .unwrap();
    limiter.try_acquire_with("cut", 0, &quota("5/day")).unwrap();
    clock.advance(Duration::from_millis(1_500));
    limiter.try_acquire("own", 2).unwrap();
    limiter
}
