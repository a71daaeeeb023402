//! IP addresses, and which of them count as one client.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::Error;

/// How many leading bits of an IPv6 address make one client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ipv6Prefix(u8);

impl Ipv6Prefix {
    /// What providers commonly give one subscriber.
    pub(crate) const DEFAULT: Self = Self(56);

    pub(crate) fn new(bits: u8) -> Result<Self, Error> {
        match bits {
            1..=128 => Ok(Self(bits)),
            _ => Err(Error::out_of_range("the IPv6 prefix", bits, "1 to 128")),
        }
    }
}

/// An address as 128 bits, IPv4 in its mapped form. So the two spellings of one are equal, and it
/// travels in registers, which an `IpAddr` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    // In halves, because a `u128` would pad every key to its alignment.
    high: u64,
    low: u64,
}

impl Address {
    #[inline]
    pub(crate) fn from_bits(bits: u128) -> Self {
        let (high, low) = ((bits >> 64) as u64, bits as u64);
        Self { high, low }
    }

    #[inline]
    pub(crate) fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline]
    pub(crate) fn is_ipv4(self) -> bool {
        self.bits() >> 32 == 0xffff
    }

    /// The first `length` bits, of 128 at most, and then zeros.
    #[inline]
    pub(crate) fn prefix(self, length: u8) -> Self {
        Self::from_bits(self.bits() & !u128::MAX.unbounded_shr(length.into()))
    }

    /// The address under which this one is counted: an IPv4 address, also when an IPv6 address
    /// embeds one, or else the IPv6 prefix.
    #[inline]
    pub(crate) fn client(self, ipv6_prefix: Ipv6Prefix) -> Self {
        match self.is_ipv4() {
            true => self,
            false => self.ipv6_client(ipv6_prefix.0),
        }
    }

    fn ipv6_client(self, prefix: u8) -> Self {
        let last = self.low as u32;
        let embedded = match Ipv6Addr::from_bits(self.bits()).segments() {
            // NAT64 (RFC 6052), and the older translated form (RFC 2765).
            [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => last,
            // The IPv4-compatible form, which `::1` is not.
            [0, 0, 0, 0, 0, 0, 0x100..=0xffff, _] => last,
            // Teredo (RFC 4380) inverts the client's address.
            [0x2001, 0, ..] => !last,
            // 6to4 (RFC 3056).
            [0x2002, ..] => (self.high >> 16) as u32,
            // A site's own translator (RFC 8215) may put the client's address anywhere.
            [0x64, 0xff9b, 1, ..] => return self,
            _ => return self.prefix(prefix),
        };
        Ipv4Addr::from_bits(embedded).into()
    }

    /// Whether this is a loopback, link-local or private address, as a proxy's usually is.
    #[cfg(feature = "http")]
    #[inline]
    pub(crate) fn is_private(self) -> bool {
        if !self.is_ipv4() {
            let ip = Ipv6Addr::from_bits(self.bits());
            return ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local();
        }
        matches!(
            (self.low as u32).to_be_bytes(),
            [10 | 127, ..]
                | [100, 64..128, ..]
                | [169, 254, ..]
                | [172, 16..32, ..]
                | [192, 168, ..]
        )
    }

    pub(crate) fn to_ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.bits()).to_canonical()
    }
}

impl From<Ipv4Addr> for Address {
    #[inline]
    fn from(address: Ipv4Addr) -> Self {
        Self::from_bits(0xffff << 32 | u128::from(address.to_bits()))
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => Self::from_bits(address.to_bits()),
        }
    }
}

impl From<&SocketAddr> for Address {
    #[inline]
    fn from(socket: &SocketAddr) -> Self {
        match socket {
            SocketAddr::V4(socket) => (*socket.ip()).into(),
            SocketAddr::V6(socket) => Self::from_bits(socket.ip().to_bits()),
        }
    }
}
