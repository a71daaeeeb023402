//! Between a bucket and its record, which depends on no clock and on no encoding in words.

use std::time::Duration;

use super::frames::corrupt;
use super::records::{EarlierRecord, RoleRecord, StateRecord, UsageRecord};
use crate::model::algorithm::{Balance, Dates, TOKEN, Usage};
use crate::model::bucket::Bucket;
use crate::model::earlier::{Earlier, Role, token_bucket};
use crate::model::error::Error;
use crate::model::limits::Limits;
use crate::model::meter::{Meter, State};
use crate::model::quota::{Kind, Limit, Quota};
use crate::model::rule::Rule;
use crate::model::time::Now;

/// No state holds more tokens than this, debt included.
const MAX_TOKENS: u64 = 1 << 61;
/// Nor has it spent more than this, in [`TOKEN`]s.
pub(super) const MAX_SPENT: u128 = 4 * MAX_TOKENS as u128 * TOKEN;
/// No bucket keeps more earlier limits than this.
const MAX_EARLIER: usize = 4_096;

impl UsageRecord {
    fn of(balance: &dyn Balance) -> Self {
        let usage = balance.usage();
        match usage.dates {
            Dates::Unknown => Self::Spent(usage.spent),
            Dates::Windows {
                previous, current, ..
            } => Self::Sliding { previous, current },
            Dates::Entries(ref entries) => Self::Log {
                entries: entries.to_vec(),
                debt: (usage.debt() / TOKEN) as u64,
            },
        }
    }

    /// Whether a bucket under `limit` could have left it.
    fn suits(&self, limit: &Limit) -> bool {
        let kind = if limit.count() == 0 {
            Kind::Bucket
        } else {
            limit.kind()
        };
        match (self, kind) {
            (Self::Sliding { previous, current }, Kind::Sliding) => {
                previous.max(current) <= &(2 * MAX_TOKENS)
            }
            (Self::Log { entries, debt }, Kind::Log) => {
                let held = entries
                    .iter()
                    .try_fold(0u64, |held, entry| held.checked_add(entry.1));
                let has_debt = *debt > 0 && held == Some(limit.count());
                entries.is_sorted_by(|a, b| a.0 >= b.0)
                    && held.is_some_and(|held| held <= limit.count())
                    && (*debt == 0 || has_debt && *debt <= MAX_TOKENS)
            }
            (Self::Spent(spent), kind) => {
                !matches!(kind, Kind::Sliding | Kind::Log) && *spent <= MAX_SPENT
            }
            _ => false,
        }
    }

    /// The state that it stands for at `now`, under a meter that it [suits](Self::suits).
    fn state(&self, meter: &Meter, now: Now) -> State {
        let (mut state, burst) = (meter.full(now), meter.limit.burst());
        meter.open(&mut state, now, true, |balance| match *self {
            Self::Spent(spent) => balance.spend_up_to(spent),
            Self::Sliding { previous, current } => {
                let (spent, age, length) = (0, 0, 0);
                let dates = Dates::Windows {
                    previous,
                    current,
                    age,
                    length,
                };
                balance.lower_to(&Usage {
                    spent,
                    burst,
                    dates,
                });
            }
            Self::Log { ref entries, debt } => {
                let (spent, dates) = (
                    u128::from(burst + debt) * TOKEN,
                    Dates::Entries(entries[..].into()),
                );
                balance.adopt(&Usage {
                    spent,
                    burst,
                    dates,
                });
            }
        });
        state
    }
}

impl EarlierRecord {
    fn of(earlier: &mut Earlier, now: Now) -> Self {
        let (limit, is_smooth) = (earlier.meter.limit, earlier.meter.is_smooth());
        let has_missed = earlier.has_missed;
        let text = || (!is_smooth).then(|| limit.to_string());
        Self {
            role: match earlier.role {
                Role::Ceiling => RoleRecord::Ceiling,
                Role::SetAside(limit) if has_missed => {
                    RoleRecord::SetAsideAndMissed(limit.to_string())
                }
                Role::SetAside(limit) => RoleRecord::SetAside(limit.to_string()),
                Role::Carried => RoleRecord::Carried(text()),
                Role::Source => RoleRecord::Source(text(), has_missed),
            },
            bucket: is_smooth.then(|| (limit.count(), limit.period_nanos(), limit.burst())),
            usage: earlier.open(now, |balance| UsageRecord::of(balance)),
            successor: earlier.successor.map(|index| index as u8),
            kept_for: earlier.until.saturating_sub(now.mono),
        }
    }

