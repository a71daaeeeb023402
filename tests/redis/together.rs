//! Seeded runs in which three servers use every feature at once on two keys, against a ledger.
//!
//! Each quota has a short limit of some kind, and then a day's window. The window must show exactly
//! what was served, whatever the plans, changes, blocks, leases and dropped calls in between.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use axum::http::{Request, Response};
use fastrand::Rng;
use futures_util::future::join_all;
use penstock::http::{Charge, Grants, RateLimitLayer};
use penstock::{ClientKey, Quota, RedisLimiter};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};

use crate::injected::Injected;
use crate::server::Server;
use crate::suite::{cases::KINDS, quota};
use crate::{decision, seconds};

const RUN_MILLIS: u64 = 12_000;
/// A day's count that the runs use up. They never reach one a hundred times as large.
const TIGHT: u64 = 1_500;

fn millis(rng: &mut Rng, most: u64) -> Duration {
    Duration::from_millis(rng.u64(..most))
}

struct Account {
    key: ClientKey,
    granted: Cell<u64>,
    refunded: Cell<u64>,
    charged: Cell<u64>,
    /// The end of a block, and the time by which every server knows of it.
    block: Cell<Option<(Instant, Instant)>>,
}

struct Run {
    seed: u64,
    servers: [RedisLimiter; 3],
    quotas: Vec<Quota>,
    accounts: [Account; 2],
    /// The largest count of a day.
    most: u64,
}

impl Run {
    fn new(seed: u64, redis: &Injected, rng: &mut Rng) -> Self {
        let days = if seed.is_multiple_of(2) {
            [TIGHT; 2]
        } else {
            [100 * TIGHT, 200 * TIGHT]
        };
        let draw = |_| {
            let (count, kind) = (rng.u64(100..400), rng.choice(KINDS).unwrap());
            let setting = rng.choice(["", "", "queue 200", "block 300ms"]).unwrap();
            format!(
                "{count}/s {kind} {setting} and {}/day fixed",
                rng.choice(days).unwrap()
            )
        };
        let texts: Vec<_> = (0..4).map(draw).collect();
        Self {
            seed,
            servers: [
                redis.leased(&texts[0]),
                redis.leased(&texts[0]),
                redis.limiter(&texts[0]),
            ],
            quotas: texts.iter().map(|text| quota(text)).collect(),
            accounts: ["a", "b"].map(|name| Account {
                key: name.into(),
                granted: Cell::new(0),
                refunded: Cell::new(0),
                charged: Cell::new(0),
                block: Cell::new(None),
            }),
            most: days[1],
        }
    }

    fn note_grant(&self, account: &Account, cost: u64) {
        account.granted.update(|granted| granted + cost);
        let spent = account.granted.get() - account.refunded.get();
        assert!(
            spent <= self.most,
            "seed {}: {spent} were granted",
            self.seed
        );
        let is_blocked = (account.block.get())
            .is_some_and(|(end, known)| (known..end).contains(&Instant::now()));
        assert!(!is_blocked, "seed {}: a grant during a block", self.seed);
    }

    fn note_settlement(account: &Account, cost: u64, real_cost: u64) {
        account
            .refunded
            .update(|refunded| refunded + cost.saturating_sub(real_cost));
        account
            .charged
            .update(|charged| charged + real_cost.saturating_sub(cost));
    }

