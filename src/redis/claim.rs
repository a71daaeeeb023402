//! Taking from several keys or limiters on Redis, all or nothing.

use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::coop::consume_budget;

use super::decide::Details;
use super::denials::Query;
use super::limiter::RedisLimiter;
use super::refusal::Refusal;
use super::request::Request;
use super::script::MAX_BATCH;
use super::view::RedisView;
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::error::Error;
use crate::model::standing::{Receipt, Standing};
use crate::sync::{Arc, Mutex};

/// A cost at one key of a [`RedisLimiter`], for [`RedisLimiter::try_acquire_all`] and
/// [`RedisLimiter::acquire_all`]. It is made by [`RedisLimiter::claim`].
#[must_use]
pub struct RedisClaim<'a> {
    view: RedisView<'a>,
    key: Box<[u8]>,
    cost: u64,
    /// Where a refundable claim keeps the standing after its last grant.
    granted: Option<Mutex<Option<Standing>>>,
}

impl<'a> RedisClaim<'a> {
    pub(super) fn new(view: RedisView<'a>, key: Box<[u8]>, cost: u64) -> Self {
        Self {
            view,
            key,
            cost,
            granted: None,
        }
    }

    /// The same claim, which keeps a receipt when it is granted.
    pub fn refundable(self) -> Self {
        let granted = Some(Mutex::new(None));
        Self { granted, ..self }
    }

    /// The receipt for the last grant of a [refundable](Self::refundable) claim, if there was one.
    pub fn into_receipt(self) -> Option<Receipt> {
        let standing = self.granted?.lock().take()?;
        Some(Receipt::new(self.cost, standing))
    }

    fn keep(&self, standing: Standing) {
        if let Some(granted) = &self.granted {
            *granted.lock() = Some(standing);
        }
    }
}

impl fmt::Debug for RedisClaim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisClaim")
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}

impl RedisLimiter {
    /// Takes every claim, or none: a user's limit and the global one, or requests and tokens.
    ///
    /// A denial reports the longest wait that it knows of, and [`Denied::claim_index`] says whose it
    /// is. A grant reports the fewest tokens left.
    ///
    /// Claims on one server and one connection are decided at once, in one round trip. In a cluster,
    /// on a leased key or under a quota with a `block`, each is taken by itself, and given back if
    /// another is denied. Other callers can then find those tokens gone for a round trip.
    ///
    /// ```no_run
    /// use penstock::RedisLimiter;
    ///
    /// # async fn run(requests: RedisLimiter, tokens: RedisLimiter) -> Result<(), penstock::Refusal> {
    /// let estimate = tokens.claim("acme", 500).refundable();
    /// RedisLimiter::try_acquire_all(&[&requests.claim("acme", 1), &estimate]).await?;
    /// if let Some(receipt) = estimate.into_receipt() {
    ///     tokens.settle("acme", receipt, 120).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn try_acquire_all(claims: &[&RedisClaim<'_>]) -> Result<Granted, Refusal> {
        Ok(attempt(claims, None).await??)
    }

    /// Waits until every claim fits at once, and takes them all. It fails at once if one never can.
    ///
    /// A lone claim waits as [`acquire`](Self::acquire) does. Several hold nothing while they wait,
    /// so they hold nobody up: they wait outside their keys' lines, as a
    /// [background](Self::background) call does, and callers in those lines go first.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing taken.
    pub async fn acquire_all(claims: &[&RedisClaim<'_>]) -> Result<Granted, Refusal> {
        let first = match claims {
            [] => return Ok(Granted::UNLIMITED),
            [lone] => {
                let (max_wait, mut details) = (Some(Duration::MAX), Details::default());
                let granted = lone
                    .view
                    .grant(&lone.key, lone.cost, max_wait, Some(&mut details))
                    .await?;
                lone.keep(details.standing);
                return Ok(granted);
            }
            [first, ..] => first,
        };
        let wanted = claims.iter().map(|claim| {
            let prefix = claim.view.limiter.client.names().prefix();
            (prefix, &claim.key, claim.view.reserve)
        });
        let turns = &first.view.limiter.client.turns;
        let mut waiter = turns.waiter(Vec::from_iter(wanted), Duration::MAX);
        loop {
            // With a reserve, if only of nothing, a denial starts no block.
            match attempt(claims, Some(0)).await? {
                Ok(granted) => return Ok(granted),
                Err(denied) => waiter.after(denied).await?,
            }
        }
    }
}

