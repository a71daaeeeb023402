//! A subject whose every answer is held against the model.

use std::time::Duration;

use penstock::{Denied, Granted, Limit, Quota, Reason};

use super::meter::Side;
use super::model::{Model, max_cost};
use super::{PlanSubject, Subject};

pub struct Checked<S> {
    subject: S,
    pub quota: Quota,
    pub lower: Model,
    upper: Model,
    pub elapsed: u64,
    /// What led here, for a failure to print.
    history: Vec<String>,
}

impl<S: Subject> Checked<S> {
    pub fn new(quota: Quota) -> Self {
        Self {
            subject: S::new(quota.clone()),
            lower: Model::new::<S>(&quota, Side::Lower(S::GRAIN)),
            upper: Model::new::<S>(&quota, Side::Upper(S::EARLY)),
            elapsed: 0,
            history: vec![format!("new({quota})")],
            quota,
        }
    }

    /// The most tokens that can be there at once.
    pub fn burst(&self) -> u64 {
        self.quota.limits().iter().map(|l| l.burst()).min().unwrap()
    }

    fn both(&mut self, step: impl Fn(&mut Model)) {
        step(&mut self.lower);
        step(&mut self.upper);
    }

    #[track_caller]
    pub fn expect(&self, holds: bool, what: &str) {
        let (lower, upper) = (&self.lower, &self.upper);
        assert!(
            holds,
            "{what}\n{}\nlower: {lower:?}\nupper: {upper:?}",
            self.history.join("\n")
        );
    }

    #[track_caller]
    fn expect_tokens(&self, tokens: u64) {
        let range = self.lower.available()..=self.upper.available();
        self.expect(
            range.contains(&tokens),
            &format!("expected {range:?} tokens"),
        );
    }

    /// `wait` is the time until `reached` holds, rounded up to the grain.
    #[track_caller]
    fn expect_wait(&self, wait: Duration, reached: impl Fn(&Model) -> bool) {
        let wait = wait.as_nanos() as u64;
        self.expect(reached(&self.upper.after(wait)), "the wait is too short");
        let sooner = wait
            .checked_sub(S::GRAIN)
            .map(|wait| self.lower.after(wait));
        self.expect(!sooner.is_some_and(|m| reached(&m)), "the wait is too long");
    }

    /// Moves on by whole grains, and says whether the subject's lifetime allowed that.
    pub fn advance(&mut self, nanos: u64) -> bool {
        let nanos = nanos - nanos % S::GRAIN;
        let fits = nanos <= S::LIFETIME - self.elapsed;
        if fits {
            self.history.push(format!("advance({nanos})"));
            self.subject.advance(nanos);
            self.both(|model| model.advance(nanos));
            self.elapsed += nanos;
        }
        fits
    }

    pub fn clean_up(&mut self) {
        self.history.push("clean_up()".into());
        self.subject.clean_up();
    }

