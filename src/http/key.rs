//! Whose bucket a request draws on.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use super::address::Address;
use crate::store::Lookup;
use crate::sync::Arc;

/// A client, as the layer's limiter knows it: an address, a name, or everyone.
///
/// A name, such as an API key, is made with [`From`], and an address with
/// [`RateLimitLayer::address_key`](super::RateLimitLayer::address_key). No name equals an address,
/// however it is spelled. Names are often secrets, so `Debug` and `Display` leave them out.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ClientKey(Identity<Arc<[u8]>>);

/// A [`ClientKey`] that borrows its name from the request, so that a lookup copies nothing.
pub(super) type KeyRef<'a> = Identity<&'a [u8]>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Identity<Name> {
    /// An IPv4 address, or an IPv6 prefix.
    Address(Address),
    Name(Name),
    Global,
}

impl ClientKey {
    /// The one bucket of [`RateLimitLayer::global`](super::RateLimitLayer::global).
    pub const GLOBAL: Self = Self(Identity::Global);

    /// The address, if this is one. For IPv6 it is the first of the client's prefix.
    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            Identity::Address(address) => Some(address.to_ip()),
            _ => None,
        }
    }

    /// The name, if this is one.
    pub fn name(&self) -> Option<&[u8]> {
        match &self.0 {
            Identity::Name(name) => Some(name),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn borrowed(&self) -> KeyRef<'_> {
        match &self.0 {
            Identity::Address(address) => Identity::Address(*address),
            Identity::Name(name) => Identity::Name(name),
            Identity::Global => Identity::Global,
        }
    }
}

impl KeyRef<'_> {
    #[inline(always)]
    pub(super) fn of_address(address: Address, ipv6_prefix: u8) -> Self {
        Self::Address(match address.is_ipv4() {
            true => address,
            false => address.prefix(ipv6_prefix),
        })
    }
}

impl<Name: AsRef<[u8]>> Hash for Identity<Name> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Address(address) => hasher.write_u128(address.bits()),
            Self::Name(name) => hasher.write(name.as_ref()),
            Self::Global => hasher.write_u8(0),
        }
    }
}

impl Lookup<ClientKey> for KeyRef<'_> {
    #[inline(always)]
    fn is(&self, key: &ClientKey) -> bool {
        *self == key.borrowed()
    }

    fn to_key(&self) -> ClientKey {
        match *self {
            Self::Address(address) => ClientKey(Identity::Address(address)),
            Self::Name(name) => name.into(),
            Self::Global => ClientKey::GLOBAL,
        }
    }
}

impl From<&[u8]> for ClientKey {
    fn from(name: &[u8]) -> Self {
        Self(Identity::Name(name.into()))
    }
}

impl From<&str> for ClientKey {
    fn from(name: &str) -> Self {
        name.as_bytes().into()
    }
}

impl From<String> for ClientKey {
    fn from(name: String) -> Self {
        name.as_bytes().into()
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.address(), self.name()) {
            (Some(address), _) => address.fmt(f),
            (_, Some(name)) => write!(f, "a name of {} bytes", name.len()),
            _ => f.write_str("everyone"),
        }
    }
}

impl fmt::Debug for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ClientKey({self})")
    }
}
