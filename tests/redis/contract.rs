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

contract!(lua, Shared<OWN_QUOTA>);
plan_contract!(lua_plans, Shared<OWN_QUOTA>);
calendar_contract!(lua_calendar, Shared<OWN_QUOTA>);

mod lua_limiters_quota {
    use super::*;

    tests_on!(Shared<LIMITERS_QUOTA>, runs: runs_of_changes_follow_the_model);
}

mod lua_plan_with_each_call {
    use super::*;

    tests_on!(Shared<PLAN>, runs: runs_of_changes_follow_the_model);
}

/// The ways in which a key gets a new quota.
const OWN_QUOTA: u8 = 0;
const LIMITERS_QUOTA: u8 = 1;
const PLAN: u8 = 2;

thread_local! {
    static SERVER: Server = Server::start();
}

struct Shared<const WAY: u8> {
    limiter: RedisLimiter,
    plan: Quota,
    runtime: Runtime,
}

/// Awaits a verb of the limiter, or of its view if quotas come as plans.
macro_rules! call {
    ($shared:expr, $verb:ident $(, $argument:expr)*) => {
        match (WAY, &$shared.limiter, &$shared.runtime) {
            (PLAN, limiter, runtime) => runtime.block_on(limiter.with_quota(&$shared.plan).$verb("key" $(, $argument)*)),
            (_, limiter, runtime) => runtime.block_on(limiter.$verb("key" $(, $argument)*)),
        }
    };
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

impl<const WAY: u8> Subject for Shared<WAY> {
    const GRAIN: u64 = US;
    const EARLY: u64 = 0;
    const START: u64 = START;
    const SEQUENCES: u64 = if WAY == OWN_QUOTA { 100 } else { 30 };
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
        let builder = RedisLimiter::builder("test", quota.clone()).remember_denials(Duration::ZERO);
        let limiter = runtime.block_on(async { builder.connection(connection).unwrap() });
        Self {
            limiter,
            plan: quota,
            runtime,
        }
    }

    fn advance(&mut self, nanos: u64) {
        self.runtime
            .block_on(tokio::time::advance(Duration::from_nanos(nanos)));
    }

    fn try_acquire(&mut self, cost: u64) -> Result<Granted, Denied> {
        decision(call!(self, try_acquire, cost))
    }

    fn available(&mut self) -> u64 {
        call!(self, available).unwrap()
    }

    fn take_up_to(&mut self, tokens: u64) -> u64 {
        call!(self, take_up_to, tokens).unwrap()
    }

    fn refund(&mut self, tokens: u64) {
        call!(self, refund, tokens).unwrap();
    }

    fn charge(&mut self, tokens: u64) -> bool {
        accepted(call!(self, charge, tokens))
    }

    fn reset(&mut self) {
        call!(self, reset).unwrap();
    }

    fn set_quota(&mut self, quota: Quota) -> bool {
        match WAY {
            OWN_QUOTA => {
                return accepted(
                    self.runtime
                        .block_on(self.limiter.set_key_quota("key", quota)),
                );
            }
            // On the runtime, whose clock dates the change.
            LIMITERS_QUOTA => self
                .runtime
                .block_on(async { self.limiter.set_quota(quota).unwrap() }),
            _ => self.plan = quota,
        }
        // These take effect with the key's next call.
        self.try_acquire(0).is_ok()
    }

    fn visit_quota(&mut self, quota: Quota, _: Quota) {
        assert!(self.set_quota(quota));
        let removed = self.runtime.block_on(self.limiter.remove_key_quota("key"));
        assert!(removed.unwrap());
    }
}

impl<const WAY: u8> PlanSubject for Shared<WAY> {
    fn standing(&mut self) -> Standing {
        call!(self, standing).unwrap()
    }

    fn try_acquire_refundable(&mut self, cost: u64) -> Result<Receipt, Denied> {
        let taken = call!(self, try_acquire_refundable, cost);
        taken.map_err(|refusal| match refusal {
            Refusal::Denied(denied) => denied,
            Refusal::Failed(error) => panic!("no decision: {error}"),
        })
    }

    fn refund_grant(&mut self, receipt: Receipt, tokens: u64) {
        call!(self, refund_grant, receipt, tokens).unwrap();
    }

    fn block(&mut self, nanos: u64) -> bool {
        accepted(
            self.runtime
                .block_on(self.limiter.block("key", Duration::from_nanos(nanos))),
        )
    }
}

impl<const WAY: u8> KeyedSubject for Shared<WAY> {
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
