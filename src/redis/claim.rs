//! Claims on several keys or limiters on Redis: trying them all, and waiting for them all.

use std::fmt;
use std::time::Duration;

use tokio::task::coop::consume_budget;

use super::decide::Details;
use super::denials::Query;
use super::limiter::RedisLimiter;
use super::refusal::Refusal;
use super::together::{Part, Rollback, take_all};
use super::view::RedisView;
use crate::model::decision::{Denied, Granted, Reason};
use crate::model::error::Error;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Mutex;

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
        Ok(attempt(claims, None).await?.map_err(|it| it.longest)?)
    }

    /// Waits until every claim fits at once, and takes them all. It fails at once if one never can,
    /// or if the line that it would join is full.
    ///
    /// It holds nothing while it waits, so a user who is over the limit delays nobody at the global
    /// one. If one claim alone is short, it waits in that key's line. While several are, or a key is
    /// blocked, it waits outside the lines as a [background](Self::background) call does.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing taken.
    pub async fn acquire_all(claims: &[&RedisClaim<'_>]) -> Result<Granted, Refusal> {
        let Some(first) = claims.first() else {
            return Ok(Granted::UNLIMITED);
        };
        let wanted = Vec::from_iter(claims.iter().map(|claim| {
            let prefix = claim.view.limiter.client.names().prefix();
            (prefix, &claim.key, claim.view.reserve)
        }));
        let new_waiter = || (first.view.limiter.client.turns).waiter(&wanted, Duration::MAX);
        let mut waiter = new_waiter();
        loop {
            let Shortfall {
                longest,
                claims: short,
            } = match attempt(claims, WAITING).await? {
                Ok(granted) => return Ok(granted),
                Err(shortfall) => shortfall,
            };
            // Callers in the lines of two keys would each find the other line in their way.
            if short > 1
                || longest.reason() != Reason::Exhausted
                || claims[longest.claim_index()].view.reserve.is_some()
            {
                waiter.after(longest).await?;
                continue;
            }
            waiter = new_waiter();
            if let Some(granted) = through_line(claims, longest.claim_index()).await? {
                return Ok(granted);
            }
        }
    }
}

/// The reserve of a claim that is tried by a waiter. With one, if only of nothing, it starts no block.
const WAITING: Option<u64> = Some(0);

/// Why an attempt took nothing.
struct Shortfall {
    longest: Denied,
    /// How many claims are known to be short.
    claims: usize,
}

impl Shortfall {
    fn of(denials: impl Iterator<Item = Option<Denied>> + Clone) -> Option<Self> {
        let by_claim = |(claim, denied): (u32, Option<Denied>)| Some(Denied { claim, ..denied? });
        let denials = (0..).zip(denials).filter_map(by_claim);
        Some(Self {
            claims: denials.clone().count(),
            longest: denials.reduce(Denied::and)?,
        })
    }
}

/// Waits for the claim at `index`, and then tries the others. `None` if one of those is short by then.
async fn through_line(
    claims: &[&RedisClaim<'_>],
    index: usize,
) -> Result<Option<Granted>, Refusal> {
    let (mut others, mut details) = (claims.to_vec(), Details::default());
    let claim = others.remove(index);
    let waiting = (claim.view).grant(
        &claim.key,
        claim.cost,
        Some(Duration::MAX),
        Some(&mut details),
    );
    let granted = waiting.await.map_err(|refusal| match refusal {
        Refusal::Denied(denied) => Denied {
            claim: index as u32,
            ..denied
        }
        .into(),
        failed => failed,
    })?;
    let mut rollback = Rollback {
        limiter: claim.view.limiter,
        key: &claim.key,
        receipt: Some(Receipt::new(claim.cost, details.standing.clone())),
    };
    Ok(attempt(&others, WAITING).await?.ok().map(|rest| {
        rollback.receipt = None;
        claim.keep(details.standing);
        granted.and(rest)
    }))
}

/// Tries all the claims once. Those that have no reserve of their own get `reserve`.
async fn attempt(
    claims: &[&RedisClaim<'_>],
    reserve: Option<u64>,
) -> Result<Result<Granted, Shortfall>, Error> {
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
    let recent = Vec::from_iter(parts.iter().map(Part::recent_denial));
    if let Some(shortfall) = Shortfall::of(recent.into_iter()) {
        return Ok(Err(shortfall));
    }
    let outcomes = take_all(&parts).await?;
    if let Some(shortfall) = Shortfall::of(outcomes.iter().map(|it| it.decision.err())) {
        return Ok(Err(shortfall));
    }
    let mut all = Granted::UNLIMITED;
    for (claim, outcome) in claims.iter().zip(outcomes) {
        all = outcome.decision.map_or(all, |granted| all.and(granted));
        claim.keep(outcome.details.standing);
    }
    Ok(Ok(all))
}
