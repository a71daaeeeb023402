//! A way to each server behind a connection, for listing their keys.

use futures_util::future::try_join_all;
use redis::{RedisResult, cmd};

use super::link::{Command, Link};
use super::slots::{SlotRange, ranges, slot_of};
use super::survey::surveyed;
use crate::redis::names::Names;
use crate::sync::Arc;

/// The way to one server.
pub(crate) struct Shard {
    pub(crate) link: Arc<Link>,
    /// A key that steers a command there, if the link leads to other servers too.
    pub(crate) key: Option<Box<[u8]>>,
}

pub(crate) struct Shards {
    pub(crate) shards: Vec<Shard>,
    pub(crate) is_cluster: bool,
}

impl Shards {
    /// Each `pass` is steered through other slots, since one that migrates leads to another node.
    pub(crate) async fn find(link: &Arc<Link>, names: &Names, pass: usize) -> RedisResult<Self> {
        let steered = |key| Shard {
            link: link.clone(),
            key,
        };
        let fixed = |shards| {
            Ok(Self {
                shards,
                is_cluster: false,
            })
        };
        let dialled = link.current().await?;
        if !dialled.connection.reconnects_itself()
            && let Some(keys) = surveyed(link, &dialled, names).await?
        {
            return fixed(keys.iter().cloned().map(Some).map(steered).collect());
        }
        let mut question = cmd("CLUSTER");
        let slots = match link.send(Command::new(question.arg("SLOTS"), b"")).await {
            Ok(slots) => slots,
            // A hosted service that spreads keys behind one address answers a `SCAN` for all.
            Err(error) if error.code() == Some("ERR") => return fixed(vec![steered(None)]),
            Err(error) => return Err(error),
        };
        let Some(keys) = key_of_each_primary(ranges(&slots), names, pass) else {
            return fixed(vec![steered(None)]);
        };
        // A redirection shows that the URL leads to a node, and not to a proxy.
        let probes = keys.iter().map(|key| async move {
            link.send(Command::new(cmd("EXISTS").arg(&**key), key))
                .await
        });
        try_join_all(probes).await?;
        dialled.connection.learn(&slots);
        let shard = |key: Box<[u8]>| match dialled.connection.node_of(&key) {
            Some(link) => Shard { link, key: None },
            None => steered(Some(key)),
        };
        let shards = keys.into_iter().map(shard).collect();
        Ok(Self {
            shards,
            is_cluster: true,
        })
    }
}

fn key_of_each_primary(
    mut ranges: Vec<SlotRange>,
    names: &Names,
    pass: usize,
) -> Option<Vec<Box<[u8]>>> {
    // Each primary's widest range is the easiest to hit.
    ranges.sort_by_key(|range| (range.nodes[0].address.clone(), !range.slots.len()));
    ranges.dedup_by_key(|range| range.nodes[0].address.clone());
    let key_in = |range: &SlotRange| {
        let keys = (0..1 << 20).map(|number: u32| names.name(&number.to_le_bytes()));
        keys.filter(|key| range.slots.contains(&slot_of(key)))
            .nth(pass)
    };
    ranges.iter().map(key_in).collect()
}
