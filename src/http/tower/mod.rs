//! The gate as a tower layer, for axum, hyper and tonic.

mod body;
mod future;
mod service;

pub use body::ResponseBody;
pub use future::ResponseFuture;
pub use service::{RateLimit, RateLimitLayer};
