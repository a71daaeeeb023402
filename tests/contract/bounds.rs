//! Seeded runs that are held to bounds, where more than one answer would be right.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;
use penstock::{Kind, Limit, Quota};

use super::cases::KINDS;
use super::model::{Model, Side, lead};
use super::plans::drain_with;
use super::{Face, KeyedFace, MS, PlanFace, SECOND, US, quota};

const STEPS: usize = 150;

fn any_kind(rng: &mut Rng) -> &'static str {
    KINDS[usize::from(rng.u8(..KINDS.len() as u8))]
}

fn small_limit(rng: &mut Rng, kind: &str, burst: Option<u64>) -> Quota {
    let (count, seconds) = (rng.u64(1..=12), [1, 2, 3, 5, 10][usize::from(rng.u8(..5))]);
    let limit = |count| quota(&format!("{count}/{seconds}s {kind}"));
    match kind {
        "" | "stepped" => {
            limit(count).burst(burst.unwrap_or([count, rng.u64(1..=20)][usize::from(rng.bool())]))
        }
        _ => limit(burst.unwrap_or(count)),
    }
}

/// Two to four quotas: all of one kind, of any kinds, or of any shapes. In every other pool, all the
/// limits have one burst.
fn pool(rng: &mut Rng) -> Vec<Quota> {
    let (variety, common) = (rng.u8(..5), any_kind(rng));
    let burst = rng.bool().then(|| rng.u64(1..=12));
    let limit = |rng: &mut Rng| {
        let kind = if variety < 2 { common } else { any_kind(rng) };
        small_limit(rng, kind, burst)
    };
    let size = rng.u8(2..=4);
    let draw = |_| match variety == 4 && rng.bool() {
        true => limit(rng).and(limit(rng)),
        false => limit(rng),
    };
    (0..size).map(draw).collect()
}

/// The quota that a run among these `limits` never falls behind, and by how much it may all the same.
fn strictest(limits: &Quota) -> (Quota, u64) {
    let bursts = || limits.limits().iter().map(Limit::burst);
    let (smallest, largest) = (bursts().min().unwrap(), bursts().max().unwrap());
    let interval = |limit: &&Limit| limit.period() / limit.count() as u32;
    let slowest = limits.limits().iter().max_by_key(interval).unwrap();
    match limits
        .limits()
        .iter()
        .all(|limit| limit.kind() == Kind::Bucket)
    {
        true => (Quota::from(*slowest).burst(smallest), 0),
        // A smaller burst starts with what the larger one has spent. That can add up over many
        // cuts, but in these runs it stays within one burst.
        false => (limits.clone(), if smallest < largest { largest } else { 0 }),
    }
}

/// When the tokens of a quota's limits come back, rates apart.
fn timings(quota: &Quota) -> HashSet<Option<(Kind, Duration)>> {
    let timing = |it: &Limit| (it.kind() != Kind::Bucket).then(|| (it.kind(), it.period()));
    quota.limits().iter().map(timing).collect()
}

/// A greedy caller under a run of changes gets no more, in any interval, than the largest burst and
/// the highest rate allow. In all it gets no less than under the [`strictest`].
///
/// `drain` takes all that there is under a quota, and is told whether that is a new one.
fn runs<F: Face>(seed: u64, drain: impl Fn(&mut F, &Quota, bool) -> u64) {
    for number in 0..F::SEQUENCES {
        let rng = &mut Rng::with_seed(seed << 32 | number);
        let pool = pool(rng);
        let all = pool.iter().cloned().reduce(Quota::and).unwrap();
        // One quota's lump can be followed by another's burst.
        let largest = |of: fn(&Limit) -> u64| all.limits().iter().map(of).max().unwrap();
        let lump = largest(|limit| lead(limit) - limit.burst());
        let ahead = largest(Limit::burst) + lump;
        let refill = |nanos: u64| {
            let gain = |l: &Limit| (nanos + F::EARLY) * l.count() / l.period().as_nanos() as u64;
            all.limits().iter().map(gain).max().unwrap()
        };

        let ((least, slack), mut due) = (strictest(&all), 0);
        let (mut face, mut current) = (F::new(pool[0].clone()), 0);
        let mut strictest = Model::new(&least, Side::Floor(0), F::START);
        let (longest_pause, changes_in) = (rng.u64(1..=12) * 250, rng.u8(1..=8));
        let (mut now, mut grants, mut history) = (0, Vec::new(), format!("new({})", pool[0]));
        // Until the first change of timing, a key that is dropped takes its last lump along.
        let mut retimed_at = u64::MAX;
        for _ in 0..STEPS {
            let before = current;
            if rng.u8(..changes_in) == 0 {
                current = usize::from(rng.u8(..pool.len() as u8));
            }
            if timings(&pool[current]) != timings(&pool[0]) {
                retimed_at = retimed_at.min(now);
            }
            let got = drain(&mut face, &pool[current], current != before);
            history += &format!("\n{} ms, {}: {got}", now / MS, pool[current]);
            due += strictest.drain();

            grants.push((now, got));
            let mut total = 0;
            for &(since, got) in grants.iter().rev() {
                total += got;
                let may_be_forgotten = F::FORGETS && (1..retimed_at).contains(&since);
                let most = ahead + refill(now - since) + u64::from(may_be_forgotten) * lump;
                assert!(
                    total <= most,
                    "{history}\n{total} since {} ms is over {most}",
                    since / MS
                );
            }
            assert!(
                total + slack >= due,
                "{history}\n{total} is under the {due} of `{least}`"
            );

            let pause = if rng.u8(..5) == 0 {
                0
            } else {
                rng.u64(..=longest_pause) * MS
            };
            face.advance(pause);
            if number % 4 > 0 {
                face.clean_up();
            }
            strictest.advance(pause);
            now += pause;
        }
    }
}

