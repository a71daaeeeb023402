//! Where time comes from.

#[cfg(feature = "std")]
mod coarse;
#[cfg(feature = "std")]
mod counter;
mod mock;
mod source;
mod timeline;

pub(crate) use mock::Alarm;
pub use mock::MockClock;
pub use source::Clock;
pub(crate) use timeline::{Reading, Timeline};
