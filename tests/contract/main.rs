//! The contract suite on each way into a local limiter.

#[cfg(target_family = "wasm")]
#[macro_use]
extern crate penstock_test_wasm;

#[macro_use]
mod suite;

use std::marker::PhantomData;
use std::time::Duration;

use penstock::{
    Denied, Granted, Key, KeyedLimiter, KeyedView, Kind, Limiter, MockClock, Quota, Receipt,
    Standing,
};

use suite::{DAY, KeyedSubject, PlanSubject, Subject};

contract!(lone, Lone<false>);
contract!(lone_aligned, Lone<true>);
contract!(integer_key, Keyed<Integer>);
contract!(short_string_key, Keyed<Text<39>>);
contract!(long_string_key, Keyed<Text<40>>);
contract!(key_with_its_own_quota, Keyed<OwnQuota>);
contract!(batches, Keyed<Batched>);
plan_contract!(lone_plans, Lone<false>, without keys);
plan_contract!(lone_aligned_plans, Lone<true>, without keys);
plan_contract!(integer_key_plans, Keyed<Integer>);
plan_contract!(long_string_key_plans, Keyed<Text<40>>);
plan_contract!(key_with_its_own_quota_plans, Keyed<OwnQuota>, without keys);
#[cfg(feature = "calendar")]
calendar_contract!(lone_calendar, Lone<true>);
#[cfg(feature = "calendar")]
calendar_contract!(integer_key_calendar, Keyed<Integer>);

mod plan_with_each_call {
    use super::*;

    tests_on!(Planned, runs: runs_of_changes_follow_the_model);
}

/// A [`Limiter`]. If `ALIGNED`, its steps and windows follow a wall clock that reads 2027.
struct Lone<const ALIGNED: bool> {
    limiter: Limiter,
    clock: MockClock,
}

impl<const ALIGNED: bool> Lone<ALIGNED> {
    fn adapted(quota: Quota) -> Quota {
        let limits = quota.limits().iter().map(|&limit| match limit.kind() {
            Kind::Stepped | Kind::Fixed | Kind::Sliding if ALIGNED => Quota::from(limit).aligned(),
            _ => limit.into(),
        });
        limits.fold(Quota::unlimited(), Quota::and)
    }
}

impl<const ALIGNED: bool> Subject for Lone<ALIGNED> {
    const START: u64 = if ALIGNED { 20_820 * DAY } else { 0 };
    const SEQUENCES: u64 = if ALIGNED { 200 } else { 600 };

    fn new(quota: Quota) -> Self {
        let clock = MockClock::new();
        clock.advance(Duration::from_nanos(5_000_000_123));
        clock.set_unix_time(Duration::from_nanos(Self::START));
        let builder = Limiter::builder(Self::adapted(quota)).clock(clock.clone());
        let limiter = builder.build().unwrap();
        Self { limiter, clock }
    }

    fn advance(&mut self, nanos: u64) {
        self.clock.advance(Duration::from_nanos(nanos));
    }

    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        self.limiter.try_acquire(cost)
    }

    fn available(&mut self) -> u64 {
        self.limiter.available()
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        self.limiter.take_up_to(tokens)
    }

    fn refund(&mut self, tokens: u64) {
        self.limiter.refund(tokens);
    }

    fn charge(&mut self, tokens: u64) -> bool {
        self.limiter.charge(tokens).is_ok()
    }

    fn reset(&mut self) {
        self.limiter.reset();
    }

    fn set_quota(&mut self, quota: Quota) -> bool {
        self.limiter.set_quota(Self::adapted(quota)).is_ok()
    }
}

impl<const ALIGNED: bool> PlanSubject for Lone<ALIGNED> {
    fn standing(&mut self) -> Standing {
        self.limiter.standing()
    }

    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied> {
        self.limiter.try_acquire_refundable(cost)
    }

    fn refund_grant(&mut self, receipt: Receipt, tokens: u64) {
        self.limiter.refund_grant(receipt, tokens);
    }

    fn block(&mut self, nanos: u64) -> bool {
        self.limiter.block(Duration::from_nanos(nanos)).is_ok()
    }
}

/// A way to use a [`KeyedLimiter`].
trait Style {
    type Key: Key;
    const OWN_QUOTA: bool = false;
    const BATCHED: bool = false;

    fn key(number: u8) -> Self::Key;
}

struct Integer;
struct Text<const BYTES: usize>;
struct OwnQuota;
struct Batched;

impl Style for Integer {
    type Key = u64;

    fn key(number: u8) -> u64 {
        number.into()
    }
}

impl<const BYTES: usize> Style for Text<BYTES> {
    type Key = String;

    fn key(number: u8) -> String {
        format!("{number:x>BYTES$}")
    }
}

impl Style for OwnQuota {
    type Key = (u8, bool);
    const OWN_QUOTA: bool = true;

    fn key(number: u8) -> (u8, bool) {
        (number, true)
    }
}

impl Style for Batched {
    type Key = u8;
    const BATCHED: bool = true;

    fn key(number: u8) -> u8 {
        number
    }
}

/// One key of a [`KeyedLimiter`]. It is evicted now and then, which must change no answer.
struct Keyed<S: Style> {
    limiter: KeyedLimiter<S::Key>,
    key: S::Key,
    clock: MockClock,
    pauses: u32,
    style: PhantomData<S>,
}

