//! The sliding window log, which remembers when each token that it granted comes free.
//!
//! The entries never hold more than the count. What a charge adds beyond it is debt, which takes
//! over each entry's tokens for another period as they expire.

use smallvec::SmallVec;

use super::balance::{Balance, Dates, Grant, TOKEN, Usage, whole};
use super::entries::{Entries, LongLog, ShortLog};
use crate::model::decision::Span;

/// [`Balance::lower_to`] rounds expiries up to this many steps a period, so that a log which
/// stands for many others stays short.
const COARSE_STEPS: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Log {
    pub(crate) count: u64,
    pub(crate) period: u64,
}

/// A log at one moment.
pub(crate) struct OpenLog<'a, E> {
    log: Log,
    entries: &'a mut E,
    now: u64,
}

impl Log {
    /// The `entries` have been brought up to `now`.
    #[inline(always)]
    pub(crate) fn open<E: Entries>(self, entries: &mut E, now: u64) -> OpenLog<'_, E> {
        let log = self;
        OpenLog { log, entries, now }
    }

    /// Takes a short log's share off the front of `words`, and shows it to `visit`. Says whether the
    /// words hold its changes.
    #[inline(always)]
    pub(crate) fn visit_words(
        self,
        words: &mut &mut [u64],
        now: u64,
        visit: impl FnOnce(&mut dyn Balance) -> bool,
    ) -> bool {
        let Some(words) = words.split_off_mut(..self.count as usize) else {
            return false;
        };
        let mut entries = ShortLog::new(words, now);
        visit(&mut self.open(&mut entries, now));
        entries.fits()
    }

    /// Writes a log into a short one's `words`, and says whether they hold it.
    pub(crate) fn pack(long: &LongLog, now: u64, words: &mut [u64]) -> bool {
        // The long log has forgotten when its free tokens came free, but it was no later than this.
        words.fill(now);
        let mut short = ShortLog::new(words, now);
        copy(long, &mut short);
        short.fits()
    }

    pub(crate) fn unpack(words: &mut [u64]) -> LongLog {
        let mut long = LongLog::default();
        copy(&ShortLog::new(words, 0), &mut long);
        long
    }
}

/// Adds one log's entries and debt to another, which has none that are later.
fn copy(from: &impl Entries, to: &mut impl Entries) {
    list(from).for_each(|(expires, tokens)| to.push(expires, tokens));
    to.set_debt(from.debt());
}

/// Each entry's expiry and tokens, oldest first.
fn list(entries: &impl Entries) -> impl Iterator<Item = (u64, u64)> {
    let mut left = entries.held();
    core::iter::from_fn(move || {
        let expires = (left > 0).then(|| entries.expiry(entries.held() - left + 1))?;
        let tokens = left - entries.held_after(expires);
        left -= tokens;
        Some((expires, tokens))
    })
}

impl<E: Entries> OpenLog<'_, E> {
    /// The expiry and tokens of each entry in `usage` that this log would still hold.
    fn unexpired<'a>(&self, usage: &'a Usage) -> impl Iterator<Item = (u64, u64)> + use<'a, E> {
        let (now, period) = (self.now, self.log.period);
        let entries = match &usage.dates {
            Dates::Entries(entries) => &entries[..],
            _ => &[],
        };
        let entries = entries.iter().filter(move |&&(age, _)| age < period);
        entries.map(move |&(age, tokens)| (now.saturating_add(period - age), tokens))
    }

    /// Pays as much of the debt as `tokens` cover, and gives the rest.
    fn pay_debt(&mut self, tokens: u64) -> u64 {
        let paid = tokens.min(self.entries.debt());
        self.entries.set_debt(self.entries.debt() - paid);
        tokens - paid
    }
}

