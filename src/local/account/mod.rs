//! A bucket on the heap, with the line of callers who wait for it.
//!
//! This is plain single-threaded code: the driver holds the slot while it runs.

mod forecast;
mod open;
mod queue;
mod refusal;
mod turn;
mod wakeups;

pub(crate) use open::{Account, Mode, OpenAccount};
pub(crate) use queue::Position;
pub(crate) use turn::{Joining, Ticket, Turn};
pub(crate) use wakeups::Wakeups;
