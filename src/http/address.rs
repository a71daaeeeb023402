//! Addresses as proxies write them.
//!
//! A header's left end is the client's to fill with anything. So everything here reads from the
//! right, and no further than it is asked to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The addresses in one line of a list like `X-Forwarded-For`, last first. `None` is an entry that
/// holds no address.
#[inline]
pub(super) fn listed(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
    line.rsplit(|&byte| byte == b',').map(node)
}

/// The same for a line of `Forwarded` (RFC 7239).
pub(super) fn forwarded(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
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

/// One address, less its brackets, zone and port. An IPv4-mapped one comes out as IPv4.
#[inline]
fn node(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    match text.parse::<Ipv4Addr>() {
        Ok(address) => Some(address.into()),
        Err(_) => decorated(text).map(|address| address.to_canonical()),
    }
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
