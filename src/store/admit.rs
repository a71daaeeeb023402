//! Keys that have no slot: they get one under their shard's lock, or share an overflow bucket.
//!
//! Forgetting a key that is not full would hand it a fresh burst, so at the cap it is newcomers
//! who do without. Their overflow bucket holds no more than any of them would alone: it is never
//! credited, and a key that later gets a slot starts from a copy of it.

use super::Intent;
use super::key::{Key, Probe};
use super::keyed::{Store, Writer};
use super::rebuild::Purpose;
use crate::account::{Account, Books, Manner};
use crate::algorithm::{Algorithm, Now, OneWord, Outcome, with_one_word};
use crate::cell::{Cell, Visit, Word, moment};
use crate::model::decision::{Decision, Granted};
use crate::sync::{AtomicUsize, LOOM, Relaxed};
use crate::table::{self, shard_of};

const OVERFLOW_PER_SHARD: usize = if LOOM { 1 } else { 64 };

/// Replaced arrays are freed in lots of this size, since each lot interrupts the other cores.
const GARBAGE_BYTES: usize = 256 << 10;

pub(super) const STAYS_PUT: &str = "a cell moves only under its shard's lock, which is held";

fn overflow_index(hash: u64) -> usize {
    (hash >> 27) as usize % OVERFLOW_PER_SHARD
}

/// One of the `max_keys` places. It is given back on drop, unless a key has moved in.
pub(super) struct Seat<'a>(&'a AtomicUsize);

