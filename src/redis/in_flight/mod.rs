//! Permits in flight, counted across a fleet.

mod holder;
mod limiter;
mod script;

pub(super) use holder::Holder;
pub use holder::RedisPermit;
pub use limiter::{PermitRefusal, RedisInFlightLimiter};
