//! Where the HTTP [`Gate`](crate::http::Gate) keeps its buckets.
//!
//! The gate sees a limiter only through [`Backend`]. `KeyedLimiter<ClientKey>` and `RedisLimiter`
//! implement it. To keep buckets somewhere else, implement it too and pass your type to
//! [`Store::new`], which wraps it in a fallback for the times when it cannot answer.

mod answer;
mod ask;
mod contract;
mod fallback;
mod group;
mod health;
mod local;
mod permit;
mod store;

pub(crate) use answer::State;
pub use answer::{Answer, Failure};
pub use ask::Ask;
pub use contract::{Backend, Pending};
#[cfg(feature = "redis")]
pub(crate) use fallback::Standby;
pub use fallback::WhenDown;
pub(crate) use group::{Bill, Group, OwnedBill, Progress, decide_now};
pub use permit::BackendPermit;
pub(crate) use permit::PermitAnswer;
pub use store::{IntoStore, Store};

use crate::client_key as key;
pub use crate::client_key::ClientKey;
pub(crate) use crate::client_key::{Address, KeyRef};
