//! What is allowed: quotas, their text, their valid ranges and the calendar that they can follow.

mod calendar;
mod joined;
mod limit;
mod number;

mod parse;
mod period;
mod scanner;
#[cfg(feature = "serde")]
mod serde;
mod units;

#[allow(unused_imports)]
pub(crate) use calendar::Calendar;
pub(crate) use joined::MAX_LIMITS;
pub use joined::Quota;
pub use limit::{Kind, Limit};
