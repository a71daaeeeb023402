//! What a gate tells its operator, collected for a test.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use penstock::http::Gate;

use crate::server::soon;

/// Each event as `outcome policy`, then the status and the seconds of a refusal, and `shadow`.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<(String, Duration)>>>);

impl Events {
    pub fn of<L>(gate: Gate<L>) -> (Gate<L>, Self) {
        let events = Self::default();
        let seen = events.clone();
        let gate = gate.on_decision(move |event| {
            let mut text = format!("{} {}", event.outcome(), event.policy());
            if let Some(status) = event.status() {
                let seconds = event.wait().as_secs_f64().round();
                text += &format!(" {} {seconds}s", status.as_u16());
            }
            text += if event.is_shadow() { " shadow" } else { "" };
            seen.0.lock().unwrap().push((text, event.wait()));
        });
        (gate, events)
    }

    /// Those since the last call.
    pub fn take(&self) -> Vec<String> {
        self.0.lock().unwrap().drain(..).map(|it| it.0).collect()
    }

    /// The next one and its wait, when it comes.
    pub async fn next(&self) -> (String, Duration) {
        until(async || !self.0.lock().unwrap().is_empty()).await;
        self.0.lock().unwrap().remove(0)
    }
}

/// Returns once another thread has made `condition` true.
pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

/// What `body` logs on this thread.
pub fn logged(body: impl FnOnce()) -> String {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl Write for Log {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(move || writer.clone());
    // While there is only one, `tracing` lets another test's thread turn an event off for good.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(subscriber.finish(), body);
    String::from_utf8(log.0.lock().unwrap().clone()).unwrap()
}
