//! The slot of a `Limiter`, and how its quota changes while it serves.
//!
//! A slot's words mean nothing without their rule, so a slot never changes its rule. A new quota
//! gets a new slot, and the state moves there as it does when a table's shard is rebuilt. The first
//! slot is part of the limiter itself, which saves an allocation and a guard.
//!
//! A call that names a plan moves the bucket to it in the same way, and a plain decision moves it back.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::access::suits;
use super::account::{Account, Wakeups};
use super::driver::{self, Miss, Operation};
use super::operations::CopyBucket;
use crate::clock::Timeline;
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::error::Error;
use crate::model::kept::Kept;
use crate::model::limits::Limits;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::raw::directory::Directory;
use crate::raw::epoch;
use crate::raw::slot::{Cell, Slot, SlotMut, Word};
use crate::sync::{Arc, AtomicU64, Mutex, MutexGuard, OnceLock};

pub(crate) struct Single {
    first: RuledSlot,
    pub(crate) time: Timeline,
    later: OnceLock<Box<Later>>,
}

#[repr(C)] // The word is beside what a decision reads of the rule.
struct RuledSlot {
    /// Three words hold three joined limits. A wider bucket goes on the heap.
    rest: [AtomicU64; 2],
    cell: Cell<Account>,
    rule: Rule,
}

/// The slot of the latest quota, as the only shard of a directory.
struct Later {
    slots: Directory<RuledSlot, 1>,
    /// The counts that the bucket keeps from earlier quotas. A change holds the lock throughout.
    kept: Mutex<Vec<Kept>>,
    /// The limiter's quota, which is not in force while a plan is. It changes under both locks.
    quota: Mutex<Quota>,
}

impl RuledSlot {
    #[inline]
    fn empty(rule: Rule) -> Self {
        Self {
            rest: [AtomicU64::new(0), AtomicU64::new(0)],
            cell: Cell::new(Word::GONE),
            rule,
        }
    }

    #[inline(always)]
    fn slot(&self) -> Slot<'_, Account> {
        let (cell, rest) = (&self.cell, &self.rest);
        Slot { cell, rest }
    }
}

impl Single {
    /// A bucket that starts with `initial` tokens in each limit that holds that many, or full.
    #[inline]
    pub(crate) fn new(quota: &Quota, time: Timeline, initial: Option<u64>) -> Result<Self, Error> {
        let now = time.moment(0, quota.is_aligned());
        let first = RuledSlot::empty(Rule::new(quota, Scope::Limiter, now, 0)?);
        let word = match initial {
            None => Account::full_word(&first.rule, now, &first.rest),
            Some(tokens) => {
                let most = first
                    .rule
                    .limits()
                    .map(|limit| limit.burst())
                    .max()
                    .unwrap_or(u64::MAX);
                if tokens > most {
                    let what = alloc::format!("under `{quota}`, the number of initial tokens");
                    return Err(Error::out_of_range(
                        what,
                        tokens,
                        alloc::format!("0 to {most}"),
                    ));
                }
                let mut bucket = Bucket::full(&first.rule, now);
                bucket.limits(&first.rule, now).each(true, |_, _, balance| {
                    balance.debit(balance.burst().saturating_sub(tokens));
                });
                Account::word_for(bucket, &first.rule, now, &first.rest)
            }
        };
        first.cell.put(word);
        let later = OnceLock::new();
        Ok(Self { first, time, later })
    }

    #[inline(always)]
    pub(crate) fn run<O: Operation>(&self, mut operation: O) -> O::Output {
        if O::RESETS {
            return self.run_again(operation, Miss::NotTried);
        }
        match driver::first_try(
            self.first.slot(),
            &self.first.rule,
            &self.time,
            &mut operation,
        ) {
            Ok((output, _)) => output,
            Err(miss) => O::reload(self.run_again(operation.copied(), miss)),
        }
    }

    #[inline(never)]
    fn run_again<O: Operation>(&self, mut operation: O, miss: Miss) -> O::Output {
        self.run_deferring(&mut operation, miss, &mut Wakeups::default())
    }

    /// Leaves the waking of waiters to the caller, who may hold a lock.
    #[inline]
    pub(crate) fn run_deferring<O: Operation>(
        &self,
        operation: &mut O,
        miss: Miss,
        wakeups: &mut Wakeups,
    ) -> O::Output {
        self.run_under(None, operation, miss, wakeups)
    }

    /// As [`Single::run_deferring`], under the plan that the caller names.
    #[inline]
    pub(crate) fn run_under<O: Operation>(
        &self,
        plan: Option<&Quota>,
        operation: &mut O,
        miss: Miss,
        wakeups: &mut Wakeups,
    ) -> O::Output {
        // A reset takes the lock, so that no change keeps a count from before it.
        if !O::RESETS
            && let Some(output) = self.run_if_suited(plan, operation, miss, wakeups)
        {
            return output;
        }
        self.run_locked(plan, operation, wakeups)
    }

    /// Applies `operation` wherever the state has moved to, unless its quota has to change first.
    #[inline]
    fn run_if_suited<O: Operation>(
        &self,
        plan: Option<&Quota>,
        operation: &mut O,
        miss: Miss,
        wakeups: &mut Wakeups,
    ) -> Option<O::Output> {
        let guard = core::cell::OnceCell::new();
        let mut slot = &self.first;
        loop {
            if suits::<O>(&slot.rule, plan) {
                let timed = driver::run(
                    slot.slot(),
                    &slot.rule,
                    &self.time,
                    operation,
                    miss,
                    wakeups,
                );
                if let Some((output, _)) = timed {
                    return Some(output);
                }
            } else if !slot.cell.load().has_left() {
                return None;
            }
            let latest = self
                .later
                .get()
                .and_then(|later| later.slots.get(0, 0, guard.get_or_init(epoch::pin)));
            let mut shard = latest.expect("a slot is in the directory before the first is left");
            // During a change, the directory still has the slot that the state has left.
            while shard.cell.load().has_left() {
                shard = shard
                    .next(0)
                    .expect("a slot is linked to the next before it is left");
            }
            slot = shard;
        }
    }

