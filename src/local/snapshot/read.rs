//! Reading a snapshot. All of it is read and checked before any of it is used.
//!
//! It is held as the bytes that it came as, and one record is decoded at a time. Each bucket is played
//! forward on the clock of the limiter that was saved, by the time that the wall clock says has
//! passed. It is then put on this limiter's clock, whose windows are moved to where the saved ones
//! would be.

use std::io::Read;

use super::frames::{Frames, corrupt, invalid};
use super::records::{BucketRecord, BucketsStart, Frame, GivenBy, Owner, QuotaRecord};
use super::usage::{Held, Keepers, MAX_SPENT};
use crate::clock::Timeline;
use crate::local::keyed::Plateau;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::sync::Arc;

/// Times past half of this, 73 years, are taken for corruption. It keeps their sums in range.
const LAST_TIME: u64 = 1 << 62;

pub(super) struct Snapshot {
    /// The present, on this limiter's clock.
    pub(super) now: Now,
    /// The present, on the clock of the limiter that was saved.
    then: Now,
    /// The time from which this limiter's unaligned windows have to count.
    pub(super) start: i64,
    /// What every floor stands for at least.
    pub(super) least_floor: Plateau,
    shards: Vec<Shard>,
}

/// A frame of buckets.
struct Shard {
    payload: Box<[u8]>,
    /// Whether it has any bucket of each [`Part`].
    has: [bool; 3],
}

/// Which of the saved buckets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// A `Limiter`'s, and those of the keys that the cap could not drop.
    Protected,
    Droppable,
    Floors,
}

/// A bucket as it is now, on this limiter's clock.
pub(super) struct Saved<'a> {
    /// With times from now on.
    pub(super) owner: Owner,
    pub(super) rule: &'a Arc<Rule>,
    pub(super) held: &'a mut Held,
}

/// A frame of buckets, decoded as far as its records.
struct Decoded<'a> {
    start: BucketsStart<'a>,
    records: &'a [u8],
    saved_at: Now,
    /// Its quotas, on the clock of the limiter that was saved.
    rules: Vec<Rule>,
}

/// One of a frame's records, with what it refers to.
struct Item<'a> {
    record: &'a mut BucketRecord,
    key: &'a [u8],
    rule: &'a Rule,
    read_at: Now,
}

fn part_of(owner: Owner) -> Part {
    match owner {
        Owner::Key {
            is_droppable: true, ..
        } => Part::Droppable,
        Owner::Key { .. } | Owner::Limiter => Part::Protected,
        Owner::BucketFloor | Owner::LimitFloor { .. } => Part::Floors,
    }
}

fn undecodable() -> Error {
    corrupt("a frame cannot be decoded")
}

/// A frame, and the records after it if it is of buckets.
fn frame(payload: &[u8]) -> Result<(Frame<BucketsStart<'_>>, &[u8]), Error> {
    match postcard::take_from_bytes(payload) {
        Ok(parts @ ((Frame::Buckets(_), _) | (_, []))) => Ok(parts),
        _ => Err(undecodable()),
    }
}

impl QuotaRecord {
    fn compile(&self, saved_at: Now) -> Result<Rule, Error> {
        let unusable = |error| invalid(format_args!("a quota in it cannot be used here: {error}"));
        let quota: Quota = self.text.parse().map_err(unusable)?;
        let scope = match self.given_by {
            GivenBy::Limiter => Scope::Limiter,
            GivenBy::SetKeyQuota => Scope::Key,
            GivenBy::Call => Scope::Call,
        };
        if self.start.unsigned_abs().max(saved_at.mono) >= LAST_TIME {
            return Err(corrupt("its times are out of range"));
        }
        Rule::new(&quota, scope, saved_at, self.start).map_err(unusable)
    }
}

impl<'a> Decoded<'a> {
    fn new(start: BucketsStart<'a>, records: &'a [u8]) -> Result<Self, Error> {
        let saved_at = Now {
            mono: start.time,
            wall: start.unix_time,
        };
        let rules = start.quotas.iter().map(|record| record.compile(saved_at));
        let rules: Vec<_> = rules.collect::<Result<_, _>>()?;
        Ok(Self {
            start,
            records,
            saved_at,
            rules,
        })
    }

    /// For the kept counts in it.
    fn keepers(&self) -> Keepers {
        Keepers::new(
            self.saved_at,
            self.rules.first().map_or(0, |rule| rule.start),
        )
    }

