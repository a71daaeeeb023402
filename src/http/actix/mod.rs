//! The [`Gate`](super::Gate) as an actix-web middleware.
//!
//! ```no_run
//! use actix_web::{App, HttpServer, web};
//! use penstock::http::Gate;
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! // Built once, outside the closure, so that all the workers share one limit.
//! let gate = Gate::new("10/s burst 100".parse()?)?;
//! let app = move || App::new().wrap(gate.clone()).route("/", web::get().to(|| async { "hello" }));
//! HttpServer::new(app).bind("127.0.0.1:3000")?.run().await?;
//! # Ok(()) }
//! ```

mod body;
mod convert;
mod future;
mod service;

pub use body::ResponseBody;
pub use future::ResponseFuture;
pub use service::RateLimit;
