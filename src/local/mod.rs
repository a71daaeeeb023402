//! The limiters that live in this process.

pub(crate) mod claim;
pub(crate) mod keyed;
pub(crate) mod lease;
pub(crate) mod limiter;
#[cfg(feature = "tokio")]
pub(crate) mod pace;
#[cfg(penstock_loom)]
pub mod polled;
pub(crate) mod stock;
pub(crate) mod wait;
