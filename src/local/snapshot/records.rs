//! What a snapshot's frames hold. These types are format version 1, in postcard's encoding, so any
//! change but a new last variant needs a new version. `docs/formats.md` describes them for users.
//!
//! Times are nanoseconds on the clock of the limiter that was saved.

use postcard::Deserializer;
use postcard::de_flavors::Slice;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame<B = Buckets> {
    /// The first frame.
    Head {
        is_keyed: bool,
    },
    Buckets(B),
    /// The last frame. `start` is the time from which unaligned windows count.
    End {
        time: u64,
        unix_time: u64,
        start: i64,
    },
    /// What every floor stands for at least, until a time. Amounts are in 2^-60 tokens. Only 0.2
    /// wrote a debt or a block, and they are passed over.
    Remainder {
        spent: u128,
        debt: u128,
        until: u64,
        blocked_until: u64,
    },
    /// Only 0.2 wrote it, and it is passed over.
    TimingsDiffer,
}

/// One shard's buckets, or a `Limiter`'s only one.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Buckets<Keys = Vec<u8>, Records = Vec<BucketRecord>> {
    pub(super) time: u64,
    pub(super) unix_time: u64,
    pub(super) quotas: Vec<QuotaRecord>,
    /// Each key in its own encoding, one after another.
    pub(super) keys: Keys,
    pub(super) buckets: Records,
}

/// The start of that encoding, which ends with the number of the records that follow.
pub(super) type BucketsStart<'a> = Buckets<&'a [u8], usize>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct QuotaRecord {
    pub(super) text: String,
    pub(super) given_by: GivenBy,
    /// The time from which its unaligned windows count.
    pub(super) start: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum GivenBy {
    Limiter,
    SetKeyQuota,
    Call,
}

#[derive(Default, Serialize)]
pub(super) struct BucketRecord {
    pub(super) owner: Owner,
    /// An index into the frame's quotas.
    pub(super) quota: u32,
    /// How long after the frame's time it was read.
    pub(super) delay: u64,
    pub(super) state: StateRecord,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) enum Owner {
    #[default]
    Limiter,
    /// The next `bytes` of the frame's keys, and whether the cap can drop it for having spent little.
    Key { bytes: u32, is_droppable: bool },
    /// A floor as a whole bucket: what a new key under its quota starts as. Only 0.2 wrote one with
    /// a block or a debt, and they are passed over.
    BucketFloor,
    /// The floor for one kind and period, which ends `lasts` later. Under another zone or billing
    /// day, `other_windows` are spent for as long.
    LimitFloor { lasts: u64, other_windows: u128 },
}

#[derive(Default, Serialize)]
pub(super) struct StateRecord {
    /// One for each limit of the quota.
    pub(super) limits: SmallVec<[UsageRecord; 1]>,
    pub(super) blocked_for: u64,
    pub(super) earlier: Vec<EarlierRecord>,
}

impl BucketRecord {
    /// Decodes the next record over this one. Returning it would take as long again, in copies.
    #[inline]
    pub(super) fn read<'a>(
        &mut self,
        from: &mut Deserializer<'a, Slice<'a>>,
    ) -> postcard::Result<()> {
        let Self {
            owner,
            quota,
            delay,
            state:
                StateRecord {
                    limits,
                    blocked_for,
                    earlier,
                },
        } = self;
        *owner = Deserialize::deserialize(&mut *from)?;
        (*quota, *delay) = Deserialize::deserialize(&mut *from)?;
        limits.clear();
        for _ in 0..usize::deserialize(&mut *from)? {
            limits.push(Deserialize::deserialize(&mut *from)?);
        }
        *blocked_for = Deserialize::deserialize(&mut *from)?;
        earlier.clear();
        for _ in 0..usize::deserialize(&mut *from)? {
            earlier.push(Deserialize::deserialize(&mut *from)?);
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum UsageRecord {
    /// What a bucket or a fixed window lacks, debt included, in units of 2^-60 tokens.
    Spent(u128),
    Sliding {
        previous: u64,
        current: u64,
    },
    /// Each entry's age and tokens, oldest first.
    Log {
        entries: Vec<(u64, u64)>,
        debt: u64,
    },
}

/// What an earlier quota left. One that is set aside is a kept count. Only 0.2 wrote any other
/// role, a `bucket` or a `successor`.
#[derive(Serialize, Deserialize)]
pub(super) struct EarlierRecord {
    pub(super) role: RoleRecord,
    /// The count, period and burst of the token bucket that it refills as, if it is one.
    pub(super) bucket: Option<(u64, u64, u64)>,
    pub(super) usage: UsageRecord,
    pub(super) successor: Option<u8>,
    pub(super) kept_for: u64,
}

/// Each but a ceiling has its limit, as text, unless it is `Carried` or a `Source` and a token
/// bucket. A source also says whether it has been too empty to count a grant.
#[derive(Serialize, Deserialize)]
pub(super) enum RoleRecord {
    Ceiling,
    SetAside(String),
    SetAsideAndMissed(String),
    Carried(Option<String>),
    Source(Option<String>, bool),
}
