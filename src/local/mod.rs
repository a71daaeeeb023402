//! The limiters that live in this process.
//!
//! Each verb (`verbs`) is an operation (`operations`) that one driver (`driver`) applies to a bucket. A
//! `Limiter` finds its bucket through `unkeyed`, and a `KeyedLimiter` in the table, through `keyed`.

mod access;
mod account;
pub(crate) mod claim;
mod driver;
#[cfg(feature = "std")]
pub(crate) mod in_flight;
#[cfg(feature = "std")]
pub(crate) mod keyed;
pub(crate) mod lease;
pub(crate) mod limiter;
mod operations;
#[cfg(any(feature = "tokio", feature = "async"))]
pub(crate) mod pace;
#[cfg(penstock_loom)]
pub mod polled;
pub(crate) mod pool;
mod single;
#[cfg(feature = "snapshot")]
mod snapshot;
#[cfg(feature = "std")]
mod stripes;

mod unkeyed;
mod verbs;
pub(crate) mod view;
#[cfg(feature = "std")]
pub(crate) mod wait;
