//! The contract that every limiter keeps, for every algorithm.
//!
//! Implement [`Subject`], and `contract!(name, Type)` makes a module of tests. [`PlanSubject`] and
//! `plan_contract!` add standings, receipts, plans and blocks, and `calendar_contract!` months and
//! time zones. Another test binary can include this file with `#[macro_use] #[path = "../contract/suite.rs"] mod suite;`.

#[path = "calendar.rs"]
#[allow(dead_code, reason = "a binary without the calendar leaves these out")]
pub mod calendar;
#[path = "cases.rs"]
pub mod cases;
#[path = "changes.rs"]
pub mod changes;
#[path = "checked.rs"]
mod checked;
#[path = "meter.rs"]
mod meter;
#[path = "model.rs"]
mod model;
#[path = "plans.rs"]
pub mod plans;
#[path = "properties.rs"]
pub mod properties;
#[path = "rule.rs"]
mod rule;
#[path = "runs.rs"]
pub mod runs;

use penstock::{Denied, Granted, Quota, Receipt, Standing};

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000 * US;
pub const SECOND: u64 = 1_000 * MS;
pub const HOUR: u64 = 3_600 * SECOND;
pub const DAY: u64 = 24 * HOUR;
pub const YEAR: u64 = 365 * DAY;

/// A limiter under test: one bucket, on a clock that the test moves. All times are nanoseconds.
pub trait Subject: Sized {
    /// Time moves, periods come, and waits are rounded up in multiples of this.
    const GRAIN: u64 = 1;
    /// How much earlier than exact arithmetic a token bucket may be.
    const EARLY: u64 = 2;
    /// What the clock behind steps and windows, and the wall clock, read at the start: a whole
    /// number of days, before 2028.
    const START: u64 = 0;
    /// How far the clock can be moved.
    const LIFETIME: u64 = 500 * YEAR;
    /// The largest cost that a leaky bucket takes, if its own debt limit is no lower.
    const MAX_COST: u64 = u64::MAX;
    /// Whether what it grants is also charged to the counts that it keeps from earlier quotas.
    const CHARGES_KEPT_COUNTS: bool = false;
    /// How many seeded sequences each property runs.
    const SEQUENCES: u64 = 150;

    /// Whether a quota that is valid for a local limiter is within this subject's range too.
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

    /// Drops the bucket now, if that is due and does not happen by itself.
    fn clean_up(&mut self) {}

    /// Changes the quota and at once goes back to `original`. A subject with keys does it by giving
    /// the key a quota of its own, and removing that.
    fn visit_quota(&mut self, quota: Quota, original: Quota) {
        assert!(self.set_quota(quota) && self.set_quota(original));
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        let taken = self.available().min(tokens);
        self.try_acquire(taken).unwrap();
        taken
    }
}

/// The calls that paid plans rest on.
pub trait PlanSubject: Subject {
    fn standing(&mut self) -> Standing;
    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied>;
    fn refund_grant(&mut self, receipt: Receipt, tokens: u64);
    /// Says whether the block was accepted.
    fn block(&mut self, nanos: u64) -> bool;
}

/// A subject whose calls can each bring a quota.
pub trait KeyedSubject: PlanSubject {
    fn try_acquire_with(&mut self, cost: u64, quota: &Quota) -> Result<Granted, Denied>;
    fn set_key_quota(&mut self, quota: Quota);
}

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Makes a test of each named function, on one subject.
macro_rules! tests_on {
    ($subject:ty, $module:ident: $($test:ident),* $(,)?) => {$(
        #[test]
        fn $test() {
            suite::$module::$test::<$subject>();
        }
    )*};
}

