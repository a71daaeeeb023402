//! Whose bucket a request draws on.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use super::address::{Address, Ipv6Prefix};
use crate::sync::Arc;
use crate::{Error, Lookup};

/// A client of a server: an address, a name such as an API key, or everyone. The HTTP gate counts
/// by it, and it is the key to use for addresses in any limiter.
///
/// One subscriber holds a whole IPv6 prefix, so a limiter keyed by `IpAddr` gives that subscriber
/// more buckets than it could ever empty. Here each /56 is one client, and an IPv6 address that
/// stands for an IPv4 client (mapped, NAT64, 6to4 or Teredo) is that client.
///
/// ```
/// use std::net::IpAddr;
///
/// use penstock::{ClientKey, KeyedLimiter};
///
/// let clients = KeyedLimiter::<ClientKey>::new("5/min".parse()?)?;
/// let addresses = (0..1_000).map(|host| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, host]));
/// let admitted = addresses.filter(|&ip| clients.try_acquire(&ClientKey::from(ip), 1).is_ok());
/// assert_eq!(admitted.count(), 5);
/// # Ok::<(), penstock::Error>(())
/// ```
///
/// No name equals an address, however it is spelled. Names are often secrets, so `Debug` and
/// `Display` leave them out.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientKey(Stored);

#[derive(Clone, PartialEq, Eq)]
enum Stored {
    Plain(Identity<Arc<[u8]>>),
    Scoped(Arc<Scoped>),
}

#[derive(PartialEq, Eq)]
struct Scoped {
    scope: Box<str>,
    client: Identity<Box<[u8]>>,
}

/// A [`ClientKey`] that borrows its text from the request, so that a lookup copies nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyRef<'a> {
    pub(crate) scope: Option<&'a str>,
    pub(crate) client: Identity<&'a [u8]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Identity<Name> {
    /// An IPv4 address, or an IPv6 prefix.
    Address(Address),
    Name(Name),
    Global,
}

impl<Name: AsRef<[u8]>> Identity<Name> {
    #[inline]
    fn with_name<'a, Other: From<&'a [u8]>>(&'a self) -> Identity<Other> {
        match self {
            Self::Address(address) => Identity::Address(*address),
            Self::Name(name) => Identity::Name(name.as_ref().into()),
            Self::Global => Identity::Global,
        }
    }
}

impl ClientKey {
    /// The one bucket that everyone shares, as under `Gate::global`.
    pub const GLOBAL: Self = Self(Stored::Plain(Identity::Global));

    /// An address's key, where a client is this many leading bits of an IPv6 address: 1 to 128.
    /// [`From`] takes 56.
    pub fn with_ipv6_prefix(address: IpAddr, bits: u8) -> Result<Self, Error> {
        Ok(Self::of_address(address.into(), Ipv6Prefix::new(bits)?))
    }

    #[inline]
    pub(crate) fn of_address(address: Address, prefix: Ipv6Prefix) -> Self {
        Self::of_plain_address(address.client(prefix))
    }

    /// The key whose [`plain_address`](KeyRef::plain_address) this is.
    #[inline]
    pub(crate) fn of_plain_address(address: Address) -> Self {
        Self(Stored::Plain(Identity::Address(address)))
    }

    /// The key of a separate bucket that the same client has for `scope`, such as a route, in place
    /// of any scope that this key has. `Charge::scope` charges it.
    #[must_use]
    pub fn scoped(&self, scope: &str) -> Self {
        let (scope, client) = (Some(scope), self.borrowed().client);
        KeyRef { scope, client }.to_key()
    }

    /// The scope, if there is one.
    pub fn scope(&self) -> Option<&str> {
        self.borrowed().scope
    }

    /// The address, if this is one. For IPv6 it is the first of the client's prefix.
    pub fn address(&self) -> Option<IpAddr> {
        match self.borrowed().client {
            Identity::Address(address) => Some(address.to_ip()),
            _ => None,
        }
    }

    /// The name, if this is one.
    pub fn name(&self) -> Option<&[u8]> {
        match self.borrowed().client {
            Identity::Name(name) => Some(name),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn borrowed(&self) -> KeyRef<'_> {
        match &self.0 {
            Stored::Plain(client) => client.with_name().into(),
            Stored::Scoped(scoped) => KeyRef {
                scope: Some(&scoped.scope),
                client: scoped.client.with_name(),
            },
        }
    }
}

impl KeyRef<'_> {
    /// The address, if the key is one and has no scope. The table stores such a key as words.
    #[inline]
    pub(crate) fn plain_address(self) -> Option<Address> {
        match (self.scope, self.client) {
            (None, Identity::Address(address)) => Some(address),
            _ => None,
        }
    }
}

impl<'a> From<Identity<&'a [u8]>> for KeyRef<'a> {
    #[inline]
    fn from(client: Identity<&'a [u8]>) -> Self {
        let scope = None;
        Self { scope, client }
    }
}

impl Hash for KeyRef<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        if let Some(scope) = self.scope {
            scope.hash(hasher);
        }
        match self.client {
            Identity::Address(address) => address.hash(hasher),
            Identity::Name(name) => hasher.write(name),
            Identity::Global => hasher.write_u8(0),
        }
    }
}

impl Hash for ClientKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.borrowed().hash(hasher);
    }
}

impl Lookup<ClientKey> for KeyRef<'_> {
    #[inline]
    fn is(&self, key: &ClientKey) -> bool {
        *self == key.borrowed()
    }

    fn to_key(&self) -> ClientKey {
        ClientKey(match self.scope {
            None => Stored::Plain(self.client.with_name()),
            Some(scope) => Stored::Scoped(Arc::new(Scoped {
                scope: scope.into(),
                client: self.client.with_name(),
            })),
        })
    }
}

impl From<IpAddr> for ClientKey {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self::of_address(address.into(), Ipv6Prefix::DEFAULT)
    }
}

impl From<&[u8]> for ClientKey {
    fn from(name: &[u8]) -> Self {
        Self(Stored::Plain(Identity::Name(name.into())))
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
        match self.borrowed().client {
            Identity::Address(address) => address.to_ip().fmt(f)?,
            Identity::Name(name) => write!(f, "a name of {} bytes", name.len())?,
            Identity::Global => f.write_str("everyone")?,
        }
        self.scope()
            .map_or(Ok(()), |scope| write!(f, " in {scope:?}"))
    }
}

impl fmt::Debug for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ClientKey({self})")
    }
}
