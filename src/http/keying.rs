//! Finding a request's key.

use std::sync::Once;

use http::HeaderName;

use super::fault::Fault;
use super::head::Head;
use super::proxy::TrustedProxies;
use crate::client_key::{Address, Identity, Ipv6Prefix, KeyRef};
use crate::sync::Arc;

#[derive(Clone, Debug)]
pub(super) struct Keying {
    pub(super) source: KeySource,
    /// `None` if no proxy is trusted.
    pub(super) proxies: Option<TrustedProxies>,
    pub(super) ipv6_prefix: Ipv6Prefix,
    pub(super) max_key_bytes: usize,
    /// The warning about a proxy that is not trusted.
    warning: Arc<Once>,
}

#[derive(Clone, Debug)]
pub(super) enum KeySource {
    Address,
    Header(HeaderName),
    Global,
}

impl Default for Keying {
    fn default() -> Self {
        Self {
            source: KeySource::Address,
            proxies: None,
            ipv6_prefix: Ipv6Prefix::DEFAULT,
            max_key_bytes: 256,
            warning: Arc::new(Once::new()),
        }
    }
}

impl Keying {
    /// The client's whole address, through any trusted proxies.
    #[inline]
    pub(super) fn address(&self, head: &(impl Head + ?Sized)) -> Option<Address> {
        let peer = head.peer();
        if let Some(proxies) = &self.proxies {
            return proxies.client(peer, head);
        }
        if let Some(peer) = peer.filter(|peer| peer.is_private()) {
            self.warn_if_forwarded(peer, head);
        }
        peer
    }

    #[inline(never)]
    fn warn_if_forwarded(&self, peer: Address, head: &(impl Head + ?Sized)) {
        if !self.warning.is_completed()
            && let Some(header) = head.find_header(is_forwarding)
        {
            self.warning.call_once(|| {
                tracing::warn!(
                    target: "penstock::http",
                    peer = %peer.to_ip(),
                    header,
                    "a private peer forwards requests, but no proxy is trusted, so all its clients \
                     share one limit; if it is your proxy, name it in trusted_proxies",
                );
            });
        }
    }

    /// The gate's usual key for a request.
    #[inline]
    pub(super) fn usual<'a>(&self, head: &'a (impl Head + ?Sized)) -> Result<KeyRef<'a>, Fault> {
        match &self.source {
            KeySource::Address => {}
            KeySource::Global => return Ok(Identity::Global.into()),
            KeySource::Header(name) => {
                if let Some(value) = sole_value(head, name)? {
                    return self.checked(Identity::Name(value).into());
                }
            }
        }
        let address = self.address(head).ok_or(Fault::NoAddress)?;
        Ok(self.of_address(address))
    }

    #[inline]
    pub(super) fn of_address(&self, address: Address) -> KeyRef<'static> {
        Identity::Address(address.client(self.ipv6_prefix)).into()
    }

    /// The key, unless its name or its scope is too long to store.
    #[inline]
    pub(super) fn checked<'a>(&self, key: KeyRef<'a>) -> Result<KeyRef<'a>, Fault> {
        let name = match key.client {
            Identity::Name(name) => name.len(),
            _ => 0,
        };
        match name.max(key.scope.map_or(0, str::len)) > self.max_key_bytes {
            true => Err(Fault::KeyTooLong(self.max_key_bytes)),
            false => Ok(key),
        }
    }
}

/// Whether proxies commonly name the client in this header.
#[inline]
fn is_forwarding(name: &str) -> bool {
    matches!(
        name,
        "x-forwarded-for"
            | "forwarded"
            | "x-real-ip"
            | "cf-connecting-ip"
            | "cloudfront-viewer-address"
    )
}

/// A header's value, unless it is missing or empty. Of two that differ, the application might
/// honour the one that was not charged.
fn sole_value<'a>(
    head: &'a (impl Head + ?Sized),
    name: &HeaderName,
) -> Result<Option<&'a [u8]>, Fault> {
    let (mut last, mut agree) = (None, true);
    head.each_line(name, &mut |line| {
        agree = *last.get_or_insert(line.trim_ascii()) == line.trim_ascii();
        agree
    });
    match agree {
        true => Ok(last.filter(|value| !value.is_empty())),
        false => Err(Fault::KeysDiffer),
    }
}
