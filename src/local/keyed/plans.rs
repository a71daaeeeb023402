//! The rules of the keys that do not use the limiter's. Plans are few and keys are many, so all the
//! keys under one quota share one compiled rule.

use std::collections::HashMap;

use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::sync::{Arc, Mutex, Weak};

#[derive(Default)]
pub(crate) struct Plans(Mutex<Option<Box<Known>>>);

#[derive(Default)]
struct Known {
    rules: HashMap<(Quota, Scope), Weak<Rule>, ahash::RandomState>,
    /// Each rule has a clone, so its count says how many of them are alive.
    alive: Arc<()>,
}

impl Known {
    /// Clears out the rules that no key has, once they outnumber the others by `spare`.
    fn release(&mut self, spare: usize) {
        if self.rules.len() > 2 * (Arc::strong_count(&self.alive) - 1) + spare {
            self.rules.retain(|_, rule| rule.strong_count() > 0);
            self.rules.shrink_to(2 * self.rules.len() + spare);
        }
    }
}

impl Plans {
    /// The rule for `quota`, which `compile` makes if no key has it.
    pub(super) fn get(
        &self,
        quota: &Quota,
        scope: Scope,
        compile: impl FnOnce() -> Result<Rule, Error>,
    ) -> Result<Arc<Rule>, Error> {
        let (key, mut known) = ((quota.clone(), scope), self.0.lock());
        let known = known.get_or_insert_default();
        if let Some(rule) = known.rules.get(&key).and_then(Weak::upgrade) {
            return Ok(rule);
        }
        let mut rule = compile()?;
        rule.tally = Some(known.alive.clone());
        let rule = Arc::new(rule);
        known.release(64);
        known.rules.insert(key, Arc::downgrade(&rule));
        Ok(rule)
    }

    /// Frees what is left of the rules that no key has any more.
    pub(super) fn release(&self) {
        if let Some(known) = self.0.try_lock().as_deref_mut().and_then(Option::as_mut) {
            known.release(0);
        }
    }

    /// Has every quota compiled anew from now on.
    #[cfg(feature = "snapshot")]
    pub(crate) fn clear(&self) {
        *self.0.lock() = None;
    }
}
