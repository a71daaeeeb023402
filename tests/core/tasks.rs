//! An executor on a mock clock. It polls a task only when it was woken, so a lost wake-up shows.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use penstock::{Clock, Denied, Granted, Limiter, MockClock};

use crate::{ms, quota};

type Decision = Result<Granted, Denied>;

pub struct Tasks<'a> {
    clock: MockClock,
    tasks: Vec<Task<'a>>,
    /// The tasks that have ended, in that order, with the millisecond and the result.
    pub ended: Vec<(usize, u64, Decision)>,
    pub polls: usize,
}

struct Task<'a> {
    future: Option<Pin<Box<dyn Future<Output = Decision> + Send + 'a>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl<'a> Tasks<'a> {
    pub fn new(clock: &MockClock) -> Self {
        Self {
            clock: clock.clone(),
            tasks: Vec::new(),
            ended: Vec::new(),
            polls: 0,
        }
    }

    pub fn now(&self) -> u64 {
        self.clock.elapsed().as_millis() as u64
    }

    /// Starts a task, and gives its number.
    pub fn spawn(&mut self, future: impl Future<Output = Decision> + Send + 'a) -> usize {
        self.tasks.push(Task {
            future: Some(Box::pin(future)),
            woken: Arc::new(Flag(AtomicBool::new(true))),
        });
        self.run();
        self.tasks.len() - 1
    }

    /// Drops a task's future. Nothing else runs yet.
    pub fn cancel(&mut self, task: usize) {
        self.tasks[task].future = None;
    }

    pub fn pending(&self) -> Vec<usize> {
        let pending = |&task: &usize| self.tasks[task].future.is_some();
        (0..self.tasks.len()).filter(pending).collect()
    }

    /// Polls until no task is woken, the latest first so that order is the limiter's doing.
    pub fn run(&mut self) {
        let woken = |task: &Task<'_>| task.future.is_some() && task.woken.0.swap(false, SeqCst);
        while let Some(number) = self.tasks.iter().rposition(woken) {
            let (now, task) = (self.now(), &mut self.tasks[number]);
            let waker = Waker::from(task.woken.clone());
            let future = task.future.as_mut().unwrap().as_mut();
            self.polls += 1;
            if let Poll::Ready(decision) = future.poll(&mut Context::from_waker(&waker)) {
                task.future = None;
                self.ended.push((number, now, decision));
            }
        }
    }

    /// Runs on, a millisecond at a time.
    pub fn run_until(&mut self, millis: u64) {
        self.run();
        while self.now() < millis {
            self.clock.advance(ms(1));
            self.run();
        }
    }

    /// Each task that was granted its tokens, and the millisecond.
    pub fn grants(&self) -> Vec<(usize, u64)> {
        let granted = self.ended.iter().filter(|end| end.2.is_ok());
        granted.map(|end| (end.0, end.1)).collect()
    }

    /// The millisecond at which a task was denied, and the denial.
    #[track_caller]
    pub fn denial(&self, task: usize) -> (u64, Denied) {
        let (_, time, decision) = self.ended.iter().find(|end| end.0 == task).unwrap();
        (*time, decision.unwrap_err())
    }
}

/// A task for each cost, in line in that order.
pub fn waiting_for<'a>(limiter: &'a Limiter, clock: &MockClock, costs: &[u64]) -> Tasks<'a> {
    let mut tasks = Tasks::new(clock);
    costs
        .iter()
        .for_each(|&cost| _ = tasks.spawn(limiter.acquire(cost)));
    tasks
}

pub fn on_tokio(text: &str) -> Arc<Limiter> {
    Arc::new(
        Limiter::builder(quota(text))
            .clock(Clock::tokio())
            .build()
            .unwrap(),
    )
}
