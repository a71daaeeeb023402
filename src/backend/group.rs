//! Deciding a request's charges, all or nothing.
//!
//! Each charge is taken in turn, and if one is refused, the grants are given back by their receipts.
//! [`decide_now`] does as much as takes no time. What it leaves open goes on in a [`Group`].

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Answer, Failure, State};
use super::ask::Ask;
use super::fallback::WhenDown;
use super::health::Advice;
use super::key::ClientKey;
use super::store::Store;
use crate::Quota;
use crate::sync::Arc;

/// One charge, with nothing left to choose.
#[derive(Clone, Copy)]
pub(crate) struct Bill<'a> {
    pub(crate) store: &'a Store,
    pub(crate) ask: Ask<'a>,
    /// The policy's name, if it has one.
    pub(crate) name: Option<&'a str>,
    /// The quota of `ask`, for an [`OwnedBill`] to share.
    pub(crate) plan: Option<&'a Arc<Quota>>,
}

impl Bill<'_> {
    /// The quota under which `answer` was given, or would have been.
    pub(crate) fn quota(&self, answer: &Answer) -> Quota {
        match self.store.fallback() {
            Some(fallback) if answer.standing.limits.is_empty() => {
                fallback.backend().quota(&self.ask.key(), self.ask.quota)
            }
            _ => answer.standing.quota(),
        }
    }
}

/// A [`Bill`] that outlives its request's head.
#[derive(Clone, Debug)]
pub(crate) struct OwnedBill {
    store: Store,
    pub(crate) key: ClientKey,
    pub(crate) cost: u64,
    plan: Option<Arc<Quota>>,
    max_wait: Duration,
    reserve: u64,
    checks_block: bool,
    pub(crate) name: Option<Box<str>>,
}

impl From<&Bill<'_>> for OwnedBill {
    fn from(bill: &Bill<'_>) -> Self {
        Self {
            store: bill.store.clone(),
            key: bill.ask.key(),
            cost: bill.ask.cost,
            plan: bill.plan.cloned(),
            max_wait: bill.ask.max_wait,
            reserve: bill.ask.reserve,
            checks_block: bill.ask.checks_block,
            name: bill.name.map(Box::from),
        }
    }
}

