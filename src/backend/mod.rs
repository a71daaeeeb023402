//! Where the HTTP [`Gate`](crate::http::Gate) keeps its buckets.
//!
//! The gate sees a limiter only through [`Backend`]. `KeyedLimiter<ClientKey>` and `RedisLimiter`
//! implement it. To keep buckets somewhere else, implement it too and pass your type to
//! [`Store::new`], which wraps it in a fallback for the times when it cannot answer.
//!
//! The four methods below give a back end the headers, several charges, shadow mode and the fallback.
//! This one keeps a count of credits that never refill; yours would ask a database.
//! [`ClientKey::to_bytes`] gives a key in a form that is safe to keep between releases. A name is in it
//! as it came, so hash it if it may be a secret.
//!
//! ```rust
//! use std::collections::HashMap;
//! use std::sync::Mutex;
//! use std::time::Duration;
//!
//! use penstock::backend::{Answer, Ask, Backend, Failure, Pending};
//! use penstock::http::{ClientKey, Gate, Store, WhenDown};
//! use penstock::{Quota, Reason, Receipt, Standing};
//!
//! #[derive(Debug, Default)]
//! struct Credits(Mutex<HashMap<ClientKey, u64>>);
//!
//! impl Backend for Credits {
//!     fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
//!         Box::pin(async move {
//!             let mut credits = self.0.lock().map_err(Failure::unavailable)?;
//!             let left = credits.entry(ask.key()).or_insert(100);
//!             // A standing with limits in it, from `Standing::new`, would give clients headers.
//!             let standing = Standing::default();
//!             if *left < ask.cost() {
//!                 return Ok(Answer::denied(Reason::NeverFits, Duration::ZERO, standing));
//!             }
//!             *left -= ask.cost();
//!             Ok(Answer::granted(standing))
//!         })
//!     }
//!
//!     fn refund(&self, ask: Ask<'_>, _receipt: Receipt) {
//!         self.0.lock().unwrap().entry(ask.key()).and_modify(|left| *left += ask.cost());
//!     }
//!
//!     fn charge(&self, _ask: Ask<'_>) -> Result<(), Failure> {
//!         Err(Failure::invalid("credits cannot be owed"))
//!     }
//!
//!     fn quota(&self, _key: &ClientKey, _plan: Option<&Quota>) -> Quota {
//!         Quota::per_day(100) // for the local fallback
//!     }
//! }
//!
//! let gate = Gate::with_limiter(Store::new(Credits::default()).when_down(WhenDown::Deny));
//! ```

mod answer;
mod ask;
mod contract;
mod fallback;
mod group;
mod health;
mod local;
mod permit;
mod store;

pub(crate) use answer::Status;
pub use answer::{Answer, Failure};
pub use ask::Ask;
pub use contract::{Backend, Pending};
#[cfg(feature = "redis")]
pub(crate) use fallback::Standby;
pub use fallback::WhenDown;
pub(crate) use group::{Debit, Decided, Group, OwnedDebit, Progress, decide_now};
pub use permit::BackendPermit;
pub(crate) use permit::PermitAnswer;
pub use store::{IntoStore, Store};

use crate::client_key as key;
pub use crate::client_key::ClientKey;
pub(crate) use crate::client_key::{Address, KeyRef};
