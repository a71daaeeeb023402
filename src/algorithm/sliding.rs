//! The sliding window counter.
//!
//! ```text
//!  63  62           2c  2c-1           c  c-1            0
//! | 0 | window number | previous window | current window |
//! ```
//!
//! Debt is a current count above the limit. Each new window takes over what the last one could
//! not hold, so debt is paid off at the quota's rate.

use super::refill::{Refill, Steps};
use super::{Algorithm, OneWord, WORD_BITS};
use crate::model::decision::{Denied, Span};

/// The word's window number lasts at least this long: 2^60 ns are 36 years.
const LIFETIME_NANOS: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    steps: Steps,
    count_bits: u64,
    /// As in the bucket.
    salt: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    number: u64,
    previous: u64,
    current: u64,
}

/// Where a moment falls in the state's current window.
#[derive(Clone, Copy)]
struct Position {
    /// Nanoseconds until that window starts: zero unless the time is older than the state.
    early: u64,
    /// Nanoseconds of it left.
    left: u64,
}

impl Sliding {
    pub(super) fn new(steps: Steps, salt: u64) -> Self {
        let number_bits = (LIFETIME_NANOS / steps.period).ilog2() + 1;
        let count_bits = ((WORD_BITS - number_bits) / 2).into();
        Self {
            steps,
            count_bits,
            salt,
        }
    }

    /// Brings the state to the window of `now`.
    #[inline(always)]
    fn roll(&self, windows: &mut Windows, now: u64) -> Position {
        let Steps { count, period, .. } = self.steps;
        let (number, into) = self.steps.locate(now);
        if number < windows.number {
            let early = (windows.number - number) * period - into;
            return Position {
                early,
                left: period,
            };
        }
        if number > windows.number {
            let skipped = (number - windows.number - 1).saturating_mul(count);
            let carried = windows.current.saturating_sub(skipped);
            let previous = carried.min(count);
            *windows = Windows {
                number,
                previous,
                current: carried - previous,
            };
        }
        Position {
            early: 0,
            left: period - into,
        }
    }

    /// The tokens that count against the limit, rounded up.
    #[inline(always)]
    fn used(&self, windows: &Windows, position: Position) -> u64 {
        let share = match windows.previous {
            0 => 0,
            previous => wide(previous, position.left).div_ceil(self.steps.period.into()) as u64,
        };
        windows.current + share
    }
}

#[inline(always)]
fn wide(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

impl Algorithm for Sliding {
    type State = Windows;

    #[inline(always)]
    fn burst(&self) -> u64 {
        self.steps.count
    }

    fn full(&self, now: u64) -> Windows {
        Windows {
            number: self.steps.locate(now).0,
            previous: 0,
            current: 0,
        }
    }

    #[inline(always)]
    fn balance(&self, windows: &mut Windows, now: u64) -> i64 {
        let position = self.roll(windows, now);
        self.steps.count as i64 - self.used(windows, position) as i64
    }

    #[inline(always)]
    fn wait(&self, windows: &mut Windows, now: u64, tokens: u128) -> Span {
        let Steps { count, period, .. } = self.steps;
        let Position { early, left } = self.roll(windows, now);
        let current = windows.current;
        let total = tokens.min(1 << 62) as u64 + current;

        // Find the window in which `total` stops overflowing. There, `fading` tokens of the window
        // before must fade until only `room` of them count.
        let (to_its_end, fading, room) = if total <= count {
            if wide(windows.previous, left) <= wide(count - total, period) {
                return Span::ZERO;
            }
            (left.into(), windows.previous, count - total)
        } else {
            let later = if total <= 2 * count {
                1
            } else {
                (total - 1) / count
            };
            let to_its_end = u128::from(left) + wide(later, period);
            // What waiters take on the way fills the windows as the current count does.
            let taken = total - count.min(total - current);
            let before = (later - 1) * count;
            let fading = (taken - before).min(count);
            (to_its_end, fading, count + before + fading - total)
        };
        let to_its_end = (to_its_end + u128::from(early)).min(1 << 66);
        Span::ratio(to_its_end * u128::from(fading) - wide(room, period), fading)
    }

    /// Small costs fit sooner than one large one, so the tokens `ahead` are not added to the cost.
    /// They fill the windows as debt does.
    #[inline(always)]
    fn check(&self, windows: &mut Windows, now: u64, ahead: u128, cost: u64) -> Result<(), Denied> {
        self.roll(windows, now);
        let mut behind = *windows;
        behind.current += ahead.min(1 << 62) as u64;
        let room = self.balance(&mut behind, now).max(0) as u64;
        if cost <= room {
            return Ok(());
        }
        let wait = (cost <= self.burst()).then(|| self.wait(&mut behind, now, cost.into()));
        Err(Denied::new(wait, room))
    }

    #[inline(always)]
    fn debit(&self, windows: &mut Windows, now: u64, tokens: u64) {
        self.roll(windows, now);
        windows.current += tokens;
    }

    fn credit(&self, windows: &mut Windows, now: u64, tokens: u64) {
        self.roll(windows, now);
        let from_current = tokens.min(windows.current);
        windows.current -= from_current;
        windows.previous = windows.previous.saturating_sub(tokens - from_current);
    }

    fn carry(&self, now: u64, old: &Self, mut windows: Windows, old_now: u64) -> Windows {
        let position = old.roll(&mut windows, old_now);
        let used = old.used(&windows, position);
        let spent = used.min(old.steps.count);
        let (number, into) = self.steps.locate(now);
        let same_windows =
            self.steps.period == old.steps.period && self.steps.period - into == position.left;
        if same_windows && spent <= self.steps.count {
            return Windows { number, ..windows };
        }
        Windows {
            number,
            previous: 0,
            current: spent.min(self.steps.count) + (used - spent),
        }
    }

    fn mark(&self, windows: &Windows) -> u128 {
        u128::from(windows.number) << 64 | u128::from(windows.current)
    }
}

impl OneWord for Sliding {
    #[inline(always)]
    fn pack(&self, windows: &Windows, _now: u64) -> Option<u64> {
        let bits = self.count_bits;
        let fits = (windows.previous | windows.current) >> bits == 0
            && windows.number >> (u64::from(WORD_BITS) - 2 * bits) == 0;
        let word = (windows.number << bits | windows.previous) << bits | windows.current;
        fits.then_some(word ^ self.salt)
    }

    #[inline(always)]
    fn unpack(&self, word: u64) -> Windows {
        let (word, bits) = (word ^ self.salt, self.count_bits);
        let mask = (1 << bits) - 1;
        Windows {
            number: word >> (2 * bits),
            previous: word >> bits & mask,
            current: word & mask,
        }
    }

    fn save(&self, put: &mut impl FnMut(u64)) {
        self.steps.save(put);
        [self.count_bits, self.salt].into_iter().for_each(put);
    }

    #[inline(always)]
    fn restore(get: &mut impl FnMut() -> u64) -> Self {
        Self {
            steps: Steps::restore(get),
            count_bits: get(),
            salt: get(),
        }
    }
}