impl OwnedBill {
    pub(crate) fn borrowed(&self) -> Bill<'_> {
        Bill {
            store: &self.store,
            ask: Ask {
                quota: self.plan.as_deref(),
                max_wait: self.max_wait,
                reserve: self.reserve,
                checks_block: self.checks_block,
                ..Ask::new(&self.key, self.cost)
            },
            name: self.name.as_deref(),
            plan: self.plan.as_ref(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Granted,
    /// Nothing is taken, and the answers that refused say why.
    Refused,
    /// Some answers are still open, and those that are granted have been taken.
    Open,
}

/// Fills in each open answer that takes no time.
#[inline(always)]
pub(crate) fn decide_now(bills: &[Bill<'_>], answers: &mut [Answer]) -> Progress {
    let mut progress = Progress::Granted;
    for (bill, answer) in bills.iter().zip(&mut *answers) {
        // After a refusal, only those that will refuse too are asked, for the longest wait.
        if progress == Progress::Refused && !is_short(bill) {
            continue;
        }
        bill.store.decide_now(&bill.ask, answer);
        if answer.is_refusal() {
            progress = Progress::Refused;
        } else if matches!(answer.state, State::Open) && progress == Progress::Granted {
            progress = Progress::Open;
        }
    }
    if progress == Progress::Refused && bills.len() > 1 {
        bills
            .iter()
            .zip(answers)
            .for_each(|(bill, answer)| give_back(bill, answer));
    }
    progress
}

/// Whether a look, which takes nothing, finds too few tokens.
fn is_short(bill: &Bill<'_>) -> bool {
    let mut look = Answer::open();
    let plain = Ask {
        reserve: 0,
        ..bill.ask.with_cost(0)
    };
    bill.store.decide_now(&plain, &mut look);
    let needed = bill.ask.cost.saturating_add(bill.ask.reserve);
    look.state != State::Open && look.standing.remaining() < needed
}

fn give_back(bill: &Bill<'_>, answer: &mut Answer) {
    if answer.state == State::Granted {
        let grant = std::mem::replace(answer, Answer::open());
        // Only a cost above the grant's can fail.
        let _ = bill.store.settle(bill.ask, grant, 0);
    }
}

/// Charges that take time to decide. If it is dropped before the end, it gives back what it took.
pub(crate) struct Group {
    bills: Vec<OwnedBill>,
    answers: Vec<Answer>,
    when_down: WhenDown,
}

impl Group {
    /// Goes on from the `answers` of [`decide_now`]. `when_down` is for stores that made no choice.
    pub(crate) fn new(bills: &[Bill<'_>], answers: &mut [Answer], when_down: WhenDown) -> Self {
        let take = |answer| std::mem::replace(answer, Answer::open());
        Self {
            bills: bills.iter().map(OwnedBill::from).collect(),
            answers: answers.iter_mut().map(take).collect(),
            when_down,
        }
    }

    /// Gives an answer for each bill. If any is a refusal, nothing is taken.
    pub(crate) async fn decide(mut self) -> (Vec<OwnedBill>, Vec<Answer>) {
        if let [bill] = &self.bills[..] {
            let Bill { store, ask, .. } = bill.borrowed();
            self.answers[0] = store.decide(ask, self.when_down).await;
        } else if !self.decide_several().await {
            self.give_back(|_| true);
        }
        (
            std::mem::take(&mut self.bills),
            std::mem::take(&mut self.answers),
        )
    }

    /// Says whether all were granted. Queues are waited in one at a time, and the charges that
    /// need no wait are taken last, so that they are taken when the request goes through.
    async fn decide_several(&mut self) -> bool {
        let (mut waited, mut waited_for) = (Duration::ZERO, Vec::new());
        loop {
            if !self.ask_together().await {
                self.ask_each().await;
            }
            let is_final = |answer: &Answer| answer.is_refusal() && !answer.needs_longer_wait();
            let is_refused = self.answers.iter().any(is_final);
            let queued = self.answers.iter().position(Answer::needs_longer_wait);
            for answer in self.answers.iter_mut().filter(|it| it.needs_longer_wait()) {
                *answer = Answer::open();
            }
            let Some(index) = queued.filter(|_| !is_refused) else {
                return !is_refused;
            };
            self.give_back(|index| !waited_for.contains(&index));
            let Bill { store, ask, .. } = self.bills[index].borrowed();
            let ask = ask.within(ask.max_wait.saturating_sub(waited));
            self.answers[index] = store.decide(ask, self.when_down).await;
            if self.answers[index].is_refusal() {
                return false;
            }
            waited += self.answers[index].waited;
            waited_for.push(index);
        }
    }

    /// Offers the open charges to the first one's back end, and says whether that took them on.
    async fn ask_together(&mut self) -> bool {
        let (mut fallbacks, mut charges, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        for (Bill { store, ask, .. }, answer) in open(&self.bills, &mut self.answers) {
            let Some(fallback) = store.fallback().filter(|it| !it.health().is_silent()) else {
                return false;
            };
            fallbacks.push(fallback);
            charges.push((fallback.backend(), ask));
            answers.push(answer);
        }
        let [(first, _), _, ..] = charges[..] else {
            return false;
        };
        let (asked, Some(pending)) = (Instant::now(), first.decide_together(&charges)) else {
            return false;
        };
        let result = pending
            .await
            .and_then(|given| match given.len() == charges.len() {
                true => Ok(given),
                false => Err(Failure::invalid("a charge was left without an answer")),
            });
        match result {
            Ok(given) => {
                fallbacks
                    .iter()
                    .for_each(|fallback| fallback.health().answered());
                let is_refused = given.iter().any(Answer::is_refusal);
                for (answer, given) in answers.into_iter().zip(given) {
                    if given.is_refusal() == is_refused {
                        *answer = given;
                    }
                }
            }
            Err(failure) => {
                for ((answer, fallback), (_, ask)) in
                    answers.into_iter().zip(fallbacks).zip(&charges)
                {
                    *answer = fallback
                        .recover(*ask, &failure, asked, self.when_down)
                        .await;
                }
            }
        }
        true
    }

    /// Asks for all the open charges at the same time, each by itself.
    async fn ask_each(&mut self) {
        let when_down = self.when_down;
        let (mut calls, mut advised) = (Vec::new(), Vec::<(&Store, Advice)>::new());
        for (Bill { store, ask, .. }, answer) in open(&self.bills, &mut self.answers) {
            // A request that probes a back end does so with all its charges.
            let known = advised.iter().find(|(other, _)| other.is(store));
            let advice = known.map_or_else(|| store.advice(), |&(_, advice)| advice);
            advised.push((store, advice));
            calls.push(Box::pin(async move {
                *answer = store.decide_as(advice, ask, when_down).await
            }));
        }
        poll_fn(|context| {
            calls.retain_mut(|call| call.as_mut().poll(context).is_pending());
            if calls.is_empty() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    fn give_back(&mut self, is_chosen: impl Fn(usize) -> bool) {
        for (index, (bill, answer)) in self.bills.iter().zip(&mut self.answers).enumerate() {
            if is_chosen(index) {
                give_back(&bill.borrowed(), answer);
            }
        }
    }
}

/// The charges that have no answer yet, each as a request that will not wait.
fn open<'a>(bills: &'a [OwnedBill], answers: &'a mut [Answer]) -> Vec<(Bill<'a>, &'a mut Answer)> {
    let without_wait = |bill: &'a OwnedBill| {
        let mut bill = bill.borrowed();
        bill.ask.max_wait = Duration::ZERO;
        bill
    };
    let all = bills.iter().map(without_wait).zip(answers);
    all.filter(|(_, answer)| answer.state == State::Open)
        .collect()
}

impl Drop for Group {
    fn drop(&mut self) {
        self.give_back(|_| true);
    }
}
