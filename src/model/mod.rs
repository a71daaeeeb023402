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
//! | kept count | the state of a limit that a change of quota replaced |

pub(crate) mod algorithm;
pub(crate) mod bucket;
pub(crate) mod change;
pub(crate) mod decision;
pub(crate) mod error;
pub(crate) mod hint;
pub(crate) mod kept;
pub(crate) mod limits;
pub(crate) mod meter;
pub(crate) mod packed;
pub(crate) mod quota;
pub(crate) mod request;
pub(crate) mod rule;
pub(crate) mod standing;
pub(crate) mod time;
