//! Decisions that come with their standing, for those who tell their clients.

use std::future::poll_fn;
use std::time::Duration;

use super::view::KeyedView;
use crate::local::access::Access;
use crate::local::account::Mode;
use crate::local::operations::{Attempt, Reported};
use crate::local::wait::{Acquire, Waiting};
use crate::model::decision::Decision;
use crate::model::standing::Standing;
use crate::table::{Key, Lookup};

impl<K: Key> KeyedView<'_, K> {
    /// Decides from one look-up, and overwrites `standing` for a denial or if `on_grant` is set.
    /// Under a quota with a queue, a denial starts no block.
    #[inline(always)]
    pub(crate) fn decide_reporting<Q: Lookup<K> + ?Sized>(
        self,
        key: &Q,
        cost: u64,
        standing: &mut Standing,
        on_grant: bool,
    ) -> Decision {
        let verbs = self.verbs(key);
        let (request, mode) = (verbs.request(cost), Mode::TryOrQueue);
        verbs.bucket.run(Reported {
            attempt: Attempt { request, mode },
            standing,
            on_grant,
        })
    }

    /// Waits in the key's line under a valid plan. Calls `on_pending` each time that it sleeps.
    pub(crate) async fn wait_reporting<Q: Lookup<K> + Sync + ?Sized>(
        self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
        mut on_pending: impl FnMut(),
    ) -> (Decision, Standing) {
        let verbs = self.verbs(key);
        let request = verbs.request(cost);
        let mut acquire = Acquire::new(Waiting::new(verbs.bucket, request, Some(max_wait)));
        acquire.wait.standing = Some(Box::default());
        let decision = poll_fn(|context| {
            let poll = acquire.poll(context);
            if poll.is_pending() {
                on_pending();
            }
            poll
        });
        (
            decision.await,
            *acquire.wait.standing.take().unwrap_or_default(),
        )
    }
}
