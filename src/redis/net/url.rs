//! Connecting by URL: to one server, to the cluster that it is part of, or to a proxy.

use redis::{ConnectionInfo, RedisResult, cmd};

use super::cluster::{Cluster, Members};
use super::link::{Dial, Dialled};
use super::node::connect;
use crate::sync::Arc;

pub(super) fn dial(server: ConnectionInfo) -> Dial {
    let tcp = server.tcp_settings().clone().set_nodelay(true);
    // twemproxy hangs up on `CLIENT SETINFO`.
    let settings = server.redis_settings().clone().set_skip_set_lib_name();
    let server = server.set_tcp_settings(tcp).set_redis_settings(settings);
    let members = Arc::new(Members::default());
    Arc::new(move || Box::pin(discover(server.clone(), members.clone())))
}

async fn discover(server: ConnectionInfo, members: Arc<Members>) -> RedisResult<Dialled> {
    let split = |dialled: Dialled| {
        dialled.set_split();
        Ok(dialled)
    };
    // Once a cluster's members are known, the server of the URL need not stay up.
    if members.are_known() {
        return split(Dialled::new(Cluster::rejoin(server, members).await?));
    }
    let mut connection = connect(server.clone()).await?;
    let mut question = cmd("CLUSTER");
    match question.arg("SLOTS").query_async(&mut connection).await {
        Ok(slots) => split(Dialled::new(Cluster::new(server, members, &slots))),
        // A proxy may hang up on a command that it does not know.
        Err(error) if error.is_connection_dropped() => split(Dialled::new(connect(server).await?)),
        Err(error) if error.is_io_error() => Err(error),
        // These say nothing of what the server is.
        Err(error) if matches!(error.code(), Some("LOADING" | "BUSY" | "NOAUTH")) => Err(error),
        // Any other refusal, from an access list too, means that this is no cluster that we can use.
        Err(_) => Ok(Dialled::new(connection)),
    }
}
