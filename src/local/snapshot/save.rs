//! Writing a snapshot.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use super::frames::{Frames, cannot_write, decode, encode};
use super::records::{
    BucketRecord, Buckets, Frame, GivenBy, Owner, QuotaRecord, StateRecord, UsageRecord,
};
use crate::clock::Timeline;
use crate::local::access::Access;
use crate::local::account::{OpenAccount, Wakeups};
use crate::local::driver::{self, Miss, Operation};
use crate::local::keyed::{self, KeyedLimiter, Plateau};
use crate::local::limiter::Limiter;
use crate::model::error::{Error, ErrorKind};
use crate::model::kept::{self, Kept, KeptCounts};
use crate::model::limits::Limits;
use crate::model::packed::Work;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::sync::Arc;
use crate::table::{Key, Locked, is_well_known};

/// A bucket's record, and the quota that it is under if that is asked for.
struct Record<'a>(Option<&'a mut Option<QuotaRecord>>);

impl Record<'_> {
    fn of(&mut self, limits: &mut impl Limits, blocked_for: u64) -> (StateRecord, Now) {
        if let Some(quota) = &mut self.0 {
            **quota = Some(QuotaRecord::of(limits.rule()));
        }
        (StateRecord::of(limits, blocked_for), limits.now())
    }
}

impl Work for Record<'_> {
    type Output = (StateRecord, Now);

    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output> {
        Some(self.of(limits, 0))
    }
}

impl Operation for Record<'_> {
    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output {
        let blocked_for = account.bucket.blocked_for(account.now);
        self.of(
            &mut account.bucket.limits(account.rule, account.now),
            blocked_for,
        )
    }
}

impl QuotaRecord {
    fn of(rule: &Rule) -> Self {
        Self {
            text: rule.quota().to_string(),
            given_by: match rule.scope {
                Scope::Limiter => GivenBy::Limiter,
                Scope::Key => GivenBy::SetKeyQuota,
                Scope::Call => GivenBy::Call,
            },
            start: rule.start,
        }
    }
}

impl Buckets {
    fn starting_now(time: &Timeline) -> Self {
        let now = time.moment(time.now_exact(), true);
        Self {
            time: now.mono,
            unix_time: now.wall,
            ..Self::default()
        }
    }

    fn add_quota(&mut self, rule: &Rule) -> usize {
        self.quotas.push(QuotaRecord::of(rule));
        self.quotas.len() - 1
    }

    fn push(
        &mut self,
        owner: Owner,
        quota: usize,
        (mut state, read): (StateRecord, Now),
        kept: &[Kept],
        time: &Timeline,
    ) {
        state.set_kept(kept, time.moment(read.mono, !kept.is_empty()));
        self.buckets.push(BucketRecord {
            owner,
            quota: quota as u32,
            delay: read.mono.saturating_sub(self.time),
            state,
        });
    }
}

fn end(mut frames: Frames<impl Write>, time: &Timeline, start: i64) -> Result<(), Error> {
    let Buckets {
        time, unix_time, ..
    } = Buckets::starting_now(time);
    frames.write(&Frame::End {
        time,
        unix_time,
        start,
    })?;
    frames.finish()
}

/// Writes a file beside `path` that only its owner can read, and then renames it to `path`.
fn replace_file(
    path: &Path,
    save: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
) -> Result<(), Error> {
    let failed = |cause: io::Error| {
        cannot_write(io::Error::new(
            cause.kind(),
            format!("{}: {cause}", path.display()),
        ))
    };
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    let file = NamedTempFile::with_prefix_in(".penstock", folder).map_err(failed)?;
    save(&mut BufWriter::new(file.as_file()))?;
    file.as_file().sync_all().map_err(failed)?;
    file.persist(path).map_err(|error| failed(error.error))?;
    // Until its folder is on disk, a power cut could bring the old file back.
    #[cfg(unix)]
    std::fs::File::open(folder)
        .and_then(|folder| folder.sync_all())
        .map_err(failed)?;
    Ok(())
}

impl Limiter {
    /// Writes the bucket's state, for [`restore`](Self::restore). Waiters are not part of it.
    pub fn save(&self, output: impl Write) -> Result<(), Error> {
        let (time, mut quota) = (self.bucket.timeline(), None);
        let (mut frames, mut buckets) = (Frames::create(output)?, Buckets::starting_now(time));
        // The counts are read on both sides, since a change of quota may come in between.
        let kept_before = self.bucket.single.kept().clone();
        let read = self.bucket.run(Record(Some(&mut quota)));
        let mut kept = KeptCounts::from(&self.bucket.single.kept()[..]);
        let now = time.moment(read.1.mono, true);
        (kept_before.into_iter()).for_each(|count| kept::add(&mut kept, count, now));
        buckets.quotas.extend(quota);
        buckets.push(Owner::Limiter, 0, read, &kept, time);
        let start = buckets.quotas[0].start;
        frames.write(&Frame::Head { is_keyed: false })?;
        frames.write(&Frame::Buckets(buckets))?;
        end(frames, time, start)
    }

    /// [Saves](Self::save) to a file that only its owner can read. The file is replaced in one step,
    /// so a kill at any moment leaves the old one or the new, and perhaps a temporary file beside it
    /// whose name starts with `.penstock`.
    pub fn save_to_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        replace_file(path.as_ref(), |output| self.save(output))
    }
}

