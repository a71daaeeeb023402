//! Reading a snapshot. All of it is read and checked before any of it is applied.
//!
//! Each bucket is first played forward on the clock of the limiter that was saved, by the time that
//! the wall clock says has passed. It is then put on this limiter's clock, whose windows are moved
//! to where the saved ones would be.

use std::collections::HashMap;
use std::io::Read;

use serde::de::DeserializeOwned;

use super::frames::{Frames, corrupt, decode, invalid};
use super::records::{Buckets, Frame, GivenBy, Owner, QuotaRecord, StateRecord};
use super::usage::MAX_SPENT;
use crate::clock::Timeline;
use crate::local::access::Access;
use crate::local::account::OpenAccount;
use crate::local::keyed::{Floor, KeyedLimiter, Remainder};
use crate::local::limiter::{Handle, Limiter};
use crate::local::operations::OnHeap;
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::raw::epoch;
use crate::sync::Arc;
use crate::table::Key;

/// Times past half of this, 73 years, are taken for corruption. It keeps their sums in range.
const LAST_TIME: u64 = 1 << 62;

/// A snapshot that has been checked, and brought to one moment on this limiter's clock.
struct Snapshot<K> {
    now: Now,
    /// The time from which this limiter's unaligned windows have to count.
    start: i64,
    /// Each saved quota, compiled for this limiter's clock.
    rules: Vec<Arc<Rule>>,
    buckets: Vec<Saved<K>>,
    remainder: Option<Remainder>,
    /// Whether the saved limiter had met quotas whose tokens come back at different times.
    timings_differ: bool,
}

struct Saved<K> {
    owner: Owner,
    key: Option<K>,
    rule: usize,
    state: StateRecord,
    /// A key that is full is restored only if it has to be [kept for one more window](crate::local::timings).
    is_full: bool,
}

impl<K> Snapshot<K> {
    fn read(
        input: impl Read,
        is_keyed: bool,
        time: &Timeline,
        key: impl Fn(&[u8]) -> Option<K>,
    ) -> Result<Self, Error> {
        let mut frames = Frames::open(input)?;
        match frames.read()? {
            Frame::Head { is_keyed: saved } if saved == is_keyed => {}
            Frame::Head { .. } if is_keyed => {
                return Err(invalid("it is of a `Limiter`, which has no keys"));
            }
            Frame::Head { .. } => return Err(invalid("it is of a `KeyedLimiter`")),
            _ => return Err(corrupt("it has no head")),
        }
        let (mut shards, mut remainder, mut timings_differ) = (Vec::new(), None, false);
        let (end, unix_end, start) = loop {
            match frames.read()? {
                Frame::Buckets(buckets) => shards.push(buckets),
                Frame::End {
                    time,
                    unix_time,
                    start,
                } => break (time, unix_time, start),
                Frame::Remainder {
                    spent,
                    debt,
                    until,
                    blocked_until,
                } if spent.max(debt) <= MAX_SPENT => {
                    remainder = Some(Remainder {
                        spent,
                        debt,
                        until,
                        blocked_until,
                    });
                }
                Frame::Remainder { .. } => return Err(corrupt("a floor is out of range")),
                Frame::TimingsDiffer => timings_differ = true,
                Frame::Head { .. } => return Err(corrupt("it has two heads")),
            }
        };
        let now = time.moment(time.now_exact(), true);
        // If the wall clock has stepped back, no time has passed, and aligned limits wait for it.
        let (passed, wall) = (now.wall.saturating_sub(unix_end), now.wall.max(unix_end));
        let then = Now {
            mono: end.saturating_add(passed),
            wall,
        };
        let age = (i128::from(then.mono) - i128::from(start)).unsigned_abs();
        if then.mono.max(now.mono) >= LAST_TIME / 2 || age >= (LAST_TIME / 2).into() {
            return Err(corrupt("its times are out of range"));
        }
        let here = |time: u64| now.mono.saturating_add(time.saturating_sub(then.mono));
        let mut snapshot = Self {
            remainder: remainder.map(|saved| Remainder {
                until: here(saved.until),
                blocked_until: here(saved.blocked_until),
                ..saved
            }),
            now: Now { wall, ..now },
            start: start + (now.mono as i64 - then.mono as i64),
            timings_differ,
            rules: Vec::new(),
            buckets: Vec::with_capacity(shards.iter().map(|shard| shard.buckets.len()).sum()),
        };
        let mut known = HashMap::new();
        for shard in shards {
            snapshot.add(shard, then, &mut known, &key)?;
        }
        Ok(snapshot)
    }

