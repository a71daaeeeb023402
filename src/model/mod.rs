//! What a rate limit is: quotas, the algorithms behind them, and the answers that they give.
//!
//! Nothing here uses `std`, atomics or keys, and time is always an argument.
//!
//! | Word | Meaning |
//! |---|---|
//! | limit, quota | what the user wrote: one limit, or several joined |
//! | meter, rule | a limit and a quota, compiled for arithmetic |
//! | state | what is stored for one limit |
//! | balance | a state opened at one moment, to read or change |
//! | bucket | all that is stored for one key, or for one `Limiter` |
//! | earlier limit | a meter and a state that a bucket keeps after a change of quota |

pub(crate) mod algorithm;
mod allowance;
pub(crate) mod bucket;
mod carry;
mod ceiling;
pub(crate) mod change;
pub(crate) mod decision;
pub(crate) mod earlier;
pub(crate) mod error;
pub(crate) mod hint;
pub(crate) mod limits;
pub(crate) mod meter;
pub(crate) mod packed;
pub(crate) mod quota;
pub(crate) mod rule;
pub(crate) mod standing;
pub(crate) mod time;
