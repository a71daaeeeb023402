//! Opening a connection to one server.

use std::net::SocketAddr;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, RedisFuture, RedisResult,
};

/// Where a server listens.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    /// Empty for a Unix socket.
    pub(super) fn of(server: &ConnectionInfo) -> Self {
        match server.addr().clone() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Self { host, port }
            }
            _ => Self::default(),
        }
    }
}

/// Leads to this address, whatever name is asked for.
impl AsyncDNSResolver for Address {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        _port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let found = tokio::net::lookup_host((&*self.host, self.port)).await?;
            Ok(Box::new(found) as Box<dyn Iterator<Item = _> + Send>)
        })
    }
}

pub(super) fn uses_tls(server: &ConnectionInfo) -> bool {
    matches!(server.addr(), ConnectionAddr::TcpTls { .. })
}

pub(super) async fn connect(server: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    connect_with(server, AsyncConnectionConfig::new()).await
}

/// Connects to a cluster's node at `address`, with the settings of the URL's `server`.
///
/// Under TLS its certificate may be for the node's own host, or for the URL's: a hosted cluster
/// lists bare addresses, and has one certificate for all of them.
pub(super) async fn connect_to_node(
    server: ConnectionInfo,
    address: Address,
) -> RedisResult<MultiplexedConnection> {
    let of_url = Address::of(&server);
    if address == of_url {
        return connect(server).await;
    }
    let mut target = server.addr().clone();
    match &mut target {
        ConnectionAddr::TcpTls { host, port, .. } => {
            (*host, *port) = (address.host.clone(), address.port);
        }
        _ => target = ConnectionAddr::Tcp(address.host.clone(), address.port),
    }
    match connect(server.clone().set_addr(target)).await {
        Err(_) if uses_tls(&server) && address.host != of_url.host => {
            let to_node = AsyncConnectionConfig::new().set_dns_resolver(address);
            connect_with(server, to_node).await
        }
        result => result,
    }
}

async fn connect_with(
    server: ConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    // The `redis` crate takes the process's provider, and rustls picks none if two are compiled in.
    // This fails if the program has installed one, which then serves.
    #[cfg(feature = "redis-tls")]
    if uses_tls(&server) {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is quick to build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
    // The limiter keeps the deadlines.
    let config = config
        .set_connection_timeout(None)
        .set_response_timeout(None);
    Client::open(server)?
        .get_multiplexed_async_connection_with_config(&config)
        .await
}
