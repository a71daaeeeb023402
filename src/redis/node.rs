//! The connection to one node of a cluster, on which no script runs twice.
//!
//! The cluster client sends a command again after a redirection, when nothing ran, but also after a
//! broken connection, when it may have. A refund given twice would mint tokens.

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::Connect;
use redis::{
    Arg, AsyncConnectionConfig, Cmd, ErrorKind, IntoConnectionInfo, Pipeline, RedisFuture, Value,
};

use super::link::unless_closed;

#[derive(Clone)]
pub(super) struct Node(MultiplexedConnection);

impl Connect for Node {
    fn connect_with_config<'a, T>(node: T, config: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        let connecting = MultiplexedConnection::connect_with_config(node, config);
        Box::pin(async { connecting.await.map(Self) })
    }
}

impl ConnectionLike for Node {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let sending = self.0.req_packed_command(command);
        if !matches!(
            command.args_iter().next(),
            Some(Arg::Simple(b"EVAL" | b"EVALSHA"))
        ) {
            return sending;
        }
        Box::pin(async {
            // The client retries no error of this kind. Its next command finds the connection
            // closed, and that makes it reconnect.
            unless_closed(sending).await?.map_err(|error| {
                let what = "the connection broke on the way";
                (ErrorKind::Client, what, error.to_string()).into()
            })
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}
