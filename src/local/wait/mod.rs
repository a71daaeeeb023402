//! Waiting for tokens. One state machine (`waiting`, or `joint` for several limiters at once) is
//! driven by a parked thread (`blocking`) or by a future (`future`).

mod blocking;
#[cfg(any(feature = "tokio", feature = "async"))]
mod future;
mod joint;
mod waiting;

pub use blocking::acquire_all_blocking;
pub(crate) use blocking::acquire_blocking;
#[cfg(any(feature = "tokio", feature = "async"))]
pub use future::acquire_all;
#[cfg(any(feature = "tokio", feature = "async"))]
pub(crate) use future::{Acquire, Acquiring, within_budget};
#[cfg(penstock_loom)]
pub(crate) use joint::JointWait;
#[cfg(any(feature = "tokio", feature = "async", penstock_loom))]
pub(crate) use waiting::Waiting;
#[cfg(penstock_loom)]
pub(crate) use waiting::{Progress, Wait, at_once};
