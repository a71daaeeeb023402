//! Where a log keeps its entries: a short one in a slot's words, and a long one on the heap.

use alloc::collections::VecDeque;

/// The entries that have not expired, oldest first. Each has an expiry and some tokens.
pub(crate) trait Entries {
    /// The tokens in them.
    fn held(&self) -> u64;

    /// The expiry of the `nth` oldest token, counting from 1 to [`Entries::held`].
    fn expiry(&self, nth: u64) -> u64;

    /// When `tokens` (1 to `count`) will be free. If they already are, it is now or earlier.
    #[inline(always)]
    fn free_at(&self, count: u64, tokens: u64) -> u64 {
        match tokens.saturating_sub(count - self.held()) {
            0 => 0,
            missing => self.expiry(missing),
        }
    }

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
///
/// No word is ever earlier than the time at which its token came free. Otherwise a caller that stalled
/// could find the words as it had read them, and date its grant before others that have since expired.
pub(crate) struct ShortLog<'a> {
    words: &'a mut [u64],
    now: u64,
    debt: u64,
}

impl<'a> ShortLog<'a> {
    #[inline(always)]
    pub(crate) fn new(words: &'a mut [u64], now: u64) -> Self {
        let debt = 0;
        Self { words, now, debt }
    }

    /// How many of the words have expired.
    #[inline(always)]
    fn free(&self) -> usize {
        self.words
            .iter()
            .take_while(|&&expiry| expiry <= self.now)
            .count()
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
        (self.words.len() - self.free()) as u64
    }

    #[inline(always)]
    fn expiry(&self, nth: u64) -> u64 {
        self.words[self.free() + nth as usize - 1]
    }

    #[inline(always)]
    fn free_at(&self, _: u64, tokens: u64) -> u64 {
        self.words[tokens as usize - 1]
    }

    fn held_after(&self, time: u64) -> u64 {
        let held = self.words[self.free()..].iter();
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
    }

    /// They expire now.
    fn remove(&mut self, last: u64, tokens: u64) {
        let free = self.free();
        let older = &mut self.words[free..free + last as usize];
        older.rotate_right(tokens as usize);
        older[..tokens as usize].fill(self.now);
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
/// The oldest and the newest entry are kept beside the buffer, so that most decisions only append
/// to it, and a log of up to two entries has none.
#[derive(Clone, Debug, Default)]
pub(crate) struct LongLog {
    /// While there is one entry, only its expiry is kept up to date here.
    oldest: Entry,
    middle: VecDeque<Entry>,
    /// It is an entry only while it holds tokens.
    newest: Entry,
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
        self.middle.len() + 2
    }

    #[inline(always)]
    fn has_one_entry(&self) -> bool {
        self.oldest.expires == self.newest.expires
    }

    #[inline(always)]
    fn oldest(&self) -> Entry {
        if self.has_one_entry() {
            self.newest
        } else {
            self.oldest
        }
    }

    #[inline(always)]
    fn tokens_through(&self, entry: &Entry) -> u64 {
        entry.total.wrapping_sub(self.expired)
    }

    /// Drops the entries that have expired. Debt takes over their tokens for another `period`.
    #[inline(always)]
    pub(crate) fn expire(&mut self, now: u64, count: u64, period: u64) {
        if self.oldest.expires <= now && self.held() > 0 {
            self.expire_some(now, count, period);
        }
    }

    fn expire_some(&mut self, now: u64, count: u64, period: u64) {
        // Whole periods in which debt renews every entry are skipped in one step.
        if self.debt >= count && now - self.oldest.expires >= period {
            let periods = (self.debt / count).min((now - self.oldest.expires) / period);
            self.debt -= periods * count;
            for entry in (self.middle.iter_mut()).chain([&mut self.oldest, &mut self.newest]) {
                entry.expires = entry.expires.saturating_add(periods * period);
            }
        }
        while self.held() > 0 && self.oldest.expires <= now {
            let oldest = self.oldest();
            let paid = self.debt.min(self.tokens_through(&oldest));
            self.oldest = self.middle.pop_front().unwrap_or(self.newest);
            self.expired = oldest.total;
            self.debt -= paid;
            self.push(oldest.expires.saturating_add(period), paid);
        }
        if self.middle.capacity() > 4 * self.middle.len().max(4) {
            self.middle.shrink_to(2 * self.middle.len());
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
        if nth == 1 || nth <= self.tokens_through(&self.oldest()) {
            return self.oldest.expires;
        } else if nth == self.held() {
            return self.newest.expires;
        }
        let before = (self.middle).partition_point(|entry| self.tokens_through(entry) < nth);
        self.middle.get(before).unwrap_or(&self.newest).expires
    }

    fn held_after(&self, time: u64) -> u64 {
        if self.newest.expires <= time {
            return 0;
        } else if self.oldest.expires > time {
            return self.held();
        }
        let expired = self.middle.partition_point(|entry| entry.expires <= time);
        let last = expired.checked_sub(1).map(|last| &self.middle[last]);
        self.held() - self.tokens_through(last.unwrap_or(&self.oldest))
    }

    #[inline(always)]
    fn push(&mut self, expires: u64, tokens: u64) {
        if tokens == 0 {
            return;
        }
        if self.held() == 0 {
            (self.oldest.expires, self.newest.expires) = (expires, expires);
        } else if self.newest.expires < expires {
            match self.has_one_entry() {
                true => self.oldest = self.newest,
                false => self.middle.push_back(self.newest),
            }
            self.newest.expires = expires;
        }
        self.newest.total = self.newest.total.wrapping_add(tokens);
    }

    fn remove(&mut self, last: u64, tokens: u64) {
        let kept = last - tokens;
        let (oldest, newest) = (self.oldest(), self.newest);
        let untouched = (self.middle).partition_point(|entry| self.tokens_through(entry) <= kept);
        let mut later = self.middle.split_off(untouched);
        later.push_back(newest);
        self.newest = self.middle.pop_back().unwrap_or(oldest);
        if self.tokens_through(&oldest) > kept {
            later.push_front(oldest);
            self.newest.total = self.expired;
        }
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
