//! The contract that every face of the limiter keeps, for every algorithm.
//!
//! Implement [`Face`], and `contract!(name, Type)` makes a module of all the tests. Another test
//! binary can include this file with `#[macro_use] #[path = "../contract/suite.rs"] mod suite;`.

#[path = "cases.rs"]
pub mod cases;
#[path = "checked.rs"]
mod checked;
#[path = "model.rs"]
mod model;
#[path = "properties.rs"]
pub mod properties;

use penstock::{Denied, Granted, Quota};

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000 * US;
pub const SECOND: u64 = 1_000 * MS;
pub const HOUR: u64 = 3_600 * SECOND;
pub const DAY: u64 = 24 * HOUR;
pub const YEAR: u64 = 365 * DAY;

/// One bucket, on a clock that the test moves. All times are nanoseconds.
pub trait Face: Sized {
    /// Time moves, periods come, and waits are rounded up in multiples of this.
    const GRAIN: u64 = 1;
    /// How much earlier than exact arithmetic a token bucket may be.
    const EARLY: u64 = 2;
    /// What the clock behind steps and windows reads at the start: a whole number of days.
    const START: u64 = 0;
    /// How far the clock can be moved.
    const LIFETIME: u64 = 500 * YEAR;
    /// How many seeded sequences each property runs.
    const SEQUENCES: u64 = 150;

    /// Whether a quota that is valid for a local limiter is within this face's range too.
    fn holds(_quota: &Quota) -> bool {
        true
    }

    /// A full bucket that nothing has used.
    fn new(quota: Quota) -> Self;
    fn advance(&mut self, nanos: u64);
    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied>;
    fn available(&mut self) -> u64;
    fn refund(&mut self, tokens: u64);
    /// Says whether the charge was accepted.
    fn charge(&mut self, tokens: u64) -> bool;
    fn reset(&mut self);
    /// Says whether the change was accepted.
    fn set_quota(&mut self, quota: Quota) -> bool;

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        let taken = self.available().min(tokens);
        self.try_acquire(taken).unwrap();
        taken
    }
}

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Makes a test of each named function, on one face.
macro_rules! tests_on {
    ($face:ty, $module:ident: $($test:ident),* $(,)?) => {$(
        #[test]
        fn $test() {
            suite::$module::$test::<$face>();
        }
    )*};
}

/// The whole suite on one face. `contract!(name, Type, without changes)` leaves out `set_quota`.
macro_rules! contract {
    ($name:ident, $face:ty) => {
        contract!($name, $face, without changes, {
            tests_on!($face, properties: changes_of_quota_follow_the_model);
            tests_on!($face, cases:
                a_new_quota_keeps_what_is_spent,
                a_new_quota_is_not_backdated,
                a_quota_changes_between_any_rates,
                changing_back_and_forth_mints_nothing,
                a_refused_change_changes_nothing,
            );
        });
    };
    ($name:ident, $face:ty, without changes $(, { $($more:tt)* })?) => {
        mod $name {
            use super::*;

            tests_on!($face, properties:
                token_buckets_follow_the_model,
                steps_and_fixed_windows_follow_the_model,
                sliding_counters_follow_the_model,
                logs_follow_the_model,
                joined_limits_follow_the_model,
                a_retry_passes_at_exactly_its_time,
            );
            tests_on!($face, cases:
                the_burst_then_the_rate,
                polling_loses_no_fraction,
                high_rates_are_exact,
                a_cost_above_the_burst_never_fits,
                a_cost_of_zero_always_passes,
                long_idling_fills_the_bucket_and_no_more,
                half_a_token_is_not_available,
                no_step_is_lost,
                windows_end_on_their_boundaries,
                a_log_never_passes_its_count_in_any_window,
                a_denial_charges_no_joined_limit,
                a_refund_stops_at_the_burst,
                settling_afterwards_keeps_the_rate,
                debt_reaches_a_hundred_bursts,
                debt_stops_at_its_stated_limit,
            );
            $($($more)*)?
        }
    };
}
