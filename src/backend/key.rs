//! Whose bucket a request draws on.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use super::address::Address;
use crate::Lookup;
use crate::sync::Arc;

/// A client, as the gate's limiter knows it: an address, a name, or everyone, in a scope or in none.
///
/// A name, such as an API key, is made with [`From`], and an address with
/// [`Gate::address_key`](crate::http::Gate::address_key). No name equals an address, however it is
/// spelled. Names are often secrets, so `Debug` and `Display` leave them out.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientKey(Stored);

#[derive(Clone, PartialEq, Eq)]
enum Stored {
    Plain(Identity<Arc<[u8]>>),
    Scoped(Arc<Scoped>),
}

#[derive(PartialEq, Eq)]
struct Scoped(Box<str>, Identity<Box<[u8]>>);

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
    #[inline(always)]
    fn with_name<'a, Other: From<&'a [u8]>>(&'a self) -> Identity<Other> {
        match self {
            Self::Address(address) => Identity::Address(*address),
            Self::Name(name) => Identity::Name(name.as_ref().into()),
            Self::Global => Identity::Global,
        }
    }
}

impl ClientKey {
    /// The one bucket of [`Gate::global`](crate::http::Gate::global).
    pub const GLOBAL: Self = Self(Stored::Plain(Identity::Global));

    /// The same client's key under [`Charge::scope`](crate::http::Charge::scope), in place of any
    /// scope that this one has.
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

    #[inline(always)]
    pub(crate) fn borrowed(&self) -> KeyRef<'_> {
        match &self.0 {
            Stored::Plain(client) => client.with_name().into(),
            Stored::Scoped(scoped) => KeyRef {
                scope: Some(&scoped.0),
                client: scoped.1.with_name(),
            },
        }
    }
}

impl<'a> From<Identity<&'a [u8]>> for KeyRef<'a> {
    #[inline(always)]
    fn from(client: Identity<&'a [u8]>) -> Self {
        let scope = None;
        Self { scope, client }
    }
}

impl Hash for KeyRef<'_> {
    #[inline(always)]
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
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.borrowed().hash(hasher);
    }
}

impl Lookup<ClientKey> for KeyRef<'_> {
    #[inline(always)]
    fn is(&self, key: &ClientKey) -> bool {
        match (self.scope, self.client, &key.0) {
            (None, Identity::Address(a), Stored::Plain(Identity::Address(b))) => a == *b,
            _ => is_same(self, key),
        }
    }

    fn to_key(&self) -> ClientKey {
        ClientKey(match self.scope {
            None => Stored::Plain(self.client.with_name()),
            Some(scope) => Stored::Scoped(Arc::new(Scoped(scope.into(), self.client.with_name()))),
        })
    }
}

#[inline(never)]
fn is_same(a: &KeyRef<'_>, b: &ClientKey) -> bool {
    *a == b.borrowed()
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
