//! What a shard remembers of the keys that it dropped at the cap: for each kind and period of limit,
//! the most that any of them had spent. It refills, and new keys start from it.
//!
//! A floor stands for spent tokens and nothing else, and no floor passes tokens to another.

use crate::local::account::Account;
use crate::model::algorithm::{Balance, TOKEN, Usage};
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::limits::Limits;
use crate::model::meter::{Meter, State};
use crate::model::packed::{Effect, Work, run_on_words};
use crate::model::quota::{Kind, Limit};
use crate::model::rule::{MAX_WIDTH, Rule};
use crate::model::time::Now;
use crate::raw::slot::{Rest, Word};
use crate::sync::AtomicU64;

/// The most kinds and periods that have a floor of their own. Any others share one.
const MAX_LIMITS: usize = 32;

/// It is usually empty.
#[derive(Clone, Default)]
pub(crate) struct Floor {
    limits: Vec<LimitFloor>,
    /// For the limits that have no floor of their own.
    others: Plateau,
    /// When it was last lowered. A new key's limit refills from then at its own pace.
    lowered: Now,
}

/// The floor for the limits of one kind and period.
#[derive(Clone)]
pub(crate) struct LimitFloor {
    /// Of those limits, the one that remembers the most.
    pub(crate) meter: Meter,
    pub(crate) state: State,
    /// For the limits whose windows start at other times than the meter's.
    pub(crate) other_windows: Plateau,
    /// When all the keys that it stands for are full.
    pub(crate) until: u64,
}

/// Tokens that do not refill, but all come back at one time.
#[derive(Clone, Copy, Default)]
pub(crate) struct Plateau {
    /// In [`TOKEN`]s.
    pub(crate) spent: u128,
    pub(crate) until: u64,
}

impl Plateau {
    pub(crate) fn spent(self, now: u64) -> u128 {
        if now < self.until { self.spent } else { 0 }
    }

    pub(crate) fn raise(&mut self, other: Self, now: u64) {
        self.spent = self.spent(now).max(other.spent(now));
        self.until = self.until.max(other.until);
    }
}

/// Whether `new` forgets what is spent no sooner than `old`, and has room for as much.
fn remembers_more(new: &Limit, old: &Limit) -> bool {
    match new.family() {
        // These can count any amount, and the lowest rate keeps it longest.
        Kind::Bucket | Kind::Stepped => new.count() < old.count(),
        _ => new.count() > old.count(),
    }
}

impl LimitFloor {
    /// What it stands for. None of that is debt, even beyond the meter's burst.
    #[inline]
    fn usage(&mut self, now: Now) -> Usage {
        let mut usage = self.meter.usage(&mut self.state, now);
        usage.burst = u64::MAX;
        usage
    }

    fn lower_to(&mut self, usage: &Usage, now: Now) {
        (self.meter).open(&mut self.state, now, true, |balance| {
            balance.lower_to(usage)
        });
    }
}

/// Takes from limits, which are full when a floor was last lowered, what it stands for at a later time.
struct Start<'a>(&'a mut Floor, u64);

impl Work for Start<'_> {
    type Output = ();

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<()> {
        let (floor, now, lowered) = (&mut *self.0, self.1, limits.now());
        limits.each(
            true,
            #[inline(always)]
            |_, meter, balance| {
                let plateau = match floor.position(&meter.limit).map(|at| &mut floor.limits[at]) {
                    Some(own) if now < own.until => {
                        balance.adopt(&own.usage(lowered));
                        own.other_windows
                    }
                    Some(_) => return,
                    None => floor.others,
                };
                let spent = plateau.spent(now).min(u128::from(balance.burst()) * TOKEN);
                if spent > 0 {
                    balance.spend_up_to(spent);
                }
            },
        );
        Some(())
    }
}