    /// One caller's work. Some callers go away in the middle of a call.
    async fn call(&self, rng: &mut Rng) {
        sleep(millis(rng, RUN_MILLIS)).await;
        let (server, plan) = (
            rng.choice(&self.servers).unwrap(),
            rng.choice(&self.quotas).unwrap(),
        );
        let index = usize::from(rng.u8(..4) == 0);
        let (account, other) = (&self.accounts[index], &self.accounts[1 - index]);
        let (key, cost, real_cost) = (&account.key, rng.u64(1..40), rng.u64(..50));
        let most = rng.choice([8, 300, 3_000, 3_000]).unwrap();
        let patience = millis(rng, most);
        let view = server.with_quota(plan);
        match rng.u8(..9) {
            // Enough calls to start a lease.
            kind @ 0..3 => {
                for _ in 0..30 {
                    let granted = match kind {
                        0 => view.try_acquire(key, 1).await,
                        _ => server.try_acquire(key, 1).await,
                    };
                    if decision(granted).is_ok() {
                        self.note_grant(account, 1);
                    }
                }
            }
            3 | 4 => {
                let waiting = view.acquire_within(key, 2 * cost, seconds(2));
                if timeout(patience, waiting)
                    .await
                    .is_ok_and(|it| decision(it).is_ok())
                {
                    self.note_grant(account, 2 * cost);
                }
            }
            5 => {
                let (before, reserve) = (account.granted.get(), rng.u64(..60));
                let waiting = view.background(reserve).acquire(key, cost);
                if timeout(patience, waiting)
                    .await
                    .is_ok_and(|it| decision(it).is_ok())
                {
                    let needed = before + cost + reserve;
                    assert!(
                        needed <= self.most + account.refunded.get(),
                        "seed {}",
                        self.seed
                    );
                    self.note_grant(account, cost);
                }
            }
            6 => {
                let (estimate, second) = (
                    view.claim(key, cost).refundable(),
                    server.claim(&other.key, 3),
                );
                let _ = timeout(patience, RedisLimiter::acquire_all(&[&estimate, &second])).await;
                if let Some(receipt) = estimate.into_receipt() {
                    self.note_grant(account, cost);
                    self.note_grant(other, 3);
                    sleep(millis(rng, 3_000)).await;
                    Self::note_settlement(account, cost, real_cost);
                    let server = rng.choice(&self.servers).unwrap();
                    server.settle(key, receipt, real_cost).await.unwrap();
                }
            }
            kind => {
                let mut charge = Charge::cost(cost).key(key.clone()).quota(plan.clone());
                if kind == 8 {
                    charge = charge.and(Charge::cost(2).key(other.key.clone()));
                }
                let gate = RateLimitLayer::with_limiter(server.clone())
                    .global()
                    .attach_grants();
                let gate = gate.per_request(move |_| charge.clone());
                let handler = service_fn(async |mut request: Request<()>| {
                    let grants = request.extensions_mut().remove::<Grants>();
                    let mut response = Response::new(());
                    response.extensions_mut().insert(grants.unwrap());
                    Ok::<_, Infallible>(response)
                });
                let response =
                    timeout(patience, gate.layer(handler).oneshot(Request::new(()))).await;
                let grants = response
                    .ok()
                    .and_then(|it| it.unwrap().extensions_mut().remove::<Grants>());
                if let Some(grants) = grants {
                    self.note_grant(account, cost);
                    if kind == 8 {
                        self.note_grant(other, 2);
                    }
                    sleep(millis(rng, 3_000)).await;
                    Self::note_settlement(account, cost, real_cost);
                    grants.first().unwrap().settle(real_cost).unwrap();
                }
            }
        }
    }

    /// An operator's changes and blocks, one after another.
    async fn operate(&self, rng: &mut Rng) {
        for _ in 0..16 {
            sleep(millis(rng, RUN_MILLIS / 8)).await;
            let (server, account) = (
                rng.choice(&self.servers).unwrap(),
                rng.choice(&self.accounts).unwrap(),
            );
            let (key, quota) = (&account.key, rng.choice(&self.quotas).unwrap().clone());
            match rng.u8(..7) {
                0 | 1 => server.set_quota(quota).unwrap(),
                2 => server.set_key_quota(key, quota).await.unwrap(),
                3 | 4 => drop(server.remove_key_quota(key).await.unwrap()),
                5 => {
                    let end = Instant::now() + seconds(2);
                    server.block(key, seconds(2)).await.unwrap();
                    account.block.set(Some((end, Instant::now() + seconds(1))));
                }
                _ => {
                    account.block.set(None);
                    server.unblock(key).await.unwrap();
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_days_count_is_what_was_served_whatever_else_happens() {
    let server = Server::start();
    for seed in 0..12 {
        server.run("FLUSHALL");
        let (redis, rng) = (Injected::new(&server), &mut Rng::with_seed(seed));
        redis.delay(rng.choice([1, 5, 40]).unwrap());
        let run = &Run::new(seed, &redis, rng);
        let callers = (0..200)
            .map(|_| rng.fork())
            .map(async |mut rng| run.call(&mut rng).await);
        tokio::join!(join_all(callers), run.operate(rng));
        for server in &run.servers {
            server.flush().await.unwrap();
        }
        // Any booking that was left in a line has had its time by then.
        sleep(seconds(10)).await;
        for account in &run.accounts {
            let standing = run.servers[2].standing(&account.key).await.unwrap();
            let served = account.granted.get() + account.charged.get() - account.refunded.get();
            assert!(served > 100, "seed {seed}");
            let day = standing.iter().last().unwrap();
            assert_eq!(day.used(), served, "seed {seed}");
        }
    }
}
