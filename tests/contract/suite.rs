//! The contract that every face of the limiter keeps, for every algorithm.
//!
//! Implement [`Face`], and `contract!(name, Type)` makes a module of tests. [`PlanFace`] and
//! `plan_contract!` add standings, receipts, plans and blocks, and `calendar_contract!` months and
//! time zones. Another test binary can include this file with `#[macro_use] #[path = "../contract/suite.rs"] mod suite;`.

#[path = "bounds.rs"]
pub mod bounds;
#[path = "calendar.rs"]
#[allow(dead_code, reason = "a binary without the calendar leaves these out")]
pub mod calendar;
#[path = "cases.rs"]
pub mod cases;
#[path = "changes.rs"]
pub mod changes;
#[path = "checked.rs"]
mod checked;
#[path = "model.rs"]
mod model;
#[path = "plans.rs"]
pub mod plans;
#[path = "properties.rs"]
pub mod properties;

use penstock::{Denied, Granted, Quota, Receipt, Standing};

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
    /// What the clock behind steps and windows, and the wall clock, read at the start: a whole
    /// number of days, before 2028.
    const START: u64 = 0;
    /// How far the clock can be moved.
    const LIFETIME: u64 = 500 * YEAR;
    /// The largest cost that a leaky bucket takes, if its own debt limit is no lower.
    const MAX_COST: u64 = u64::MAX;
    /// Whether it can drop a bucket that is full.
    const FORGETS: bool = true;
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

    /// Drops the bucket now, if that is due and does not happen by itself.
    fn clean_up(&mut self) {}

    /// Changes the quota and at once goes back to `original`. A face with keys does it by giving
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
pub trait PlanFace: Face {
    fn standing(&mut self) -> Standing;
    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied>;
    fn refund_grant(&mut self, receipt: Receipt, tokens: u64);
    /// Says whether the block was accepted.
    fn block(&mut self, nanos: u64) -> bool;
}

/// A face whose calls can each bring a quota.
pub trait KeyedFace: PlanFace {
    fn try_acquire_with(&mut self, cost: u64, quota: &Quota) -> Result<Granted, Denied>;
    fn set_key_quota(&mut self, quota: Quota);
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
            tests_on!($face, bounds:
                runs_of_changes_stay_within_both_bounds,
                laxer_quotas_in_between_calls_cost_nothing,
            );
            tests_on!($face, changes:
                a_cut_and_a_raise_forget_nothing,
                an_unchanged_limit_keeps_its_state,
                alternating_quotas_starve_nobody,
                alternating_quotas_do_not_add_their_rates,
                a_full_bucket_does_not_forget_its_last_window,
                a_long_window_in_between_does_not_keep_what_a_short_one_has_freed,
                a_change_makes_nobody_wait_twice_for_the_same_tokens,
                what_is_held_back_stays_so_through_further_changes,
                a_cut_does_not_hold_back_what_was_only_taken_over,
                a_small_limit_that_is_full_does_not_overrule_a_large_one_that_is_empty,
                a_refund_is_not_held_back,
                a_refund_does_not_refill_a_limit_that_was_too_small_for_the_grant,
                a_charge_beyond_what_is_held_back_is_owed,
                quick_changes_do_not_prolong_a_lock_out,
                a_change_gives_no_third_window_at_once,
                a_sliding_counter_does_not_overtake_the_ceiling,
                a_cut_to_a_longer_period_still_counts_what_was_spent,
                a_limit_that_splits_and_joins_again_mints_nothing,
                a_fast_small_quota_does_not_clear_what_a_slow_large_one_has_spent,
                the_largest_burst_of_a_long_run_is_not_forgotten,
                any_kind_carries_over_to_any_other,
                limits_can_be_added_and_dropped,
                a_debt_is_carried_whole,
                a_limit_that_comes_back_takes_over_a_debt_and_no_other_charge,
                a_sliding_counters_debt_is_carried_in_whole_tokens,
                a_debt_of_centuries_goes_through_changes,
                a_refund_reaches_an_earlier_limit_only_if_the_grant_did,
                a_cut_locks_out_for_one_refill_at_most,
                a_stop_or_a_spell_without_limits_mints_nothing,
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
                a_count_of_zero_denies_everything,
                unlimited_admits_everything,
                a_leaky_bucket_spaces_calls_by_their_cost,
                weeks_start_on_monday,
            );
            $($($more)*)?
        }
    };
}

/// The tests that need a [`KeyedFace`]. With `without keys`, only those that need a [`PlanFace`].
macro_rules! plan_contract {
    ($name:ident, $face:ty) => {
        plan_contract!($name, $face, without keys, {
            tests_on!($face, bounds: runs_of_plans_stay_within_both_bounds);
            tests_on!($face, plans:
                a_plan_carries_over_as_a_change_does,
                plans_that_take_turns_at_each_boundary_do_not_add_up,
                a_stop_in_between_does_not_hide_a_change_of_timing,
                a_keys_own_quota_wins_over_a_plan,
                no_plan_lifts_a_block,
            );
        });
    };
    ($name:ident, $face:ty, without keys $(, { $($more:tt)* })?) => {
        mod $name {
            use super::*;

            tests_on!($face, properties: standings_and_blocks_follow_the_model);
            tests_on!($face, bounds:
                a_refund_never_beats_not_having_called,
            );
            tests_on!($face, plans:
                a_standing_tells_each_limit_and_spends_nothing,
                a_late_refund_does_not_return_what_time_has,
                a_prompt_refund_returns_the_grant_and_no_more,
                a_refund_goes_to_each_limit_that_still_counts_it,
                a_standing_shows_what_a_change_holds_back,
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
    ($name:ident, $face:ty) => {
        mod $name {
            use super::*;

            tests_on!($face, calendar:
                a_month_resets_on_the_first,
                a_billing_day_moves_to_the_end_of_a_short_month,
                a_day_follows_daylight_saving,
                steps_and_debts_go_by_whole_months,
                a_sliding_month_is_weighed_by_its_own_length,
                a_change_of_calendar_keeps_what_is_spent,
            );
        }
    };
}
