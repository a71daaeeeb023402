//! Where a log keeps its entries: a short one in a slot's words, and a long one on the heap.

use alloc::collections::VecDeque;

/// The entries that have not expired, oldest first. Each has an expiry and some tokens.
pub(crate) trait Entries {
    /// The tokens in them.
    fn held(&self) -> u64;

    /// The expiry of the `nth` oldest token, counting from 1 to [`Entries::held`].
    fn expiry(&self, nth: u64) -> u64;

    /// The tokens that expire after `time`.
    fn held_after(&self, time: u64) -> u64;

    /// Adds the newest tokens. They expire no sooner than any that are there.
    fn push(&mut self, expires: u64, tokens: u64);

    /// Removes `tokens`, ending with the `last` oldest. They are all there.
    fn remove(&mut self, last: u64, tokens: u64);

    /// Tokens that were charged beyond the count.
    fn debt(&self) -> u64;

    fn set_debt(&mut self, debt: u64);
}

/// One word for each token of the count: its expiry, in rising order. Words have no room for debt.
pub(crate) struct ShortLog<'a> {
    words: &'a mut [u64],
    /// How many of the words have expired.
    free: usize,
    debt: u64,
}

impl<'a> ShortLog<'a> {
    #[inline(always)]
    pub(crate) fn new(words: &'a mut [u64], now: u64) -> Self {
        let free = words.iter().take_while(|&&expiry| expiry <= now).count();
        let debt = 0;
        Self { words, free, debt }
    }

    /// Whether the words hold all of it, each with its top bit clear.
    #[inline(always)]
    pub(crate) fn fits(&self) -> bool {
        self.debt == 0 && self.words.last().is_none_or(|&newest| newest as i64 >= 0)
    }
}

impl Entries for ShortLog<'_> {
    #[inline(always)]
    fn held(&self) -> u64 {
        (self.words.len() - self.free) as u64
    }

    #[inline(always)]
    fn expiry(&self, nth: u64) -> u64 {
        self.words[self.free + nth as usize - 1]
    }

    fn held_after(&self, time: u64) -> u64 {
        let held = self.words[self.free..].iter();
        held.filter(|&&expiry| expiry > time).count() as u64
    }

    #[inline(always)]
    fn push(&mut self, expires: u64, tokens: u64) {
        let expires = self.words.last().map_or(0, |&newest| newest.max(expires));
        for _ in 0..tokens {
            // Each word takes the value of the next.
            self.words
                .iter_mut()
                .rfold(expires, |next, word| core::mem::replace(word, next));
        }
        self.free -= tokens as usize;
    }

    fn remove(&mut self, last: u64, tokens: u64) {
        let older = &mut self.words[..self.free + last as usize];
        older.rotate_right(tokens as usize);
        older[..tokens as usize].fill(0);
        self.free += tokens as usize;
    }

    #[inline(always)]
    fn debt(&self) -> u64 {
        self.debt
    }

    #[inline(always)]
    fn set_debt(&mut self, debt: u64) {
        self.debt = debt;
    }
}

/// One entry for each moment at which calls were admitted.
///
/// The newest entry and the next expiry are kept beside the buffer, so that most decisions only
/// append to it, and a log of one entry has none.
#[derive(Clone, Debug, Default)]
pub(crate) struct LongLog {
    older: VecDeque<Entry>,
    /// It is an entry only while it holds tokens.
    newest: Entry,
    /// The oldest entry's expiry, if there is one.
    next_expiry: u64,
    /// The running total just before the oldest entry.
    expired: u64,
    debt: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    expires: u64,
    /// The tokens logged up to and including this entry, wrapping. Lets a wait be a binary search.
    total: u64,
}

impl LongLog {
    pub(crate) fn len(&self) -> usize {
        self.older.len() + 1
    }

    #[inline(always)]
    fn tokens_through(&self, entry: &Entry) -> u64 {
        entry.total.wrapping_sub(self.expired)
    }

    /// Drops the entries that have expired. Debt takes over their tokens for another `period`.
    #[inline(always)]
    pub(crate) fn expire(&mut self, now: u64, count: u64, period: u64) {
        if self.next_expiry <= now && self.held() > 0 {
            self.expire_some(now, count, period);
        }
    }

    fn expire_some(&mut self, now: u64, count: u64, period: u64) {
        // Whole periods in which debt renews every entry are skipped in one step.
        if self.debt >= count && now - self.next_expiry >= period {
            let periods = (self.debt / count).min((now - self.next_expiry) / period);
            self.debt -= periods * count;
            for entry in self.older.iter_mut().chain([&mut self.newest]) {
                entry.expires = entry.expires.saturating_add(periods * period);
            }
        }
        while self.held() > 0 {
            let oldest = *self.older.front().unwrap_or(&self.newest);
            self.next_expiry = oldest.expires;
            if oldest.expires > now {
                break;
            }
            let paid = self.debt.min(self.tokens_through(&oldest));
            self.older.pop_front();
            self.expired = oldest.total;
            self.debt -= paid;
            self.push(oldest.expires.saturating_add(period), paid);
        }
        if self.older.capacity() > 4 * self.older.len().max(4) {
            self.older.shrink_to(2 * self.older.len());
        }
    }
}

impl Entries for LongLog {
    #[inline(always)]
    fn held(&self) -> u64 {
        self.tokens_through(&self.newest)
    }

    #[inline(always)]
    fn expiry(&self, nth: u64) -> u64 {
        if nth == 1 {
            return self.next_expiry;
        } else if nth == self.held() {
            return self.newest.expires;
        }
        let before = (self.older).partition_point(|entry| self.tokens_through(entry) < nth);
        self.older.get(before).unwrap_or(&self.newest).expires
    }

    fn held_after(&self, time: u64) -> u64 {
        if self.newest.expires <= time {
            return 0;
        }
        let expired = self.older.partition_point(|entry| entry.expires <= time);
        let last = expired.checked_sub(1).map(|last| &self.older[last]);
        self.held() - last.map_or(0, |entry| self.tokens_through(entry))
    }

    #[inline(always)]
    fn push(&mut self, expires: u64, tokens: u64) {
        if tokens == 0 {
            return;
        }
        if self.held() == 0 {
            (self.newest.expires, self.next_expiry) = (expires, expires);
        } else if self.newest.expires < expires {
            self.older.push_back(self.newest);
            self.newest.expires = expires;
        }
        self.newest.total = self.newest.total.wrapping_add(tokens);
    }

    fn remove(&mut self, last: u64, tokens: u64) {
        let kept = last - tokens;
        let untouched = (self.older).partition_point(|entry| self.tokens_through(entry) <= kept);
        let mut later = self.older.split_off(untouched);
        later.push_back(self.newest);
        let nothing = Entry {
            expires: 0,
            total: self.expired,
        };
        self.newest = self.older.pop_back().unwrap_or(nothing);
        for entry in later {
            let through = self.tokens_through(&entry);
            let through = through.min(kept).max(through.saturating_sub(tokens));
            self.push(entry.expires, through - self.held());
        }
    }

    #[inline(always)]
    fn debt(&self) -> u64 {
        self.debt
    }

    #[inline(always)]
    fn set_debt(&mut self, debt: u64) {
        self.debt = debt;
    }
}
