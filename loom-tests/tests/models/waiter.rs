//! A wait that a model polls by hand.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::task::{Context, Wake, Waker};

use loom::sync::atomic::AtomicBool;
use penstock_loom::{Limiter, polled};

use crate::Table;

/// It is polled only when it was woken, so a lost wake-up shows.
pub struct Waiter {
    /// `None` once granted.
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.swap(true, AcqRel);
    }
}

impl Waiter {
    pub fn start(future: impl Future<Output = ()> + 'static) -> Self {
        let mut waiter = Self {
            future: Some(Box::pin(future)),
            woken: Arc::new(Flag(AtomicBool::new(true))),
        };
        waiter.run();
        waiter
    }

    pub fn on(limiter: &Arc<Limiter>) -> Self {
        let limiter = limiter.clone();
        Self::start(async move { _ = polled::acquire(&limiter, 1).await.unwrap() })
    }

    pub fn in_background(limiter: &Arc<Limiter>, reserve: u64) -> Self {
        let limiter = limiter.clone();
        Self::start(async move {
            polled::acquire_through(limiter.background(reserve), 1)
                .await
                .unwrap();
        })
    }

    pub fn on_key(table: &Arc<Table>) -> Self {
        let table = table.clone();
        Self::start(async move { _ = polled::acquire_key(&table, &0, 1).await.unwrap() })
    }

    /// Polls for as long as it is woken, and says whether it has its token.
    pub fn run(&mut self) -> bool {
        let waker = Waker::from(self.woken.clone());
        while let Some(future) = self
            .future
            .as_mut()
            .filter(|_| self.woken.0.swap(false, AcqRel))
        {
            if future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
            {
                self.future = None;
            }
        }
        self.future.is_none()
    }
}
