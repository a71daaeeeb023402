//! What one key's lease does at each step. It does no I/O and reads no clock.
//!
//! A lease has at most two draws: the one in its [`TokenPool`], which calls take from, and a spare. When
//! the pool runs out the spare replaces it, and the next draw starts. A call that finds neither
//! goes to Redis by itself. The exception is a bucket that has run *low*: it holds only what it
//! gained in the last moments, so demand is above the quota. Calls are then denied here, and draws
//! at short intervals collect this server's share.
//!
//! Times are nanoseconds on the limiter's clock.

use crate::local::pool::{self, TokenPool};
use crate::model::decision::{Denied, Granted, Span};
use crate::model::quota::{Kind, Limit};
use crate::model::standing::Standing;
use crate::redis::plan::Plan;
use crate::redis::request::aged;

pub(super) const MILLISECOND: u64 = 1_000_000;
/// Drawn tokens are granted for this long, counted from before the draw was sent. With the time
/// between sweeps, it makes the second within which a change on Redis reaches every server.
/// `LEASE_TIME` in `lua/decide.lua` must outlast that second.
const HOLD: u64 = 900 * MILLISECOND;
/// A draw is sized to last this long, so that it is spent in time even after waiting as the spare.
const SPAN: u64 = 400 * MILLISECOND;
/// A smaller draw would cost Redis more than the calls that it saves.
const LEAST_DRAW_CALLS: u64 = 3;
/// The pause after a draw that failed or got nothing.
const RETRY_PAUSE: u64 = 100 * MILLISECOND;
/// The longest pause between draws on a low bucket, which many servers share.
const LONGEST_PAUSE: u64 = 200 * MILLISECOND;
/// A lease that has not drawn for this long ends.
const IDLE: u64 = 2_000 * MILLISECOND;

/// The smallest burst among a quota's limits, if the quota can be leased. A log must stay strict,
/// and a bucket whose draws would be tiny, such as a leaky one, gains nothing.
pub(super) fn leasable_burst(plan: &Plan) -> Option<u64> {
    let burst = plan.quota.limits().iter().map(Limit::burst).min()?;
    (!plan.has_log() && pool::largest_draw(burst) > LEAST_DRAW_CALLS).then_some(burst)
}

/// Tokens from one draw.
pub(super) struct Drawn {
    pub(super) tokens: u64,
    /// How many there were at first, and how the bucket stood after they were drawn.
    pub(super) cost: u64,
    pub(super) standing: Standing,
    expires: u64,
}

/// What Redis answered to a draw that was sent at `sent`.
pub(super) struct Delivery {
    pub(super) sent: u64,
    pub(super) tokens: u64,
    /// The time that was left of the first window to end, if the quota has windows.
    pub(super) window: Option<u64>,
    pub(super) standing: Standing,
}

/// The tokens that calls have asked for since a time.
#[derive(Clone, Copy, Default)]
pub(super) struct Asked {
    pub(super) tokens: u64,
    pub(super) since: u64,
}

/// A limit that has run low, and the time until which that is believed.
#[derive(Clone, Copy)]
struct Low {
    limit: usize,
    until: u64,
}

#[derive(Default)]
pub(super) struct Policy {
    burst: u64,
    /// Whether calls may be denied here. Under a quota that blocks, only Redis can deny.
    may_deny: bool,
    /// The draw in the pool, with the tokens that were there at the last look.
    current: Option<Drawn>,
    spare: Option<Drawn>,
    /// Tokens to give back, which the caller collects after each step.
    pub(super) unused: Vec<Drawn>,
    /// The past fades by halving both its tokens and its time.
    demand: Asked,
    /// That of the last call.
    cost: u64,
    last_draw: u64,
    /// No draw starts before this. While one is under way, it is that one's deadline.
    next_draw: u64,
    /// The last answer from Redis, when it came, how long it took and the tokens that it brought.
    seen: Standing,
    received: u64,
    round_trip: u64,
    delivered: u64,
    low: Option<Low>,
    pause: u64,
    ended: bool,
}

impl Policy {
    pub(super) fn new(plan: &Plan, burst: u64, demand: Asked, now: u64) -> Self {
        Self {
            burst,
            may_deny: !plan.blocks(),
            demand,
            last_draw: now,
            ..Self::default()
        }
    }

