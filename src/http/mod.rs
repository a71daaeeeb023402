//! Rate limits for HTTP and gRPC servers: axum, hyper, tonic, actix-web and any other.
//!
//! ```no_run
//! # #[cfg(feature = "axum")]
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use penstock::http::RateLimitLayer;
//!
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new("10/s burst 100".parse()?)?);
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! Each client address gets the quota. Start at [`Gate`] for other keys, proxies, costs and plans.
//! A gate is a tower layer, under the name [`RateLimitLayer`], and an actix-web middleware. Any
//! other server calls [`Gate::check`].
//!
//! For the other side, calling a server that limits you, the feature `provider` adds `Provider`.

#[cfg(feature = "actix")]
pub mod actix;
mod admission;
mod attempt;
mod charge;
mod check;
mod decide;
mod demand;
mod denial;
mod event;
mod fault;
mod fields;
mod flow;
mod forwarded;
mod gate;
mod grant;
mod head;
mod in_flight;
mod keying;
mod peer;
mod policy;
#[cfg(feature = "provider")]
mod provider;
mod proxy;
mod reply;
mod report;
mod request;
mod settings;
mod shadow;
mod text;
mod tower;

pub use admission::Admission;
pub use charge::Charge;
pub use check::Verdict;
pub use denial::Denial;
pub use event::{Event, Outcome};
pub use fields::Headers;
pub use gate::Gate;
pub use grant::{Grant, Grants};
#[doc(no_inline)]
pub use http::{HeaderValue, StatusCode};
pub use in_flight::InFlight;
#[cfg(feature = "provider")]
pub use provider::Provider;
pub use proxy::TrustedProxies;
pub use request::RequestHead;
pub use tower::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};

pub use crate::backend::{ClientKey, Store, WhenDown};
