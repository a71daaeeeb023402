//! Pacing a client's calls by its own quota, and by what the provider says in its replies.

mod advice;
mod budget;
#[cfg(feature = "redis")]
mod fleet;
mod host;
mod lines;
mod pacer;
mod traffic;

pub use pacer::Provider;
