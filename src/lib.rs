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
//! A [`Quota`] says how much is allowed, and picks the algorithm: see [`Kind`]. Build one in code, or
//! parse text such as `10/s and 1000/day fixed aligned`. No limiter grants more than its quota
//! allows, and all of them are shared by reference or in an `Arc`.
//!
//! # Pick a type
//!
//! | To limit | Use |
//! |---|---|
//! | one thing: a whole service, a connection, a job | [`Limiter`] |
//! | each user, API key or address ([`ClientKey`]) | [`KeyedLimiter`] |
//! | how many requests each key has open at once | [`InFlightLimiter`] |
//! | requests to an HTTP or gRPC server | `http::Gate`, which is also `http::RateLimitLayer` |
//! | keys across many servers | `RedisLimiter`, `RedisInFlightLimiter` |
//! | your calls to other people's servers | `http::Provider` |
//! | the items of a stream or sink, or the bytes of a socket | `PacedStream`, `PacedSink`, `PacedIo` |
//!
//! # Pick a verb
//!
//! A `KeyedLimiter` has the same methods as a `Limiter`, with the key in front.
//!
//! | To | Call |
//! |---|---|
//! | refuse what is over the limit | [`try_acquire`](Limiter::try_acquire) |
//! | wait for it instead | `acquire(..).await`, or [`acquire_blocking`](Limiter::acquire_blocking) |
//! | take as much as there is | [`take_up_to`](Limiter::take_up_to) |
//! | take from several limiters, all or nothing | [`try_acquire_all`]; to wait, `acquire_all` |
//! | pay an estimate, and settle it later | [`try_acquire_refundable`](Limiter::try_acquire_refundable), then [`settle`](Limiter::settle) |
//! | see what is left | [`standing`](Limiter::standing); for every key, [`for_each`](KeyedLimiter::for_each) |
//! | apply a customer's plan | [`with_quota`](KeyedLimiter::with_quota), then any verb |
//! | leave tokens for urgent calls | [`background`](Limiter::background), then any verb |
//! | change the quota while serving | [`set_quota`](Limiter::set_quota) |
//! | lock a caller out, or obey a `Retry-After` | [`block`](Limiter::block), [`unblock`](Limiter::unblock) |
//! | follow a count that is kept elsewhere | [`set_remaining`](Limiter::set_remaining) |
//! | test without real time | [`MockClock`] |
//!
//! # Features
//!
//! Only `std` is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `std` | keys, blocking waits and the default clock. Without it, a `Limiter` needs only `alloc` and [`Clock::from_fn`]. |
//! | `tokio` | `acquire` and `acquire_all` on tokio's timer, the paced adapters, and `Clock::tokio` |
//! | `async` | `acquire`, `acquire_all`, `PacedStream` and `PacedSink` on any executor |
//! | `serde` | `Quota` as text in configuration files |
//! | `snapshot` | `save` and `restore`, so that a restart refills nobody |
//! | `calendar` | quotas by the month, in time zones and from a billing day |
//! | `http` | the module `http`: the gate and its tower layer, with no framework |
//! | `axum`, `tonic` | `http`, and the client's address from that framework |
//! | `tower` | both `axum` and `tonic` |
//! | `actix` | `http`, and the gate as actix-web middleware |
//! | `provider` | `http`, and `http::Provider`, for calling a server that limits you |
//! | `redis` | `RedisLimiter` and `RedisInFlightLimiter`, for Redis or Valkey |
//! | `redis-tls` | `redis`, and `rediss://` URLs through rustls |
//!
//! The manual is in the repository's `docs` folder. `docs/recipes.md` has a program for each common job.

#![cfg_attr(not(feature = "std"), no_std, allow(dead_code, unused_imports))]
#![deny(unsafe_code)]

extern crate alloc;

#[cfg(feature = "http")]
pub mod backend;
#[cfg(feature = "std")]
mod client_key;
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

#[cfg(feature = "std")]
pub use client_key::ClientKey;
pub use clock::{Clock, MockClock};
pub use local::claim::{Claim, Refundable, try_acquire_all};
#[cfg(feature = "std")]
pub use local::in_flight::{AtCapacity, InFlightLimiter, OwnedPermit, Permit};
#[cfg(feature = "std")]
pub use local::keyed::{KeyedLimiter, KeyedLimiterBuilder, KeyedView};
pub use local::lease::Lease;
pub use local::limiter::{Limiter, LimiterBuilder};
#[cfg(any(feature = "tokio", feature = "async"))]
pub use local::pace::*;
pub use local::view::LimiterView;
#[cfg(any(feature = "tokio", feature = "async"))]
pub use local::wait::acquire_all;
#[cfg(feature = "std")]
pub use local::wait::acquire_all_blocking;
#[cfg(penstock_loom)]
pub use local::{polled, pool::TokenPool};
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
    #[cfg(feature = "snapshot")]
    #[doc = include_str!("../docs/keys.md")]
    struct Keys;
    #[doc = include_str!("../docs/targets.md")]
    struct Targets;
    #[cfg(feature = "provider")]
    #[doc = include_str!("../docs/waiting.md")]
    struct Waiting;
}