    /// Takes `cost` from the pool and the spare, and says whether they had it.
    pub(super) fn take(&mut self, pool: &TokenPool, cost: u64, now: u64) -> bool {
        if pool.take(cost, now).is_some() {
            return true;
        }
        (self.demand.tokens, self.cost) = (self.demand.tokens.saturating_add(cost), cost);
        self.expire(pool, now);
        let Some(mut spare) = self.spare.take() else {
            return false;
        };
        let old = self.unload(pool);
        let from_old = old.as_ref().map_or(0, |old| old.tokens.min(cost));
        let Some(left) = spare.tokens.checked_sub(cost - from_old) else {
            self.unused.extend(old.into_iter().chain([spare]));
            return false;
        };
        self.unused.extend(old.map(|old| Drawn {
            tokens: old.tokens - from_old,
            ..old
        }));
        spare.tokens = left;
        // The pool is empty, and only the holder of this policy fills it.
        let _ = pool.replace(left, spare.expires);
        self.current = Some(spare);
        true
    }

    /// The denial for a call that [`take`](Self::take) could not serve, if the bucket is low.
    /// Otherwise that call goes to Redis, and the few tokens here go back ahead of it.
    pub(super) fn deny(&mut self, pool: &TokenPool, cost: u64, now: u64) -> Option<Denied> {
        let low = self
            .low
            .filter(|low| now < low.until && cost <= self.delivered.max(1));
        let Some(Low { limit, until }) = low else {
            let left = self.unload(pool);
            self.unused.extend(left);
            return None;
        };
        let mut denied = Denied::new(Some(Span::from_nanos(until - now)), 0);
        denied.limit = limit as u8;
        Some(denied)
    }

    /// The tokens to ask Redis for, if a draw is due. It must be answered within `timeout`.
    pub(super) fn start_draw(&mut self, pool: &TokenPool, now: u64, timeout: u64) -> Option<u64> {
        if self.spare.is_some() || now < self.next_draw || self.ended {
            return None;
        }
        self.count_demand(pool.held());
        let (mut demand, mut elapsed) = (self.demand.tokens, now.saturating_sub(self.demand.since));
        let wanted = pool::wanted(demand, elapsed, SPAN, self.burst);
        while elapsed > SPAN {
            (demand, elapsed) = (demand.div_ceil(2), elapsed / 2);
        }
        if wanted < self.cost.saturating_mul(LEAST_DRAW_CALLS) {
            return None;
        }
        self.demand = Asked {
            tokens: demand,
            since: now - elapsed,
        };
        (self.last_draw, self.next_draw) = (now, now + timeout + RETRY_PAUSE);
        if let Some(Low { until, .. }) = self.low.as_mut().filter(|low| now < low.until) {
            *until = (*until).max(now + 4 * self.round_trip + 5 * MILLISECOND);
        }
        Some(wanted)
    }

    /// Takes in the answer to a draw, or `None` if it failed.
    pub(super) fn finish_draw(&mut self, pool: &TokenPool, delivery: Option<Delivery>, now: u64) {
        (self.low, self.next_draw) = (None, now + RETRY_PAUSE);
        let Some(Delivery {
            sent,
            tokens,
            window,
            standing,
        }) = delivery
        else {
            return;
        };
        (self.received, self.round_trip) = (now, now.saturating_sub(sent));
        (self.seen, self.delivered) = (standing.clone(), tokens);
        if tokens > 0 {
            let expires = sent + window.map_or(HOLD, |window| window.min(HOLD));
            let drawn = Drawn {
                tokens,
                cost: tokens,
                standing,
                expires,
            };
            self.unused.extend(self.spare.replace(drawn));
            self.next_draw = now;
        }
        if self.ended || self.seen.blocked_for().is_some() {
            return self.give_up(pool);
        }
        if let Some(limit) = self.low_limit() {
            let until = now + 2 * self.pause + 4 * self.round_trip + 10 * MILLISECOND;
            (self.low, self.next_draw) = (Some(Low { limit, until }), now + self.pause);
        }
    }

