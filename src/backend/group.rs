//! Deciding a request's charges, all or nothing.
//!
//! Each charge is taken in turn, and if one is refused, the grants are given back by their receipts.
//! [`decide_now`] does as much as takes no time. What it leaves open goes on in a [`Group`].

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::answer::{Answer, Failure, Status};
use super::ask::Ask;
use super::fallback::WhenDown;
use super::health::Advice;
use super::key::ClientKey;
use super::store::Store;
use crate::Quota;
use crate::sync::Arc;

/// One charge, with nothing left to choose.
#[derive(Clone, Copy)]
pub(crate) struct Debit<'a> {
    pub(crate) store: &'a Store,
    pub(crate) ask: Ask<'a>,
    /// The policy's name, if it has one.
    pub(crate) name: Option<&'a str>,
    /// The quota of `ask`, for an [`OwnedDebit`] to share.
    pub(crate) plan: Option<&'a Arc<Quota>>,
}

impl Debit<'_> {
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

/// A [`Debit`] that outlives its request's head.
#[derive(Clone, Debug)]
pub(crate) struct OwnedDebit {
    store: Store,
    pub(crate) key: ClientKey,
    pub(crate) cost: u64,
    plan: Option<Arc<Quota>>,
    max_wait: Duration,
    reserve: u64,
    checks_block: bool,
    pub(crate) name: Option<Box<str>>,
}

impl From<&Debit<'_>> for OwnedDebit {
    fn from(debit: &Debit<'_>) -> Self {
        Self {
            store: debit.store.clone(),
            key: debit.ask.key(),
            cost: debit.ask.cost,
            plan: debit.plan.cloned(),
            max_wait: debit.ask.max_wait,
            reserve: debit.ask.reserve,
            checks_block: debit.ask.checks_block,
            name: debit.name.map(Box::from),
        }
    }
}

impl OwnedDebit {
    pub(crate) fn borrowed(&self) -> Debit<'_> {
        Debit {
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
pub(crate) fn decide_now(debits: &[Debit<'_>], answers: &mut [Answer]) -> Progress {
    let mut progress = Progress::Granted;
    for (debit, answer) in debits.iter().zip(&mut *answers) {
        // After a refusal, only those that will refuse too are asked, for the longest wait.
        if progress == Progress::Refused && !is_short(debit) {
            continue;
        }
        debit.store.decide_now(&debit.ask, answer);
        if answer.is_refusal() {
            progress = Progress::Refused;
        } else if matches!(answer.state, Status::Open) && progress == Progress::Granted {
            progress = Progress::Open;
        }
    }
    if progress == Progress::Refused && debits.len() > 1 {
        debits
            .iter()
            .zip(answers)
            .for_each(|(debit, answer)| give_back(debit, answer));
    }
    progress
}

/// Whether a look, which takes nothing, finds too few tokens.
fn is_short(debit: &Debit<'_>) -> bool {
    let mut look = Answer::open();
    let plain = Ask {
        reserve: 0,
        ..debit.ask.with_cost(0)
    };
    debit.store.decide_now(&plain, &mut look);
    let needed = debit.ask.cost.saturating_add(debit.ask.reserve);
    look.state != Status::Open && look.standing.remaining() < needed
}

fn give_back(debit: &Debit<'_>, answer: &mut Answer) {
    if answer.state == Status::Granted {
        let grant = std::mem::replace(answer, Answer::open());
        // Only a cost above the grant's can fail.
        let _ = debit.store.settle(debit.ask, grant, 0);
    }
}

/// Charges that take time to decide. If it is dropped before the end, it gives back what it took.
pub(crate) struct Group {
    debits: Vec<OwnedDebit>,
    answers: Vec<Answer>,
    when_down: WhenDown,
}

/// An answer for each debit. If any is a refusal, nothing is taken.
pub(crate) struct Decided {
    debits: Vec<OwnedDebit>,
    pub(crate) answers: Vec<Answer>,
}

impl Decided {
    pub(crate) fn debits(&self) -> Vec<Debit<'_>> {
        self.debits.iter().map(OwnedDebit::borrowed).collect()
    }
}

impl Group {
    /// Goes on from the `answers` of [`decide_now`]. `when_down` is for stores that made no choice.
    pub(crate) fn new(debits: &[Debit<'_>], answers: &mut [Answer], when_down: WhenDown) -> Self {
        let take = |answer| std::mem::replace(answer, Answer::open());
        Self {
            debits: debits.iter().map(OwnedDebit::from).collect(),
            answers: answers.iter_mut().map(take).collect(),
            when_down,
        }
    }

    pub(crate) async fn decide(mut self) -> Decided {
        if let [debit] = &self.debits[..]
            && self.answers[0].state == Status::Open
        {
            let Debit { store, ask, .. } = debit.borrowed();
            self.answers[0] = store.decide(ask, self.when_down).await;
        } else if !self.decide_several().await {
            self.give_back(|_| true);
        }
        Decided {
            debits: std::mem::take(&mut self.debits),
            answers: std::mem::take(&mut self.answers),
        }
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
            let Debit { store, ask, .. } = self.debits[index].borrowed();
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
        for (Debit { store, ask, .. }, answer) in open(&self.debits, &mut self.answers) {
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
        for (Debit { store, ask, .. }, answer) in open(&self.debits, &mut self.answers) {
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
        for (index, (debit, answer)) in self.debits.iter().zip(&mut self.answers).enumerate() {
            if is_chosen(index) {
                give_back(&debit.borrowed(), answer);
            }
        }
    }
}

/// The charges that have no answer yet, each as a request that will not wait.
fn open<'a>(
    debits: &'a [OwnedDebit],
    answers: &'a mut [Answer],
) -> Vec<(Debit<'a>, &'a mut Answer)> {
    let without_wait = |debit: &'a OwnedDebit| {
        let mut debit = debit.borrowed();
        debit.ask.max_wait = Duration::ZERO;
        debit
    };
    let all = debits.iter().map(without_wait).zip(answers);
    all.filter(|(_, answer)| answer.state == Status::Open)
        .collect()
}

impl Drop for Group {
    fn drop(&mut self) {
        self.give_back(|_| true);
    }
}
