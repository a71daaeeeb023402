//! Compiling quotas for a table, and giving them to all its keys or to one.

use super::contents::Buckets;
use super::route::{Keys, check_room};
use crate::local::operations::Credit;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::sync::Arc;
use crate::table::{Contents, Key, Lookup};

impl<K: Key> Keys<K> {
    /// Changes the quota of the keys that have none of their own, and if `start` is given, the time
    /// from which unaligned windows count.
    pub(crate) fn set_quota(&self, quota: &Quota, start: Option<i64>) -> Result<(), Error> {
        self.table
            .set_rule(self.compile(quota, Scope::Limiter, start)?);
        Ok(())
    }

    /// Gives a key a quota of its own, or with `None` the limiter's. Says whether it had one.
    pub(crate) fn set_key_quota<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        quota: Option<&Quota>,
    ) -> Result<bool, Error> {
        let rule = quota
            .map(|quota| self.rule_for(quota, Scope::Key))
            .transpose()?;
        let rule = rule.as_ref();
        Ok(
            self.locked(&mut self.table.probe(key), |shard, probe, wakeups| {
                let old = shard.find(probe);
                let had_own = old.is_some_and(|old| Buckets::is_pinned(old.rule()));
                match (old, rule) {
                    (_, None) if !had_own => {}
                    (Some(old), Some(new)) if Arc::ptr_eq(old.rule(), new) => {}
                    (Some(old), _) => {
                        check_room(shard, rule)?;
                        self.change_rule(shard, probe, old, rule, wakeups)?;
                    }
                    (None, _) => _ = self.run_new(shard, probe, rule, &mut Credit(0), wakeups)?,
                }
                Ok(had_own)
            }),
        )
    }

    fn compile(&self, quota: &Quota, scope: Scope, start: Option<i64>) -> Result<Rule, Error> {
        let now = self
            .time()
            .moment(self.time().now_uncached(), quota.is_aligned());
        Rule::new(
            quota,
            scope,
            now,
            start.unwrap_or_else(|| self.table.rule().start),
        )
    }

    /// The rule that all the keys under this plan, or with this quota of their own, share.
    pub(crate) fn rule_for(&self, quota: &Quota, scope: Scope) -> Result<Arc<Rule>, Error> {
        (self.table.contents.plans).get(quota, scope, || self.compile(quota, scope, None))
    }
}
