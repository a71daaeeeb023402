//! Moving a bucket from one quota to another.
//!
//! - A limit that replaces another starts with what the key had spent, up to its own burst, and
//!   with its debt. One that is added starts full, and so does one that replaces a window or a log
//!   with a longer period.
//! - The replaced limit's count is [kept](super::kept) until both would have refilled. A limit of
//!   the same kind and period that comes by then goes on from it.

use core::cmp::{Ordering, Reverse};

use arrayvec::ArrayVec;
use smallvec::SmallVec;

use super::algorithm::TOKEN;
use super::bucket::Bucket;
use super::kept::{Keeper, Kept, KeptCounts, MAX_KEPT};
use super::meter::{Meter, State};
use super::quota::{Kind, Limit, MAX_LIMITS};
use super::rule::Rule;
use super::time::Now;
use crate::sync::Arc;

/// A change from one rule to another, for one bucket or for many.
pub(crate) struct Change<'a> {
    old: &'a Rule,
    new: &'a Rule,
    /// For each new limit, the place of the old one that it replaces.
    replaces: [Option<u8>; MAX_LIMITS],
    /// When the change began. Expiries count from it, so that the keys of a table share theirs.
    began: u64,
    /// The longest that a new limit takes to refill.
    refill: u64,
    keeper: Keeper,
}

/// What one limit, present or kept, has counted.
struct Count<'a> {
    meter: &'a Meter,
    state: State,
    /// Up to the burst, and beyond it, in [`TOKEN`]s.
    spent: u128,
    debt: u128,
    /// Whether a new limit has taken its debt over.
    is_debt_moved: bool,
    kept: Option<&'a Kept>,
}

impl<'a> Count<'a> {
    fn new(meter: &'a Meter, mut state: State, kept: Option<&'a Kept>, now: Now) -> Self {
        let all = meter.spent(&mut state, now);
        let spent = all.min(u128::from(meter.limit.burst()) * TOKEN);
        Self {
            meter,
            state,
            spent,
            debt: all - spent,
            is_debt_moved: false,
            kept,
        }
    }

    fn limit(&self) -> &Limit {
        &self.meter.limit
    }
}

impl<'a> Change<'a> {
    /// A change that begins at the time `began`, and may be applied to many buckets.
    pub(crate) fn new(old: &'a Arc<Rule>, new: &'a Rule, began: u64, is_for_many: bool) -> Self {
        Self {
            old,
            new,
            replaces: pair(old, new),
            began,
            refill: new.limits().map(Limit::refill_nanos).fold(0, u64::max),
            keeper: Keeper::new(old.clone(), is_for_many),
        }
    }

    pub(crate) fn old_rule(&self) -> &'a Rule {
        self.old
    }

    pub(crate) fn new_rule(&self) -> &'a Rule {
        self.new
    }

    /// Puts `bucket` under the new rule, and gives the counts to keep in place of `kept`. `now` has
    /// its wall time.
    pub(crate) fn apply(&mut self, bucket: &mut Bucket, kept: &[Kept], now: Now) -> KeptCounts {
        let present = self.old.meters().iter().zip(bucket.states.drain(..));
        let mut counts = ArrayVec::<_, { MAX_LIMITS + MAX_KEPT }>::new();
        counts.extend(present.map(|(meter, state)| Count::new(meter, state, None, now)));
        let kept = kept.iter().filter(|kept| now.mono < kept.until());
        counts.extend(kept.map(|kept| Count::new(kept.meter(), kept.state(), Some(kept), now)));
        // A full key is the same as none.
        if counts.iter().all(|count| count.spent == 0) {
            bucket.states = Bucket::full(self.new, now).states;
            return KeptCounts::new();
        }
        let mut shown = ArrayVec::<_, MAX_LIMITS>::new();
        for (meter, replaced) in self.new.meters().iter().zip(self.replaces) {
            let mut state = start(meter, replaced.map(usize::from), &mut counts, now);
            shown.push((&meter.limit, meter.spent(&mut state, now)));
            bucket.states.push(state);
        }
        let mut ranked = SmallVec::<[_; MAX_KEPT + 1]>::new();
        for (index, count) in counts.into_iter().enumerate() {
            let all = count.spent + if count.is_debt_moved { 0 } else { count.debt };
            if !(shown.iter()).any(|&(new, spent)| spent >= all && new.is_like(count.limit())) {
                ranked.push((all, self.keep(index, count, now)));
            }
        }
        while ranked.len() > MAX_KEPT {
            let least = (0..ranked.len()).min_by_key(|&at| (ranked[at].0, Reverse(at)));
            ranked.remove(least.unwrap_or(0));
        }
        ranked.into_iter().map(|(_, kept)| kept).collect()
    }

    /// `count`, which if it is a present limit's has the place `index`, as it is kept from now on.
    fn keep(&mut self, index: usize, count: Count<'_>, now: Now) -> Kept {
        let Count {
            meter,
            mut state,
            kept,
            is_debt_moved,
            ..
        } = count;
        if is_debt_moved {
            state = meter.adopt(&meter.usage(&mut state, now).without_debt(), now);
        }
        match kept {
            Some(kept) if is_debt_moved => kept.with_state(state, now),
            Some(kept) => kept.clone(),
            None => {
                let refill = self.refill.max(meter.limit.refill_nanos());
                let full_at = meter.full_at(&mut state, now);
                let until = match full_at - now.mono <= refill {
                    true => self.began.saturating_add(refill),
                    false => full_at,
                };
                self.keeper.keep(index, state, now, until)
            }
        }
    }
}

