//! How an operation reaches a key's bucket.
//!
//! A known key is found with no lock, and the driver works on its slot, or on the heap behind it.
//! Only a key that is new, or whose quota has to change, takes its shard's lock.

use std::borrow::Cow;

use super::contents::Buckets;
use super::plans::Plans;
use crate::clock::Timeline;
use crate::local::access::Access;
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Miss, Operation, Timed};
use crate::local::operations::{Credit, IsIdle};
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};
use crate::model::time::Now;
use crate::raw::epoch;
use crate::raw::slot::Rest;
use crate::sync::{Arc, AtomicU64};
use crate::table::{Contents, Entry, Found, Key, Locked, Lookup, Probe, Shard, Table};

/// The buckets of one limiter.
pub(crate) struct Keys<K> {
    pub(crate) table: Table<K, Buckets>,
    pub(crate) plans: Plans,
}

/// One key's bucket, and the quota that a call on it names, if any. That has to be valid.
pub(crate) struct KeyBucket<'a, K: Key, Q: ?Sized> {
    pub(super) keys: &'a Keys<K>,
    pub(super) key: &'a Q,
    pub(super) plan: Option<&'a Quota>,
}

impl<K: Key, Q: Lookup<K> + ?Sized> Access for KeyBucket<'_, K, Q> {
    fn timeline(&self) -> &Timeline {
        self.keys.time()
    }

    #[inline(always)]
    fn run<O: Operation>(&self, operation: O) -> O::Output {
        self.keys.run(self.key, self.plan, operation)
    }
}

/// Whether an operation that names `plan` can run on a bucket under `rule`.
#[inline(always)]
fn suits<O: Operation>(rule: &Rule, plan: Option<&Quota>) -> bool {
    match plan {
        _ if !O::DECIDES => true,
        None => rule.scope != Scope::Call,
        Some(quota) => rule.is_for(quota) || rule.scope == Scope::Key,
    }
}

/// A key's entry and its rule, if an operation that names `plan` can run on it.
#[inline(always)]
pub(super) fn suitable<'a, K: Key, O: Operation>(
    found: Option<Found<'a, K, Buckets>>,
    plan: Option<&Quota>,
) -> Option<(Found<'a, K, Buckets>, &'a Rule)> {
    let (found, rule) = found.map(|found| (found, &**found.entry.rule()))?;
    let is_plain = plan.is_none() && found.entry.own_rule().is_none();
    (is_plain || suits::<O>(rule, plan)).then_some((found, rule))
}

/// What has to happen, once the shard is unlocked, before an attempt can succeed.
pub(crate) enum Retry {
    Now,
    AfterMakingRoom,
}

/// The shard, if one more entry with this rule of its own fits. Otherwise it is replaced.
#[inline(always)]
fn with_room<'a, K: Key>(
    shard: Locked<'a, K, Buckets>,
    own_rule: Option<&Arc<Rule>>,
    wakeups: &mut Wakeups,
) -> Result<Locked<'a, K, Buckets>, Retry> {
    if shard.has_room(own_rule) {
        return Ok(shard);
    }
    shard.grow(own_rule, wakeups);
    Err(Retry::Now)
}

impl<K: Key> Keys<K> {
    #[inline(always)]
    pub(crate) fn time(&self) -> &Timeline {
        &self.table.contents.time
    }

