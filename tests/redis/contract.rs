//! The Lua, held to the contract and the model that the local limiters are held to.

use std::time::Duration;

use penstock::{
    Denied, ErrorKind, Granted, Kind, Limit, Quota, Receipt, RedisLimiter, Refusal, Standing,
};
use tokio::runtime::Runtime;

use crate::decision;
use crate::injected::{Injected, START};
use crate::server::Server;
use crate::suite::{self, KeyedSubject, PlanSubject, Subject, US, YEAR};

contract!(lua, Shared);
plan_contract!(lua_plans, Shared);
calendar_contract!(lua_calendar, Shared);

thread_local! {
    static SERVER: Server = Server::start();
}

struct Shared {
    limiter: RedisLimiter,
    runtime: Runtime,
}

fn accepted(result: Result<(), penstock::Error>) -> bool {
    use ErrorKind::{Conflict, DebtLimit, OutOfRange};
    let refused = |error: &penstock::Error| {
        assert!(
            matches!(error.kind(), Conflict | DebtLimit | OutOfRange),
            "{error}"
        );
    };
    result.inspect_err(refused).is_ok()
}

impl Subject for Shared {
    const GRAIN: u64 = US;
    const EARLY: u64 = 0;
    const START: u64 = START;
    const CHARGES_KEPT_COUNTS: bool = true;
    const LIFETIME: u64 = 60 * YEAR;
    const MAX_COST: u64 = 10_u64.pow(15) / 4;

    /// The sequences run up a debt of four bursts, which has to stay under 10^15.
    fn holds(quota: &Quota) -> bool {
        quota
            .limits()
            .iter()
            .all(|limit: &Limit| match limit.kind() {
                Kind::Log => limit.count() <= 100_000,
                _ => limit.count() <= 10_u64.pow(15) && limit.burst() <= 10_u64.pow(15) / 4,
            })
    }

    fn new(quota: Quota) -> Self {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let connection = SERVER.with(|server| {
            server.run("FLUSHALL");
            runtime.block_on(async { Injected::new(server) })
        });
        // A repeated denial does not know of the tokens that have come since.
        let builder = RedisLimiter::builder("test", quota).remember_denials(Duration::ZERO);
        let limiter = runtime.block_on(async { builder.connection(connection).unwrap() });
        Self { limiter, runtime }
    }

    fn advance(&mut self, nanos: u64) {
        self.runtime
            .block_on(tokio::time::advance(Duration::from_nanos(nanos)));
    }

    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        decision(self.runtime.block_on(self.limiter.try_acquire("key", cost)))
    }

    fn available(&mut self) -> u64 {
        self.runtime
            .block_on(self.limiter.available("key"))
            .unwrap()
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        self.runtime
            .block_on(self.limiter.take_up_to("key", tokens))
            .unwrap()
    }

    fn refund(&mut self, tokens: u64) {
        self.runtime
            .block_on(self.limiter.refund("key", tokens))
            .unwrap();
    }

    fn charge(&mut self, tokens: u64) -> bool {
        accepted(self.runtime.block_on(self.limiter.charge("key", tokens)))
    }

    fn reset(&mut self) {
        self.runtime.block_on(self.limiter.reset("key")).unwrap();
    }

    fn set_quota(&mut self, quota: Quota) -> bool {
        accepted(
            self.runtime
                .block_on(self.limiter.set_key_quota("key", quota)),
        )
    }

    fn visit_quota(&mut self, quota: Quota, _: Quota) {
        assert!(self.set_quota(quota));
        let removed = self.runtime.block_on(self.limiter.remove_key_quota("key"));
        assert!(removed.unwrap());
    }
}

impl PlanSubject for Shared {
    fn standing(&mut self) -> Standing {
        self.runtime.block_on(self.limiter.standing("key")).unwrap()
    }

    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied> {
        let taken = self
            .runtime
            .block_on(self.limiter.try_acquire_refundable("key", cost));
        taken.map_err(|refusal| match refusal {
            Refusal::Denied(denied) => denied,
            Refusal::Failed(error) => panic!("no decision: {error}"),
        })
    }

    fn refund_grant(&mut self, receipt: Receipt, tokens: u64) {
        self.runtime
            .block_on(self.limiter.refund_grant("key", receipt, tokens))
            .unwrap();
    }

    fn block(&mut self, nanos: u64) -> bool {
        accepted(
            self.runtime
                .block_on(self.limiter.block("key", Duration::from_nanos(nanos))),
        )
    }
}

impl KeyedSubject for Shared {
    fn try_acquire_with(&mut self, cost: u64, quota: &Quota) -> Result<Granted, Denied> {
        decision(
            self.runtime
                .block_on(self.limiter.try_acquire_with("key", cost, quota)),
        )
    }

    fn set_key_quota(&mut self, quota: Quota) {
        assert!(self.set_quota(quota));
    }
}
