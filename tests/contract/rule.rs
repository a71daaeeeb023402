//! The model of a change of quota.
//!
//! A limit that replaces another starts with what the key had spent, up to its own burst. One that
//! is added starts full, and so does one that replaces a window or a log with a longer period. The
//! replaced limit's count is kept until both would have refilled, and a limit of the same kind and
//! period that comes by then goes on from it. A debt moves to the new limit.

use std::cmp::Reverse;

use penstock::{Kind, Limit};

use super::meter::{Meter, Tokens, family};

const MOST_KEPT: usize = 8;

/// The count of a limit that is no longer in force.
#[derive(Clone, Debug)]
pub struct Kept {
    pub meter: Meter,
    pub expiry: i128,
}

/// Starts the `new` meters, which are full, and leaves in `kept` the counts that are kept.
pub fn change(old: Vec<Meter>, new: &mut [Meter], kept: &mut Vec<Kept>, now: i128) {
    let (replaces, present) = (pair(&old, new), old.len());
    let mut known = old;
    known.extend(kept.iter().map(|kept| kept.meter.clone()));
    let is_full = known.iter().all(|meter| meter.spent() == Tokens::NONE);
    let expiries: Vec<_> = kept.drain(..).map(|kept| kept.expiry).collect();
    if is_full {
        return;
    }

    // What is kept is judged on the exact amounts, so that both sides of the model agree on it.
    let (mut exact, mut debt_has_moved) = (new.to_vec(), Vec::new());
    let rounded: Vec<_> = known.iter().map(Meter::rounded).collect();
    for ((new, exact), replaced) in new.iter_mut().zip(&mut exact).zip(replaces) {
        if let Some(index) = replaced.filter(|&it| is_unchanged(&known[it].limit, &new.limit)) {
            new.resume(&known[index]);
            exact.resume(&known[index]);
        } else if new.limit.count() > 0 {
            let sources = sources(&new.limit, replaced, &known);
            let source = sources.iter().min_by_key(|&&it| Reverse(known[it].spent()));
            let debtors = sources.iter().copied().chain(replaced);
            let is_like = source.is_some_and(|&it| is_like(&known[it].limit, &new.limit));
            for (meter, from) in [(&mut *new, &rounded), (exact, &known)] {
                let debt = debtors.clone().map(|it| from[it].debt()).max();
                meter.start(
                    source.map(|&it| &from[it]),
                    is_like,
                    debt.unwrap_or(Tokens::NONE),
                );
            }
            *new = new.rounded();
            // One that is deeper than this limit could run up stays with the old count as well.
            let deepest = Tokens::whole(new.limit.max_debt().into());
            debt_has_moved.extend(debtors.filter(|&it| known[it].debt() <= deepest));
        }
    }

    let refill = new.iter().map(Meter::refill).max().unwrap_or(0);
    for (index, mut meter) in known.into_iter().enumerate() {
        if debt_has_moved.contains(&index) {
            meter.forgive_debt();
        }
        if !exact.iter().any(|new| shows_all_of(new, &meter)) {
            let expiry = match index.checked_sub(present) {
                Some(earlier) => expiries[earlier],
                None => now + refill.max(meter.refill()).max(meter.time_to_fill()),
            };
            kept.extend((now < expiry).then_some(Kept { meter, expiry }));
        }
    }
    while kept.len() > MOST_KEPT {
        let least = (0..kept.len())
            .rev()
            .min_by_key(|&it| kept[it].meter.missing());
        kept.remove(least.unwrap());
    }
}

/// The old limit that each new one replaces, one to one: unchanged limits first, then like ones,
/// then the nearest periods.
fn pair(old: &[Meter], new: &[Meter]) -> Vec<Option<usize>> {
    let distance = |&(to, from): &(usize, usize)| {
        let (a, b) = (&new[to].limit, &old[from].limit);
        let ratio = (a.period().max(b.period())).div_duration_f64(a.period().min(b.period()));
        // Positive floats have the order of their bits.
        (!is_unchanged(a, b), !is_like(a, b), ratio.to_bits())
    };
    let with_each_old = |to| (0..old.len()).map(move |from| (to, from));
    let mut candidates: Vec<_> = (0..new.len()).flat_map(with_each_old).collect();
    candidates.sort_by_key(distance);
    let mut pairs = vec![None; new.len()];
    for (to, from) in candidates {
        if pairs[to].is_none() && !pairs.contains(&Some(from)) {
            pairs[to] = Some(from);
        }
    }
    pairs
}

/// The counts that a changed limit may go on from.
fn sources(new: &Limit, replaced: Option<usize>, known: &[Meter]) -> Vec<usize> {
    let like = (0..known.len()).filter(|&index| is_like(&known[index].limit, new));
    let mut sources: Vec<_> = like.collect();
    if let Some(index) = replaced {
        let old = &known[index].limit;
        let both_are = |kind| family(old) == kind && family(new) == kind;
        let says_nothing =
            family(old) != Kind::Bucket && new.period() < old.period() && !both_are(Kind::Log);
        if both_are(Kind::Bucket) || sources.is_empty() && !says_nothing {
            sources.push(index);
        }
    }
    sources
}

fn shows_all_of(new: &Meter, old: &Meter) -> bool {
    is_like(&new.limit, &old.limit) && new.missing() >= old.missing()
}

fn is_like(a: &Limit, b: &Limit) -> bool {
    let terms = |limit: &Limit| (family(limit), limit.period(), limit.is_aligned());
    terms(a) == terms(b)
}

fn is_unchanged(a: &Limit, b: &Limit) -> bool {
    is_like(a, b) && (a.count(), a.burst()) == (b.count(), b.burst())
}