    /// Finds a limit that is low, and sets the pause between draws on it.
    fn low_limit(&mut self) -> Option<usize> {
        let is_dry_for_long = |next: u64| next > RETRY_PAUSE;
        let mut levels = self.seen.iter();
        if !self.may_deny || levels.any(|it| it.remaining == 0 && is_dry_for_long(it.next.nanos()))
        {
            return None;
        }
        let (index, pause) = self.seen.iter().enumerate().find_map(|(index, level)| {
            let limit = &level.limit;
            let (count, period) = (u128::from(limit.count()), limit.period().as_nanos());
            let gain = |time: u64| (count * u128::from(time) / period) as u64;
            let time_for = |tokens: u64| (period * u128::from(tokens) / count) as u64;
            // Short enough that the bucket does not fill, and long enough to gain a few tokens.
            let least = (time_for(limit.burst()) / 64).clamp(MILLISECOND, 10 * MILLISECOND);
            let least = least.max(time_for(2));
            // A small share of what the bucket gained means that many servers are drawing.
            let is_crowded = self.delivered < (gain(self.pause) / 8).min(16);
            let pause = if is_crowded {
                2 * self.pause
            } else {
                self.pause / 2
            };
            let pause = pause.min(LONGEST_PAUSE).max(least);
            let is_gradual = matches!(limit.kind(), Kind::Bucket | Kind::Sliding);
            let little = || gain(8 * (pause + self.round_trip)).min(limit.burst() / 4);
            (is_gradual && least <= RETRY_PAUSE && level.remaining <= little())
                .then_some((index, pause))
        })?;
        self.pause = pause;
        Some(index)
    }

    /// Gives back what has expired, and says whether the lease is still in use.
    pub(super) fn sweep(&mut self, pool: &TokenPool, now: u64) -> bool {
        self.expire(pool, now);
        now < self.last_draw + IDLE
    }

    /// Gives everything back, also what a draw under way will bring.
    pub(super) fn end(&mut self, pool: &TokenPool) {
        (self.ended, self.low) = (true, None);
        self.give_up(pool);
    }

    /// The tokens here that can still be granted.
    pub(super) fn held(&self, pool: &TokenPool, now: u64) -> u64 {
        let live = |drawn: &&Drawn| now < drawn.expires;
        let in_pool = self
            .current
            .as_ref()
            .filter(live)
            .map_or(0, |_| pool.held());
        in_pool
            + self
                .spare
                .as_ref()
                .filter(live)
                .map_or(0, |spare| spare.tokens)
    }

    /// The tokens beside the pool, here and in Redis, and the time to fill: as of the last draw.
    pub(super) fn outlook(&self) -> Granted {
        let spare = self.spare.as_ref().map_or(0, |spare| spare.tokens);
        let to_fill = self.seen.iter().map(|limit| limit.full.nanos()).max();
        Granted {
            remaining: self.seen.remaining().saturating_add(spare),
            reset: Span::from_nanos(to_fill.unwrap_or(0)),
        }
    }

    /// How the bucket stood at the last draw, with what is held here, after a call of `cost`.
    pub(super) fn standing(
        &self,
        pool: &TokenPool,
        cost: u64,
        denied: Option<Denied>,
        now: u64,
    ) -> Standing {
        let mut standing = aged(&self.seen, now.saturating_sub(self.received));
        let held = self.held(pool, now);
        for (index, level) in standing.limits.iter_mut().enumerate() {
            let most = level.limit.burst().saturating_sub(cost);
            level.remaining = (level.remaining + held).min(most);
            level.used = level
                .used
                .saturating_sub(held)
                .max(cost * u64::from(denied.is_none()));
            if let Some(denied) = denied.filter(|denied| denied.limit_index() == index) {
                (level.remaining, level.next) = (0, denied.wait);
            }
        }
        standing
    }

    fn give_up(&mut self, pool: &TokenPool) {
        let current = self.unload(pool);
        self.unused
            .extend(current.into_iter().chain(self.spare.take()));
    }

    fn expire(&mut self, pool: &TokenPool, now: u64) {
        if self
            .current
            .as_ref()
            .is_some_and(|current| now >= current.expires)
        {
            let current = self.unload(pool);
            self.unused.extend(current);
        }
        self.unused
            .extend(self.spare.take_if(|spare| now >= spare.expires));
    }

    /// Empties the pool, and gives its draw with the tokens that were left.
    fn unload(&mut self, pool: &TokenPool) -> Option<Drawn> {
        self.current.as_ref()?;
        self.count_demand(pool.drain());
        self.current.take()
    }

    /// Counts what calls have taken from the pool, which has `left` now.
    fn count_demand(&mut self, left: u64) {
        if let Some(current) = &mut self.current {
            self.demand.tokens = self.demand.tokens.saturating_add(current.tokens - left);
            current.tokens = left;
        }
    }
}