    /// Decodes each record in turn. It is not generic, so that the decoder is built once, and in line.
    fn each(&self, visit: &mut dyn FnMut(Item<'_>) -> Result<(), Error>) -> Result<(), Error> {
        let (mut keys, saved_at) = (self.start.keys, self.saved_at);
        let mut records = postcard::Deserializer::from_bytes(self.records);
        let record = &mut BucketRecord::default();
        for _ in 0..self.start.buckets {
            record.read(&mut records).map_err(|_| undecodable())?;
            let key = match record.owner {
                Owner::Key { bytes, .. } => keys.split_off(..bytes as usize),
                Owner::LimitFloor { other_windows, .. } if other_windows > MAX_SPENT => None,
                _ => Some(&[][..]),
            };
            let rule = self.rules.get(record.quota as usize);
            visit(Item {
                key: key.ok_or_else(|| corrupt("a bucket's owner is out of range"))?,
                rule: rule.ok_or_else(|| corrupt("a bucket has no quota"))?,
                read_at: saved_at.at(saved_at.mono.saturating_add(record.delay).min(LAST_TIME)),
                record,
            })?;
        }
        matches!(records.finalize(), Ok([]))
            .then_some(())
            .ok_or_else(undecodable)
    }

    /// Checks every record, and says whether there is any of each [`Part`].
    fn check(&self, is_key: Option<fn(&[u8]) -> bool>) -> Result<[bool; 3], Error> {
        let (mut keepers, mut has) = (self.keepers(), [false; 3]);
        self.each(&mut |item| {
            let BucketRecord { owner, state, .. } = &*item.record;
            if !state.suits(item.rule, &mut keepers, item.read_at) {
                let quota = item.rule.quota();
                return Err(corrupt(format_args!(
                    "a bucket does not suit its quota, `{quota}`"
                )));
            } else if matches!(owner, Owner::Key { .. })
                && !is_key.is_some_and(|is_key| is_key(item.key))
            {
                return Err(invalid("its keys are of another type than this limiter's"));
            }
            has[part_of(*owner) as usize] = true;
            Ok(())
        })?;
        Ok(has)
    }
}

impl Snapshot {
    /// `is_key` says whether some bytes are a key of this limiter's, if it has keys.
    pub(super) fn read(
        input: impl Read,
        time: &Timeline,
        is_key: Option<fn(&[u8]) -> bool>,
    ) -> Result<Self, Error> {
        let mut frames = Frames::open(input)?;
        match frame(frames.read()?)?.0 {
            Frame::Head { is_keyed } if is_keyed == is_key.is_some() => {}
            Frame::Head { is_keyed: true } => return Err(invalid("it is of a `KeyedLimiter`")),
            Frame::Head { .. } => return Err(invalid("it is of a `Limiter`, which has no keys")),
            _ => return Err(corrupt("it has no head")),
        }
        let (mut shards, mut least_floor) = (Vec::new(), Plateau::default());
        let (end, unix_end, start) = loop {
            let payload = frames.read()?;
            let (frame, records) = frame(payload)?;
            match frame {
                Frame::Buckets(start) => {
                    let (has, payload) =
                        (Decoded::new(start, records)?.check(is_key)?, payload.into());
                    shards.push(Shard { payload, has });
                }
                Frame::End {
                    time,
                    unix_time,
                    start,
                } => break (time, unix_time, start),
                Frame::Remainder { spent, until, .. } if spent <= MAX_SPENT => {
                    least_floor = Plateau { spent, until };
                }
                Frame::Remainder { .. } => return Err(corrupt("a floor is out of range")),
                Frame::TimingsDiffer => {}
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
        least_floor.until = (now.mono).saturating_add(least_floor.until.saturating_sub(then.mono));
        Ok(Self {
            now: Now { wall, ..now },
            then,
            start: start + (now.mono as i64 - then.mono as i64),
            least_floor,
            shards,
        })
    }

    /// Calls `visit` with each bucket of `part` that holds anything, and with what `decode_key` has made
    /// of its key a little earlier. `compile` gives a saved rule's twin on this limiter's clock.
    pub(super) fn each<K>(
        &self,
        part: Part,
        compile: impl Fn(&Rule) -> Result<Arc<Rule>, Error>,
        decode_key: impl Fn(&[u8]) -> K,
        mut visit: impl FnMut(K, Saved<'_>),
    ) -> Result<(), Error> {
        let (mut keepers, held) = (Keepers::new(self.now, self.start), &mut Held::default());
        for shard in self.shards.iter().filter(|shard| shard.has[part as usize]) {
            let (Frame::Buckets(start), records) = frame(&shard.payload)? else {
                continue;
            };
            let decoded = Decoded::new(start, records)?;
            let rules: Vec<_> = (decoded.rules.iter().map(&compile)).collect::<Result<_, _>>()?;
            let mut old_keepers = decoded.keepers();
            decoded.each(&mut |item| {
                let Item {
                    record,
                    key,
                    rule: old,
                    read_at,
                } = item;
                if part_of(record.owner) != part {
                    return Ok(());
                }
                let (key, rule) = (decode_key(key), &rules[record.quota as usize]);
                let then = Now {
                    mono: self.then.mono.max(read_at.mono),
                    wall: self.then.wall.max(read_at.wall),
                };
                (held.load(&record.state, old, &mut old_keepers, read_at)).expect("it was checked");
                held.store(&mut record.state, old, then);
                (held.load(&record.state, rule, &mut keepers, self.now))
                    .expect("it was made from a bucket under that quota");
                let mut owner = record.owner;
                if let Owner::LimitFloor { lasts, .. } = &mut owner {
                    *lasts = lasts.saturating_sub(then.mono - read_at.mono);
                } else if rule.scope != Scope::Key
                    && held.kept.is_empty()
                    && held.bucket.is_idle(rule, self.now)
                {
                    return Ok(());
                }
                visit(key, Saved { owner, rule, held });
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(super) fn has(&self, part: Part) -> bool {
        self.shards.iter().any(|shard| shard.has[part as usize])
    }

    /// A saved rule, compiled for this limiter's clock.
    pub(super) fn compile(&self, saved: &Rule) -> Result<Arc<Rule>, Error> {
        Rule::new(&saved.quota(), saved.scope, self.now, self.start).map(Arc::new)
    }
}
