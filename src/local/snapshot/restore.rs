//! Giving a limiter the state in a snapshot.

use std::io::Read;

use serde::de::DeserializeOwned;

use super::frames::decode;
use super::read::{Part, Saved, Snapshot};
use super::records::Owner;
use super::usage::Held;
use crate::local::access::Access;
use crate::local::account::{Account, OpenAccount, Wakeups};
use crate::local::driver::{self, Miss};
use crate::local::keyed::{
    Buckets, Floor, KeyedLimiter, Keys, LimitFloor, Plateau, Retry, check_room,
};
use crate::local::limiter::Limiter;
use crate::local::operations::OnHeap;
use crate::model::change::Change;
use crate::model::error::Error;
use crate::model::kept::{self, Kept, KeptCounts};
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::raw::epoch;
use crate::sync::Arc;
use crate::table::{Arrival, Key, Locked, Probe};

impl Saved<'_> {
    /// Gives an account the poorer of its bucket and the saved one, which may be under another
    /// quota. It gives the counts to keep in place of `kept`.
    fn merge_into(&self, account: &mut OpenAccount<'_>, kept: &[Kept], read: Now) -> KeptCounts {
        let (rule, now) = (account.rule, read.at(account.now.mono.max(read.mono)));
        let mut bucket = self.held.bucket.clone();
        let saved =
            Change::new(self.rule, rule, now.mono, false).apply(&mut bucket, &self.held.kept, now);
        match account.bucket.is_idle(rule, account.now) {
            true => *account.bucket = bucket,
            false => account.bucket.lower_to(&mut bucket, rule, now),
        }
        account.adjusted();
        let mut all = KeptCounts::from(kept);
        (saved.into_iter()).for_each(|count| kept::add(&mut all, count, now));
        all
    }
}

impl Limiter {
    /// Takes over the state that [`save`](Self::save) wrote, as if that limiter had never stopped.
    /// See [`KeyedLimiter::restore`].
    pub fn restore(&self, input: impl Read) -> Result<(), Error> {
        let snapshot = Snapshot::read(input, self.bucket.timeline(), None)?;
        self.bucket.set_quota(&self.quota(), Some(snapshot.start))?;
        let restore = |(), saved: Saved<'_>| {
            let (wakeups, mut kept) = (&mut Wakeups::default(), self.bucket.single.kept());
            let merge =
                |account: &mut OpenAccount<'_>| saved.merge_into(account, &kept, snapshot.now);
            let merge = &mut OnHeap::<_, false>(merge);
            *kept = (self
                .bucket
                .single
                .run_deferring(merge, Miss::NotTried, wakeups))
            .into_vec();
        };
        snapshot.each(
            Part::Protected,
            |rule| snapshot.compile(rule),
            |_| (),
            restore,
        )
    }
}

impl<K: Key + DeserializeOwned> KeyedLimiter<K> {
    /// Takes over the keys that [`save`](Self::save) wrote, as if that limiter had never stopped.
    ///
    /// Call it before serving: a key that has spent something here already keeps the lower of its
    /// two balances, not their sum. So does a `Limiter` that was built with `initial_tokens`.
    ///
    /// - The time between is counted by the wall clock. If that has stepped back, none has passed,
    ///   and aligned limits wait for it to catch up. What a token bucket has spent is rounded up, by
    ///   under a nanosecond's refill.
    /// - If this limiter has another quota, balances carry over as in
    ///   [`set_quota`](Self::set_quota), at the moment of the restore.
    /// - A key that already has a quota of its own here keeps it.
    /// - If the saved table was at its cap, new keys start from the lowest floor of any of its
    ///   shards, since keys hash otherwise in each process.
    ///
    /// All the input is held and checked before any is applied. Memory grows only with the bytes
    /// that arrive, whatever a length in them claims. Input that is refused changes nothing, and the
    /// error, of the kind [`Snapshot`](crate::ErrorKind::Snapshot), says why: it is cut short,
    /// corrupt, no snapshot, or of a newer format; it is of a `Limiter`, or of another type of key;
    /// or a quota in it needs a feature that this build lacks. Two types of key with one encoding,
    /// such as `u32` and `u64`, cannot be told apart.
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
        let (keys, is_key) = (&self.keys, |bytes: &[u8]| decode::<K>(bytes).is_some());
        let snapshot = Snapshot::read(input, keys.time(), Some(is_key))?;
        keys.set_quota(&self.quota(), Some(snapshot.start))?;
        keys.table.contents.plans.clear();
        let common = keys.table.rule();
        let compile = |saved: &Rule| match saved.scope {
            Scope::Limiter if saved.limits().eq(common.limits()) => Ok(common.clone()),
            Scope::Limiter => snapshot.compile(saved),
            scope => keys.rule_for(&saved.quota(), scope),
        };
        // Keys that the cap could not drop come first, so that it cannot drop them here either.
        let had_floor = snapshot.has(Part::Floors);
        for part in [Part::Protected, Part::Droppable] {
            let is_from_floor = had_floor && part == Part::Droppable;
            let restore = |key: Option<K>, saved: Saved<'_>| {
                if let Some(key) = key {
                    keys.restore_key(&key, saved, snapshot.now, is_from_floor);
                }
            };
            snapshot.each(part, compile, |key| keys.decode_key(key), restore)?;
        }
        keys.restore_floors(&snapshot, &common)
    }
}

