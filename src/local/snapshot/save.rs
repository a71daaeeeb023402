//! Writing a snapshot.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;
use tempfile::NamedTempFile;

use super::frames::{Frames, cannot_write, encode};
use super::records::{BucketRecord, Buckets, Frame, GivenBy, Owner, QuotaRecord, StateRecord};
use crate::clock::Timeline;
use crate::local::access::Access;
use crate::local::account::{OpenAccount, Wakeups};
use crate::local::driver::{self, Miss, Operation};
use crate::local::keyed::{self, KeyedLimiter, Remainder};
use crate::local::limiter::{Handle, Limiter};
use crate::local::operations::OnHeap;
use crate::model::error::Error;
use crate::model::limits::Limits;
use crate::model::packed::Work;
use crate::model::rule::{Rule, Scope};
use crate::table::{Key, Locked};

/// A bucket's record, and the time at which it was read.
struct Record;

impl Work for Record {
    type Output = (StateRecord, u64);

    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output> {
        Some((StateRecord::of_limits(limits), limits.now().mono))
    }
}

impl Operation for Record {
    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output {
        (
            StateRecord::of(account.bucket, account.rule, account.now),
            account.now.mono,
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

    fn push(&mut self, owner: Owner, quota: usize, (state, time): (StateRecord, u64)) {
        self.buckets.push(BucketRecord {
            owner,
            quota: quota as u32,
            delay: time.saturating_sub(self.time),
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
        let bucket = Handle(self);
        let (mut frames, mut buckets) = (
            Frames::create(output)?,
            Buckets::starting_now(bucket.timeline()),
        );
        let (quota, state) = bucket.run(OnHeap::<_, false>(|account: &mut OpenAccount<'_>| {
            (QuotaRecord::of(account.rule), Record.on_heap(account))
        }));
        let start = quota.start;
        buckets.quotas.push(quota);
        buckets.push(Owner::Limiter, 0, state);
        frames.write(&Frame::Head { is_keyed: false })?;
        frames.write(&Frame::Buckets(buckets))?;
        end(frames, bucket.timeline(), start)
    }

    /// [Saves](Self::save) to a file that only its owner can read. The file is replaced in one step,
    /// so a kill at any moment leaves the old one or the new.
    pub fn save_to_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        replace_file(path.as_ref(), |output| self.save(output))
    }
}

impl<K: Key + Serialize> KeyedLimiter<K> {
    /// Writes every key and its state, for [`restore`](Self::restore), while decisions go on.
    ///
    /// Each key is saved as it is at some moment during the call. The keys are written as they are,
    /// so if they are secrets, so is the snapshot.
    pub fn save(&self, output: impl Write) -> Result<(), Error> {
        let mut frames = Frames::create(output)?;
        frames.write(&Frame::Head { is_keyed: true })?;
        let mut worst: Option<Remainder> = None;
        let copy = |mut shard: Locked<'_, K, keyed::Buckets>, from, wakeups: &mut Wakeups| {
            worst = (worst.into_iter().chain(shard.floor().remainder())).reduce(Remainder::and);
            copy_shard(shard, from, self.keys.time(), wakeups)
        };
        self.keys.table.each_shard(copy, |(mut buckets, keys)| {
            for (record, key) in buckets.buckets.iter_mut().zip(keys) {
                let before = buckets.keys.len();
                encode(&key, &mut buckets.keys)?;
                if let Owner::Key { bytes, .. } = &mut record.owner {
                    *bytes = (buckets.keys.len() - before) as u32;
                }
            }
            frames.write(&Frame::Buckets(buckets))
        })?;
        if let Some(Remainder {
            spent,
            debt,
            until,
            blocked_until,
        }) = worst
        {
            frames.write(&Frame::Remainder {
                spent,
                debt,
                until,
                blocked_until,
            })?;
        }
        if self.keys.table.contents.timings.differ() {
            frames.write(&Frame::TimingsDiffer)?;
        }
        end(frames, self.keys.time(), self.keys.table.rule().start)
    }

    /// [Saves](Self::save) to a file that only its owner can read. The file is replaced in one step,
    /// so a kill at any moment leaves the old one or the new.
    pub fn save_to_file(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        replace_file(path.as_ref(), |output| self.save(output))
    }
}

/// The records of a shard's keys from the hash `from` on, and then of its floor; and those keys.
fn copy_shard<K: Key>(
    mut shard: Locked<'_, K, keyed::Buckets>,
    from: u64,
    time: &Timeline,
    wakeups: &mut Wakeups,
) -> (Buckets, Vec<K>) {
    let (mut buckets, mut keys) = (Buckets::starting_now(time), Vec::new());
    let mut numbers = ahash::AHashMap::new();
    let mut number = |rule: &Rule, buckets: &mut Buckets| {
        *numbers.entry(std::ptr::from_ref(rule)).or_insert_with(|| {
            buckets.quotas.push(QuotaRecord::of(rule));
            buckets.quotas.len() - 1
        })
    };
    for (index, key, entry) in shard.entries(from) {
        let slot = (entry.slot(), &**entry.rule());
        if let Some((state, _)) = driver::run(slot, time, (&mut Record, Miss::NotTried), wakeups) {
            let (quota, is_latecomer) = (
                number(entry.rule(), &mut buckets),
                shard.is_latecomer(index),
            );
            buckets.push(
                Owner::Key {
                    bytes: 0,
                    is_latecomer,
                },
                quota,
                state,
            );
            keys.push(key);
        }
    }
    let now = time.moment(time.now_exact(), true);
    for (rule, floor) in shard.floor().buckets() {
        let quota = number(rule, &mut buckets);
        buckets.push(
            Owner::Floor,
            quota,
            (StateRecord::of(floor, rule, now), now.mono),
        );
    }
    (buckets, keys)
}
