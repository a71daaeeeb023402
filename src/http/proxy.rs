//! Whose word is taken for a client's address.

use std::net::IpAddr;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};
use ipnet::IpNet;

use super::address::{self, Address};
use super::request::header_name;
use crate::model::error::{Error, ErrorKind};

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
    Ranges(Vec<Range>),
    Hops(usize),
}

impl TrustedProxies {
    /// Trusts the proxies at these CIDR ranges or single addresses. An item may list several,
    /// with commas or spaces between.
    pub fn ranges(ranges: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        let mut parsed = Vec::new();
        for list in ranges {
            for range in list.as_ref().split(',').flat_map(str::split_whitespace) {
                parsed.push(Range::parse(range)?);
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

    /// The client behind `peer`.
    pub(super) fn client(&self, peer: Option<Address>, headers: &HeaderMap) -> Option<Address> {
        if !self.trusts(peer, 0) {
            return peer;
        }
        let mut walk = (peer, 0);
        for line in headers.get_all(&self.header).into_iter().rev() {
            let goes_on = if self.header == FORWARDED {
                address::forwarded(line.as_bytes()).all(|entry| self.step(&mut walk, entry))
            } else {
                address::listed(line.as_bytes()).all(|entry| self.step(&mut walk, entry))
            };
            if !goes_on {
                break;
            }
        }
        walk.0
    }

    /// Moves on to `entry` if it is an address, and says whether that is a proxy too.
    #[inline(always)]
    fn step(
        &self,
        (reached, passed): &mut (Option<Address>, usize),
        entry: Option<Address>,
    ) -> bool {
        entry.is_some() && {
            (*reached, *passed) = (entry, *passed + 1);
            self.trusts(entry, *passed)
        }
    }

    /// Whether `address`, which lies behind `passed` proxies, is one too.
    #[inline]
    fn trusts(&self, address: Option<Address>, passed: usize) -> bool {
        match &self.trust {
            Trust::Hops(count) => passed < *count,
            Trust::Ranges(ranges) => {
                address.is_some_and(|address| ranges.iter().any(|range| range.contains(address)))
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Range {
    first: Address,
    /// Of 128 bits, for IPv4 too.
    length: u8,
}

impl Range {
    fn parse(text: &str) -> Result<Self, Error> {
        let range = text.parse().or(text.parse::<IpAddr>().map(IpNet::from));
        let range = range.map_err(|_| {
            let message = format!(
                "the trusted proxy {text:?} is neither an IP address nor a CIDR range such as \
                 10.0.0.0/8 (up to /32) or fd00::/8 (up to /128)"
            );
            Error::new(ErrorKind::Syntax, message)
        })?;
        Ok(Self {
            first: range.network().into(),
            length: 128 - range.max_prefix_len() + range.prefix_len(),
        })
    }

    /// An IPv6 range holds no IPv4 address, even if it spans their mapped forms.
    #[inline]
    fn contains(self, address: Address) -> bool {
        address.prefix(self.length) == self.first && address.is_ipv4() == self.first.is_ipv4()
    }
}
