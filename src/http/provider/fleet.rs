//! Passing a pause on to every server that shares a limiter on Redis.

use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::host::RECOVERY;
use crate::backend::{ClientKey, Store};
use crate::{Error, Kind, RedisLimiter};

/// The block outlasts the pause by this, which leaves time to empty the bucket under it.
const MARGIN: Duration = Duration::from_millis(100);

/// Blocks the host's key in the background, if the store is on Redis.
pub(super) fn pause(store: &Store, key: &ClientKey, length: Duration) {
    let (Some(limiter), Ok(runtime)) = (store.backend::<RedisLimiter>(), Handle::try_current())
    else {
        return;
    };
    let (limiter, key) = (limiter.clone(), key.redis_key());
    runtime.spawn(async move {
        if let Err(error) = block_and_empty(&limiter, &key, length).await {
            let kind = error.kind();
            tracing::warn!(target: "penstock::http", ?kind, "the fleet was not told of a pause");
        }
    });
}

/// Tokens refill during a block, and the fleet would spend them in one burst at its end. A limit
/// over a longer period is an allowance rather than a pace, so it keeps its tokens.
async fn block_and_empty(
    limiter: &RedisLimiter,
    key: &[u8],
    length: Duration,
) -> Result<(), Error> {
    let ends = Instant::now() + length;
    limiter.block(key, length + MARGIN).await?;
    sleep_until(ends).await;
    for (index, standing) in limiter.standing(key).await?.iter().enumerate() {
        let limit = standing.limit();
        // A limit that has used its whole burst may be in debt, which this must not forgive.
        if limit.kind() == Kind::Bucket
            && limit.period() <= RECOVERY
            && standing.used() < limit.burst()
        {
            limiter.set_remaining(key, index, 0).await?;
        }
    }
    Ok(())
}
