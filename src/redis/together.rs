//! Deciding several queries all or nothing: in one script, or each by itself with a rollback.

use futures_util::future::join_all;
use tokio::runtime::Handle;

use super::decide::Details;
use super::denials::Query;
use super::limiter::RedisLimiter;
use super::request::Request;
use super::script::MAX_BATCH;
use crate::model::decision::{Decision, Denied};
use crate::model::error::Error;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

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
    pub(super) fn recent_denial(&self) -> Option<Denied> {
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
pub(super) struct Rollback<'a> {
    pub(super) limiter: &'a RedisLimiter,
    pub(super) key: &'a [u8],
    pub(super) receipt: Option<Receipt>,
}

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if let Some(receipt) = &self.receipt {
            self.limiter
                .client
                .give_back(self.key, receipt, receipt.cost());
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
        Ok::<_, Error>((
            Rollback {
                limiter: part.limiter,
                key: part.query.key,
                receipt,
            },
            Outcome { decision, details },
        ))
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
