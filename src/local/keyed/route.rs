//! How an operation reaches a key's bucket.
//!
//! A known key is found with no lock, and the driver works on its slot, or on the heap behind it.
//! A new key [takes an idle one's place](super::reuse) if it can. Any other new key, and one whose
//! quota has to change, takes its shard's lock.

use super::contents::Buckets;

use crate::clock::Timeline;
use crate::local::access::{Access, suits};
use crate::local::account::{Account, Wakeups};
use crate::local::driver::{self, Miss, Operation, Sighted, Timed};
use crate::local::operations::CopyBucket;

use crate::model::change::Change;
use crate::model::decision::{Denied, Reason};
use crate::model::quota::Quota;
use crate::model::rule::{MAX_WIDTH, Rule, Scope};

use crate::raw::epoch;
use crate::raw::slot::{Rest, Seen, Slot, SlotMut, Word};
use crate::sync::{Arc, AtomicU64};
use crate::table::{
    Arrival, Contents, Entry, Found, Key, KeyState, Locked, Lookup, Probe, Reservation, Search,
    Shard, Sighting, Table,
};

/// The buckets of one limiter.
pub(crate) struct Keys<K> {
    pub(crate) table: Table<K, Buckets>,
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

impl<'a, K: Key> Sighted<'a> for Sighting<'a, K, Buckets> {
    #[inline(always)]
    fn slot(self) -> Slot<'a, Account> {
        self.entry.slot()
    }

    #[inline(always)]
    fn seen(self) -> Seen {
        self.seen
    }

    #[inline(always)]
    fn is_current(self) -> bool {
        self.is_current()
    }
}

/// The entry's rule, if `operation` can be tried on it as it was found.
#[inline(always)]
fn rule_to_try<'a, K: Key, O: Operation>(
    sighting: Sighting<'a, K, Buckets>,
    plan: Option<&Quota>,
    operation: &O,
) -> Option<&'a Rule> {
    let rule = &**sighting.entry.rule();
    let is_plain = plan.is_none() && sighting.entry.own_rule().is_none();
    let keeps_entry = O::ONLY_TAKES || !operation.writes() || sighting.is_fixed();
    ((is_plain || suits::<O>(rule, plan)) && keeps_entry).then_some(rule)
}

/// Whether the operation has to forget kept counts, which lie under the shard's lock.
#[inline(always)]
fn needs_lock<K: Key, O: Operation>(found: Found<'_, K, Buckets>) -> bool {
    O::RESETS && found.may_have_kept()
}

/// What has to happen before an attempt can succeed.
pub(crate) enum Retry {
    Now,
    /// The shard has to make room for an entry with this rule of its own.
    AfterGrowing(Option<Arc<Rule>>),
    AfterMakingRoom,
}