    /// Applies `operation` to a key's bucket.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn run<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        mut operation: O,
    ) -> O::Output {
        let guard = epoch::pin();
        let Some((found, rule)) = suitable::<K, O>(self.table.find(key, &guard), plan) else {
            drop(guard);
            return O::reload(self.run_unknown(key, plan, operation));
        };
        match driver::first_try(
            (found.entry.cell(), || found.entry.slot().rest),
            rule,
            self.time(),
            &mut operation,
        ) {
            Ok((output, now)) => {
                drop(guard);
                self.table.sweep_if_due(now);
                output
            }
            Err(miss) => {
                O::reload(self.run_known((key, plan), found.shard, found.entry, operation, miss))
            }
        }
    }

    /// Goes on after a first try on a key that was found. The caller's guard is still held.
    #[inline(never)]
    pub(super) fn run_known<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        (key, plan): (&Q, Option<&Quota>),
        shard: &Shard<K, Buckets>,
        entry: Entry<'_, K, Buckets>,
        mut operation: O,
        miss: Miss,
    ) -> O::Output {
        match self.follow(Found { shard, entry }, plan, &mut operation, miss) {
            Some((output, now)) => {
                self.table.sweep_if_due(now);
                output
            }
            None => self.run_unknown(key, plan, operation),
        }
    }

    /// Applies `operation` to a key's state wherever that moves, unless it is dropped or changes quota.
    #[inline(never)]
    fn follow<O: Operation>(
        &self,
        mut found: Found<'_, K, Buckets>,
        plan: Option<&Quota>,
        operation: &mut O,
        miss: Miss,
    ) -> Option<Timed<O>> {
        let mut wakeups = Wakeups::default();
        loop {
            let state = (found.entry.slot(), &**found.entry.rule());
            if let Some(timed) = driver::run(state, self.time(), (operation, miss), &mut wakeups) {
                return Some(timed);
            }
            found = suitable::<K, O>(found.follow(), plan)?.0;
        }
    }

    /// For a key that was not found, has gone, or is under another quota.
    #[cold]
    #[inline(never)]
    pub(super) fn run_unknown<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        mut operation: O,
    ) -> O::Output {
        let Ok(rule) = plan
            .map(|quota| self.rule_for(quota, Scope::Call))
            .transpose()
        else {
            return O::for_invalid_quota();
        };
        let probe = &mut self.table.probe(key);
        let (output, now) = self.locked(probe, |mut shard, probe, wakeups| {
            let Some(mut entry) = shard.find(probe) else {
                return self.run_new((shard, probe), rule.as_ref(), &mut operation, wakeups);
            };
            if !suits::<O>(entry.rule(), plan) {
                shard = with_room(shard, rule.as_ref(), wakeups)?;
                entry = self.change_rule(&mut shard, (probe, entry), rule.as_ref(), wakeups)?;
            }
            // Under the lock, so that a call with another plan cannot change the quota back first.
            let (state, first) = ((entry.slot(), &**entry.rule()), Miss::NotTried);
            let timed = driver::run(state, self.time(), (&mut operation, first), wakeups);
            timed.ok_or(Retry::Now)
        });
        self.table.sweep_if_due(now);
        output
    }

    /// Runs `attempt` with a key's shard locked, until it asks for no retry.
    #[inline(always)]
    pub(crate) fn locked<'k, Q: Lookup<K> + ?Sized, R>(
        &self,
        probe: &mut Probe<'k, K, Q>,
        mut attempt: impl FnMut(
            Locked<'_, K, Buckets>,
            &mut Probe<'k, K, Q>,
            &mut Wakeups,
        ) -> Result<R, Retry>,
    ) -> R {
        loop {
            let (mut wakeups, guard) = (Wakeups::default(), epoch::pin());
            let result = attempt(self.table.lock(probe, &guard), probe, &mut wakeups);
            drop(guard);
            match result {
                Ok(result) => return result,
                Err(Retry::Now) => self.table.collect(),
                Err(Retry::AfterMakingRoom) => self.table.make_room(),
            }
        }
    }

    /// Applies `operation` to a key that has no slot, and gives it one if there is anything to keep.
    #[inline(always)]
    pub(crate) fn run_new<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        (mut shard, probe): (Locked<'_, K, Buckets>, &mut Probe<'_, K, Q>),
        own_rule: Option<&Arc<Rule>>,
        operation: &mut O,
        wakeups: &mut Wakeups,
    ) -> Result<Timed<O>, Retry> {
        let (time, rule) = (self.time(), own_rule.unwrap_or(shard.rule()));
        let (mut seat, has_floor) = (None, !shard.floor().is_empty());
        // Even a look can start a block, if the floor denies it.
        if operation.writes() || O::DECIDES && rule.can_block && has_floor {
            shard = with_room(shard, own_rule, wakeups)?;
            probe.prepare();
            if !Buckets::is_pinned(rule) {
                seat = Some(self.table.seat().ok_or(Retry::AfterMakingRoom)?);
            }
        }
        let rest = [(); MAX_WIDTH - 1].map(|()| AtomicU64::new(0));
        let rest = &rest[..Buckets::width(rule) - 1];
        let mono = time.now_uncached().max(shard.evicted_at());
        let now = time.moment(mono, rule.is_aligned || has_floor);
        let floor = match has_floor {
            true => self.floor_for(&mut shard, rule, now),
            false => None,
        };
        let (starts_short, is_only_copy) = (floor.is_some(), matches!(floor, Some(Cow::Owned(_))));
        let mut word = match floor {
            Some(floor) => Account::word_for(floor, rule, now, rest),
            None => Account::full_word(rule, now, rest),
        };
        let (output, changed) =
            driver::run_at((&mut word, rest), rule, (time, mono), operation, wakeups);
        let is_short_call = starts_short && O::DECIDES && operation.writes();
        if is_short_call {
            self.table.count_overflow_call();
        }
        // A refund to a full bucket, say, leaves nothing to keep.
        let mut is_idle = || {
            driver::run_at(
                (&mut word, rest),
                rule,
                (time, mono),
                &mut IsIdle(),
                wakeups,
            )
            .0
        };
        let must_keep = Buckets::is_pinned(rule) || is_short_call && is_only_copy;
        if must_keep || changed && (O::DECIDES || starts_short || !is_idle()) {
            shard.insert(probe, (own_rule.cloned(), seat), mono, |slot| {
                slot.rest.copy_from(rest);
                word
            });
        }
        Ok((output, mono))
    }

    /// What a new key under `rule` starts as, unless that is a full bucket.
    fn floor_for<'a>(
        &self,
        shard: &'a mut Locked<'_, K, Buckets>,
        rule: &Arc<Rule>,
        now: Now,
    ) -> Option<Cow<'a, Bucket>> {
        if !Buckets::is_pinned(rule) {
            return shard.floor().start(rule, now);
        }
        // A key's own quota is too rare to be worth a floor of its own.
        let common = shard.rule();
        let mut bucket = shard.floor().start(common, now)?;
        Change::new(common, rule).apply(bucket.to_mut(), now);
        Some(bucket)
    }

    /// Moves a key's `entry` to a rule of its own, or with `None` to the limiter's, and gives the
    /// new entry. The shard [has room](with_room) for that.
    fn change_rule<'a, Q: Lookup<K> + ?Sized>(
        &self,
        shard: &mut Locked<'a, K, Buckets>,
        (probe, entry): (&mut Probe<'_, K, Q>, Entry<'a, K, Buckets>),
        own_rule: Option<&Arc<Rule>>,
        wakeups: &mut Wakeups,
    ) -> Result<Entry<'a, K, Buckets>, Retry> {
        probe.prepare();
        let needs_seat = Buckets::is_pinned(entry.rule())
            && !own_rule.is_some_and(|rule| Buckets::is_pinned(rule));
        let seat = needs_seat
            .then(|| self.table.seat().ok_or(Retry::AfterMakingRoom))
            .transpose()?;
        Ok(shard.change_rule((probe, entry), (own_rule.cloned(), seat), wakeups))
    }

    /// Gives a key a quota of its own, or with `None` the limiter's. Says whether it had one.
    pub(super) fn set_key_quota<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        quota: Option<&Quota>,
    ) -> Result<bool, Error> {
        let rule = quota
            .map(|quota| self.rule_for(quota, Scope::Key))
            .transpose()?;
        Ok(
            self.locked(&mut self.table.probe(key), |shard, probe, wakeups| {
                let old = shard.find(probe);
                let had_own = old.is_some_and(|old| Buckets::is_pinned(old.rule()));
                match (old, &rule) {
                    (_, None) if !had_own => {}
                    (Some(old), Some(new)) if Arc::ptr_eq(old.rule(), new) => {}
                    (Some(old), _) => {
                        let shard = &mut with_room(shard, rule.as_ref(), wakeups)?;
                        self.change_rule(shard, (probe, old), rule.as_ref(), wakeups)?;
                    }
                    (None, _) => {
                        _ = self.run_new((shard, probe), rule.as_ref(), &mut Credit(0), wakeups)?
                    }
                }
                Ok(had_own)
            }),
        )
    }

    /// Compiles `quota` for this limiter. Unaligned windows count from `start`, if it is given.
    pub(crate) fn compile(
        &self,
        quota: &Quota,
        scope: Scope,
        start: Option<i64>,
    ) -> Result<Rule, Error> {
        let now = self
            .time()
            .moment(self.time().now_exact(), quota.is_aligned());
        let common = self.table.rule();
        let rule = Rule::new(quota, scope, now, start.unwrap_or(common.start))?;
        for quota in [&common.quota(), quota] {
            self.table.contents.timings.meet(quota);
        }
        Ok(rule)
    }

    pub(crate) fn rule_for(&self, quota: &Quota, scope: Scope) -> Result<Arc<Rule>, Error> {
        self.plans
            .get((quota, scope), || self.compile(quota, scope, None))
    }
}
