//! Giving leased tokens back when a limiter is dropped.
//!
//! The last handle often goes just before its runtime does, and a task would never get to run. So
//! the tokens go back from a thread and a connection of their own.

use std::thread::{self, JoinHandle};

use futures_util::future::join_all;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

use crate::redis::client::Client;
use crate::redis::request::Request;
use crate::sync::Arc;

/// Waits for a thread when dropped.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// Sends `requests`, within the limiter's time-out. On a runtime it returns at once, and the runtime
/// waits for them if it shuts down. Elsewhere it waits itself.
pub(super) fn send_before_exit(client: Arc<Client>, requests: Vec<Request>) {
    if requests.is_empty() {
        return;
    }
    let (running, ended) = oneshot::channel::<()>();
    let send = move || {
        let _running = running;
        if let Ok(runtime) = runtime::Builder::new_current_thread().enable_all().build() {
            runtime.block_on(join_all(
                requests.into_iter().map(|request| client.call(request)),
            ));
        }
    };
    let joined = Joined(
        thread::Builder::new()
            .name("penstock-leases".into())
            .spawn(send)
            .ok(),
    );
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(async move {
            let _joined = joined;
            let _ = ended.await;
        });
    }
}