impl<K: Key + DeserializeOwned> Keys<K> {
    /// It also starts to fetch the key's place.
    fn decode_key(&self, bytes: &[u8]) -> Option<K> {
        decode(bytes).inspect(|key: &K| _ = self.table.prefetch(key, &epoch::pin()))
    }

    fn restore_key(&self, key: &K, mut saved: Saved<'_>, read: Now, is_from_floor: bool) {
        let own_rule = Some(saved.rule).filter(|rule| rule.scope != Scope::Limiter);
        self.locked(&mut self.table.probe(key), |shard, probe, wakeups| {
            check_room(shard, own_rule)?;
            let Some(mut entry) = shard.find(probe) else {
                return self.add_saved(shard, probe, &mut saved, read, is_from_floor);
            };
            // A key that is in use keeps its plan, or the quota that this process has given it.
            if saved.rule.scope == Scope::Key && entry.rule().scope != Scope::Key {
                entry = self.change_rule(shard, probe, entry, own_rule, wakeups)?;
            }
            let (index, slot, rule) = (entry.index(), entry.slot(), entry.rule());
            let kept = shard.kept(index);
            let merge = |account: &mut OpenAccount<'_>| saved.merge_into(account, kept, read);
            let merge = &mut OnHeap::<_, false>(merge);
            let timed = driver::run(slot, rule, self.time(), merge, Miss::NotTried, wakeups);
            let (kept, _) = timed.ok_or(Retry::Now)?;
            shard.set_kept([index; 2], &kept);
            Ok(())
        });
    }

    /// Adds a key that is not in the shard, which has room for it.
    fn add_saved(
        &self,
        shard: &mut Locked<'_, K, Buckets>,
        probe: &mut Probe<'_, K, K>,
        saved: &mut Saved<'_>,
        now: Now,
        is_from_floor: bool,
    ) -> Result<(), Retry> {
        let own_rule = Some(saved.rule).filter(|rule| rule.scope != Scope::Limiter);
        let (rule, Held { bucket, kept }) = (own_rule.unwrap_or(shard.rule()), &mut *saved.held);
        probe.prepare();
        // The last step that can ask for another attempt, so what was saved may change after it.
        let reservation = self.reserve(rule)?;
        if !Arc::ptr_eq(saved.rule, rule) {
            *kept = Change::new(saved.rule, rule, now.mono, false).apply(bucket, kept, now);
        }
        let floor = (!shard.floor().is_empty())
            .then(|| shard.floor().start(rule, now))
            .flatten();
        let is_from_floor = is_from_floor || floor.is_some();
        if let Some(mut floor) = floor {
            bucket.lower_to(&mut floor, rule, now);
        }
        let arrival = Arrival {
            own_rule: own_rule.cloned(),
            reservation,
            is_from_floor,
        };

        let entry = shard.insert(probe, arrival, |entry| {
            if !kept.is_empty() {
                entry.fix();
            }
            Account::word_for(std::mem::take(bucket), rule, now, entry.slot().rest)
        });
        shard.set_kept([entry.index(); 2], kept);
        Ok(())
    }

    /// Keys hash otherwise here, so every shard gets the lowest of all the floors.
    fn restore_floors(&self, snapshot: &Snapshot, common: &Rule) -> Result<(), Error> {
        let (mut lowest, now) = (Floor::default(), snapshot.now);
        let mut saved_rule = None;
        let lower = |(), Saved { owner, rule, held }: Saved<'_>| {
            saved_rule = (rule.scope == Scope::Limiter)
                .then(|| rule.clone())
                .or(saved_rule.take());
            for (meter, mut state) in rule.meters().iter().zip(held.bucket.states.drain(..)) {
                let Owner::LimitFloor {
                    lasts,
                    other_windows: spent,
                } = owner
                else {
                    lowest.lower_to_state(meter, &mut state, now);
                    continue;
                };
                let (meter, until) = (meter.clone(), now.mono.saturating_add(lasts));
                let other_windows = Plateau { spent, until };
                lowest.merge(
                    &mut LimitFloor {
                        meter,
                        state,
                        other_windows,
                        until,
                    },
                    now,
                );
            }
            (held.kept.iter())
                .for_each(|kept| lowest.lower_to_state(kept.meter(), &mut kept.state(), now));
        };
        snapshot.each(Part::Floors, |rule| snapshot.compile(rule), |_| (), lower)?;
        if let Some(saved) = &saved_rule {
            lowest.convert(&mut Change::new(saved, common, now.mono, false), now);
        }
        if lowest.settle(now.mono) || snapshot.least_floor.spent(now.mono) > 0 {
            self.table.each_floor(|floor| {
                let now = now.at(self.time().now_exact().max(now.mono));
                (lowest.parts().0.iter_mut()).for_each(|limit| floor.merge(limit, now));
                floor.raise_all(lowest.parts().1, now);
                floor.raise_all(snapshot.least_floor, now);
            });
        }
        Ok(())
    }
}
