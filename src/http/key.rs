//! Whose bucket a request draws on.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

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
    /// The high and low halves of an IPv6 prefix, or of an IPv4-mapped address.
    Address(u64, u64),
    Name(Name),
    Global,
}

impl ClientKey {
    /// The one bucket of [`RateLimitLayer::global`](super::RateLimitLayer::global).
    pub const GLOBAL: Self = Self(Identity::Global);

    /// The address, if this is one. For IPv6 it is the first of the client's prefix.
    pub fn address(&self) -> Option<IpAddr> {
        let Identity::Address(high, low) = self.0 else {
            return None;
        };
        Some(Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical())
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
            Identity::Address(high, low) => Identity::Address(*high, *low),
            Identity::Name(name) => Identity::Name(name),
            Identity::Global => Identity::Global,
        }
    }
}

impl KeyRef<'_> {
    /// The key of `address`, which must not be IPv4-mapped. `ipv6_prefix` is 1 to 128.
    #[inline]
    pub(super) fn of_address(address: IpAddr, ipv6_prefix: u8) -> Self {
        let bits = match address {
            IpAddr::V4(address) => 0xffff << 32 | u128::from(address.to_bits()),
            IpAddr::V6(address) => address.to_bits() & u128::MAX << (128 - ipv6_prefix),
        };
        Self::Address((bits >> 64) as u64, bits as u64)
    }
}

impl<Name: AsRef<[u8]>> Hash for Identity<Name> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Address(high, low) => hasher.write_u128(u128::from(*high) << 64 | *low as u128),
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
            Self::Address(high, low) => ClientKey(Identity::Address(high, low)),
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