impl Seat<'_> {
    pub(super) fn occupy(self) {
        std::mem::forget(self);
    }

    #[inline(always)]
    fn fill<S, const EXTRA: usize>(
        self,
        writer: &mut Writer<'_, S, EXTRA>,
        hash: u64,
        key: S,
        word: Word<EXTRA>,
        now: Now,
    ) {
        writer.insert(hash, key, Cell::new(word));
        writer.state().ghosts.note_arrival(hash, now.mono);
        self.occupy();
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    #[inline]
    pub(super) fn seat(&self) -> Option<Seat<'_>> {
        let claim = |len| (len < self.max_keys).then_some(len + 1);
        let claimed = self.len.fetch_update(Relaxed, Relaxed, claim);
        claimed.ok().map(|_| Seat(&self.len))
    }

    /// Decides for a key that was not found.
    #[cold]
    #[inline(never)]
    pub(super) fn decide_new(
        &self,
        hash: u64,
        key: impl Probe<S>,
        cost: u64,
        manner: Manner,
    ) -> Decision {
        match self
            .one_word
            .then(|| self.grant_new(hash, &key, cost))
            .flatten()
        {
            Some((granted, now)) => {
                self.sweep_if_due(now);
                Ok(granted)
            }
            None => self.decide_locked(hash, key, cost, manner),
        }
    }

    /// The usual end of [`Store::update_locked`], a grant from a full bucket, without leaving the word.
    #[inline(always)]
    fn grant_new(&self, hash: u64, key: &impl Probe<S>, cost: u64) -> Option<(Granted, u64)> {
        let guard = table::pin();
        let mut writer = self.table.lock(shard_of(hash), &guard);
        let (array, rule) = (writer.array(), &writer.array().meta);
        let meter = rule.one_word.as_ref()?;
        let usual = cost > 0 && !writer.is_full() && writer.state().overflow.is_empty();
        if !usual || array.find(hash, |stored| key.matches(stored)).is_some() {
            return None;
        }
        let now = self.creation_time(&mut writer);
        let time = rule.time_of(0, now);
        let outcome = with_one_word!(
            meter,
            |a| a.decide(a.pack(&a.full(time), time)?, time, cost),
            None
        );
        let Outcome::Granted { granted, word } = outcome? else {
            return None;
        };
        let (stored, word) = (key.to_stored(), Word::packed(word));
        self.seat()?.fill(&mut writer, hash, stored, word, now);
        Some((granted, now.mono))
    }

    /// Applies `op` for a key that was not found, or whose cell had moved.
    #[inline]
    pub(super) fn update_locked<R>(
        &self,
        hash: u64,
        key: &impl Probe<S>,
        intent: Intent,
        mut op: impl FnMut(&mut Account<'_>) -> R,
    ) -> R {
        if intent == Intent::Change && self.len() >= self.max_keys {
            self.make_room();
        }
        let mut op = |account: &mut Account<'_>| (op(account), account.now.mono);
        let (mut visit, mut rebuilt) = (Visit::new(&self.time), false);
        let guard = table::pin();
        let mut writer = self.table.lock(shard_of(hash), &guard);
        let array = writer.array();
        let rule = &array.meta;

        let own = array.find(hash, |stored| key.matches(stored));
        let (result, now) = if let Some(cell) = own.filter(|_| intent != Intent::Overflow) {
            cell.update(Some(rule), &mut visit, &mut op)
                .expect(STAYS_PUT)
        } else if intent == Intent::Look {
            let (mut books, now) = self.first_books(&mut writer, hash, &mut visit);
            visit.run(rule, &mut books, now, &mut op).0
        } else if let Some(seat) = (intent == Intent::Change).then(|| self.seat()).flatten() {
            // All of the user's code runs first, so that a panic in it loses no debit.
            let stored = key.to_stored();
            rebuilt = self.ensure_room(&mut writer);
            let (mut books, now) = self.first_books(&mut writer, hash, &mut visit);
            let (result, changed) = visit.run(rule, &mut books, now, &mut op);
            let needed = !writer.state().overflow.is_empty() || !books.is_idle(rule, now);
            if changed && needed {
                seat.fill(&mut writer, hash, stored, Word::new(rule, books, now), now);
            }
            result
        } else {
            if writer.state().overflow.is_empty() {
                let now = self.creation_time(&mut writer);
                let full = |_| Cell::new(Word::new(rule, Books::new(rule.full(now)), now));
                writer.state().overflow = (0..OVERFLOW_PER_SHARD).map(full).collect();
                self.sweeper.overflowing.fetch_add(1, Relaxed);
            }
            let shard = writer.state();
            shard.overflow_calls += u64::from(intent == Intent::Change);
            visit.shared = true;
            let cell = &shard.overflow[overflow_index(hash)];
            cell.update(Some(rule), &mut visit, &mut op)
                .expect(STAYS_PUT)
        };
        drop(writer);
        drop(guard);
        if rebuilt {
            self.table.collect(GARBAGE_BYTES);
        }
        self.sweep_if_due(now);
        result
    }

    /// Rebuilds the shard if it is full, and says whether it did.
    pub(super) fn ensure_room(&self, writer: &mut Writer<'_, S, EXTRA>) -> bool {
        let full = writer.is_full();
        if full {
            self.rebuild(writer, Purpose::Grow);
        }
        full
    }

    /// The books with which a key starts: full, or a copy of its overflow bucket.
    #[inline]
    pub(super) fn first_books(
        &self,
        writer: &mut Writer<'_, S, EXTRA>,
        hash: u64,
        visit: &mut Visit<'_>,
    ) -> (Books, Now) {
        let rule = &writer.array().meta;
        let Some(cell) = writer.state().overflow.get(overflow_index(hash)) else {
            let now = self.creation_time(writer);
            return (Books::new(rule.full(now)), now);
        };
        let mut fork =
            |account: &mut Account<'_>| (Books::new(account.books.states.clone()), account.now);
        cell.update(Some(rule), visit, &mut fork).expect(STAYS_PUT)
    }

    /// Read under the lock, and never before the last eviction. A thread that stalled with an older
    /// time would otherwise revive an evicted key with a backdated full bucket.
    #[inline]
    fn creation_time(&self, writer: &mut Writer<'_, S, EXTRA>) -> Now {
        let mono = self.time.now_uncached().max(writer.state().evicted_at);
        moment(&self.time, mono, writer.array().meta.aligned)
    }
}
