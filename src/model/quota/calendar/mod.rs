//! Windows that follow the calendar: months, and the clocks of a time zone.
//!
//! A [`Schedule`] says where a limit's windows start. A [`Calendar`] is the table made from one, in
//! which a decision finds its window. Without the feature `calendar`, no `Calendar` can be made.

#[cfg(not(feature = "calendar"))]
mod absent;
#[cfg(feature = "calendar")]
mod months;
#[cfg(feature = "calendar")]
mod registry;
#[cfg(feature = "calendar")]
mod runs;
mod schedule;
#[cfg(all(test, feature = "calendar"))]
mod tests;

#[cfg(not(feature = "calendar"))]
use absent as tables;
#[cfg(feature = "calendar")]
use registry as tables;
pub(super) use schedule::{Schedule, Zone};
pub(crate) use tables::Calendar;
pub(super) use tables::MISSING;
