//! The rules of the keys that do not use the limiter's. Plans are few and keys are many, so all the
//! keys under one quota share one compiled rule.

use std::collections::HashMap;

use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::sync::{Arc, Mutex, Weak};

#[derive(Default)]
pub(crate) struct Plans(Mutex<Known>);

#[derive(Default)]
struct Known {
    rules: HashMap<(Quota, Scope), Weak<Rule>, ahash::RandomState>,
    /// Rules that no key has any more are cleared out when there are this many in all.
    clear_at: usize,
}

impl Plans {
    /// The rule for `quota`, which `compile` makes if no key has it.
    pub(super) fn get(
        &self,
        (quota, scope): (&Quota, Scope),
        compile: impl FnOnce() -> Result<Rule, Error>,
    ) -> Result<Arc<Rule>, Error> {
        let (key, mut known) = ((quota.clone(), scope), self.0.lock());
        if let Some(rule) = known.rules.get(&key).and_then(Weak::upgrade) {
            return Ok(rule);
        }
        let rule = Arc::new(compile()?);
        if known.rules.len() >= known.clear_at {
            known.rules.retain(|_, rule| rule.strong_count() > 0);
            known.clear_at = 2 * known.rules.len() + 16;
            let room = known.clear_at;
            known.rules.shrink_to(room);
        }
        known.rules.insert(key, Arc::downgrade(&rule));
        Ok(rule)
    }

    /// Has every quota compiled anew from now on.
    #[cfg(feature = "snapshot")]
    pub(crate) fn clear(&self) {
        self.0.lock().rules.clear();
    }
}
