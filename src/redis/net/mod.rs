//! Getting a command to the right server: one server, a cluster or a proxy, from any runtime.

mod cluster;
mod endpoint;
mod link;
mod node;
mod runtimes;
mod shards;
mod slots;
mod survey;
mod url;

pub(super) use endpoint::Endpoint;
pub(super) use link::{Command, Dialled, Link, is_cross_slot, is_demotion};
pub(super) use runtimes::PerRuntime;
pub(super) use shards::{Shard, Shards};
pub(super) use survey::may_share;
