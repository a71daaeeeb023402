//! The HTTP gate, behind real servers on loopback.

#[macro_use]
mod frameworks;

mod actix;
mod addresses;
mod backend;
mod charges;
mod features;
mod gateway;
mod grpc;
mod in_flight;
mod keys;
mod operators;
mod parsers;
mod plans;
mod process;
mod provider;
mod recipes;
mod replies;
mod server;
mod shaping;
mod tiers;
mod watch;