pub fn runs_of_changes_stay_within_both_bounds<F: Face>() {
    runs::<F>(9, |face, quota, is_new| {
        assert!(!is_new || face.set_quota(quota.clone()));
        face.take_up_to(u64::MAX)
    });
}

pub fn runs_of_plans_stay_within_both_bounds<F: KeyedFace>() {
    runs::<F>(10, |face, quota, _| drain_with(face, quota));
}

/// A limit of any kind that admits whatever `strict` does.
fn laxer(rng: &mut Rng, strict: &Limit) -> Quota {
    let (kind, seconds) = (any_kind(rng), [1, 2, 3, 5, 10][usize::from(rng.u8(..5))]);
    let at_its_rate = (seconds * strict.count()).div_ceil(strict.period().as_secs()) + rng.u64(..3);
    let text = match kind {
        "" => format!(
            "{at_its_rate}/{seconds}s burst {}",
            lead(strict) + rng.u64(..3)
        ),
        // It counts two windows.
        "sliding" => format!("{}/{seconds}s sliding", lead(strict) + 2 * at_its_rate),
        _ => format!("{}/{seconds}s {kind}", lead(strict) + at_its_rate),
    };
    quota(&text)
}

/// A key that calls only while the strictest quota is in force has all that it would under that alone.
pub fn laxer_quotas_in_between_calls_cost_nothing<F: Face>() {
    for number in 0..F::SEQUENCES {
        let rng = &mut Rng::with_seed(12 << 32 | number);
        let kind = any_kind(rng);
        let strict = small_limit(rng, kind, None);
        let mut pool: Vec<_> = (0..rng.u8(1..=3))
            .map(|_| laxer(rng, &strict.limits()[0]))
            .collect();
        pool.push(strict.clone());
        let (mut face, longest_pause) = (F::new(strict.clone()), rng.u64(1..=12) * 250);
        let mut alone = Model::new(&strict, Side::Floor(0), F::START);
        let mut history = format!("new({strict})");
        for _ in 0..STEPS / 2 {
            let next = &pool[usize::from(rng.u8(..pool.len() as u8))];
            assert!(face.set_quota(next.clone()));
            history += &format!("\nset_quota({next})");
            // On Redis a change takes effect with the key's next call.
            face.try_acquire(0).unwrap();
            if *next == strict {
                assert!(face.available() >= alone.available(), "{history}");
                let cost = rng.u64(..=alone.available());
                face.try_acquire(cost).unwrap();
                alone.charge(cost);
                history += &format!("\ntry_acquire({cost})");
            }
            // A change rounds what is spent up, so no call comes just as a token does.
            let pause = rng.u64(..=longest_pause) * MS + US;
            face.advance(pause);
            alone.advance(pause);
            history += &format!("\nadvance({} ms)", pause / MS);
        }
    }
}

/// After a refund, the key has no less than without it, and no more than if the grant had never
/// been made. Both hold from then on.
pub fn a_refund_never_beats_not_having_called<F: PlanFace>() {
    for number in 0..F::SEQUENCES {
        let rng = &mut Rng::with_seed(11 << 32 | number);
        let quota = pool(rng).swap_remove(0);
        let mut face = F::new(quota.clone());
        let mut kept = Model::new(&quota, Side::Floor(0), F::START);
        let mut never_made = Model::new(&quota, Side::Ceiling(F::EARLY), F::START);
        let (granted_at, mut receipt) = (rng.usize(..5), None);
        let refunded_at = granted_at + rng.usize(1..6);
        let mut history = format!("new({quota})");
        for step in 0..20 {
            let cost = rng.u64(..=kept.available());
            if step == granted_at {
                receipt = Some(face.try_acquire_refundable(cost).unwrap());
                history += &format!("\ntry_acquire_refundable({cost})");
            } else {
                face.try_acquire(cost).unwrap();
                never_made.charge(cost);
                history += &format!("\ntry_acquire({cost})");
            }
            kept.charge(cost);
            if step == refunded_at {
                face.refund_grant(receipt.take().unwrap(), u64::MAX);
                history += "\nrefund_grant()";
            }
            let pause = rng.u64(..=6) * SECOND / 4;
            face.advance(pause);
            kept.advance(pause);
            never_made.advance(pause);
            history += &format!("\nadvance({} ms)", pause / MS);
            let (tokens, allowed) = (face.available(), kept.available()..=never_made.available());
            assert!(
                allowed.contains(&tokens),
                "{history}\n{tokens} is not in {allowed:?}"
            );
        }
    }
}