    /// Adds a frame's buckets as they are at `then`, the present on the saved limiter's clock.
    fn add(
        &mut self,
        shard: Buckets,
        then: Now,
        known: &mut HashMap<QuotaRecord, usize>,
        decode_key: impl Fn(&[u8]) -> Option<K>,
    ) -> Result<(), Error> {
        let saved_at = Now {
            mono: shard.time,
            wall: shard.unix_time,
        };
        let mut quotas = Vec::with_capacity(shard.quotas.len());
        for record in shard.quotas {
            let unreadable =
                |error| invalid(format_args!("a quota in it cannot be used here: {error}"));
            let quota: Quota = record.text.parse().map_err(unreadable)?;
            let scope = match record.given_by {
                GivenBy::Limiter => Scope::Limiter,
                GivenBy::SetKeyQuota => Scope::Key,
                GivenBy::Call => Scope::Call,
            };
            if record.start.unsigned_abs().max(saved_at.mono) >= LAST_TIME {
                return Err(corrupt("its times are out of range"));
            }
            let old = Rule::new(&quota, scope, saved_at, record.start).map_err(unreadable)?;
            let number = *known.entry(record).or_insert(self.rules.len());
            if number == self.rules.len() {
                self.rules
                    .push(Arc::new(Rule::new(&quota, scope, self.now, self.start)?));
            }
            quotas.push((old, number));
        }
        let mut keys = &shard.keys[..];
        for record in shard.buckets {
            let (old, rule) = quotas
                .get(record.quota as usize)
                .ok_or_else(|| corrupt("a bucket has no quota"))?;
            let key = match record.owner {
                Owner::Key { bytes, .. } => {
                    let key = keys.split_off(..bytes as usize).and_then(&decode_key);
                    Some(key.ok_or_else(|| {
                        invalid("its keys are of another type than this limiter's")
                    })?)
                }
                Owner::Limiter | Owner::Floor => None,
            };
            let read_at = saved_at.at(saved_at.mono.saturating_add(record.delay).min(LAST_TIME));
            let mut bucket = record.state.bucket(old, read_at)?;
            let then = Now {
                mono: then.mono.max(read_at.mono),
                wall: then.wall.max(read_at.wall),
            };
            let is_full = old.scope != Scope::Key && bucket.is_idle(old, then);
            if !is_full || key.is_some() && bucket.may_have_spent_last_window(old, then) {
                let (owner, rule, state) =
                    (record.owner, *rule, StateRecord::of(&mut bucket, old, then));
                self.buckets.push(Saved {
                    owner,
                    key,
                    rule,
                    state,
                    is_full,
                });
            }
        }
        Ok(())
    }

    /// A saved bucket as it is under `rule` at `now`.
    fn bucket(&self, saved: &Saved<K>, rule: &Rule, now: Now) -> Bucket {
        let own = &*self.rules[saved.rule];
        let is_same = own.limits().eq(rule.limits());
        let bucket = saved
            .state
            .bucket(if is_same { rule } else { own }, self.now);
        let mut bucket =
            bucket.unwrap_or_else(|_| unreachable!("it was made from a bucket under that quota"));
        if !is_same {
            Change::new(own, rule).apply(&mut bucket, now);
        }
        bucket
    }

    /// Gives an account the saved bucket, or the poorer of the two if it has spent something.
    fn merge(&self, saved: &Saved<K>, account: &mut OpenAccount<'_>) {
        let (rule, now) = (
            account.rule,
            self.now.at(account.now.mono.max(self.now.mono)),
        );
        let mut bucket = self.bucket(saved, rule, now);
        match account.bucket.is_idle(rule, account.now) {
            true => *account.bucket = bucket,
            false => account.bucket.lower_to(&mut bucket, rule, now),
        }
        account.adjusted();
    }
}

impl Limiter {
    /// Takes over the state that [`save`](Self::save) wrote, as if that limiter had never stopped.
    /// See [`KeyedLimiter::restore`].
    pub fn restore(&self, input: impl Read) -> Result<(), Error> {
        let bucket = Handle(self);
        let snapshot = Snapshot::<()>::read(input, false, bucket.timeline(), |_| None)?;
        self.bucket.set_quota(&self.quota(), Some(snapshot.start))?;
        for saved in &snapshot.buckets {
            bucket.run(OnHeap::<_, false>(|account: &mut OpenAccount<'_>| {
                snapshot.merge(saved, account)
            }));
        }
        Ok(())
    }
}

