//! The line of calls for each host.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::host::Host;
use crate::backend::ClientKey;
use crate::sync::{Arc, Mutex};

/// Fewer hosts than this are not worth a sweep.
const FIRST_SWEEP: usize = 64;
/// The time between the looks of the background call that is next.
const BACKGROUND_LOOKS: Duration = Duration::from_millis(20);

pub(super) struct Line {
    pub(super) key: ClientKey,
    /// Held by the call that is next. tokio's mutex is first come, first served.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Held by the background call that is next. That takes `turn` only while nobody wants it.
    pub(super) background_turn: tokio::sync::Mutex<()>,
    pub(super) host: Mutex<Host>,
    /// Wakes the call that is next, after a reply.
    pub(super) news: Notify,
}

impl Line {
    /// Waits until the host's replies allow a call of this cost. The caller has the turn.
    pub(super) async fn ready(&self, cost: u64) {
        loop {
            let ready_at = self.host.lock().ready_at(cost);
            match ready_at.filter(|&ready_at| ready_at > Instant::now()) {
                Some(ready_at) => _ = timeout_at(ready_at, self.news.notified()).await,
                None => return,
            }
        }
    }

    /// The same for a background call, which also waits until no plain call does.
    pub(super) async fn idle(&self, cost: u64) {
        let is_ready = || self.host.lock().ready_at(cost) <= Some(Instant::now());
        while !(self.turn.try_lock().is_ok() && is_ready()) {
            sleep(BACKGROUND_LOOKS).await;
        }
    }
}

/// Idle hosts are dropped each time that the number of hosts has doubled.
#[derive(Default)]
pub(super) struct Lines {
    by_host: HashMap<Box<str>, Arc<Line>>,
    sweep_at: usize,
}

impl Lines {
    pub(super) fn of(&mut self, host: &str) -> Arc<Line> {
        if let Some(line) = self.by_host.get(host) {
            return line.clone();
        }
        let now = Instant::now();
        if self.by_host.len() >= self.sweep_at.max(FIRST_SWEEP) {
            (self.by_host)
                .retain(|_, it| Arc::strong_count(it) > 1 || !it.host.lock().is_idle(now));
            self.sweep_at = 2 * self.by_host.len();
            self.by_host.shrink_to(self.sweep_at);
        }
        let line = Arc::new(Line {
            key: host.into(),
            turn: tokio::sync::Mutex::default(),
            background_turn: tokio::sync::Mutex::default(),
            host: Mutex::new(Host::new(now)),
            news: Notify::new(),
        });
        self.by_host.insert(host.into(), line.clone());
        line
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_crawl_keeps_only_the_hosts_that_are_busy_or_paused() {
    let (mut lines, day) = (Lines::default(), Duration::from_secs(86_400));
    let advice = super::advice::Advice {
        retry_after: Some(day),
        counts: Vec::new(),
    };
    let (status, busy) = (http::StatusCode::TOO_MANY_REQUESTS, lines.of("busy"));
    (lines.of("paused").host.lock()).observe(status, &advice, Instant::now(), day);
    for host in 0..10_000 {
        lines.of(&host.to_string());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(lines.by_host.len() <= 2 * FIRST_SWEEP);
    }
    assert!(Arc::ptr_eq(&busy, &lines.of("busy")));
    assert!(lines.of("paused").host.lock().ready_at(1).is_some());
}
