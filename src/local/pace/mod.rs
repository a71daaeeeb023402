//! Adapters that pace a stream or a sink by items, and a reader or writer by bytes.
//!
//! None of them holds tokens while it waits for anything else. If they did, many that were stalled
//! together would each send a portion when the stall ended, and pass the quota's bound. Only a
//! weighed stream holds what it has paid towards its next item.

#[cfg(feature = "tokio")]
mod io;
mod payer;
mod sink;
mod source;
mod stream;

#[cfg(feature = "tokio")]
pub use io::PacedIo;
pub use sink::PacedSink;
pub use source::{Pace, PacedKey};
pub use stream::PacedStream;
