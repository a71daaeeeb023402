//! Whose word is taken for a client's address.

use std::net::IpAddr;

use http::HeaderName;
use ipnet::IpNet;

use super::forwarded;
use super::head::{Head, header_name};
use crate::backend::Address;
use crate::{Error, ErrorKind};

/// The proxies in front of a server, and the header in which they name the client.
///
/// The header is read from the right, for as long as whoever wrote the entry is trusted. If the
/// entries run out, or one holds no address, the last address reached is the client's. All its
/// lines are one list, and ports and zones are dropped. With `10.0.0.0/8` trusted:
///
/// | Peer | `X-Forwarded-For` | Client |
/// |---|---|---|
/// | `198.51.100.9` | anything | `198.51.100.9` |
/// | `10.0.0.1` | `192.0.2.1, 203.0.113.7:4711, 10.0.0.2` | `203.0.113.7` |
/// | `10.0.0.1` | `203.0.113.7,` | `203.0.113.7`: empty entries are ignored |
/// | `10.0.0.1` | `192.0.2.1, unknown, 10.0.0.2` | `10.0.0.2` |
/// | `10.0.0.1` | missing | `10.0.0.1` |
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
    syntax: Syntax,
}

#[derive(Clone, Copy, Debug)]
enum Syntax {
    List,
    Forwarded,
    WithPorts,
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

    /// Reads this header in place of `X-Forwarded-For`. `Forwarded` is read by RFC 7239,
    /// `CloudFront-Viewer-Address` as an address and a port, and any other as a list of addresses.
    /// The proxies must set it or append to it on every request.
    pub fn header(mut self, name: impl AsRef<str>) -> Result<Self, Error> {
        self.header = header_name(name.as_ref())?;
        self.syntax = match self.header.as_str() {
            "forwarded" => Syntax::Forwarded,
            "cloudfront-viewer-address" => Syntax::WithPorts,
            _ => Syntax::List,
        };
        Ok(self)
    }

    fn new(trust: Trust) -> Self {
        Self {
            trust,
            header: HeaderName::from_static("x-forwarded-for"),
            syntax: Syntax::List,
        }
    }

    /// Whether no proxy at all is trusted.
    pub(super) fn is_empty(&self) -> bool {
        match &self.trust {
            Trust::Ranges(ranges) => ranges.is_empty(),
            Trust::Hops(count) => *count == 0,
        }
    }

    /// The client behind `peer`.
    #[inline]
    pub(super) fn client(
        &self,
        peer: Option<Address>,
        head: &(impl Head + ?Sized),
    ) -> Option<Address> {
        if !self.trusts(peer, 0) {
            return peer;
        }
        let (mut reached, mut passed) = (peer, 0);
        // Moves on to `entry` if it is an address, and says whether that is a proxy too.
        let mut step = |entry: Option<Address>| {
            entry.is_some() && {
                (reached, passed) = (entry, passed + 1);
                self.trusts(entry, passed)
            }
        };
        head.each_line(&self.header, &mut |line| match self.syntax {
            Syntax::List => forwarded::listed(line).all(&mut step),
            Syntax::Forwarded => forwarded::forwarded(line).all(&mut step),
            Syntax::WithPorts => forwarded::with_ports(line).all(&mut step),
        });
        reached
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
