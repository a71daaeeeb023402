//! A back end written outside the crate, and the fallback around it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use penstock::backend::{Answer, Ask, Backend, BackendPermit, Failure, Pending};
use penstock::http::{Charge, ClientKey, Gate, Headers, RequestHead, Store, Verdict, WhenDown};
use penstock::{LimitStanding, Quota, Reason, Receipt, Standing};

use crate::frameworks::Framework;
use crate::server::*;
use crate::watch::Events;

through_each_framework!(
    a_third_back_end_serves_the_gate,
    a_tier_follows_the_gates_choice_for_an_outage,
    the_fallback_has_the_quota_and_takes_its_own_refunds,
    charges_are_decided_together_or_rolled_back,
);

const DAY: Duration = Duration::from_secs(86_400);

/// Three tokens for each client, which never come back, in a database that can fail.
#[derive(Clone, Debug, Default)]
struct Tickets(Arc<Mutex<Database>>);

#[derive(Debug, Default)]
struct Database {
    spent: HashMap<Vec<u8>, u64>,
    round_trips: usize,
    failure: Option<Failure>,
    is_hung: bool,
    has_transactions: bool,
    /// Each permit is a clone.
    permits: Arc<()>,
}

impl Tickets {
    fn database(&self) -> MutexGuard<'_, Database> {
        self.0.lock().unwrap()
    }

    fn spent(&self, name: &str) -> u64 {
        let key = ClientKey::from(name).to_bytes();
        self.database().spent.get(&key).copied().unwrap_or(0)
    }

    async fn transact(&self, asks: Vec<Ask<'_>>) -> Result<Vec<Answer>, Failure> {
        if self.database().is_hung {
            std::future::pending::<()>().await;
        }
        let mut database = self.database();
        database.round_trips += 1;
        database.failure.clone().map_or(Ok(()), Err)?;
        let mut spent = database.spent.clone();
        let decide = |ask: Ask<'_>| {
            let spent = spent.entry(ask.key().to_bytes()).or_default();
            let fits = *spent + ask.cost() <= 3;
            *spent += if fits { ask.cost() } else { 0 };
            let limit = Quota::per_day(3).limits()[0];
            let standing = Standing::new([LimitStanding::new(limit, 3 - *spent, DAY, DAY)]);
            match fits {
                true => Answer::granted(standing),
                false => Answer::denied(Reason::Exhausted, DAY, standing),
            }
        };
        let answers: Vec<_> = asks.into_iter().map(decide).collect();
        if answers.iter().all(|answer| answer.denial().is_none()) {
            database.spent = spent;
        }
        Ok(answers)
    }
}

impl Backend for Tickets {
    fn decide<'a>(&'a self, ask: Ask<'a>) -> Pending<'a> {
        Box::pin(async move { Ok(self.transact(vec![ask]).await?.remove(0)) })
    }

    fn decide_together<'a>(
        &'a self,
        charges: &'a [(&'a dyn Backend, Ask<'a>)],
    ) -> Option<Pending<'a, Vec<Answer>>> {
        let asks = charges.iter().map(|charge| charge.1).collect();
        let can = self.database().has_transactions;
        can.then(|| self.transact(asks).boxed())
    }

    fn refund(&self, ask: Ask<'_>, receipt: Receipt) {
        let key = ask.key().to_bytes();
        *self.database().spent.get_mut(&key).unwrap() -= ask.cost().min(receipt.cost());
    }

    fn charge(&self, _: Ask<'_>) -> Result<(), Failure> {
        Err(Failure::invalid("tickets cannot be owed"))
    }

    fn try_acquire_permit(
        &self,
        _: &ClientKey,
        max: u32,
    ) -> Option<Pending<'static, Option<BackendPermit>>> {
        let tickets = self.clone();
        Some(Box::pin(async move {
            let database = tickets.database();
            database.failure.clone().map_or(Ok(()), Err)?;
            let has_room = Arc::strong_count(&database.permits) <= max as usize;
            Ok(has_room.then(|| Box::new(database.permits.clone()) as BackendPermit))
        }))
    }

    fn quota(&self, _: &ClientKey, _: Option<&Quota>) -> Quota {
        Quota::per_day(3)
    }
}

