//! Where each tower server leaves the address of the socket's peer.

use std::net::SocketAddr;

use http::Extensions;

/// What to tell an operator whose server gave no address. It holds nothing that JSON would escape.
pub(super) const MISSING: [&str; 3] = [
    "The rate limiter was given no peer address. With axum, serve \
     app.into_make_service_with_connect_info::<SocketAddr>(). With hyper, insert the peer's \
     SocketAddr into each request's extensions. Behind a proxy on a Unix socket, use \
     TrustedProxies::hops and have the proxy send X-Forwarded-For.",
    match cfg!(feature = "axum") {
        true => "",
        false => " To read axum's peer, turn on penstock's feature `axum`.",
    },
    match cfg!(feature = "tonic") {
        true => "",
        false => " To read tonic's peer, turn on penstock's feature `tonic`.",
    },
];

#[inline]
pub(super) fn of(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = extensions.get() {
        return Some(peer);
    }
    other(extensions)
}

/// The peer from tonic, from a hyper server that attaches it, or from a test of an axum router.
fn other(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(feature = "tonic")]
    if let Some(connection) = extensions.get::<tonic::transport::server::TcpConnectInfo>()
        && let Some(peer) = &connection.remote_addr
    {
        return Some(peer);
    }
    let attached = extensions.get();
    #[cfg(feature = "axum")]
    let attached = attached.or_else(|| {
        let mocked = extensions.get::<axum::extract::connect_info::MockConnectInfo<SocketAddr>>();
        Some(&mocked?.0)
    });
    attached
}
