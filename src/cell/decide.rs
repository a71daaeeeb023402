//! Short paths for a decision. Whatever they leave undecided, [`Cell::update`] decides.

use std::ops::Deref;

use super::word::{Word, is_packed, prefetch_spill};
use super::{Cell, Tenure, moment};
use crate::algorithm::{OneWord, Outcome, Rule};
use crate::clock::Timeline;
use crate::model::decision::{Decision, in_registers};
use crate::sync::{Acquire, lost_race};

/// Why an attempt at a decision gave none.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// Another thread wrote first. This was the time.
    Lost(u64),
    /// The answer is a denial, but the time may have been stale.
    Doubted,
    /// There was no attempt, or the state is not in the word or would not fit it.
    Unpacked,
}

/// A word, and what it takes to decide on it. `A` leads to its algorithm.
pub(crate) struct Reading<A> {
    pub(crate) word: u64,
    pub(crate) algorithm: A,
    pub(crate) aligned: bool,
}

impl<const EXTRA: usize> Cell<EXTRA> {
    /// One try at a decision, which it gives with its time. The clock is read only if the word is
    /// packed. `doubts` is told whether a denied cost is due soon, and can ask for a second look.
    /// `on_grant` is given the word after a grant, and the time on that word's own clock.
    #[inline(always)]
    pub(crate) fn attempt_with(
        &self,
        reading: Reading<impl Deref<Target: OneWord>>,
        (time, read_clock): (&Timeline, impl FnOnce() -> u64),
        cost: u64,
        doubts: impl FnOnce(bool) -> bool,
        on_grant: impl FnOnce(u64, u64),
    ) -> Result<(Decision, u64), Miss> {
        if !is_packed(reading.word) {
            return Err(Miss::Unpacked);
        }
        let mono = read_clock();
        let now = if reading.aligned {
            time.wall(mono)
        } else {
            mono
        };
        match reading.algorithm.decide(reading.word, now, cost) {
            Some(Outcome::Granted { granted, word }) => {
                if cost == 0 || self.replace(reading.word, word) {
                    on_grant(word, now);
                    return Ok((Ok(granted), mono));
                }
                Err(Miss::Lost(mono))
            }
            Some(Outcome::Denied { soon, .. }) if doubts(soon) => Err(Miss::Doubted),
            Some(Outcome::Denied { denied, .. }) => Ok((Err(denied), mono)),
            None => Err(Miss::Unpacked),
        }
    }

    /// The usual first try. The clock is read after the word, so the word is not newer than it.
    #[inline(always)]
    pub(crate) fn attempt(
        &self,
        reading: Reading<impl Deref<Target: OneWord>>,
        time: &Timeline,
        cost: u64,
    ) -> Result<(Decision, u64), Miss> {
        let doubts = |soon| time.doubts(soon);
        self.attempt_with(reading, (time, || time.now()), cost, doubts, |_, _| ())
    }

    /// The compare-and-swap loop after a `miss`, for as long as the state stays in the word.
    #[inline(never)]
    pub(crate) fn retry<A: Deref<Target: OneWord>>(
        &self,
        read: impl Fn() -> Reading<A>,
        time: &Timeline,
        cost: u64,
        mut miss: Miss,
    ) -> Option<(Decision, u64)> {
        loop {
            // An old time is good enough to grant, since it can only understate the balance.
            let old_time = match miss {
                Miss::Unpacked => return None,
                Miss::Doubted => None,
                Miss::Lost(then) if lost_race(then) => Some(time.now()),
                Miss::Lost(then) => Some(then),
            };
            let clock = (time, || old_time.unwrap_or_else(|| time.now_exact()));
            match self.attempt_with(read(), clock, cost, |_| old_time.is_some(), |_, _| ()) {
                Ok(decided) => return Some(decided),
                Err(next) => miss = next,
            }
        }
    }

    /// The usual end of [`Cell::update`] for a decision on a spill: one with no queue, which cannot
    /// go back into the word. Gives the decision with its time, or changes nothing.
    #[inline(always)]
    pub(crate) fn take_spilled(&self, time: &Timeline, cost: u64) -> Option<(Decision, u64)> {
        let word = self.settled().filter(|&word| !is_packed(word))?;
        prefetch_spill(word);
        let mono = time.now_uncached();
        let mut held = self.hold_if(word)?;
        let spill = held.spill()?;
        let stays = !spill.rule.has_words(1 + EXTRA) || spill.tenure != Tenure::Counted;
        if !stays || spill.books.has_queue() {
            return None;
        }
        let now = spill.advance(time, mono);
        let decision = spill.rule.take(&mut spill.books.states, now, cost);
        Some((in_registers(decision), mono))
    }

    /// A decision on two limits that are packed side by side, with its time.
    ///
    /// The two words are not read at one instant, but each is a state that its limit had during
    /// this call, which is enough to deny. A grant holds the cell, and sees that both still stand.
    #[inline(always)]
    pub(crate) fn take_pair(
        &self,
        rule: &Rule,
        time: &Timeline,
        cost: u64,
    ) -> Option<(Decision, u64)> {
        let first = self.settled().filter(|&word| is_packed(word))?;
        // Pairs with the store in `put`.
        let second = self.extra.first()?.load(Acquire);
        let now = moment(time, time.now(), rule.aligned);
        match rule.decide_pair([first, second], now, cost)? {
            Outcome::Granted { granted, .. } if cost == 0 => Some((Ok(granted), now.mono)),
            Outcome::Granted { granted, word } => {
                let mut held = self.hold_if(first)?;
                if held.word.1 != [second; EXTRA] {
                    return None;
                }
                held.word = Word::packed(word[0]);
                held.word.1 = [word[1]; EXTRA];
                Some((Ok(granted), now.mono))
            }
            Outcome::Denied { soon, .. } if time.doubts(soon) => None,
            Outcome::Denied { denied, .. } => Some((Err(denied), now.mono)),
        }
    }
}
