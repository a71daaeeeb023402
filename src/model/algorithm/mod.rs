//! The arithmetic of each kind of limit, one file an algorithm.
//!
//! Each algorithm opens a stored state at one moment and gives a [`Balance`], on which all its
//! operations are written once. The state may come from a slot's words or from the heap.
//!
//! Times are nanoseconds on the limit's own clock: since the limiter was built, or Unix time if
//! the limit is aligned. A time older than the state understates the balance, so it mints nothing.

mod balance;
mod entries;
mod log;
mod refill;
mod sliding;
mod token_bucket;
mod windows;

#[cfg(feature = "snapshot")]
pub(crate) use balance::Dates;
pub(crate) use balance::{Balance, Grant, TOKEN, Usage};
pub(crate) use entries::LongLog;
pub(crate) use log::Log;
pub(crate) use refill::{Smooth, Steps};
pub(crate) use sliding::{Counts, Sliding};
pub(crate) use token_bucket::{Base, TokenBucket};
pub(crate) use windows::Windows;
