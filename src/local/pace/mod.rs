//! Adapters that pace a stream or a sink by items, and a reader or writer by bytes.
//!
//! None of them holds tokens while it waits for anything else. If they did, many that were stalled
//! together would each send a portion when the stall ended, and pass the quota's bound.

#[cfg(feature = "tokio")]
mod io;
mod payer;
mod sink;
mod stream;

#[cfg(feature = "tokio")]
pub use io::PacedIo;
pub use sink::PacedSink;
pub use stream::PacedStream;
