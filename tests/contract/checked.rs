//! A face whose every answer is held against the model.

use std::time::Duration;

use penstock::{Denied, Granted, Quota, Reason};

use super::Face;
use super::model::{Model, Side};

pub struct Checked<F> {
    face: F,
    pub quota: Quota,
    pub floor: Model,
    ceiling: Model,
    pub elapsed: u64,
    /// What led here, for a failure to print.
    history: Vec<String>,
}

impl<F: Face> Checked<F> {
    pub fn new(quota: Quota) -> Self {
        Self {
            face: F::new(quota.clone()),
            floor: Model::new(&quota, Side::Floor(F::GRAIN), F::START),
            ceiling: Model::new(&quota, Side::Ceiling(F::EARLY), F::START),
            elapsed: 0,
            history: vec![format!("new({quota})")],
            quota,
        }
    }

    /// The largest cost that fits.
    pub fn burst(&self) -> u64 {
        self.quota.limits().iter().map(|l| l.burst()).min().unwrap()
    }

    fn both(&mut self, step: impl Fn(&mut Model)) {
        step(&mut self.floor);
        step(&mut self.ceiling);
    }

    #[track_caller]
    pub fn expect(&self, holds: bool, what: &str) {
        let (floor, ceiling) = (&self.floor, &self.ceiling);
        assert!(
            holds,
            "{what}\n{}\nfloor: {floor:?}\nceiling: {ceiling:?}",
            self.history.join("\n")
        );
    }

    #[track_caller]
    fn expect_tokens(&self, tokens: u64) {
        let range = self.floor.available()..=self.ceiling.available();
        self.expect(
            range.contains(&tokens),
            &format!("expected {range:?} tokens"),
        );
    }

    /// `wait` is the time until `reached` holds, rounded up to the grain.
    #[track_caller]
    fn expect_wait(&self, wait: Duration, reached: impl Fn(&Model) -> bool) {
        let wait = wait.as_nanos() as u64;
        self.expect(reached(&self.ceiling.after(wait)), "the wait is too short");
        let sooner = wait
            .checked_sub(F::GRAIN)
            .map(|wait| self.floor.after(wait));
        self.expect(!sooner.is_some_and(|m| reached(&m)), "the wait is too long");
    }

    /// Moves on by whole grains, and says whether the face's lifetime allowed that.
    pub fn advance(&mut self, nanos: u64) -> bool {
        let nanos = nanos - nanos % F::GRAIN;
        let fits = nanos <= F::LIFETIME - self.elapsed;
        if fits {
            self.history.push(format!("advance({nanos})"));
            self.face.advance(nanos);
            self.both(|model| model.advance(nanos));
            self.elapsed += nanos;
        }
        fits
    }

    pub fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        let decision = self.face.try_acquire(cost);
        self.history
            .push(format!("try_acquire({cost}) = {decision:?}"));
        match decision {
            Ok(granted) => {
                self.expect(cost <= self.ceiling.available(), "over-granted");
                self.both(|model| model.charge(cost));
                self.expect_tokens(granted.remaining());
                self.expect_wait(granted.reset_after(), Model::is_full);
            }
            Err(denied) => {
                self.expect(cost > self.floor.available(), "denied what is due");
                self.expect_tokens(denied.remaining());
                self.check_cause(cost, denied);
            }
        }
        decision
    }

    fn check_cause(&self, cost: u64, denied: Denied) {
        let index = denied.limit_index();
        let Some(wait) = denied.retry_after() else {
            self.expect(denied.reason() == Reason::NeverFits, "the wrong reason");
            return self.expect(cost > self.quota.limits()[index].burst(), "it can fit");
        };
        self.expect(denied.reason() == Reason::Exhausted, "the wrong reason");
        self.expect(!wait.is_zero(), "a denial with no wait");
        self.expect_wait(wait, |model| model.available() >= cost);
        let just_before = self.floor.after(wait.as_nanos() as u64 - F::GRAIN);
        let balance = just_before.balances().nth(index).unwrap();
        self.expect(balance < cost.into(), "another limit has a longer wait");
    }

    pub fn available(&mut self) -> u64 {
        let tokens = self.face.available();
        self.history.push(format!("available() = {tokens}"));
        self.expect_tokens(tokens);
        tokens
    }

    pub fn take_up_to(&mut self, tokens: u64) {
        let expected = self.available().min(tokens);
        let taken = self.face.take_up_to(tokens);
        self.history.push(format!("take_up_to({tokens}) = {taken}"));
        self.expect(taken == expected, "took the wrong number");
        self.both(|model| model.charge(taken));
    }

    pub fn refund(&mut self, tokens: u64) {
        self.history.push(format!("refund({tokens})"));
        self.face.refund(tokens);
        self.both(|model| model.refund(tokens));
    }

    pub fn charge(&mut self, tokens: u64) {
        let accepted = self.face.charge(tokens);
        self.history.push(format!("charge({tokens}) = {accepted}"));
        if accepted {
            self.expect(
                self.ceiling.headroom() >= tokens.into(),
                "past the debt limit",
            );
            self.both(|model| model.charge(tokens));
        } else {
            self.expect(self.floor.headroom() < tokens.into(), "the debt would fit");
        }
    }

    pub fn reset(&mut self) {
        self.history.push("reset()".into());
        self.face.reset();
        self.both(Model::reset);
    }

    pub fn set_quota(&mut self, quota: Quota) {
        let accepted = self.face.set_quota(quota.clone());
        self.history
            .push(format!("set_quota({quota}) = {accepted}"));
        let (floor, ceiling) = (self.floor.changed(&quota), self.ceiling.changed(&quota));
        if accepted {
            (self.floor, self.ceiling, self.quota) = (floor, ceiling, quota);
            self.expect(self.ceiling.headroom() >= 0, "past the debt limit");
        } else {
            // A sliding counter's or a log's debt may be taken up by the new count.
            let owed = self.floor.balance().min(0).unsigned_abs();
            let too_deep = quota.limits().iter().any(|l| owed > l.max_debt().into());
            self.expect(too_deep, "the debt would fit");
        }
    }
}
