//! A [`ClientKey`] as bytes, in a form that does not change between releases or machines.

use std::net::Ipv4Addr;

use super::address::Address;
use super::key::{ClientKey, Identity, KeyRef};
use crate::Lookup;

const GLOBAL: u8 = 0;
const IPV4: u8 = 1;
const IPV6: u8 = 2;
const NAME: u8 = 3;
const SCOPE: u8 = 4;
/// Ends a scope. UTF-8 never holds this byte.
const SCOPE_END: u8 = 0xff;

impl ClientKey {
    /// The key in a compact form that later releases will read too. With the feature `serde`, a key
    /// is serialized as these bytes. A name is in them as it is.
    ///
    /// | Key | Bytes |
    /// |---|---|
    /// | everyone | 0 |
    /// | IPv4 | 1, then the 4 bytes of the address |
    /// | IPv6 | 2, then the 16 bytes of the prefix, less the zeros at their end |
    /// | a name | 3, then the name |
    /// | in a scope | 4, the scope in UTF-8, 255, then one of the above |
    pub fn to_bytes(&self) -> Vec<u8> {
        let KeyRef { scope, client } = self.borrowed();
        let mut bytes = Vec::with_capacity(24);
        if let Some(scope) = scope {
            bytes.extend([SCOPE].into_iter().chain(scope.bytes()).chain([SCOPE_END]));
        }
        let mut push = |tag, rest: &[u8]| {
            bytes.push(tag);
            bytes.extend_from_slice(rest);
        };
        match client {
            Identity::Global => push(GLOBAL, &[]),
            Identity::Name(name) => push(NAME, name),
            Identity::Address(address) => {
                let (bits, octets) = (address.bits(), address.bits().to_be_bytes());
                match address.is_ipv4() {
                    true => push(IPV4, &octets[12..]),
                    false => push(IPV6, &octets[..16 - bits.trailing_zeros() as usize / 8]),
                }
            }
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. `None` if the bytes are not a key.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (scope, client) = match bytes {
            [SCOPE, rest @ ..] => {
                let end = rest.iter().position(|&byte| byte == SCOPE_END)?;
                (Some(str::from_utf8(&rest[..end]).ok()?), &rest[end + 1..])
            }
            _ => (None, bytes),
        };
        let client = match client {
            [GLOBAL] => Identity::Global,
            &[IPV4, a, b, c, d] => Identity::Address(Ipv4Addr::new(a, b, c, d).into()),
            [IPV6, start @ ..] => {
                let mut octets = [0; 16];
                octets.get_mut(..start.len())?.copy_from_slice(start);
                Identity::Address(Address::from_bits(u128::from_be_bytes(octets)))
            }
            [NAME, name @ ..] => Identity::Name(name),
            _ => return None,
        };
        Some(KeyRef { scope, client }.to_key())
    }
}

#[cfg(feature = "serde")]
mod with_serde {
    use std::fmt;

    use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
    use serde::ser::{Serialize, Serializer};

    use super::ClientKey;

    impl Serialize for ClientKey {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_bytes(&self.to_bytes())
        }
    }

    impl<'de> Deserialize<'de> for ClientKey {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_bytes(KeyVisitor)
        }
    }

    struct KeyVisitor;

    impl<'de> Visitor<'de> for KeyVisitor {
        type Value = ClientKey;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the bytes of a client's key")
        }

        fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<ClientKey, E> {
            ClientKey::from_bytes(bytes).ok_or_else(|| E::custom("these bytes are no client's key"))
        }

        /// Text formats write bytes as a list of numbers.
        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<ClientKey, A::Error> {
            let bytes = std::iter::from_fn(|| list.next_element().transpose());
            self.visit_bytes(&bytes.collect::<Result<Vec<u8>, _>>()?)
        }
    }
}
