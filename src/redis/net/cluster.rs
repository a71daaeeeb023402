//! Routing in a Redis Cluster, such that no script runs twice.
//!
//! A command is sent again after a redirection, when nothing ran. It is not sent again after a
//! broken connection, as general cluster clients do: a refund given twice would mint tokens.

use std::ops::RangeInclusive;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, RedisFuture, RedisResult,
    ServerErrorKind, Value, cmd,
};
use tokio::time::{Instant, timeout};

use super::link::{Command, Connection, Dialled, Link, REDIAL_PAUSE, calls_for_another_server};
use crate::sync::{Arc, Mutex};

const MAX_REDIRECTIONS: usize = 5;
/// How many members, beside the server of the URL, are asked at once for the slots.
const ASKED_AT_ONCE: usize = 3;
const ASKING_TIMEOUT: Duration = Duration::from_secs(1);

type Address = (String, u16);
/// The nodes that were last heard of. Every runtime's connection shares the list.
pub(super) type Members = Arc<Mutex<Vec<Address>>>;

/// The slot of a key whose hash tag is empty or missing: its CRC-16 (XMODEM), modulo 16,384.
pub(super) fn slot_of(key: &[u8]) -> u16 {
    let step = |crc: u16, &byte: &u8| {
        let mut mixed = (crc >> 8) ^ u16::from(byte);
        mixed ^= mixed >> 4;
        (crc << 8) ^ (mixed << 12) ^ (mixed << 5) ^ mixed
    };
    key.iter().fold(0, step) % 16_384
}

pub(super) async fn connect(server: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    // The limiter keeps the deadlines.
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let client = Client::open(server)?;
    client
        .get_multiplexed_async_connection_with_config(&config)
        .await
}

/// A node, as `CLUSTER SLOTS` lists it.
pub(super) struct Node {
    /// As redirections give it. The host is empty if it is that of the node which answered.
    pub(super) address: Address,
    hostname: Option<String>,
}

/// Each range of slots in a reply to `CLUSTER SLOTS`, with its primary and then its replicas.
pub(super) fn ranges(reply: &Value) -> Vec<(RangeInclusive<u16>, Vec<Node>)> {
    let text = |value: &Value| redis::from_redis_value_ref::<String>(value).ok();
    let number = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let node = |node: &Value| {
        let fields = node.as_sequence()?;
        let host = text(fields.first()?).unwrap_or_default();
        let mut details = fields
            .get(3)
            .and_then(Value::as_map_iter)
            .into_iter()
            .flatten();
        let hostname = details.find(|(name, _)| text(name).is_some_and(|name| name == "hostname"));
        Some(Node {
            address: (host, number(fields.get(1)?)?),
            hostname: hostname
                .and_then(|(_, name)| text(name))
                .filter(|name| !name.is_empty()),
        })
    };
    let range = |range: &Value| {
        let [first, last, nodes @ ..] = range.as_sequence()? else {
            return None;
        };
        let nodes: Vec<_> = nodes.iter().map(node).collect::<Option<_>>()?;
        (!nodes.is_empty()).then_some((number(first)?..=number(last)?, nodes))
    };
    reply
        .as_sequence()
        .into_iter()
        .flatten()
        .filter_map(range)
        .collect()
}

pub(super) struct Cluster(Arc<Shared>);

struct Shared {
    /// The server of the URL, whose settings every node gets.
    server: ConnectionInfo,
    members: Members,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last slot of each range, in order, and its primary.
    primaries: Vec<(u16, Address)>,
    /// Under TLS, the names that nodes announce. Their certificates are for those.
    hostnames: AHashMap<Address, String>,
    links: AHashMap<Address, Arc<Link>>,
    next_refresh: Option<Instant>,
}

impl Cluster {
    /// `slots` is what `server` answered to `CLUSTER SLOTS`.
    pub(super) fn new(server: ConnectionInfo, members: Members, slots: &Value) -> Self {
        let state = Mutex::default();
        let shared = Shared {
            server,
            members,
            state,
        };
        shared.learn(&shared.first_node(), slots);
        Self(Arc::new(shared))
    }

    pub(super) async fn rejoin(server: ConnectionInfo, members: Members) -> RedisResult<Self> {
        let cluster = Self::new(server, members, &Value::Nil);
        cluster.0.refresh().await?;
        Ok(cluster)
    }

    fn refresh_soon(&self) {
        let (mut state, now) = (self.0.state.lock(), Instant::now());
        if state.next_refresh.is_none_or(|at| now >= at) {
            state.next_refresh = Some(now + ASKING_TIMEOUT);
            drop(state);
            let shared = self.0.clone();
            tokio::spawn(async move {
                let _ = shared.refresh().await;
                shared.state.lock().next_refresh = Some(Instant::now() + REDIAL_PAUSE);
            });
        }
    }