impl<K: Key + Serialize + DeserializeOwned> KeyedLimiter<K> {
    /// Writes every key and its state, for [`restore`](Self::restore), while decisions go on.
    ///
    /// Each key is saved as it is at some moment during the call, without its waiters. The keys are
    /// written as they are, so if they are secrets, so is the snapshot.
    ///
    /// It copies one shard at a time, and encodes and writes with no lock held. A call that needs
    /// that shard's lock, as one for a new key may, waits for the copy.
    ///
    /// It fails if a key would not come back as itself. The encoding does not describe its fields,
    /// so serde's `untagged`, `tag`, `flatten` and `skip_serializing_if` cannot be used on a key.
    pub fn save(&self, output: impl Write) -> Result<(), Error> {
        let (mut frames, time) = (Frames::create(output)?, self.keys.time());
        frames.write(&Frame::Head { is_keyed: true })?;
        let copy = &mut ShardCopy {
            buckets: Buckets::default(),
            keys: Vec::new(),
            others: Plateau::default(),
        };
        self.keys.table.each_shard(
            copy,
            |shard, from, copy, wakeups| copy.fill(shard, from, time, wakeups),
            |copy| frames.write(&copy.take_frame()?),
        )?;
        let Plateau { spent, until } = copy.others;
        if spent > 0 {
            frames.write(&Frame::Remainder {
                spent,
                debt: 0,
                until,
                blocked_until: 0,
            })?;
        }
        end(frames, time, self.keys.table.rule().start)
    }

    /// [Saves](Self::save) to a file that only its owner can read. The file is replaced in one step,
    /// so a kill at any moment leaves the old one or the new, and perhaps a temporary file beside it
    /// whose name starts with `.penstock`.
    pub fn save_to_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        replace_file(path.as_ref(), |output| self.save(output))
    }
}

/// What is copied of one shard under its lock.
struct ShardCopy<K> {
    /// The records of the keys, and then of the floors.
    buckets: Buckets,
    keys: Vec<K>,
    /// The floor for the limits that have none of their own, in all the shards so far.
    others: Plateau,
}

impl<K: Key + Serialize + DeserializeOwned> ShardCopy<K> {
    /// Copies the shard's keys from the hash `from` on.
    fn fill(
        &mut self,
        mut shard: Locked<'_, K, keyed::Buckets>,
        from: u64,
        time: &Timeline,
        wakeups: &mut Wakeups,
    ) {
        let (buckets, mut numbers) = (&mut self.buckets, ahash::AHashMap::new());
        *buckets = Buckets::starting_now(time);
        for entry in shard.entries(from) {
            let index = entry.index();
            let (rule, record) = (entry.rule(), &mut Record(None));
            let timed = driver::run(entry.slot(), rule, time, record, Miss::NotTried, wakeups);
            if let Some((read, _)) = timed {
                let quota =
                    *(numbers.entry(Arc::as_ptr(rule))).or_insert_with(|| buckets.add_quota(rule));
                let owner = Owner::Key {
                    bytes: 0,
                    is_droppable: shard.is_droppable(index),
                };
                buckets.push(owner, quota, read, shard.kept(index), time);
                self.keys.push(shard.key(entry));
            }
        }
        let (now, common) = (time.moment(time.now_exact(), true), shard.rule());
        // This says which quota the floors have to be changed from, if the limiter gets another.
        if let Some(mut bucket) = shard.floor().start(common, now) {
            let (quota, state) = (
                buckets.add_quota(common),
                StateRecord::of(&mut bucket.limits(common, now), 0),
            );
            buckets.push(Owner::BucketFloor, quota, (state, now), &[], time);
        }
        let (floors, others) = shard.floor().parts();
        self.others.raise(others, now.mono);
        for floor in floors.iter_mut().filter(|floor| now.mono < floor.until) {
            let owner = Owner::LimitFloor {
                lasts: floor.until - now.mono,
                other_windows: floor.other_windows.spent(now.mono),
            };
            let (text, start) = (floor.meter.limit.to_string(), common.start);
            buckets.quotas.push(QuotaRecord {
                text,
                given_by: GivenBy::Call,
                start,
            });
            let mut state = StateRecord::default();
            state
                .limits
                .push(UsageRecord::of(floor.meter.usage(&mut floor.state, now)));
            buckets.push(owner, buckets.quotas.len() - 1, (state, now), &[], time);
        }
    }

    /// Encodes the keys, which runs the user's code.
    fn take_frame(&mut self) -> Result<Frame, Error> {
        let mut buckets = std::mem::take(&mut self.buckets);
        for (record, key) in buckets.buckets.iter_mut().zip(self.keys.drain(..)) {
            let before = buckets.keys.len();
            encode(&key, &mut buckets.keys)?;
            if !is_well_known::<K>()
                && decode::<K>(&buckets.keys[before..]).is_none_or(|back| back != key)
            {
                let message = "cannot save a key that would not come back as itself: its type must \
                    not use serde's `untagged`, `tag`, `flatten` or `skip_serializing_if`";
                return Err(Error::new(ErrorKind::Snapshot, message));
            }
            if let Owner::Key { bytes, .. } = &mut record.owner {
                *bytes = (buckets.keys.len() - before) as u32;
            }
        }
        Ok(Frame::Buckets(buckets))
    }
}