/// The whole suite on one subject. `contract!(name, Type, without changes)` leaves out `set_quota`.
macro_rules! contract {
    ($name:ident, $subject:ty) => {
        contract!($name, $subject, without changes, {
            tests_on!($subject, properties: changes_of_quota_follow_the_model);
            tests_on!($subject, runs:
                runs_of_changes_follow_the_model,
                quotas_that_take_turns_give_no_more_than_side_by_side,
            );
            tests_on!($subject, changes:
                a_new_quota_keeps_what_is_spent,
                a_new_quota_is_not_backdated,
                a_quota_changes_between_any_rates,
                changing_back_and_forth_mints_nothing,
                a_refused_change_changes_nothing,
                a_cut_and_a_raise_forget_nothing,
                an_unchanged_limit_keeps_its_state,
                a_long_window_in_between_does_not_keep_what_a_short_one_has_freed,
                quick_changes_do_not_prolong_a_lock_out,
                a_cut_to_a_longer_period_still_counts_what_was_spent,
                the_largest_burst_of_a_long_run_is_not_forgotten,
                any_kind_carries_over_to_any_other,
                limits_can_be_added_and_dropped,
                a_debt_is_carried_whole,
                a_sliding_counters_debt_is_carried_in_whole_tokens,
                a_debt_of_centuries_goes_through_changes,
                a_cut_locks_out_for_one_refill_at_most,
                a_stop_or_a_spell_without_limits_mints_nothing,
                an_added_limit_and_a_shorter_window_start_full,
                what_another_kind_has_spent_is_dated_at_the_change,
                a_count_is_kept_until_both_limits_would_have_refilled,
                a_kept_count_gets_no_refund,
                a_debt_is_owed_in_one_place,
                the_eight_counts_with_the_most_spent_are_kept,
            );
        });
    };
    ($name:ident, $subject:ty, without changes $(, { $($more:tt)* })?) => {
        mod $name {
            use super::*;

            tests_on!($subject, properties:
                token_buckets_follow_the_model,
                steps_and_fixed_windows_follow_the_model,
                sliding_counters_follow_the_model,
                logs_follow_the_model,
                joined_limits_follow_the_model,
                a_retry_passes_at_exactly_its_time,
            );
            tests_on!($subject, cases:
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
                a_count_of_zero_denies_everything,
                unlimited_admits_everything,
                a_leaky_bucket_spaces_calls_by_their_cost,
                weeks_start_on_monday,
            );
            $($($more)*)?
        }
    };
}

/// The tests that need a [`KeyedSubject`]. With `without keys`, only those that need a [`PlanSubject`].
macro_rules! plan_contract {
    ($name:ident, $subject:ty) => {
        plan_contract!($name, $subject, without keys, {
            tests_on!($subject, plans:
                a_plan_carries_over_as_a_change_does,
                a_keys_own_quota_wins_over_a_plan,
                no_plan_lifts_a_block,
            );
        });
    };
    ($name:ident, $subject:ty, without keys $(, { $($more:tt)* })?) => {
        mod $name {
            use super::*;

            tests_on!($subject, properties: standings_and_blocks_follow_the_model);
            tests_on!($subject, runs:
                a_refund_never_beats_not_having_called,
            );
            tests_on!($subject, plans:
                a_standing_tells_each_limit_and_spends_nothing,
                a_late_refund_does_not_return_what_time_has,
                a_prompt_refund_returns_the_grant_and_no_more,
                a_refund_goes_to_each_limit_that_still_counts_it,
                a_refund_follows_its_grant_through_a_change,
                overlapping_blocks_do_not_add_up,
                the_first_denial_starts_the_quotas_block,
                the_longest_block_of_those_that_deny_starts,
                a_block_outlasts_a_change_and_not_a_reset,
            );
            $($($more)*)?
        }
    };
}

/// The tests that need the feature `calendar`.
#[allow(unused_macros)]
macro_rules! calendar_contract {
    ($name:ident, $subject:ty) => {
        mod $name {
            use super::*;

            tests_on!($subject, calendar:
                a_month_resets_on_the_first,
                a_billing_day_moves_to_the_end_of_a_short_month,
                a_day_follows_daylight_saving,
                steps_and_debts_go_by_whole_months,
                a_sliding_month_is_weighed_by_its_own_length,
                a_change_of_calendar_keeps_what_is_spent,
                a_daily_limit_that_is_added_starts_full,
                a_new_billing_day_brings_a_whole_month,
            );
        }
    };
}
