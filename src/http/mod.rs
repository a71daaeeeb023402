//! Middleware for axum, hyper and tonic.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use penstock::http::RateLimitLayer;
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new("10/s burst 100".parse()?)?);
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! Each client address gets the quota. Start at [`RateLimitLayer`] for other keys, proxies, costs
//! and tiers.

mod address;
mod body;
mod fields;
mod future;
mod key;
mod layer;
mod policy;
mod proxy;
mod reply;
mod request;
mod service;
#[cfg(feature = "redis")]
mod shared;
mod store;
mod text;

pub use body::ResponseBody;
pub use fields::Headers;
pub use future::ResponseFuture;
pub use key::ClientKey;
pub use layer::RateLimitLayer;
pub use proxy::TrustedProxies;
pub use reply::Denial;
pub use request::{Charge, RequestHead};
pub use service::RateLimit;
#[cfg(feature = "redis")]
pub(crate) use shared::Standby;
#[cfg(feature = "redis")]
pub use shared::WhenDown;
pub use store::Store;
