//! What earlier quotas let a present limit grant. A cost has to fit its ceiling. It also has to fit
//! either what was carried over, or the source of that.

use super::decision::{Denied, Span};
use super::earlier::{Earlier, Role, with_role};
use super::rule::Rule;
use super::time::Now;

/// The say that earlier quotas have on one present limit, at one moment.
pub(super) struct Allowance<'a> {
    list: &'a mut [Earlier],
    index: usize,
    burst: u64,
    now: Now,
}

impl<'a> Allowance<'a> {
    pub(super) fn of(list: &'a mut [Earlier], rule: &Rule, index: usize, now: Now) -> Self {
        let burst = rule.meters()[index].limit.burst();
        Self {
            list,
            index,
            burst,
            now,
        }
    }

    /// The tokens of an earlier limit that do not count: a source's, beyond the present burst.
    fn reserve(earlier: &Earlier, burst: u64) -> u64 {
        match earlier.role {
            Role::Source => earlier.meter.limit.burst().saturating_sub(burst),
            _ => 0,
        }
    }

    /// The most tokens that it allows now.
    #[cold]
    pub(super) fn tokens(&mut self) -> u64 {
        let mut fewest = |role| {
            let tokens = with_role(self.list, role, self.index).map(|earlier| {
                let room = earlier.open(self.now, |balance| balance.room());
                room.saturating_sub(Self::reserve(earlier, self.burst))
            });
            tokens.fold(u64::MAX, u64::min)
        };
        fewest(Role::Ceiling).min(fewest(Role::Carried).max(fewest(Role::Source)))
    }

    /// The nanoseconds until it allows `cost`, once `ahead` tokens have gone to waiters.
    #[cold]
    pub(super) fn wait(&mut self, ahead: u64, cost: u64) -> u64 {
        // A leaky bucket lets a heavy call through on one token.
        let cost = cost.min(self.burst);
        let mut longest = |role| {
            let waits = with_role(self.list, role, self.index).map(|earlier| {
                let cost = cost + Self::reserve(earlier, self.burst);
                let wait = earlier.open(self.now, |balance| match cost <= balance.burst() {
                    true => balance.wait_behind(ahead, cost).nanos(),
                    false => u64::MAX,
                });
                wait.min(earlier.until.saturating_sub(self.now.mono))
            });
            waits.fold(0, u64::max)
        };
        longest(Role::Ceiling).max(longest(Role::Carried).min(longest(Role::Source)))
    }

    /// Adds its say to a `verdict` on `cost`, behind `ahead` tokens.
    #[cold]
    pub(super) fn check(
        &mut self,
        (ahead, cost): (u64, u64),
        verdict: Result<(), Denied>,
    ) -> Result<(), Denied> {
        let room = self.tokens().saturating_sub(ahead);
        if cost.min(self.burst) <= room {
            return verdict.map_err(|denied| Denied {
                remaining: denied.remaining.min(room),
                ..denied
            });
        }
        let denied = Denied {
            limit: self.index as u8,
            ..Denied::new(Some(Span::from_nanos(self.wait(ahead, cost))), room)
        };
        Err(verdict.err().map_or(denied, |worst| worst.and(denied)))
    }
}
