//! A lock-free, exact rate limiter for the hot path of busy servers.
//!
//! ```
//! use penstock::{KeyedLimiter, Limiter, Quota};
//!
//! let global = Limiter::new(Quota::per_second(10_000))?;
//! let clients = KeyedLimiter::<String>::new("10/s burst 100".parse()?)?;
//!
//! match clients.try_acquire("alice", 1) {
//!     Ok(granted) => println!("{} left", granted.remaining()),
//!     Err(denied) => println!("retry after {:?}", denied.retry_after()),
//! }
//! # Ok::<(), penstock::Error>(())
//! ```
//!
//! A [`Quota`] picks the algorithm: see [`Kind`]. A [`Limiter`] has one bucket, and a
//! [`KeyedLimiter`] has one for each key. Neither ever grants more than its quota allows.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `acquire().await`, `PacedStream`, `PacedIo`, `Clock::tokio` |
//! | `tower` | `http`: middleware for axum, hyper and tonic |
//! | `redis` | `RedisLimiter`: one limit across many servers |
//! | `serde` | `Quota` as text in configuration files |

mod account;
mod algorithm;
mod cell;
mod claim;
mod clock;
mod decision;
mod error;
mod hint;
#[cfg(feature = "tower")]
pub mod http;
mod keyed;
mod lease;
mod limiter;
#[cfg(feature = "tokio")]
mod pace;
#[cfg(penstock_loom)]
pub mod polled;
mod quota;
#[cfg(feature = "redis")]
mod redis;
mod store;
mod sync;
mod table;
mod wait;

pub use claim::{Claim, try_acquire_all};
pub use clock::{Clock, MockClock};
pub use decision::{Denied, Granted, Reason};
pub use error::{Error, ErrorKind};
pub use keyed::{KeyedLimiter, KeyedLimiterBuilder};
pub use lease::Lease;
pub use limiter::{Limiter, LimiterBuilder};
#[cfg(feature = "tokio")]
pub use pace::{PacedIo, PacedStream};
pub use quota::{Kind, Limit, Quota};
#[cfg(feature = "redis")]
pub use redis::{RedisLimiter, RedisLimiterBuilder, Refusal};
pub use store::{Key, Lookup, Stats};

/// Compiles the samples in the pages.
#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/quotas.md")]
    struct Quotas;
    #[doc = include_str!("../docs/algorithms.md")]
    struct Algorithms;
    #[doc = include_str!("../docs/comparison.md")]
    struct Comparison;
    #[cfg(feature = "tokio")]
    #[doc = include_str!("../docs/waiting.md")]
    struct Waiting;
    #[cfg(feature = "tower")]
    #[doc = include_str!("../docs/http.md")]
    struct Http;
    #[cfg(feature = "redis")]
    #[doc = include_str!("../docs/redis.md")]
    struct Redis;
}
