//! Seeded runs among a few small quotas, so that limits come back and kept counts matter.

use fastrand::Rng;
use penstock::Quota;

use super::cases::KINDS;
use super::checked::Checked;
use super::meter::Side;
use super::model::Model;
use super::properties::step;
use super::{MS, PlanSubject, SECOND, Subject, US, quota};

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

/// Two to six quotas: of one kind or of any, and some of two limits. In every other pool, all the
/// limits have one burst.
fn pool(rng: &mut Rng) -> Vec<Quota> {
    let (variety, common) = (rng.u8(..5), any_kind(rng));
    let burst = rng.bool().then(|| rng.u64(1..=12));
    let limit = |rng: &mut Rng| {
        let kind = if variety < 2 { common } else { any_kind(rng) };
        small_limit(rng, kind, burst)
    };
    let size = rng.u8(2..=6);
    let draw = |_| match variety % 3 == 1 && rng.bool() {
        true => limit(rng).and(limit(rng)),
        false => limit(rng),
    };
    (0..size).map(draw).collect()
}

/// Every call gets the model's answer, through some forty changes.
pub fn runs_of_changes_follow_the_model<S: PlanSubject>() {
    for number in 0..S::SEQUENCES {
        let rng = &mut Rng::with_seed(9 << 32 | number);
        let pool = pool(rng);
        let checked = &mut Checked::<S>::new(pool[0].clone());
        let longest_pause = [30 * MS, 300 * MS, 3 * SECOND][usize::from(rng.u8(..3))];
        // No two calls are a whole token's refill apart, so that rounding seldom hides an answer.
        let pause = |rng: &mut Rng| rng.u64(..longest_pause / US) * US;
        for _ in 0..STEPS {
            match rng.u8(..20) {
                0 => {
                    checked.set_quota(quota(["unlimited", "0/h"][usize::from(rng.u8(..3) == 0)]));
                    checked.advance(pause(rng));
                    let _ = checked.try_acquire(rng.u64(1..4));
                    checked.set_quota(rng.choice(&pool).unwrap().clone());
                }
                1..6 => checked.set_quota(rng.choice(&pool).unwrap().clone()),
                6..10 => drop(checked.advance(pause(rng))),
                10 => checked.clean_up(),
                11..14 => drop(checked.try_acquire(rng.u64(1..4))),
                _ => step(rng, checked),
            }
            checked.standing();
        }
    }
}

/// While quotas take turns, a greedy caller gets no more than all would give side by side, and is
/// never locked out for two refills.
pub fn quotas_that_take_turns_give_no_more_than_side_by_side<S: Subject>() {
    const SECONDS: u64 = 400;
    for number in 0..S::SEQUENCES / 5 {
        let rng = &mut Rng::with_seed(10 << 32 | number);
        let draw = |rng: &mut Rng| {
            let (kind, count) = (rng.choice(["", "fixed", "log"]).unwrap(), rng.u64(1..=12));
            let period = rng.choice([10, 20, 50, 100]).unwrap();
            let burst = if kind.is_empty() {
                rng.u64(2..=15)
            } else {
                count
            };
            let plain = quota(&format!("{count}/{period}s {kind}"));
            if kind.is_empty() {
                plain.burst(burst)
            } else {
                plain
            }
        };
        let quotas: Vec<_> = (0..rng.u8(2..=3)).map(|_| draw(rng)).collect();
        let (mut most, mut refill) = (0.0, 0.0_f64);
        for limit in quotas.iter().flat_map(Quota::limits) {
            let rate = limit.count() as f64 / limit.period().as_secs_f64();
            most += limit.burst() as f64 + SECONDS as f64 * rate;
            refill = refill.max(limit.burst() as f64 / rate);
        }
        let (mut subject, one_in) = (S::new(quotas[0].clone()), rng.choice([1, 10, 100]).unwrap());
        let (mut total, mut last) = (0, 0);
        for now in 0..SECONDS {
            if rng.u8(..one_in) == 0 {
                assert!(subject.set_quota(rng.choice(&quotas).unwrap().clone()));
            }
            if let taken @ 1.. = subject.take_up_to(u64::MAX) {
                (total, last) = (total + taken, now);
            }
            assert!((now - last) as f64 <= 2.0 * refill, "{quotas:?} at {now} s");
            subject.advance(SECOND);
        }
        assert!(total as f64 <= most, "{quotas:?}: {total} is over {most}");
    }
}

/// After a refund, the key has no less than without it, and no more than if the grant had never
/// been made. Both hold from then on.
pub fn a_refund_never_beats_not_having_called<S: PlanSubject>() {
    for number in 0..S::SEQUENCES {
        let rng = &mut Rng::with_seed(11 << 32 | number);
        let quota = pool(rng).swap_remove(0);
        let mut subject = S::new(quota.clone());
        let mut kept = Model::new::<S>(&quota, Side::Lower(0));
        let mut never_made = Model::new::<S>(&quota, Side::Upper(S::EARLY));
        let (granted_at, mut receipt) = (rng.usize(..5), None);
        let refunded_at = granted_at + rng.usize(1..6);
        let mut history = format!("new({quota})");
        for step in 0..20 {
            let cost = rng.u64(..=kept.available());
            if step == granted_at {
                receipt = Some(subject.try_acquire_refundable(cost).unwrap());
                history += &format!("\ntry_acquire_refundable({cost})");
            } else {
                subject.try_acquire(cost).unwrap();
                never_made.charge(cost);
                history += &format!("\ntry_acquire({cost})");
            }
            kept.charge(cost);
            if step == refunded_at {
                subject.refund_grant(receipt.take().unwrap(), u64::MAX);
                history += "\nrefund_grant()";
            }
            let pause = rng.u64(..=6) * SECOND / 4;
            subject.advance(pause);
            kept.advance(pause);
            never_made.advance(pause);
            history += &format!("\nadvance({} ms)", pause / MS);
            let (tokens, allowed) = (
                subject.available(),
                kept.available()..=never_made.available(),
            );
            assert!(
                allowed.contains(&tokens),
                "{history}\n{tokens} is not in {allowed:?}"
            );
        }
    }
}