fn gate_on(tickets: &Tickets) -> Gate<Store> {
    Gate::with_limiter(Store::new(tickets.clone()))
}

fn failing(failure: Failure) -> Tickets {
    let tickets = Tickets::default();
    tickets.database().failure = Some(failure);
    tickets
}

async fn a_third_back_end_serves_the_gate(web: Framework) {
    let gate = gate_on(&Tickets::default()).refund_if(|it| it.status == 500);
    let server = web.start(gate).await;
    assert_eq!(
        server.get("/").await.items("ratelimit"),
        ["3/day: r=2 t=86400"]
    );
    assert_eq!(
        server.statuses(["/status/500", "/", "/"]).await,
        [500, 200, 200]
    );
    let reply = server.get("/").await;
    assert_eq!(
        (reply.status(), reply.header("retry-after")),
        (429, Some("86400"))
    );
}

async fn a_tier_follows_the_gates_choice_for_an_outage(web: Framework) {
    let down = || Store::new(failing(Failure::unavailable("no route")));
    for (usual, own, statuses, last) in [
        (WhenDown::Deny, None, [503; 4], "fallback 3/day 503 0s"),
        (WhenDown::Allow, None, [200; 4], "fallback 3/day"),
        (
            WhenDown::Local,
            None,
            [200, 200, 200, 429],
            "fallback 3/day 429",
        ),
        (
            WhenDown::Deny,
            Some(WhenDown::Allow),
            [200; 4],
            "fallback 3/day",
        ),
    ] {
        let tier = own.map_or_else(down, |own| down().when_down(own));
        let gate = Gate::with_limiter(down().when_down(usual));
        let (gate, events) =
            Events::of(gate.per_request(move |_| Charge::cost(1).limiter(tier.clone())));
        assert_eq!(web.start(gate).await.statuses(["/"; 4]).await, statuses);
        let event = events.take().remove(3);
        assert!(event.starts_with(last), "{event}");
    }
    // A back end that works but cannot take the charge is not down.
    let store = Store::new(failing(Failure::invalid("no such plan")));
    let server = web
        .start(Gate::with_limiter(store.when_down(WhenDown::Allow)))
        .await;
    assert_eq!(server.get("/").await.status(), 500);
}

async fn the_fallback_has_the_quota_and_takes_its_own_refunds(web: Framework) {
    let tickets = Tickets::default();
    let gate = gate_on(&tickets).per_request(|_| Charge::cost(3).key("ada"));
    let server = web.start(gate.refund_if(|it| it.status == 500)).await;
    assert_eq!(server.get("/").await.status(), 200);
    tickets.database().failure = Some(Failure::unavailable("no route"));
    assert_eq!(
        server.statuses(["/status/500", "/", "/"]).await,
        [500, 200, 429]
    );
    assert_eq!(tickets.spent("ada"), 3);
}

fn user_and_team(gate: Gate<Store>) -> Gate<Store> {
    gate.per_request(|_| Charge::cost(1).key("user").and(Charge::cost(2).key("team")))
}

async fn charges_are_decided_together_or_rolled_back(web: Framework) {
    for (has_transactions, round_trips) in [(true, 3), (false, 6)] {
        let tickets = Tickets::default();
        tickets.database().has_transactions = has_transactions;
        let server = web.start(user_and_team(gate_on(&tickets))).await;
        assert_eq!(server.statuses(["/"; 3]).await, [200, 429, 429]);
        assert_eq!(["user", "team"].map(|name| tickets.spent(name)), [1, 2]);
        assert_eq!(tickets.database().round_trips, round_trips);

        tickets.database().failure = Some(Failure::unavailable("no route"));
        assert_eq!(server.statuses(["/"; 2]).await, [200, 429]);
    }
}

/// `None` if the request is not decided at once, in which case it is cancelled.
fn admits_at_once<L>(gate: &Gate<L>) -> Option<bool> {
    let (request, ()) = http::Request::new(()).into_parts();
    let verdict = gate.check(&request, None).now_or_never()?;
    Some(matches!(verdict, Verdict::Admit(_)))
}

