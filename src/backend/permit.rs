//! Permits in flight that a back end keeps for all servers.

use std::any::Any;

/// A permit from [`Backend::try_acquire_permit`](super::Backend::try_acquire_permit): any value that
/// gives the permit back when it is dropped. Dropping it must not block.
pub type BackendPermit = Box<dyn Any + Send + Sync>;

/// What came of asking a back end for a permit.
#[derive(Debug)]
pub(crate) enum PermitAnswer {
    Granted(BackendPermit),
    /// The client has all the permits that it may.
    AtCapacity,
    /// No decision, under [`WhenDown::Local`](super::WhenDown::Local): the gate counts the request
    /// in this process.
    CountLocally,
    /// No decision, under [`WhenDown::Allow`](super::WhenDown::Allow).
    Waived,
    /// No decision, under [`WhenDown::Deny`](super::WhenDown::Deny).
    Unavailable,
    /// The back end could never decide this.
    Invalid,
}
