//! Seeded sequences of every operation, from 1 a year to 12.5 x 10^9 a second, over centuries.

use std::time::Duration;

use fastrand::Rng;
use penstock::{Kind, Limit, Quota};

use super::checked::Checked;
use super::meter::into_window;
use super::{DAY, HOUR, MS, PlanSubject, SECOND, Subject, YEAR};

const STEPS: usize = 80;
const KINDS: [Kind; 6] = [
    Kind::Bucket,
    Kind::Leaky,
    Kind::Stepped,
    Kind::Fixed,
    Kind::Sliding,
    Kind::Log,
];

/// From 1 to `most`, with every order of magnitude as likely, and both ends favoured.
fn spread(rng: &mut Rng, most: u64) -> u64 {
    match rng.u8(..8) {
        0 => 1,
        1 => most,
        _ => {
            let top = most >> rng.u32(..=most.ilog2());
            rng.u64(top.div_ceil(2)..=top)
        }
    }
}

fn limit<S: Subject>(rng: &mut Rng, kind: Kind) -> Quota {
    let by_weeks = matches!(kind, Kind::Stepped | Kind::Fixed | Kind::Sliding) && rng.u8(..12) == 0;
    let period = match rng.u8(..12) {
        _ if by_weeks => rng.u64(1..=3) * 7 * DAY,
        0..4 => SECOND,
        round @ 4..9 => [MS, 60 * SECOND, HOUR, DAY, YEAR][usize::from(round - 4)],
        _ => spread(rng, YEAR).next_multiple_of(S::GRAIN),
    };
    let fastest = (u128::from(period) * 25 / 2) as u64;
    let most = if rng.bool() { fastest } else { fastest.min(50) };
    let count = spread(rng, most);
    let plain = Quota::new(count, Duration::from_nanos(period));
    let plain = if by_weeks { plain.aligned() } else { plain };
    let deepest = plain.limits()[0].max_debt();
    let burst = match rng.u8(..4) {
        0 => count,
        1 => spread(rng, deepest),
        _ => spread(rng, deepest.min(count.saturating_mul(20))),
    };
    match kind {
        Kind::Bucket => plain.burst(burst),
        Kind::Leaky => plain.leaky(),
        Kind::Stepped => plain.stepped().burst(burst),
        Kind::Fixed => plain.fixed(),
        Kind::Sliding => plain.sliding(),
        _ => plain.log(),
    }
}

fn random_quota<S: Subject>(rng: &mut Rng, kinds: &[Kind]) -> Quota {
    let mut draw = || {
        let limits = kinds.iter().map(|&kind| limit::<S>(rng, kind));
        limits.reduce(Quota::and).filter(S::holds)
    };
    let found = (0..10_000).find_map(|_| draw());
    found.expect("the subject holds almost no quota")
}

fn some_kinds(rng: &mut Rng, least: usize) -> Vec<Kind> {
    let number = if rng.bool() {
        least
    } else {
        rng.usize(least..=3)
    };
    (0..number).map(|_| KINDS[rng.usize(..6)]).collect()
}

fn tokens<S: Subject>(rng: &mut Rng, checked: &Checked<S>) -> u64 {
    let (burst, there) = (checked.burst(), checked.lower.available());
    match rng.u8(..16) {
        0 => 0,
        1 => burst + 1,
        2 if rng.bool() => Some(spread(rng, u64::MAX))
            .filter(|&cost| cost <= S::MAX_COST)
            .unwrap_or(u64::MAX),
        2 => burst + rng.u64(..20),
        3..5 => there,
        5..7 => there + 1,
        7..11 => rng.u64(1..=burst),
        _ => spread(rng, burst),
    }
}

fn pause<S: Subject>(rng: &mut Rng, checked: &Checked<S>) -> u64 {
    let limit = rng.choice(checked.quota.limits()).unwrap();
    let period = limit.period().as_nanos() as u64;
    let to_boundary = period - into_window(limit, (S::START + checked.elapsed).into()) as u64;
    match rng.u8(..32) {
        0 => spread(rng, S::LIFETIME / 8),
        1..3 => to_boundary,
        3..5 => to_boundary - S::GRAIN,
        5..7 => period,
        7..16 => spread(rng, 3 * (period / limit.count()).max(S::GRAIN)),
        16..24 => rng.u64(..period),
        _ => spread(rng, 3 * period),
    }
}

pub fn step<S: Subject>(rng: &mut Rng, checked: &mut Checked<S>) {
    let tokens = tokens(rng, checked);
    match rng.u8(..40) {
        0 => checked.reset(),
        1..4 => checked.refund(tokens),
        4..6 => checked.take_up_to(tokens),
        6..8 => drop(checked.available()),
        // The model pays debt off one period at a time, so it is kept to a few bursts.
        8..11 if checked.lower.balance() > -i128::from(checked.burst()) => {
            checked.charge(spread(rng, 3 * checked.burst()));
        }
        11..24 => drop(checked.advance(pause(rng, checked))),
        _ => drop(checked.try_acquire(tokens)),
    }
}