    async fn route(&self, mut command: Command<'_>) -> RedisResult<Value> {
        let (mut address, mut redirections) = (self.0.primary_of(command.key), 0);
        loop {
            let error = match self.0.link(&address).send(command).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let is = |kind: ServerErrorKind| error.kind() == kind.into();
            let moved = is(ServerErrorKind::Moved) || is(ServerErrorKind::ClusterDown);
            if moved || calls_for_another_server(&error) {
                self.refresh_soon();
            }
            let target = error
                .redirect_node()
                .and_then(|(node, _)| node.rsplit_once(':'));
            let target = target.and_then(|(host, port)| Some((host.into(), port.parse().ok()?)));
            match target.filter(|_| redirections < MAX_REDIRECTIONS) {
                Some(target) => address = self.0.state.lock().resolve(target, &address),
                None => return Err(error),
            }
            (command.asking, redirections) = (is(ServerErrorKind::Ask), redirections + 1);
        }
    }
}

impl Connection for Cluster {
    fn send<'a>(&'a self, command: Command<'a>) -> RedisFuture<'a, Value> {
        Box::pin(self.route(command))
    }

    fn heals(&self) -> bool {
        true
    }

    fn doubt(&self, key: &[u8]) {
        self.0.link(&self.0.primary_of(key)).doubt(key);
        self.refresh_soon();
    }
}

impl State {
    /// Where to reach a node that the one at `source` has named.
    fn resolve(&self, node: Address, source: &Address) -> Address {
        let host = match self.hostnames.get(&node) {
            Some(hostname) => hostname,
            None if matches!(&*node.0, "" | "?" | "0.0.0.0" | "::") => &source.0,
            None => node.0.trim_matches(['[', ']']),
        };
        (host.to_owned(), node.1)
    }
}

impl Shared {
    fn first_node(&self) -> Address {
        match self.server.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host.clone(), *port)
            }
            _ => Address::default(),
        }
    }

    fn primary_of(&self, key: &[u8]) -> Address {
        let (slot, state) = (slot_of(key), self.state.lock());
        let index = state.primaries.partition_point(|range| range.0 < slot);
        let primary = state.primaries.get(index).map(|range| range.1.clone());
        primary.unwrap_or_else(|| self.first_node())
    }

    fn link(&self, address: &Address) -> Arc<Link> {
        let mut state = self.state.lock();
        if let Some(link) = state.links.get(address) {
            return link.clone();
        }
        let mut target = self.server.addr().clone();
        match &mut target {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (*host, *port) = address.clone();
            }
            _ if *address == self.first_node() => {}
            _ => target = ConnectionAddr::Tcp(address.0.clone(), address.1),
        }
        let node = self.server.clone().set_addr(target);
        let link = Arc::new(Link::new(Arc::new(move || {
            let connecting = connect(node.clone());
            Box::pin(async { connecting.await.map(Dialled::new) })
        })));
        state.links.insert(address.clone(), link.clone());
        link
    }

    /// Asks a few nodes for the slots, others each time, and believes the first to answer.
    async fn refresh(&self) -> RedisResult<()> {
        let mut asked = vec![self.first_node()];
        {
            let mut members = self.members.lock();
            let some = members.len().min(ASKED_AT_ONCE);
            members.rotate_left(some);
            asked.extend_from_slice(&members[..some]);
        }
        let mut question = cmd("CLUSTER");
        let question = Command::new(question.arg("SLOTS"), b"");
        let answers = asked.iter().map(|address| {
            Box::pin(async move {
                let link = self.link(address);
                match timeout(ASKING_TIMEOUT, link.send(question)).await {
                    Ok(slots) => slots.map(|slots| self.learn(address, &slots)),
                    Err(late) => {
                        link.doubt(b"");
                        Err(std::io::Error::from(late).into())
                    }
                }
            })
        });
        select_ok(answers).await.map(drop)
    }

    fn learn(&self, source: &Address, slots: &Value) {
        let ranges = ranges(slots);
        if ranges.is_empty() {
            return;
        }
        let nodes = || ranges.iter().flat_map(|range| &range.1);
        let mut state = self.state.lock();
        if matches!(self.server.addr(), ConnectionAddr::TcpTls { .. }) {
            let named = |node: &Node| Some((node.address.clone(), node.hostname.clone()?));
            state.hostnames = nodes().filter_map(named).collect();
        }
        let reach = |node: &Node| state.resolve(node.address.clone(), source);
        let mut known: Vec<_> = nodes().map(reach).collect();
        known.sort();
        known.dedup();
        let primaries = ranges
            .iter()
            .map(|(slots, nodes)| (*slots.end(), reach(&nodes[0])));
        state.primaries = primaries.collect();
        state.primaries.sort();
        state
            .links
            .retain(|address, _| known.binary_search(address).is_ok());

        // Those known before keep their order, so that `refresh` goes on to others.
        let mut members = self.members.lock();
        members.retain(|address| known.binary_search(address).is_ok());
        known.retain(|address| !members.contains(address));
        members.append(&mut known);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_xmodem() {
        assert_eq!(super::slot_of(b"123456789"), 0x31c3);
    }
}
