//! What a [`RedisLimiter`](crate::RedisLimiter) takes as a key, and the bytes that stand for it.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use sha2::{Digest, Sha256};

use super::names::hex;
use crate::client_key::{ClientKey, Identity, KeyRef};

/// A longer scope is hashed, so that every client's key is short enough for Redis.
const MAX_SCOPE_BYTES: usize = 128;

/// A key of a [`RedisLimiter`](crate::RedisLimiter), by value or by reference.
///
/// | Key | Stands for |
/// |---|---|
/// | anything that is `AsRef<[u8]>`, such as `&str` | its bytes, up to 4,096 of them |
/// | an integer or an IP address | its text, so `7` and `"7"` are one key |
/// | a [`ClientKey`] | its [`redis_key`](ClientKey::redis_key), as in the HTTP gate |
///
/// Key a client's address as a `ClientKey`, which gives a whole IPv6 network one bucket.
///
/// `Form` only keeps the first row apart from the others. The compiler infers it.
pub trait RedisKey<Form> {
    /// The bytes that follow the limiter's prefix in the key's name.
    fn key_bytes(&self) -> Cow<'_, [u8]>;
}

/// The form of a key that is its own bytes.
pub enum AsBytes {}

/// The form of a key that is written out as text.
pub enum AsText {}

impl<K: AsRef<[u8]> + ?Sized> RedisKey<AsBytes> for K {
    #[inline]
    fn key_bytes(&self) -> Cow<'_, [u8]> {
        self.as_ref().into()
    }
}

impl<K: RedisKey<AsText> + ?Sized> RedisKey<AsText> for &K {
    fn key_bytes(&self) -> Cow<'_, [u8]> {
        K::key_bytes(self)
    }
}

macro_rules! as_displayed {
    ($($type:ty)*) => {$(
        impl RedisKey<AsText> for $type {
            fn key_bytes(&self) -> Cow<'_, [u8]> {
                self.to_string().into_bytes().into()
            }
        }
    )*};
}

as_displayed!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize IpAddr Ipv4Addr Ipv6Addr);

impl RedisKey<AsText> for ClientKey {
    fn key_bytes(&self) -> Cow<'_, [u8]> {
        self.redis_key().into()
    }
}

impl ClientKey {
    /// The key under which the gate counts this client in a [`RedisLimiter`](crate::RedisLimiter): `ip:` and an address,
    /// `sha256:` and the digest of a name in hex, or `global`. A name may be a secret, so it never
    /// leaves the process. A scope goes in front, as `in:LENGTH:SCOPE:`.
    pub fn redis_key(&self) -> Vec<u8> {
        redis_key(self.borrowed())
    }
}

pub(super) fn hashed_name(name: &[u8]) -> String {
    ["sha256:", &hex(&Sha256::digest(name))].concat()
}

pub(super) fn redis_key(KeyRef { scope, client }: KeyRef<'_>) -> Vec<u8> {
    let client = match client {
        Identity::Address(address) => format!("ip:{}", address.to_ip()),
        Identity::Name(name) => hashed_name(name),
        Identity::Global => "global".into(),
    };
    match scope {
        None => client,
        Some(scope) if scope.len() <= MAX_SCOPE_BYTES => {
            format!("in:{}:{scope}:{client}", scope.len())
        }
        Some(scope) => format!("in:{}:{client}", hashed_name(scope.as_bytes())),
    }
    .into_bytes()
}
