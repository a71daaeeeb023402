//! Listing a limiter's keys, on every server that holds some.

use ahash::AHashSet;
use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue, cmd, from_redis_value};

use super::client::{Client, Target};
use super::limiter::RedisLimiter;
use super::net::{Command, Link, Shard, Shards};
use crate::model::error::{Error, ErrorKind};
use crate::model::standing::Standing;

/// How many of the server's keys one step looks at.
const STEP: usize = 512;
/// In a script, because that is routed by a key, through any cluster client or proxy.
const SCAN: &str = "return redis.call('SCAN', unpack(ARGV))";

/// A scan under way. It gives each key once.
pub(super) struct Scan<'a> {
    client: &'a Client,
    pattern: String,
    /// The servers that this pass has yet to scan.
    shards: Vec<Shard>,
    /// Whether a second pass is to come. In a cluster, a key may move from a node that has not been
    /// scanned to one that has.
    repeats: bool,
    cursor: u64,
    seen: AHashSet<Box<[u8]>>,
}

impl Client {
    /// Starts to list the keys that begin with `beginning`.
    pub(super) async fn scan(&self, beginning: &str) -> Result<Scan<'_>, Error> {
        let Shards { shards, is_cluster } = self.shards(0).await?;
        Ok(Scan {
            client: self,
            pattern: self.names().pattern(beginning),
            shards,
            repeats: is_cluster,
            cursor: 0,
            seen: AHashSet::new(),
        })
    }

    async fn shards(&self, pass: usize) -> Result<Shards, Error> {
        let link = self.batcher.endpoint.link();
        let finding = Shards::find(&link, self.names(), pass);
        self.batcher.exchange.in_time(&link, b"", finding).await
    }

    /// Sends a command other than the script to the server that has the key called `name`.
    #[cfg(feature = "http")]
    pub(super) async fn send<T: FromRedisValue>(
        &self,
        command: &Cmd,
        name: &[u8],
    ) -> Result<T, Error> {
        self.send_on(&self.batcher.endpoint.link(), command, name)
            .await
    }

    async fn send_on<T: FromRedisValue>(
        &self,
        link: &Link,
        command: &Cmd,
        name: &[u8],
    ) -> Result<T, Error> {
        let sending = async {
            Ok(from_redis_value(
                link.send(Command::new(command, name)).await?,
            )?)
        };
        self.batcher.exchange.in_time(link, name, sending).await
    }
}

impl Scan<'_> {
    /// The next keys, which may be none; or `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<Box<[u8]>>>, Error> {
        if self.shards.is_empty() && std::mem::take(&mut self.repeats) {
            self.shards = self.client.shards(1).await?.shards;
        }
        let Some(Shard { link, key }) = self.shards.last() else {
            return Ok(None);
        };
        let mut command = cmd(if key.is_some() { "EVAL" } else { "SCAN" });
        if let Some(key) = key {
            command.arg(SCAN).arg(1).arg(&**key);
        }
        command
            .arg(self.cursor)
            .arg("MATCH")
            .arg(&self.pattern)
            .arg("COUNT")
            .arg(STEP);
        let sending = self
            .client
            .send_on(link, &command, key.as_deref().unwrap_or_default());
        let (cursor, names): (u64, Vec<Vec<u8>>) = sending.await?;
        self.cursor = cursor;
        if cursor == 0 {
            self.shards.pop();
        }
        let keys = names
            .iter()
            .filter_map(|name| self.client.names().key(name));
        let new = keys.filter(|&key| self.seen.insert(key.into()));
        Ok(Some(new.map(Box::from).collect()))
    }
}

impl RedisLimiter {
    /// Calls `visit` with each key that has spent something, is blocked or has a quota of its own
    /// in this process, and with how it stands. It changes nothing, and decisions go on meanwhile.
    ///
    /// It scans every server, so its time follows the number of all keys there, and it keeps the
    /// keys that it has seen in memory. A key that is there throughout is visited once. Keys under
    /// the prefix that hold foreign data are passed over.
    ///
    /// A cluster is scanned twice, which finds the keys that a resharding moves meanwhile. It can
    /// miss a key that moves twice, or that has moved to a node which owns no slot yet.
    ///
    /// ```no_run
    /// # async fn run(clients: penstock::RedisLimiter) -> Result<(), penstock::Error> {
    /// let mut limited = Vec::new();
    /// clients.for_each(|key, standing| {
    ///     if standing.is_limited() {
    ///         limited.push(key.to_vec());
    ///     }
    /// }).await?;
    /// # Ok(()) }
    /// ```
    pub async fn for_each(&self, mut visit: impl FnMut(&[u8], &Standing)) -> Result<(), Error> {
        let mut scan = self.client.scan("").await?;
        while let Some(keys) = scan.next().await? {
            self.visit_all(&keys, &mut visit).await?;
        }
        let mut unstored = self.client.plans.keys_with_their_own();
        unstored.retain(|key| !scan.seen.contains(key));
        self.visit_all(&unstored, &mut visit).await
    }

    async fn visit_all(
        &self,
        keys: &[Box<[u8]>],
        visit: &mut impl FnMut(&[u8], &Standing),
    ) -> Result<(), Error> {
        for keys in keys.chunks(self.client.batcher.background_calls()) {
            let looks = join_all(
                keys.iter()
                    .map(|key| self.client.levels(Target::last(key), true)),
            )
            .await;
            for (key, look) in keys.iter().zip(looks) {
                match look {
                    Ok(standing) => visit(key, &self.with_held(key, standing)),
                    Err(error) if error.kind() == ErrorKind::ForeignData => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }
}
