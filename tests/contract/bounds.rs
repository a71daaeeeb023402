//! Seeded runs that are held to bounds, where more than one answer would be right.

use fastrand::Rng;
use penstock::{Limit, Quota};

use super::cases::KINDS;
use super::model::{Model, Side, lead};
use super::{Face, KeyedFace, MS, PlanFace, SECOND, quota};

const STEPS: usize = 150;

fn small_limit(rng: &mut Rng, kind: &str) -> Quota {
    let (count, seconds) = (rng.u64(1..=12), [1, 2, 3, 5, 10][rng.usize(..5)]);
    let limit = quota(&format!("{count}/{seconds}s {kind}"));
    match kind {
        "" | "stepped" if rng.bool() => limit.burst(rng.u64(1..=20)),
        _ => limit,
    }
}

/// Two to four quotas: all of one kind, of any kinds, or of any shapes.
fn pool(rng: &mut Rng) -> Vec<Quota> {
    let (variety, common) = (rng.u8(..4), rng.usize(..KINDS.len()));
    let limit = |rng: &mut Rng| {
        let kind = if variety < 2 {
            common
        } else {
            rng.usize(..KINDS.len())
        };
        small_limit(rng, KINDS[kind])
    };
    let draw = |_| match variety == 3 && rng.bool() {
        true => limit(rng).and(limit(rng)),
        false => limit(rng),
    };
    (0..2 + common % 3).map(draw).collect()
}

/// A greedy caller under a run of changes gets no more, in any interval, than the largest burst and
/// the highest rate allow. In all it gets no less than under every quota at once, but for a burst.
///
/// `drain` takes all that there is under a quota, and is told whether that is a new one.
fn runs<F: Face>(seed: u64, drain: impl Fn(&mut F, &Quota, bool) -> u64) {
    for number in 0..F::SEQUENCES.min(150) {
        let rng = &mut Rng::with_seed(seed << 32 | number);
        let pool = pool(rng);
        let all = pool.iter().cloned().reduce(Quota::and).unwrap();
        let burst = all.limits().iter().map(lead).max().unwrap();
        // One quota's lump can be followed by another's burst.
        let largest = |of: fn(&Limit) -> u64| all.limits().iter().map(of).max().unwrap();
        let ahead = largest(Limit::burst) + largest(|limit| lead(limit) - limit.burst());
        let refill = |nanos: u64| {
            let gain = |l: &Limit| (nanos + F::EARLY) * l.count() / l.period().as_nanos() as u64;
            all.limits().iter().map(gain).max().unwrap()
        };

        let (mut face, mut current) = (F::new(pool[0].clone()), 0);
        let (mut strictest, mut due) = (Model::new(&all, Side::Floor(0), F::START), 0);
        let (longest_pause, changes_in) = (rng.u64(1..=8) * 250, rng.u8(1..=6));
        let (mut now, mut grants, mut history) = (0, Vec::new(), format!("new({})", pool[0]));
        for _ in 0..STEPS {
            let before = current;
            if rng.u8(..changes_in) == 0 {
                current = rng.usize(..pool.len());
            }
            let got = drain(&mut face, &pool[current], current != before);
            history += &format!("\n{} ms, {}: {got}", now / MS, pool[current]);
            due += strictest.drain();

            grants.push((now, got));
            let mut total = 0;
            for &(since, got) in grants.iter().rev() {
                total += got;
                let most = ahead + refill(now - since);
                assert!(
                    total <= most,
                    "{history}\n{total} since {} ms is over {most}",
                    since / MS
                );
            }
            assert!(
                total + burst >= due,
                "{history}\n{total} is well under the {due} of `{all}`"
            );

            let pause = if rng.u8(..5) == 0 {
                0
            } else {
                rng.u64(..=longest_pause) * MS
            };
            face.advance(pause);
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
    runs::<F>(10, |face, quota, _| {
        let first = face.try_acquire_with(1, quota);
        first.map_or(0, |granted| {
            face.try_acquire_with(granted.remaining(), quota).unwrap();
            1 + granted.remaining()
        })
    });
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
