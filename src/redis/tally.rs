//! Counting work that is under way, so that somebody can wait for it.

use std::collections::BTreeSet;

use tokio::sync::watch;

#[derive(Default)]
pub(super) struct Tally(watch::Sender<Open>);

#[derive(Default)]
struct Open {
    next: u64,
    numbers: BTreeSet<u64>,
}

/// One piece of work, which counts until this is dropped.
pub(super) struct Ticket {
    open: watch::Sender<Open>,
    number: u64,
}

impl Tally {
    pub(super) fn ticket(&self) -> Ticket {
        let (open, mut number) = (self.0.clone(), 0);
        open.send_if_modified(|open| {
            number = open.next;
            open.next += 1;
            open.numbers.insert(number);
            false
        });
        Ticket { open, number }
    }

    pub(super) fn len(&self) -> usize {
        self.0.borrow().numbers.len()
    }

    /// Waits for the work that is under way now, and not for any that starts later.
    pub(super) fn finished(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut open = self.0.subscribe();
        let end = open.borrow().next;
        async move {
            let is_past = |open: &Open| open.numbers.first().is_none_or(|&oldest| oldest >= end);
            let _ = open.wait_for(is_past).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.open
            .send_modify(|open| _ = open.numbers.remove(&self.number));
    }
}
