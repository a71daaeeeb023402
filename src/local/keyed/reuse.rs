//! Giving a new key the place of a full bucket.
//!
//! The call is decided first, on a bucket that is in no slot. The result holds if that bucket then
//! finds a place.

use super::contents::Buckets;
use super::route::Keys;
use crate::clock::Timeline;
use crate::local::account::Account;
use crate::local::driver::{Operation, Timed};
use crate::model::decision::Span;
use crate::model::hint::apart;
use crate::model::meter::Meter;
use crate::model::packed::{Effect, are_past, run_on_one, run_on_words};
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};
use crate::raw::array::Tries;
use crate::raw::slot::{Held, Rest, Slot, Word};
use crate::table::{Key, Lookup, Reused, Vacancy};

/// A bucket has to have been full for this many nanoseconds, which is more than another thread can
/// read its clock early. No later call then has a time at which the bucket was not full.
const MARGIN: u64 = Span::BRIEF_NANOS;

impl<K: Key> Keys<K> {
    /// Applies `operation` to a full bucket under `plan`, for a key that was absent. If there is no
    /// entry to reuse, or nothing to keep in one, it gives the operation back.
    ///
    /// A token bucket's first try is in line, so that the caller pays only for what it reads of the result.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn run_reusing<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        vacancy: Vacancy<'_, K, Buckets>,
        mut operation: O,
    ) -> Result<Timed<O>, O> {
        let rule = match plan {
            None => &*vacancy.array.rule,
            Some(plan) => match rule_in_chunk(vacancy.reload(), plan) {
                Some(rule) => rule,
                None => return Err(operation),
            },
        };
        let Some((meter, bucket)) = rule.only().and_then(|it| Some((it, it.smooth()?))) else {
            let (vacancy, operation) = (apart(vacancy).reload(), operation.copied());
            let (output, now) = self.run_reusing_words(key, vacancy, rule, operation)?;
            return Ok((O::reload(output), now));
        };
        let (mut word, mono) = (0, self.time().now_uncached());
        let now = self.time().moment(mono, false);
        match run_on_one(rule, meter, bucket, &mut word, now, &mut operation) {
            Effect::Wrote(output)
                if self.place(key, vacancy, Tries::Oldest, rule, mono, &[word])
                    || self.place_anywhere(key, apart(vacancy).reload(), rule, mono, &[word]) =>
            {
                Ok((output, mono))
            }
            _ => Err(apart(operation)),
        }
    }

    #[inline(never)]
    fn run_reusing_words<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        vacancy: Vacancy<'_, K, Buckets>,
        rule: &Rule,
        mut operation: O,
    ) -> Result<Timed<O>, O> {
        let Some(width) = rule.width() else {
            return Err(operation);
        };
        let (mut words, mono) = ([0; MAX_WIDTH], self.time().now_uncached());
        let now = self.time().moment(mono, rule.is_aligned);
        match run_on_words(rule, &[0; MAX_WIDTH], &mut words, now, &mut operation) {
            Effect::Wrote(output)
                if self.place_anywhere(key, vacancy, rule, mono, &words[..width]) =>
            {
                Ok((output, mono))
            }
            _ => Err(operation),
        }
    }

    #[inline(never)]
    fn place_anywhere<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        vacancy: Vacancy<'_, K, Buckets>,
        rule: &Rule,
        now: u64,
        words: &[u64],
    ) -> bool {
        self.place(key, vacancy, Tries::All, rule, now, words)
    }

    /// Stores a key and its bucket's `words` in place of a bucket under the same `rule` that is past.
    #[inline(always)]
    fn place<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        vacancy: Vacancy<'_, K, Buckets>,
        tries: Tries,
        rule: &Rule,
        now: u64,
        words: &[u64],
    ) -> bool {
        let (Some(then), [first, rest @ ..]) = (now.checked_sub(MARGIN), words) else {
            return false;
        };
        let reused = self.table.reuse(
            key,
            vacancy,
            tries,
            now,
            #[inline(always)]
            |entry| match std::ptr::eq(&**entry.rule(), rule) {
                true => hold_if_past(entry.slot(), rule, self.time(), then),
                false => None,
            },
        );
        let Some(Reused { entry, mut held }) = reused else {
            return false;
        };
        entry.slot().rest.write(rest);
        held.word = Word::packed(*first);
        true
    }
}

/// What `plan` compiles to, if an entry of the key's chunk is under it. An entry keeps its rule, so
/// only such a one can be reused.
#[inline(never)]
fn rule_in_chunk<'a, K: Key>(vacancy: Vacancy<'a, K, Buckets>, plan: &Quota) -> Option<&'a Rule> {
    let mut rules = vacancy
        .entries()
        .filter_map(|entry| Some(&**entry.own_rule()?));
    rules.find(|rule| rule.scope == Scope::Call && rule.is_for(plan))
}

/// Holds a slot whose bucket [is past](Meter::is_past) at the time `then`.
#[inline(always)]
fn hold_if_past<'a>(
    slot: Slot<'a, Account>,
    rule: &Rule,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    let seen = slot.cell.load();
    let first = seen.packed()?;
    if let Some(bucket) = rule.only().and_then(Meter::smooth) {
        return bucket.is_past(first, then).then(|| slot.cell.hold(seen))?;
    }
    let (width, mut words) = (rule.width()?, [first; MAX_WIDTH]);
    slot.rest.read(&mut words[1..width]);
    let is_past = are_past(
        rule,
        &mut words[..width],
        time.moment(then, rule.is_aligned),
    );
    let held = is_past.then(|| slot.cell.hold(seen))??;
    slot.rest.equal(&words[1..width]).then_some(held)
}