/// The first state of a new limit, which replaces the one of `counts` at the place `replaced`.
fn start(meter: &Meter, replaced: Option<usize>, counts: &mut [Count<'_>], now: Now) -> State {
    let new = &meter.limit;
    if let Some(old) = replaced.map(|at| &mut counts[at])
        && old.limit().same_state(new)
    {
        // A log's state depends on nothing but its limit, and is quicker to copy than to list.
        return match meter.is_log() {
            true => old.state.clone(),
            false => meter.adopt(&old.meter.usage(&mut old.state, now), now),
        };
    }
    let like = (0..counts.len()).filter(|&at| counts[at].limit().is_like(new));
    let mut sources: SmallVec<[usize; 4]> = like.collect();
    sources.extend(replaced.filter(|&at| {
        let old = counts[at].limit();
        let both_are = |kind| old.family() == kind && new.family() == kind;
        // A month's count does not say how much of it was spent today.
        let says_nothing = old.family() != Kind::Bucket
            && new.period_nanos() < old.period_nanos()
            && !both_are(Kind::Log);
        both_are(Kind::Bucket) || sources.is_empty() && !says_nothing
    }));
    let mut debt = 0;
    for at in sources.iter().copied().chain(replaced) {
        if new.count() > 0 && counts[at].debt > 0 {
            debt = debt.max(counts[at].debt);
            // One that is too deep for this limit stays with the old count as well.
            counts[at].is_debt_moved |= counts[at].debt <= u128::from(new.max_debt()) * TOKEN;
        }
    }
    let source = sources
        .into_iter()
        .min_by_key(|&at| Reverse(counts[at].spent));
    if let Some(old) = source.map(|at| &counts[at])
        && debt == 0
        && meter.is_log()
        && old.limit().same_state(new)
    {
        return old.state.clone();
    }
    let mut state = meter.full(now);
    meter.open(&mut state, now, true, |balance| {
        let spent = match source.map(|at| &mut counts[at]) {
            Some(old) if old.limit().is_like(new) || old.meter.is_log() && meter.is_log() => {
                balance.adopt(&old.meter.usage(&mut old.state, now).without_debt());
                balance.spent()
            }
            Some(old) => old.spent.min(u128::from(new.burst()) * TOKEN),
            None => 0,
        };
        balance.spend_up_to(spent + debt);
    });
    state
}

/// Which limit each new one replaces, one to one: unchanged limits first, then like ones, and then
/// the nearest periods.
fn pair(old: &Rule, new: &Rule) -> [Option<u8>; MAX_LIMITS] {
    let limits = |(to, from): (u8, u8)| {
        (
            &new.meters()[usize::from(to)].limit,
            &old.meters()[usize::from(from)].limit,
        )
    };
    let rank = |pair| {
        let (new, old) = limits(pair);
        let (a, b) = (
            u128::from(new.period_nanos()),
            u128::from(old.period_nanos()),
        );
        (
            (!new.same_state(old), !new.is_like(old)),
            a.max(b),
            a.min(b),
        )
    };
    let nearer = |&a: &(u8, u8), &b: &(u8, u8)| -> Ordering {
        let ((a, a_long, a_short), (b, b_long, b_short)) = (rank(a), rank(b));
        a.cmp(&b).then((a_long * b_short).cmp(&(b_long * a_short)))
    };
    let places = |rule: &Rule| 0..rule.meters().len() as u8;
    let mut replaces = [None; MAX_LIMITS];
    loop {
        let unpaired = places(new).filter(|&to| replaces[usize::from(to)].is_none());
        let pairs = unpaired.flat_map(|to| places(old).map(move |from| (to, from)));
        match (pairs.filter(|&(_, from)| !replaces.contains(&Some(from)))).min_by(nearer) {
            Some((to, from)) => replaces[usize::from(to)] = Some(from),
            None => return replaces,
        }
    }
}