/// Runs `sequence` on fresh buckets. Some have been up for so long that no word holds their time.
fn sequences<S: Subject>(
    seed: u64,
    kinds: impl Fn(&mut Rng) -> Vec<Kind>,
    sequence: impl Fn(&mut Rng, &mut Checked<S>),
) {
    for number in 0..S::SEQUENCES {
        let rng = &mut Rng::with_seed(seed << 32 | number);
        let kinds = kinds(rng);
        let mut checked = Checked::<S>::new(random_quota::<S>(rng, &kinds));
        if rng.bool() {
            checked.advance(rng.u64(..S::LIFETIME / 2));
        }
        sequence(rng, &mut checked);
    }
}

fn follows_the_model<S: Subject>(seed: u64, kinds: impl Fn(&mut Rng) -> Vec<Kind>) {
    sequences::<S>(seed, kinds, |rng, checked| {
        (0..STEPS).for_each(|_| step(rng, checked));
    });
}

pub fn token_buckets_follow_the_model<S: Subject>() {
    follows_the_model::<S>(1, |rng| vec![KINDS[usize::from(rng.u8(..8) == 0)]]);
}

pub fn steps_and_fixed_windows_follow_the_model<S: Subject>() {
    follows_the_model::<S>(2, |rng| vec![KINDS[rng.usize(2..4)]]);
}

pub fn sliding_counters_follow_the_model<S: Subject>() {
    follows_the_model::<S>(3, |_| vec![Kind::Sliding]);
}

pub fn logs_follow_the_model<S: Subject>() {
    follows_the_model::<S>(4, |_| vec![Kind::Log]);
}

pub fn joined_limits_follow_the_model<S: Subject>() {
    follows_the_model::<S>(5, |rng| some_kinds(rng, 2));
}

/// One change, from any shape and size to any other.
pub fn changes_of_quota_follow_the_model<S: Subject>() {
    let change = |rng: &mut Rng, checked: &mut Checked<S>| {
        let old = checked.quota.limits();
        let mut kinds: Vec<_> = old.iter().map(|l| l.kind()).collect();
        rng.shuffle(&mut kinds);
        let kinds = if rng.bool() {
            kinds
        } else {
            some_kinds(rng, 1)
        };
        let mut quota = random_quota::<S>(rng, &kinds);
        if rng.u8(..4) == 0 {
            quota = quota.and((*rng.choice(old).unwrap()).into());
        }
        // As in `step`, the debt stays within what the model can pay off quickly.
        let payable = |limit: &Limit| match limit.kind() {
            Kind::Sliding | Kind::Log => 10 * i128::from(limit.count()),
            _ => limit.max_debt().into(),
        };
        let is_payable = quota
            .limits()
            .iter()
            .all(|l| -checked.lower.balance() < payable(l));
        if is_payable {
            checked.set_quota(quota);
        }
    };
    for seed in [6, 16, 26] {
        sequences::<S>(
            seed,
            |rng| some_kinds(rng, 1),
            |rng, checked| {
                (0..STEPS / 8).for_each(|_| step(rng, checked));
                change(rng, checked);
                checked.available();
                (0..STEPS / 4).for_each(|_| step(rng, checked));
            },
        );
    }
}

pub fn standings_and_blocks_follow_the_model<S: PlanSubject>() {
    for number in 0..S::SEQUENCES {
        let rng = &mut Rng::with_seed(8 << 32 | number);
        let length = |rng: &mut Rng, limit: &Limit| {
            spread(rng, 3 * limit.period().as_nanos() as u64).next_multiple_of(S::GRAIN)
        };
        let kinds = some_kinds(rng, 1);
        let plain = random_quota::<S>(rng, &kinds);
        let limits = plain.limits().iter().map(|limit| match rng.bool() {
            true => Quota::from(*limit).block(Duration::from_nanos(length(rng, limit))),
            false => Quota::from(*limit),
        });
        let checked = &mut Checked::<S>::new(limits.reduce(Quota::and).unwrap());
        for _ in 0..STEPS {
            match rng.u8(..20) {
                0 => checked.block(length(rng, &plain.limits()[0])),
                1..5 => checked.standing(),
                _ => step(rng, checked),
            }
        }
    }
}

pub fn a_retry_passes_at_exactly_its_time<S: Subject>() {
    let retry = |rng: &mut Rng, checked: &mut Checked<S>| {
        let cost = spread(rng, checked.burst());
        checked.take_up_to(u64::MAX);
        let wait = checked.try_acquire(cost).unwrap_err().retry_after();
        let wait = wait.unwrap().as_nanos() as u64;
        if wait <= S::LIFETIME - checked.elapsed {
            checked.advance(wait - S::GRAIN);
            let early = checked.try_acquire(cost);
            checked.expect(early.is_err(), "passed before its time");
            checked.advance(S::GRAIN);
            let on_time = checked.try_acquire(cost);
            checked.expect(on_time.is_ok(), "denied at its time");
        }
        checked.advance(pause(rng, checked));
    };
    sequences::<S>(
        7,
        |rng| some_kinds(rng, 1),
        |rng, checked| (0..8).for_each(|_| retry(rng, checked)),
    );
}
