//! One value for each tokio runtime.
//!
//! A connection, and a task that sends batches, make progress only while their runtime is being
//! driven. So each runtime has its own, and none waits for another that may be idle.

use std::sync::Weak;

use ahash::AHashMap;
use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;

use crate::sync::{Arc, RwLock};

type Values<T> = RwLock<AHashMap<Id, Entry<T>>>;

struct Entry<T> {
    value: Arc<T>,
    /// Dropping it ends the task that watches the value's runtime.
    _alive: oneshot::Sender<()>,
}

pub(crate) struct PerRuntime<T>(Arc<Values<T>>);

/// Removes a runtime's value when that runtime shuts down, and so drops its tasks.
struct Watch<T> {
    values: Weak<Values<T>>,
    runtime: Id,
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        if let Some(values) = self.values.upgrade() {
            let removed = values.write().remove(&self.runtime);
            drop(removed);
        }
    }
}

impl<T: Send + Sync + 'static> PerRuntime<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::new(RwLock::new(AHashMap::new())))
    }

    /// The current runtime's value, which `make` gives the first time.
    pub(crate) fn get(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let runtime = Handle::current();
        if let Some(Entry { value, .. }) = self.0.read().get(&runtime.id()) {
            return value.clone();
        }
        let (value, (alive, dropped)) = (Arc::new(make()), oneshot::channel());
        let mut values = self.0.write();
        if let Some(Entry { value, .. }) = values.get(&runtime.id()) {
            return value.clone();
        }
        values.insert(
            runtime.id(),
            Entry {
                value: value.clone(),
                _alive: alive,
            },
        );
        drop(values);
        let watch = Watch {
            values: Arc::downgrade(&self.0),
            runtime: runtime.id(),
        };
        runtime.spawn(async move {
            let _watch = watch;
            let _ = dropped.await;
        });
        value
    }
}
