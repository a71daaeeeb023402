//! How many tokens to draw at once: more as demand grows, fewer as the bucket runs low.
//!
//! A holder draws `affordable(wanted(..), balance)` tokens. If that is 0, it takes from the bucket
//! call by call, so the last tokens always go to calls that are really there.

/// A draw is at most the burst divided by this, which bounds what a short interval can gain.
const BURST_SHARE: u64 = 16;
/// A draw is at most the bucket's balance divided by this, which leaves the rest for others.
pub(crate) const BALANCE_SHARE: u64 = 4;
/// A draw is at most this many times the demand seen, so a brief flurry strands little.
const GROWTH: u64 = 8;

/// The most tokens that are ever drawn at once from a bucket that holds `burst`.
pub(crate) fn largest_draw(burst: u64) -> u64 {
    burst / BURST_SHARE
}

/// The tokens that would last for `span`, for a holder whose callers asked for `demand` tokens in
/// the last `elapsed`. The two times may be in any one unit.
pub(crate) fn wanted(demand: u64, elapsed: u64, span: u64, burst: u64) -> u64 {
    let at_this_pace = (u128::from(demand) * u128::from(span)).div_ceil(elapsed.max(1).into());
    let most = demand.saturating_mul(GROWTH).min(largest_draw(burst));
    at_this_pace.min(most.into()) as u64
}

/// How many of the `wanted` tokens may be drawn from a bucket that has `balance` now.
pub(crate) fn affordable(wanted: u64, balance: u64) -> u64 {
    wanted.min(balance / BALANCE_SHARE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draw_follows_demand_within_its_bounds() {
        for (demand, elapsed, burst, tokens) in [
            (100, 1_000, 1_000_000, 10),
            (100, 50, 1_000_000, 200),
            (100, 0, 1_000_000, 800),
            (100, 0, 160, 10),
            (100, 0, 15, 0),
            (0, 10, 1_000_000, 0),
            (u64::MAX, 1, u64::MAX, u64::MAX / 16),
        ] {
            assert_eq!(wanted(demand, elapsed, 100, burst), tokens);
        }
        let drawn = [1_000, 100, 4, 3].map(|balance| affordable(50, balance));
        assert_eq!(drawn, [50, 25, 1, 0]);
    }
}