/// Whether one more entry with this rule of its own fits.
#[inline(always)]
pub(crate) fn check_room<K: Key>(
    shard: &Locked<'_, K, Buckets>,
    own_rule: Option<&Arc<Rule>>,
) -> Result<(), Retry> {
    match shard.has_room(own_rule) {
        true => Ok(()),
        false => Err(Retry::AfterGrowing(own_rule.cloned())),
    }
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
        let (shard, sighting) = match self.table.find(key, &guard) {
            Search::Present(shard, sighting) => (shard, sighting),
            Search::Absent(shard, vacancy) if O::ONLY_TAKES && shard.shared.may_reuse() => {
                return match self.run_reusing(key, plan, vacancy, operation) {
                    Ok((output, now)) => {
                        self.table.count_reuse(&guard);
                        drop(guard);
                        self.table.sweep_if_due(now);
                        output
                    }
                    Err(operation) => {
                        drop(guard);
                        O::reload(self.run_unknown(key, plan, operation.copied()))
                    }
                };
            }
            Search::Absent(..) | Search::Empty => {
                drop(guard);
                return O::reload(self.run_unknown(key, plan, operation.copied()));
            }
        };
        let (entry, rule) = (sighting.entry, rule_to_try(sighting, plan, &operation));
        let tried = match rule.filter(|_| !needs_lock::<K, O>(Found { shard, entry })) {
            Some(rule) => driver::first_try(sighting, rule, self.time(), &mut operation),
            None => Err(Miss::NotTried),
        };
        match tried {
            Ok((output, now)) => {
                drop(guard);
                self.table.sweep_if_due(now);
                output
            }
            Err(miss) => O::reload(self.run_known(
                key,
                plan,
                shard,
                entry.index_by_address(),
                operation.copied(),
                miss,
            )),
        }
    }

    /// Goes on after a first try on a key that was found. The caller's guard is still held.
    #[inline(never)]
    pub(super) fn run_known<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        shard: &Shard<K, Buckets>,
        index: usize,
        mut operation: O,
        miss: Miss,
    ) -> O::Output {
        let found = shard.at(index).map(|entry| Found { shard, entry });
        match found.and_then(|found| self.follow(key, plan, found, &mut operation, miss)) {
            Some((output, now)) => {
                self.table.sweep_if_due(now);
                output
            }
            None => self.run_unknown(key, plan, operation),
        }
    }

    /// Applies `operation` to a key's state wherever that moves. `None` if it needs the shard's lock.
    #[inline]
    fn follow<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        key: &Q,
        plan: Option<&Quota>,
        mut found: Found<'_, K, Buckets>,
        operation: &mut O,
        miss: Miss,
    ) -> Option<Timed<O>> {
        let mut wakeups = Wakeups::default();
        loop {
            let rule = found.fix(key)?.entry.rule();
            if !suits::<O>(rule, plan) || needs_lock::<K, O>(found) {
                return None;
            }
            // Only under the lock can it be seen whether the key started from the floor.
            let may_be_spared = O::DECIDES && rule.can_block && found.has_floor();
            let spared = sparing(rule, may_be_spared);
            let (slot, rule) = (found.entry.slot(), spared.as_deref().unwrap_or(rule));
            if let Some(timed) = driver::run(slot, rule, self.time(), operation, miss, &mut wakeups)
            {
                let is_exhausted = |denied: &Denied| denied.reason == Reason::Exhausted;
                let may_block = may_be_spared && O::denial(&timed.0).is_some_and(is_exhausted);
                return (!may_block).then_some(timed);
            }
            found = found.follow()?;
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
        let (rule, probe) = (rule.as_ref(), &mut self.table.probe(key));
        let (output, now) = self.locked(probe, |shard, probe, wakeups| {
            let Some(mut entry) = shard.find(probe) else {
                return self.run_new(shard, probe, rule, &mut operation, wakeups);
            };
            if !suits::<O>(entry.rule(), plan) {
                if let Some(rule) = rule.filter(|_| !O::DECIDES && !operation.writes()) {
                    return self.look_under(rule, shard, entry, &mut operation, wakeups);
                }
                check_room(shard, rule)?;
                entry = self.change_rule(shard, probe, entry, rule, wakeups)?;
            }
            if O::RESETS {
                shard.set_kept([entry.index(); 2], &[]);
            }
            let rule = entry.rule();
            let spared = sparing(rule, rule.can_block && shard.is_from_floor(entry.index()));
            let rule = spared.as_deref().unwrap_or(rule);
            // Under the lock, so that a call with another plan cannot change the quota back first.
            let (slot, time) = (entry.slot(), self.time());
            driver::run(slot, rule, time, &mut operation, Miss::NotTried, wakeups).ok_or(Retry::Now)
        });
        self.table.sweep_if_due(now);
        output
    }

    /// Applies an operation that only reads to a copy of an entry's bucket, as it would be under `rule`.
    fn look_under<O: Operation>(
        &self,
        rule: &Rule,
        shard: &mut Locked<'_, K, Buckets>,
        entry: Entry<'_, K, Buckets>,
        operation: &mut O,
        wakeups: &mut Wakeups,
    ) -> Result<Timed<O>, Retry> {
        let (time, copy) = (self.time(), &mut CopyBucket());
        let copied = driver::run(
            entry.slot(),
            entry.rule(),
            time,
            copy,
            Miss::NotTried,
            wakeups,
        );
        let (mut bucket, mono) = copied.ok_or(Retry::Now)?;
        let (kept, now) = (shard.kept(entry.index()), time.moment(mono, true));
        Change::new(entry.rule(), rule, mono, false).apply(&mut bucket, kept, now);
        let word = &mut Word::boxed(Account::new(bucket, mono));
        let (output, _) = driver::run_at(
            SlotMut::new(word, &[]),
            rule,
            time,
            mono,
            operation,
            wakeups,
        );
        Ok((output, mono))
    }

    /// Runs `attempt` with a key's shard locked, until it asks for no retry.
    #[inline(always)]
    pub(crate) fn locked<'k, Q: Lookup<K> + ?Sized, R>(
        &self,
        probe: &mut Probe<'k, K, Q>,
        mut attempt: impl FnMut(
            &mut Locked<'_, K, Buckets>,
            &mut Probe<'k, K, Q>,
            &mut Wakeups,
        ) -> Result<R, Retry>,
    ) -> R {
        loop {
            let (mut wakeups, guard) = (Wakeups::default(), epoch::pin());
            let mut shard = self.table.lock(probe, &guard);
            let retry = match attempt(&mut shard, probe, &mut wakeups) {
                Ok(result) => return result,
                Err(retry) => retry,
            };
            match &retry {
                Retry::AfterGrowing(own_rule) => shard.grow(own_rule.as_ref(), &mut wakeups),
                Retry::Now | Retry::AfterMakingRoom => drop(shard),
            }
            drop(guard);
            match retry {
                Retry::AfterMakingRoom => self.table.make_room(),
                Retry::Now | Retry::AfterGrowing(_) => self.table.collect(),
            }
        }
    }

    /// Applies `operation` to a key that has no slot, and gives it one if there is anything to keep.
    #[inline(always)]
    pub(crate) fn run_new<Q: Lookup<K> + ?Sized, O: Operation>(
        &self,
        shard: &mut Locked<'_, K, Buckets>,
        probe: &mut Probe<'_, K, Q>,
        own_rule: Option<&Arc<Rule>>,
        operation: &mut O,
        wakeups: &mut Wakeups,
    ) -> Result<Timed<O>, Retry> {
        let (time, rule) = (self.time(), own_rule.unwrap_or(shard.rule()));
        let mut reservation = None;
        if operation.writes() {
            check_room(shard, own_rule)?;
            probe.prepare();
            reservation = self.reserve(rule)?;
        }
        let rest = [(); MAX_WIDTH - 1].map(|()| AtomicU64::new(0));
        let rest = &rest[..Buckets::width(rule) - 1];
        let (mono, has_floor) = (
            time.now_uncached().max(shard.evicted_at()),
            !shard.floor().is_empty(),
        );
        let now = time.moment(mono, rule.is_aligned || has_floor);
        let mut word = match has_floor {
            true => shard.floor().start_word(rule, now, rest),
            false => Account::full_word(rule, now, rest),
        };
        let is_idle = |word: &mut _| {
            let (slot, kept) = (SlotMut::new(word, rest), &[]);
            (self.table.contents).is_idle(KeyState { slot, rule, kept }, mono)
        };
        let is_from_floor = has_floor && !is_idle(&mut word);
        let spared = sparing(rule, rule.can_block && is_from_floor);
        let (slot, rule) = (
            SlotMut::new(&mut word, rest),
            spared.as_deref().unwrap_or(rule),
        );
        let (output, changed) = driver::run_at(slot, rule, time, mono, operation, wakeups);
        if is_from_floor && O::DECIDES && operation.writes() {
            self.table.count_overflow_call();
        }
        // A refund to a full bucket, say, leaves nothing to keep.
        if Buckets::is_pinned(rule)
            || changed && (O::DECIDES || is_from_floor || !is_idle(&mut word))
        {
            let arrival = Arrival {
                own_rule: own_rule.cloned(),
                reservation,
                is_from_floor,
            };
            shard.insert(probe, arrival, |entry| {
                entry.slot().rest.copy_from(rest);
                word
            });
        }
        Ok((output, mono))
    }

    /// Room under the cap for a key under `rule`, if it needs any.
    #[inline]
    pub(crate) fn reserve(&self, rule: &Rule) -> Result<Option<Reservation<'_>>, Retry> {
        let reserve = || self.table.reserve().ok_or(Retry::AfterMakingRoom);
        (!Buckets::is_pinned(rule)).then(reserve).transpose()
    }

    /// Moves a key's `entry` to a rule of its own, or with `None` to the limiter's, and gives the
    /// new entry. The shard [has room](check_room) for that.
    pub(crate) fn change_rule<'a, Q: Lookup<K> + ?Sized>(
        &self,
        shard: &mut Locked<'a, K, Buckets>,
        probe: &mut Probe<'_, K, Q>,
        entry: Entry<'a, K, Buckets>,
        own_rule: Option<&Arc<Rule>>,
        wakeups: &mut Wakeups,
    ) -> Result<Entry<'a, K, Buckets>, Retry> {
        probe.prepare();
        let reservation = match Buckets::is_pinned(entry.rule()) {
            true => self.reserve(own_rule.unwrap_or(shard.rule()))?,
            false => None,
        };
        let arrival = Arrival {
            own_rule: own_rule.cloned(),
            reservation,
            is_from_floor: false,
        };
        Ok(shard.change_rule(probe, entry, arrival, wakeups))
    }
}

/// If `is_spared`, a copy of `rule` under which no denial starts a block. A key that started from the
/// floor may be denied for what others have spent.
#[inline]
fn sparing(rule: &Rule, is_spared: bool) -> Option<Box<Rule>> {
    is_spared.then(|| Box::new(rule.without_blocks()))
}
