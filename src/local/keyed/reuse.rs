//! A new key's first take, in the place of a key whose bucket is full.

use super::contents::Buckets;
use super::route::Keys;
use crate::clock::Timeline;
use crate::local::access::suits;
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Operation, Timed};
use crate::model::hint::less_likely;
use crate::model::meter::Meter;
use crate::model::packed::are_past;
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};
use crate::raw::epoch::Guard;
use crate::raw::slot::{Held, Rest, Slot, Word};
use crate::table::{Entry, Key, Lookup, Vacancy};

/// A bucket has to have been full for this many nanoseconds, which is more than another thread can
/// read its clock early. No later call then has a time at which the bucket was not full.
const MARGIN: u64 = 4_096;

impl<K: Key> Keys<K> {
    /// Applies `operation` to a key that was absent. `None` if it has to be added under the lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn reuse<'a, Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        (key, plan): (&Q, Option<&Quota>),
        vacancy: Vacancy<'a, K, Buckets>,
        guard: &Guard,
        operation: &mut O,
    ) -> Option<Timed<O>> {
        let time = (operation.writes() && vacancy.array.shape().reuses).then_some(self.time())?;
        vacancy.prefetch();
        let now = time.now_uncached();
        let then = now.checked_sub(MARGIN)?;
        let output = self.table.reuse(
            key,
            (vacancy, now, guard),
            #[inline(always)]
            |entry: Entry<'a, K, Buckets>| {
                // The entry keeps its rule, so that has to be the one that a new key would get.
                let is_right = match (entry.own_rule(), plan) {
                    (None, None) => true,
                    (Some(own), Some(_)) => own.scope == Scope::Call && suits::<O>(own, plan),
                    _ => false,
                };
                is_right.then(|| hold_if_past(entry.slot(), entry.rule(), time, then))?
            },
            #[inline(always)]
            |entry, word: &mut Word<Account>| {
                let (rule, rest) = (entry.rule(), entry.slot().rest);
                let wakeups = &mut Wakeups::default();
                let (output, changed) =
                    driver::run_at((word, rest), rule, (time, now), operation, wakeups);
                if !changed {
                    // The old key's last word must not stay.
                    less_likely();
                    *word = Account::full_word(rule, time.moment(now, rule.is_aligned), rest);
                }
                output
            },
        )?;
        Some((output, now))
    }
}

/// Holds the slot if its bucket [is past](Meter::is_past) at the time `then`.
#[inline(always)]
fn hold_if_past<'a>(
    slot: Slot<'a, Account>,
    rule: &Rule,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    let seen = slot.cell.load();
    let word = seen.packed()?;
    match rule.only().and_then(Meter::smooth) {
        Some(bucket) => bucket.is_past(word, then).then(|| slot.cell.hold(seen))?,
        None => hold_words_if_past(slot, rule, time, then),
    }
}

#[inline(never)]
fn hold_words_if_past<'a>(
    slot: Slot<'a, Account>,
    rule: &Rule,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    let (seen, width, mut words) = (slot.cell.load(), rule.width()?, [0; MAX_WIDTH]);
    words[0] = seen.packed()?;
    slot.rest.read(&mut words[1..width]);
    let is_past = are_past(
        rule,
        &mut words[..width],
        time.moment(then, rule.is_aligned),
    );
    let held = is_past.then(|| slot.cell.hold(seen))??;
    slot.rest.equal(&words[1..width]).then_some(held)
}
