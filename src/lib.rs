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

#![cfg_attr(not(feature = "std"), no_std, allow(dead_code, unused_imports))]
#![deny(unsafe_code)]

extern crate alloc;

#[cfg(feature = "http")]
pub mod backend;
mod clock;
#[cfg(feature = "http")]
pub mod http;
mod local;
mod model;
mod raw;
#[cfg(feature = "redis")]
mod redis;
mod sync;
#[cfg(feature = "std")]
mod table;

pub use clock::{Clock, MockClock};
pub use local::claim::{Claim, Refundable, try_acquire_all};
#[cfg(feature = "std")]
pub use local::in_flight::{AtCapacity, InFlightLimiter, OwnedPermit, Permit};
#[cfg(feature = "std")]
pub use local::keyed::{KeyedLimiter, KeyedLimiterBuilder};
pub use local::lease::Lease;
pub use local::limiter::{Limiter, LimiterBuilder};
#[cfg(any(feature = "tokio", feature = "async"))]
pub use local::pace::*;
#[cfg(any(feature = "tokio", feature = "async"))]
pub use local::wait::acquire_all;
#[cfg(feature = "std")]
pub use local::wait::acquire_all_blocking;
#[cfg(penstock_loom)]
pub use local::{polled, stock::Stock};
pub use model::decision::{Denied, Granted, Reason};
pub use model::error::{Error, ErrorKind};
pub use model::quota::*;
pub use model::standing::{LimitStanding, Receipt, Standing};
#[cfg(feature = "redis")]
pub use redis::*;
#[cfg(feature = "std")]
pub use table::{Key, Lookup, Stats};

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