impl<E: Entries> Balance for OpenLog<'_, E> {
    #[inline(always)]
    fn burst(&self) -> u64 {
        self.log.count
    }

    #[inline(always)]
    fn tokens(&self) -> i64 {
        (self.log.count - self.entries.held()) as i64 - self.entries.debt() as i64
    }

    #[inline(always)]
    fn has(&self, tokens: u64) -> bool {
        let (count, needed) = (self.log.count, tokens.saturating_add(self.entries.debt()));
        tokens == 0 || needed <= count && self.entries.free_at(count, needed) <= self.now
    }

    #[inline(always)]
    fn wait(&self, tokens: u64) -> Span {
        let Log { count, period } = self.log;
        // Tokens come free in their order, round after round.
        let (rounds, nth) = match tokens + self.entries.debt() {
            0 => return Span::ZERO,
            needed if needed <= count => (0, needed),
            needed => ((needed - 1) / count, (needed - 1) % count + 1),
        };
        let first = self.entries.free_at(count, nth).saturating_sub(self.now);
        Span::from_nanos(u128::from(rounds) * u128::from(period) + u128::from(first))
    }

    #[inline(always)]
    fn debit(&mut self, tokens: u64) {
        let logged = match self.has(tokens) {
            true => tokens,
            false => tokens.min(self.log.count - self.entries.held()),
        };
        (self.entries).push(self.now.saturating_add(self.log.period), logged);
        self.entries.set_debt(self.entries.debt() + tokens - logged);
    }

    fn credit(&mut self, tokens: u64) {
        let (tokens, held) = (self.pay_debt(tokens), self.entries.held());
        self.entries.remove(held, tokens.min(held));
    }

    fn give_back(&mut self, grant: Grant, tokens: u64) {
        let (expires, held) = (
            grant.date.saturating_add(self.log.period),
            self.entries.held(),
        );
        let through = |time| held - self.entries.held_after(time);
        // The grant's tokens are among those after the first `before`, up to `last`.
        let (before, last) = match through(expires - 1) {
            _ if expires <= self.now => return,

            before if before == held => return,
            // A grant with a stale date, or from before a change of quota, is in a later entry.
            before => (before, through(self.entries.expiry(before + 1))),
        };
        let freed = tokens.min(last - before);
        self.entries.remove(last, freed);
        // Debt moves into the room that was freed.
        let owed = freed - self.pay_debt(freed);
        self.debit(owed);
    }

    fn fill(&mut self) {
        self.credit(u64::MAX);
    }

    #[inline(always)]
    fn spent(&self) -> u128 {
        u128::from(self.entries.held() + self.entries.debt()) * TOKEN
    }

    fn spend_up_to(&mut self, spent: u128) {
        self.debit(whole(spent).saturating_sub(whole(self.spent())));
    }

    fn usage(&self) -> Usage {
        let age = |expires: u64| self.log.period.saturating_sub(expires - self.now);
        let entries = list(self.entries).map(|(expires, tokens)| (age(expires), tokens));
        Usage {
            spent: self.spent(),
            burst: self.burst(),
            dates: Dates::Entries(entries.collect()),
        }
    }

    /// Another log's calls keep their dates, and count for as long as this period says.
    fn adopt(&mut self, usage: &Usage) {
        if !matches!(usage.dates, Dates::Entries(_)) {
            return self.spend_up_to(usage.carried(self.burst()));
        }
        let total: u64 = self.unexpired(usage).map(|(_, tokens)| tokens).sum();
        // The oldest tokens, beyond this count, are not carried.
        let mut excess = total.saturating_sub(self.log.count);
        for (expires, tokens) in self.unexpired(usage) {
            self.entries.push(expires, tokens.saturating_sub(excess));
            excess = excess.saturating_sub(tokens);
        }
        self.debit(whole(usage.debt()));
    }

    fn lower_to(&mut self, usage: &Usage) {
        // A floor is lowered to many logs in a row, and is as poor as most of them already.
        let mut later = self.unexpired(usage).map(|(_, tokens)| tokens).sum::<u64>();
        let is_as_poor = self.unexpired(usage).all(|(expires, tokens)| {
            let from_then = later;
            later -= tokens;
            self.entries.held_after(expires - 1) >= from_then
        });
        if is_as_poor && whole(usage.debt()) <= self.entries.debt() {
            return;
        }
        let (step, end) = (
            self.log.period.div_ceil(COARSE_STEPS),
            self.now.saturating_add(self.log.period),
        );
        let held_after = |time: u64| {
            let later = self.unexpired(usage).filter(|&(expires, _)| expires > time);
            let theirs: u64 = later.map(|(_, tokens)| tokens).sum();
            theirs.max(self.entries.held_after(time))
        };
        let mut steps = SmallVec::<[(u64, u64); COARSE_STEPS as usize + 1]>::new();
        let (mut time, mut held) = (self.now, held_after(self.now));
        while held > 0 {
            time = (time - time % step).saturating_add(step).min(end);
            let later = if time < end { held_after(time) } else { 0 };
            steps.push((time, held - later));
            held = later;
        }
        let debt = self.entries.debt().max(whole(usage.debt()));
        self.fill();
        for (expires, tokens) in steps {
            self.entries.push(expires, tokens);
        }
        self.debit(debt);
    }
}