    /// Applies `operation` with no change of quota in between, after any that it needs itself.
    #[cold]
    #[inline(never)]
    fn run_locked<O: Operation>(
        &self,
        plan: Option<&Quota>,
        operation: &mut O,
        wakeups: &mut Wakeups,
    ) -> O::Output {
        let mut kept = self.kept();
        let old = self.rule_in_force();
        if !suits::<O>(&old, plan) {
            let rule = match plan {
                Some(plan) => self.compile(plan, Scope::Call, old.start),
                None => self.compile(&self.quota(), Scope::Limiter, old.start),
            };
            let Ok(rule) = rule else {
                return O::for_invalid_quota();
            };
            if !O::DECIDES && !operation.writes() {
                return self.run_on_copy(&old, &rule, &kept, operation, wakeups);
            }
            self.change(rule, &mut kept, wakeups);
        }
        if O::RESETS {
            kept.clear();
        }
        let output = self.run_if_suited(plan, operation, Miss::NotTried, wakeups);
        output.expect("the quota does not change while the lock is held")
    }

    /// Applies an operation that only reads to a copy of the bucket, as it would be under `new`.
    fn run_on_copy<O: Operation>(
        &self,
        old: &Arc<Rule>,
        new: &Rule,
        kept: &[Kept],
        operation: &mut O,
        wakeups: &mut Wakeups,
    ) -> O::Output {
        let mut bucket = self.run_deferring(&mut CopyBucket(), Miss::NotTried, wakeups);
        let now = self.time.moment(self.time.now_exact(), true);
        Change::new(old, new, now.mono, false).apply(&mut bucket, kept, now);
        let word = &mut Word::boxed(Account::new(bucket, now.mono));
        driver::run_at(
            SlotMut::new(word, &[]),
            new,
            &self.time,
            now.mono,
            operation,
            wakeups,
        )
        .0
    }

    fn later(&self) -> &Later {
        self.later.get_or_init(|| {
            Box::new(Later {
                slots: Directory::new(),
                kept: Mutex::new(Vec::new()),
                quota: Mutex::new(self.first.rule.quota()),
            })
        })
    }

    /// The counts that the bucket keeps from earlier quotas. The quota stays as it is meanwhile.
    pub(crate) fn kept(&self) -> MutexGuard<'_, Vec<Kept>> {
        self.later().kept.lock()
    }

    /// The quota of the calls that name no plan.
    pub(crate) fn quota(&self) -> Quota {
        let changed = self.later.get().map(|later| later.quota.lock().clone());
        changed.unwrap_or_else(|| self.first.rule.quota())
    }

    /// The caller holds the lock of the [kept counts](Single::kept).
    fn rule_in_force(&self) -> Arc<Rule> {
        let guard = epoch::pin();
        let latest = self.later().slots.get(0, 0, &guard);
        Arc::new(latest.map_or(&self.first, |shard| shard).rule.clone())
    }

    fn compile(&self, quota: &Quota, scope: Scope, start: i64) -> Result<Rule, Error> {
        let now = self.time.moment(self.time.now_exact(), quota.is_aligned());
        Rule::new(quota, scope, now, start)
    }

    /// Changes the limiter's quota, and if `start` is given, the time from which its windows count.
    pub(crate) fn set_quota(
        &self,
        quota: &Quota,
        start: Option<i64>,
        wakeups: &mut Wakeups,
    ) -> Result<(), Error> {
        let mut kept = self.kept();
        let old = self.rule_in_force();
        let rule = self.compile(quota, Scope::Limiter, start.unwrap_or(old.start))?;
        *self.later().quota.lock() = quota.clone();
        // A bucket stays under its plan until the next plain decision, as a key does.
        if old.scope != Scope::Call || start.is_some() {
            self.change(rule, &mut kept, wakeups);
        }
        Ok(())
    }

    /// Moves the bucket to a new slot under `rule`.
    fn change(&self, rule: Rule, kept: &mut Vec<Kept>, wakeups: &mut Wakeups) {
        let (later, guard) = (self.later(), epoch::pin());
        let latest = later.slots.get(0, 0, &guard);
        let (old, new) = (
            latest.map_or(&self.first, |shard| shard),
            RuledSlot::empty(rule),
        );
        let old_rule = Arc::new(old.rule.clone());
        let mut migrate = |new: &RuledSlot| {
            let mut change = Change::new(&old_rule, &new.rule, self.time.now_exact(), false);
            let before = core::mem::take(&mut *kept);
            let convert = |mut word| {
                let from = SlotMut::new(&mut word, &old.rest);
                let (word, counts) =
                    Account::convert(from, &before, &mut change, &new.rest, &self.time, wakeups);
                *kept = counts.into_vec();
                word
            };
            (old.slot()).move_to(new.slot(), 0, old.rule.width() == Some(1), convert);
        };
        match latest {
            Some(shard) => {
                let (old, new) = (
                    [(shard, size_of::<RuledSlot>())],
                    [new].into_iter().collect(),
                );
                later.slots.replace(0, &old, new, |new| migrate(new[0]));
            }
            None => {
                later.slots.start(0, || new);
                later
                    .slots
                    .get(0, 0, &guard)
                    .into_iter()
                    .for_each(|new| migrate(new));
            }
        }
        drop(guard);
        later.slots.garbage.collect(16 * size_of::<RuledSlot>());
    }
}
