//! One limit, compiled: which algorithm it uses, and how its state is stored.
//!
//! This is the only file that lists the algorithms.

use super::algorithm::{
    Balance, Base, Counts, Log, LongLog, Sliding, Smooth, Steps, TokenBucket, Usage, Windows,
};
use super::hint::less_likely;
use super::quota::{Kind, Limit};
use super::time::Now;

/// The largest count for which a log takes a word a token, instead of going on the heap.
const SHORT_LOG: u64 = 10;

#[derive(Clone, Debug)]
pub(crate) struct Meter {
    algorithm: Algorithm,
    pub(crate) limit: Limit,
}

#[derive(Clone, Copy, Debug)]
#[repr(u32)] // A plain tag is the quickest to test, and a wide one also tells a rule's `Meters` apart.
enum Algorithm {
    Smooth(TokenBucket<Smooth>),
    Stepped(TokenBucket<Steps>),
    Sliding(Sliding),
    Log(Log),
}

/// One limit's state in the form that holds any value.
#[derive(Clone, Debug)]
pub(crate) enum State {
    Base(Base),
    Counts(Counts),
    Log(LongLog),
}

impl State {
    /// The entries that a clone has to copy.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Log(entries) => entries.len(),
            _ => 0,
        }
    }
}

const MISMATCH: &str = "a state is only ever used with the meter that made it";

impl Meter {
    /// The meter for a valid limit, from `now` on. Unaligned windows count from the time `start`.
    #[inline]
    pub(crate) fn new(limit: Limit, now: Now, start: i64) -> Self {
        let (count, period, burst) = (limit.count(), limit.period_nanos(), limit.burst());
        let now = if limit.is_aligned() {
            now.wall
        } else {
            now.mono
        };
        let windows = || Windows::new(&limit, now, start);
        let algorithm = match limit.kind() {
            // `0/s` holds nothing, so its rate and kind do not matter.
            _ if count == 0 => Algorithm::Smooth(TokenBucket::new(Smooth::new(1, period), 0)),
            Kind::Bucket | Kind::Leaky => {
                Algorithm::Smooth(TokenBucket::new(Smooth::new(count, period), burst))
            }
            Kind::Stepped | Kind::Fixed => {
                let windows = windows();
                Algorithm::Stepped(TokenBucket::new(Steps { count, windows }, burst))
            }
            Kind::Sliding => Algorithm::Sliding(Sliding::new(count, windows())),
            Kind::Log => Algorithm::Log(Log { count, period }),
        };
        Self { algorithm, limit }
    }

    /// This limit's reading of a moment.
    #[inline(always)]
    pub(crate) fn time(&self, now: Now) -> u64 {
        match self.is_smooth() || !self.limit.is_aligned() {
            true => now.mono,
            false => now.wall,
        }
    }

    /// Whether it is a token bucket with continuous refill, which never follows the wall clock.
    #[inline(always)]
    pub(crate) fn is_smooth(&self) -> bool {
        matches!(self.algorithm, Algorithm::Smooth(_))
    }

