//! The limiter with a bucket for each key.
//!
//! `limiter` and `view` have its public methods. `route` takes an operation to a key's slot, or makes one for a new
//! key. `contents`, `floor` and `plans` tell the table what its slots hold.

mod batch;
mod contents;
mod floor;
mod limiter;
mod plans;
mod quotas;
#[cfg(feature = "http")]
mod report;
mod reuse;
mod route;
mod view;
mod visit;

pub use limiter::{KeyedLimiter, KeyedLimiterBuilder};
pub use view::KeyedView;
#[cfg(feature = "snapshot")]
pub(super) use {
    contents::Buckets,
    floor::{Floor, LimitFloor, Plateau},
    route::{Keys, Retry, check_room},
};
