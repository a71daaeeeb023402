//! What a rate limit is: quotas, the algorithms behind them, and the answers that they give.
//!
//! Nothing here uses `std`, atomics or keys, and time is always an argument.

pub(crate) mod decision;
pub(crate) mod error;
pub(crate) mod quota;
pub(crate) mod standing;
