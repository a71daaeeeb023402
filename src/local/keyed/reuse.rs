//! Giving a new key the place of a full bucket.

use super::contents::Buckets;
use super::route::Keys;
use crate::clock::Timeline;
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Operation, Timed};
use crate::local::operations::Reset;
use crate::model::hint::less_likely;
use crate::model::packed::are_past;
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};
use crate::raw::array::Reused;
use crate::raw::epoch::Reader;
use crate::raw::slot::{Held, Rest, Seen, Slot, SlotMut, Word};
use crate::table::{Entry, Key, Lookup, Vacancy};

/// A bucket has to have been full for this many nanoseconds, which is more than another thread can
/// read its clock early. No later call then has a time at which the bucket was not full.
const MARGIN: u64 = 4_096;

impl<K: Key> Keys<K> {
    /// Gives a key that was absent a full bucket under `plan`, and applies `operation` to that. If
    /// there is no entry to reuse, it gives the operation back.
    #[inline(never)]
    pub(super) fn run_reusing<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        vacancy: Vacancy<'_, K, Buckets>,
        mut operation: O,
        reader: Reader<'_>,
    ) -> Result<Timed<O>, O> {
        vacancy.prefetch();
        let time = self.time();
        let now = time.now_uncached();
        let Some(then) = now.checked_sub(MARGIN).filter(|_| operation.writes()) else {
            return Err(operation);
        };
        let reused = self.table.reuse(
            key,
            vacancy,
            now,
            reader,
            #[inline(always)]
            |entry| hold_if_past(entry, plan, time, then),
        );
        let Some(Reused { entry, mut held }) = reused else {
            return Err(operation);
        };
        let (rest, rule) = (entry.slot().rest, entry.rule());
        // A full bucket has no waiters to wake.
        let wakeups = &mut Wakeups::default();
        held.word = Word::packed(0);
        rest.write(&[0; MAX_WIDTH]);
        let slot = SlotMut::new(&mut held.word, rest);
        let (output, changed) = driver::run_at(slot, rule, time, now, &mut operation, wakeups);
        if !changed {
            less_likely();
            // The entry may have had the word 0 before, and must not have it again.
            let slot = SlotMut::new(&mut held.word, rest);
            driver::run_at(slot, rule, time, then, &mut Reset(), wakeups);
        }
        Ok((output, now))
    }
}

/// Holds an entry's slot, if it is under the rule that a new key with this `plan` would get, and its
/// bucket [is past](crate::model::meter::Meter::is_past) at the time `then`.
#[inline(always)]
fn hold_if_past<'a, K: Key>(
    entry: Entry<'a, K, Buckets>,
    plan: Option<&Quota>,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    let rule: &Rule = match (entry.own_rule(), plan) {
        (None, None) => entry.rule(),
        (Some(own), Some(plan)) if own.scope == Scope::Call && own.is_for(plan) => own,
        _ => return None,
    };
    let seen = entry.cell().load();
    let word = seen.packed()?;
    match rule.only().filter(|meter| !meter.is_log()) {
        Some(meter) => (meter.is_past(&[word], time.moment(then, rule.is_aligned)))
            .then(|| entry.cell().hold(seen))?,
        None => hold_words_if_past(entry.slot(), seen, rule, time, then),
    }
}

/// The same for a state of several words, whose first was `seen`.
#[inline(never)]
fn hold_words_if_past<'a>(
    slot: Slot<'a, Account>,
    seen: Seen,
    rule: &Rule,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    let (width, mut words) = (rule.width()?, [0; MAX_WIDTH]);
    words[0] = seen.packed()?;
    slot.rest.read(&mut words[1..width]);
    let is_past = are_past(rule, &mut words[..width], time.moment(then, rule.is_aligned));
    let held = is_past.then(|| slot.cell.hold(seen))?;
    held.filter(|_| slot.rest.equal(&words[1..width]))
}
