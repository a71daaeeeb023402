//! How proxies write addresses in headers.
//!
//! A header's left end is the client's to fill with anything. So everything here reads from the
//! right, and no further than it is asked to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::backend::Address;

/// The addresses in one line of a list like `X-Forwarded-For`, last first. `None` is an entry that
/// holds no address. Empty entries are passed over, as RFC 9110 asks of every list.
#[inline]
pub(super) fn listed(line: &[u8]) -> impl Iterator<Item = Option<Address>> {
    entries(line).map(node)
}

/// The same for a header whose entries always end in a port, with no brackets around IPv6.
pub(super) fn with_ports(line: &[u8]) -> impl Iterator<Item = Option<Address>> {
    let less_port = |entry: &[u8]| {
        let (host, port) = str::from_utf8(entry).ok()?.rsplit_once(':')?;
        Some(zoned(host).filter(|_| is_port(port))?.into())
    };
    entries(line).map(move |entry| less_port(entry).or_else(|| node(entry)))
}

#[inline]
fn entries(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let entries = line.rsplit(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    entries.filter(|entry| !entry.is_empty())
}

/// The same for a line of `Forwarded` (RFC 7239).
pub(super) fn forwarded(line: &[u8]) -> impl Iterator<Item = Option<Address>> {
    let is_empty = |element: &Option<&[u8]>| element.is_some_and(|it| it.trim_ascii().is_empty());
    let elements = rsplit_unquoted(line, b',').filter(move |element| !is_empty(element));
    elements.map(|element| {
        let mut found = None;
        for pair in rsplit_unquoted(element?, b';') {
            let mut halves = pair?.splitn(2, |&byte| byte == b'=');
            let is_for = halves.next()?.trim_ascii().eq_ignore_ascii_case(b"for");
            if is_for && found.replace(halves.next()?).is_some() {
                return None;
            }
        }
        match found?.trim_ascii() {
            [b'"', value @ .., b'"'] | value => node(value.trim_ascii()),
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
        // The whole is no address, so its last part can only be a port.
        let (host, port) = text.rsplit_once(':')?;
        host.parse().ok().filter(|_| is_port(port))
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
