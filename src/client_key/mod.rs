//! The key for a client of a server: its address, grouped as networks hand them out, or a name.

mod address;
mod bytes;
mod key;

#[cfg(feature = "http")]
pub(crate) use address::{Address, Ipv6Prefix};
pub use key::ClientKey;
#[cfg(any(feature = "http", feature = "redis"))]
pub(crate) use key::{Identity, KeyRef};
