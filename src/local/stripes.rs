//! A `Limiter`'s tokens, drawn ahead into one stripe for each thread, so that most calls touch
//! neither the clock nor a cache line that other threads write.
//!
//! A call takes from its thread's stripe. If that has too few, it takes from the bucket, and then
//! draws more for next time. Tokens move between the bucket and the stripes only under one lock.
//! Before any denial, and before any other operation, all the stripes go back into the bucket; so
//! nothing is ever refused or waited for while tokens lie with an idle thread.

use crossbeam_utils::CachePadded;

use super::account::{Mode, Wakeups};
use super::driver::{Miss, Operation};
use super::operations::{Credit, Take};
use super::pool::{self, TokenPool};
use super::single::Single;
use crate::model::decision::{Decision, Granted, Span};
use crate::model::error::Error;
use crate::model::quota::{Limit, Quota};
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicU64, LOOM, Mutex, Relaxed, Release, StaticU64,
};

/// A draw is meant to last for this many nanoseconds.
const DRAW_LASTS: u64 = 1_000_000;

pub(crate) struct Stripes {
    /// A power of two of them.
    stripes: Box<[CachePadded<Stripe>]>,
    /// Odd while any token may be outside the bucket. It changes only under the lock.
    version: AtomicU64,
    /// Whether the quota has a `block`. A call that races a new quota may see either.
    can_block: AtomicBool,
    draws: Mutex<Draws>,
}

#[derive(Default)]
struct Stripe {
    pool: TokenPool,
    /// The bucket's tokens and time to fill just after the last draw. They are only reported, and
    /// so are relaxed.
    remaining: AtomicU64,
    reset: AtomicU64,
}

struct Draws {
    /// The smallest burst of the quota.
    burst: u64,
    /// One for each stripe.
    last: Box<[LastDraw]>,
}

#[derive(Clone, Copy, Default)]
struct LastDraw {
    tokens: u64,
    time: u64,
}

/// A number for the calling thread. Threads that start one after another get consecutive ones.
#[inline(always)]
fn thread_number() -> usize {
    use std::cell::Cell;
    #[cfg(not(penstock_loom))]
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    #[cfg(penstock_loom)]
    loom::thread_local!(static NUMBER: Cell<usize> = Cell::new(0));
    #[cfg(not(penstock_loom))]
    static THREADS: StaticU64 = StaticU64::new(1);
    #[cfg(penstock_loom)]
    crate::sync::lazy_static! { static THREADS: StaticU64 = StaticU64::new(1); }

    NUMBER.with(|number| {
        if number.get() == 0 {
            crate::model::hint::less_likely();
            number.set(THREADS.fetch_add(1, Relaxed) as usize);
        }
        number.get()
    })
}

fn smallest_burst(quota: &Quota) -> u64 {
    // `unlimited` writes nothing, so it needs no stripes.
    quota.limits().iter().map(Limit::burst).min().unwrap_or(0)
}

fn can_block(quota: &Quota) -> bool {
    quota.limits().iter().any(|limit| limit.block().is_some())
}

