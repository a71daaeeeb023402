//! One limit across many servers, kept in Redis or Valkey.
//!
//! A call travels one way: `limiter` → `view` → `lease` → `decide` → `denials` → `client` → `batch` →
//! `script` → `net` → the Lua in `lua/`. A settlement goes `settle` → `backlog`, which sends it
//! to `batch` from the `background` thread. Permits in flight have their own script, in `in_flight`.

#[cfg(feature = "http")]
mod backend;
mod background;
mod backlog;
mod batch;
#[cfg(feature = "http")]
mod blocks;
mod builder;
mod claim;
mod client;
mod decide;
mod denials;
mod exchange;
mod flush;
mod in_flight;
mod key;
mod lanes;
mod lease;
mod limiter;
mod long_values;
#[cfg(feature = "http")]
mod migrate;
mod names;
mod net;
mod plan;
mod plans;
mod refusal;
mod request;
mod scan;
mod script;
mod settle;
mod tally;
mod together;
mod turns;
mod undo;
mod view;

pub use builder::RedisLimiterBuilder;
pub use claim::RedisClaim;
pub use in_flight::{PermitRefusal, RedisInFlightLimiter, RedisPermit};
pub use key::RedisKey;
pub use limiter::RedisLimiter;
pub use refusal::Refusal;
pub use view::RedisView;
