//! Whose word is taken for a client's address.

use std::net::IpAddr;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName, HeaderValue};
use ipnet::{IpNet, Ipv4Net};

use super::address;
use super::request::header_name;
use crate::error::{Error, ErrorKind};

/// The proxies in front of a server, and the header in which they name the client.
///
/// The header is read from the right, for as long as whoever wrote the entry is trusted. If the
/// entries run out, or one holds no address, the last address reached is the client's.
///
/// ```
/// use penstock::http::TrustedProxies;
///
/// let balancers = TrustedProxies::ranges(["10.0.0.0/8", "fd00::/8"])?;
/// let one_nginx = TrustedProxies::hops(1).header("X-Real-IP")?;
/// # Ok::<(), penstock::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TrustedProxies {
    trust: Trust,
    header: HeaderName,
}

#[derive(Clone, Debug)]
enum Trust {
    Ranges(Vec<IpNet>),
    Hops(usize),
}

impl TrustedProxies {
    /// Trusts the proxies at these CIDR ranges or single addresses. An item may list several,
    /// with commas or spaces between.
    pub fn ranges(ranges: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        let mut parsed = Vec::new();
        for list in ranges {
            for range in list.as_ref().split(',').flat_map(str::split_whitespace) {
                parsed.push(parse_range(range)?);
            }
        }
        Ok(Self::new(Trust::Ranges(parsed)))
    }

    /// Trusts the nearest `count` proxies, whatever their addresses: 1 is the socket's peer alone.
    ///
    /// Only for a server that cannot be reached by a shorter way. It needs no peer address, so it
    /// also serves behind a Unix socket.
    pub fn hops(count: usize) -> Self {
        Self::new(Trust::Hops(count))
    }

    /// Reads this header in place of `X-Forwarded-For`. `Forwarded` is read by RFC 7239, and any
    /// other as a list of addresses. The proxies must set it or append to it on every request.
    pub fn header(mut self, name: impl AsRef<str>) -> Result<Self, Error> {
        self.header = header_name(name.as_ref())?;
        Ok(self)
    }

    fn new(trust: Trust) -> Self {
        let header = HeaderName::from_static("x-forwarded-for");
        Self { trust, header }
    }

    /// The client behind `peer`, which must not be IPv4-mapped.
    pub(super) fn client(&self, peer: Option<IpAddr>, headers: &HeaderMap) -> Option<IpAddr> {
        if !self.trusts(peer, 0) {
            return peer;
        }
        let lines = headers.get_all(&self.header).into_iter().rev();
        let lines = lines.map(HeaderValue::as_bytes);
        if self.header == FORWARDED {
            self.follow(peer, lines.flat_map(address::forwarded))
        } else {
            self.follow(peer, lines.flat_map(address::listed))
        }
    }

    #[inline]
    fn follow(
        &self,
        mut reached: Option<IpAddr>,
        entries: impl Iterator<Item = Option<IpAddr>>,
    ) -> Option<IpAddr> {
        for (passed, entry) in (1..).zip(entries.map_while(|entry| entry)) {
            reached = Some(entry);
            if !self.trusts(reached, passed) {
                break;
            }
        }
        reached
    }

    /// Whether `address`, which lies behind `passed` proxies, is one too.
    #[inline]
    fn trusts(&self, address: Option<IpAddr>, passed: usize) -> bool {
        match &self.trust {
            Trust::Hops(count) => passed < *count,
            Trust::Ranges(ranges) => {
                address.is_some_and(|address| ranges.iter().any(|range| range.contains(&address)))
            }
        }
    }
}

fn parse_range(text: &str) -> Result<IpNet, Error> {
    let range = text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
    let range = range.map_err(|_| {
        let message = format!(
            "the trusted proxy {text:?} is neither an IP address nor a CIDR range such as \
             10.0.0.0/8 (up to /32) or fd00::/8 (up to /128)"
        );
        Error::new(ErrorKind::Syntax, message)
    })?;
    // Addresses are compared as IPv4, so a range of mapped ones has to be IPv4 too.
    let mapped_bits = range.prefix_len().checked_sub(96);
    Ok(match (range.addr().to_canonical(), mapped_bits) {
        (IpAddr::V4(address), Some(bits)) => Ipv4Net::new_assert(address, bits).into(),
        _ => range,
    })
}
