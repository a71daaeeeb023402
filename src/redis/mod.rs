//! One limit across many servers, kept in Redis or Valkey.
//!
//! A call travels one way: `limiter` → `decide` → `denials` → `batch` → `script` → `link` → the Lua in `lua/`.

mod batch;
mod builder;
mod decide;
mod denials;
mod limiter;
mod link;
mod node;
mod plan;
mod refusal;
mod script;
mod url;

pub use builder::RedisLimiterBuilder;
#[cfg(feature = "http")]
pub(crate) use limiter::MAX_KEY_BYTES;
pub use limiter::RedisLimiter;
pub use refusal::Refusal;
