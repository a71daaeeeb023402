//! Seeded mixes of waits, cancellations and tries.

use fastrand::Rng;
use penstock::{Limiter, MockClock, Reason};

use crate::tasks::Tasks;
use crate::{keyed, ms, quota};

const QUOTAS: [&str; 10] = [
    "100/s burst 6 and 12/200ms fixed",
    "100/s burst 6",
    "100/s burst 6 queue 9",
    "100/s leaky queue 4",
    "2/20ms stepped burst 6",
    "6/50ms fixed",
    "6/50ms fixed queue 12",
    "6/50ms sliding",
    "6/50ms log",
    "100/s burst 6 and 12/200ms log",
];

/// A limiter that nobody waits for. It is told of every grant, and so knows what is due.
struct Referee {
    /// Allows the slack for a late timer on top of the quota.
    lenient: Limiter,
    lenient_clock: MockClock,
    strict: Limiter,
}

impl Referee {
    fn new(text: &str, clock: &MockClock) -> Self {
        let on = |clock: &MockClock| Limiter::builder(quota(text)).clock(clock.clone()).build();
        let lenient_clock = MockClock::new();
        Self {
            lenient: on(&lenient_clock).unwrap(),
            lenient_clock,
            strict: on(clock).unwrap(),
        }
    }

    /// Dates a grant as early as the quota allows within the slack.
    fn admits(&self, cost: u64, now: u64) -> bool {
        self.strict.charge(cost).unwrap();
        let clock = &self.lenient_clock;
        clock.set(clock.elapsed().max(ms(now.saturating_sub(5))));
        if let Err(denied) = self.lenient.try_acquire(cost) {
            clock.advance(denied.retry_after().unwrap());
            self.lenient.try_acquire(cost).unwrap();
        }
        clock.elapsed() <= ms(now) + std::time::Duration::from_nanos(2)
    }
}

fn mix(text: &str, seed: u64) {
    let ((limiter, clock), mut rng) = (keyed::<u8>(text), Rng::with_seed(seed));
    let (mut tasks, referee) = (Tasks::new(&clock), Referee::new(text, &clock));
    let limit = limiter.quota().limits()[0];
    // Each task's cost, start and longest wait.
    let (mut asked, mut seen, mut latest) = (Vec::<(u64, u64, u64)>::new(), 0, None);
    for step in 0.. {
        let (cost, now, pending) = (rng.u64(1..=limit.burst()), tasks.now(), tasks.pending());
        match rng.u8(..40) {
            _ if step >= 1_000 && pending.is_empty() => break,
            _ if step >= 1_000 => tasks.run_until(now + 1),
            0 => {
                asked.push((cost, now, u64::MAX));
                tasks.spawn(limiter.acquire(&0, cost));
            }
            1 => {
                asked.push((cost, now, rng.u64(..200)));
                tasks.spawn(limiter.acquire_within(&0, cost, ms(asked[asked.len() - 1].2)));
            }
            2 if rng.bool() => rng
                .choice(pending)
                .into_iter()
                .for_each(|task| tasks.cancel(task)),
            3..6 if limiter.try_acquire(&0, cost).is_ok() => {
                assert!(pending.is_empty(), "{text} {seed}: a try passed a waiter");
                assert!(referee.admits(cost, now), "{text} {seed}: over-granted");
            }
            _ => tasks.run_until(now + 1),
        }
        tasks.run();

        for &(task, time, decision) in &tasks.ended[seen..] {
            let (cost, start, max_wait) = asked[task];
            match decision {
                Ok(_) => {
                    assert!(
                        latest.replace(task) < Some(task),
                        "{text} {seed}: out of order"
                    );
                    assert!(referee.admits(cost, time), "{text} {seed}: over-granted");
                    assert!(time - start <= max_wait, "{text} {seed}: waited too long");
                }
                Err(denied) => {
                    assert_eq!(time, start, "{text} {seed}: {denied:?} came late");
                    assert_ne!(denied.reason(), Reason::Exhausted);
                }
            }
        }
        seen = tasks.ended.len();
        let costs: Vec<_> = tasks.pending().iter().map(|&task| asked[task].0).collect();
        assert!(costs.iter().sum::<u64>() <= limit.queue().unwrap_or(u64::MAX));
        let first_is_due = costs
            .first()
            .is_some_and(|&cost| referee.strict.available() >= cost);
        assert!(!first_is_due, "{text} {seed}: a waiter is left behind");
        assert!(step < 20_000, "{text} {seed}: a waiter never ends");
    }
    assert!(tasks.grants().len() > 5);
    clock.advance(ms(400));
    limiter.sweep();
    assert!(limiter.is_empty(), "{text} {seed}: a queue is left");
}

#[test]
fn waits_keep_their_order_and_the_bound_and_all_end() {
    for text in QUOTAS {
        (0..20).for_each(|seed| mix(text, seed));
    }
}
