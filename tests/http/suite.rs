//! The HTTP gate, behind real servers on loopback.

#[macro_use]
mod frameworks;

mod addresses;
mod backend;
mod charges;
mod examples;
mod features;
mod grpc;
mod keys;
mod operators;
mod parsers;
mod process;
mod recipes;
mod replies;
mod server;
mod shaping;
mod watch;