impl<K: Key + DeserializeOwned> KeyedLimiter<K> {
    /// Takes over the keys that [`save`](Self::save) wrote, as if that limiter had never stopped.
    ///
    /// The time between is counted by the wall clock; if that has stepped back, none has passed. If
    /// this limiter has another quota, balances carry over as in [`set_quota`](Self::set_quota).
    /// Call it before serving: a key that has spent something here already keeps the lower of its
    /// two balances, not their sum.
    ///
    /// Input that is cut short, corrupt, foreign or of a newer format gets an error of the kind
    /// [`Snapshot`](crate::ErrorKind::Snapshot), and changes nothing.
    ///
    /// ```
    /// # use penstock::KeyedLimiter;
    /// let before = KeyedLimiter::<String>::new("1000/day".parse()?)?;
    /// before.try_acquire("alice", 900)?;
    /// let mut snapshot = Vec::new();
    /// before.save(&mut snapshot)?;
    ///
    /// let after = KeyedLimiter::<String>::new("1000/day".parse()?)?;
    /// after.restore(&snapshot[..])?;
    /// assert_eq!(after.available("alice"), 100);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn restore(&self, input: impl Read) -> Result<(), Error> {
        let keys = &self.keys;
        let snapshot = Snapshot::read(input, true, keys.time(), decode::<K>)?;
        keys.table
            .set_rule(keys.compile(&self.quota(), Scope::Limiter, Some(snapshot.start))?);
        keys.plans.clear();
        let timings = &keys.table.contents.timings;
        (snapshot.rules.iter()).for_each(|rule| timings.meet(&rule.quota()));
        if snapshot.timings_differ {
            timings.set_differ();
        }

        // Keys that the cap could not drop come first, so that it cannot drop them here either.
        for latecomers in [false, true] {
            for saved in &snapshot.buckets {
                let (Owner::Key { is_latecomer, .. }, Some(key)) = (saved.owner, &saved.key) else {
                    continue;
                };
                if is_latecomer == latecomers && (!saved.is_full || timings.differ()) {
                    let rule = (&*snapshot.rules[saved.rule], saved.is_full);
                    self.restore_key(key, rule, |account| snapshot.merge(saved, account))?;
                }
            }
        }

        // Keys hash otherwise here, so every shard gets the lowest of all the floors.
        let (mut lowest, common) = (Floor::default(), keys.table.rule());
        for saved in snapshot
            .buckets
            .iter()
            .filter(|saved| matches!(saved.owner, Owner::Floor))
        {
            let own = &snapshot.rules[saved.rule];
            let rule = if own.scope == Scope::Limiter {
                &common
            } else {
                own
            };
            lowest.lower_to(
                &mut snapshot.bucket(saved, rule, snapshot.now),
                rule,
                snapshot.now,
            );
        }
        if let Some(remainder) = snapshot.remainder {
            lowest.lower_remainder(remainder);
        }
        if !lowest.is_empty() {
            keys.table.each_floor(|floor| {
                let now = snapshot
                    .now
                    .at(keys.time().now_exact().max(snapshot.now.mono));
                lowest
                    .buckets()
                    .for_each(|(rule, bucket)| floor.lower_to(bucket, rule, now));
                lowest.remainder().inspect(|&it| floor.lower_remainder(it));
            });
        }
        Ok(())
    }

    fn restore_key(
        &self,
        key: &K,
        (rule, is_full): (&Rule, bool),
        merge: impl FnMut(&mut OpenAccount<'_>),
    ) -> Result<(), Error> {
        if is_full && self.keys.table.find(key, &epoch::pin()).is_some() {
            return Ok(());
        }
        // Only a decision gives a key a plan, or stores one that is full.
        if is_full || rule.scope == Scope::Call {
            let plan = (rule.scope == Scope::Call).then(|| rule.quota());
            self.keys.run(key, plan.as_ref(), OnHeap::<_, true>(merge));
            return Ok(());
        }
        // A quota that this process has given the key is newer than the saved one.
        if rule.scope == Scope::Key && !self.standing(key).has_own_quota() {
            self.set_key_quota(key, rule.quota())?;
        }
        self.keys.run(key, None, OnHeap::<_, false>(merge));
        Ok(())
    }
}
