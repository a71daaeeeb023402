//! Where the HTTP [`Gate`](crate::http::Gate) keeps its buckets.
//!
//! The gate sees a limiter only through [`Backend`]. `KeyedLimiter<ClientKey>` and `RedisLimiter`
//! implement it. To keep buckets somewhere else, implement it too and pass your type to
//! [`Store::new`], which wraps it in a fallback for the times when it cannot answer.

mod address;
mod answer;
mod ask;
mod contract;
mod fallback;
mod group;
mod health;
mod key;
mod key_bytes;
mod local;
mod permit;
mod store;

pub(crate) use address::Address;
pub(crate) use answer::State;
pub use answer::{Answer, Failure};
pub use ask::Ask;
pub use contract::{Backend, Pending};
#[cfg(feature = "redis")]
pub(crate) use fallback::Standby;
pub use fallback::WhenDown;
pub(crate) use group::{Bill, Group, OwnedBill, Progress, decide_now};
pub use key::ClientKey;
pub(crate) use key::{Identity, KeyRef};
pub use permit::BackendPermit;
pub(crate) use permit::PermitAnswer;
pub use store::{IntoStore, Store};
