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

extern crate alloc;

mod account;
mod algorithm;
#[cfg(feature = "http")]
pub mod backend;
mod cell;
mod clock;
mod hint;
#[cfg(feature = "http")]
pub mod http;
mod local;
mod model;
#[cfg(feature = "redis")]
mod redis;
mod store;
mod sync;
mod table;

pub use clock::{Clock, MockClock};
pub use local::claim::{Claim, try_acquire_all};
pub use local::keyed::{KeyedLimiter, KeyedLimiterBuilder};
pub use local::lease::Lease;
pub use local::limiter::{Limiter, LimiterBuilder};
#[cfg(feature = "tokio")]
pub use local::pace::*;
#[cfg(penstock_loom)]
pub use local::{polled, stock::Stock};
pub use model::decision::{Denied, Granted, Reason};
pub use model::error::{Error, ErrorKind};
pub use model::quota::*;
pub use model::standing::{LimitStanding, Receipt, Standing};
#[cfg(feature = "redis")]
pub use redis::*;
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
    #[cfg(feature = "tokio")]
    #[doc = include_str!("../docs/waiting.md")]
    struct Waiting;
}
