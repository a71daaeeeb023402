//! Leases: tokens drawn from Redis ahead of time, for the keys that are busy on this server.
//!
//! `demand` finds the busy keys. `policy` decides for one of them when to draw and how much, and
//! does no I/O. `table` holds the leases, and carries out what the policy decides.

mod demand;
mod entry;
mod policy;
mod table;

pub(super) use table::Leases;
