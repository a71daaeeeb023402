//! Giving a new key the place of a full bucket.

use super::contents::Buckets;
use super::route::Keys;
use crate::clock::Timeline;
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Operation, Timed};
use crate::model::meter::Meter;
use crate::model::packed::are_past;
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};
use crate::raw::array::Reused;
use crate::raw::epoch::Guard;
use crate::raw::slot::{Held, Rest, SlotMut, Word};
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
        guard: &Guard,
    ) -> Result<Timed<O>, O> {
        vacancy.prefetch();
        let (time, shard, mut wakeups) = (self.time(), vacancy.array, Wakeups::default());
        let now = time.now_uncached();
        let Some(then) = now.checked_sub(MARGIN).filter(|_| operation.writes()) else {
            return Err(operation);
        };
        let is_plain = plan.is_none() && !shard.shape().has_own_rules;
        let bucket = (shard.rule.only().and_then(Meter::smooth)).filter(|_| is_plain);
        let reused = self.table.reuse(
            key,
            vacancy,
            now,
            guard,
            #[inline(always)]
            |entry| {
                let Some(bucket) = bucket else {
                    return renew(entry, plan, time, then);
                };
                let seen = entry.cell().load();
                seen.packed().filter(|&word| bucket.is_past(word, then))?;
                let full = bucket.full_word(then)?;
                let mut held = entry.cell().hold(seen)?;
                held.word = Word::packed(full);
                Some(held)
            },
        );
        let Some(Reused { entry, mut held }) = reused else {
            return Err(operation);
        };
        let (slot, rule) = (
            SlotMut::new(&mut held.word, entry.slot().rest),
            entry.rule(),
        );
        let (output, _) = driver::run_at(slot, rule, time, now, &mut operation, &mut wakeups);
        Ok((output, now))
    }
}

/// Holds the slot and fills its bucket anew, if that [is past](Meter::is_past) at the time `then`.
#[inline(never)]
fn renew<'a, K: Key>(
    entry: Entry<'a, K, Buckets>,
    plan: Option<&Quota>,
    time: &Timeline,
    then: u64,
) -> Option<Held<'a, Account>> {
    // The entry keeps its rule, so that has to be the one that a new key would get.
    let is_for = |own: &Rule, plan| own.scope == Scope::Call && own.is_for(plan);
    let rule: &Rule = match (entry.own_rule(), plan) {
        (None, None) => entry.rule(),
        (Some(own), Some(plan)) if is_for(own, plan) => own,
        _ => return None,
    };
    let (slot, width, mut words) = (entry.slot(), rule.width()?, [0; MAX_WIDTH]);
    let (seen, then) = (slot.cell.load(), time.moment(then, rule.is_aligned));
    words[0] = seen.packed()?;
    slot.rest.read(&mut words[1..width]);
    let held = are_past(rule, &mut words[..width], then).then(|| slot.cell.hold(seen))?;
    let mut held = held.filter(|_| slot.rest.equal(&words[1..width]))?;
    held.word = Account::full_word(rule, then, slot.rest);
    Some(held)
}
