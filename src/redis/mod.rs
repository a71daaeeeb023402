//! One limit across many servers, kept in Redis or Valkey.
//!
//! A call travels one way: `limiter` → `lease` → `decide` → `denials` → `client` → `batch` →
//! `script` → `net` → the Lua in `lua/`.

#[cfg(feature = "http")]
mod backend;
mod batch;
mod builder;
mod client;
mod decide;
mod denials;
mod exchange;
mod lease;
mod limiter;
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
mod seen;

pub use builder::RedisLimiterBuilder;
pub use limiter::RedisLimiter;
pub use refusal::Refusal;
