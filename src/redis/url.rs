//! Connecting by URL, to one server or to the cluster that it is part of.

use std::time::Duration;

use redis::cluster::ClusterClient;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, RedisResult, cmd};

use super::link::{Connection, Dial};
use super::node::Node;
use crate::sync::{Arc, Mutex};

/// How long one cluster node may take to accept a connection before it is passed over.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn dial(server: ConnectionInfo) -> Dial {
    let tcp = server.tcp_settings().clone().set_nodelay(true);
    let server = server.set_tcp_settings(tcp);
    let nodes = Arc::new(Mutex::new(Vec::new()));
    Box::new(move || Box::pin(connect(server.clone(), nodes.clone())))
}

/// `nodes` remembers a cluster's members, so that the server of the URL need not stay up.
async fn connect(
    server: ConnectionInfo,
    nodes: Arc<Mutex<Vec<ConnectionInfo>>>,
) -> RedisResult<Arc<dyn Connection>> {
    let mut seeds = nodes.lock().clone();
    if seeds.is_empty() {
        // The limiter keeps the deadlines.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = Client::open(server.clone())?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        let mut connection = connecting.await?;
        // Any refusal, from an access list too, means that this is no cluster that we can use.
        match cmd("CLUSTER")
            .arg("SLOTS")
            .exec_async(&mut connection)
            .await
        {
            Ok(()) => {}
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => {
                return Ok(Arc::new(connection));
            }
            Err(error) => return Err(error),
        }
    }
    seeds.push(server.clone());
    let client = ClusterClient::builder(seeds)
        .tcp_settings(server.tcp_settings().clone())
        .connection_timeout(NODE_TIMEOUT)
        .retries(4)
        .min_retry_wait(10)
        .max_retry_wait(100)
        .build()?;
    let mut connection = client.get_async_generic_connection::<Node>().await?;
    let mut listing = cmd("CLUSTER");
    let listing = listing.arg("NODES").query_async::<String>(&mut connection);
    if let Ok(Ok(listing)) = tokio::time::timeout(NODE_TIMEOUT, listing).await {
        let members = listing.lines().filter_map(|line| member(&server, line));
        *nodes.lock() = members.collect();
    }
    Ok(Arc::new(connection))
}

/// The node on a line of `CLUSTER NODES` (`id host:port@bus flags ...`), with `server`'s settings.
fn member(server: &ConnectionInfo, line: &str) -> Option<ConnectionInfo> {
    let address = line.split(' ').nth(1)?.split('@').next()?;
    let (node_host, node_port) = address.rsplit_once(':').filter(|a| !a.0.is_empty())?;
    let mut address = server.addr().clone();
    match &mut address {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            (*host, *port) = (node_host.to_owned(), node_port.parse().ok()?);
        }
        _ => return None,
    }
    Some(server.clone().set_addr(address))
}
