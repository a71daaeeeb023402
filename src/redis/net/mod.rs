//! Getting a command to the right server: one server, a cluster or a proxy, from any runtime.

mod cluster;
mod endpoint;
mod link;
mod runtimes;
mod survey;
mod url;

pub(super) use endpoint::Endpoint;
pub(super) use link::{Command, Dialled, Link};
pub(super) use runtimes::PerRuntime;
pub(super) use survey::{may_share, shard_keys};