    pub fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        let decision = self.subject.try_acquire(cost);
        self.history
            .push(format!("try_acquire({cost}) = {decision:?}"));
        match decision {
            Ok(granted) => {
                self.expect(self.upper.admits(cost), "over-granted");
                self.both(|model| model.charge(cost));
                self.expect_tokens(granted.remaining());
                if self.lower.blocked == 0 {
                    self.expect_wait(granted.reset_after(), Model::is_full);
                }
            }
            Err(denied) => {
                self.expect(!self.lower.admits(cost), "denied what is due");
                self.start_block(cost, denied);
                self.expect_tokens(denied.remaining());
                self.check_cause(cost, denied);
            }
        }
        decision
    }

    /// Starts the longest block of the limits that deny. Where the two models differ on which do,
    /// the denial's wait tells.
    fn start_block(&mut self, cost: u64, denied: Denied) {
        let Some(wait) = denied.retry_after().filter(|_| self.lower.blocked == 0) else {
            return;
        };
        let longest = |model: &Model| {
            model
                .short_of(cost)
                .filter_map(|(_, limit)| limit.block())
                .max()
        };
        let likely = longest(&self.lower)
            .filter(|&block| block <= wait && denied.reason() == Reason::Blocked);
        let block = likely.or(longest(&self.upper)).unwrap_or_default();
        self.both(|model| model.blocked = block.as_nanos() as u64);
    }

    fn check_cause(&self, cost: u64, denied: Denied) {
        let index = denied.limit_index();
        let Some(wait) = denied.retry_after() else {
            self.expect(denied.reason() == Reason::NeverFits, "the wrong reason");
            return self.expect(cost > max_cost(&self.quota.limits()[index]), "it can fit");
        };
        let is_blocked = self.lower.blocked > 0;
        let reason = if is_blocked {
            Reason::Blocked
        } else {
            Reason::Exhausted
        };
        self.expect(denied.reason() == reason, "the wrong reason");
        self.expect(!wait.is_zero(), "a denial with no wait");
        self.expect_wait(wait, |model| model.admits(cost));
        let just_before = self.lower.after(wait.as_nanos() as u64 - S::GRAIN);
        let is_last = just_before.short_of(cost).any(|(short, _)| short == index);
        self.expect(is_last || is_blocked, "another limit has a longer wait");
    }

    pub fn available(&mut self) -> u64 {
        let tokens = self.subject.available();
        self.history.push(format!("available() = {tokens}"));
        self.expect_tokens(tokens);
        tokens
    }

    pub fn take_up_to(&mut self, tokens: u64) {
        let expected = self.available().min(tokens);
        let taken = self.subject.take_up_to(tokens);
        self.history.push(format!("take_up_to({tokens}) = {taken}"));
        self.expect(taken == expected, "took the wrong number");
        self.both(|model| model.charge(taken));
    }

    pub fn refund(&mut self, tokens: u64) {
        self.history.push(format!("refund({tokens})"));
        self.subject.refund(tokens);
        self.both(|model| model.refund(tokens));
    }

    pub fn charge(&mut self, tokens: u64) {
        let accepted = self.subject.charge(tokens);
        self.history.push(format!("charge({tokens}) = {accepted}"));
        if accepted {
            self.expect(
                self.upper.headroom() >= tokens.into(),
                "past the debt limit",
            );
            self.both(|model| model.charge(tokens));
        } else {
            self.expect(self.lower.headroom() < tokens.into(), "the debt would fit");
        }
    }

    pub fn reset(&mut self) {
        self.history.push("reset()".into());
        self.subject.reset();
        self.both(Model::reset);
    }

    pub fn set_quota(&mut self, quota: Quota) {
        // Redis cannot tell this from any other call, so it is no change there.
        if quota == self.quota {
            return;
        }
        let accepted = self.subject.set_quota(quota.clone());
        self.history
            .push(format!("set_quota({quota}) = {accepted}"));
        self.expect(accepted, "a valid quota was refused");
        self.both(|model| model.change(&quota));
        self.quota = quota;
    }
}

impl<S: PlanSubject> Checked<S> {
    pub fn block(&mut self, nanos: u64) {
        self.history.push(format!("block({nanos})"));
        let accepted = self.subject.block(nanos);
        self.expect(accepted, "a valid block was refused");
        self.both(|model| model.blocked = model.blocked.max(nanos));
    }

    pub fn standing(&mut self) {
        let standing = self.subject.standing();
        self.history.push(format!("standing() = {standing:?}"));
        self.expect_tokens(standing.remaining());
        let blocked = standing.blocked_for().unwrap_or_default();
        self.expect(
            blocked == Duration::from_nanos(self.lower.blocked),
            "the wrong block",
        );
        self.expect(
            standing.iter().len() == self.quota.limits().len(),
            "a limit is missing",
        );
        for (index, (stands, limit)) in standing.iter().zip(self.quota.limits()).enumerate() {
            let terms =
                |limit: &Limit| (limit.count(), limit.period(), limit.burst(), limit.kind());
            self.expect(terms(stands.limit()) == terms(limit), "the wrong limit");
            let tokens = |model: &Model| model.balances().nth(index).unwrap().max(0) as u64;
            let range = tokens(&self.lower)..=tokens(&self.upper);
            self.expect(range.contains(&stands.remaining()), "the wrong tokens");
            let used =
                |model: &Model| i128::from(limit.burst()) - model.balances().nth(index).unwrap();
            let range = used(&self.upper)..=used(&self.lower);
            self.expect(range.contains(&stands.used().into()), "the wrong use");
            self.expect_wait(stands.reset_after(), |model| tokens(model) == limit.burst());
            let next = limit.burst().min(stands.remaining() + 1);
            self.expect_wait(stands.next_after(), |model| tokens(model) >= next);
        }
    }
}