impl Floor {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.limits.is_empty() && self.others.until == 0
    }

    fn position(&self, limit: &Limit) -> Option<usize> {
        (self.limits.iter()).position(|floor| floor.meter.limit.has_kind_and_period_of(limit))
    }

    /// Makes it no better off than a limit with this `balance` would be without its debt.
    #[inline]
    pub(crate) fn lower_to(&mut self, meter: &Meter, balance: &dyn Balance, now: Now) {
        let mut usage = balance.usage();
        let until = if usage.debt() == 0 {
            balance.full_at(now.mono)
        } else {
            usage = usage.without_debt();
            meter.full_at(&mut meter.adopt(&usage, now), now)
        };
        self.add(meter, &usage, until, now);
    }

    /// The same, for a limit with this `state`.
    pub(crate) fn lower_to_state(&mut self, meter: &Meter, state: &mut State, now: Now) {
        meter.open(state, now, false, |balance| {
            self.lower_to(meter, balance, now)
        });
    }

    /// Makes it no better off than `other` is, which may be another shard's.
    #[cfg(feature = "snapshot")]
    pub(crate) fn merge(&mut self, other: &mut LimitFloor, now: Now) {
        let usage = other.usage(now);
        self.add(&other.meter.clone(), &usage, other.until, now);
        self.raise(&other.meter.limit, other.other_windows, now);
    }

    fn add(&mut self, meter: &Meter, usage: &Usage, until: u64, now: Now) {
        // A limit with a count of 0 has nothing to remember.
        if usage.spent == 0 || meter.limit.count() == 0 {
            return;
        }
        if now.mono >= self.lowered.mono {
            self.lowered = now;
        }
        // A limit that has had to share must not leave behind what it put there.
        let has_room = self.limits.len() < MAX_LIMITS && self.others.spent(now.mono) == 0;
        let mut position = self.position(&meter.limit);
        if has_room && position.is_none() {
            position = Some(self.limits.len());
            let (meter, state, other_windows) =
                (meter.clone(), meter.full(now), Plateau::default());
            self.limits.push(LimitFloor {
                meter,
                state,
                other_windows,
                until,
            });
        }
        let floor = position.map(|at| &mut self.limits[at]);
        let Some(floor) = floor.filter(|floor| floor.meter.limit.is_like(&meter.limit)) else {
            let spent = usage.spent;
            return self.raise(&meter.limit, Plateau { spent, until }, now);
        };
        if remembers_more(&meter.limit, &floor.meter.limit) {
            let before = floor.usage(now);
            (floor.meter, floor.state) = (meter.clone(), meter.full(now));
            floor.lower_to(&before, now);
        }
        floor.lower_to(usage, now);
        floor.until = floor.until.max(until);
    }

    fn raise(&mut self, limit: &Limit, plateau: Plateau, now: Now) {
        match self.position(limit).map(|at| &mut self.limits[at]) {
            Some(floor) => {
                floor.other_windows.raise(plateau, now.mono);
                floor.until = floor.until.max(plateau.until);
            }
            None => self.others.raise(plateau, now.mono),
        }
    }

    /// Makes every limit's floor at least as deep as `plateau`.
    #[cfg(feature = "snapshot")]
    pub(crate) fn raise_all(&mut self, plateau: Plateau, now: Now) {
        if plateau.spent(now.mono) == 0 {
            return;
        }
        self.lowered = now;
        self.others.raise(plateau, now.mono);
        for limit in Vec::from_iter(self.limits.iter().map(|floor| floor.meter.limit)) {
            self.raise(&limit, plateau, now);
        }
    }

    /// What the floor for `limit` stands for, in [`TOKEN`]s.
    pub(crate) fn spent(&mut self, limit: &Limit, now: Now) -> u128 {
        match self.position(limit).map(|at| &mut self.limits[at]) {
            Some(floor) => {
                (floor.meter.spent(&mut floor.state, now)).max(floor.other_windows.spent(now.mono))
            }
            None => self.others.spent(now.mono),
        }
    }

    /// What a new key under `rule` starts as, unless that is a full bucket. `now` has its wall time.
    pub(crate) fn start(&mut self, rule: &Rule, now: Now) -> Option<Bucket> {
        let (mut bucket, lowered) = (Bucket::full(rule, self.lowered), self.lowered);
        Start(self, now.mono).run(&mut bucket.limits(rule, lowered));
        (!bucket.is_idle(rule, now)).then_some(bucket)
    }

    /// The first word of a slot with that bucket, which may be full. It writes the slot's further words.
    #[inline(never)]
    pub(crate) fn start_word(
        &mut self,
        rule: &Rule,
        now: Now,
        rest: &[AtomicU64],
    ) -> Word<Account> {
        let (mut words, lowered) = ([0; MAX_WIDTH], self.lowered);
        if rule.width().is_some()
            && let Effect::Wrote(()) = run_on_words(
                rule,
                &[0; MAX_WIDTH],
                &mut words,
                lowered,
                &mut Start(self, now.mono),
            )
        {
            rest.write(&words[1..]);
            return Word::packed(words[0]);
        }
        let bucket = self
            .start(rule, now)
            .unwrap_or_else(|| Bucket::full(rule, now));
        Account::word_for(bucket, rule, now, rest)
    }

    /// Takes the keys that were dropped through a change of the limiter's quota, as those that are
    /// held go through it.
    pub(crate) fn convert(&mut self, change: &mut Change<'_>, now: Now) {
        let (old, new) = (change.old_rule(), change.new_rule());
        if let Some(mut bucket) = self
            .start(old, now)
            .filter(|_| !old.limits().eq(new.limits()))
        {
            change.apply(&mut bucket, &[], now);
            for (meter, state) in new.meters().iter().zip(&mut bucket.states) {
                self.lower_to_state(meter, state, now);
            }
        }
    }

    /// Drops what has refilled, and says whether anything is left.
    pub(crate) fn settle(&mut self, now: u64) -> bool {
        self.limits.retain(|floor| now < floor.until);
        if self.limits.is_empty() {
            self.limits = Vec::new();
        }
        if self.others.spent(now) == 0 {
            self.others = Plateau::default();
        }
        !self.is_empty()
    }

    #[cfg(feature = "snapshot")]
    pub(crate) fn parts(&mut self) -> (&mut [LimitFloor], Plateau) {
        (&mut self.limits, self.others)
    }
}
