//! Asking only whether a key is blocked, as the gate does for a client that pays in a scope.

use std::time::Duration;

use ahash::AHashMap;
use tokio::time::Instant;

use super::denials::Query;
use super::limiter::RedisLimiter;
use super::request::{Op, Request};
use crate::backend::Answer;
use crate::model::decision::Reason;
use crate::model::error::Error;
use crate::model::standing::Standing;
use crate::sync::RwLock;

/// As long as a lease may go on after another server's block.
const MEMORY: Duration = Duration::from_millis(900);
/// Past these bounds on memory, keys are asked about call by call.
const MAX_KEYS: usize = 16_384;
const MAX_KEY_BYTES: usize = 256;

/// The keys that a leased limiter has lately found not to be blocked.
#[derive(Default)]
pub(super) struct Unblocked(RwLock<Recent>);

#[derive(Default)]
struct Recent {
    /// When Redis was asked about each.
    asked: AHashMap<Box<[u8]>, Instant>,
    /// When a key was last forgotten. An answer that was on its way by then is stale.
    forgot: Option<Instant>,
    swept: Option<Instant>,
}

impl Unblocked {
    fn has(&self, key: &[u8]) -> bool {
        self.0
            .read()
            .asked
            .get(key)
            .is_some_and(|asked| asked.elapsed() < MEMORY)
    }

    fn remember(&self, key: &[u8], asked: Instant) {
        let mut recent = self.0.write();
        if recent.swept.is_none_or(|swept| swept + MEMORY < asked) {
            recent.swept = Some(asked);
            recent.asked.retain(|_, earlier| *earlier + MEMORY > asked);
        }
        let fits = recent.asked.len() < MAX_KEYS && key.len() <= MAX_KEY_BYTES;
        if fits && recent.forgot.is_none_or(|forgot| forgot < asked) {
            recent.asked.insert(key.into(), asked);
        }
    }

    pub(super) fn forget(&self, key: &[u8]) {
        let mut recent = self.0.write();
        recent.forgot = Some(Instant::now());
        recent.asked.remove(key);
    }
}

/// A block is remembered as the denial of one token.
fn one_token(key: &[u8]) -> Query<'_> {
    Query {
        key,
        brought: None,
        cost: 1,
        max_wait: None,
        reserve: None,
        levels: true,
    }
}

impl RedisLimiter {
    /// Whether the key is blocked, if that is known without asking Redis.
    pub(super) fn recent_block(&self, key: &[u8], is_online: bool) -> Option<Answer> {
        let (denials, mut standing) = (&self.client.denials, Standing::default());
        let denied = match is_online {
            true => denials.check(&one_token(key), &mut standing).err(),
            false => denials.check_offline(&one_token(key), &mut standing),
        };
        match denied.filter(|denied| denied.reason() == Reason::Blocked) {
            Some(denied) => Some(Answer::of::<()>(Err(denied), standing)),
            None => self
                .unblocked
                .has(key)
                .then(|| Answer::granted(Standing::default())),
        }
    }

    /// Asks Redis whether the key is blocked, and stores nothing.
    pub(super) async fn check_block(&self, key: &[u8]) -> Result<Answer, Error> {
        let (client, query, asked) = (&self.client, &one_token(key), Instant::now());
        let miss = client.denials.check(query, &mut Standing::default());
        let plan = client.plan_for(query);
        let look = client.request(key, &plan, Op::Take(0))?.with_levels(true);
        let standing = client
            .call(Request {
                peeks: true,
                ..look
            })
            .await?
            .answer
            .take_standing();
        let Some(wait) = standing.blocked_for() else {
            if self.leases.is_some() {
                self.unblocked.remember(key, asked);
            }
            return Ok(Answer::granted(standing));
        };
        let answer = Answer::denied(Reason::Blocked, wait, standing);
        if let Ok(miss) = miss {
            client
                .denials
                .note(query, &plan, miss, answer.denial(), answer.standing());
        }
        Ok(answer)
    }
}
