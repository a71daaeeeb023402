//! Addresses, and how proxies write them.
//!
//! A header's left end is the client's to fill with anything. So everything here reads from the
//! right, and no further than it is asked to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// An address as 128 bits, IPv4 in its mapped form. So the two spellings of one are equal, and it
/// travels in registers, which an `IpAddr` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    // In halves, because a `u128` would pad every key to its alignment.
    high: u64,
    low: u64,
}

impl Address {
    #[inline(always)]
    fn from_bits(bits: u128) -> Self {
        let (high, low) = ((bits >> 64) as u64, bits as u64);
        Self { high, low }
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline(always)]
    pub(super) fn is_ipv4(self) -> bool {
        self.bits() >> 32 == 0xffff
    }

    /// The first `length` bits, of 128 at most, and then zeros.
    #[inline(always)]
    pub(super) fn prefix(self, length: u8) -> Self {
        Self::from_bits(self.bits() & !u128::MAX.unbounded_shr(length.into()))
    }

    pub(super) fn to_ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.bits()).to_canonical()
    }
}

impl From<Ipv4Addr> for Address {
    #[inline(always)]
    fn from(address: Ipv4Addr) -> Self {
        Self::from_bits(0xffff << 32 | u128::from(address.to_bits()))
    }
}

impl From<IpAddr> for Address {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => Self::from_bits(address.to_bits()),
        }
    }
}

impl From<&SocketAddr> for Address {
    #[inline(always)]
    fn from(socket: &SocketAddr) -> Self {
        match socket {
            SocketAddr::V4(socket) => (*socket.ip()).into(),
            SocketAddr::V6(socket) => Self::from_bits(socket.ip().to_bits()),
        }
    }
}

/// The addresses in one line of a list like `X-Forwarded-For`, last first. `None` is an entry that
/// holds no address.
#[inline]
pub(super) fn listed(line: &[u8]) -> impl Iterator<Item = Option<Address>> {
    line.rsplit(|&byte| byte == b',').map(node)
}

/// The same for a line of `Forwarded` (RFC 7239).
pub(super) fn forwarded(line: &[u8]) -> impl Iterator<Item = Option<Address>> {
    rsplit_unquoted(line, b',').map(|element| {
        let mut found = None;
        for pair in rsplit_unquoted(element?, b';') {
            let mut halves = pair?.splitn(2, |&byte| byte == b'=');
            let is_for = halves.next()?.trim_ascii().eq_ignore_ascii_case(b"for");
            if is_for && found.replace(halves.next()?).is_some() {
                return None;
            }
        }
        match found?.trim_ascii() {
            [b'"', value @ .., b'"'] | value => node(value),
        }
    })
}

/// Splits at each `separator` outside quotes, last part first. `None` is a part with a stray quote.
fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let is_escaped = |at: usize| {
            let backslashes = text[..at].iter().rev().take_while(|&&byte| byte == b'\\');
            backslashes.count() % 2 == 1
        };
        let mut quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            if byte == b'"' && !is_escaped(at) {
                quoted = !quoted;
            } else if byte == separator && !quoted {
                rest = Some(&text[..at]);
                return Some(Some(&text[at + 1..]));
            }
        }
        Some((!quoted).then_some(text))
    })
}

/// One address, less its brackets, zone and port.
#[inline]
fn node(text: &[u8]) -> Option<Address> {
    let text = text.trim_ascii();
    match dotted(text) {
        Some(address) => Some(address.into()),
        None => decorated(str::from_utf8(text).ok()?).map(Address::from),
    }
}

/// What `Ipv4Addr::from_str` accepts, straight from bytes and faster. Nearly every entry is one.
#[inline]
fn dotted(mut text: &[u8]) -> Option<Ipv4Addr> {
    let mut bits = 0;
    for is_last in [false, false, false, true] {
        let digit = |byte: u8| u32::from(byte - b'0');
        let (octet, rest) = match *text {
            [
                a @ b'1'..=b'9',
                b @ b'0'..=b'9',
                c @ b'0'..=b'9',
                ref rest @ ..,
            ] => (digit(a) * 100 + digit(b) * 10 + digit(c), rest),
            [a @ b'1'..=b'9', b @ b'0'..=b'9', ref rest @ ..] => (digit(a) * 10 + digit(b), rest),
            [a @ b'0'..=b'9', ref rest @ ..] => (digit(a), rest),
            _ => return None,
        };
        text = match (octet, rest, is_last) {
            (..=255, [b'.', rest @ ..], false) | (..=255, rest @ [], true) => rest,
            _ => return None,
        };
        bits = bits << 8 | octet;
    }
    Some(Ipv4Addr::from_bits(bits))
}

fn decorated(text: &str) -> Option<IpAddr> {
    if let Some(text) = text.strip_prefix('[') {
        let (host, rest) = text.split_once(']')?;
        let ends_well = rest.is_empty() || rest.strip_prefix(':').is_some_and(is_port);
        return zoned(host).filter(|_| ends_well);
    }
    zoned(text).or_else(|| {
        // Without brackets, only a dotted address shows where it ends and the port begins.
        let (host, port) = text.rsplit_once(':')?;
        let is_clear = host.contains('.') && is_port(port);
        host.parse().ok().filter(|_| is_clear)
    })
}

fn zoned(text: &str) -> Option<IpAddr> {
    let host = text.split_once('%').map_or(text, |(host, _zone)| host);
    host.parse::<Ipv6Addr>().ok().map(IpAddr::V6)
}

/// A number, or what `Forwarded` allows in place of one.
fn is_port(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    text.bytes().all(is_plain) && (text.starts_with('_') || text.parse::<u16>().is_ok())
}