    fn earlier(&self, rule: &Rule, now: Now) -> Option<Earlier> {
        let (text, has_missed) = match &self.role {
            RoleRecord::Ceiling => (None, false),
            RoleRecord::SetAside(text) => (Some(text), false),
            RoleRecord::SetAsideAndMissed(text) => (Some(text), true),
            RoleRecord::Carried(text) => (text.as_ref(), false),
            RoleRecord::Source(text, missed) => (text.as_ref(), *missed),
        };
        let limit = match text.map(|text| text.parse::<Quota>()) {
            Some(quota) => Some(
                *quota
                    .ok()
                    .filter(|quota| quota.validate().is_ok())?
                    .limits()
                    .first()?,
            ),
            None => None,
        };
        let meter = match self.bucket {
            Some((count, period, burst)) => {
                let rate = Quota::new(count, Duration::from_nanos(period));
                // A ceiling holds up to twice what a limit can.
                let is_valid = rate.validate().is_ok() && burst / 2 <= rate.limits()[0].max_debt();
                is_valid.then(|| token_bucket(burst, rate.limits()))?
            }
            None => Meter::new(limit?, now, rule.start),
        };
        let successor = self.successor.map(usize::from);
        let present = successor.and_then(|index| rule.meters().get(index));
        let role = match self.role {
            RoleRecord::SetAside(_) | RoleRecord::SetAsideAndMissed(_) => Role::SetAside(limit?),
            RoleRecord::Ceiling => Role::Ceiling,
            RoleRecord::Carried(..) => Role::Carried,
            RoleRecord::Source(..) => Role::Source,
        };
        let is_valid =
            present.is_some() || successor.is_none() && matches!(role, Role::SetAside(_));
        (is_valid && self.usage.suits(&meter.limit)).then(|| Earlier {
            role,
            state: self.usage.state(&meter, now),
            meter,
            successor,
            until: now.mono.saturating_add(self.kept_for),
            has_missed,
        })
    }
}

impl StateRecord {
    pub(super) fn of_limits(limits: &mut impl Limits) -> Self {
        let mut record = Self::default();
        limits.each(false, |_, _, balance| {
            record.limits.push(UsageRecord::of(balance))
        });
        record
    }

    pub(super) fn of(bucket: &mut Bucket, rule: &Rule, now: Now) -> Self {
        Self {
            blocked_for: bucket.blocked_for(now),
            earlier: bucket
                .earlier_mut()
                .iter_mut()
                .map(|earlier| EarlierRecord::of(earlier, now))
                .collect(),
            ..Self::of_limits(&mut bucket.limits(rule, now))
        }
    }

    /// The bucket that it stands for at `now`, or an error if none under `rule` could have left it.
    pub(super) fn bucket(&self, rule: &Rule, now: Now) -> Result<Bucket, Error> {
        let impossible = || {
            corrupt(format_args!(
                "a bucket does not suit its quota, `{}`",
                rule.quota()
            ))
        };
        let limits = || self.limits.iter().zip(rule.meters());
        if self.limits.len() != rule.meters().len()
            || self.earlier.len() > MAX_EARLIER
            || !limits().all(|(usage, meter)| usage.suits(&meter.limit))
        {
            return Err(impossible());
        }
        let mut bucket = Bucket::new(
            limits()
                .map(|(usage, meter)| usage.state(meter, now))
                .collect(),
        );
        if self.blocked_for > 0 {
            bucket.blocked_until = now.mono.saturating_add(self.blocked_for);
        }
        let earlier: Option<_> = self
            .earlier
            .iter()
            .map(|record| record.earlier(rule, now))
            .collect();
        bucket.set_earlier(earlier.ok_or_else(impossible)?);
        Ok(bucket)
    }
}
