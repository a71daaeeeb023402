//! The HTTP layer, behind real servers on loopback.

mod addresses;
mod examples;
mod grpc;
mod keys;
mod parsers;
mod process;
mod replies;
mod server;
mod shaping;
