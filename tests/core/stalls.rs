//! A thread that is stopped in the middle of a read holds up no decision on a bucket of one word.
//!
//! The reader is stopped each time that it reads the clock, which it does with the state in hand.

use std::cell::RefCell;
use std::sync::Arc;

use penstock::{Clock, KeyedLimiter, Limiter};

use crate::{eventually, quota};

thread_local!(static MEANWHILE: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) });

fn clock() -> Clock {
    Clock::from_fn(|| {
        MEANWHILE.with_borrow_mut(|meanwhile| meanwhile.as_mut().map(|run| run()));
        0
    })
}

/// Runs `read`, and at each stop `decide` on another thread. Gives the number of stops.
fn stops<T: Send + Sync + 'static>(limiter: &Arc<T>, read: impl FnOnce(), decide: fn(&T)) -> u64 {
    let (limiter, (done, decisions)) = (limiter.clone(), std::sync::mpsc::channel());
    MEANWHILE.set(Some(Box::new(move || {
        let limiter = limiter.clone();
        let decider = std::thread::spawn(move || decide(&limiter));
        // A clock's panic is contained, so the outcome is checked outside.
        let ends = std::panic::AssertUnwindSafe(|| eventually(|| decider.is_finished()));
        done.send(std::panic::catch_unwind(ends).is_ok()).unwrap();
    })));
    read();
    MEANWHILE.set(None);
    let ended = decisions
        .iter()
        .inspect(|&ended| assert!(ended, "a decision waited"));
    let count = ended.count() as u64;
    assert!(count > 0);
    count
}

#[cfg(feature = "snapshot")]
#[test]
fn in_a_limiters_save() {
    let limiter = Arc::new(
        Limiter::builder(quota("100/h"))
            .clock(clock())
            .build()
            .unwrap(),
    );
    let save = || limiter.save(Vec::new()).unwrap();
    let taken = stops(&limiter, save, |limiter| _ = limiter.try_acquire(1));
    assert_eq!(limiter.available(), 100 - taken);
}

#[test]
fn in_a_look_under_another_plan() {
    let plan = quota("500/h fixed");
    let limiter = Arc::new(
        Limiter::builder(quota("100/h"))
            .clock(clock())
            .build()
            .unwrap(),
    );
    let look = || _ = limiter.with_quota(&plan).standing().unwrap();
    let taken = stops(&limiter, look, |limiter| _ = limiter.try_acquire(1));
    assert_eq!(limiter.available(), 100 - taken);

    let table = KeyedLimiter::<u8>::builder(quota("100/h")).clock(clock());
    let table = Arc::new(table.build().unwrap());
    table.try_acquire(&0, 1).unwrap();
    let look = || _ = table.standing_with(&0, &plan).unwrap();
    let taken = stops(&table, look, |table| _ = table.try_acquire(&0, 1));
    assert_eq!(table.available(&0), 99 - taken);
}