/// Tries all the claims once. Those that have no reserve of their own get `reserve`.
async fn attempt(claims: &[&RedisClaim<'_>], reserve: Option<u64>) -> Result<Decision, Error> {
    consume_budget().await;
    let plans = claims.iter().map(|claim| claim.view.plan_for(&claim.key));
    let plans: Vec<_> = plans.collect::<Result<_, _>>()?;
    let parts = claims.iter().zip(&plans).map(|(claim, plan)| Part {
        limiter: claim.view.limiter,
        query: Query {
            key: &claim.key,
            brought: plan.as_ref(),
            cost: claim.cost,
            max_wait: None,
            reserve: claim.view.reserve.or(reserve),
            levels: true,
        },
    });
    let parts = Vec::from_iter(parts);
    // So that a flood on one key does not take from the others, only to give it back.
    if let Some(denied) = longest_wait(parts.iter().map(Part::recent_denial)) {
        return Ok(Err(denied));
    }
    let outcomes = take_all(&parts).await?;
    if let Some(denied) = longest_wait(outcomes.iter().map(|it| it.decision.err())) {
        return Ok(Err(denied));
    }
    let mut all = Granted::UNLIMITED;
    for (claim, outcome) in claims.iter().zip(outcomes) {
        all = outcome.decision.map_or(all, |granted| all.and(granted));
        claim.keep(outcome.details.standing);
    }
    Ok(Ok(all))
}

fn longest_wait(denials: impl Iterator<Item = Option<Denied>>) -> Option<Denied> {
    let by_claim = |(claim, denied): (u32, Option<Denied>)| Some(Denied { claim, ..denied? });
    (0..).zip(denials).filter_map(by_claim).reduce(Denied::and)
}

/// One of several queries that stand or fall together. It asks for levels, and does not wait.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub(super) limiter: &'a RedisLimiter,
    pub(super) query: Query<'a>,
}

pub(super) struct Outcome {
    pub(super) decision: Decision,
    pub(super) details: Details,
}

impl Part<'_> {
    fn recent_denial(&self) -> Option<Denied> {
        let denials = &self.limiter.client.denials;
        denials
            .check(&self.query, &mut Standing::default())
            .err()
            .filter(|_| !self.is_leased())
    }

    fn is_leased(&self) -> bool {
        self.limiter
            .leases
            .as_ref()
            .is_some_and(|leases| leases.held(self.query.key) > 0)
    }
}

/// Decides each part. Unless all are granted, none stays taken.
pub(super) async fn take_all(parts: &[Part<'_>]) -> Result<Vec<Outcome>, Error> {
    match in_one_script(parts).await? {
        Some(outcomes) => Ok(outcomes),
        None => with_rollback(parts).await,
    }
}

/// `None` if the parts cannot share a script.
async fn in_one_script(parts: &[Part<'_>]) -> Result<Option<Vec<Outcome>>, Error> {
    let Some(batcher) = parts.first().map(|part| &part.limiter.client.batcher) else {
        return Ok(None);
    };
    if parts.len() > MAX_BATCH
        || Handle::try_current().is_err()
        || batcher.endpoint.link().is_split()
    {
        return Ok(None);
    }
    let (mut requests, mut misses) = (Vec::<Request>::new(), Vec::new());
    for part @ Part { limiter, query } in parts {
        let client = &limiter.client;
        let Ok(miss) = client.denials.check(query, &mut Standing::default()) else {
            return Ok(None);
        };
        let request = client.request_for(query, &client.plan_for(query))?;
        // The script first tries them without storing. That starts no block, does not show two
        // costs on one key to each other, and knows of no cost that never fits.
        let is_plain = !(request.plan.blocks() && query.reserve.is_none())
            && requests.iter().all(|other| other.name != request.name)
            && query.never_fits(&request.plan).is_none();
        if !is_plain
            || part.is_leased()
            || !Arc::ptr_eq(&batcher.endpoint, &client.batcher.endpoint)
        {
            return Ok(None);
        }
        requests.push(request);
        misses.push(miss);
    }
    let owners = Vec::from_iter(parts.iter().map(|part| &*part.limiter.client.batcher));
    let Some(answers) = batcher.call_together(&requests, &owners).await? else {
        return Ok(None);
    };
    let mut outcomes = Vec::new();
    for (index, (miss, answer)) in misses.into_iter().zip(answers).enumerate() {
        let (Part { limiter, query }, mut details) = (&parts[index], Details::default());
        limiter.client.check(&answer)?;
        let decision = limiter.client.conclude(
            query,
            &requests[index].plan,
            miss,
            answer,
            &mut details.standing,
        );
        outcomes.push(Outcome { decision, details });
    }
    Ok(Some(outcomes))
}

/// A grant that is given back when this is dropped, as it is if the caller is.
struct Rollback<'a> {
    part: Part<'a>,
    receipt: Option<Receipt>,
}

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if let Some(receipt) = &self.receipt {
            let client = &self.part.limiter.client;
            client.give_back(self.part.query.key, receipt, receipt.cost());
        }
    }
}

async fn with_rollback(parts: &[Part<'_>]) -> Result<Vec<Outcome>, Error> {
    let calls = parts.iter().map(|&part| async move {
        let mut details = Details::default();
        let decision = part.limiter.decide_query(&part.query, &mut details).await?;
        let receipt = decision
            .is_ok()
            .then(|| Receipt::new(part.query.cost, details.standing.clone()));
        Ok::<_, Error>((Rollback { part, receipt }, Outcome { decision, details }))
    });
    let decided: Result<Vec<_>, _> = join_all(calls).await.into_iter().collect();
    let (mut rollbacks, outcomes): (Vec<_>, Vec<Outcome>) = decided?.into_iter().unzip();
    if outcomes.iter().all(|outcome| outcome.decision.is_ok()) {
        rollbacks
            .iter_mut()
            .for_each(|rollback| rollback.receipt = None);
    }
    Ok(outcomes)
}
