//! Between a bucket and its record, which depends on no clock and on no encoding in words.

use std::collections::HashMap;

use super::records::{EarlierRecord, RoleRecord, StateRecord, UsageRecord};
use crate::model::algorithm::{Dates, TOKEN, Usage};
use crate::model::bucket::Bucket;
use crate::model::kept::{self, Keeper, Kept, KeptCounts};
use crate::model::limits::Limits;
use crate::model::meter::{Meter, State};
use crate::model::quota::{Kind, Limit, Quota};
use crate::model::rule::{Rule, Scope};
use crate::model::time::Now;
use crate::sync::Arc;

/// No state holds more tokens than this, debt included.
const MAX_TOKENS: u64 = 1 << 61;
/// Nor has it spent more than this, in [`TOKEN`]s.
pub(super) const MAX_SPENT: u128 = 4 * MAX_TOKENS as u128 * TOKEN;
/// No release has kept more than this of earlier quotas for one bucket.
const MAX_EARLIER: usize = 4_096;

impl UsageRecord {
    #[inline(always)]
    pub(super) fn of(usage: Usage) -> Self {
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
    #[inline]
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

    /// The state that it stands for at `now`. `None` if it does not [suit](Self::suits) the meter.
    fn state(&self, meter: &Meter, now: Now) -> Option<State> {
        let mut state = meter.full(now);
        self.spend(&mut state, meter, now).map(|()| state)
    }

    /// The same, in place of a `state` that is full.
    #[inline]
    fn spend(&self, state: &mut State, meter: &Meter, now: Now) -> Option<()> {
        self.suits(&meter.limit).then_some(())?;
        let burst = meter.limit.burst();
        meter.open(
            state,
            now,
            true,
            #[inline(always)]
            |balance| match *self {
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
            },
        );
        Some(())
    }
}

/// What a record says that a bucket held. One is used for record after record, since moving it costs
/// as much as filling it.
#[derive(Default)]
pub(super) struct Held {
    pub(super) bucket: Bucket,
    pub(super) kept: KeptCounts,
}

/// The limits of kept counts, by their text, each compiled once for one limiter's clock.
pub(super) struct Keepers {
    by_text: HashMap<String, Keeper>,
    now: Now,
    start: i64,
}

impl Keepers {
    /// The limits are compiled at `now`, with unaligned windows that count from `start`.
    pub(super) fn new(now: Now, start: i64) -> Self {
        let by_text = HashMap::new();
        Self {
            by_text,
            now,
            start,
        }
    }

    fn get(&mut self, text: &str) -> Option<&mut Keeper> {
        if !self.by_text.contains_key(text) {
            let quota = text
                .parse::<Quota>()
                .ok()
                .filter(|it| it.limits().len() == 1)?;
            let rule = Rule::new(&quota, Scope::Call, self.now, self.start).ok()?;
            (self.by_text).insert(text.into(), Keeper::new(Arc::new(rule), true));
        }
        self.by_text.get_mut(text)
    }
}

impl StateRecord {
    pub(super) fn of(limits: &mut impl Limits, blocked_for: u64) -> Self {
        let mut record = Self {
            blocked_for,
            ..Self::default()
        };
        limits.each(false, |_, _, balance| {
            record.limits.push(UsageRecord::of(balance.usage()))
        });
        record
    }

    #[inline]
    pub(super) fn set_kept(&mut self, kept: &[Kept], now: Now) {
        self.earlier.clear();
        for kept in kept.iter().filter(|kept| now.mono < kept.until()) {
            self.earlier.push(EarlierRecord {
                role: RoleRecord::SetAside(kept.meter().limit.to_string()),
                bucket: None,
                usage: UsageRecord::of(kept.meter().usage(&mut kept.state(), now)),
                successor: None,
                kept_for: kept.until() - now.mono,
            });
        }
    }

    /// Whether [`Held::load`] would succeed.
    #[inline]
    pub(super) fn suits(&self, rule: &Rule, keepers: &mut Keepers, now: Now) -> bool {
        let mut limits = self.limits.iter().zip(rule.limits());
        self.limits.len() == rule.meters().len()
            && limits.all(|(usage, limit)| usage.suits(limit))
            && (self.earlier.is_empty() || Held::default().load(self, rule, keepers, now).is_some())
    }
}

impl Held {
    /// Writes how it stands at `now` over the `record` that it was loaded from.
    pub(super) fn store(&mut self, record: &mut StateRecord, rule: &Rule, now: Now) {
        record.blocked_for = self.bucket.blocked_for(now);
        self.bucket.limits(rule, now).each(
            false,
            #[inline(always)]
            |index, _, balance| {
                record.limits[index] = UsageRecord::of(balance.usage());
            },
        );
        record.set_kept(&self.kept, now);
    }

    /// Becomes what `record` stands for at `now`. `None` if no bucket under `rule` could have left that.
    pub(super) fn load(
        &mut self,
        record: &StateRecord,
        rule: &Rule,
        keepers: &mut Keepers,
        now: Now,
    ) -> Option<()> {
        if record.limits.len() != rule.meters().len() || record.earlier.len() > MAX_EARLIER {
            return None;
        }
        self.bucket.states.clear();
        for (usage, meter) in record.limits.iter().zip(rule.meters()) {
            self.bucket.states.push(meter.full(now));
            usage.spend(self.bucket.states.last_mut()?, meter, now)?;
        }
        self.bucket.blocked_until = match record.blocked_for {
            0 => 0,
            blocked_for => now.mono.saturating_add(blocked_for),
        };
        self.kept.clear();
        for earlier in &record.earlier {
            match &earlier.role {
                RoleRecord::SetAside(text) | RoleRecord::SetAsideAndMissed(text) => {
                    let keeper = keepers.get(text)?;
                    let meter = &keeper.rule.meters()[0];
                    let mut state = earlier.usage.state(meter, now)?;
                    // 0.2 could keep a token bucket for longer than it said.
                    let to_full = earlier.bucket.map_or(0, |_| meter.full_at(&mut state, now));
                    let until = now.mono.saturating_add(earlier.kept_for).max(to_full);
                    kept::add(&mut self.kept, keeper.keep(0, state, now, until), now);
                }
                RoleRecord::Carried(_) => {
                    let index = usize::from(earlier.successor?);
                    let meter = rule.meters().get(index)?;
                    let usage = meter.usage(&mut earlier.usage.state(meter, now)?, now);
                    meter.open(&mut self.bucket.states[index], now, true, |it| {
                        it.lower_to(&usage)
                    });
                }
                RoleRecord::Ceiling | RoleRecord::Source(..) => {}
            }
        }
        Some(())
    }
}