    #[inline(always)]
    pub(crate) fn smooth(&self) -> Option<&TokenBucket<Smooth>> {
        match &self.algorithm {
            Algorithm::Smooth(bucket) => Some(bucket),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn has_windows(&self) -> bool {
        matches!(
            self.algorithm,
            Algorithm::Stepped(_) | Algorithm::Sliding(_)
        )
    }

    #[inline(always)]
    pub(crate) fn is_log(&self) -> bool {
        self.log().is_some()
    }

    #[inline(always)]
    pub(crate) fn log(&self) -> Option<&Log> {
        match &self.algorithm {
            Algorithm::Log(log) => Some(log),
            _ => None,
        }
    }

    /// The words that its usual states take. `None` for a long log.
    #[inline(always)]
    pub(crate) fn width(&self) -> Option<usize> {
        match self.algorithm {
            Algorithm::Log(log) => (log.count <= SHORT_LOG).then_some(log.count as usize),
            _ => Some(1),
        }
    }

    #[inline]
    pub(crate) fn full(&self, now: Now) -> State {
        let mut state = match self.algorithm {
            Algorithm::Smooth(_) | Algorithm::Stepped(_) => State::Base(Base::default()),
            Algorithm::Sliding(_) => State::Counts(Counts::default()),
            Algorithm::Log(_) => return State::Log(LongLog::default()),
        };
        self.open(&mut state, now, true, |balance| balance.fill());
        state
    }

    /// A state that takes over `usage`. See [`Balance::adopt`].
    pub(crate) fn adopt(&self, usage: &Usage, now: Now) -> State {
        let mut state = self.full(now);
        self.open(&mut state, now, true, |balance| balance.adopt(usage));
        state
    }

    /// See [`Balance::usage`].
    pub(crate) fn usage(&self, state: &mut State, now: Now) -> Usage {
        self.open(state, now, false, |balance| balance.usage())
    }

    /// See [`Balance::spent`].
    #[inline]
    pub(crate) fn spent(&self, state: &mut State, now: Now) -> u128 {
        self.open(state, now, false, |balance| balance.spent())
    }

    /// When `state` will be full, if nothing more is taken.
    pub(crate) fn full_at(&self, state: &mut State, now: Now) -> u64 {
        self.open(state, now, false, |balance| balance.full_at(now.mono))
    }

    /// Shows `visit` the state at `now`, and stores its changes if `store` is set. A log's expired
    /// entries go either way, so it must never be opened at an earlier time afterwards.
    #[inline(always)]
    pub(crate) fn open<R>(
        &self,
        state: &mut State,
        now: Now,
        store: bool,
        visit: impl FnOnce(&mut dyn Balance) -> R,
    ) -> R {
        let now = self.time(now);
        macro_rules! visit {
            ($stored:ident, $open:expr, |$balance:ident| $new:expr) => {{
                let mut $balance = $open;
                let result = visit(&mut $balance);
                if store {
                    *$stored = $new;
                }
                result
            }};
        }
        match (&self.algorithm, state) {
            (Algorithm::Smooth(bucket), State::Base(base)) => {
                visit!(base, bucket.open(*base, now), |level| level.base())
            }
            (Algorithm::Stepped(bucket), State::Base(base)) => {
                visit!(base, bucket.open(*base, now), |level| level.base())
            }
            (Algorithm::Sliding(sliding), State::Counts(counts)) => {
                visit!(counts, sliding.open(*counts, now), |counter| counter.counts)
            }
            (Algorithm::Log(log), State::Log(entries)) => {
                entries.expire(now, log.count, log.period);
                visit(&mut log.open(entries, now))
            }
            _ => unreachable!("{MISMATCH}"),
        }
    }

    /// Takes its share off the front of `words`, and shows `visit` the state there at `now`. If that
    /// returns true, its changes are stored.
    /// Says whether the words could hold the state; if not, they are spoiled.
    #[inline(always)]
    pub(crate) fn open_words(
        &self,
        words: &mut &mut [u64],
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        // The commonest comes first, so that it takes a branch and not a jump table.
        if let Some(bucket) = self.smooth() {
            let Some(word) = words.split_off_first_mut() else {
                return false;
            };
            return bucket.visit_word(word, now.mono, visit);
        }
        less_likely();
        let Algorithm::Log(log) = &self.algorithm else {
            let Some(word) = words.split_off_first_mut() else {
                return false;
            };
            return self.open_windows(word, now, visit);
        };
        log.visit_words(words, now.mono, visit)
    }

    /// [`Meter::open_words`] for a limit that [has windows](Meter::has_windows).
    #[inline(always)]
    pub(crate) fn open_windows(
        &self,
        word: &mut u64,
        now: Now,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        let now = if self.limit.is_aligned() {
            now.wall
        } else {
            now.mono
        };
        // Two branches are quicker than the jump table of a `match`.
        if let Algorithm::Stepped(bucket) = &self.algorithm {
            return bucket.visit_word(word, now, visit);
        }
        let Algorithm::Sliding(sliding) = &self.algorithm else {
            return false;
        };
        let mut counter = sliding.open(sliding.unpack(*word), now);
        !visit(&mut counter)
            || sliding
                .pack(counter.counts)
                .map(|new| *word = new)
                .is_some()
    }

    /// Whether the state in `words` is full at `now`, and no state of one word that is written from
    /// then on can equal it, or any that takes have led to it from.
    #[inline]
    pub(crate) fn is_past(&self, words: &[u64], now: Now) -> bool {
        let now = self.time(now);
        match &self.algorithm {
            Algorithm::Smooth(bucket) => bucket.is_past(words[0], now),
            Algorithm::Stepped(bucket) => bucket.is_past(words[0], now),
            Algorithm::Sliding(sliding) => sliding.is_past(words[0], now),
            Algorithm::Log(_) => words.last().is_some_and(|&newest| newest <= now),
        }
    }

    /// Writes a state into this meter's `words`, and says whether they hold it.
    pub(crate) fn pack(&self, state: &State, now: Now, words: &mut [u64]) -> bool {
        let now = self.time(now);
        let word = match (&self.algorithm, state) {
            (Algorithm::Smooth(bucket), State::Base(base)) => bucket.pack(*base, now),
            (Algorithm::Stepped(bucket), State::Base(base)) => bucket.pack(*base, now),
            (Algorithm::Sliding(sliding), State::Counts(counts)) => sliding.pack(*counts),
            (Algorithm::Log(_), State::Log(long)) => return Log::pack(long, now, words),
            _ => unreachable!("{MISMATCH}"),
        };
        word.map(|word| words[0] = word).is_some()
    }

    /// The state in this meter's `words`.
    #[inline]
    pub(crate) fn unpack(&self, words: &mut [u64]) -> State {
        match &self.algorithm {
            Algorithm::Smooth(bucket) => State::Base(bucket.unpack(words[0])),
            Algorithm::Stepped(bucket) => State::Base(bucket.unpack(words[0])),
            Algorithm::Sliding(sliding) => State::Counts(sliding.unpack(words[0])),
            Algorithm::Log(_) => State::Log(Log::unpack(words)),
        }
    }
}
