//! The sliding window counter.
//!
//! ```text
//!  63  62           2c  2c-1           c  c-1            0
//! | 0 | window number | previous window | current window |
//! ```
//!
//! Debt is a current count above the limit. Each new window takes over what the last one could
//! not hold, so debt is paid off at the quota's rate.

use super::balance::{Balance, Dates, Grant, TOKEN, Usage, WORD_BITS, whole};
use super::windows::{Position, Windows};
use crate::model::decision::Span;

/// The word's window number lasts at least this long: 2^60 ns are 36 years.
const LIFETIME_NANOS: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    count: u64,
    windows: Windows,
    count_bits: u32,
}

/// The state: the tokens spent in the window with this number, and in the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    number: u64,
    previous: u64,
    current: u64,
}

/// A sliding counter at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Counter<'a> {
    sliding: &'a Sliding,
    pub(crate) counts: Counts,
    /// The current window's length, and how much of it is left.
    length: u64,
    left: u64,
    /// The time until that window starts: zero unless the moment is older than the state.
    early: u64,
}

#[inline(always)]
fn wide(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

impl Sliding {
    pub(crate) fn new(count: u64, windows: Windows) -> Self {
        let number_bits = (LIFETIME_NANOS / windows.period()).ilog2() + 1;
        Self {
            count,
            windows,
            count_bits: (WORD_BITS - number_bits) / 2,
        }
    }

    #[inline(always)]
    pub(crate) fn open(&self, mut counts: Counts, now: u64) -> Counter<'_> {
        let Position { number, left } = self.windows.locate(now);
        if number > counts.number {
            let skipped = (number - counts.number - 1).saturating_mul(self.count);
            let carried = counts.current.saturating_sub(skipped);
            let previous = carried.min(self.count);
            let current = carried - previous;
            counts = Counts {
                number,
                previous,
                current,
            };
        }
        let length = self.windows.length(counts.number, 1) as u64;
        let (left, early) = match counts.number - number {
            0 => (left.min(length), 0),
            ahead => {
                let between = self.windows.length(number + 1, ahead - 1) as u64;
                (length, left.saturating_add(between))
            }
        };
        Counter {
            sliding: self,
            counts,
            length,
            left,
            early,
        }
    }

    /// Whether the counter in `word` is full at `now`, and no word written from then on can equal it.
    #[inline]
    pub(crate) fn is_past(&self, word: u64, now: u64) -> bool {
        let counts = self.unpack(word);
        let counter = self.open(counts, now);
        counter.counts.number > counts.number && counter.used() == 0
    }

    #[inline(always)]
    pub(crate) fn pack(&self, counts: Counts) -> Option<u64> {
        let bits = self.count_bits;
        let fits = (counts.previous | counts.current) >> bits == 0
            && counts.number >> (WORD_BITS - 2 * bits) == 0;
        fits.then_some((counts.number << bits | counts.previous) << bits | counts.current)
    }

    #[inline(always)]
    pub(crate) fn unpack(&self, word: u64) -> Counts {
        let (bits, mask) = (self.count_bits, (1 << self.count_bits) - 1);
        Counts {
            number: word >> (2 * bits),
            previous: word >> bits & mask,
            current: word & mask,
        }
    }
}

impl Counter<'_> {
    /// The tokens that count against the limit, rounded up.
    #[inline(always)]
    fn used(&self) -> u64 {
        let share = match self.counts.previous {
            0 => 0,
            previous => wide(previous, self.left).div_ceil(self.length.into()) as u64,
        };
        self.counts.current + share
    }
}

