//! A grant together with how its limit stands, by the short path.

use super::decide::reading;
use super::key::{Key, Probe};
use super::keyed::Store;
use crate::account::{Report, Standing};
use crate::algorithm::{OneWord, Rule, with_one_word};
use crate::cell::Cell;
use crate::table::{self, shard_of};

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    /// Grants `cost` to a known key at the first try, and adds its standing to `report`.
    /// Otherwise it changes nothing, and says no.
    #[inline(always)]
    pub(crate) fn grant_reporting(
        &self,
        key: impl Probe<S>,
        cost: u64,
        report: &mut Report,
    ) -> bool {
        let hash = key.hash(&self.hasher);
        let guard = table::pin();
        let array = self.table.array(shard_of(hash), &guard);
        let (Some(meter), rule) = (&array.meta.one_word, &array.meta) else {
            return false;
        };
        let now = array
            .find(hash, |stored| key.matches(stored))
            .and_then(|cell| {
                with_one_word!(meter, |a| self.grant((cell, a, rule), cost, report), None)
            });
        drop(guard);
        now.map(|now| self.sweep_if_due(now)).is_some()
    }

    /// Gives the time of the grant.
    #[inline(always)]
    fn grant(
        &self,
        (cell, algorithm, rule): (&Cell<EXTRA>, &impl OneWord, &Rule),
        cost: u64,
        report: &mut Report,
    ) -> Option<u64> {
        let on_grant = |word, now| {
            let part = (algorithm, &mut algorithm.unpack(word), now);
            report.push(Standing::of(rule.quota.limits()[0], part, 0));
        };
        let (reading, clock) = (
            reading(cell, algorithm, rule),
            (&self.time, || self.time.now()),
        );
        // Every denial is left to the full path, and so is a cost of 0, whose time is not checked.
        let attempt =
            (cost > 0).then(|| cell.attempt_with(reading, clock, cost, |_| true, on_grant));
        attempt?.ok().map(|(_, now)| now)
    }
}