impl Stripes {
    pub(crate) fn new(quota: &Quota) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = if LOOM {
            2
        } else {
            (4 * cores).next_power_of_two()
        };
        Self {
            stripes: (0..count).map(|_| CachePadded::default()).collect(),
            version: AtomicU64::new(0),
            can_block: AtomicBool::new(can_block(quota)),
            draws: Mutex::new(Draws {
                burst: smallest_burst(quota),
                last: vec![LastDraw::default(); count].into(),
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn try_acquire(&self, single: &Single, cost: u64) -> Decision {
        let index = thread_number() & (self.stripes.len() - 1);
        let stripe = &self.stripes[index];
        match stripe.pool.take(cost, 0).filter(|_| cost > 0) {
            Some(left) => Ok(Granted {
                remaining: left + stripe.remaining.load(Relaxed),
                reset: Span::from_nanos(stripe.reset.load(Relaxed)),
            }),
            None => Take::reload(self.take_from_bucket(single, index, cost)),
        }
    }

    #[inline(never)]
    fn take_from_bucket(&self, single: &Single, index: usize, cost: u64) -> Decision {
        // Pairs with the updates in `draw` and `gather`.
        let version = self.version.load(Acquire);
        match single.run(Take(cost, Mode::Quiet)) {
            Ok(granted) => {
                self.draw(single, index, cost, granted.remaining);
                Ok(granted)
            }
            // Every token was in the bucket all along, and there is no block to start.
            Err(denied)
                if version.is_multiple_of(2)
                    && self.version.load(Acquire) == version
                    && !self.can_block.load(Relaxed) =>
            {
                Err(denied)
            }
            Err(_) => self.run(single, None, Take(cost, Mode::Try)),
        }
    }

    /// Refills a stripe after a call of `cost` left `balance`, unless another thread is at the lock.
    fn draw(&self, single: &Single, index: usize, cost: u64, balance: u64) {
        let is_worth_it = |tokens| cost > 0 && pool::affordable(tokens, balance) > cost;
        let mut wakeups = Wakeups::default();
        let Some(mut draws) = is_worth_it(u64::MAX)
            .then(|| self.draws.try_lock())
            .flatten()
        else {
            return;
        };
        let (now, last) = (single.time.now_uncached(), draws.last[index]);
        let wanted = pool::wanted(
            last.tokens + cost,
            now.saturating_sub(last.time),
            DRAW_LASTS,
            draws.burst,
        );
        draws.last[index] = LastDraw {
            tokens: 0,
            time: now,
        };
        if !is_worth_it(wanted) {
            return;
        }
        let stripe = &self.stripes[index];
        let left_over = stripe.pool.drain();
        let tokens = pool::affordable(wanted, balance).saturating_sub(left_over);
        // Whoever sees the bucket without these tokens sees this too.
        self.version.fetch_or(1, AcqRel);
        let drawn =
            single.run_deferring(&mut Take(tokens, Mode::Quiet), Miss::NotTried, &mut wakeups);
        let mut held = left_over;
        if let Ok(granted) = drawn {
            stripe.remaining.store(granted.remaining, Relaxed);
            stripe.reset.store(granted.reset.nanos(), Relaxed);
            (held, draws.last[index].tokens) = (held + tokens, tokens);
        }
        let _none = stripe.pool.replace(held, u64::MAX);
    }

    /// Puts every stripe back into the bucket, and then runs `work` before any can be drawn again.
    fn gather<R>(&self, single: &Single, work: impl FnOnce(&mut Draws, &mut Wakeups) -> R) -> R {
        let mut wakeups = Wakeups::default();
        let mut draws = self.draws.lock();
        // The lock orders it.
        if !self.version.load(Relaxed).is_multiple_of(2) {
            let tokens = self.stripes.iter().map(|stripe| stripe.pool.drain()).sum();
            single.run_deferring(&mut Credit(tokens), Miss::NotTried, &mut wakeups);
            self.version.fetch_add(1, Release);
        }
        work(&mut draws, &mut wakeups)
    }

    #[inline(never)]
    pub(crate) fn run<O: Operation>(
        &self,
        single: &Single,
        plan: Option<&Quota>,
        mut operation: O,
    ) -> O::Output {
        self.gather(single, |_, wakeups| {
            single.run_under(plan, &mut operation, Miss::NotTried, wakeups)
        })
    }

    pub(crate) fn set_quota(
        &self,
        single: &Single,
        quota: &Quota,
        start: Option<i64>,
    ) -> Result<(), Error> {
        self.gather(single, |draws, wakeups| {
            single.set_quota(quota, start, wakeups)?;
            draws.burst = smallest_burst(quota);
            self.can_block.store(can_block(quota), Relaxed);
            Ok(())
        })
    }
}