impl Balance for Counter<'_> {
    #[inline(always)]
    fn burst(&self) -> u64 {
        self.sliding.count
    }

    #[inline(always)]
    fn tokens(&self) -> i64 {
        self.sliding.count as i64 - self.used() as i64
    }

    #[inline(always)]
    fn wait(&self, tokens: u64) -> Span {
        let Sliding { count, windows, .. } = self.sliding;
        let (count, Counts { current, .. }) = (*count, self.counts);
        let total = tokens + current;

        // Find the window in which `total` stops overflowing. There, `fading` tokens of the window
        // before must fade until only `room` of them count.
        let (to_its_end, length, fading, room) = if total <= count {
            let (previous, room) = (self.counts.previous, count - total);
            if wide(previous, self.left) <= wide(room, self.length) {
                return Span::ZERO;
            }
            (self.left.into(), self.length, previous, room)
        } else {
            let later = match total <= 2 * count {
                true => 1,
                false => (total - 1) / count,
            };
            let to_its_end = u128::from(self.left) + windows.length(self.counts.number + 1, later);
            let length = windows.length(self.counts.number.saturating_add(later), 1) as u64;
            // What waiters take on the way fills the windows as the current count does.
            let taken = total - count.min(tokens);
            let before = (later - 1) * count;
            let fading = (taken - before).min(count);
            (to_its_end, length, fading, count + before + fading - total)
        };
        let to_its_end = (to_its_end + u128::from(self.early)).min(1 << 66);
        let scaled = (to_its_end * u128::from(fading)).saturating_sub(wide(room, length));
        Span::ratio(scaled, fading)
    }

    /// Small costs fit sooner than one large one, so the tokens `ahead` are not added to the cost.
    /// They fill the windows as debt does.
    #[inline(always)]
    fn wait_behind(&self, ahead: u64, cost: u64) -> Span {
        let mut behind = *self;
        behind.counts.current += ahead;
        behind.wait(cost)
    }

    #[inline(always)]
    fn debit(&mut self, tokens: u64) {
        self.counts.current += tokens;
    }

    #[inline(always)]
    fn credit(&mut self, tokens: u64) {
        let from_current = tokens.min(self.counts.current);
        self.counts.current -= from_current;
        self.counts.previous = self.counts.previous.saturating_sub(tokens - from_current);
    }

    fn give_back(&mut self, grant: Grant, tokens: u64) {
        let window = self.sliding.windows.locate(grant.date).number;
        let count = match self.counts.number.saturating_sub(window) {
            0 => &mut self.counts.current,
            1 => &mut self.counts.previous,
            _ => return,
        };
        *count = count.saturating_sub(tokens);
    }

    #[inline(always)]
    fn fill(&mut self) {
        (self.counts.previous, self.counts.current) = (0, 0);
    }

    #[inline(always)]
    fn spent(&self) -> u128 {
        u128::from(self.used()) * TOKEN
    }

    fn spend_up_to(&mut self, spent: u128) {
        self.debit(whole(spent).saturating_sub(self.used()));
    }

    fn usage(&self) -> Usage {
        let (unfaded, length) = (
            wide(self.counts.previous, self.left),
            u128::from(self.length),
        );
        let fraction = (unfaded % length * TOKEN).div_ceil(length);
        Usage {
            spent: (u128::from(self.counts.current) + unfaded / length) * TOKEN + fraction,
            burst: self.burst(),
            dates: Dates::Windows {
                previous: self.counts.previous,
                current: self.counts.current,
                age: self.length - self.left,
                length: self.length,
            },
        }
    }

    /// If the windows are the same, each keeps its tokens. Those that do not fit are the oldest.
    fn adopt(&mut self, usage: &Usage) {
        let carried = usage.carried(self.burst());
        if let Dates::Windows {
            previous,
            current,
            age,
            length,
        } = usage.dates
            && (age, length) == (self.length - self.left, self.length)
        {
            self.counts.current = current.min(whole(carried));
            let older = whole(carried) - self.counts.current;
            let unfaded = wide(older, self.length) / u128::from(self.left);
            self.counts.previous = unfaded.min(previous.into()) as u64;
        }
        self.spend_up_to(carried);
    }

    /// It keeps no more of the previous window than makes it as poor as either is now. The larger of
    /// each count would add two keys' spending up, and could make a debt that neither has.
    fn lower_to(&mut self, usage: &Usage) {
        let Dates::Windows {
            previous, current, ..
        } = usage.dates
        else {
            return;
        };
        let weight = |previous, current| wide(previous, self.left) + wide(current, self.length);
        let most = weight(previous, current).max(weight(self.counts.previous, self.counts.current));
        self.counts.current = self.counts.current.max(current);
        let fading = most - weight(0, self.counts.current).min(most);
        self.counts.previous = fading.div_ceil(self.left.into()) as u64;
        // Rounding that up must not make a debt either.
        let used = most.div_ceil(self.length.into()) as u64;
        if self.used() > used.max(self.burst()) {
            (self.counts.previous, self.counts.current) = (0, used);
        }
    }
}
