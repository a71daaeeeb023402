//! Finding out how many servers are behind a connection.
//!
//! A proxy such as twemproxy or Envoy sends a script to the server of its first key, and says
//! nothing if the other keys belong elsewhere. A script over several keys would then split their
//! buckets. No command tells every proxy from a server, so the survey tries it: scripts with many
//! different first keys all look for one marker, and each server shows itself by having its own.

use std::collections::BTreeSet;

use ahash::RandomState;
use futures_util::future::join_all;
use redis::{RedisResult, cmd, from_redis_value};
use tokio::time::timeout;

use super::link::{Command, DIAL_TIMEOUT, Dialled, Link, is_cross_slot};
use crate::redis::names::Names;
use crate::sync::Arc;

/// Probes for each server found. One that has a tenth of the keys escapes once in 700,000 surveys.
const PROBES: usize = 128;
const MARK: &str = "redis.call('SET', KEYS[2], ARGV[1], 'PX', '60000', 'NX') \
                    return redis.call('MGET', KEYS[2])[1]";
const UNMARK: &str = "return redis.call('DEL', KEYS[2])";

/// A key that leads to each server, or `None` if the servers refuse keys of different slots.
type ShardKeys = Option<Vec<Box<[u8]>>>;

/// Whether scripts on this connection may have several keys.
pub(crate) async fn may_share(
    link: &Arc<Link>,
    dialled: &Arc<Dialled>,
    names: &Names,
) -> RedisResult<bool> {
    if !dialled.is_split() {
        surveyed(link, dialled, names).await?;
    }
    Ok(!dialled.is_split())
}

pub(super) async fn surveyed<'a>(
    link: &Arc<Link>,
    dialled: &'a Arc<Dialled>,
    names: &Names,
) -> RedisResult<&'a ShardKeys> {
    loop {
        if let Some(shards) = dialled.shards.get() {
            return Ok(shards);
        }
        // On a task, so that it ends even if it takes longer than any one call may.
        let (link, dialled, names) = (link.clone(), dialled.clone(), names.clone());
        let surveying = tokio::spawn(timeout(DIAL_TIMEOUT, async move {
            let surveying = || survey(&link, &dialled, &names);
            dialled.shards.get_or_try_init(surveying).await.map(drop)
        }));
        let ended = surveying.await.map_err(std::io::Error::from)?;
        ended.map_err(std::io::Error::from)??;
    }
}

async fn survey(link: &Link, dialled: &Arc<Dialled>, names: &Names) -> RedisResult<ShardKeys> {
    let random = RandomState::new();
    let key = |number: usize| {
        let [high, low] = [0, 1].map(|half| random.hash_one((number, half)));
        names.name(format!("{high:016x}{low:016x}").as_bytes())
    };
    let (key, marker) = (&key, &key(usize::MAX));
    let run = |script: &'static str, number: usize| async move {
        let (mut command, key) = (cmd("EVAL"), key(number));
        command
            .arg(script)
            .arg(2)
            .arg(&*key)
            .arg(&**marker)
            .arg(number);
        link.send_on(dialled, Command::new(&command, &key)).await?
    };

    // Each server answers with the number of the first probe that reached it.
    let (mut firsts, mut sent) = (BTreeSet::new(), 0);
    while sent < PROBES * firsts.len().max(1) {
        for answer in join_all((sent..sent + PROBES).map(|number| run(MARK, number))).await {
            match answer {
                Ok(first) => firsts.insert(from_redis_value::<usize>(first)?),
                Err(error) if is_cross_slot(&error) => {
                    dialled.set_split();
                    return Ok(None);
                }
                Err(error) => return Err(error),
            };
        }
        if firsts.len() > 1 {
            dialled.set_split();
        }
        sent += PROBES;
    }
    // A marker that stays expires by itself.
    join_all(firsts.iter().map(|&number| run(UNMARK, number))).await;
    Ok(Some(firsts.into_iter().map(key).collect()))
}