#[tokio::test]
async fn a_request_that_is_cancelled_gets_back_what_it_had_paid() {
    let tickets = Tickets::default();
    tickets.database().is_hung = true;
    let hung = Charge::cost(1).limiter(Store::new(tickets));
    let gate = layer("5/day").global();
    let gate = gate.per_request(move |_| Charge::cost(1).and(hung.clone()));
    assert_eq!(admits_at_once(&gate), None);
    assert_eq!(gate.limiter().available(&ClientKey::GLOBAL), 5);
}

#[tokio::test]
async fn shadow_mode_does_not_wait_for_the_back_end() {
    let tickets = Tickets::default();
    tickets.database().is_hung = true;
    assert_eq!(
        admits_at_once(&gate_on(&tickets).global().shadow()),
        Some(true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_back_end_is_asked_once_a_second_until_it_answers() {
    let tickets = failing(Failure::timeout("no reply"));
    let gate = Gate::with_limiter(Store::new(tickets.clone()).when_down(WhenDown::Deny)).global();
    for round_trips in [1, 2] {
        assert_eq!([(); 3].map(|()| admits_at_once(&gate)), [Some(false); 3]);
        assert_eq!(tickets.database().round_trips, round_trips);
        tokio::time::advance(Duration::from_secs(1)).await;
    }
    tickets.database().failure = None;
    assert_eq!([(); 3].map(|()| admits_at_once(&gate)), [Some(true); 3]);
}

#[tokio::test]
async fn tokens_from_memory_go_back_if_a_back_end_refuses_the_permit() {
    let (request, ()) = http::Request::new(()).into_parts();
    let (tickets, local) = (Tickets::default(), layer("2/day").limiter().clone());
    let charge = Charge::cost(1).limiter(local.clone());
    let gate = gate_on(&tickets).global().max_in_flight(1).unwrap();
    let gate = (gate.headers(Headers::None)).per_request(move |_| charge.clone());
    let _first = gate.check(&request, None).await;
    assert_eq!(admits_at_once(&gate), Some(false));
    assert_eq!(local.available(&ClientKey::GLOBAL), 1);
}

#[tokio::test(start_paused = true)]
async fn a_back_end_counts_permits_for_all_its_gates() {
    let (request, ()) = http::Request::new(()).into_parts();
    let tickets = Tickets::default();
    let ada = |_: &RequestHead<'_>| Charge::cost(1).key("ada").max_in_flight(1);
    let [one, another] = [(); 2].map(|()| gate_on(&tickets).per_request(ada));
    let first = one.check(&request, None).await;
    assert_eq!(admits_at_once(&another), Some(false));
    assert_eq!(tickets.spent("ada"), 1);
    drop(first);

    // In shadow mode a task takes the permit, which then lasts as long as the request.
    let shadowed = one.clone().shadow().check(&request, None).await;
    tokio::time::sleep(Duration::from_millis(1)).await;
    assert_eq!(admits_at_once(&another), Some(false));
    drop(shadowed);
    assert_eq!(admits_at_once(&another), Some(true));

    // A request that is denied its tokens keeps no permit.
    assert_eq!(admits_at_once(&another), Some(false));
    assert_eq!(Arc::strong_count(&tickets.database().permits), 1);

    tickets.database().failure = Some(Failure::unavailable("no route"));
    for (when_down, second) in [
        (WhenDown::Local, Some(429)),
        (WhenDown::Allow, None),
        (WhenDown::Deny, Some(503)),
    ] {
        let gate = Gate::with_limiter(Store::new(tickets.clone()).when_down(when_down));
        let gate = gate.global().max_in_flight(1).unwrap();
        let _first = gate.check(&request, None).await;
        let status = match gate.check(&request, None).await {
            Verdict::Admit(_) => None,
            Verdict::Refuse(reply) => Some(reply.status().as_u16()),
        };
        assert_eq!(status, second);
    }
}
