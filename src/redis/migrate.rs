//! Moving the HTTP gate's named keys from their clear names to their hashed ones.

use futures_util::future::join_all;
use redis::cmd;

use super::client::Target;
use super::key::hashed_name;
use super::limiter::RedisLimiter;
use super::request::{Op, Request, receipt};
use crate::model::error::{Error, ErrorKind};

const CLEAR: &str = "name:";
const READ: &str = "return { redis.call('MGET', KEYS[1])[1], redis.call('PTTL', KEYS[1]) }";
const CREATE: &str = "return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2], 'NX') and 1 or 0";
const DELETE_UNCHANGED: &str =
    "return redis.call('MGET', KEYS[1])[1] == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

impl RedisLimiter {
    /// Moves each bucket that penstock 0.1 stored for the HTTP layer under a client's name in clear
    /// (`name:` and the name) to the hashed key that [`ClientKey::redis_key`] gives now, and deletes
    /// the clear one. Says how many it moved.
    ///
    /// Run it once for each prefix, when no server of that version is left. A bucket moves whole,
    /// with its debt and its waiters. If the hashed key is in use already, what the clear one had
    /// spent is charged to it, down to empty, and so is its debt.
    ///
    /// It is safe to run again after a failure. A bucket is deleted only after it has been carried
    /// over, so one that was cut off in between counts twice, and none is forgotten.
    ///
    /// [`ClientKey::redis_key`]: crate::backend::ClientKey::redis_key
    pub async fn migrate_clear_names(&self) -> Result<u64, Error> {
        let (mut scan, mut moved) = (self.client.scan(CLEAR).await?, 0);
        while let Some(keys) = scan.next().await? {
            for keys in keys.chunks(self.client.batcher.background_calls()) {
                for result in join_all(keys.iter().map(|key| self.migrate(key))).await {
                    match result {
                        Ok(was_moved) => moved += u64::from(was_moved),
                        Err(error) if error.kind() == ErrorKind::ForeignData => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(moved)
    }

    async fn migrate(&self, clear: &[u8]) -> Result<bool, Error> {
        let (client, hashed) = (
            &self.client,
            hashed_name(&clear[CLEAR.len()..]).into_bytes(),
        );
        let (from, to) = (client.names().name(clear), client.names().name(&hashed));
        let script = |text: &str, name: &[u8]| cmd("EVAL").arg(text).arg(1).arg(name).clone();

        let reading = script(READ, &from);
        let (Some(value), millis @ 1..): (Option<Vec<u8>>, i64) =
            client.send(&reading, &from).await?
        else {
            return Ok(false);
        };
        // This also makes sure that the value is a limiter's.
        let (_, plan) = client
            .call_under(Target::last(&hashed), |look| look)
            .await?;
        let look = client.request(clear, &plan, Op::Take(0))?.with_levels(true);
        let old = client
            .call(Request {
                peeks: true,
                ..look
            })
            .await?
            .answer
            .levels;

        if !client
            .send::<bool>(script(CREATE, &to).arg(&value).arg(millis), &to)
            .await?
        {
            let old = old.unwrap_or_default();
            client
                .adjust(Target::last(&hashed), Op::Absorb(receipt(0, &old)))
                .await?;
        }
        client.denials.forget(&hashed);
        client
            .send(script(DELETE_UNCHANGED, &from).arg(&value), &from)
            .await
    }
}