impl<S: Style> Subject for Keyed<S> {
    const SEQUENCES: u64 = 60;

    fn new(quota: Quota) -> Self {
        let (clock, key) = (MockClock::new(), S::key(0));
        clock.set_unix_time(Duration::ZERO);
        let common = if S::OWN_QUOTA {
            Quota::per_minute(3)
        } else {
            quota.clone()
        };
        let builder = KeyedLimiter::builder(common);
        let limiter = builder.clock(clock.clone()).build().unwrap();
        if S::OWN_QUOTA {
            limiter.set_key_quota(&key, quota).unwrap();
        }
        Self {
            limiter,
            key,
            clock,
            pauses: 0,
            style: PhantomData,
        }
    }

    fn advance(&mut self, nanos: u64) {
        self.clock.advance(Duration::from_nanos(nanos));
        self.pauses += 1;
        if self.pauses.is_power_of_two() {
            self.clean_up();
        }
    }

    fn clean_up(&mut self) {
        self.limiter.sweep();
    }

    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        if !S::BATCHED {
            return self.limiter.try_acquire(&self.key, cost);
        }
        let other = S::key(1);
        let batch = [(&other, 1), (&self.key, 0), (&self.key, cost), (&other, 1)];
        self.limiter.try_acquire_batch(batch)[2]
    }

    fn available(&mut self) -> u64 {
        self.limiter.available(&self.key)
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        self.limiter.take_up_to(&self.key, tokens)
    }

    fn refund(&mut self, tokens: u64) {
        self.limiter.refund(&self.key, tokens);
    }

    fn charge(&mut self, tokens: u64) -> bool {
        self.limiter.charge(&self.key, tokens).is_ok()
    }

    fn reset(&mut self) {
        self.limiter.reset(&self.key);
    }

    fn set_quota(&mut self, quota: Quota) -> bool {
        if S::OWN_QUOTA {
            return self.limiter.set_key_quota(&self.key, quota).is_ok();
        }
        self.limiter.set_quota(quota).is_ok()
    }

    fn visit_quota(&mut self, quota: Quota, original: Quota) {
        self.limiter.set_key_quota(&self.key, quota).unwrap();
        if S::OWN_QUOTA {
            self.limiter.set_key_quota(&self.key, original).unwrap();
        } else {
            self.limiter.remove_key_quota(&self.key).unwrap();
        }
    }
}

impl<S: Style> PlanSubject for Keyed<S> {
    fn standing(&mut self) -> Standing {
        self.limiter.standing(&self.key)
    }

    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied> {
        self.limiter.try_acquire_refundable(&self.key, cost)
    }

    fn refund_grant(&mut self, receipt: Receipt, tokens: u64) {
        self.limiter.refund_grant(&self.key, receipt, tokens);
    }

    fn block(&mut self, nanos: u64) -> bool {
        self.limiter
            .block(&self.key, Duration::from_nanos(nanos))
            .is_ok()
    }
}

impl<S: Style> KeyedSubject for Keyed<S> {
    fn try_acquire_with(&mut self, cost: u64, quota: &Quota) -> Result<Granted, Denied> {
        self.limiter.try_acquire_with(&self.key, cost, quota)
    }

    fn set_key_quota(&mut self, quota: Quota) {
        self.limiter.set_key_quota(&self.key, quota).unwrap();
    }
}

/// One key of a [`KeyedLimiter`], whose every call names its quota through a view.
struct Planned {
    keyed: Keyed<Integer>,
    plan: Quota,
}

impl Planned {
    fn view(&self) -> KeyedView<'_, u64> {
        self.keyed.limiter.with_quota(&self.plan)
    }
}

impl Subject for Planned {
    fn new(plan: Quota) -> Self {
        let keyed = Keyed::new(Quota::per_minute(3));
        Self { keyed, plan }
    }

    fn advance(&mut self, nanos: u64) {
        self.keyed.advance(nanos);
    }

    fn clean_up(&mut self) {
        self.keyed.clean_up();
    }

    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        self.view().try_acquire(&0, cost)
    }

    fn available(&mut self) -> u64 {
        self.view().available(&0)
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        self.view().take_up_to(&0, tokens)
    }

    fn refund(&mut self, tokens: u64) {
        self.view().refund(&0, tokens).unwrap();
    }

    fn charge(&mut self, tokens: u64) -> bool {
        self.view().charge(&0, tokens).is_ok()
    }

    fn reset(&mut self) {
        self.view().reset(&0).unwrap();
    }

    /// A plan takes effect with the key's next call.
    fn set_quota(&mut self, quota: Quota) -> bool {
        self.plan = quota;
        self.try_acquire(0).is_ok()
    }
}

impl PlanSubject for Planned {
    fn standing(&mut self) -> Standing {
        self.view().standing(&0).unwrap()
    }

    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied> {
        self.view().try_acquire_refundable(&0, cost)
    }

    fn refund_grant(&mut self, receipt: Receipt, tokens: u64) {
        self.view().refund_grant(&0, receipt, tokens).unwrap();
    }

    fn block(&mut self, nanos: u64) -> bool {
        self.view().block(&0, Duration::from_nanos(nanos)).is_ok()
    }
}
