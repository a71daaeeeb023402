//! Routing in a Redis Cluster, such that no script runs twice.
//!
//! A command is sent again after a redirection, when nothing ran. It is not sent again after a
//! broken connection, as general cluster clients do: a refund given twice would mint tokens.
//!
//! A proxy may pass `CLUSTER SLOTS` on, though the nodes behind it are out of reach. So all goes to
//! the server of the URL until that redirects a command, or another node has answered for it.

use std::collections::BTreeMap;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::select_ok;
use redis::{ConnectionInfo, ErrorKind, RedisFuture, RedisResult, ServerErrorKind, Value, cmd};
use tokio::time::{Instant, timeout};

use super::link::{Command, Connection, Dialled, Link, REDIAL_PAUSE, calls_for_another_server};
use super::node::{Address, connect_to_node, uses_tls};
use super::slots::{Node, ranges, slot_of};
use crate::sync::{Arc, AtomicBool, Mutex, Relaxed};

const MAX_REDIRECTIONS: usize = 5;
/// How many members, beside the server of the URL, are asked at once for the slots.
const ASKED_AT_ONCE: usize = 3;
const ASKING_TIMEOUT: Duration = Duration::from_secs(1);

/// What every runtime's connection knows of a cluster's nodes.
#[derive(Default)]
pub(super) struct Members {
    /// Those that were last heard of.
    addresses: Mutex<Vec<Address>>,
    /// Whether commands go straight to them. It guards no other data.
    are_used: AtomicBool,
}

impl Members {
    pub(super) fn are_known(&self) -> bool {
        !self.addresses.lock().is_empty()
    }
}

pub(super) struct Cluster(Arc<Shared>);

struct Shared {
    /// The server of the URL, whose settings every node gets.
    server: ConnectionInfo,
    members: Arc<Members>,
    state: Mutex<SlotMap>,
}

#[derive(Default)]
struct SlotMap {
    /// The primary of each range, by its last slot.
    primaries: BTreeMap<u16, Address>,
    /// Under TLS, the names that nodes announce. Their certificates are for those.
    hostnames: AHashMap<Address, String>,
    links: AHashMap<Address, Arc<Link>>,
    next_refresh: Option<Instant>,
}

impl Cluster {
    /// `slots` is what `server` answered to `CLUSTER SLOTS`.
    pub(super) fn new(server: ConnectionInfo, members: Arc<Members>, slots: &Value) -> Self {
        let state = Mutex::default();
        let shared = Shared {
            server,
            members,
            state,
        };
        shared.learn(&Address::of(&shared.server), slots);
        Self(Arc::new(shared))
    }

    pub(super) async fn rejoin(server: ConnectionInfo, members: Arc<Members>) -> RedisResult<Self> {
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
            let link = self.0.link(&address);
            if let Err(error) = link.current().await {
                self.refresh_soon();
                // This kind tells the caller that nothing was sent.
                let kind = ErrorKind::ClusterConnectionNotFound;
                return Err((kind, "no connection to a node", error.to_string()).into());
            }
            let error = match link.send(command).await {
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
            let target = target.and_then(|(host, port)| {
                Some(Address {
                    host: host.into(),
                    port: port.parse().ok()?,
                })
            });
            match target.filter(|_| redirections < MAX_REDIRECTIONS) {
                Some(target) => address = self.0.state.lock().resolve(target, &address),
                None => return Err(error),
            }
            self.0.members.are_used.store(true, Relaxed);
            (command.asking, redirections) = (is(ServerErrorKind::Ask), redirections + 1);
        }
    }
}

impl Connection for Cluster {
    fn send<'a>(&'a self, command: Command<'a>) -> RedisFuture<'a, Value> {
        Box::pin(self.route(command))
    }

    fn reconnects_itself(&self) -> bool {
        true
    }

    fn report_timeout(&self, key: &[u8]) {
        self.0.link(&self.0.primary_of(key)).report_timeout(key);
        self.refresh_soon();
    }

    fn node_of(&self, key: &[u8]) -> Option<Arc<Link>> {
        let are_used = self.0.members.are_used.load(Relaxed);
        are_used.then(|| self.0.link(&self.0.primary_of(key)))
    }

    fn learn(&self, slots: &Value) {
        self.0.learn(&self.0.primary_of(b""), slots);
    }
}

impl SlotMap {
    /// Where to reach a node that the one at `source` has named.
    fn resolve(&self, node: Address, source: &Address) -> Address {
        let host = match self.hostnames.get(&node) {
            Some(hostname) => hostname,
            None if matches!(&*node.host, "" | "?" | "0.0.0.0" | "::") => &source.host,
            None => node.host.trim_matches(['[', ']']),
        };
        Address {
            host: host.to_owned(),
            port: node.port,
        }
    }
}

impl Shared {
    fn primary_of(&self, key: &[u8]) -> Address {
        let (slot, state) = (slot_of(key), self.state.lock());
        match state.primaries.range(slot..).next() {
            Some((_, primary)) if self.members.are_used.load(Relaxed) => primary.clone(),
            _ => Address::of(&self.server),
        }
    }

    fn link(&self, address: &Address) -> Arc<Link> {
        let mut state = self.state.lock();
        if let Some(link) = state.links.get(address) {
            return link.clone();
        }
        let (server, node) = (self.server.clone(), address.clone());
        let link = Arc::new(Link::new(Arc::new(move || {
            let connecting = connect_to_node(server.clone(), node.clone());
            Box::pin(async { connecting.await.map(Dialled::new) })
        })));
        state.links.insert(address.clone(), link.clone());
        link
    }

    /// Asks a few nodes for the slots, others each time, and believes the first to answer.
    async fn refresh(&self) -> RedisResult<()> {
        let mut asked = vec![Address::of(&self.server)];
        {
            let mut members = self.members.addresses.lock();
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
                    Ok(slots) => slots.map(|slots| {
                        self.learn(address, &slots);
                        if *address != Address::of(&self.server) {
                            self.members.are_used.store(true, Relaxed);
                        }
                    }),
                    Err(late) => {
                        link.report_timeout(b"");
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
        let nodes = || ranges.iter().flat_map(|range| &range.nodes);
        let mut state = self.state.lock();
        if uses_tls(&self.server) {
            let named = |node: &Node| Some((node.address.clone(), node.hostname.clone()?));
            state.hostnames = nodes().filter_map(named).collect();
        }
        let reach = |node: &Node| state.resolve(node.address.clone(), source);
        let mut known: Vec<_> = nodes().map(reach).collect();
        known.sort();
        known.dedup();
        let primaries = ranges
            .iter()
            .map(|range| (*range.slots.end(), reach(&range.nodes[0])));
        state.primaries = primaries.collect();
        let of_url = Address::of(&self.server);
        let is_needed =
            |address: &Address| *address == of_url || known.binary_search(address).is_ok();
        state.links.retain(|address, _| is_needed(address));

        // Those known before keep their order, so that `refresh` goes on to others.
        let mut members = self.members.addresses.lock();
        members.retain(|address| known.binary_search(address).is_ok());
        known.retain(|address| !members.contains(address));
        members.append(&mut known);
    }
}
