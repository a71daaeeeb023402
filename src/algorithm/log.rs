//! The sliding window log: one entry for each moment at which calls were admitted.
//!
//! The entries never hold more than the count. What a charge adds beyond it is debt, which takes
//! over each entry's tokens for another period as they expire.

use std::collections::VecDeque;

use super::Algorithm;
use crate::model::decision::Span;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Log {
    count: u64,
    period: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Entries {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// The running total just before the oldest entry.
    expired: u64,
    debt: u64,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    expires: u64,
    /// The tokens logged up to and including this entry, wrapping. Lets a wait be a binary search.
    total: u64,
}

impl Entries {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn total(&self) -> u64 {
        self.entries.back().map_or(self.expired, |e| e.total)
    }

    #[inline]
    fn held(&self) -> u64 {
        self.total().wrapping_sub(self.expired)
    }

    #[inline]
    fn push(&mut self, expires: u64, tokens: u64) {
        let total = self.total().wrapping_add(tokens);
        match self.entries.back_mut() {
            _ if tokens == 0 => {}
            Some(newest) if newest.expires >= expires => newest.total = total,
            _ => self.entries.push_back(Entry { expires, total }),
        }
    }

    /// The entry that holds the `nth` oldest token, counting from 1.
    #[inline]
    fn holder(&self, nth: u64) -> Option<&Entry> {
        let before = |entry: &Entry| entry.total.wrapping_sub(self.expired) < nth;
        let oldest = self.entries.front().filter(|entry| !before(entry));
        oldest.or_else(|| self.entries.get(self.entries.partition_point(before)))
    }
}

impl Log {
    pub(super) fn new(count: u64, period: u64) -> Self {
        Self { count, period }
    }

    #[inline(always)]
    fn expire(&self, log: &mut Entries, now: u64) {
        if log.entries.front().is_some_and(|e| e.expires <= now) {
            self.expire_some(log, now);
        }
    }

    fn expire_some(&self, log: &mut Entries, now: u64) {
        if log.debt >= self.count {
            // Whole periods in which debt renews every entry are skipped in one step.
            let idle = now.saturating_sub(log.entries[0].expires);
            let periods = (log.debt / self.count).min(idle / self.period);
            if periods > 0 {
                log.debt -= periods * self.count;
                let delay =
                    |e: &mut Entry| e.expires = e.expires.saturating_add(periods * self.period);
                log.entries.iter_mut().for_each(delay);
            }
        }
        while let Some(&oldest) = log.entries.front().filter(|e| e.expires <= now) {
            let paid = log.debt.min(oldest.total.wrapping_sub(log.expired));
            log.entries.pop_front();
            log.expired = oldest.total;
            log.debt -= paid;
            log.push(oldest.expires.saturating_add(self.period), paid);
        }
        if log.entries.capacity() > 4 * log.len().max(4) {
            log.entries.shrink_to(2 * log.len());
        }
    }
}

impl Algorithm for Log {
    type State = Entries;

    #[inline(always)]
    fn burst(&self) -> u64 {
        self.count
    }

    fn full(&self, _now: u64) -> Entries {
        Entries::default()
    }

    #[inline(always)]
    fn balance(&self, log: &mut Entries, now: u64) -> i64 {
        self.expire(log, now);
        (self.count - log.held()) as i64 - log.debt as i64
    }

    #[inline(always)]
    fn wait(&self, log: &mut Entries, now: u64, tokens: u128) -> Span {
        let missing = tokens.min(1 << 62) as i64 - self.balance(log, now);
        if missing <= 0 {
            return Span::ZERO;
        }
        // Tokens come free in the entries' order, round after round; the free ones come last.
        let (rounds, nth) = match missing as u64 {
            missing if missing <= self.count => (0, missing),
            missing => ((missing - 1) / self.count, (missing - 1) % self.count + 1),
        };
        let holder = if nth == log.held() {
            log.entries.back()
        } else {
            log.holder(nth)
        };
        let first = holder.map_or(self.period, |entry| entry.expires - now);
        Span::from_nanos(u128::from(rounds) * u128::from(self.period) + u128::from(first))
    }

    #[inline(always)]
    fn debit(&self, log: &mut Entries, now: u64, tokens: u64) {
        self.expire(log, now);
        let logged = tokens.min(self.count - log.held());
        log.push(now.saturating_add(self.period), logged);
        log.debt += tokens - logged;
    }

    fn credit(&self, log: &mut Entries, now: u64, tokens: u64) {
        self.expire(log, now);
        let from_debt = tokens.min(log.debt);
        log.debt -= from_debt;
        let keep = log.held().saturating_sub(tokens - from_debt);
        let Some(&last) = log.holder(keep).filter(|_| keep > 0) else {
            return log.entries.clear();
        };
        while log.held() >= keep {
            log.entries.pop_back();
        }
        log.push(last.expires, keep - log.held());
    }

    fn carry(&self, now: u64, old: &Self, mut log: Entries, old_now: u64) -> Entries {
        old.expire(&mut log, old_now);
        let mut new = Entries::default();
        // The oldest tokens, beyond the new count, are no longer counted.
        let mut counted = log.held().saturating_sub(self.count);
        for entry in &log.entries {
            let upto = entry.total.wrapping_sub(log.expired).max(counted);
            // A longer period holds each call for longer. A shorter one is not backdated.
            let longer = entry
                .expires
                .saturating_add(self.period.saturating_sub(old.period));
            new.push(longer.min(now.saturating_add(self.period)), upto - counted);
            counted = upto;
        }
        self.debit(&mut new, now, log.debt);
        new
    }

    fn mark(&self, log: &Entries) -> u128 {
        let newest = log.entries.back().map_or(0, |entry| entry.expires);
        u128::from(newest) << 64 | u128::from(log.total().wrapping_add(log.debt))
    }
}
