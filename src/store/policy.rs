//! Changing the quota of a table, or of one key, while it serves.

use super::admit::STAYS_PUT;
use super::key::{Key, Probe};
use super::keyed::Store;
use super::rebuild::Purpose;
use crate::algorithm::{Change, Rule};
use crate::cell::{Cell, DebtPolicy, Tenure, Visit, Word, moment};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::sync::{Arc, Relaxed};
use crate::table::{self, SHARDS, shard_of};

impl<S: Key, const EXTRA: usize> Store<S, EXTRA> {
    pub(crate) fn quota(&self) -> Quota {
        self.rule.read().quota.clone()
    }

    pub(crate) fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R {
        let _fixed = self.rule.read();
        body()
    }

    fn rule_for(&self, quota: Quota, current: &Rule) -> Result<Arc<Rule>, Error> {
        let now = moment(&self.time, self.time.now_exact(), quota.is_aligned());
        let rule = current.successor(quota, now)?;
        Change::new(current, &rule)?;
        Ok(Arc::new(rule))
    }

    pub(crate) fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        let mut visit = Visit::new(&self.time);
        let mut rule = self.rule.write();
        let new = self.rule_for(quota, &rule)?;
        if Change::new(&rule, &new)?.narrows_debt() {
            (0..SHARDS).try_for_each(|shard| self.check_debts(shard, &new))?;
        }
        *rule = new;
        for shard in 0..SHARDS {
            let guard = table::pin();
            let purpose = Purpose::Change(&rule, &mut visit.wakeups);
            self.rebuild(&mut self.table.lock(shard, &guard), purpose);
        }
        drop(rule);
        self.table.collect(0);
        Ok(())
    }

    fn check_debts(&self, shard: usize, new: &Rule) -> Result<(), Error> {
        let guard = table::pin();
        let mut writer = self.table.lock(shard, &guard);
        let array = writer.array();
        let change = Change::new(&array.meta, new)?;
        let cells = array
            .iter()
            .map(|(_, cell)| cell)
            .chain(&writer.state().overflow);
        let mut visit = Visit::new(&self.time);
        for cell in cells {
            let checked = cell.update(Some(&array.meta), &mut visit, &mut |account| {
                // A key with a quota of its own keeps it.
                if !std::ptr::eq(account.rule, &*array.meta) {
                    return Ok(());
                }
                change.check(&mut account.books.states, account.now)
            });
            checked.expect(STAYS_PUT)?;
        }
        Ok(())
    }

    /// Gives a key a quota of its own, or with `None` the table's. Says whether it had one.
    pub(crate) fn set_key_quota(
        &self,
        key: &impl Probe<S>,
        quota: Option<Quota>,
    ) -> Result<bool, Error> {
        let (hash, mut visit) = (key.hash(&self.hasher), Visit::new(&self.time));
        let guard = table::pin();
        let fixed = self.rule.read();
        let own = quota
            .map(|quota| self.rule_for(quota, &fixed))
            .transpose()?;
        let mut writer = self.table.lock(shard_of(hash), &guard);
        let array = writer.array();
        let common = &array.meta;

        let Some(cell) = array.find(hash, |stored| key.matches(stored)) else {
            let Some(own) = own else { return Ok(false) };
            let stored = key.to_stored();
            let rebuilt = self.ensure_room(&mut writer);
            let (books, now) = self.first_books(&mut writer, hash, &mut visit);
            let mut word = Word::new(common, books, now);
            let terms = (&own, Tenure::Override);
            word.change_rule(
                common,
                terms,
                &self.time,
                &mut visit.wakeups,
                DebtPolicy::Check,
            )?;
            writer.insert(hash, stored, Cell::new(word));
            writer.state().overrides += 1;
            drop((writer, fixed));
            drop(guard);
            if rebuilt {
                self.table.collect(0);
            }
            return Ok(false);
        };

        let mut held = cell.hold().expect(STAYS_PUT);
        let before = held.word.tenure();
        let (terms, seat) = match &own {
            Some(own) => ((own, Tenure::Override), None),
            None if before != Tenure::Override => return Ok(false),
            None => match self.seat() {
                Some(seat) => ((common, Tenure::Counted), Some(seat)),
                None => ((common, Tenure::Uncounted), None),
            },
        };
        held.word.change_rule(
            common,
            terms,
            &self.time,
            &mut visit.wakeups,
            DebtPolicy::Check,
        )?;
        if let Some(seat) = seat {
            seat.occupy();
        }
        if before == Tenure::Counted {
            self.len.fetch_sub(1, Relaxed);
        }
        let had_own = before == Tenure::Override;
        let overrides = &mut writer.state().overrides;
        *overrides = *overrides + usize::from(own.is_some()) - usize::from(had_own);
        Ok(had_own)
    }
}
