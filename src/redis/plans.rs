//! Which quota applies to a key in this process.

use ahash::AHashMap;
use tokio::time::Instant;

use super::plan::Plan;
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::sync::{Arc, RwLock};

/// Past this many, the quotas that came with calls are forgotten and compiled again.
const MAX_REMEMBERED: usize = 1_024;

pub(super) struct Plans(RwLock<KnownPlans>);

struct KnownPlans {
    common: Arc<Plan>,
    own: AHashMap<Box<[u8]>, Arc<Plan>>,
    from_calls: AHashMap<Quota, Arc<Plan>>,
}

impl Plans {
    pub(super) fn new(common: Plan) -> Self {
        Self(RwLock::new(KnownPlans {
            common: Arc::new(common),
            own: AHashMap::new(),
            from_calls: AHashMap::new(),
        }))
    }

    pub(super) fn common(&self) -> Arc<Plan> {
        self.0.read().common.clone()
    }

    pub(super) fn own(&self, key: &[u8]) -> Option<Arc<Plan>> {
        self.0.read().own.get(key).cloned()
    }

    pub(super) fn keys_with_their_own(&self) -> Vec<Box<[u8]>> {
        self.0.read().own.keys().cloned().collect()
    }

    /// The key's own quota, or else the limiter's.
    pub(super) fn usual(&self, key: &[u8]) -> Arc<Plan> {
        let state = self.0.read();
        state.own.get(key).unwrap_or(&state.common).clone()
    }

    /// The key's own quota, or else the one that came with the call, or else the limiter's.
    pub(super) fn for_call(&self, key: &[u8], quota: Option<&Quota>) -> Result<Arc<Plan>, Error> {
        let Some(quota) = quota else {
            return Ok(self.usual(key));
        };
        let state = self.0.read();
        if let Some(plan) = state.own.get(key).or_else(|| state.from_calls.get(quota)) {
            return Ok(plan.clone());
        }
        drop(state);
        let plan = Arc::new(self.common().sibling(quota.clone(), None)?);
        let from_calls = &mut self.0.write().from_calls;
        if from_calls.len() >= MAX_REMEMBERED {
            from_calls.clear();
        }
        Ok(from_calls.entry(quota.clone()).or_insert(plan).clone())
    }

    /// `quota` as the limiter's or a key's, from now on.
    pub(super) fn compile(&self, quota: Quota) -> Result<Plan, Error> {
        self.common().sibling(quota, Some(Instant::now()))
    }

    pub(super) fn set_common(&self, plan: Plan) {
        self.0.write().common = Arc::new(plan);
    }

    /// Gives a key its own quota, or with `None` takes that away. Says whether it had one.
    pub(super) fn set_own(&self, key: &[u8], plan: Option<Arc<Plan>>) -> bool {
        let own = &mut self.0.write().own;
        match plan {
            Some(plan) => own.insert(key.into(), plan).is_some(),
            None => own.remove(key).is_some(),
        }
    }
}
