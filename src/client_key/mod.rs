//! The key for a client of a server: its address, grouped as networks hand them out, or a name.

mod address;
mod bytes;
mod key;

pub(crate) use address::Address;
#[cfg(feature = "http")]
pub(crate) use address::Ipv6Prefix;
pub use key::ClientKey;
#[cfg(any(feature = "http", feature = "redis"))]
pub(crate) use key::Identity;
pub(crate) use key::KeyRef;
